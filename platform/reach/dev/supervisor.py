"""Restarts crashed child processes with exponential backoff."""

import threading
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from reach.dev.process import Process, StartFailed

MIN_RESTART_DELAY_S = 0.5
MAX_RESTART_DELAY_S = 30.0
POLL_INTERVAL_S = 0.2


def compute_restart_delay_s(last_delay_s: float, uptime_s: float) -> float:
    """Return twice `last_delay_s` within the limits, or the minimum delay if `uptime_s` exceeds the maximum."""
    if uptime_s > MAX_RESTART_DELAY_S:
        return MIN_RESTART_DELAY_S
    return min(max(2 * last_delay_s, MIN_RESTART_DELAY_S), MAX_RESTART_DELAY_S)


@dataclass
class _SupervisedProcess:
    process: Process
    started_at: float
    delay_s: float = 0
    restart_at: float | None = None


class Supervisor:
    """Polls `processes` from a thread during a `with` block. A process ended by `stop` or `kill` is not restarted."""

    def __init__(self, processes: Iterable[Process], report: Callable[[str], None]) -> None:
        self._supervised = [_SupervisedProcess(process, time.monotonic()) for process in processes]
        self._report = report
        self._stop_requested = threading.Event()
        self._thread = threading.Thread(target=self._poll_processes, name="supervisor", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_requested.set()
        self._thread.join()

    def _poll_processes(self) -> None:
        while not self._stop_requested.wait(POLL_INTERVAL_S):
            for supervised in self._supervised:
                self._check_process(supervised, time.monotonic())

    def _check_process(self, supervised: _SupervisedProcess, now: float) -> None:
        process = supervised.process
        if not process.died:
            supervised.restart_at = None
        elif supervised.restart_at is None:
            supervised.delay_s = compute_restart_delay_s(supervised.delay_s, now - supervised.started_at)
            supervised.restart_at = now + supervised.delay_s
            self._report(
                f"{process.name} exited with status {process.returncode}; "
                f"restarting in {supervised.delay_s:g} s. Its log: {process.log}"
            )
        elif now >= supervised.restart_at:
            supervised.started_at, supervised.restart_at = now, None
            try:
                process.restart_if_died()
            except (StartFailed, OSError) as error:
                self._report(str(error))
