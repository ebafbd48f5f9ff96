"""Parses a worker's batch so that a malformed item affects only its own call."""

import json
import math
from typing import Any

from pydantic import BaseModel, ValidationError

from reach.protocol import json_codec, limits
from reach.protocol.errors import InvalidInput, describe_validation_error
from reach.protocol.result import Outcome, build_failed_outcome
from reach.protocol.worker import Claim, LeaseRenewal, OutcomeReport, ReconciliationResult, SyncRequest

ITEM_MODELS: dict[str, type[BaseModel]] = {
    "claims": Claim,
    "renewals": LeaseRenewal,
    "reports": OutcomeReport,
    "findings": ReconciliationResult,
}
# The fields that may hold a tool's data. An item is still usable without them.
DATA_FIELDS = ("outcome", "progress", "checkpoint")
MAX_ERRORS = 20
_format_json = json_codec.build_formatter()


def parse_sync(body: bytes) -> tuple[SyncRequest, list[str]]:
    """Return the valid items of `body` and the errors of the others. Raise InvalidInput if it is not a batch."""
    errors: list[str] = []
    try:
        batch = json_codec.decode_model(SyncRequest, body)
    except ValidationError as error:
        try:
            batch = _parse_each_item(body, errors)
        except ValueError, RecursionError:
            raise InvalidInput(describe_validation_error(error)) from None
    with_outcomes: list[OutcomeReport | ReconciliationResult] = [*batch.reports, *batch.reconciliation_results]
    for item in with_outcomes:
        if item.outcome:
            item.outcome = restrict_outcome(item.outcome)
    for renewal in batch.renewals:
        if renewal.progress and not math.isfinite(renewal.progress.done + (renewal.progress.total or 0)):
            renewal.progress = None
        if limits.exceeds_depth(renewal.checkpoint, limits.PAYLOAD_NESTING):
            renewal.checkpoint = None
    return batch, errors[:MAX_ERRORS]


def _parse_number(text: str) -> json_codec.Number:
    try:
        return json_codec.parse_number(text)
    except ValueError:
        return math.nan  # It fails the validation of its own item.


def _parse_item[Model: BaseModel](model: type[Model], item: Any) -> Model:
    return model.model_validate(json_codec.decode(_format_json(item)))


def _parse_each_item(body: bytes, errors: list[str]) -> SyncRequest:
    # Unlike pydantic's, this parser accepts deep nesting and lone surrogates.
    fields = json.loads(body.decode(errors="surrogateescape"), parse_float=_parse_number, parse_int=_parse_number)
    if not isinstance(fields, dict) or not all(isinstance(fields.get(name, []), list) for name in ITEM_MODELS):
        raise ValueError("the body is not a batch")
    valid_items: dict[str, list[BaseModel]] = {name: [] for name in ITEM_MODELS}
    for name, model in ITEM_MODELS.items():
        for index, item in enumerate(fields.get(name, [])):
            try:
                parsed: BaseModel | None = _parse_item(model, item)
            except (ValueError, RecursionError) as error:
                reason = describe_validation_error(error) if isinstance(error, ValidationError) else str(error)
                errors.append(f"{name}.{index}: {reason[:300]}")
                parsed = _parse_without_data(model, item, reason[:300])
            if parsed:
                valid_items[name].append(parsed)
    return SyncRequest.model_validate({"worker": fields.get("worker"), **valid_items})


def _parse_without_data(model: type[BaseModel], item: Any, reason: str) -> BaseModel | None:
    if not isinstance(item, dict):
        return None
    fields = {name: value for name, value in item.items() if name not in DATA_FIELDS}
    if (outcome := item.get("outcome")) is not None:
        try:
            fields["outcome"] = _omit_payload(_parse_item(Outcome, {**outcome, "payload": None}), reason)
        except ValueError, TypeError, RecursionError:
            fields["outcome"] = build_failed_outcome(
                "unknown", "bad_report", f"Its worker reported a malformed outcome: {reason}"
            )
    try:
        return model.model_validate(fields)
    except ValidationError:
        return None


def _omit_payload[T: Outcome](outcome: T, reason: str) -> T:
    warnings = [*(outcome.warnings or ()), f"The payload is omitted: {reason}"]
    return outcome.model_copy(update={"payload": None, "partial": True, "warnings": warnings})


def restrict_outcome[T: Outcome](outcome: T) -> T:
    """Return `outcome` without values that could not be parsed back, or that a worker may not set."""
    if limits.exceeds_depth(outcome.payload, limits.PAYLOAD_NESTING):
        outcome = _omit_payload(outcome, f"it nests deeper than the limit of {limits.PAYLOAD_NESTING} levels.")
    timings = outcome.timings
    if timings and not math.isfinite(timings.to_router_ms + timings.platform_ms + timings.tool_ms):
        outcome.timings = None
    if outcome.saga or outcome.progress or outcome.candidates:
        outcome.saga = outcome.progress = outcome.candidates = None
    return outcome
