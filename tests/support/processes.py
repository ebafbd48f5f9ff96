from contextlib import contextmanager


@contextmanager
def pause_process(process):
    """Keep `process` stopped for the duration of the block."""
    process.pause()
    try:
        yield
    finally:
        process.resume()
