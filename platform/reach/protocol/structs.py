"""The base of the records that only the platform writes, and the one place where msgspec and pydantic meet.

What people, agents and connectors write is a pydantic model, for its validation and error messages. What the platform
writes (invocations, commands and ledger entries) is a msgspec struct, which validates only when it is decoded and is
several times cheaper to build.

No model holds a struct. A struct may hold a model such as Outcome, because that class is also the SDKs' public API and
a struct copy would duplicate its fields and rules. The two hooks below convert those fields, and ExactDecimal.
"""

from copy import copy
from functools import cache
from typing import Any, Self

import msgspec
from pydantic import BaseModel

from reach.protocol import json_codec
from reach.protocol.errors import Malformed


def serialized_default[T](default: T) -> T:
    """Return a field whose `default` is always serialized, so that readers in other languages need not know it."""
    return msgspec.field(default_factory=lambda: copy(default))


_encode = msgspec.json.Encoder(enc_hook=lambda value: msgspec.Raw(json_codec.encode(value, exclude_none=True))).encode


def _validate_model(model: Any, value: Any) -> Any:
    return model.model_validate(value)


@cache
def _get_decoder(struct: type) -> Any:
    return msgspec.json.Decoder(struct, dec_hook=_validate_model, float_hook=json_codec.parse_decimal).decode


# No struct is part of a cycle, so the collector need not follow them.
class Struct(msgspec.Struct, omit_defaults=True, gc=False):
    @classmethod
    def from_json(cls, text: bytes | str) -> Self:
        """Decode `text`, ignoring unknown fields. Raises Malformed."""
        try:
            struct: Self = _get_decoder(cls)(text)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Malformed(str(error)) from None
        return struct

    def replace(self, **changes: Any) -> Self:
        return msgspec.structs.replace(self, **changes)


def encode(event: Struct | BaseModel) -> bytes:
    """Return `event` as JSON, without the fields that are None."""
    if isinstance(event, Struct):
        return _encode(event)
    return json_codec.encode(event, exclude_none=True)


def to_json_data(event: Struct | BaseModel) -> dict[str, Any]:
    """Return `encode(event)` as JSON data."""
    data: dict[str, Any] = _get_decoder(dict)(encode(event))
    return data
