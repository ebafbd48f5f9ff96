"""Exact arithmetic and comparison for CEL.

A number that CEL cannot hold passes through it as a box: bytes, which JSON data never contains. Operators work on
fractions, so `19.99 * 100` is 1999, and a quotient such as 10/3 is exact until it has to be written out.
"""

import math
import operator
import re
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from decimal import Context, Decimal, Inexact
from fractions import Fraction
from functools import cache
from typing import Any

from reach.protocol import json_codec, limits

OPERATE, CONVERT = "_operate", "_convert"
CONVERSIONS = ("int", "double", "string")
BOX_PREFIX = b"\xffnumber:"
MAX_BITS = int((limits.NUMBER_DIGITS - 1) * math.log2(10))
MAX_ROUNDING_DIGITS = 100
SQUARED_BITS_PER_STEP = 50_000
INTEGER_TEXT = re.compile(r"[-+]?[0-9]+")
DECIMAL_TEXT = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?")
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul}

type ExactNumber = int | Fraction  # A Fraction is a CEL double, even when it is whole.


@dataclass(slots=True)
class StepBudget:
    """The estimate of an expression's steps assumes short numbers, so long ones are charged as they occur."""

    used_steps: float = 0

    def charge_number(self, number: ExactNumber) -> None:
        bit_count = number.numerator.bit_length() + number.denominator.bit_length()
        self.used_steps += bit_count**2 // SQUARED_BITS_PER_STEP
        self.check_limit()

    def check_limit(self) -> None:
        if self.used_steps > limits.EXPRESSION_STEPS:
            raise ValueError(f"its long numbers take it past the limit of {limits.EXPRESSION_STEPS} steps")


STEP_BUDGET: ContextVar[StepBudget] = ContextVar("step_budget")


def has_long_number(value: Any) -> bool:
    """Return True if the JSON data `value` holds a number that CEL would round, or compare inexactly."""
    if isinstance(value, dict | list):
        return any(map(has_long_number, value.values() if isinstance(value, dict) else value))
    if isinstance(value, float):
        return abs(value) >= 2**53  # CEL rounds an int in order to compare it with a double.
    return abs(value) >= 2**63 if type(value) is int else isinstance(value, Decimal)


def box_number(value: Any) -> Any:
    if isinstance(value, Decimal):
        return BOX_PREFIX + format(value, "E").encode()
    if type(value) is int and abs(value) >= 2**63:
        return BOX_PREFIX + str(value).encode()
    return value


def unbox_number(value: Any) -> Any:
    """Raises ValueError for a quotient that has no finite decimal form."""
    if not _is_box(value):
        return value
    if b"/" in value:
        raise ValueError("a division has no exact decimal result; use round(number, digits)")
    return json_codec.parse_number(value.removeprefix(BOX_PREFIX).decode())


def wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` for CEL to call, so that it receives and returns numbers in place of boxes."""

    def call_unboxed(*arguments: Any) -> Any:
        return json_codec.map_scalars(function(*json_codec.map_scalars(list(arguments), unbox_number)), box_number)

    return call_unboxed


def _is_box(value: Any) -> bool:
    return isinstance(value, bytes) and value.startswith(BOX_PREFIX)


def _to_exact(value: Any) -> ExactNumber | None:
    """Return None if the CEL value is not a finite number."""
    if not (_is_box(value) or (isinstance(value, float) and math.isfinite(value))):
        return value if type(value) is int else None
    budget = STEP_BUDGET.get()
    budget.check_limit()
    if _is_box(value) and b"/" in value:
        numerator, denominator = value.removeprefix(BOX_PREFIX).split(b"/")
        number: ExactNumber = Fraction(int(numerator), int(denominator))
    else:
        value = unbox_number(value)
        number = value if isinstance(value, int) else Fraction(json_codec.to_decimal(value))
    budget.charge_number(number)
    return number


def _from_exact(number: ExactNumber) -> Any:
    bit_counts = number.numerator.bit_length(), number.denominator.bit_length()
    if max(bit_counts) > MAX_BITS:
        raise ValueError(f"a result is past the limit of {limits.NUMBER_DIGITS} digits")
    STEP_BUDGET.get().charge_number(number)
    if isinstance(number, int):
        return box_number(number)
    try:
        # A quotient that terminates has fewer digits than its operands have bits.
        quotient = Context(prec=sum(bit_counts), traps=[Inexact]).divide(number.numerator, number.denominator)
    except Inexact:
        return BOX_PREFIX + str(number).encode()
    return box_number(json_codec.parse_decimal(str(quotient)))


def _replace_box(value: Any) -> Any:
    """Return a number of the same CEL type as a box, for an operation in which only the type matters."""
    return (0 if isinstance(_to_exact(value), int) else 0.0) if _is_box(value) else value


@cache
def _compile_builtin(source: str) -> Any:
    import cel

    return cel.compile(source)


def _to_comparable(value: Any) -> Any:
    """A number is wrapped, since Python has `True == 1` and CEL does not."""
    number = _to_exact(value)
    return value if number is None else (number,)


def _apply_operator(left: Any, symbol: str, right: Any) -> Any:
    if symbol in ("==", "!=") or (symbol == "in" and isinstance(right, list)):
        left, right = json_codec.map_scalars([left, right], _to_comparable)
        return left in right if symbol == "in" else (left == right) is (symbol == "==")
    if symbol == "+" and type(left) is type(right) is str:
        return left + right
    a, b = _to_exact(left), _to_exact(right)
    if a is None or b is None or symbol == "in":
        operands = {"a": None if symbol == "in" and _is_box(left) else _replace_box(left), "b": _replace_box(right)}
        return _compile_builtin(f"a {symbol} b").execute(operands)
    if symbol in COMPARISONS:
        return COMPARISONS[symbol](a, b)
    if symbol in ARITHMETIC:
        return _from_exact(ARITHMETIC[symbol](a, b))
    if not b:
        raise ValueError("division by zero")
    quotient = Fraction(a) / b
    if symbol == "%":
        return _from_exact(a - b * math.trunc(quotient))
    return _from_exact(math.trunc(quotient) if isinstance(a, int) and isinstance(b, int) else quotient)


def apply_operators(value: Any, *symbols_and_operands: Any) -> Any:
    for symbol, operand in zip(symbols_and_operands[::2], symbols_and_operands[1::2], strict=True):
        value = _apply_operator(value, symbol, operand)
    return value


def convert_value(name: str, value: Any) -> Any:
    """Apply one of CONVERSIONS, or negate. For `type`, return a value that CEL's own function can be given."""
    if name == "type":
        return _replace_box(value)
    if name == "string":
        if _is_box(value):
            return format(json_codec.to_decimal(unbox_number(value)), "f")
    elif isinstance(value, str) and name != "-":
        if (INTEGER_TEXT if name == "int" else DECIMAL_TEXT).fullmatch(value):
            return box_number(json_codec.parse_number(value) if name == "int" else json_codec.parse_decimal(value))
    elif (number := _to_exact(value)) is not None:
        return _from_exact(-number if name == "-" else math.trunc(number) if name == "int" else Fraction(number))
    return _compile_builtin(f"{name}(a)").execute({"a": value})


def round_number(value: Any, digits: Any = None) -> Any:
    """CEL's `round`: halves go away from zero. The result is an int if `digits` is left out."""
    number = _to_exact(value)
    if number is None or not (digits is None or (type(digits) is int and 0 <= digits <= MAX_ROUNDING_DIGITS)):
        raise ValueError(f"round takes a number, and optionally a digit count from 0 to {MAX_ROUNDING_DIGITS}")
    scale = 10 ** (digits or 0)
    scaled = math.floor(abs(number) * scale + Fraction(1, 2)) * (-1 if number < 0 else 1)
    return _from_exact(scaled if digits is None else Fraction(scaled, scale))


FUNCTIONS: dict[str, Callable[..., Any]] = {OPERATE: apply_operators, CONVERT: convert_value, "round": round_number}
