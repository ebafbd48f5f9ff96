"""Apply an OpenAPI Overlay (1.0 or 1.1), which stores edits separately from the description."""

import copy
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any

import jsonpath
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from reach.manifest.diagnostics import ManifestSource, explain_validation_error
from reach.manifest.values import Text, Texts
from reach.protocol.errors import InvalidInput
from reach.protocol.yaml_loader import DOCUMENT_LIMITS_MESSAGE, exceeds_document_limits
from reach_connector.tooling.importers.models import JsonObject

EDITS_KEY = "x-reach"
EXAMPLES_KEY = "x-reach-examples"

type ExamplesByTool = dict[str, dict[str, list[str]]]  # tool id -> language -> examples


class ManifestEdits(dict[str, Any]):
    """The value of an overlay's `x-reach`. A description's own is ignored, since it could redirect credentials."""


class OverlayAction(BaseModel):
    model_config = ConfigDict(extra="forbid")

    target: str
    description: Text | None = None
    update: Any = None
    copy_from: str | None = Field(default=None, alias="copy")
    remove: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_extensions(cls, raw: Any) -> Any:
        if not isinstance(raw, dict):
            return raw
        if EDITS_KEY in raw:
            raise ValueError(f"{EDITS_KEY} belongs inside `update`")
        if not raw.keys() & {"update", "copy", "remove"}:
            raise ValueError("an action needs `update`, `copy` or `remove: true`")
        return {key: value for key, value in raw.items() if not key.startswith("x-")}


class OverlayDocument(BaseModel):
    overlay: Text = Field(pattern=r"^1\.")
    actions: list[OverlayAction]
    examples: dict[str, dict[str, Texts | None] | None] | None = Field(default=None, alias=EXAMPLES_KEY)


def get_edits(node: JsonObject) -> JsonObject:
    """Return the manifest keys that an overlay has put on `node`, an operation or the whole description."""
    edits = node.get(EDITS_KEY)
    return dict(edits) if isinstance(edits, ManifestEdits) else {}


def _copy_tree(node: Any, *, marks_edits: bool = False) -> Any:
    """Return a deep copy of `node` in which YAML aliases share no nodes, so an action changes only its target."""
    if isinstance(node, list):
        return [_copy_tree(item, marks_edits=marks_edits) for item in node]
    if not isinstance(node, dict):
        return node
    copied = {
        key: _copy_tree(value, marks_edits=marks_edits)
        for key, value in node.items()
        if marks_edits or key != EDITS_KEY
    }
    if isinstance(copied.get(EDITS_KEY), dict):
        copied[EDITS_KEY] = ManifestEdits(copied[EDITS_KEY])
    elif EDITS_KEY in copied:
        raise ValueError(f"{EDITS_KEY} holds manifest keys, like {{effect: read}}")
    return copied


def apply_overlays(document: JsonObject, files: Iterable[Path]) -> tuple[JsonObject, list[str]]:
    """Return a copy of `document` with the overlays in `files` applied, and the actions that selected nothing."""
    if not (files := list(files)):
        return document, []
    if exceeds_document_limits(document):
        raise InvalidInput(f"An overlay cannot be applied to the description: {DOCUMENT_LIMITS_MESSAGE}.")
    document, unmatched = _copy_tree(document), []
    for file in files:
        source, overlay = _load_overlay(file)
        for index, action in enumerate(overlay.actions):
            try:
                if not _apply_action(document, action):
                    unmatched.append(f"{file}, line {source.find_line(('actions', index))}: {action.target}")
            except jsonpath.JSONPathError as error:
                raise source.build_error(
                    [(("actions", index), f"this is not valid JSONPath: {error.message}")]
                ) from None
            except ValueError as error:
                raise source.build_error([(("actions", index), str(error))]) from None
    return document, unmatched


def read_examples(files: Iterable[Path]) -> ExamplesByTool:
    """Return the `x-reach-examples` of the overlays in `files`. A language without a value has no examples."""
    examples: ExamplesByTool = {}
    for file in files:
        for tool_id, texts_by_language in (_load_overlay(file)[1].examples or {}).items():
            for language, texts in (texts_by_language or {}).items():
                examples.setdefault(tool_id, {}).setdefault(language, []).extend(texts or ())
    return examples


def merge_examples(own_examples: Iterable[Any], texts_by_language: dict[str, list[str]]) -> list[Any]:
    """Return `own_examples`, followed by each text of `texts_by_language` that is not among them."""
    merged = list(own_examples)
    return merged + [text for text in dict.fromkeys(chain(*texts_by_language.values())) if text not in merged]


def _load_overlay(file: Path) -> tuple[ManifestSource, OverlayDocument]:
    try:
        source = ManifestSource(file.read_bytes(), str(file))
    except OSError as error:
        raise InvalidInput(f"Cannot read the overlay {file}: {error.strerror}.") from None
    raw = source.load_document()
    if not isinstance(raw, dict) or "overlay" not in raw:
        raise source.build_error([((), "an overlay has the keys `overlay: 1.1.0`, `info` and `actions`")])
    if exceeds_document_limits(raw):
        raise source.build_error([((), DOCUMENT_LIMITS_MESSAGE)])
    try:
        return source, OverlayDocument.model_validate(raw)
    except ValidationError as error:
        raise source.build_error(
            list(explain_validation_error(error, ("target", "description", "update", "copy", "remove")))
        ) from None


def _apply_action(document: JsonObject, action: OverlayAction) -> bool:
    """Return whether the action's target selected a node. Raises ValueError if the action cannot apply to it."""
    matches = list({match.parts: match for match in jsonpath.finditer(action.target.strip(), document)}.values())
    if action.remove:
        # From the end, so that a removal does not shift the indexes of the others.
        for match in sorted(matches, key=lambda match: [(isinstance(part, str), part) for part in match.parts])[::-1]:
            if match.parent is None:
                raise ValueError("the whole description cannot be removed")
            parent: Any = match.parent.obj
            del parent[match.parts[-1]]
        return bool(matches)
    if action.copy_from:
        sources = jsonpath.findall(action.copy_from, document)
        if len(sources) != 1:
            raise ValueError(f"`copy` must select one node, and selects {len(sources)}")
        update = copy.deepcopy(sources[0])
    elif action.update is None:
        return bool(matches)
    else:
        update = _copy_tree(action.update, marks_edits=True)
    for match in matches:
        is_appended = isinstance(match.obj, list) and not isinstance(update, list)
        merged = _merge_nodes(match.obj, copy.deepcopy([update] if is_appended else update), match.path)
        if match.parent is not None:
            parent = match.parent.obj
            parent[match.parts[-1]] = merged
    return bool(matches)


def _merge_nodes(target: Any, update: Any, path: str) -> Any:
    if isinstance(target, dict) and isinstance(update, dict):
        for key, value in update.items():
            is_new = target.get(key) is None or isinstance(target, ManifestEdits)
            target[key] = value if is_new else _merge_nodes(target[key], value, f"{path}[{key!r}]")
        return target
    if isinstance(target, list) and isinstance(update, list):
        target.extend(update)
        return target
    if isinstance(target, dict | list) or isinstance(update, dict | list):
        raise ValueError(f"the update has another type than {path}; remove that node first")
    return update
