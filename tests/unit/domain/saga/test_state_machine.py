"""The saga state machine, on table cases and under a simulated ledger that repeats, delays and reorders events."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from reach.domain.saga import model
from reach.domain.saga.state_machine import advance_saga, create_saga
from reach.protocol.call import PlannedStep, ValidatedPlan
from reach.protocol.intent import Snapshot
from reach.protocol.result import Outcome, build_failed_outcome, build_rejected_outcome
from reach.protocol.structs import encode, to_json_data

KINDS = {
    "read": {"effect": "read"},
    "as_of": {"effect": "read", "as_of": True},
    "recheck": {"effect": "read", "recheck": ["n"]},
    "write": {"effect": "write", "undoable": True},
    "final": {"effect": "write"},
}
OUTCOMES = {
    "ok": Outcome(status="ok", payload={"n": 1}),
    "changed": Outcome(status="ok", payload={"n": 2}),
    "partial": Outcome(status="ok", payload={"n": 1}, partial=True, warnings=["There is more."]),
    "partly_failed": Outcome(status="ok", partly_failed=True),
    "large": Outcome(status="ok", payload_url="http://hub/v1/payloads/1"),
    "accepted": Outcome(status="ok", payload={"n": 1}, accepted=True),
    "failed": build_failed_outcome("failed", "tool_error", "No."),
    "unknown": build_failed_outcome("unknown", "worker_lost", "Lost."),
    "canceled": build_rejected_outcome("canceled", "canceled", "Canceled."),
    "interrupted": build_failed_outcome("canceled", "canceled", "Canceled while it ran."),
}


def build_step(name, kind, after="", **overrides):
    return PlannedStep(**{"id": name, "tool": name, "after": list(after), **KINDS[kind], **overrides})


def build_saga(steps, sequential=False):
    snapshot = Snapshot(id="s", time="2027-01-01T00:00:00Z")
    return create_saga(ValidatedPlan(steps=steps, sequential=sequential, snapshot=snapshot, ttl_s=60), None)


def parse_event(token):
    key, _, outcome_name = token.partition("=")
    saga_events = {
        "cancel": model.CancelRequested(),
        "retry": model.RetryRequested(),
        "resolve": model.ManuallyResolved(),
    }
    step_events = {"sent": model.StepDispatched, "held": model.StepHeldForApproval, "approved": model.StepApproved}
    return (
        saga_events[key]
        if not outcome_name
        else step_events[outcome_name](key)
        if outcome_name in step_events
        else model.StepEnded(key, OUTCOMES[outcome_name])
    )


def format_command(command):
    if isinstance(command, model.FinishSaga):
        return f"{command.outcome.status}:{command.outcome.saga.state}"
    return {model.StopStep: "stop:", model.ReleaseStep: "release:"}.get(type(command), "") + command.key


CHAIN = [build_step("a", "write"), build_step("b", "write", "a"), build_step("c", "write", "b")]
RECHECKED_PLAN = [build_step("r", "recheck"), build_step("w", "write", "r")]
FOUR_FAILURES = "b~undo1=failed a~undo1=ok b~undo2=failed b~undo3=failed b~undo4=failed"
FLAGGED = "a b c b~undo1 b~undo2 a~undo1 b~undo3 b~undo4 unknown:needs_attention"
CASES = {
    "a chain completes": (CHAIN, "a=ok b=ok c=ok", "a b c ok:completed"),
    "a late reply changes nothing": (CHAIN, "a=ok a=failed c=ok b=ok", "a b c"),
    "undoing runs backwards": (
        CHAIN,
        "a=ok b=ok c=failed b~undo1=ok a~undo1=ok",
        "a b c b~undo1 a~undo1 failed:compensated",
    ),
    "a failing undo is retried beside the others": (CHAIN, f"a=ok b=ok c=failed {FOUR_FAILURES}", FLAGGED),
    "a person retries": (
        CHAIN,
        f"a=ok b=ok c=failed {FOUR_FAILURES} retry b~undo5=ok",
        f"{FLAGGED} b~undo5 failed:compensated",
    ),
    "a person resolves": (CHAIN, f"a=ok b=ok c=failed {FOUR_FAILURES} resolve", f"{FLAGGED} failed:compensated"),
    "an unknown undo is not repeated": (
        CHAIN,
        "a=ok b=failed a~undo1=unknown retry",
        "a b a~undo1 unknown:needs_attention",
    ),
    "an unknown step is undone once it is ok": (
        CHAIN,
        "a=ok b=unknown b=ok b~undo1=ok a~undo1=ok",
        "a b unknown:needs_attention b~undo1 a~undo1 failed:compensated",
    ),
    "an unknown step that did not happen is not undone": (
        CHAIN,
        "a=ok b=unknown b=failed a~undo1=ok",
        "a b unknown:needs_attention a~undo1 failed:compensated",
    ),
    "a cancel waits for the running step": (
        CHAIN,
        "cancel a=ok a~undo1=ok",
        "a stop:a a~undo1 canceled:compensated",
    ),
    "a write with no compensation is flagged": (
        [build_step("a", "final"), build_step("b", "write", "a")],
        "a=ok b=failed",
        "a b unknown:needs_attention",
    ),
    "a false condition skips a step and those that need it": (
        [
            build_step("a", "read", when="false"),
            build_step("b", "write", "a", params={"n": "${steps.a.n}"}),
            build_step("c", "read", "a"),
        ],
        "c=ok",
        "c ok:completed",
    ),
    "a write does not use a partial read": (
        [build_step("r", "read"), build_step("w", "write", "r", params={"n": "${steps.r.n}"})],
        "r=partial",
        "r failed:compensated",
    ),
    "a write is not skipped because of a partial read": (
        [build_step("r", "read"), build_step("w", "write", "r", when="steps['r'].n == 2")],
        "r=partial",
        "r failed:compensated",
    ),
    "a partial read reaches a write through another read": (
        [
            build_step("r", "read"),
            build_step("s", "read", "r", params={"n": "${steps.r.n}"}),
            build_step("w", "write", "s", params={"n": "${steps.s.n}"}),
        ],
        "r=partial s=ok",
        "r s failed:compensated",
    ),
    "a partial read reaches a write through a skipped read": (
        [
            build_step("r", "read"),
            build_step("s", "read", "r", when="steps.r.n == 2"),
            build_step("w", "write", "s", params={"n": "${steps.s.n}"}),
        ],
        "r=partial",
        "r failed:compensated",
    ),
    "a partial read reaches a write through a repeated read": (
        [
            build_step("r", "read"),
            build_step("s", "read", tool="r"),
            build_step("w", "write", "s", params={"n": "${steps.s.n}"}),
        ],
        "r=partial",
        "r failed:compensated",
    ),
    "a write may only be ordered after a partial read": (
        [build_step("r", "read"), build_step("w", "write", "r")],
        "r=partial w=ok",
        "r w ok:completed",
    ),
    "a write that is skipped anyway ignores a partial read": (
        [build_step("r", "read"), build_step("w", "write", "r", when="false", params={"n": "${steps.r.n}"})],
        "r=partial",
        "r ok:completed",
    ),
    "a payload that is stored by reference is not read as null": (
        [build_step("r", "read"), build_step("w", "write", "r", params={"rows": "${steps.r}"})],
        "r=large",
        "r failed:compensated",
    ),
    "a partial recheck stops the write": (RECHECKED_PLAN, "r=ok r~check1=partial", "r r~check1 failed:compensated"),
    "no write follows an accepted one, and undoing waits until it is resolved": (
        CHAIN,
        "a=ok b=accepted resolve a~undo1=ok",
        "a b unknown:needs_attention a~undo1 failed:compensated",
    ),
    "an accepted write may end a plan": (CHAIN, "a=ok b=ok c=accepted", "a b c ok:completed"),
    "a partly failed write is flagged": (CHAIN, "a=ok b=ok c=partly_failed", "a b c unknown:needs_attention"),
    "an accepted compensation is flagged": (
        CHAIN,
        "a=ok b=failed a~undo1=accepted",
        "a b a~undo1 unknown:needs_attention",
    ),
    "a strict step runs alone": ([build_step("a", "read"), build_step("b", "read", strict=True)], "", "a"),
    "a repeated read is asked once": (
        [build_step("a", "read"), build_step("b", "read", tool="a")],
        "a=ok",
        "a ok:completed",
    ),
    "a read is asked again after a write": (
        [build_step("a", "read"), build_step("w", "write", "a"), build_step("b", "read", "w", tool="a")],
        "a=ok w=sent w=ok b=ok",
        "a w b ok:completed",
    ),
    "a read is rechecked before the write": (
        RECHECKED_PLAN,
        "r=ok r~check1=ok w=sent w=ok",
        "r r~check1 w ok:completed",
    ),
    "and again after an approval": (
        RECHECKED_PLAN,
        "r=ok r~check1=ok w=held w=approved r~check2=ok",
        "r r~check1 w r~check2 release:w",
    ),
    "drift restarts twice at most": (
        RECHECKED_PLAN,
        "r=ok r~check1=changed r~1=ok r~check2=changed r~2=ok r~check3=changed",
        "r r~check1 r~1 r~check2 r~2 r~check3 failed:compensated",
    ),
    "drift after a write compensates": (
        [build_step("a", "write"), build_step("r", "recheck", "a"), build_step("w", "write", "r")],
        "a=sent a=ok r=ok r~check1=changed a~undo1=ok",
        "a r r~check1 a~undo1 failed:compensated",
    ),
}


@pytest.mark.parametrize(("steps", "events", "commands"), CASES.values(), ids=CASES)
def test_events_produce_the_expected_commands(steps, events, commands):
    saga = build_saga(steps)
    issued_commands = [
        command
        for event in [model.SagaStarted(), *map(parse_event, events.split())]
        for command in advance_saga(saga, event, 0)
    ]
    assert " ".join(map(format_command, issued_commands)) == commands


class SagaSimulation:
    """Simulates a plan's calls, and checks step command against the simulated state instead of the saga's."""

    def __init__(self, steps, sequential, random):
        self.saga, self.random, self.sequential = build_saga(steps, sequential), random, sequential
        self.steps = {step.id: step for step in steps}
        self.calls = {}  # Key -> held, approved, open, unknown or the final outcome.
        self.delivered, self.finishes, self.immediate_events = [], [], []
        self.unverified = set()
        self.stale = set()  # The keys of calls made before the last restart.
        self.handlers = {
            model.RunStep: self.run_step,
            model.ReleaseStep: self.release_step,
            model.StopStep: self.stop_step,
            model.CompensateStep: self.compensate_step,
            model.FinishSaga: self.finish_saga,
        }

    def get_step(self, key):
        return self.steps[key.partition("~")[0]]

    def find_keys(self, name, *states, undo=False):
        step_keys = (key for key in self.calls if self.get_step(key).id == name and "~check" not in key)
        return [key for key in step_keys if ("~undo" in key) == undo and (not states or self.calls[key] in states)]

    def find_ancestors(self, name):
        return {ancestor for parent in self.steps[name].after for ancestor in (parent, *self.find_ancestors(parent))}

    def has_written(self):
        sent = ("open", "unknown", "ok", "failed", "interrupted")
        return any(self.find_keys(name, *sent) for name, step in self.steps.items() if step.effect == "write")

    def deliver_event(self, event):
        self.immediate_events.append(event)
        while self.immediate_events:  # A command's immediate events are applied in the same transaction.
            self.delivered.append(event := self.immediate_events.pop(0))
            self.saga = model.Saga.from_json(encode(self.saga))
            restarts = self.saga.restarts
            commands = advance_saga(self.saga, event, 0)
            if self.saga.restarts > restarts:
                assert self.saga.restarts <= 2 and not self.has_written()
                self.unverified.clear()
                self.stale = set(self.calls)
            for command in commands:
                self.handlers[type(command)](command)

    def dispatch_call(self, key):
        if self.get_step(key).effect == "write":
            assert not self.unverified, "a write went ahead of a recheck"
        self.calls[key] = "open"
        self.immediate_events.append(model.StepDispatched(key))

    def run_step(self, command):
        key, step = command.key, command.step
        assert key not in self.calls and not self.finishes
        assert all(self.find_keys(name, "ok") or self.steps[name].when for name in step.after)
        if not command.is_recheck:
            busy = [k for k, state in self.calls.items() if state in ("open", "held", "approved") and "~check" not in k]
            busy = [self.get_step(k) for k in busy if k not in self.stale]
            assert not (busy and (self.sequential or step.strict or any(other.strict for other in busy)))
        if not command.is_recheck and self.random.random() < 0.2:
            self.calls[key] = "held"
            self.immediate_events.append(model.StepHeldForApproval(key))
        else:
            self.dispatch_call(key)

    def release_step(self, command):
        if self.calls[command.key] == "approved":
            self.dispatch_call(command.key)

    def stop_step(self, command):
        state = self.calls[command.key]
        if state in ("held", "approved") or (state == "open" and self.random.random() < 0.5):
            self.calls[command.key] = "canceled"
            self.immediate_events.append(model.StepEnded(command.key, OUTCOMES["canceled"]))

    def compensate_step(self, command):
        name = self.get_step(command.original_key).id
        assert command.key not in self.calls and self.calls[command.original_key] == "ok"
        assert not self.find_keys(name, "ok", "open", "unknown", undo=True), "it could be undone twice"
        for later, step in self.steps.items():
            follows = name in self.find_ancestors(later) or (self.sequential and later > name)
            if follows and step.effect == "write":
                assert not self.find_keys(later, "open", "unknown")
                if step.undoable and self.find_keys(later, "ok"):
                    assert self.calls[self.find_keys(later, undo=True)[0]] != "open"
        self.calls[command.key] = "open"

    def finish_saga(self, command):
        assert all(earlier.saga.state == "needs_attention" for earlier in self.finishes)
        self.finishes.append(command.outcome)
        state, steps = command.outcome.saga.state, command.outcome.saga.steps
        if state == "needs_attention":
            assert command.outcome.status in ("unknown", "canceled") and not command.outcome.error.retryable
        for name, step in self.steps.items():
            happened = self.find_keys(name, "ok")
            if state == "completed":
                assert (happened or step.when) and not self.find_keys(name, undo=True)
                assert self.has_written() or not self.unverified
            elif step.effect == "write" and steps[name] != "resolved":
                is_clean = len(happened) == len(self.find_keys(name, "ok", undo=True))
                is_clean &= not self.find_keys(name, "open", "unknown", "interrupted")
                assert is_clean == (name not in (command.outcome.saga.attention or {}))
            assert step.effect == "read" or len(happened) <= 1

    def advance_call(self, key):
        step, state, choose = self.get_step(key), self.calls[key], self.random.choice
        if state == "held" and self.random.random() < 0.9:
            self.calls[key] = "approved"
            return self.deliver_event(model.StepApproved(key))
        if state in ("held", "unknown"):
            outcome_name = "canceled" if state == "held" else choose(["ok", "failed"])
        elif "~undo" in key:
            outcome_name = choose(["ok"] * 2 + ["failed"] * 4 + ["unknown"])
        elif "~check" in key:
            outcome_name = choose(["ok"] * 6 + ["changed"] * 4 + ["failed"])
        else:
            outcome_name = choose(["ok"] * 14 + ["failed"] + ["unknown", "interrupted"] * (step.effect == "write"))
        self.calls[key] = outcome_name
        if step.recheck and outcome_name == "ok" and key not in self.stale:
            self.unverified.discard(step.id) if "~check" in key else self.unverified.add(step.id)
        return self.deliver_event(model.StepEnded(key, OUTCOMES[outcome_name]))

    def run(self):
        self.deliver_event(model.SagaStarted())
        while waiting := [key for key, state in self.calls.items() if state in ("open", "held", "unknown")]:
            draw = self.random.random()
            if draw < 0.3:
                self.deliver_event(self.random.choice(self.delivered))
            elif draw < 0.33:
                self.deliver_event(
                    self.random.choice([model.CancelRequested(), model.RetryRequested(), model.ManuallyResolved()])
                )
            else:
                self.advance_call(self.random.choice(waiting))
            if not {"open", "held"} & set(self.calls.values()):
                assert self.finishes, "it is stuck"
        return self.finishes[-1].saga.state


@st.composite
def step_graphs(draw):
    steps = []
    for name in "abcdefg"[: draw(st.integers(1, 7))]:
        after = [earlier.id for earlier in steps if draw(st.booleans())]
        rarely = st.sampled_from([False] * 7 + [True])
        kind = draw(st.sampled_from(["write", "write", "recheck", *KINDS]))
        steps.append(build_step(name, kind, after, strict=draw(rarely), when="false" if draw(rarely) else None))
    return steps


def test_every_plan_ends_completed_compensated_or_flagged_on_one_snapshot():
    final_states = Counter()

    @settings(max_examples=700)
    @given(step_graphs(), st.booleans(), st.randoms(use_true_random=True))
    def run(steps, sequential, random):
        simulation = SagaSimulation(steps, sequential, random)
        final_states[simulation.run()] += 1
        final_states["restarted"] += simulation.saga.restarts > 0
        if simulation.finishes[-1].saga.state == "needs_attention":
            simulation.deliver_event(model.ManuallyResolved())
            assert simulation.finishes[-1].saga.state == "compensated"

    run()
    assert min(final_states[end] for end in ("completed", "compensated", "needs_attention", "restarted")) >= 20, (
        final_states
    )


def test_a_stored_saga_keeps_its_serialized_field_names():
    stored_step = {
        "awaited": "a~undo2",
        "era": 1,
        "guard": "stale",
        "undo_tries": 2,
        "undo_tries_left": 3,
        "trouble": "No.",
    }
    document = to_json_data(build_saga([build_step("a", "write")])) | {"era": 4, "wrote": True}
    document |= {"steps": {"a": stored_step}, "reported": {"state": "needs_attention", "steps": {}, "restarts": 0}}
    saga = model.Saga.from_json(json.dumps(document))
    assert (saga.steps["a"].pending_key, saga.write_epoch, saga.has_written) == ("a~undo2", 4, True)
    assert to_json_data(saga) == document
