"""The data directory of a local stack, which one supervisor locks at a time."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from reach.dev import orphans
from reach.protocol.errors import Conflict, InvalidInput

LOCK_FILE = "stack.lock"
MANAGED_PATTERNS = ("env", "kafka-[0-9]*", "postgres", "postgres.new", "redis", "secrets.json", "ports.json", "tls")


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory`, and kill the processes recorded in it on both entry and exit.

    Raises `Conflict` if it is locked or contains files that would be overwritten, and `InvalidInput` if it is not
    writable.
    """
    with ExitStack() as cleanup:
        try:
            _prepare_directory(directory)
            fcntl.flock(cleanup.enter_context((directory / LOCK_FILE).open("w")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Conflict(f"A stack is already running in {directory}. Stop it, or use another --dir.") from None
        except OSError as error:
            raise InvalidInput(f"Cannot store data in {directory}: {error.strerror}.") from error
        _clean_up_previous_run(directory)
        cleanup.callback(_clean_up_previous_run, directory)
        yield


def _prepare_directory(directory: Path) -> None:
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(directory.iterdir()):
        directory.chmod(0o700)
        (directory / ".gitignore").write_text("*\n")  # It will contain passwords, usually inside a checkout.
    elif not (directory / LOCK_FILE).exists():
        conflicts = [path.name for pattern in MANAGED_PATTERNS for path in directory.glob(pattern)]
        if conflicts:
            raise Conflict(f"{directory} has its own {conflicts[0]!r}, which would be overwritten. Use another --dir.")


def _clean_up_previous_run(directory: Path) -> None:
    (directory / "env").unlink(missing_ok=True)
    orphans.kill_recorded_processes(directory / "run")
