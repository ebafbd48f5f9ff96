"""PID files and process trees, so that the next start can kill the children of a supervisor that was killed.

A process is identified by its PID together with its start time, because PIDs are reused. Names are never matched.
"""

import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from reach.dev.files import write_private_file

KILL_TIMEOUT_S = 10


def write_pid_file(path: Path, pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        write_private_file(path, f"{pid} {_get_start_time(psutil.Process(pid))}")


def kill_recorded_processes(directory: Path) -> None:
    """Kill the process trees that the PID files in `directory` still identify, and delete the files.

    Every server recovers from SIGKILL.
    """
    for path in directory.glob("*.child"):
        pid, _, start_time = path.read_text().partition(" ")
        with suppress(psutil.NoSuchProcess, ValueError):
            if _get_start_time(psutil.Process(int(pid))) == start_time:
                kill_processes(get_process_tree(int(pid)))
        path.unlink()


def get_process_tree(pid: int) -> list[psutil.Process]:
    """Return the process `pid` followed by its descendants, or an empty list if it has exited.

    A process group is not enough: each PostgreSQL backend starts its own.
    """
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def signal_processes(processes: Sequence[psutil.Process], signal_number: signal.Signals) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)


def kill_processes(processes: Sequence[psutil.Process]) -> None:
    """Send SIGKILL to `processes`, and wait up to KILL_TIMEOUT_S for them to release their ports and files."""
    signal_processes(processes, signal.SIGKILL)
    deadline = time.monotonic() + KILL_TIMEOUT_S
    while any(map(is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process is reported as a zombie once its main thread exits, while other threads still hold its files.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.NoSuchProcess:
        return False


def _get_start_time(process: psutil.Process) -> str:
    if sys.platform != "linux":
        return str(process.create_time())
    # Linux counts from boot, so psutil's wall-clock value changes whenever the system clock is set.
    boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{boot_id}+{process.create_time() - psutil.boot_time():.2f}"
