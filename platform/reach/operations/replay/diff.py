"""Decides past intents again and reports the decisions that differ. It has no side effects.

Each intent is evaluated at its original time, and compared with the router's decision rather than the call's outcome.
So time windows, rate limits, deadlines, deduplication and tool failures cause no differences.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from reach.domain.budgets.costs import BAD_BUDGET_VALUE
from reach.domain.budgets.usage import BUDGET_EXCEEDED
from reach.domain.catalog.state import Catalog
from reach.domain.decision.calls import decide_call, resolve_tool_version
from reach.domain.decision.intents import decide_intent
from reach.domain.decision.plans import build_step_context
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults, Verdict
from reach.domain.decision.visibility import build_routing_entries, build_routing_feedback, get_visible_keys
from reach.domain.history.aggregate import (
    CallAggregate,
    RequestRecord,
    aggregate_events,
    get_call_kind,
    get_intent_fields,
)
from reach.domain.history.events import HistoryEvent
from reach.domain.history.filters import format_time
from reach.domain.history.masking import mask_events
from reach.domain.routing.types import Route
from reach.operations.replay.budgets import BudgetSimulation, BudgetVerdict
from reach.protocol.call import Call, Command, Decision, Invocation, ValidatedPlan
from reach.protocol.intent import Intent, get_root_id
from reach.protocol.result import Outcome

ALLOWED_VERDICTS = ("allowed", "awaiting_approval")
WITHDRAWAL_CODES = ("tool_disabled", "version_withdrawn", "bad_purpose")


class DecisionSummary(NamedTuple):
    # One of ALLOWED_VERDICTS, a refusal's status, or "passed" if only a limit or a deadline stopped the call.
    verdict: str
    tool: str | None
    code: str | None = None
    rule: str | None = None
    fields: list[str] | None = None  # The invalid parameters.
    params: dict[str, Any] | None = None
    budget: str | None = None


def _summarize_decision(
    refusal: Outcome | None, needs_approval: bool, tool: str | None, decision: Decision, params: dict[str, Any] | None
) -> DecisionSummary:
    if refusal is None or refusal.error is None:
        return DecisionSummary(ALLOWED_VERDICTS[needs_approval], tool, rule=decision.rule, params=params)
    error = refusal.error
    if refusal.status in ("rate_limited", "timeout", "unavailable") and error.code not in WITHDRAWAL_CODES:
        return DecisionSummary("passed", tool, rule=decision.rule)
    if refusal.candidates:
        tool = refusal.candidates[0].tool
    return DecisionSummary(refusal.status, tool, error.code, decision.rule, sorted(error.fields or ()) or None)


def _summarize_recorded(aggregate: CallAggregate, request: RequestRecord) -> DecisionSummary | None:
    call, refusal, needs_approval = request.call, None, False
    if call.decision is None or call.decision.model == "keywords":
        return None
    if isinstance(request, Command):
        refusal, needs_approval = request.outcome, request.approval is not None
        if request.kind == "answered":
            answers = (result for result in aggregate.list_answers(call) if result.attempt == call.attempt)
            if (refusal := next((result for result in answers if result.started is False), None)) is None:
                return None
    params = request.target.params if request.target else None
    return _summarize_decision(refusal, needs_approval, call.tool, call.decision, params)


def _summarize_verdict(verdict: Verdict, requested_tool: str | None) -> DecisionSummary:
    tool = verdict.tool_version.spec.tool_id if verdict.tool_version else requested_tool
    params = verdict.target.params if verdict.target else None
    return _summarize_decision(verdict.rejection, verdict.approval is not None, tool, verdict.decision, params)


def list_differences(before: DecisionSummary, after: DecisionSummary) -> list[str]:
    differences = ["tool"] if before.tool != after.tool else []
    if before.verdict != after.verdict and not (before.verdict == "passed" and after.verdict in ALLOWED_VERDICTS):
        differences.append("validity" if "invalid" in (before.verdict, after.verdict) else "verdict")
    if not differences and None not in (before.params, after.params) and before.params != after.params:
        differences.append("parameters")
    return differences


def needs_results(events: list[HistoryEvent]) -> bool:
    """Return True if the diff needs this call's results: for a router's answer, a plan, or text to mask."""
    content = events[0].content
    return len(events) > 1 or type(content) is not Invocation or "text" in (content.call.other_fields or ())


class DecisionDiffer:
    def __init__(
        self, catalog: Catalog, defaults: DecisionDefaults, model: str | None, *, simulate_budgets: bool = False
    ) -> None:
        self.counts = Counter(dict.fromkeys(["compared", "changed", "masked", "undecided"], 0))
        self._catalog = catalog
        self._defaults = defaults
        self._model = model
        self._budgets = BudgetSimulation(catalog) if simulate_budgets else None
        self._route = lru_cache(maxsize=4096)(self._route_uncached)

    @cached_property
    def _index(self) -> Any:
        """Loaded on first use, so that calls by tool id need no model."""
        from reach.domain.routing.index import ToolIndex
        from reach.embedding.encoder import DEFAULT_MODEL, load_encoder

        index = ToolIndex(load_encoder(self._model or DEFAULT_MODEL))
        index.sync(build_routing_entries(self._catalog), build_routing_feedback(self._catalog))
        return index

    def _route_uncached(self, text: str, visible: frozenset[str], agent: str) -> Route:
        route: Route = self._index.route_text(text, visible, agent)
        return route

    def iter_changes(self, events: list[HistoryEvent]) -> Iterator[dict[str, Any]]:
        """Yield a masked description of each changed decision in `events`, those of one call and its steps."""
        if events[0].kind == "dead_letter":
            return
        aggregates = aggregate_events(events)
        aggregate = aggregates.get(get_root_id(events[0].reach_id))
        is_refused = False
        for event, request in aggregate.list_submissions() if aggregate else ():
            assert aggregate
            if get_call_kind(request.call) is None:
                continue
            fields, before = get_intent_fields(request), _summarize_recorded(aggregate, request)
            if fields is None or before is None:
                self.counts["undecided"] += 1
                continue
            self.counts["masked" if event.masked else "compared"] += 1
            call = request.call
            if event.masked:
                after = self._redecide_by_tool_id(fields, call, before)
            else:
                intent = Intent.model_validate(fields)
                after = self._redecide_intent(intent, call.routed_at)
                if isinstance(request, Command) and request.plan and not list_differences(before, after):
                    refused_step = self._find_refused_step(intent, request.plan, aggregates)
                    call, before, after = refused_step or (call, before, after)
            if differences := list_differences(before, after):
                self.counts["changed"] += 1
                is_refused = after.verdict not in ALLOWED_VERDICTS
                masked_request = next(
                    masked.content for masked in mask_events(events, self._catalog) if masked.position == event.position
                )
                assert isinstance(masked_request, RequestRecord)
                yield _format_change(
                    call, (masked_request.call.other_fields or {}).get("text"), differences, before, after
                )

        if self._budgets and not is_refused:
            for member in aggregates.values():
                self._budgets.add_call(member)

    def iter_budget_changes(self) -> Iterator[dict[str, Any]]:
        """Yield each write that the budgets would decide differently. Call it after the last `iter_changes`."""

        def summarize(call: Call, verdict: BudgetVerdict) -> DecisionSummary:
            code = BUDGET_EXCEEDED if verdict.budget else BAD_BUDGET_VALUE if verdict.verdict == "invalid" else None
            return DecisionSummary(verdict.verdict, call.tool, code, budget=verdict.budget)

        for call, before, after in self._budgets.iter_changes() if self._budgets else ():
            self.counts["changed"] += 1
            yield _format_change(call, None, ["budget"], summarize(call, before), summarize(call, after))

    def _redecide_intent(self, intent: Intent, at: float) -> DecisionSummary:
        route = None
        if intent.text and not intent.tool:
            visible = get_visible_keys(DecisionContext.from_intent(intent), self._catalog, self._defaults)
            route = self._route(intent.text, visible, intent.agent)
        return _summarize_verdict(decide_intent(intent, self._catalog, self._defaults, at, route), intent.tool)

    def _redecide_by_tool_id(self, fields: dict[str, Any], call: Call, before: DecisionSummary) -> DecisionSummary:
        """Decide a masked intent. Without its values, only the loss of access to a tool can be detected."""
        tools = [step["tool"] for step in fields.get("steps", ())] or [fields.get("tool") or call.tool]
        context = DecisionContext(
            call.agent,
            call.session or call.id,
            version=fields.get("version"),
            debug=bool(call.debug),
            identity=call.identity,
        )
        for tool in tools if before.verdict in (*ALLOWED_VERDICTS, "passed") else ():
            if (verdict := resolve_tool_version(tool, context, self._catalog, self._defaults)).rejection:
                return _summarize_verdict(verdict, None)._replace(tool=before.tool)
        return before

    def _find_refused_step(
        self, intent: Intent, plan: ValidatedPlan, aggregates: dict[str, CallAggregate]
    ) -> tuple[Call, DecisionSummary, DecisionSummary] | None:
        """Return the call of the first step that is now refused, with its old and new decisions, or None.

        A condition on a value that comes from another step can be evaluated only with the step's recorded parameters.
        """
        context = replace(
            DecisionContext.from_intent(intent), affinity_key=plan.snapshot.id, version=None, snapshot=plan.snapshot
        )
        steps = {step.id: step for step in plan.steps}
        for reach_id, aggregate in aggregates.items():
            step, request = steps.get(reach_id.partition(".")[2]), aggregate.request
            if step and request and aggregate.target and not any(event.masked for event, _ in aggregate.requests):
                call, effective_context = request.call, build_step_context(context, step, self._catalog, self._defaults)
                verdict = decide_call(
                    step.tool, aggregate.target.params, effective_context, self._catalog, self._defaults, call.routed_at
                )
                if verdict.rejection and not (aggregate.result and aggregate.result.status == verdict.rejection.status):
                    return call, DecisionSummary("passed", call.tool), _summarize_verdict(verdict, step.tool)
        return None


def _format_change(
    call: Call, text: str | None, differences: list[str], before: DecisionSummary, after: DecisionSummary
) -> dict[str, Any]:
    def format_summary(summary: DecisionSummary) -> dict[str, Any]:
        return {name: value for name, value in summary._asdict().items() if value and name != "params"}

    change = {"reach_id": call.reach_id, "id": call.id, "agent": call.agent, "at": format_time(call.received_at)}
    return change | {
        "text": text,
        "changed": differences,
        "before": format_summary(before),
        "after": format_summary(after),
    }
