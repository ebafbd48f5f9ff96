"""Error messages for manifests, each with a line, a key path and a remedy."""

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import yaml
from pydantic import BaseModel, ValidationError

from reach.protocol.errors import InvalidInput
from reach.protocol.yaml_loader import StrictLoader, load_yaml, pause_garbage_collection

KeyPath = Sequence[str | int]
MAX_SHOWN_DIAGNOSTICS = 10
PATTERN_HINTS = {
    "service_name": "start with a letter, and use up to 64 letters, digits, _ and -, like stock_service",
    "tool_id": "start with a letter, and use up to 128 letters, digits, ., _ and -, like inventory.stock.query",
    "group": "start with a letter, and use only letters, digits, ., _ and -; a subgroup is like shop/orders",
    "version": "write it like 1.2.0",
    "method": "write it like shop.Stock/Lookup for gRPC, or lookup for Dubbo",
}


def list_model_keys(*models: type[BaseModel]) -> list[str]:
    return [field.alias or name for model in models for name, field in model.model_fields.items()]


def explain_validation_error(error: ValidationError, known_keys: Iterable[str]) -> Iterator[tuple[KeyPath, str]]:
    """Yield the key path and message of each error. No value is quoted, since it may be a misplaced secret."""
    known = list(known_keys)
    for details in error.errors(include_url=False, include_input=False):
        path = [part for part in details["loc"] if not (isinstance(part, str) and (part[:1] == "(" or "[" in part))]
        if details["type"].startswith(("int_", "float_")) and path[-1:] in (["int"], ["float"]):
            path.pop()  # The union's branch, not a key.
        key = str(path[-1]) if path else ""
        message = details["msg"].removeprefix("Value error, ")
        if details["type"] == "extra_forbidden":
            similar_keys = difflib.get_close_matches(
                key.lower(), [known_key for known_key in known if known_key != key], 1
            )
            message = "unknown key; " + (f"did you mean {similar_keys[0]}?" if similar_keys else "remove it")
            if " " in key:
                message += ", or put quotes around the text before it: inside { }, a comma ends a value"
        elif details["type"] == "missing":
            message = f"missing; add `{key}:`"
        elif details["type"] in ("model_type", "dict_type"):
            message = "should be keys and values, like {key: value}"
        elif details["type"] == "string_pattern_mismatch":
            is_variable = key == "env" or key.endswith("_env")
            message = "give the name of an environment variable" if is_variable else PATTERN_HINTS.get(key, message)
        yield path, message


class ManifestSource:
    """A manifest's text. Line numbers are computed only when an error is reported."""

    def __init__(self, content: bytes, name: str) -> None:
        self.content = content
        self.name = name

    @cached_property
    def _root(self) -> Any:
        """The syntax tree, or None for JSON that is not also YAML. Only its keys and line numbers are used."""
        with pause_garbage_collection(), suppress(yaml.YAMLError):
            # libyaml rejects JSON's surrogate escapes.
            return yaml.compose(re.sub(rb"\\u[dD]", rb"\\u0", self.content), StrictLoader)
        return None

    def load_document(self) -> Any:
        try:
            return load_yaml(self.content, self.name)
        except InvalidInput as error:
            raise InvalidInput(error.message, code="bad_manifest") from None

    def find_line(self, path: KeyPath) -> int:
        node = self._root
        line = node.start_mark.line if node else 0
        for depth, part in enumerate(path):
            child = _find_child(node, part)
            if not child and depth == 2 and part != "version":
                child = _find_child(self._root, part)  # A tool inherits some keys from the top level.
            if child:
                line, node = child[0].start_mark.line, child[1]
            elif not (part == 0 and isinstance(node, yaml.MappingNode)):  # A single item may replace its list.
                break
        return int(line) + 1

    def build_error(self, diagnostics: Sequence[tuple[KeyPath, str]]) -> InvalidInput:
        lines: dict[str, None] = {}
        for path, message in diagnostics:
            keys = ".".join(map(str, path[2:] if len(path) > 2 and path[0] == "tools" else path))
            lines[f"{self.name}, line {self.find_line(path)}: " + (f"{keys}: " if keys else "") + message] = None
        more = [f"and {len(lines) - MAX_SHOWN_DIAGNOSTICS} more"] if len(lines) > MAX_SHOWN_DIAGNOSTICS else []
        return InvalidInput("\n".join([*list(lines)[:MAX_SHOWN_DIAGNOSTICS], *more]), code="bad_manifest")


def _find_child(node: Any, part: str | int) -> tuple[Any, Any] | None:
    if isinstance(node, yaml.MappingNode):
        return next((pair for pair in node.value if pair[0].value == part), None)
    if isinstance(node, yaml.SequenceNode):
        for index, item in enumerate(node.value):
            if index == part or ((name := _find_child(item, "name")) and name[1].value == part):
                return item, item
    return None
