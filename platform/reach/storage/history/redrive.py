"""Selects the failed calls and dead letters that are safe to resend.

A call is resent as an intent with its own id and the next attempt number. The current policy therefore applies, and
even if the history is stale, the ledger reopens a write only if it provably never started.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

from reach.domain.access.scope import ServiceScope
from reach.domain.catalog.state import Catalog
from reach.domain.decision.intent_verification import IntentVerifier, UnverifiableRecordError
from reach.domain.history.aggregate import (
    FAILURE_STATUSES,
    CallAggregate,
    CallSummary,
    RequestRecord,
    compute_work_digest,
    get_call_kind,
    get_intent_fields,
)
from reach.domain.history.dead_letters import decode_letter_value
from reach.domain.history.events import HistoryEvent, InvalidRecordError, parse_event
from reach.domain.history.filters import Filters, format_time
from reach.kafka.offsets import ConsumedRecord, PartitionProgress
from reach.protocol.call import Command, DeadLetter
from reach.protocol.errors import NotFound
from reach.protocol.limits import SIGNATURE_WINDOW_S
from reach.protocol.messages import SIGNATURE, MessageSigner
from reach.protocol.result import FINAL_STATUSES
from reach.storage.database import Database
from reach.storage.history.dead_letters import fetch_dead_letter_events
from reach.storage.history.listing import find_calls, find_calls_by_id
from reach.storage.history.lookup import load_aggregates

SKIP_REASONS = {
    "ok": "it succeeded",
    "unknown": "the write may have happened; settle it instead",
    "canceled": "it was canceled",
    "confirm": "it waits for its agent to choose a tool",
}
TTL_S = 60
SELECT_IDENTICAL_CALLS = "select * from calls where work = any(%s)"


@dataclass
class RedriveCandidate:
    reach_id: str | None
    at: float
    status: str
    agent: str | None = None
    id: str | None = None
    tool: str | None = None
    dead_letter: str | None = None
    intent: dict[str, Any] | None = None  # Unmasked, ready to send.
    work_digest: str | None = None  # Set if it may write.
    skipped: str | None = None

    def to_row(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name not in ("intent", "work_digest")}
        return fields | {"at": format_time(self.at)}


async def select_candidates(
    database: Database,
    catalog: Catalog,
    signer: MessageSigner,
    filters: Filters,
    ids: Sequence[str],
    *,
    dead_letters: bool,
    limit: int,
    scope: ServiceScope | None = None,
) -> list[RedriveCandidate]:
    """Return the candidates for `ids`, or else the latest `limit` that match `filters`, oldest first.

    Raise NotFound if one of `ids` is not recorded in `scope`.
    """
    if ids:
        calls = await find_calls_by_id(database, ids, filters.agent)
        calls = [call for call in calls if scope is None or call.tool in scope.tool_ids]
        letters = await fetch_dead_letter_events(database, Filters(), len(ids), list(ids), scope=scope)
        known_ids = {name for call in calls for name in (call.reach_id, call.id)}
        known_ids.update(event.reach_id for event in letters)
        if missing := [name for name in ids if name not in known_ids]:
            raise NotFound(f"No call or dead letter {missing[0]!r} is on record.")
    elif dead_letters:
        calls, letters = [], await fetch_dead_letter_events(database, filters, limit, scope=scope)
    else:
        statuses = () if filters.status else FAILURE_STATUSES
        calls, letters = await find_calls(database, filters, limit, statuses=statuses, scope=scope), []
    letter_candidates = [_build_letter_candidate(event, catalog, signer) for event in letters]
    reach_ids = [call.reach_id for call in calls]
    reach_ids += [candidate.reach_id for candidate in letter_candidates if candidate.reach_id]
    async with database.connection() as connection:
        aggregates = await load_aggregates(connection, reach_ids)
    candidates = [
        _build_call_candidate(aggregates[call.reach_id], catalog) for call in calls if call.reach_id in aggregates
    ]
    for candidate in letter_candidates:
        aggregate = aggregates.get(candidate.reach_id or "")
        if aggregate and aggregate.result:
            # The call has a result by now, which decides whether it can be resent.
            letter_id, candidate = candidate.dead_letter, _build_call_candidate(aggregate, catalog)
            candidate.dead_letter = letter_id
        candidates.append(candidate)
    candidates = [candidate for candidate in candidates if _matches_filters(candidate, filters)]
    if scope:
        candidates = [candidate for candidate in candidates if candidate.tool in (None, *scope.tool_ids)]
    candidates.sort(key=attrgetter("at"))
    await _skip_duplicates(database, [candidate for candidate in candidates if not candidate.skipped])
    return candidates


def _matches_filters(candidate: RedriveCandidate, filters: Filters) -> bool:
    since, until = filters.period
    intent = candidate.intent or {}
    identity = intent.get("identity", {})
    fields = {**vars(candidate), "session": intent.get("session")}
    fields |= {"subject": identity.get("subject"), "email": identity.get("email", "").lower()}
    in_period = since <= candidate.at < until or candidate.dead_letter is not None
    return in_period and all(fields[name] == value for name, value in filters.exact_matches.items())


def _is_read_only(intent: dict[str, Any], catalog: Catalog) -> bool:
    """Return True if `intent` is a plain read or text, neither of which enters the ledger."""
    if any(intent.get(name) for name in ("steps", "background", "not_before")):
        return False
    specs = [tool_version.spec for tool_version in catalog.tool_versions.get(intent.get("tool", ""), ())]
    return "tool" not in intent or (
        bool(specs) and all(spec.effect == "read" and not (spec.job or spec.plan) for spec in specs)
    )


def _prepare_intent(candidate: RedriveCandidate, fields: dict[str, Any], attempt: int, catalog: Catalog) -> None:
    candidate.intent = {name: value for name, value in fields.items() if name != "time"}
    candidate.intent |= {"attempt": attempt, "ttl_s": TTL_S}
    if not _is_read_only(fields, catalog):
        candidate.work_digest = compute_work_digest(fields["agent"], fields) or candidate.reach_id


def _build_call_candidate(aggregate: CallAggregate, catalog: Catalog) -> RedriveCandidate:
    call = aggregate.build_summary()
    candidate = RedriveCandidate(call.reach_id, call.at, call.status, call.agent, call.id, call.tool)
    fields = get_intent_fields(aggregate.request) if aggregate.request else None
    if fields:
        _prepare_intent(candidate, fields, max(request.call.attempt for _, request in aggregate.requests) + 1, catalog)
    if call.kind == "step":
        candidate.skipped = "it is a step of a plan"
    elif call.status in SKIP_REASONS:
        candidate.skipped = SKIP_REASONS[call.status]
    elif call.status not in FINAL_STATUSES or aggregate.list_unanswered():
        candidate.skipped = "it has not ended"
    elif fields is None or call.kind is None:
        candidate.skipped = "it holds no call that can be sent"
    elif any(event.masked for event, _ in aggregate.requests):
        candidate.skipped = "it was restored from an export, without its sensitive values"
    elif (
        candidate.work_digest or (aggregate.target and aggregate.target.effect == "write")
    ) and not call.never_started:
        candidate.skipped = "it reached its backend, or may have"
    return candidate


def _build_letter_candidate(event: HistoryEvent, catalog: Catalog, signer: MessageSigner) -> RedriveCandidate:
    """Return the candidate for a dead letter. It is skipped unless the original record's signature is valid."""
    letter = event.content
    assert isinstance(letter, DeadLetter)
    candidate = RedriveCandidate(None, event.at, "dead_letter", dead_letter=event.reach_id)
    raw = SimpleNamespace(
        topic=letter.topic,
        partition=letter.partition,
        offset=letter.offset,
        value=decode_letter_value(letter),
        headers=[(SIGNATURE, (letter.signature or "").encode())],
        timestamp=event.at * 1000,
    )
    record = ConsumedRecord(raw, PartitionProgress())
    request: RequestRecord | None = None
    try:
        if letter.topic == signer.topics.intents:
            verified = IntentVerifier(catalog, signer).verify_record(record, event.at)
            request = Command(kind="answered", call=verified.call)
        elif isinstance(content := parse_event(record, signer).content, RequestRecord):
            request = content
    except UnverifiableRecordError, InvalidRecordError:
        candidate.skipped = "it does not prove who sent it"
        return candidate
    fields = get_intent_fields(request) if request else None
    if request is None or fields is None or get_call_kind(request.call) is None:
        candidate.skipped = "it holds no call that can be sent"
    elif event.at - request.call.received_at > SIGNATURE_WINDOW_S:
        candidate.skipped = "it is a copy of an old record"
    else:
        call = request.call
        candidate.reach_id, candidate.agent, candidate.id = call.reach_id, call.agent, call.id
        candidate.tool = fields.get("tool")
        _prepare_intent(candidate, fields, call.attempt, catalog)
    return candidate


async def _skip_duplicates(database: Database, candidates: list[RedriveCandidate]) -> None:
    """Skip each of `candidates` that an identical call has superseded, or that may repeat an unsettled one.

    A model retries under a new id, so the ledger cannot deduplicate these.
    """
    digests = [candidate.work_digest for candidate in candidates if candidate.work_digest]
    identical_calls: dict[str | None, list[CallSummary]] = {}
    for row in await database.fetch_rows(SELECT_IDENTICAL_CALLS, (digests,)) if digests else ():
        identical_calls.setdefault(row["work"], []).append(CallSummary(**row))
    selected: dict[str | None, RedriveCandidate] = {}
    for candidate in reversed(candidates):
        others = [
            call for call in identical_calls.get(candidate.work_digest, ()) if call.reach_id != candidate.reach_id
        ]
        later_calls = (call for call in others if call.at >= candidate.at)
        if later := selected.get(candidate.work_digest or candidate.reach_id) or next(later_calls, None):
            candidate.skipped = f"the same call was made again, as {later.id}"
        elif unsettled := next((call for call in others if _was_open_at(call, candidate.at)), None):
            candidate.skipped = f"it may be a retry of {unsettled.id}, which may have happened"
        selected.setdefault(candidate.work_digest or candidate.reach_id, candidate)


def _was_open_at(call: CallSummary, at: float) -> bool:
    is_settled = call.status in FINAL_STATUSES and call.status != "unknown" and (call.result_at or 0) <= at
    return not (is_settled or call.never_started)
