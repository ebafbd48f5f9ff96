"""Parse a JSON or YAML description, and resolve its $refs within its directory."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from reach.manifest.diagnostics import ManifestSource
from reach.protocol.errors import InvalidInput
from reach.protocol.schema_references import resolve_pointer
from reach.protocol.yaml_loader import YamlFloat
from reach_connector.tooling.importers.models import JsonObject, UnsupportedOperationError

MAX_REFERENCE_CHAIN = 50
FLAG_KEYS = {
    "required",
    "explode",
    "allowReserved",
    "deprecated",
    "nullable",
    "readOnly",
    "writeOnly",
    "additionalProperties",
}


def parse_document(content: bytes, source: str, *, is_json: bool = False) -> Any:
    """Parse JSON if `is_json` is set or `source` ends in .json, and otherwise YAML. Raises InvalidInput."""
    if not (is_json or source.lower().endswith(".json")):
        return ManifestSource(content, source).load_document()
    try:
        return json.loads(content, strict=False, parse_float=YamlFloat.from_text, parse_constant=str)
    except json.JSONDecodeError as error:
        raise InvalidInput(f"{source}, line {error.lineno}, column {error.colno}: not JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{source} cannot be read as JSON: {error}.") from None


class ReferenceResolver:
    def __init__(self, root: JsonObject, file: Path | None = None) -> None:
        self._file = file and file.resolve()
        self._root = root
        self._external_documents: dict[Path, Any] = {}

    def resolve_reference(self, reference: str) -> Any:
        """Return the node that `reference` points to. Raise UnsupportedOperationError if it cannot be resolved."""
        address, _, pointer = reference.partition("#")
        node = self._load_document(address) if address else self._root
        if pointer and not pointer.startswith("/"):
            raise UnsupportedOperationError(
                f"the $ref {reference} names an anchor; write it as a path, like #/components/schemas/Pet"
            )
        try:
            return resolve_pointer(node, pointer)
        except LookupError:
            raise UnsupportedOperationError(f"the $ref {reference} points to nothing") from None

    def resolve_object(self, node: Any) -> JsonObject:
        """Return `node`, or the object at the end of its `$ref` chain. Siblings of a `$ref` take precedence."""
        for _ in range(MAX_REFERENCE_CHAIN):
            if not isinstance(node, dict):
                return {}
            if not isinstance(node.get("$ref"), str):
                return node
            resolve_reference = self.resolve_reference(node["$ref"])
            node = (resolve_reference if isinstance(resolve_reference, dict) else {}) | {
                key: node[key] for key in node if key != "$ref"
            }
        raise UnsupportedOperationError(f"the $ref {node.get('$ref')} leads back to itself")

    def list_subtypes(self, parent: JsonObject) -> list[str]:
        """Return references to the schemas that the discriminator of `parent` maps to, or that extend `parent`."""
        prefix = "#/definitions/" if "definitions" in self._root else "#/components/schemas/"
        discriminator = self.resolve_object(parent)["discriminator"]
        mapping = discriminator.get("mapping") or {} if isinstance(discriminator, dict) else {}
        type_references: list[Any] = [
            parent.get("$ref"),
            *(
                resolve_reference if "/" in resolve_reference else prefix + resolve_reference
                for resolve_reference in mapping.values()
            ),
        ]
        schemas = (
            self._root.get("definitions") or self.resolve_object(self._root.get("components")).get("schemas") or {}
        )
        for member in type_references:  # The list grows during iteration, which finds indirect subtypes.
            for name, schema in schemas.items():
                parts = schema.get("allOf") if isinstance(schema, dict) else None
                bases = (
                    [part.get("$ref") for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []
                )
                if member and member in bases and prefix + name not in type_references:
                    type_references.append(prefix + name)
        return type_references[1:]

    def _load_document(self, address: str) -> Any:
        if self._file is None or urlsplit(address).scheme or address.startswith("//"):
            raise UnsupportedOperationError(
                f"the $ref to {address} is not fetched; save that file beside the description and refer to it"
            )
        file = (self._file.parent / unquote(address)).resolve()
        if file == self._file:
            return self._root
        # An untrusted description must not copy a private file into a manifest that is then shared.
        if not file.is_relative_to(self._file.parent):
            raise UnsupportedOperationError(
                f"the $ref to {address} leaves the description's directory; move the file into it"
            )
        if file not in self._external_documents:
            try:
                document = parse_document(file.read_bytes(), str(file))
            except (OSError, InvalidInput) as error:
                raise UnsupportedOperationError(f"the $ref to {address} cannot be read: {error}") from None
            unquote_flags(document)
            _rebase_references(document, file.relative_to(self._file.parent))
            self._external_documents[file] = document
        return self._external_documents[file]


def _list_objects(document: Any) -> Iterator[JsonObject]:
    pending, seen = [document], set()
    while pending:
        node = pending.pop()
        if isinstance(node, dict | list) and id(node) not in seen:
            seen.add(id(node))
            pending.extend(node.values() if isinstance(node, dict) else node)
            if isinstance(node, dict):
                yield node


def unquote_flags(document: Any) -> None:
    """Convert quoted booleans in `document` in place. Generated descriptions often have `"explode": "false"`."""
    for node in _list_objects(document):
        for key in FLAG_KEYS.intersection(node):
            if node[key] in ("true", "false"):
                node[key] = node[key] == "true"


def _rebase_references(document: Any, file: Path) -> None:
    """Rewrite the $refs in `document`, loaded from `file`, to be relative to the main file."""
    for node in _list_objects(document):
        if isinstance(reference := node.get("$ref"), str) and "//" not in reference:
            node["$ref"] = (
                file.as_posix() + reference if reference.startswith("#") else f"{file.parent.as_posix()}/{reference}"
            )
