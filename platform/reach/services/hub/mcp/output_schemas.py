"""The `outputSchema` of each MCP tool.

A client rejects a result that does not match the schema, even after a write took effect. Backends break their declared
`returns`, and a size budget reshapes a payload, so the schemas describe a payload and never constrain it.
"""

from typing import Any

MAX_OUTLINE_DEPTH = 6
RESULT_PROPERTIES: dict[str, Any] = {
    "id": {"type": "string"},
    "status": {"type": "string"},
    "final": {"type": "boolean"},
    "error": {"type": "object", "properties": {"code": {"type": "string"}, "message": {"type": "string"}}},
    "warnings": {"type": "array", "items": {"type": "string"}},
    "partial": {"type": "boolean"},
    "cursor": {"type": "string"},
    "started": {"type": "boolean"},
    "joined": {"type": "string"},
    "note": {"type": "string"},
}


def _build_outline(schema: Any, depth: int) -> dict[str, Any]:
    """Return the types, fields and descriptions in `schema`. References and patterns could fail in a client."""
    if not isinstance(schema, dict) or depth > MAX_OUTLINE_DEPTH:
        return {}
    outline = {key: schema[key] for key in ("type", "description") if key in schema}
    if properties := schema.get("properties"):
        outline["properties"] = {name: _build_outline(field, depth + 1) for name, field in properties.items()}
    if "items" in schema:
        outline["items"] = _build_outline(schema["items"], depth + 1)
    return outline


def build_output_schema(returns: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return the schema of a result whose payload is declared as `returns`."""
    outline = _build_outline(returns, 0)
    payload = {"anyOf": [outline, {"description": "A payload that differs from its declaration."}]} if outline else {}
    return {"type": "object", "properties": {"payload": payload, **RESULT_PROPERTIES}}
