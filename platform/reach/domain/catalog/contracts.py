"""Compares two declarations of a tool or service, and describes the differences that affect its contract."""

import math
import operator
from collections.abc import Iterator
from typing import Any

from reach.domain.catalog.items import Release
from reach.protocol.tool import ServiceSpec, ToolSpec
from reach.protocol.units import parse_rate

DOCUMENTATION_KEYWORDS = ("description", "title", "examples", "example")
NAME_MAP_SUFFIXES = (".properties", ".$defs", ".definitions")
SCHEMA_FIELDS = ("version", "effect", "parameters", "returns")
# Fields of a ToolSpec in which a worker may differ from the registry without changing what is allowed, repeated,
# undone or masked. Any field that is not listed must match.
TUNABLE_FIELDS = {
    *("name", "description", "examples", "exclude_keywords", "method", "path", "fallback"),
    *("timeout_s", "retries", "cache_ttl_s", "max_bytes", "probe"),
}


def _iter_differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        # Under `properties` and `$defs`, a key such as `title` is a name and not a keyword.
        has_keywords = path.startswith(("parameters", "returns")) and not path.endswith(NAME_MAP_SUFFIXES)
        for key in sorted(old.keys() | new.keys()):
            if not (has_keywords and key in DOCUMENTATION_KEYWORDS):
                yield from _iter_differences(old.get(key), new.get(key), f"{path}.{key}")
    elif path.endswith(".required") and isinstance(old, list) and isinstance(new, list) and set(old) == set(new):
        return
    elif old != new:
        yield f"{path}: " + ("added" if old is None else "removed" if new is None else f"{old!r} -> {new!r}")


def find_schema_differences(old: ToolSpec, new: ToolSpec) -> list[str]:
    return [
        difference
        for part in SCHEMA_FIELDS
        for difference in _iter_differences(getattr(old, part), getattr(new, part), part)
    ]


def find_contract_differences(registered: ToolSpec, running: ToolSpec) -> list[str]:
    """Return the differences that matter because the platform enforces `registered` and ignores `running`."""
    ignored = {*TUNABLE_FIELDS, *SCHEMA_FIELDS, "sensitive"}
    old, new = registered.model_dump(exclude=ignored), running.model_dump(exclude=ignored)
    differences = [difference for name in old for difference in _iter_differences(old[name], new[name], name)]
    if unmasked_names := sorted(set(running.sensitive) - set(registered.sensitive)):
        differences.append(f"sensitive: added {', '.join(unmasked_names)}")
    return find_schema_differences(registered, running) + differences


def find_lowered_limits(release: Release, spec: ServiceSpec) -> list[str]:
    """Return the limits that `spec` sets below those of `release`. The hub enforces only the registered ones."""

    def get_capacity(limit: int | str | None) -> float:
        return math.inf if limit is None else limit if isinstance(limit, int) else operator.truediv(*parse_rate(limit))

    return [
        f"{name}: {getattr(release, name)!r} -> {getattr(spec, name)!r}"
        for name in ("concurrency_limit", "job_slots", "rate_limit")
        if get_capacity(getattr(spec, name)) < get_capacity(getattr(release, name))
    ]
