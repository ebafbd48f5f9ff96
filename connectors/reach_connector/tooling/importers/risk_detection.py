"""Infer an imported tool's `sensitive` fields and `dangers` from names, since descriptions do not declare them."""

import re
from collections.abc import Iterator

from reach_connector.tooling.importers.models import JsonObject
from reach_connector.tooling.importers.naming import split_words
from reach_connector.tooling.importers.schema.definitions import get_types, iterate_subschemas

CREDENTIAL_FIELD = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|(api|private|secret|access)_key|apikey|kubeconfig"
    r"|(access|refresh|auth|api|bearer|id|session)_token)$|^(token|jwt)$"
)
SENSITIVE_FIELD = re.compile(rf"{CREDENTIAL_FIELD.pattern}|(^|_)(assertion|cv[vc]2?|security_code|card_number)$")
CARD_CODES = {"cvc", "cvv", "security_code"}
CREDENTIAL_OPERATION = re.compile(
    r"(^|_)(login|log_in|sign_?in|credentials?|secrets?|kubeconfig|api_keys?|tokens?)(_|$)"
)
DELETE_VERBS = {"delete", "destroy", "remove", "purge", "erase", "wipe"}


def _list_fields(schema: JsonObject | None) -> Iterator[tuple[str, JsonObject, JsonObject]]:
    """Yield the name, the schema and the siblings of each property at any depth."""
    for subschema in iterate_subschemas(schema):
        siblings = subschema.get("properties", {})
        for name, field in siblings.items():
            yield name, field if isinstance(field, dict) else {}, siblings


def find_sensitive_fields(tool: JsonObject) -> list[str]:
    names = set()
    for name, field, siblings in (*_list_fields(tool["parameters"]), *_list_fields(tool.get("returns"))):
        is_card = name == "number" and not CARD_CODES.isdisjoint(siblings)
        if is_card or field.get("format") == "password" or SENSITIVE_FIELD.search("_".join(split_words(name))):
            names.add(name)
    return sorted(names)


def find_dangers(tool: JsonObject, operation_name: str) -> list[str]:
    name_words, dangers = split_words(operation_name), []
    is_write = tool.get("effect") != "read"
    if tool.get("method") == "DELETE" or (is_write and DELETE_VERBS.intersection(name_words)):
        dangers.append("deletes")
    fields = list(_list_fields(tool.get("returns")))
    has_credential_field = any(
        CREDENTIAL_FIELD.search("_".join(split_words(name)))
        and not {"boolean", "integer"}.intersection(get_types(field))
        for name, field, _ in fields
    )
    # A name such as readSecret or login counts too: the reply may be a bare string, or hold the secret as `data`.
    has_credential_name = not dangers and CREDENTIAL_OPERATION.search("_".join(name_words))
    return dangers + ["credentials"] * bool(has_credential_field or has_credential_name)
