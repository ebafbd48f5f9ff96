"""Computes the join key, which identical writes share."""

import hashlib
import re
from decimal import Decimal
from typing import Any

import msgspec

from reach.protocol import json_codec
from reach.protocol.call import Call, Target, ValidatedPlan

_encode_sorted = msgspec.json.Encoder(order="sorted", enc_hook=lambda number: msgspec.Raw(str(number))).encode
# It matches every number that is not written as an integer, and some strings.
_FRACTION_OR_EXPONENT = re.compile(rb"[.eE][-+]?[0-9]+[],}]")


def has_write_effect(target: Target | None, plan: ValidatedPlan | None) -> bool:
    if plan:
        return any(step.effect == "write" for step in plan.steps)
    return target is not None and target.effect == "write"


def compute_join_key(
    call: Call, target: Target | None, plan: ValidatedPlan | None, not_before: float | None
) -> str | None:
    """Return a digest that ignores key order and the spelling of numbers, or None for a read, step or undo.

    `not_before` is part of it, because the same payment scheduled for two dates is two payments.
    """
    if call.is_step or not has_write_effect(target, plan) or (plan and plan.is_undo):
        return None
    request: list[Any] = [target.tool, target.params] if target else []
    if plan:
        steps = [[step.id, step.tool, step.params, step.after, step.when] for step in plan.steps]
        request = [call.tool, plan.params] if call.tool else [None, steps]
    content = [call.agent, call.user, call.session, call.debug, not_before, *request]
    if call.identity:
        content.append(call.identity.key)
    encoded = _encode_sorted(content)
    if _FRACTION_OR_EXPONENT.search(encoded):
        encoded = _encode_sorted(json_codec.map_scalars(content, _normalize_number))
    return hashlib.sha256(encoded).hexdigest()[:32]


def _normalize_number(value: Any) -> Any:
    if not isinstance(value, float | Decimal):
        return value
    number = json_codec.to_decimal(value)
    if number == number.to_integral_value():
        return int(number)
    return value if isinstance(value, float) else json_codec.ExactDecimal(format(number, "f").rstrip("0"))
