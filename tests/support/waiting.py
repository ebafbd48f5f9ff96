import time


def wait_until(condition, timeout_s=30, interval_s=0.05, *, describe=None):
    """Return the first truthy value of `condition()`.

    Raises AssertionError after `timeout_s`, with the text of `describe()` if it is given.
    """
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        if time.monotonic() >= deadline:
            state = describe() if describe else f"the condition returned {value!r}"
            raise AssertionError(f"Timed out after {timeout_s} s: {state}")
        time.sleep(interval_s)
    return value
