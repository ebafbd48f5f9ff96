"""Import a connector's own Python files: tools, mapping functions and signing code."""

import hashlib
import sys
import traceback
from pathlib import Path
from types import ModuleType

from reach.protocol.errors import InvalidInput, ReachError


def import_file(path: Path) -> ModuleType:
    """Execute the file at `path` as a new module that can import its sibling modules.

    Raises InvalidInput, with the line number, if the file raises.
    """
    absolute_path = path.resolve()
    module = ModuleType(f"{absolute_path.stem}_{hashlib.sha256(bytes(absolute_path)).hexdigest()[:8]}")
    module.__file__ = str(absolute_path)
    sys.modules[module.__name__] = module  # Dataclasses and pydantic resolve annotations through sys.modules.
    if str(absolute_path.parent) not in sys.path:
        sys.path.append(str(absolute_path.parent))  # Appended, so that a sibling such as http.py shadows no module.
    try:
        exec(compile(absolute_path.read_bytes(), absolute_path, "exec"), module.__dict__)
    except Exception as error:
        line_numbers = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(absolute_path)
        ]
        line_number = line_numbers[-1] if line_numbers else getattr(error, "lineno", None)
        reason = error.message if isinstance(error, ReachError) else f"{type(error).__name__}: {error}"
        raise InvalidInput(f"{path}, line {line_number}: {reason}" if line_number else f"{path}: {reason}") from error
    return module
