"""JSON that keeps the value of every number. All data of agents and backends passes through this module.

A JSON number is an `int`, a `float` if the float's `repr` has the same value, and otherwise an `ExactDecimal`.
pydantic alone would round the last kind when it reads, and quote it when it writes.
"""

import json
import re
import secrets
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from typing import Any

import msgspec
from pydantic import BaseModel, ValidationError
from pydantic_core import SchemaSerializer, core_schema, from_json, to_json, to_jsonable_python

from reach.protocol import limits

# Neither pydantic nor `json` can write a raw number, so each writes a marked string, which is then unquoted.
# The marker is random and never leaves the process, so data cannot imitate it. A pydantic error quotes the first and
# last 25 characters of a long input, which `remove_markers` would not match, so the padding keeps those constant.
_PADDING = "_" * 25
_MARKER = _PADDING + secrets.token_hex(16) + _PADDING
_MARKED_TEXT = re.compile(f'"{_MARKER}([-+.\\w]+)"')
_MARKED_BYTES = re.compile(_MARKED_TEXT.pattern.encode())


class _SerializationContext(dict[str, Any]):
    """An empty dict to the serializers of users' models, which also receive it."""

    has_markers = False


def _serialize_decimal(value: Decimal, info: core_schema.SerializationInfo[Any]) -> str:
    if not isinstance(info.context, _SerializationContext):
        return str(value)
    info.context.has_markers = True
    return f"{_MARKER}{value}"


class ExactDecimal(Decimal):
    """A JSON number that a float would round. It is written as a number, whereas a plain `Decimal` is a string."""

    __slots__ = ()
    __pydantic_serializer__ = SchemaSerializer(
        core_schema.any_schema(
            serialization=core_schema.plain_serializer_function_ser_schema(
                _serialize_decimal, info_arg=True, when_used="json"
            )
        )
    )


type Number = int | float | ExactDecimal


def parse_decimal(text: str) -> float | ExactDecimal:
    """Return the number that `text` spells, as a float if that keeps its value.

    Raises ValueError if `text` is not a finite number, or is past `limits.NUMBER_DIGITS`.
    """
    rounded = float(text)
    # A normal float keeps any 15 digits.
    if (len(text) <= 15 and 1e-300 < abs(rounded) < 1e300) or (repr(rounded) == text and text[-1].isdigit()):
        return rounded
    try:
        exact = ExactDecimal(text)
    except InvalidOperation:
        exact = None
    if exact is not None and not exact.is_finite():
        raise ValueError(f"{text} is not a finite number")
    if exact is None or len(text) > limits.NUMBER_DIGITS or abs(exact.adjusted()) >= limits.NUMBER_DIGITS:
        raise ValueError(f"a number is past the limit of {limits.NUMBER_DIGITS} digits")
    return rounded if Decimal(repr(rounded)) == exact else exact


def parse_number(text: str) -> Number:
    """Like `parse_decimal`, but `text` with no fraction and no exponent gives an int."""
    return int(text) if text.strip().lstrip("+-").isdecimal() else parse_decimal(text)


def to_decimal(number: int | float | Decimal) -> Decimal:
    """Return the value that `number` has in JSON, for exact arithmetic: 0.1 is one tenth."""
    return Decimal(repr(number) if isinstance(number, float) else number)


def replace_decimals(value: Any, convert: Callable[[ExactDecimal], Any]) -> Any:
    """Return the JSON data `value` with `convert` applied to each ExactDecimal. `value` itself is not changed."""
    try:
        msgspec.json.encode(value)  # The quickest way to find that there is none, since msgspec refuses the type.
    except TypeError, ValueError:
        return map_scalars(value, lambda scalar: convert(scalar) if isinstance(scalar, ExactDecimal) else scalar)
    return value


def map_scalars(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of the JSON data `value` with `convert` applied to all that is not a dict or a list."""
    if isinstance(value, dict):
        return {key: map_scalars(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [map_scalars(item, convert) for item in value]
    return convert(value)


_CHARACTER_CLASSES = bytes.maketrans(b"123456789.+-E]} \t\r\n", b"000000000000e,,,,,,")
_LONG_EXPONENT = re.compile(rb"0e000+(?:,|\Z)")
# A document of this size cannot exceed the 200 levels that `from_json` allows, and has so few numbers that one
# pass with a hook for each is cheaper than a scan.
_MAX_SHORT_BYTES = 400
_decode_exactly = msgspec.json.Decoder(float_hook=parse_decimal).decode


def may_be_rounded(content: bytes | str) -> bool:
    """Return False if floats hold every number in `content`. This is much cheaper than a hook for each number."""
    classes = (content.encode() if isinstance(content, str) else content).translate(_CHARACTER_CLASSES)
    return b"0000000000000000" in classes or (b"0e000" in classes and _LONG_EXPONENT.search(classes) is not None)


def _is_rounded(content: bytes | str) -> bool:
    """A full-precision float passes `may_be_rounded`. Printing all floats at once clears those far more quickly."""
    texts: list[str] = []
    msgspec.json.Decoder(float_hook=texts.append).decode(content)
    numbers = f"[{','.join(texts)}]"
    if (printed_numbers := to_json(from_json(numbers)).decode()) == numbers:
        return False
    printed_texts = printed_numbers[1:-1].split(",")
    changed_texts = (text for text, printed in zip(texts, printed_texts, strict=False) if text != printed)
    return any(isinstance(parse_decimal(text), ExactDecimal) for text in changed_texts)


def decode(content: bytes | str) -> Any:
    """Parse JSON. Raises ValueError if `content` is not valid JSON, which NaN and lone surrogates are not."""
    if isinstance(content, str):
        content = content.encode()
    if len(content) <= _MAX_SHORT_BYTES:
        try:
            return _decode_exactly(content)
        except ValueError:
            pass  # `from_json` names the line and column.
    value = from_json(content, allow_inf_nan=False)  # Always, since it also limits the depth.
    return _decode_exactly(content) if may_be_rounded(content) and _is_rounded(content) else value


def decode_model[M: BaseModel](model: type[M], content: bytes | str) -> M:
    """Like `model.model_validate_json`, but exact in untyped fields. Raises ValidationError."""
    if not may_be_rounded(content):
        return model.model_validate_json(content)
    try:
        value = decode(content)
    except ValueError as error:
        details: Any = {"type": "json_invalid", "input": content, "ctx": {"error": str(error)}}
        raise ValidationError.from_exception_data(model.__name__, [details]) from None
    return model.model_validate(value)


def encode(value: Any, **options: Any) -> bytes:
    """Like `pydantic_core.to_json`, with the same `options`."""
    context = _SerializationContext()
    content = to_json(value, context=context, **options)
    return unmark_json(content) if context.has_markers else content


def to_json_value(value: Any, **options: Any) -> Any:
    """Like `pydantic_core.to_jsonable_python`, with the same `options`."""
    context = _SerializationContext()
    data = to_jsonable_python(value, context=context, **options)
    return unmark_data(data) if context.has_markers else data


def mark_data(value: Any) -> Any:
    """Replace each ExactDecimal with a marked string, which survives a library that reads and writes its own JSON."""
    return replace_decimals(value, lambda number: f"{_MARKER}{number}")


def unmark_data(value: Any) -> Any:
    """Undo `mark_data`."""

    def unmark_scalar(scalar: Any) -> Any:
        is_marked = isinstance(scalar, str) and scalar.startswith(_MARKER)
        return parse_number(scalar.removeprefix(_MARKER)) if is_marked else scalar

    return map_scalars(value, unmark_scalar)


def remove_markers(text: str) -> str:
    """Return `text`, such as a library's error message, with each marked string as the number's own text."""
    return text.replace(_MARKER, "")


def mark_json(content: bytes) -> bytes:
    """Apply `mark_data` to a JSON document. Content that is not JSON is left for its reader to refuse."""
    if may_be_rounded(content):
        with suppress(ValueError):
            return to_json(mark_data(decode(content)))
    return content


def unmark_json(content: bytes) -> bytes:
    """Turn each marked string in `content` into a number."""
    return _MARKED_BYTES.sub(rb"\1", content)


def build_formatter(default: Callable[[Any], Any] | None = None, **options: Any) -> Callable[[Any], str]:
    """Return a function like `json.dumps(value, default=default, **options)`, for sorted keys or spaced output."""

    def serialize_unknown(value: Any) -> Any:
        if isinstance(value, ExactDecimal):
            return f"{_MARKER}{value}"
        if default is None:
            raise TypeError(f"a value of type {type(value).__name__} is not JSON data")
        return default(value)

    encode_marked = json.JSONEncoder(default=serialize_unknown, **options).encode

    def format_json(value: Any) -> str:
        text = encode_marked(value)
        return _MARKED_TEXT.sub(r"\1", text) if _MARKER in text else text

    return format_json
