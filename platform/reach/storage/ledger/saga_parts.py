"""Stores a large saga as parts: its plan, and the state of each step. A transaction writes only the changed parts.

Otherwise each step would rewrite the parameters and payloads of all the others. The ledger row of such a saga has no
steps, and its version covers the parts too.
"""

from collections.abc import Mapping
from typing import NamedTuple

from reach.domain.ledger.entry import Entry
from reach.domain.saga.model import StepState
from reach.protocol.call import ValidatedPlan
from reach.protocol.structs import encode

MAX_INLINE_BYTES = 6000
PLAN_PART = ""  # Any other part has the id of its step as its name.


class SagaPart(NamedTuple):
    version: int  # Of the transaction that wrote it.
    size: int
    value: ValidatedPlan | StepState  # Never modified, so that transactions can share it.


type SagaParts = Mapping[str, SagaPart]


class EncodedEntry(NamedTuple):
    body: bytes
    parts: SagaParts
    changed_part_bodies: Mapping[str, bytes]


def parse_part(name: str, version: int, body: str) -> SagaPart:
    return SagaPart(version, len(body), (ValidatedPlan if name == PLAN_PART else StepState).from_json(body))


def has_parts(entry: Entry) -> bool:
    """Return True if `entry`, as parsed from its row, must be completed with `attach_parts`."""
    return entry.saga is not None and not entry.saga.steps


def attach_parts(entry: Entry, parts: SagaParts) -> None:
    plan = parts[PLAN_PART].value
    assert entry.saga and isinstance(plan, ValidatedPlan)
    entry.saga.plan = plan
    for step in plan.steps:
        state = parts[step.id].value
        assert isinstance(state, StepState)
        entry.saga.steps[step.id] = state.replace()


def encode_entry(entry: Entry, stored_parts: SagaParts, version: int) -> EncodedEntry:
    """Return the body of the row of `entry`, and its parts. Those that differ from `stored_parts` get `version`."""
    saga = entry.saga
    if saga is None:
        return EncodedEntry(encode(entry), {}, {})
    # A closed plan is rarely written again. A saga without steps always has parts, as `has_parts` expects.
    if saga.steps and not stored_parts and (len(body := encode(entry)) <= MAX_INLINE_BYTES or entry.closed_at):
        return EncodedEntry(body, {}, {})
    parts, bodies = dict(stored_parts), {}
    values: dict[str, ValidatedPlan | StepState] = {PLAN_PART: saga.plan, **saga.steps}
    for name, value in values.items():
        if name not in parts or not _is_unchanged(parts[name].value, value):
            bodies[name] = encode(value)
            parts[name] = SagaPart(version, len(bodies[name]), value if name == PLAN_PART else value.replace())
    plan_without_data = saga.plan.replace(steps=[], params={}, output=None)
    return EncodedEntry(encode(entry.replace(saga=saga.replace(plan=plan_without_data, steps={}))), parts, bodies)


def _is_unchanged(stored: ValidatedPlan | StepState, current: ValidatedPlan | StepState) -> bool:
    # Data is compared by identity, because Python's 1, 1.0 and True are equal.
    if isinstance(stored, StepState) and isinstance(current, StepState):
        return stored.params is current.params and stored.payload is current.payload and stored == current
    return stored is current
