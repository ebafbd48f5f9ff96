"""Execute the calls that need a claim: writes, jobs and approved calls.

Nothing runs until the hub has committed its claim. From then on the ledger, not Kafka, is responsible for the call. A
plan's next step is claimed in the round trip that reports the previous outcome, unless other calls await the slot.
"""

import secrets
import time
from collections.abc import Callable
from functools import partial

from reach.protocol.call import Invocation
from reach.protocol.result import Outcome
from reach.protocol.worker import Claim, Lease, OutcomeReport, SignedInvocation, SyncReply
from reach.runtime.retry import retry_until_success
from reach_connector.runtime.guarded_service import GuardedService
from reach_connector.runtime.invocation_executor import InvocationExecutor
from reach_connector.runtime.leases import LeaseManager
from reach_connector.runtime.sync_client import SyncClient
from reach_connector.runtime.verification import InvocationVerifier

CLAIM_TIMEOUT_S = 2.0


class UnconfirmedClaimError(Exception):
    """The hub did not reply to a claim, or its lease had expired on arrival. The claim must be repeated."""


def _is_lease_valid(lease: Lease, requested_at: float) -> bool:
    """Return False if `lease` has expired since `requested_at`, in which case another worker may hold the call."""
    return time.monotonic() - requested_at < lease.lease_s


class ClaimExecutor:
    def __init__(
        self, guarded_service: GuardedService, verifier: InvocationVerifier, sync: SyncClient, leases: LeaseManager
    ) -> None:
        self._guarded_service = guarded_service
        self._verifier = verifier
        self._sync = sync
        self._leases = leases

    async def claim_and_execute(
        self,
        ticket: SignedInvocation,
        invocation: Invocation,
        on_claimed: Callable[[], None],
        should_claim: Callable[[], bool],
    ) -> None:
        """Claim `ticket` once a slot is free, execute the call and report its outcome.

        `on_claimed` is called when the hub has answered the claim. `should_claim` is checked before the first attempt.
        """
        claim = Claim(ticket=ticket, nonce=secrets.token_hex(12))
        while True:
            attempt = partial(self._attempt_claim, claim, invocation, on_claimed, should_claim)
            if (report := await retry_until_success("claim a call", attempt, UnconfirmedClaimError)) is None:
                return
            step = (await self._finish_call(report)).steps.get(report.next_nonce or "")
            if not (step and (next_invocation := self._verifier.verify_ticket(step))):
                return
            # The report has claimed this step, but its lease may have expired since, so the claim is repeated.
            claim, invocation = Claim(ticket=step, nonce=str(report.next_nonce), retry=1), next_invocation

    async def _attempt_claim(
        self, claim: Claim, invocation: Invocation, on_claimed: Callable[[], None], should_claim: Callable[[], bool]
    ) -> OutcomeReport | None:
        """Send `claim` while holding a slot, and execute the call if it is granted. Return the unsent report, if any.

        Raises UnconfirmedClaimError after incrementing `claim.retry`.
        """
        while True:
            await self._sync.hub_reachable.wait()
            # A retried claim may already hold a lease, so it does not queue behind its agent's other calls.
            async with self._guarded_service.slots.acquire_for("" if claim.retry else invocation.call.agent):
                # A claim that may have reached the hub must be completed: abandoning it would leave the call `unknown`.
                if not claim.retry and not should_claim():
                    return None
                if self._sync.is_waiting_for_hub:
                    continue
                requested_at = time.monotonic()
                reply = await self._sync.submit_claim(claim.model_copy(), CLAIM_TIMEOUT_S * (1 + claim.retry))
                lease = reply.leases[claim.nonce] if reply else None
                if not (lease and (lease.action == "drop" or _is_lease_valid(lease, requested_at))):
                    claim.retry += 1
                    raise UnconfirmedClaimError
                on_claimed()
                if lease.action == "drop":
                    return None
                return await self._run_steps(invocation, claim.nonce, lease, requested_at)

    async def _run_steps(
        self, invocation: Invocation, nonce: str, lease: Lease, requested_at: float
    ) -> OutcomeReport | None:
        """Execute a claimed call and each step that its outcome claims. Return the last report if it is unsent."""
        while True:
            report = await self._execute_leased_call(invocation, nonce, lease, requested_at)
            requested_at = time.monotonic()
            if not (report.next_nonce and (reply := await self._sync.submit_claim(report, CLAIM_TIMEOUT_S))):
                return report
            step, next_lease = reply.steps.get(report.next_nonce), reply.leases.get(report.next_nonce)
            if step and not (next_lease and _is_lease_valid(next_lease, requested_at)):
                return report
            self._leases.remove_lease(nonce)
            if not (step and next_lease and (next_invocation := self._verifier.verify_ticket(step))):
                return None
            invocation, nonce, lease = next_invocation, report.next_nonce, next_lease

    async def _execute_leased_call(
        self, invocation: Invocation, nonce: str, lease: Lease, requested_at: float
    ) -> OutcomeReport:
        """Execute `invocation` and return its report. A report without an outcome returns the call to the queue."""
        call, target = invocation.call, invocation.target
        report = partial(OutcomeReport, reach_id=call.reach_id, nonce=nonce)

        def report_early(outcome: Outcome) -> None:
            self._sync.report_in_background(report(outcome=outcome, stopped=False))

        executor = InvocationExecutor(self._guarded_service, invocation, report_early)
        self._leases.add_lease(nonce, lease, requested_at, executor)
        outcome = await self._guarded_service.payloads.finalize_payload(await executor.execute(), invocation)
        if executor.interruption in ("drain", "lost") and executor.is_repeatable and outcome.status != "ok":
            return report()
        is_inline_success = outcome.status == "ok" and not outcome.payload_url
        if call.is_step and not target.job and is_inline_success and self._can_keep_slot():
            return report(outcome=outcome, next_nonce=secrets.token_hex(12))
        return report(outcome=outcome)

    def _can_keep_slot(self) -> bool:
        """Return True if a call may pass its slot to its plan's next step."""
        is_uncontended = self._guarded_service.slots.is_uncontended
        return is_uncontended and not (self._leases.is_draining or self._sync.is_waiting_for_hub)

    async def _finish_call(self, report: OutcomeReport) -> SyncReply:
        try:
            if report.outcome is None:  # The next worker resumes from the last checkpoint.
                await self._leases.flush_checkpoint(report.nonce)
            return await self._sync.report_outcome(report)
        finally:
            self._leases.remove_lease(report.nonce)
