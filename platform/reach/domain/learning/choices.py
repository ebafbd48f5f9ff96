"""Calls whose tool was chosen from text, by the router or by confirming a candidate, and what is learned from them."""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from reach.domain.catalog.state import Catalog
from reach.domain.history.aggregate import CallAggregate
from reach.domain.learning.retention import Observation, ToolOutcome, build_lesson
from reach.domain.learning.text_sanitization import extract_lesson_text, get_intent_field
from reach.protocol.errors import InvalidInput
from reach.protocol.intent import compute_reach_id

ACCEPTED_STATUSES = ("ok", "queued", "running", "awaiting_approval")
FAILURE_STATUSES = ("failed", "timeout", "unavailable")  # Other statuses are caller errors or not final.


class ToolChoice(NamedTuple):
    aggregate: CallAggregate
    # The call that was routed by text: the same call, unless it confirms an earlier one.
    routed_aggregate: CallAggregate

    @property
    def is_confirmation(self) -> bool:
        return self.routed_aggregate is not self.aggregate

    @property
    def status(self) -> str:
        return self.aggregate.result.status if self.aggregate.result else "pending"


def get_confirmed_reach_id(aggregate: CallAggregate) -> str | None:
    """Return the reach_id of the call whose `confirm` result `aggregate` responds to, if any."""
    confirmed_id = get_intent_field(aggregate, "confirms")
    return compute_reach_id(aggregate.call.agent, confirmed_id) if confirmed_id and aggregate.call else None


def build_tool_choice(aggregate: CallAggregate, confirmed: CallAggregate | None) -> ToolChoice | None:
    """Return None unless `aggregate`, or the call `confirmed` that it responds to, was routed by text."""
    if confirmed and aggregate.call:
        confirmed = confirmed.select_user(aggregate.call.identity_key)
    routed = confirmed if confirmed and confirmed.result and confirmed.result.status == "confirm" else aggregate
    decision = routed.call and routed.call.decision
    if decision and decision.by == "text" and aggregate.call and not aggregate.call.debug:
        return ToolChoice(aggregate, routed)
    return None


def derive_observations(choice: ToolChoice, catalog: Catalog) -> Iterator[Observation]:
    """Yield the outcome of the chosen tool, and a lesson if the agent confirmed it and the call was accepted."""
    call = choice.aggregate.call
    if call is None or call.tool is None or call.tool not in catalog.tool_versions:
        return
    if choice.status in ("ok", *FAILURE_STATUSES):
        yield ToolOutcome(call.agent, call.tool, choice.status == "ok", call.received_at)
    if choice.is_confirmation and choice.status in ACCEPTED_STATUSES:
        with suppress(InvalidInput):  # The text is empty or may contain a sensitive value.
            text = extract_lesson_text([choice.routed_aggregate, choice.aggregate], [call.tool], catalog)
            yield build_lesson("confirmed", call.agent, text, call.tool, True, call.received_at, call.reach_id)
