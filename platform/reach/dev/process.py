"""A child process, with its log in DIRECTORY/logs and its PID file in DIRECTORY/run."""

import http.client
import os
import pwd
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path

from reach.dev import orphans
from reach.dev.lifecycle import Startable
from reach.dev.ports import LOOPBACK
from reach.protocol.errors import ReachError
from reach.toolchain.logs import read_log_tail

# A child that exits is reported at once, so this bounds only a slow start. Keycloak's first takes a minute of CPU.
READY_TIMEOUT_S = 300


class StartFailed(ReachError):
    """The message ends with the tail of the child's log."""

    code = "start_failed"


def is_http_ready(port: int, path: str = "/readyz") -> bool:
    """Return True if GET `path` on the loopback `port` returns 200."""
    try:
        with closing(http.client.HTTPConnection(LOOPBACK, port, timeout=2)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except OSError, http.client.HTTPException:
        return False


class Process(Startable):
    """A restartable child process. As a context manager, it runs for the duration of the block.

    `env` is the child's complete environment (by default, this process's). `ready` returns True once the child is
    serving. `stop` sends `stop_signal` and waits `grace_s` seconds before it kills.
    """

    def __init__(
        self,
        name: str,
        command: Sequence[str | Path],
        directory: Path,
        *,
        env: Mapping[str, str] | None = None,
        ready: Callable[[], bool] = lambda: True,
        cwd: Path | None = None,
        user: pwd.struct_passwd | None = None,
        stop_signal: signal.Signals = signal.SIGTERM,
        grace_s: float = 15,
    ) -> None:
        self.name = name
        self.command = list(command)
        self.env = dict(os.environ if env is None else env)
        self.log = directory / "logs" / f"{name}.log"
        self._pid_file = directory / "run" / f"{name}.child"
        self._ready = ready
        self._cwd = cwd
        self._user = user
        self._stop_signal = stop_signal
        self._grace_s = grace_s
        self._child: subprocess.Popen[bytes] | None = None
        self._should_run = False
        self._log_start_offset = 0
        self._lock = threading.RLock()  # The supervisor's thread restarts it while any other thread may stop it.

    @property
    def pid(self) -> int | None:
        """The child's PID, or None if it is not running."""
        child = self._child
        return child.pid if child and child.poll() is None else None

    @property
    def running(self) -> bool:
        return self.pid is not None

    @property
    def returncode(self) -> int | None:
        return self._child.poll() if self._child else None

    @property
    def died(self) -> bool:
        """Whether the child exited without a call to `stop` or `kill`."""
        with self._lock:
            return self._should_run and not self.running

    def start(self, *, wait: bool = True) -> None:
        """Start the child unless it is running. With `wait`, block until it is ready or raise `StartFailed`."""
        with self._lock:
            if not self.running:
                self._spawn_child(subprocess.DEVNULL)
        if wait:
            self.wait_ready()

    def restart_if_died(self) -> None:
        with self._lock:
            if self.died:
                self.start(wait=False)

    def wait_ready(self, timeout_s: float = READY_TIMEOUT_S) -> None:
        wait_all_ready([self], timeout_s)

    def is_ready(self) -> bool:
        """Return True if the child is serving. Raise `StartFailed` if it has exited."""
        if not self.running:
            raise self.build_error(f"exited with status {self.returncode} before it was ready")
        return self._ready()

    def run(self, stdin: str = "", timeout_s: float = READY_TIMEOUT_S) -> None:
        """Run the child to completion with `stdin`. Raise `StartFailed` if it fails or exceeds `timeout_s`."""
        try:
            child = self._spawn_child(subprocess.PIPE)
            child.communicate(stdin.encode(), timeout_s)
        except subprocess.TimeoutExpired:
            raise self.build_error(f"did not finish in {timeout_s:g} s") from None
        finally:
            self.kill()
        if child.returncode != 0:
            raise self.build_error(f"failed with status {child.returncode}")

    def stop(self) -> None:
        """Send the stop signal, wait for the grace period, then kill whatever remains of the process tree."""
        with self._lock:
            self._should_run = False
            if self._child and self.running:
                process_tree = orphans.get_process_tree(self._child.pid)
                orphans.signal_processes(process_tree, signal.SIGCONT)
                self._child.send_signal(self._stop_signal)
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(self._grace_s)
                orphans.kill_processes(process_tree)
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the process tree. It stays down until `start`, even under a supervisor."""
        with self._lock:
            self._should_run = False
            if self._child:
                if self.running:
                    orphans.kill_processes(orphans.get_process_tree(self._child.pid))
                self._child.wait()
                self._pid_file.unlink(missing_ok=True)

    def pause(self) -> None:
        """Send SIGSTOP to the process tree, and wait until the child has stopped."""
        self._signal_process_tree(signal.SIGSTOP)
        if pid := self.pid:
            # The other threads run on until the thread that receives the signal is scheduled.
            os.waitid(os.P_PID, pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def resume(self) -> None:
        self._signal_process_tree(signal.SIGCONT)

    def build_error(self, reason: str) -> StartFailed:
        """Return a `StartFailed` whose message has `reason` and the end of the current run's log."""
        return StartFailed(f"{self.name} {reason}. {read_log_tail(self.log, self._log_start_offset)}")

    def _signal_process_tree(self, signal_number: signal.Signals) -> None:
        if pid := self.pid:
            orphans.signal_processes(orphans.get_process_tree(pid), signal_number)

    def _spawn_child(self, stdin: int) -> subprocess.Popen[bytes]:
        for directory in (self.log.parent, self._pid_file.parent):
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        user = self._user
        with self.log.open("ab") as log:
            self._log_start_offset = log.tell()
            try:
                self._child = subprocess.Popen(
                    self.command,
                    env=self.env,
                    cwd=self._cwd,
                    stdin=stdin,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # Ctrl-C reaches only the supervisor, which stops its children in order.
                    user=user.pw_uid if user else None,
                    group=user.pw_gid if user else None,
                    extra_groups=[] if user else None,
                )
            except OSError as error:
                raise StartFailed(f"{self.name} could not be started: {error}") from error
        self._should_run = True
        orphans.write_pid_file(self._pid_file, self._child.pid)
        return self._child


def wait_all_ready(processes: Iterable[Process], timeout_s: float = READY_TIMEOUT_S) -> None:
    """Block until all `processes` are ready. Raise `StartFailed` if one exits or `timeout_s` passes.

    They are polled together, so the error names the process that failed, not one that depends on it.
    """
    started_at = time.monotonic()
    pending = list(processes)
    while pending := [process for process in pending if not process.is_ready()]:
        if (elapsed_s := time.monotonic() - started_at) > timeout_s:
            raise pending[0].build_error(f"was not ready after {timeout_s:g} s")
        time.sleep(min(0.05 + elapsed_s / 40, 1))  # Polling takes CPU from the children.
