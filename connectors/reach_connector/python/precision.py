"""Reject a number that a Python tool's `float` annotation would round."""

import math
from decimal import Decimal
from typing import Any

from pydantic import BaseModel

from reach.protocol import json_codec
from reach_connector.errors import ToolError


def _collect_numbers(data: Any) -> list[Any]:
    if isinstance(data, dict | list | tuple | set | frozenset):
        items = data.values() if isinstance(data, dict) else data
        return [number for item in items for number in _collect_numbers(item)]
    return [data] if isinstance(data, int | float | Decimal) else []


def _is_rounded(number: int | Decimal, rounded: float) -> bool:
    # Some languages print every double with 17 digits, so 0.10000000000000001 is their representation of 0.1.
    return not math.isfinite(rounded) or number not in (json_codec.to_decimal(rounded), Decimal(f"{rounded:.17g}"))


def check_precision(params: dict[str, Any], parsed: BaseModel) -> None:
    """Raise ToolError if validating `params` as `parsed` has rounded a number."""
    if not json_codec.may_be_rounded(json_codec.encode(params)):
        return
    for name, value in parsed.model_dump(by_alias=True, exclude_unset=True, warnings=False).items():
        sent_numbers = _collect_numbers(params.get(name))
        new_floats = {number for number in _collect_numbers(value) if isinstance(number, float)}
        new_floats -= {number for number in sent_numbers if isinstance(number, float)}
        for number in sent_numbers:
            if (rounded := float(Decimal(number))) in new_floats and _is_rounded(number, rounded):
                fault = "has more digits than this tool's float can hold"
                raise ToolError(f"{name} {fault}. Nothing was run.", code="invalid_params", fields={name: fault})
