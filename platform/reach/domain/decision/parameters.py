"""Validates a call's parameters, after lossless coercions, and reports an error for each invalid field."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from reach.domain.catalog.state import ToolVersion
from reach.protocol import json_codec
from reach.protocol.expressions import ExpressionError, evaluate_condition
from reach.protocol.tool import SchemaValidator
from reach.protocol.typed_values import map_typed_scalars

# An exponent is accepted only as a Decimal writes it, since text such as 2024E117 is more likely an id.
NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(?P<fraction>\.[0-9]+(E[-+][0-9]+)?|E[-+][0-9]+)?")
MAX_REPORTED_ERRORS = 20


def coerce_parameters(value: Any, schema: Any, root: dict[str, Any]) -> Any:
    """Convert "3" to 3, "true" to True and 3 to "3" wherever `schema` accepts only the converted type."""
    return map_typed_scalars(value, schema, root, _coerce_scalar)


def _coerce_scalar(value: Any, types: set[str]) -> Any:
    if isinstance(value, str) and "string" not in types:
        if "boolean" in types and value.lower() in ("true", "false"):
            return value.lower() == "true"
        number = NUMBER.fullmatch(value)
        if number and ("number" in types or ("integer" in types and not number["fraction"])):
            with suppress(ValueError):  # Over the digit limit it stays a string, which the schema rejects.
                return json_codec.parse_number(value)
    if type(value) is int and "string" in types and not types & {"integer", "number"}:
        return str(value)
    return value


def _expand_errors(errors: Iterable[Any]) -> Iterator[Any]:
    """Replace each `anyOf` error by those of its only branch that has the value's type, as in an optional field."""
    for error in errors:
        branches = [
            branch
            for branch in (error.kind.context if error.kind.name == "anyOf" else ())
            if not any(inner.kind.name == "type" and inner.instance_path == error.instance_path for inner in branch)
        ]
        yield from _expand_errors(branches[0]) if len(branches) == 1 else [error]


def describe_schema_errors(validator: SchemaValidator, params: dict[str, Any]) -> dict[str, str]:
    errors_by_field: dict[str, str] = {}
    for error in _expand_errors(validator.iter_errors(params)):
        path = [str(part) for part in error.instance_path]
        if error.kind.name == "required":
            errors_by_field[".".join([*path, error.kind.property])] = "is required"
        elif error.kind.name == "additionalProperties":
            errors_by_field.update(
                {".".join([*path, name])[:200]: "is not a parameter" for name in error.kind.unexpected}
            )
        else:
            errors_by_field.setdefault(".".join(path)[:200] or "params", error.message.removeprefix("the value ")[:500])
        if len(errors_by_field) >= MAX_REPORTED_ERRORS:
            break
    return dict(list(errors_by_field.items())[:MAX_REPORTED_ERRORS])


# A router replaces it in background decisions, because the validator holds the GIL until it has built every error.
SCHEMA_ERROR_DELEGATE = ContextVar[Callable[[SchemaValidator, dict[str, Any]], dict[str, str]]](
    "schema_error_delegate", default=describe_schema_errors
)


def find_schema_errors(tool_version: ToolVersion, params: dict[str, Any]) -> dict[str, str]:
    validator = tool_version.validator
    return {} if validator.is_valid(params) else SCHEMA_ERROR_DELEGATE.get()(validator, params)


def _find_constraint_errors(tool_version: ToolVersion, params: dict[str, Any]) -> dict[str, str]:
    errors_by_field = {}
    for constraint in tool_version.spec.constraints:
        names = list(dict.fromkeys(re.findall(r"\bparams\.(\w+)", constraint.rule)))
        optional_names = re.findall(r"\bhas\(\s*params\.(\w+)", constraint.rule)
        if all(params.get(name) is not None or name in optional_names for name in names):
            try:
                message = (
                    None
                    if evaluate_condition(constraint.rule, {"params": params})
                    else f"must satisfy {constraint.rule}"
                )
            except ExpressionError as error:
                message = error.message
            if message:
                errors_by_field[", ".join(names) or "params"] = constraint.message or message
    return errors_by_field


def check_parameters(tool_version: ToolVersion, params: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the coerced parameters (`params` itself if it is valid) and an error message for each invalid field."""
    if not tool_version.validator.is_valid(params):
        params = coerce_parameters(params, tool_version.spec.parameters, tool_version.spec.parameters)
        if errors_by_field := find_schema_errors(tool_version, params):
            return params, errors_by_field
    return params, _find_constraint_errors(tool_version, params) if tool_version.spec.constraints else {}
