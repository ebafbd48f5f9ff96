"""`mask_documents`, which every external view of a call passes through.

A document is a record of a call as JSON data, or any part of one: see DATA_FIELDS. Only user data is masked, so a
sensitive field named `status` or `id` does not affect the protocol fields of that name.
"""

import hashlib
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from reach.domain.catalog.state import Catalog
from reach.domain.history.aggregate import RequestRecord
from reach.domain.history.events import HistoryEvent, parse_stored_event
from reach.domain.history.mask import Mask
from reach.domain.history.taint_tracking import mark_derived_values, mark_source_values
from reach.domain.routing.parameter_extraction import fill_parameters
from reach.protocol import json_codec
from reach.protocol.result import Result
from reach.protocol.tool import MASK, ToolSpec

Document = dict[str, Any]
DataField = tuple[dict[str, Any], str, str | None]  # The containing object, the field name, and its format.

_STEP = {"params": None, "when": None}
_OUTCOME = {
    **dict.fromkeys(["payload", "warnings", "cursor"]),
    "error": {"message": None, "fields": "texts"},
    "candidates": {"params": None},
    "progress": {"message": None},
    "approval": {"reason": None},
    "saga": {"attention": "texts"},
}
_REQUEST = {"params": None, "cursor": None, "text": "sentence", "find": {"text": "sentence"}, "steps": _STEP}
# The fields of a document that hold user data. The layout applies to each item of a list.
DATA_FIELDS: dict[str, Any] = {
    **_OUTCOME,
    "outcome": _OUTCOME,
    "user": None,
    "call": {"user": None, "asked": _REQUEST},
    "target": {"params": None, "cursor": None},
    "plan": {"params": None, "output": None, "steps": _STEP},
}


def _find_data_fields(document: Any, layout: dict[str, Any]) -> Iterator[DataField]:
    for container in document if isinstance(document, list) else [document]:
        for name in container.keys() & layout.keys() if isinstance(container, dict) else ():
            if isinstance(layout[name], dict):
                yield from _find_data_fields(container[name], layout[name])
            elif container[name] is not None:
                yield container, name, layout[name]


def _get_specs(tool_id: str | None, catalog: Catalog) -> list[ToolSpec]:
    return [tool_version.spec for tool_version in catalog.tool_versions.get(tool_id or "", ())]


def _list_steps(document: Document, catalog: Catalog) -> list[dict[str, Any]]:
    """Return the steps of the plan that `document` opens: as admitted, as sent, or as its tool declares them."""
    call = document["call"]
    if steps := (document.get("plan") or {}).get("steps") or (call.get("asked") or {}).get("steps"):
        return list(steps)
    plans = (spec.plan for spec in _get_specs(call.get("tool"), catalog) if spec.plan)
    return [vars(step) for plan in plans for step in plan.steps]


def _create_mask(requests: Sequence[Document], catalog: Catalog) -> Mask:
    """Return a mask of the fields that were sensitive when each of `requests` was made, or are now."""
    names: set[str] = set()
    sentences: list[tuple[str, ToolSpec]] = []
    for document in requests:
        call = document["call"]
        request = call.get("asked") or {}
        tool_ids = [call.get("tool"), request.get("tool"), *(step["tool"] for step in _list_steps(document, catalog))]
        if not call.get("tool"):
            tool_ids += [candidate["tool_id"] for candidate in (call.get("decision") or {}).get("candidates") or ()]
        versions = [_get_specs(tool_id, catalog) for tool_id in dict.fromkeys(tool_ids) if tool_id]
        specs = [spec for tool_specs in versions for spec in tool_specs if spec.sensitive]
        names.update(call.get("sensitive") or (), *(spec.sensitive for spec in specs))
        if not (versions and all(versions)):
            names |= catalog.get_sensitive_names()  # The intended tool is unknown.
        sentences += [(request["text"], spec) for spec in specs if "text" in request]
    mask = Mask(names)
    for text, spec in sentences:
        mask.add_sensitive_values(fill_parameters(text, spec.parameters, {}))
    return mask


def _track_plan_values(mask: Mask, plan: Document, documents: Sequence[Document], catalog: Catalog) -> None:
    if not (steps := _list_steps(plan, catalog)):
        return
    payloads: dict[str, Any] = {}
    runs: dict[str, list[Document]] = defaultdict(list)
    for document in documents:
        # A step's reach_id is the plan's, a dot, the step's id, and a suffix for a rerun or a compensation.
        if match := re.match(r"[^.]*\.([\w-]+)", document.get("call", document).get("reach_id", "")):
            if document.get("target"):
                runs[match[1]].append(document)
            if document.get("payload") is not None:
                payloads.setdefault(match[1], document["payload"])
    call = plan["call"]
    params = (plan.get("plan") or call.get("asked") or {}).get("params")
    for step in steps:
        mark_source_values(mask, step.get("params"), {"params": params, "user": call.get("user"), "steps": payloads})
    for step in steps:
        compensations = [spec.compensate for spec in _get_specs(step["tool"], catalog) if spec.compensate]
        compensation_templates = [
            {name: f"${{{cel}}}" for name, cel in compensation.params.items()} for compensation in compensations
        ]
        for run in runs[step["id"]]:
            is_compensation = (run["call"].get("decision") or {}).get("by") == "compensation"
            for template in compensation_templates if is_compensation else [step.get("params")]:
                mark_derived_values(mask, template, run["target"].get("params"))
    if output := (plan.get("plan") or {}).get("output"):
        for document in documents:
            if document.get("reach_id") == call.get("reach_id"):
                mark_derived_values(mask, output, document.get("payload"))


def mask_documents(
    documents: Sequence[Document], catalog: Catalog, context: Sequence[Document] = (), withheld: Collection[int] = ()
) -> list[bool]:
    """Mask `documents` in place, and return for each whether it changed.

    `documents` and `context`, which is not modified, must together hold every record of one call and its plan. All user
    data is removed from the documents at the `withheld` indexes.
    """
    all_documents = [*documents, *context]
    requests = [document for document in all_documents if "call" in document]
    mask = _create_mask(requests, catalog)
    fields = [list(_find_data_fields(document, DATA_FIELDS)) for document in all_documents]
    for container, name, form in (field for document_fields in fields for field in document_fields):
        mask.add_sensitive_values(list(container[name].values()) if form == "texts" else container[name])
    for request in requests:
        _track_plan_values(mask, request, all_documents, catalog)
    return [_replace_fields(fields[index], None if index in withheld else mask) for index in range(len(documents))]


def _replace_fields(fields: list[DataField], mask: Mask | None) -> bool:
    """Mask `fields` in place, or redact them whole if `mask` is None. Return True if any changed."""
    changed = False
    for container, name, form in () if mask and mask.is_empty else fields:
        value = container[name]
        if form == "texts":
            container[name] = {key: mask.mask_text(text) if mask else MASK for key, text in value.items()}
        elif mask:
            container[name] = mask.mask_sentence(value) if form == "sentence" else mask.mask_data(value)
        else:
            container[name] = [MASK] if isinstance(value, list) else {} if isinstance(value, dict) else MASK
        changed = changed or container[name] != value
    return changed


def mask_events(events: Sequence[HistoryEvent], catalog: Catalog) -> list[HistoryEvent]:
    """Return masked copies of `events`, those of one call and its steps. Each that changed has `masked` set."""
    has_root_request = any(
        isinstance(event.content, RequestRecord) and not event.content.call.is_step for event in events
    )
    # A result cannot be masked without its request, and the answer to a lookup is another call's result.
    withheld = {
        index
        for index, event in enumerate(events)
        if isinstance(event.content, Result) and (not has_root_request or event.content.about is not None)
    }
    documents = [json_codec.decode(event.body) for event in events]
    changed = mask_documents(documents, catalog, withheld=withheld)
    # With the real digest and the other fields, a short masked value could be found by brute force.
    digests = [
        document["call"]["digest"]
        for document, is_changed in zip(documents, changed, strict=True)
        if is_changed and "call" in document
    ]
    masked_events = []
    for event, document, is_changed in zip(events, documents, changed, strict=True):
        identified = document.get("call", document)
        if (digest := identified["digest"]) in digests:
            identified["digest"] = hashlib.sha256(b"masked %d" % digests.index(digest)).hexdigest()[:32]
            is_changed = True
            if "traceparent" in identified:
                identified["traceparent"] = identified["traceparent"].replace(digest[:16], identified["digest"][:16])
        masked_events.append(parse_stored_event(*event[:5], True, json_codec.encode(document)) if is_changed else event)
    return masked_events
