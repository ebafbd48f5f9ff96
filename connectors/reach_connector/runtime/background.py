"""Work that a worker polls from the hub: queued jobs, and `unknown` writes to reconcile."""

import asyncio
from functools import partial

import structlog

from reach.protocol.call import Invocation
from reach.protocol.errors import ReachError
from reach.protocol.result import Outcome
from reach.protocol.worker import ReconciliationRequest, ReconciliationResult, SignedInvocation, WorkOffer
from reach.runtime.hub_client import HubClient
from reach.runtime.tasks import BackgroundTasks, wait_for_event
from reach_connector.errors import BackendTimeout
from reach_connector.runtime.claim_executor import ClaimExecutor
from reach_connector.runtime.guarded_service import GuardedService
from reach_connector.runtime.hub_api import request_model
from reach_connector.runtime.invocation_executor import build_context
from reach_connector.runtime.sync_client import SyncClient
from reach_connector.runtime.verification import InvocationVerifier
from reach_connector.runtime.worker_id import is_worker_known_dead

log = structlog.get_logger()
LOOKUP_TIMEOUT_S = 30.0
MAX_SKIPPED_TOOLS = 50


class BackgroundWork:
    def __init__(
        self,
        guarded_service: GuardedService,
        verifier: InvocationVerifier,
        claim_executor: ClaimExecutor,
        sync: SyncClient,
        hub: HubClient,
    ) -> None:
        self.job_slots = 0
        self.tasks = BackgroundTasks()
        self._guarded_service = guarded_service
        self._claim_executor = claim_executor
        self._verifier = verifier
        self._sync = sync
        self._hub = hub
        self._job_ids: set[str] = set()
        self._unclaimed_job_ids: set[str] = set()
        self._changed = asyncio.Event()

    @property
    def running_job_count(self) -> int:
        return len(self._job_ids)

    def set_job_slots(self, job_slots: int) -> None:
        if job_slots != self.job_slots:
            self.job_slots = job_slots
            self._changed.set()

    async def poll_work(self) -> None:
        """Poll the hub for work and start it, until cancelled."""
        version = self._guarded_service.service.spec.version
        while True:
            self._changed.clear()
            free_slot_count = max(self.job_slots - len(self._job_ids), 0)
            # Until the previous offers are claimed, the hub would only repeat them.
            if self.job_slots and not self._unclaimed_job_ids:
                blocked_tools = [
                    tool for tool, breaker in self._guarded_service.breakers.items() if breaker.blocks_jobs
                ]
                skip = ",".join(blocked_tools[:MAX_SKIPPED_TOOLS]) or None
                query = {"version": version, "jobs": free_slot_count, "wait": 2 if free_slot_count else 0, "skip": skip}
                try:
                    work = await request_model(self._hub, WorkOffer, "GET", "/connector/work", query=query)
                except ReachError:
                    await asyncio.sleep(1)  # The heartbeat reports an outage.
                    continue
                accepted = [self._accept_job(ticket) for ticket in work.jobs]
                for request in work.reconciliation_requests:
                    self.tasks.spawn(self._reconcile_write(request))
                if free_slot_count and (any(accepted) or not work.jobs):
                    continue
            await wait_for_event(self._changed, 1)

    def _accept_job(self, ticket: SignedInvocation) -> bool:
        """Start the job in `ticket` and return True, unless it is invalid, running, blocked or has no free job slot."""
        invocation = self._verifier.verify_ticket(ticket)
        if invocation is None or invocation.call.reach_id in self._job_ids or len(self._job_ids) >= self.job_slots:
            return False
        if self._guarded_service.breakers[invocation.target.tool].blocks_jobs:
            return False
        self._job_ids.add(invocation.call.reach_id)
        self._unclaimed_job_ids.add(invocation.call.reach_id)
        self.tasks.spawn(self._run_job(ticket, invocation))
        return True

    async def _run_job(self, ticket: SignedInvocation, invocation: Invocation) -> None:
        def on_claimed() -> None:
            self._unclaimed_job_ids.discard(invocation.call.reach_id)
            self._changed.set()

        # Checked just before the claim: an unclaimed job stays queued even if this worker dies.
        def should_claim() -> bool:
            return self.job_slots > 0 and self._guarded_service.breakers[invocation.target.tool].admit_job()

        try:
            await self._claim_executor.claim_and_execute(ticket, invocation, on_claimed, should_claim)
        finally:
            self._job_ids.discard(invocation.call.reach_id)
            on_claimed()

    async def _reconcile_write(self, request: ReconciliationRequest) -> None:
        """Run the reconcile hook for one write and report the result. An inconclusive lookup is not reported."""
        invocation = self._verifier.verify_ticket(request.ticket)
        if invocation is None:
            return
        result = ReconciliationResult(
            reach_id=invocation.call.reach_id, nonce=request.nonce, conclusive=request.conclusive
        )
        result.worker_gone = is_worker_known_dead(request.worker)
        try:
            result.outcome = await self._look_up_write(invocation)
            # A mistyped path or filter also finds nothing, so the lookup must find a write that is known to exist.
            if (
                result.outcome is None
                and request.control
                and (control := self._verifier.verify_ticket(request.control))
            ):
                result.control_found = await self._look_up_write(control) is not None
                if not result.control_found:
                    log.error("the reconcile hook does not find a successful write", reach_id=control.call.reach_id)
        except (ReachError, TimeoutError) as error:
            log.warning("the reconcile hook is inconclusive", reach_id=invocation.call.reach_id, error=str(error))
            return
        if result.outcome:
            result.outcome = await self._guarded_service.payloads.finalize_payload(result.outcome, invocation)
        await self._sync.report_outcome(result)

    async def _look_up_write(self, invocation: Invocation) -> Outcome | None:
        target, ctx, user_tokens = invocation.target, build_context(invocation), self._guarded_service.user_tokens
        look_up = partial(self._guarded_service.service.reconcile, target.tool, target.params, ctx)
        async with self._guarded_service.slots:
            await self._guarded_service.rate_limiter.acquire()
            try:
                async with asyncio.timeout(LOOKUP_TIMEOUT_S):
                    if user_tokens.is_per_user(target.tool):
                        return await user_tokens.run_as_user(target.tool, ctx, None, look_up)
                    return await look_up()
            except BackendTimeout, TimeoutError:
                self._guarded_service.reserve_slot(min(target.timeout_s or LOOKUP_TIMEOUT_S, LOOKUP_TIMEOUT_S))
                raise
