"""Check the examples in a tool's parameters."""

from collections.abc import Iterator
from typing import Any

from reach.protocol.tool import compile_schema


def find_invalid_examples(parameters: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the name and value of each parameter example that the schema `parameters` rejects."""
    properties = parameters.get("properties", {}).items()
    examples = [
        (name, value) for name, field in properties if isinstance(field, dict) for value in field.get("examples", ())
    ]
    if examples:
        validator = compile_schema({**parameters, "required": []})
        for name, value in examples:
            if any(error.instance_path[:1] == [name] for error in validator.iter_errors({name: value})):
                yield name, value
