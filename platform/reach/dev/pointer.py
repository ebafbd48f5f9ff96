"""The pointer file through which commands in any directory find the running `reach dev`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from reach.dev.files import write_private_file
from reach.runtime.settings import get_dev_pointer_path


@contextmanager
def publish_pointer(env_file: Path) -> Iterator[None]:
    """Write the path `env_file` to the pointer file for the duration of the block."""
    pointer = get_dev_pointer_path()
    try:
        pointer.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private_file(pointer, str(env_file))
    except OSError as error:
        print(f"Commands in other directories will not find this stack: {error}", file=sys.stderr)
    try:
        yield
    finally:
        with suppress(OSError):
            if pointer.read_text(encoding="utf-8") == str(env_file):  # A later `reach dev` may have overwritten it.
                pointer.unlink()
