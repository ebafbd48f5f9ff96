"""Detects misspelled REACH_* environment variables, which are otherwise silently ignored."""

import difflib
import os
from collections.abc import Iterator
from typing import get_args

from pydantic import BaseModel

from reach.operations.doctor.findings import DoctorFinding
from reach.settings import Settings


def iterate_known_variables() -> Iterator[str]:
    yield from ("CONFIG", "CACHE_DIR", "TRAINING_PYTHON")
    for name, field in Settings.model_fields.items():
        yield name.upper()
        for section in (field.annotation, *get_args(field.annotation)):
            if isinstance(section, type) and issubclass(section, BaseModel):
                yield from (f"{name}__{key}".upper() for key in section.model_fields)


def check_variables() -> Iterator[DoctorFinding]:
    known = list(iterate_known_variables())
    for variable in sorted(os.environ):
        name = variable.upper().removeprefix("REACH_")
        if variable.upper().startswith("REACH_") and name not in known:
            # A connector may define its own variables, so report only close matches.
            for suggestion in difflib.get_close_matches(name, known, 1, 0.7):
                yield DoctorFinding(
                    "warning", "settings", f"{variable} is not a known setting.", f"Did you mean REACH_{suggestion}?"
                )
