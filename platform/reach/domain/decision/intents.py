"""The decision function. The router, `reach explain`, the console and replay all call it."""

from dataclasses import asdict
from datetime import UTC, datetime

from reach.domain.catalog.state import Catalog
from reach.domain.decision.calls import decide_call
from reach.domain.decision.plans import InvalidPlanError, check_plan
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults, Verdict
from reach.domain.decision.visibility import build_candidate_cards
from reach.domain.routing.parameter_extraction import fill_parameters
from reach.domain.routing.types import Route
from reach.protocol.call import Decision
from reach.protocol.intent import Intent, Snapshot
from reach.protocol.result import build_rejected_outcome
from reach.protocol.tool import NamedPlan


def decide_intent(
    intent: Intent, catalog: Catalog, defaults: DecisionDefaults, now: float, route: Route | None = None
) -> Verdict:
    """Decide an intent that has a tool, text or steps. `route` is required for an intent that has only text."""
    context = DecisionContext.from_intent(intent)
    params = intent.params or {}
    if intent.steps:
        verdict = Verdict(Decision(by="plan", catalog=catalog.revision))
        definition: NamedPlan | None = NamedPlan(steps=intent.steps, mode=intent.mode)
    else:
        if intent.tool:
            verdict = decide_call(intent.tool, params, context, catalog, defaults, now)
        else:
            assert route and intent.text
            verdict = _decide_text(intent.text, intent, route, context, catalog, defaults, now)
        if verdict.target is None or verdict.tool_version is None:
            return verdict
        definition, params = verdict.tool_version.spec.plan, verdict.target.params
    if definition:
        verdict.target = None
        snapshot = context.snapshot or Snapshot(id=context.affinity_key, time=datetime.fromtimestamp(now, UTC))
        try:
            plan = check_plan(definition, params, context, snapshot, intent.ttl_s, catalog, defaults, now)
            spec = verdict.tool_version and verdict.tool_version.spec
            if spec and spec.effect == "read" and any(step.effect == "write" for step in plan.steps):
                raise InvalidPlanError(None, f"{spec.tool_id} is declared a read, but a step of it writes.")
            verdict.plan = plan
        except InvalidPlanError as error:
            verdict.rejection = error.outcome
    elif target := verdict.target:
        if intent.background or intent.not_before:
            target.job = True
        if target.effect == "read":
            target.max_bytes = min(filter(None, (target.max_bytes, intent.max_bytes)), default=None)
            target.cursor = intent.cursor
    return verdict


def _decide_text(
    text: str,
    intent: Intent,
    route: Route,
    context: DecisionContext,
    catalog: Catalog,
    defaults: DecisionDefaults,
    now: float,
) -> Verdict:
    cards = build_candidate_cards(route, context, catalog, defaults)
    for card in cards:
        if card.effect == "read":
            card.params = fill_parameters(text, card.parameters, intent.params or {})
    verdict = Verdict(Decision(catalog=catalog.revision))
    if route.outcome == "no_match" or not cards:
        message = "No tool that you may use fits this text. Reword it, or tell the user that it cannot be done."
        verdict.rejection = build_rejected_outcome("no_match", "no_tool_fits", message)
    elif route.outcome == "auto" and cards[0].tool == route.candidates[0].tool_id and cards[0].params is not None:
        verdict = decide_call(cards[0].tool, cards[0].params, context, catalog, defaults, now)
    else:
        code, reason = "ambiguous", "The best tool is not clear."
        if cards[0].effect == "write":
            code, reason = "confirm_write", f"{cards[0].tool} changes data, so it is never run from text."
        message = f"{reason} Choose a candidate, and call it by id with its parameters."
        verdict.rejection = build_rejected_outcome("confirm", code, message)
        verdict.rejection.candidates = cards
    decision = verdict.decision
    decision.by, decision.confidence, decision.reason = "text", round(route.confidence, 4), route.reason
    decision.candidates = [asdict(candidate) for candidate in route.candidates]
    decision.feedback = catalog.lessons_revision if route.revision is None else route.revision
    return verdict
