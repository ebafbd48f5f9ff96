"""The garbage collector's settings for Reach's own processes. The SDKs leave their host's alone."""

import gc


def tune_garbage_collector() -> None:
    """Freeze the objects that exist, which mostly live until exit, and collect less often: calls create few cycles."""
    gc.freeze()
    gc.set_threshold(20_000, 3, 130)  # A higher threshold for generation 1 makes its collections exceed 50 ms.
