"""Executes a saga's commands, in the transaction of the event that caused them."""

from typing import Any

from reach.domain.ledger import events
from reach.domain.ledger.compensation import build_compensation_target
from reach.domain.ledger.entry import Entry, create_entry
from reach.domain.saga import model as saga
from reach.domain.saga import state_machine as saga_machine
from reach.domain.undo.plan import check_undo_step
from reach.protocol import limits
from reach.protocol.call import Call, Command, Decision, Target
from reach.storage.ledger.unit_of_work import LedgerUnitOfWork


async def run_sagas(unit: LedgerUnitOfWork) -> None:
    """Apply every pending event to its saga, until none is left."""
    transaction = unit.transaction
    published_statuses: dict[str, str] = {}
    while unit.saga_events:
        plan_id, event = unit.saga_events.popleft()
        plan = await transaction.get(plan_id)
        if plan is None or plan.saga is None:
            continue
        published_statuses.setdefault(plan_id, plan.status)
        transaction.put(plan)  # The saga is updated in place.
        for command in saga_machine.advance_saga(plan.saga, event, unit.now):
            await _execute_saga_command(unit, transaction.get_loaded(plan_id), command)
    for plan_id, status in published_statuses.items():
        if (plan := transaction.get_loaded(plan_id)).status != status:
            await unit.apply_event(plan, events.PlanStatusChanged())


async def _execute_saga_command(unit: LedgerUnitOfWork, plan: Entry, command: saga.SagaCommand) -> None:
    async def get_step(key: str) -> Entry:
        step = await unit.transaction.get(f"{plan.call.reach_id}.{key}")
        assert step
        return step

    match command:
        case saga.RunStep():
            await _start_step(unit, plan, command)
        case saga.ReleaseStep(key):
            step = await get_step(key)
            await unit.apply_event(step, events.StepReleased(unit.authorize_entry(step)))
        case saga.StopStep(key):
            await unit.apply_event(await get_step(key), events.CancelRequested())
        case saga.CompensateStep():
            await _start_compensation(unit, plan, command)
        case saga.FinishSaga(outcome):
            await unit.apply_event(plan, events.PlanFinished(outcome))


def _build_step_call(unit: LedgerUnitOfWork, plan: Entry, key: str, ttl_s: float, **fields: Any) -> Call:
    reach_id = f"{plan.call.reach_id}.{key}"
    return Call(
        reach_id=reach_id,
        id=reach_id,
        agent=plan.call.agent,
        key_id=unit.signer.keyring.root_ids[0],
        digest=plan.call.digest,
        received_at=unit.now,
        routed_at=unit.now,
        deadline=unit.now + ttl_s,
        traceparent=plan.call.traceparent,
        tracestate=plan.call.tracestate,
        attempt=1,
        session=plan.call.session,
        user=plan.call.user,
        identity=plan.call.identity,
        debug=plan.call.debug,
        sent_by=plan.call.sent_by,
        **fields,
    )


def _record_step(unit: LedgerUnitOfWork, call: Call, target: Target | None) -> None:
    """Add a step that has no invocation yet to the history."""
    unit.transaction.messages.append(unit.signer.sign_command(Command(kind="answered", call=call, target=target)))


async def _start_step(unit: LedgerUnitOfWork, plan: Entry, run: saga.RunStep) -> None:
    assert plan.saga
    unit.require_current_catalog()
    verdict, purpose = unit.authorizer.decide_step(plan, run, unit.now)
    tool_version, ttl_s = verdict.tool_version, plan.saga.plan.ttl_s
    call = _build_step_call(
        unit,
        plan,
        run.key,
        ttl_s,
        tool=tool_version.spec.tool_id if tool_version else run.step.tool,
        purpose=purpose,
        decision=verdict.decision.replace(by="plan"),
        sensitive=plan.call.sensitive,
    )
    denial = verdict.rejection or unit.check_rate_limits(call.reach_id, call.agent, verdict.rate_rules)
    target = None if denial else verdict.target
    call.version = target.version if target else None
    step = create_entry(
        call,
        unit.now,
        target,
        ttl_s=ttl_s,
        compensation=tool_version and unit.authorizer.authorize_compensation(tool_version),
        plan_key_id=plan.call.key_id,
        requested_tool=run.step.tool if run.step.tool != call.tool else None,
    )
    if denial or verdict.approval or (target and target.job):
        _record_step(unit, call, verdict.target)
    await unit.apply_event(step, events.Admitted(denial or (None if run.is_recheck else verdict.approval)))


async def _start_compensation(unit: LedgerUnitOfWork, plan: Entry, command: saga.CompensateStep) -> None:
    assert plan.plan
    undoes = next((step.undoes for step in plan.plan.steps if step.id == command.original_key), None)
    write_id = undoes or f"{plan.call.reach_id}.{command.original_key}"
    write, denial = await unit.transaction.get(write_id), None
    if undoes:
        unit.require_current_catalog()
        denial = check_undo_step(write, f"{plan.call.reach_id}.{command.original_key}", unit.catalog)
    compensation = write.compensation if write else None
    built = denial or build_compensation_target(write, compensation, unit.catalog)
    target, denial = (built, None) if isinstance(built, Target) else (None, built)
    call = _build_step_call(
        unit,
        plan,
        command.key,
        limits.DEFAULT_TTL_S,
        tool=compensation and compensation.target.tool,
        version=target and target.version,
        decision=Decision(by="compensation", rule=write.call.decision.rule if write and write.call.decision else None),
        sensitive=[*(plan.call.sensitive or ()), *((compensation and compensation.sensitive) or ())] or None,
        undoes=write_id,
    )
    if write:  # The writes of an undo may be for different users.
        call.user, call.identity, call.debug = write.call.user, write.call.identity, write.call.debug
    entry = create_entry(call, unit.now, target, is_compensation=True, not_before=unit.now + command.delay_s)
    if target is None or target.job:
        _record_step(unit, call, target)
    await unit.apply_event(entry, events.Admitted(denial))
