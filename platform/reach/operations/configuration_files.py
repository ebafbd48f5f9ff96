"""Reads configuration files from disk, and formats one."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

import yaml

from reach.protocol import limits
from reach.protocol.errors import InvalidInput, TooLarge
from reach.protocol.json_codec import ExactDecimal
from reach.protocol.yaml_loader import StrictLoader

FLOAT_TAG = "tag:yaml.org,2002:float"
SUFFIXES = (".yaml", ".yml", ".json")


def _raise_error(error: OSError) -> NoReturn:
    raise error


def _iter_paths(directory: Path) -> Iterator[Path]:
    # A subdirectory that is skipped silently would have its entries pruned.
    for parent, subdirectories, names in directory.walk(on_error=_raise_error, follow_symlinks=True):
        subdirectories[:] = [name for name in subdirectories if not name.startswith(".")]
        yield from (parent / name for name in names if name.lower().endswith(SUFFIXES) and not name.startswith("."))


def read_configuration_files(path: Path) -> dict[str, str]:
    """Return the text of the file `path`, or of each YAML and JSON file under the directory `path`, by name.

    Hidden files and directories are skipped. Raises InvalidInput if there is no file or one cannot be read.
    """
    texts, size = {}, 0
    try:
        for file_path in sorted(_iter_paths(path)) if path.is_dir() else [path]:
            size += file_path.stat().st_size
            if size > limits.CONFIGURATION_BYTES:
                raise TooLarge(f"{path} is over the limit of {limits.CONFIGURATION_BYTES} bytes.")
            content = file_path.read_bytes()
            try:
                texts[str(file_path)] = content.decode(json.detect_encoding(content))
            except UnicodeDecodeError as error:
                line = content.count(b"\n", 0, error.start) + 1
                raise InvalidInput(f"{file_path}, line {line}: this is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InvalidInput(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not texts:
        raise InvalidInput(f"{path} has no file whose name ends in {', '.join(SUFFIXES)}.")
    return texts


class _Dumper(yaml.CSafeDumper):
    """Quotes each string that either YAML 1.1 or StrictLoader would read as another type."""


for _tag, _pattern in StrictLoader.yaml_implicit_resolvers[None]:
    _Dumper.add_implicit_resolver(_tag, _pattern, None)
_Dumper.add_representer(ExactDecimal, lambda dumper, value: dumper.represent_scalar(FLOAT_TAG, str(value)))


def format_configuration(document: dict[str, Any]) -> str:
    """Return `document` as YAML with one key or list item on each line, which suits a line-based diff."""
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**31 - 1)
