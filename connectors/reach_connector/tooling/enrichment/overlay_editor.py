"""Add examples to an overlay by inserting text, so that its entries, comments and layout stay as they are."""

import codecs
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import yaml

from reach.protocol.errors import InvalidInput
from reach.protocol.yaml_loader import StrictLoader, load_yaml, pause_garbage_collection
from reach_connector.tooling.importers.manifest_writer import ManifestDumper
from reach_connector.tooling.importers.models import JsonObject
from reach_connector.tooling.importers.overlays import EXAMPLES_KEY, ExamplesByTool

# The Overlay specification requires at least one action.
NEW_OVERLAY = b"""\
overlay: 1.1.0
info: {title: Our edits, version: 1.0.0}
actions:
  - target: $
    update: {}
"""
EXAMPLES_COMMENT = "# Written by a model through `reach connector enrich`, which never changes a listed language.\n"
UNLIMITED_WIDTH = 2**30

type Insertion = tuple[int, str]  # An index into the text, and what to insert there.


def add_examples(overlay_file: Path, examples: ExamplesByTool) -> None:
    """Add each tool and language of `examples` that `overlay_file` lacks, atomically. Create the file if necessary.

    Raises InvalidInput, and leaves the file unchanged, if it cannot be edited.
    """
    target = overlay_file.resolve()  # A symbolic link stays one.
    try:
        content = insert_examples(target.read_bytes() if target.exists() else NEW_OVERLAY, examples, str(overlay_file))
        with tempfile.TemporaryDirectory(dir=target.parent) as directory:
            complete_file = Path(directory, "overlay")
            complete_file.write_bytes(content)
            if target.exists():
                shutil.copymode(target, complete_file)
            complete_file.replace(target)
    except OSError as error:
        raise InvalidInput(f"Cannot write {overlay_file}: {error.strerror}.") from None


@pause_garbage_collection()
def insert_examples(content: bytes, examples: ExamplesByTool, source_name: str) -> bytes:
    """Return `content`, an overlay in YAML or JSON, with `examples` added. Its encoding and line endings are kept."""
    document, additions = load_yaml(content, source_name), {EXAMPLES_KEY: examples}
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if is_utf16 else "utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8"
    text = content.decode(encoding)
    line_ending = "\r\n" if "\r\n" in text else "\n"
    text += "" if text.endswith("\n") else line_ending
    try:
        root = yaml.compose(re.sub(r"\\u[dD]", r"\\u0", text), StrictLoader)  # libyaml rejects JSON's surrogates.
        insertions = _plan_insertions(text, root, additions)
        # From the end, so that indexes stay valid. At one index, an inner mapping's entries precede an outer one's.
        for index, inserted_text in reversed(sorted(insertions, key=lambda insertion: insertion[0])):  # noqa: C413
            text = text[:index] + inserted_text.replace("\n", line_ending) + text[index:]
        edited_content = text.encode(encoding)
        if load_yaml(edited_content, source_name) == _merge_absent_keys(document, additions):
            return edited_content
    except yaml.YAMLError, InvalidInput:
        pass
    raise InvalidInput(
        f"Cannot add examples to {source_name} without changing its other entries. "
        f"End it with the key {EXAMPLES_KEY}, and use no alias or explicit null below that key."
    )


def _merge_absent_keys(existing: Any, additions: JsonObject) -> Any:
    """Return the document that the insertions must produce."""
    if not isinstance(existing, dict):
        return additions if existing is None else existing
    return additions | {
        key: _merge_absent_keys(value, additions[key]) if isinstance(additions.get(key), dict) else value
        for key, value in existing.items()
    }


def _plan_insertions(text: str, mapping: Any, additions: JsonObject) -> list[Insertion]:
    if not isinstance(mapping, yaml.MappingNode):
        return []
    insertions, absent_entries = [], dict(additions)
    for key, value in mapping.value:
        if isinstance(nested_additions := absent_entries.pop(key.value, None), dict):
            if isinstance(value, yaml.ScalarNode):
                indent = key.start_mark.column + 2
                insertions.append((_find_line_end(text, key), _format_block(nested_additions, indent)))
            insertions += _plan_insertions(text, value, nested_additions)
    if absent_entries and mapping.flow_style:
        members = json.dumps(absent_entries, ensure_ascii=False, indent=2)[1:-2] + "," * bool(mapping.value)
        indented_members = members.replace("\n", "\n" + " " * mapping.start_mark.column)
        insertions.append((text.index("{", mapping.start_mark.index) + 1, indented_members))
    elif absent_entries:
        indent = mapping.value[0][0].start_mark.column
        # In the root, the new key follows any closing comment.
        is_appended = EXAMPLES_KEY in absent_entries and mapping.end_mark.index == len(text)
        index = len(text) if is_appended else _find_line_end(text, mapping)
        insertions.append((index, _format_block(absent_entries, indent)))
    return insertions


def _find_line_end(text: str, node: Any) -> int:
    """Return the index after the last line of `node`. A block's own end mark lies after the comments that follow it."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return text.index("\n", node.end_mark.index - 1) + 1


def _format_block(entries: JsonObject, indent: int) -> str:
    block = yaml.dump(entries, Dumper=ManifestDumper, sort_keys=False, allow_unicode=True, width=UNLIMITED_WIDTH)
    block = EXAMPLES_COMMENT * (EXAMPLES_KEY in entries) + block
    return "".join(" " * indent + line for line in block.splitlines(keepends=True))
