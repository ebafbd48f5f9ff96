"""The env file of `reach dev`, in the syntax that a POSIX shell and python-dotenv read alike."""

import re
from collections.abc import Mapping
from pathlib import Path

from dotenv import dotenv_values

from reach.protocol.errors import InvalidInput


def read_env_file(path: Path) -> dict[str, str]:
    return {name: value or "" for name, value in dotenv_values(path, interpolate=False).items()}


def format_env_file(variables: Mapping[str, str]) -> str:
    """Return one line for each of `variables`. Raises InvalidInput for a value that cannot be quoted."""
    return "".join(f"{name}={_quote_value(name, value)}\n" for name, value in variables.items())


def _quote_value(name: str, value: str) -> str:
    if "\n" in value or "\r" in value:
        raise InvalidInput(f"{name} has a line break in its value, which an env file cannot hold.")
    if re.fullmatch(r"[\w@%+=:,./?-]*", value):
        return value  # Unquoted where possible, because other programs read each line literally.
    if not re.search(r"'|\\(\\|$)", value):  # python-dotenv takes these as escapes even in single quotes.
        return f"'{value}'"
    if re.search("[$`]", value):
        raise InvalidInput(f"{name} has both ' or \\ and $ or ` in its value, which an env file cannot hold.")
    return '"' + re.sub(r'["\\]', r"\\\g<0>", value) + '"'
