"""Detect from an operation's response schemas how a 2xx reply can report an error."""

import re
from typing import Any

from reach.manifest.values import convert_yaml_numbers, wrap_in_list
from reach.protocol import json_codec
from reach_connector.manifest.adapters.http import pagination_conventions as conventions
from reach_connector.tooling.importers.formats.openapi.schema_inspector import SchemaInspector
from reach_connector.tooling.importers.models import JsonObject

ERROR_FIELDS = ("error", "errors", "errmsg", "errormessage", "errormsg", "message", "msg", "reason", "description")
ENVELOPE_FIELDS = {
    *ERROR_FIELDS,
    "success",
    "status",
    "code",
    "errorcode",
    "data",
    "result",
    "meta",
    "requestid",
    "traceid",
    "timestamp",
}
# A backend that reports one of these may have done part of the work.
AMBIGUOUS_ERRORS = ["internal_error", "fatal_error", "server_error", "unknown_error", "request_timeout", "timeout"]
SUCCESS_CODE = re.compile(r"(?i)\b(0|200)\b\W{0,3}(means|is|for|if|on|表示|为|代表)?\W{0,3}(success|ok\b|成功)")


def detect_refusal(
    inspector: SchemaInspector, reply: JsonObject, error_schemas: list[Any], *, is_write: bool
) -> JsonObject:
    """Return the `refusal` and `success` keys for errors inside a 2xx `reply`, such as `{"ok": false}`."""
    reply_properties = inspector.get_properties(reply)
    properties = inspector.get_properties({"anyOf": [reply, *error_schemas]})
    names = {
        conventions.normalize_name(name): name for name in properties if re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)
    }
    error_name = next((names[name] for name in ERROR_FIELDS if name in names), None)
    # In a record that a read returns, such as a build's, `success` and `status` are data.
    is_envelope = ENVELOPE_FIELDS.issuperset(map(conventions.normalize_name, reply_properties))
    failure = ambiguity = None
    for flag in (names.get("ok"), names.get("success") if is_write or is_envelope else None):
        if (
            flag in reply_properties
            and inspector.get_field_type(reply_properties[flag]) == "boolean"
            and (error_name or flag == names.get("ok"))
        ):
            failure = f"has(reply.{flag}) && reply.{flag} == false"
    if not failure and error_name:
        failure, ambiguity = _detect_error_code(inspector, reply_properties, names, is_envelope=is_envelope)
    if not failure and error_name and _has_error_branch(inspector, reply, error_name):
        failure = f"has(reply.{error_name}) && reply.{error_name} != null"
    if not failure:
        return {}
    if not ambiguity and error_name and inspector.get_field_type(properties[error_name]) == "string":
        ambiguity = f"has(reply.{error_name}) && reply.{error_name} in {json_codec.encode(AMBIGUOUS_ERRORS).decode()}"
    if not ambiguity:
        return {"refusal": f"status < 300 && {failure}"}
    # What is neither a refusal nor a success leaves a write unknown.
    return {
        "refusal": f"status < 300 && {failure} && !({ambiguity})",
        "success": f"status == 204 || status < 300 && !({failure})",
    }


def _detect_error_code(
    inspector: SchemaInspector, reply_properties: dict[str, JsonObject], names: dict[str, str], *, is_envelope: bool
) -> tuple[str | None, str | None]:
    """Return the CEL conditions for any error code, and for one that reports an internal error of the backend."""
    if (name := names.get("errcode") or names.get("code", "")) in reply_properties and inspector.get_field_type(
        reply_properties[name]
    ) == "integer":
        parts = list(inspector.list_parts(reply_properties[name]))
        declared_values = [match[1] for part in parts if (match := SUCCESS_CODE.search(str(part.get("description"))))]
        declared_values += [
            str(convert_yaml_numbers(value))
            for value in (*inspector.list_values(reply_properties[name]), *(part.get("default") for part in parts))
        ]
        code = "0" if "errcode" in names else next((value for value in declared_values if value in ("0", "200")), None)
        if code and (is_envelope or "errcode" in names):
            return (
                f"has(reply.{name}) && reply.{name} != {code}",
                f"reply.{name} == -1 || reply.{name} >= 500 && reply.{name} < 600",
            )
    if (name := names.get("status", "")) in reply_properties and is_envelope:
        values = [value for value in inspector.list_values(reply_properties[name]) if isinstance(value, str)]
        errors = [value for value in values if value.lower() in ("error", "fail")]
        if errors and all(value in errors or value.lower() in ("ok", "success") for value in values):
            return f"has(reply.{name}) && reply.{name} in {json_codec.encode(sorted(set(errors))).decode()}", None
    return None, None


def _has_error_branch(inspector: SchemaInspector, reply: JsonObject, error_name: str) -> bool:
    """Return True if `reply` is a union in which exactly one branch has `error_name` and holds no data."""
    for part in inspector.list_parts(reply):
        branches = [
            inspector.get_properties(branch) for branch in wrap_in_list(part.get("oneOf") or part.get("anyOf") or [])
        ]
        error_branches = [branch for branch in branches if error_name in branch]
        if error_name.lower() in ("error", "errors") and len(branches) > 1 and len(error_branches) == 1:
            return ENVELOPE_FIELDS.difference({"data", "result"}).issuperset(
                map(conventions.normalize_name, error_branches[0])
            )
    return False
