"""Excerpts of child processes' logs, for error messages."""

from pathlib import Path

TAIL_BYTES = 8000
TAIL_LINES = 30


def read_log_tail(log: Path, start_offset: int = 0) -> str:
    """Return a line that names `log`, followed by its last lines after byte `start_offset`."""
    with log.open("rb") as file:
        file.seek(max(start_offset, log.stat().st_size - TAIL_BYTES))
        lines = file.read().decode(errors="replace").splitlines()[-TAIL_LINES:]
    return "\n".join([f"End of {log}:", *(f"  {line}" for line in lines)])
