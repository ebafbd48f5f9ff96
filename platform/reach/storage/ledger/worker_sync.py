"""Applies a worker's batch of claims, renewals, reports and findings to the ledger."""

from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.ledger import events
from reach.domain.ledger.entry import Entry, create_entry
from reach.protocol.call import Invocation
from reach.protocol.intent import get_root_id
from reach.protocol.messages import SIGNATURE, VERSION, Message, MessageSigner
from reach.protocol.worker import Claim, Lease, OutcomeReport, SignedInvocation, SyncReply, SyncRequest
from reach.storage.ledger.saga_executor import run_sagas
from reach.storage.ledger.unit_of_work import DROP, LedgerUnitOfWork


def verify_claims(signer: MessageSigner, service: str, claims: list[Claim]) -> list[tuple[Claim, Invocation]]:
    """Return the claims whose tickets the platform signed for `service`, each with its invocation."""
    topic, keyring = signer.topics.get_invocations_topic(service), signer.keyring
    verified = [
        (claim, Invocation.from_json(value))
        for claim in claims
        if keyring.is_signed_by_platform(
            topic, value := claim.ticket.invocation.encode(), claim.ticket.signature.encode()
        )
    ]
    return [(claim, invocation) for claim, invocation in verified if invocation.claim]


async def apply_batch(
    unit: LedgerUnitOfWork, service: str, batch: SyncRequest, claims: list[tuple[Claim, Invocation]]
) -> SyncReply:
    leases = {claim.nonce: DROP for claim in batch.claims}
    for renewal in batch.renewals:
        entry = await _get_claimed_entry(unit, service, renewal.reach_id, renewal.nonce)
        leases[renewal.nonce] = await unit.apply_event(entry, events.LeaseRenewed(renewal)) if entry else DROP
    for report in batch.reports:
        await apply_report(unit, service, report)
    for finding in batch.reconciliation_results:
        if entry := await _get_claimed_entry(unit, service, finding.reach_id, finding.nonce):
            await unit.apply_event(entry, events.FindingReported(finding))
    for claim, invocation in claims:
        leases[claim.nonce] = await claim_invocation(unit, invocation, claim.nonce, claim.retry, batch.worker)
    await run_sagas(unit)
    reply = SyncReply(leases=leases)
    for report in batch.reports:
        if report.next_nonce:
            await _claim_next_step(unit, service, report, batch.worker, reply)
    return reply


async def _get_claimed_entry(unit: LedgerUnitOfWork, service: str, reach_id: str, nonce: str) -> Entry | None:
    """Return the entry if it belongs to `service` and its latest claim has `nonce`."""
    entry = await unit.transaction.get(reach_id)
    return entry if entry and entry.nonce == nonce and entry.target and entry.target.service == service else None


async def apply_report(unit: LedgerUnitOfWork, service: str, report: OutcomeReport) -> None:
    if entry := await _get_claimed_entry(unit, service, report.reach_id, report.nonce):
        await unit.apply_event(entry, events.OutcomeReported(report))


async def claim_invocation(
    unit: LedgerUnitOfWork, invocation: Invocation, nonce: str, retry: int, worker: str
) -> Lease:
    call, target = invocation.call, invocation.target
    entry = await unit.transaction.get(call.reach_id)
    if entry and entry.nonce == nonce:
        return await unit.apply_event(entry, events.Claimed(nonce, retry, worker, call.attempt, None))
    if not (entry and entry.is_claimable and entry.target == target and entry.call.digest == call.digest):
        # Only a plain write reaches its connector before it has an entry.
        if call.is_step or target.job or not await unit.deduplicate_call(call):
            return DROP
        entry = create_entry(call, unit.now, target)
        if await unit.coalesce_write(entry):
            return DROP
    authorization = unit.authorize_entry(entry)
    return await unit.apply_event(entry, events.Claimed(nonce, retry, worker, call.attempt, authorization))


async def _claim_next_step(
    unit: LedgerUnitOfWork, service: str, report: OutcomeReport, worker: str, reply: SyncReply
) -> None:
    """Add to `reply` a step that `report` has started and that the same worker can run, if there is one.

    A repeated report gets the ticket alone, and its worker then repeats the claim.
    """
    nonce = str(report.next_nonce)
    reported = await _get_claimed_entry(unit, service, report.reach_id, report.nonce)
    if reported is None:
        return
    if reported.next_step:
        if step := await _get_claimed_entry(unit, service, reported.next_step, nonce):
            reply.steps[nonce] = build_ticket(unit.principal_keys, step, unit.now)
        return
    for reach_id, message in unit.invocations.get(get_root_id(report.reach_id), {}).items():
        step = unit.transaction.get_loaded(reach_id)
        if step.state == "dispatched" and step.needs_claim and step.release == reported.release:
            # This transaction has authorized the step, in order to dispatch it.
            reply.leases[nonce] = await unit.apply_event(
                step, events.Claimed(nonce, 0, worker, step.call.attempt, None)
            )
            await unit.apply_event(reported, events.NextStepClaimed(reach_id))
            # The history still needs its invocation, which workers skip when it is for no version.
            message.headers[:] = [(name, b"claimed" if name == VERSION else text) for name, text in message.headers]
            unit.mark_history_only(message)
            reply.steps[nonce] = _extract_ticket(message)
            return


def _extract_ticket(invocation: Message) -> SignedInvocation:
    return SignedInvocation.from_record(invocation.value, dict(invocation.headers)[SIGNATURE])


def build_ticket(principal_keys: PrincipalKeys, entry: Entry, now: float) -> SignedInvocation:
    assert entry.target
    return _extract_ticket(principal_keys.sign_invocation(entry.call, entry.target, now, claim=True))
