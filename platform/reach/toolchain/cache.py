"""The download cache for external programs.

A cache directory is valid only once it contains the completion marker, and is written only under its lock. So an
interrupted fetch restarts from an empty directory, and concurrent fetches download once.
"""

import fcntl
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import platformdirs
from rich.console import Console

from reach.protocol.errors import Unavailable
from reach.toolchain.logs import read_log_tail

COMPLETION_MARKER = ".complete"
PROGRESS_LOG_INTERVAL_S = 5

# Takes the target directory and a temporary download directory, and returns the command that fills the target.
CommandBuilder = Callable[[Path, Path], Sequence[str | Path]]


def get_cache_directory() -> Path:
    """Return REACH_CACHE_DIR, or else the user's cache directory for Reach."""
    return Path(os.environ.get("REACH_CACHE_DIR") or platformdirs.user_cache_path("reach")).expanduser().resolve()


def ensure_cached(title: str, directory: Path, build_command: CommandBuilder) -> Path:
    """Return `directory`, first filling it with the command from `build_command` unless it is already complete.

    Blocks while another process fetches it. Raises `Unavailable` if the directory is not writable or the command fails.
    """
    if (directory / COMPLETION_MARKER).exists():
        return directory
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        lock = Path(f"{directory}.lock").open("w")  # noqa: SIM115
    except OSError as error:
        raise Unavailable(
            f"Cannot store {title} in the cache: {error}. Set REACH_CACHE_DIR to another directory."
        ) from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            console.print(f"Waiting for another process that is fetching {title}")
            fcntl.flock(lock, fcntl.LOCK_EX)
        if not (directory / COMPLETION_MARKER).exists():
            console.print(f"Fetching {title} into {directory} (once)")
            _run_fetch_command(title, directory, build_command, console, lock.fileno())
            (directory / COMPLETION_MARKER).touch()
    return directory


def fetch_from_conda(title: str, prefix: Path, *arguments: str) -> Path:
    """Return `prefix`, first running `reach.toolchain.conda` with `arguments` to fill it unless it is cached."""
    installer = [sys.executable, "-m", "reach.toolchain.conda"]
    return ensure_cached(title, prefix, lambda *paths: [*installer, *paths, *arguments])


def _run_fetch_command(
    title: str, directory: Path, build_command: CommandBuilder, console: Console, lock_fd: int
) -> None:
    downloads, log_path = Path(f"{directory}.downloads"), Path(f"{directory}.log")
    for stale_directory in (directory, downloads):
        shutil.rmtree(stale_directory, ignore_errors=True)
        stale_directory.mkdir()
    with log_path.open("w") as log:
        # The child inherits the lock, so if it outlives this process the next fetch waits for it.
        child = subprocess.Popen(
            build_command(directory, downloads),
            cwd=downloads,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock_fd],
        )
    try:
        _show_progress(title, child, downloads, console)
    finally:
        child.kill()
        child.wait()
        shutil.rmtree(downloads, ignore_errors=True)
    if child.returncode != 0:
        raise Unavailable(f"Could not fetch {title}; check the network and try again.\n{read_log_tail(log_path)}")


def _show_progress(title: str, child: subprocess.Popen[bytes], downloads: Path, console: Console) -> None:
    printed_at = time.monotonic()
    with console.status(title) as status:
        while child.poll() is None:
            time.sleep(0.5)
            progress = f"  {title}: {_measure_size_mb(downloads)} MB"
            status.update(progress)
            if not console.is_terminal and time.monotonic() - printed_at > PROGRESS_LOG_INTERVAL_S:
                console.print(progress)
                printed_at = time.monotonic()


def _measure_size_mb(directory: Path) -> int:
    size = 0
    for parent, _, names in os.walk(directory):
        for name in names:
            with suppress(FileNotFoundError):  # Downloads are renamed as they finish.
                size += os.lstat(os.path.join(parent, name)).st_size
    return size // 1_000_000
