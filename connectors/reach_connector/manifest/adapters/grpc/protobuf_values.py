"""Convert between JSON data and protobuf messages, with no change to any number."""

from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from google.protobuf import json_format
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from google.rpc import error_details_pb2, status_pb2

from reach.protocol import json_codec
from reach_connector.errors import ToolError
from reach_connector.manifest.adapters.base import convert_fractions
from reach_connector.service.reply import UnreadableReplyError

WRAPPERS_FILE = "google/protobuf/wrappers.proto"
INT64_TYPES = (FieldDescriptor.CPPTYPE_INT64, FieldDescriptor.CPPTYPE_UINT64)
# Every numeric field that accepts an integer up to this size holds it exactly, a 32-bit float too.
MAX_SAFE_INTEGER = 2**24


def encode_message(data: Any, message: Any, pool: Any) -> bytes:
    """Fill `message` from `data` and serialize it. Raises ToolError if a value does not fit or would be rounded."""
    if message.DESCRIPTOR.file.name == WRAPPERS_FILE:
        data = data.get("value", data)  # Its JSON form is the bare value.
    try:
        json_format.ParseDict(convert_fractions(data, _convert_number), message, descriptor_pool=pool)
    except (json_format.ParseError, OverflowError, TypeError, ValueError) as error:
        raise ToolError(f"The parameters do not fit the proto: {error}", code="invalid_params") from None
    if numbers := list(_find_roundable_numbers(data)):
        stored = _convert_to_json(message, pool, use_integers_for_enums=True)
        stored_counts = Counter(number for _, number in _find_roundable_numbers(stored))
        for path, number in numbers:
            stored_counts[number] -= 1
            if stored_counts[number] < 0:
                problem = "has more digits than its floating-point field holds"
                raise ToolError(f"{path} {problem}. Nothing was sent.", code="invalid_params", fields={path: problem})
    encoded: bytes = message.SerializeToString()
    return encoded


def decode_message(encoded: bytes, message_class: Any, pool: Any) -> Any:
    try:
        return _convert_to_json(message_class.FromString(encoded), pool)
    except (DecodeError, json_format.Error, TypeError, ValueError) as error:
        raise UnreadableReplyError(f"the reply does not fit the proto ({error})") from None


def decode_error_details(trailers: Any) -> list[Any]:
    """Return the google.rpc.BadRequest details in a call's trailing metadata, which name the faulty fields."""
    encoded = next((value for name, value in trailers or () if name == "grpc-status-details-bin"), b"")
    try:
        return [
            json_format.MessageToDict(bad_request)
            for detail in status_pb2.Status.FromString(encoded).details
            if detail.Unpack(bad_request := error_details_pb2.BadRequest())
        ]
    except DecodeError:
        return []


def _convert_number(number: Decimal) -> int | float:
    return int(number) if number and number == number.to_integral_value() else float(number)


def _find_roundable_numbers(data: Any, path: str = "") -> Iterator[tuple[str, Decimal]]:
    if isinstance(data, dict | list):
        for key, item in data.items() if isinstance(data, dict) else enumerate(data):
            yield from _find_roundable_numbers(item, f"{path}.{key}" if path else str(key))
    elif isinstance(data, int | float | Decimal) and not (data == int(data) and abs(int(data)) <= MAX_SAFE_INTEGER):
        yield path or "value", json_codec.to_decimal(data)


def _convert_to_json(message: Any, pool: Any, **options: Any) -> Any:
    data = json_format.MessageToDict(
        message,
        always_print_fields_with_no_presence=True,  # Otherwise fields with zero values would be omitted.
        preserving_proto_field_name=True,
        unquote_int64_if_possible=True,
        descriptor_pool=pool,
        **options,
    )
    return _unquote_message(data, message.DESCRIPTOR, pool)


def _unquote_message(data: Any, descriptor: Any, pool: Any) -> Any:
    """Convert the 64-bit integers in `data` to numbers. Protobuf's JSON form quotes those above 2^53."""
    if descriptor.file.name == WRAPPERS_FILE:
        return _unquote_field(data, descriptor.fields_by_name["value"], pool)
    if descriptor.full_name == "google.protobuf.Any" and "@type" in data:
        descriptor = pool.FindMessageTypeByName(data["@type"].rpartition("/")[2])
    if isinstance(data, dict) and descriptor.file.name != "google/protobuf/struct.proto":
        fields = descriptor.fields_by_name
        for name, value in data.items():
            if isinstance(value, str | dict | list) and name in fields:
                data[name] = _unquote_field(value, fields[name], pool)
    return data


def _unquote_field(value: Any, field: Any, pool: Any) -> Any:
    message_type = field.message_type
    if message_type is None and field.cpp_type not in INT64_TYPES:
        return value
    if isinstance(value, list):
        return [_unquote_field(item, field, pool) for item in value]
    if message_type is None:
        return int(value)
    if message_type.GetOptions().map_entry:
        return {key: _unquote_field(item, message_type.fields_by_name["value"], pool) for key, item in value.items()}
    return _unquote_message(value, message_type, pool)
