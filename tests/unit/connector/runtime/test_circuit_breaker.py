from reach_connector.runtime.circuit_breaker import CircuitBreaker


def get_trial_times(admit, busy_s=0):
    now = 0
    breaker, trial_times = CircuitBreaker(lambda: now), []
    for _ in range(5):
        breaker.record_failure(busy_s)
    for now in range(170):
        if admit(breaker):
            trial_times.append(now)
            breaker.record_failure(busy_s)
    breaker.record_success()
    assert admit(breaker) and admit(breaker)
    return trial_times


def test_calls_get_a_trial_every_three_seconds_unless_the_backend_may_be_busy():
    assert get_trial_times(CircuitBreaker.admit_call) == list(range(3, 170, 3))
    assert get_trial_times(CircuitBreaker.admit_call, busy_s=30) == list(range(30, 170, 30))


def test_the_interval_between_trial_jobs_doubles_up_to_a_minute():
    assert get_trial_times(CircuitBreaker.admit_job) == [3, 9, 21, 45, 93, 153]


def test_answered_errors_block_only_jobs():
    breaker = CircuitBreaker(lambda: 0)
    for _ in range(5):
        breaker.record_failure(was_answered=True)
    assert (breaker.admit_job(), breaker.admit_call(), breaker.admit_call()) == (False, True, True)
