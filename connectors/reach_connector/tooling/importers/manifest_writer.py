"""Run an import, and write its manifest."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from reach.manifest.document import ManifestHeader, parse_manifest
from reach.manifest.tool_types import SHARED_KEYS
from reach.manifest.values import validate_endpoint, wrap_in_list
from reach.protocol import limits
from reach.protocol.errors import Conflict, InvalidInput
from reach.protocol.json_codec import ExactDecimal
from reach.protocol.tool import DANGER_NOTICES
from reach.protocol.yaml_loader import StrictLoader, YamlFloat, pause_garbage_collection
from reach_connector.tooling.authoring.import_header import add_header
from reach_connector.tooling.importers.models import ImportOptions, ImportReport, JsonObject, ManifestDraft
from reach_connector.tooling.importers.overlays import (
    EDITS_KEY,
    EXAMPLES_KEY,
    ManifestEdits,
    merge_examples,
    read_examples,
)
from reach_connector.tooling.importers.reimport import (
    ExistingManifest,
    compare_manifests,
    get_default_overlay,
    get_recorded_options,
    read_existing_manifest,
    restore_options,
    save_backup,
)
from reach_connector.tooling.importers.sources import read_draft
from reach_connector.tooling.importers.tool_builder import build_tools

MAX_IDS_SHOWN = 5
FLOAT_TAG = "tag:yaml.org,2002:float"


class ManifestDumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True  # With YAML aliases, editing one tool could change another.


ManifestDumper.add_representer(YamlFloat, lambda dumper, number: dumper.represent_scalar(FLOAT_TAG, number.text))
ManifestDumper.add_representer(ExactDecimal, lambda dumper, number: dumper.represent_scalar(FLOAT_TAG, str(number)))
ManifestDumper.add_representer(ManifestEdits, ManifestDumper.represent_dict)
# Text such as 1e3 must be quoted for our own loader, as well as for YAML 1.1.
for _tag, _pattern in StrictLoader.yaml_implicit_resolvers[None]:
    ManifestDumper.add_implicit_resolver(_tag, _pattern, list("+-0123456789"))


def import_spec(options: ImportOptions) -> ImportReport:
    """Write the manifest for `job.spec`. When no operation can be imported, nothing is written."""
    _check_output(options)
    existing = read_existing_manifest(options.output)
    options = restore_options(options, existing)
    _check_options(options)
    draft = read_draft(options)
    if draft.unmatched_actions and not options.force:
        raise InvalidInput(
            "These overlay actions select nothing in the description, so their edits would be lost. Correct or "
            "delete them, or go on with --force:\n" + "\n".join(draft.unmatched_actions)
        )
    if not draft.operations:
        raise InvalidInput(f"{options.spec} describes no operations.")
    draft.notes += [f"This overlay action selects nothing: {action}" for action in draft.unmatched_actions]
    head, report = _build_head(draft), ImportReport()
    tools = build_tools(draft, report)
    report.imported_count = len(tools)
    if tools:
        draft.notes += _add_examples([*tools, *wrap_in_list(draft.edits.get("tools", []))], options)
        if not draft.base_url and not tools[0].keys() & {"wsdl", "command"}:
            draft.notes.append("The manifest has no base_url; add one, or give --endpoint when you register it.")
        report.notes = list(dict.fromkeys([*draft.notes, *_list_setup_notes(tools, draft.service)]))
        _save_manifest(options, _format_manifest(draft, head, tools, report.notes), existing, report)
    return report


def _add_examples(tools: list[Any], options: ImportOptions) -> list[str]:
    """Add the examples of `options.overlays` to `tools`, and return a note about those that belong to no tool."""
    examples = read_examples(options.overlays)
    for tool in tools:
        if isinstance(tool, dict) and (texts_by_language := examples.pop(str(tool.get("tool_id")), None)):
            tool["examples"] = merge_examples(wrap_in_list(tool.get("examples") or []), texts_by_language)
    note = f"Tools in {EXAMPLES_KEY} that the manifest does not have: {len(examples)} ({_format_ids(list(examples))})."
    return [note] if examples else []


def _format_ids(tool_ids: list[str]) -> str:
    return ", ".join(tool_ids[:MAX_IDS_SHOWN]) + ", …" * (len(tool_ids) > MAX_IDS_SHOWN)


def _build_head(draft: ManifestDraft) -> JsonObject:
    version = draft.version.removeprefix("v")
    head = {
        "service_name": draft.service,
        "version": version if re.fullmatch(r"(0|[1-9]\d{0,8})(\.(0|[1-9]\d{0,8})){0,2}", version) else "1.0.0",
        **({"base_url": validate_endpoint(draft.base_url)} if draft.base_url else {}),
    }
    return head | {"version": ManifestHeader.model_validate({**head, "tools": [{}]}).version}


def _check_output(options: ImportOptions) -> None:
    if options.output.is_dir():
        raise InvalidInput(f"{options.output} is a directory; name a file, like {options.output / 'connector.yaml'}.")
    if options.output.resolve() == Path(options.spec).resolve():
        raise InvalidInput(f"{options.output} is the description itself; write the manifest to another file.")
    if options.output.resolve() in [file.resolve() for file in options.overlays]:
        raise InvalidInput(f"{options.output} is an overlay; write the manifest to another file.")


def _check_options(options: ImportOptions) -> None:
    if options.service is not None and not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,63}", options.service):
        raise InvalidInput("--service must start with a letter, and have up to 64 letters, digits, _ and -.")
    if not all(re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) for name in (*options.env, options.token_env or "_")):
        raise InvalidInput("--env and --token-env take the name of an environment variable, not its value.")
    validate_endpoint(options.endpoint)
    try:
        options.output.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InvalidInput(f"Cannot write {options.output}: {error.strerror}.") from None


def _list_setup_notes(tools: list[JsonObject], service: str) -> Iterator[str]:
    variables = [
        value
        for tool in tools
        for block in wrap_in_list(tool.get("auth", []))
        if isinstance(block, dict)
        for key, value in block.items()
        if key.endswith("_env")
    ]
    settings = [
        setting
        for tool in tools
        for key in ("soap_headers", "env", "body_fields")
        for setting in tool.get(key, {}).values()
        if isinstance(setting, dict)
    ]
    variables += [setting["env"] for setting in settings if not setting.get("optional")]
    if variables:
        yield f"The connector needs these environment variables: {', '.join(dict.fromkeys(variables))}."
    if optional := dict.fromkeys(setting["env"] for setting in settings if setting.get("optional")):
        yield f"It sends these too, when they are set: {', '.join(optional)}."
    if post_write_count := sum(
        tool.get("effect") == "write" and tool.get("method", "POST") == "POST" for tool in tools
    ):
        yield (
            f"Tools that count as writes, but may only read: {post_write_count}. "
            "An overlay can set `effect: read` on those."
        )
    for danger in DANGER_NOTICES:
        if ids := [tool["tool_id"] for tool in tools if danger in wrap_in_list(tool.get("dangers", []))]:
            rule = f"effect:deny;role:*;resource:{service};danger:{danger}"
            yield f"Tools marked `{danger}`: {len(ids)} ({_format_ids(ids)}). The rule '{rule}' denies them."


def _hoist_shared_keys(tools: list[JsonObject]) -> JsonObject:
    """Remove from `tools` the keys that they can inherit from the service, and return those keys."""
    shared = {}
    for key in SHARED_KEYS:
        if all(key in tool for tool in tools):
            most_common, count = Counter(repr(tool[key]) for tool in tools).most_common(1)[0]
            if count == len(tools) or key == "auth":  # Others, such as headers, would be merged into the rest.
                for tool in tools:
                    if repr(tool[key]) == most_common:
                        shared[key] = tool.pop(key)
                    elif not tool[key]:
                        tool[key] = "none"
    return {key: value for key, value in shared.items() if value}


@pause_garbage_collection()
def _format_manifest(draft: ManifestDraft, head: JsonObject, tools: list[JsonObject], notes: list[str]) -> bytes:
    options, edits = draft.options, dict(draft.edits)
    added_tools = wrap_in_list(edits.pop("tools", []))
    top_level_keys = {
        key: value for key, value in (head | _hoist_shared_keys(tools) | edits).items() if value is not None
    }
    notes = [f"Generated: put edits in {get_default_overlay(options.output).name}, and import again.", *notes]
    comments = "".join(f"# {''.join(filter(str.isprintable, note))}\n" for note in notes)
    text = yaml.dump(
        top_level_keys | {"tools": tools + added_tools},
        Dumper=ManifestDumper,
        sort_keys=False,
        allow_unicode=True,
        width=120,
    )
    content = add_header((comments + text).encode(), get_recorded_options(options))
    if len(content) > limits.MANIFEST_BYTES:
        raise InvalidInput(
            f"The manifest would be over the limit of {limits.MANIFEST_BYTES} bytes; select fewer operations."
        )
    if options.overlays:
        parse_manifest(content, "The manifest with the overlay's edits")
    return content


def _save_manifest(
    options: ImportOptions, content: bytes, existing: ExistingManifest | None, report: ImportReport
) -> None:
    report.changes = compare_manifests(existing.content, content) if existing else {}
    if recorded_options := get_recorded_options(options):
        option_texts = [
            f"{name.replace('_', ' ')} {', '.join(wrap_in_list(value))}" for name, value in recorded_options.items()
        ]
        report.notes += (
            [f"Options, which the next import repeats: {'; '.join(option_texts)}."]
            if existing or options.overlays
            else []
        )
    if report.changes and not any(change.startswith("version") for change in report.changes.get("service", ())):
        report.notes.append(
            f"The version has not changed. If it is published, set a new one in the overlay's {EDITS_KEY}."
        )
    if options.dry_run:
        report.notes.append(f"This is a dry run, so {options.output} was not written.")
        return
    if existing and existing.is_edited and not options.force:
        raise Conflict(
            f"{options.output} has edits that no import made. --dry-run lists what would change; move the edits to "
            f"{get_default_overlay(options.output)}, then replace it with --force, which keeps a backup."
        )
    try:
        if existing and existing.is_edited:
            report.notes.append(f"The edited manifest was saved as {save_backup(options.output, existing.content)}.")
        with tempfile.TemporaryDirectory(dir=options.output.parent) as directory:  # The rename makes the write atomic.
            complete_file = Path(directory, "manifest")
            complete_file.write_bytes(content)
            if not (options.force or existing):
                options.output.touch(exist_ok=False)  # Fails if the file was created during the import.
            complete_file.replace(options.output)
    except OSError as error:
        raise InvalidInput(f"Cannot write {options.output}: {error.strerror}.") from None
