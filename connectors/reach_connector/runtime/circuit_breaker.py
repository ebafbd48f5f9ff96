"""Stop calls to a tool whose backend gives no conclusive replies."""

import time
from collections.abc import Callable

FAILURES_TO_OPEN = 5
OPEN_INTERVAL_S = 3.0
MAX_JOB_OPEN_INTERVAL_S = 60.0


class CircuitBreaker:
    """Opens after several consecutive failures, and then admits one trial call for each interval.

    A failed trial can leave a write `unknown`. Jobs can wait, so their interval doubles with each trial, and
    they also wait after errors that need not come from the backend, such as a Python tool's exceptions.
    """

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._failure_count = 0
        self._job_failure_count = 0
        self._next_trial_at = 0.0
        self._next_job_trial_at = 0.0
        self._job_open_interval_s = OPEN_INTERVAL_S

    @property
    def retry_after_s(self) -> float:
        return max(self._next_trial_at - self._clock(), 0) if self._failure_count >= FAILURES_TO_OPEN else 0

    @property
    def blocks_jobs(self) -> bool:
        next_trial_at = max(self._next_trial_at, self._next_job_trial_at)
        return self._job_failure_count >= FAILURES_TO_OPEN and self._clock() < next_trial_at

    def admit_call(self) -> bool:
        if self.retry_after_s:
            return False
        self._next_trial_at = self._clock() + OPEN_INTERVAL_S
        return True

    def admit_job(self) -> bool:
        if self.blocks_jobs:
            return False
        if self._job_failure_count >= FAILURES_TO_OPEN:
            self._job_open_interval_s = min(2 * self._job_open_interval_s, MAX_JOB_OPEN_INTERVAL_S)
            self._next_job_trial_at = self._clock() + self._job_open_interval_s
        return self.admit_call()

    def record_success(self) -> None:
        self._failure_count = self._job_failure_count = 0
        self._next_trial_at, self._next_job_trial_at, self._job_open_interval_s = 0, 0, OPEN_INTERVAL_S

    def record_failure(self, busy_s: float = 0, *, was_answered: bool = False) -> None:
        """Count a failed call. No trial is admitted for `busy_s`, during which the backend may still be processing it.

        With `was_answered`, the failure counts only against jobs.
        """
        self._failure_count = 0 if was_answered else self._failure_count + 1
        self._job_failure_count += 1
        self._next_trial_at = max(self._next_trial_at, self._clock() + max(OPEN_INTERVAL_S, busy_s))
