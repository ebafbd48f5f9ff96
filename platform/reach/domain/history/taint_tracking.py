"""Tracks sensitive values through a plan's `${…}` expressions, which can change both their name and their text.

- Forward: a parameter that is computed from a sensitive field, such as half of a salary, is sensitive.
- Backward: a field that a later step passes to a sensitive parameter is sensitive, even before that step runs.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from reach.domain.history.mask import Mask
from reach.protocol import expressions
from reach.protocol.expressions import ExpressionError
from reach.protocol.tool import MASK

FIELD_PATH = re.compile(r"""(?<![\w.])(?:params|user|steps|result)(?:\.\w+|\[(?:\d+|'[^']*'|"[^"]*")\])+""")
PATH_SEGMENT = re.compile(r"""'([^']*)'|"([^"]*)"|(\w+)""")


def _list_expressions(template: Any) -> list[str]:
    with suppress(ExpressionError):  # A plan with an invalid expression still has a trace.
        return list(expressions.iter_embedded_expressions(template))
    return []


def _split_path(source: str) -> list[str]:
    return ["".join(groups) for groups in PATH_SEGMENT.findall(source)]


def _resolve_path(path: str, variables: Mapping[str, Any]) -> Any:
    value: Any = variables
    for segment in _split_path(path):
        if isinstance(value, dict):
            value = value.get(segment)
        elif isinstance(value, list) and segment.isdecimal():
            value = value[int(segment)] if int(segment) < len(value) else None
        else:
            break  # The segment is a method, as in `params.card.trim()`.
    return value


def _iter_leaves(template: Any, value: Any, mask: Mask) -> Iterator[tuple[Any, Any, bool]]:
    """Yield each part of `template`, the value that it produced, and whether its name is sensitive."""
    if isinstance(template, dict):
        for name, part in template.items():
            item = value.get(name) if isinstance(value, dict) else None
            yield from [(part, item, True)] if mask.is_sensitive(name) else _iter_leaves(part, item, mask)
    elif isinstance(template, list):
        for index, part in enumerate(template):
            yield from _iter_leaves(
                part, value[index] if isinstance(value, list) and index < len(value) else None, mask
            )
    else:
        yield template, value, False


def mark_source_values(mask: Mask, template: Any, variables: Mapping[str, Any]) -> None:
    """Add to `mask` the values in `variables` that `template` passes to a sensitive parameter."""
    for part, _, is_sensitive in _iter_leaves(template, None, mask):
        for source in _list_expressions(part) if is_sensitive else ():
            for path in FIELD_PATH.findall(source):
                mask.add_sensitive_values(_resolve_path(path, variables), is_sensitive=True)


def mark_derived_values(mask: Mask, template: Any, params: Any) -> None:
    """Add to `mask` each value in `params` that `template` computed from a sensitive field."""
    for part, value, is_sensitive in _iter_leaves(template, params, mask):
        if is_sensitive or value is None or MASK in str(value):
            continue
        sources = [source for source in _list_expressions(part) if any(map(mask.is_sensitive, _split_path(source)))]
        # A plain copy is masked in place, so that the text around it stays readable. If the mask does not know it,
        # the plan has restarted and dropped the result that it came from.
        if sources and not (all(map(FIELD_PATH.fullmatch, sources)) and mask.mask_data(value) != value):
            mask.add_sensitive_values(value, is_sensitive=True)
