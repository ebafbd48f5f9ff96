"""The state of one call, derived from its events. It does not depend on their order or on duplicates."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from reach.domain.history.events import HistoryEvent, get_position
from reach.domain.history.filters import format_time
from reach.protocol.call import CALL_FIELD_BY_INTENT_FIELD, DEADLINE_GRACE_S, Call, Command, Invocation, Target
from reach.protocol.intent import compute_digest
from reach.protocol.result import Result

RequestRecord = Invocation | Command
FAILURE_STATUSES = ("failed", "timeout", "unavailable", "rate_limited")
QUERY_FIELDS = ("get", "cancel", "feedback", "find", "explain")


class CallSummary(NamedTuple):
    """The columns of the `calls` table, in order."""

    reach_id: str
    at: float
    agent: str
    id: str
    session: str | None
    tool: str | None
    version: str | None
    kind: str | None
    status: str
    code: str | None
    attempt: int
    duration_ms: float | None
    result_at: float | None
    never_started: bool
    work: str | None  # See `compute_work_digest`.
    overdue_at: float | None
    expired: list[float] | None  # The deadlines for which a timeout has been published.
    subject: str | None = None
    email: str | None = None  # In lower case.
    revision: int = 1  # Each write of the row increments it.

    def to_row(self) -> dict[str, Any]:
        """Return the fields that lists, traces and exports show."""
        names = ("reach_id", "id", "agent", "session", "kind", "tool", "version", "status", "code", "attempt")
        fields = {name: getattr(self, name) for name in (*names, "subject", "email")}
        return {"at": format_time(self.at), **fields, "duration_ms": self.duration_ms}


def get_call_kind(call: Call) -> str | None:
    """Return "id", "text", "plan" or "step"; or None if `call` is a query that the platform answers itself."""
    intent = call.other_fields or {}
    if call.is_step:
        return "step"
    if call.decision and call.decision.by == "undo":
        return "plan"
    if any(map(intent.get, QUERY_FIELDS)) or intent.get("snapshot") == "new":
        return None
    return "plan" if "steps" in intent else "text" if "text" in intent and "tool" not in intent else "id"


def get_intent_fields(request: RequestRecord) -> dict[str, Any] | None:
    """Return the intent as it was sent, but with `identity` in place of its assertion.

    Return None for a plan's step and for an intent that could not be parsed.
    """
    call = request.call
    if call.other_fields is None or call.is_step:
        return None
    fields = {
        name: value
        for name, attribute in CALL_FIELD_BY_INTENT_FIELD.items()
        if (value := getattr(call, attribute)) is not None
    } | call.other_fields
    if call.identity:
        fields["identity"] = call.identity.to_dict()
    if request.target and request.target.params:
        fields.setdefault("params", request.target.params)
    return fields


def compute_work_digest(agent: str, intent: Mapping[str, Any]) -> str | None:
    """Return a digest of `agent` and the tool, parameters and steps of `intent`, or None if it has only text."""
    if not (intent.get("tool") or intent.get("steps")):
        return None
    return compute_digest({"by": agent, **{name: intent.get(name) for name in ("tool", "params", "steps")}})


def is_id_reused(result: Result) -> bool:
    return result.error is not None and result.error.code == "id_reused"


def _sanitize_column(text: str | None) -> str | None:
    # A connector controls this text, and PostgreSQL rejects NUL and oversized index entries.
    return text and text[:300].replace("\0", " ")


def aggregate_events(events: Iterable[HistoryEvent]) -> dict[str, CallAggregate]:
    groups: dict[str, list[HistoryEvent]] = {}
    for event in events:
        groups.setdefault(event.reach_id, []).append(event)
    return {reach_id: CallAggregate(group) for reach_id, group in groups.items()}


class CallAggregate:
    __slots__ = ("events", "request", "requests", "result", "result_event", "results")

    def __init__(self, events: Iterable[HistoryEvent]) -> None:
        """`events` must be non-empty, and all of one reach_id."""
        self.events = sorted(events, key=get_position)
        self.requests: list[tuple[HistoryEvent, RequestRecord]] = []
        self.results: list[tuple[HistoryEvent, Result]] = []
        for event in self.events:
            if type(event.content) is Result:
                self.results.append((event, event.content))
            elif isinstance(event.content, RequestRecord):
                self.requests.append((event, event.content))
        self.request = self._select_request()
        self.result_event: HistoryEvent | None = None
        self.result: Result | None = None
        best_rank = (0, 0, False)
        for event, result in self.results:
            if self.request and result.digest != self.request.call.digest:
                continue
            rank = (result.attempt, result.revision, result.final)
            if not is_id_reused(result) and (rank > best_rank or (rank == best_rank and not result.final)):
                best_rank, self.result_event, self.result = rank, event, result

    def _select_request(self) -> RequestRecord | None:
        """Return the earliest request under this id that the ledger did not reject as `id_reused`."""
        if len(self.requests) < 2:
            return self.requests[0][1] if self.requests else None
        # Only the router's record holds the intent, so it sorts first whatever the brokers' timestamps are.
        self.requests.sort(key=lambda pair: pair[1].call.other_fields is None)
        reused = {result.digest for _, result in self.results if is_id_reused(result)}
        return min(
            (request for _, request in self.requests),
            key=lambda request: (request.call.digest in reused, request.call.received_at),
        )

    def select_user(self, identity_key: str | None) -> CallAggregate | None:
        """Return the part of this call that the user `identity_key` may see, if any. None selects all of it.

        Reads have no ledger entry, so several users may have sent one under this id.
        """
        if identity_key is None:
            return self
        requests = [pair for pair in self.requests if pair[1].call.identity_key == identity_key]
        # By digest, which covers the user, because a connector in another language may set no `identity_key`.
        digests = {request.call.digest for _, request in requests}
        events = [event for event, _ in requests]
        events += [event for event, result in self.results if result.digest in digests]
        return CallAggregate(events) if events else None

    @property
    def call(self) -> Call | None:
        return self.request.call if self.request else None

    @property
    def target(self) -> Target | None:
        """The target of the first request that has one. A call that is refused or held may get one only later."""
        digest = self.request and self.request.call.digest
        for _, request in self.requests:
            if request.target and request.call.digest == digest:
                return request.target
        return None

    def list_submissions(self) -> list[tuple[HistoryEvent, RequestRecord]]:
        """Return the first record of each submission of an intent under this id."""
        first: dict[tuple[str, int, float], tuple[HistoryEvent, RequestRecord]] = {}
        for event, request in self.requests:
            first.setdefault((request.call.digest, request.call.attempt, request.call.received_at), (event, request))
        return list(first.values())

    def list_unanswered(self, expired: Sequence[float] = ()) -> list[tuple[float, Invocation]]:
        """Return each invocation that has no final result, with the time at which it is overdue.

        Invocations whose deadline is in `expired` have already been timed out, and are omitted.
        """
        pending = {}
        for event, request in self.requests:
            call = request.call
            if not isinstance(request, Invocation) or call.is_step or event.masked or call.deadline in expired:
                continue
            answers = self.list_answers(call)
            if not any(result.final for result in answers) and not self._was_refused(call):
                is_running = any(result.status == "running" for result in answers)
                overdue_at = call.deadline + DEADLINE_GRACE_S + (request.target.max_duration_s if is_running else 0)
                pending[call.digest, call.deadline] = (overdue_at, request)
        return list(pending.values())

    def list_answers(self, call: Call) -> list[Result]:
        """Return the results that the sender of the submission `call` would accept."""
        # A resubmission needs a later result. Timestamps are compared only then, since brokers' clocks may differ.
        is_resubmission = len(self.requests) > 1 and any(
            request.call.digest == call.digest and request.call.received_at < call.received_at
            for _, request in self.requests
        )
        return [
            result
            for event, result in self.results
            if result.digest == call.digest
            and (result.attempt >= call.attempt or result.started is not False)
            and (not is_resubmission or event.at >= call.received_at)
        ]

    def _was_refused(self, call: Call) -> bool:
        return any(
            isinstance(request, Command)
            and request.kind == "refuse"
            and (request.call.digest, request.call.deadline) == (call.digest, call.deadline)
            for _, request in self.requests
        )

    def _compute_work_digest(self) -> str | None:
        call, target = self.call, self.target
        if call is None or (target and target.effect == "read"):
            return None
        intent = {"tool": call.tool, "params": target and target.params, **(call.other_fields or {})}
        return compute_work_digest(call.agent, intent)

    def build_summary(self, expired: list[float] | None = None, revision: int = 1) -> CallSummary:
        call, result, result_event = self.call, self.result, self.result_event
        if call and result is None:
            # Ledger entries can outlive the history, so the only recorded intent may have been rejected as `id_reused`.
            refusals = ((event, candidate) for event, candidate in self.results if candidate.digest == call.digest)
            result_event, result = next(refusals, (None, None))
        identified = call or self.results[0][1]
        at = call.received_at if call else self.events[0].at
        attempt, duration_ms = identified.attempt, None
        if result and result_event:
            attempt_calls = [request.call for _, request in self.requests if request.call.attempt == result.attempt]
            attempt = attempt_calls[0].attempt if attempt_calls else attempt
            if result.final:
                started_at = attempt_calls[0].received_at if attempt_calls else at
                duration_ms = round(max(result_event.at - started_at, 0) * 1000, 1)
        unanswered, identity = self.list_unanswered(expired or ()), call.identity if call else None
        return CallSummary(
            identified.reach_id,
            at,
            _sanitize_column(identified.agent) or "",
            identified.id,
            _sanitize_column(identified.session),
            _sanitize_column(identified.tool),
            _sanitize_column(identified.version),
            get_call_kind(call) if call else "step" if "." in identified.reach_id else None,
            result.status if result else "pending",
            _sanitize_column(result.error.code) if result and result.error else None,
            min(max(attempt, 1), 1_000_000),
            duration_ms,
            result_event.at if result_event else None,
            bool(result and result.final and result.started is False),
            self._compute_work_digest(),
            min([overdue_at for overdue_at, _ in unanswered]) if unanswered else None,
            expired,
            _sanitize_column(identity.subject) if identity else None,
            _sanitize_column(identity.email.lower()) if identity and identity.email else None,
            revision,
        )
