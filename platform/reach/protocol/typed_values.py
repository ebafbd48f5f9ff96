"""Convert the scalars in JSON data by the types that a schema declares for them."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from reach.protocol import json_codec
from reach.protocol.schema_references import resolve_local_reference


def _list_alternatives(schema: Any, root: dict[str, Any], depth: int = 0) -> list[dict[str, Any]]:
    if not isinstance(schema, dict) or depth > 8:
        return []
    branches = [branch for key in ("anyOf", "oneOf", "allOf") for branch in schema.get(key, ())]
    branches.append(resolve_local_reference(schema, root))
    return [
        schema,
        *(alternative for branch in branches for alternative in _list_alternatives(branch, root, depth + 1)),
    ]


def map_typed_scalars(value: Any, schema: Any, root: dict[str, Any], convert: Callable[[Any, set[str]], Any]) -> Any:
    """Return a copy of `value`. `convert` gets each scalar, and the types that `schema` allows for it."""
    options = _list_alternatives(schema, root)
    if isinstance(value, dict):
        property_schemas = {name: field for option in options for name, field in option.get("properties", {}).items()}
        return {
            name: map_typed_scalars(item, property_schemas.get(name), root, convert) for name, item in value.items()
        }
    if isinstance(value, list):
        items = next((option["items"] for option in options if "items" in option), None)
        return [map_typed_scalars(item, items, root, convert) for item in value]
    declared = [option.get("type", []) for option in options]
    return convert(value, {name for names in declared for name in ([names] if isinstance(names, str) else names)})


def _has_integral_decimal(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_has_integral_decimal, value.values()))
    if isinstance(value, list):
        return any(map(_has_integral_decimal, value))
    if isinstance(value, float):
        return value.is_integer()
    return isinstance(value, Decimal) and value == value.to_integral_value()


def _convert_integer(value: Any, types: set[str]) -> Any:
    is_integer = "integer" in types and "number" not in types and _has_integral_decimal(value)
    return int(json_codec.to_decimal(value)) if is_integer else value


def normalize_integers(params: dict[str, Any], schema: dict[str, Any]) -> dict[str, Any]:
    """JSON Schema counts 5.0 and 1e20 as integers, but most backends do not. Return `params` with those as ints."""
    return map_typed_scalars(params, schema, schema, _convert_integer) if _has_integral_decimal(params) else params
