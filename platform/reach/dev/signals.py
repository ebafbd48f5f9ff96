"""Signal handling that lets a command unwind its `with` blocks."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager

from reach.dev import orphans


@contextmanager
def interrupt_on_signals() -> Iterator[None]:
    """Raise KeyboardInterrupt on the first SIGINT, SIGTERM or SIGHUP, and ignore later ones so that cleanup completes.

    Call it in the main thread. On exit it kills any remaining child processes.
    """
    interrupted = False

    def raise_interrupt(*_: object) -> None:
        nonlocal interrupted
        if not interrupted:
            interrupted = True
            raise KeyboardInterrupt

    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Ignored under nohup.
        signal_numbers.append(signal.SIGHUP)
    previous_handlers = {
        signal_number: signal.signal(signal_number, raise_interrupt) for signal_number in signal_numbers
    }
    try:
        yield
    finally:
        interrupted = True
        # An interrupt can arrive between spawning a child and writing its PID file.
        orphans.kill_processes(orphans.get_process_tree(os.getpid())[1:])
        for signal_number, handler in previous_handlers.items():
            signal.signal(signal_number, handler)
