"""Exact decimal amounts."""

from decimal import Context, Decimal, Inexact, InvalidOperation
from typing import Any

from reach.protocol import json_codec, limits
from reach.protocol.expression_numbers import DECIMAL_TEXT

# Wide enough for the sum of any number of amounts. The default context would round to 28 digits.
EXACT = Context(prec=4 * limits.BUDGET_AMOUNT_DIGITS, traps=[Inexact, InvalidOperation])
ZERO = Decimal(0)


def parse_number(value: Any) -> Decimal | None:
    """Return the finite number that the JSON value `value` is, or spells as a string; otherwise None."""
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal | str):
        return None
    if isinstance(value, str) and not (len(value) <= limits.NUMBER_DIGITS and DECIMAL_TEXT.fullmatch(value)):
        return None
    try:
        number = Decimal(value) if isinstance(value, str) else json_codec.to_decimal(value)
    except InvalidOperation:  # The exponent is out of range.
        return None
    return number if number.is_finite() else None


def parse_amount(value: Any) -> Decimal:
    """Return `value` as an amount. Raise ValueError, which never quotes `value`, if it is not one."""
    if (number := parse_number(value)) is None:
        raise ValueError("must be a decimal number")
    if number < 0:
        raise ValueError("must not be negative")
    digit_count = limits.BUDGET_AMOUNT_DIGITS
    try:
        if number < 10**digit_count:
            return EXACT.quantize(number.copy_abs(), Decimal(1).scaleb(-digit_count)).normalize(EXACT)
    except Inexact:
        pass
    raise ValueError(f"is limited to {digit_count} digits on each side of the decimal point")


def format_amount(amount: Decimal) -> str:
    """Return `amount` with no exponent and no trailing zero."""
    return format(amount.normalize(EXACT), "f")
