"""Renew the leases of a worker's claimed calls, and interrupt a call whose lease is lost or canceled."""

import asyncio
import contextlib
import time
from dataclasses import dataclass

import structlog

from reach.protocol import json_codec
from reach.protocol.errors import ReachError
from reach.protocol.result import JobProgress
from reach.protocol.worker import (
    Lease,
    LeaseRenewal,
)
from reach.runtime.tasks import wait_for_event
from reach_connector.runtime.invocation_executor import InvocationExecutor
from reach_connector.runtime.sync_client import SyncClient
from reach_connector.service.secrets import SecretRegistry

log = structlog.get_logger()
PROGRESS_INTERVAL_S = 0.1


@dataclass
class ActiveLease:
    executor: InvocationExecutor
    lease_s: float
    renewed_at: float
    has_changes: bool = False


class LeaseManager:
    """The active leases, by claim nonce. A renewal also stores the call's progress and checkpoint."""

    def __init__(self, sync: SyncClient, secrets: SecretRegistry) -> None:
        self.is_draining = False
        self._sync = sync
        self._secrets = secrets
        self._active_leases: dict[str, ActiveLease] = {}
        self._changed = asyncio.Event()
        self._has_leases = asyncio.Event()

    def add_lease(self, nonce: str, lease: Lease, requested_at: float, executor: InvocationExecutor) -> None:
        """Apply the checkpoint and order of `lease` to `executor`, and renew the lease until `remove_lease`."""
        loop = asyncio.get_running_loop()
        active = self._active_leases[nonce] = ActiveLease(executor, lease.lease_s, requested_at)

        def on_change() -> None:
            if not active.has_changes:
                active.has_changes = True
                loop.call_soon_threadsafe(self._changed.set)

        executor.ctx.checkpoint, executor.ctx.on_change = lease.checkpoint, on_change
        if lease.action == "cancel":
            executor.interrupt("cancel")
        self._has_leases.set()

    def remove_lease(self, nonce: str) -> None:
        self._active_leases.pop(nonce).executor.ctx.on_change = None  # Breaks a reference cycle.
        if not self._active_leases:
            self._has_leases.clear()

    async def flush_checkpoint(self, nonce: str) -> None:
        """Send the latest progress and checkpoint of the lease `nonce`, once. A failure is ignored."""
        with contextlib.suppress(ReachError):
            await self._sync.submit_item(self._build_renewal(nonce))

    def _build_renewal(self, nonce: str) -> LeaseRenewal:
        active = self._active_leases[nonce]
        ctx, active.has_changes = active.executor.ctx, False
        renewal = LeaseRenewal(reach_id=ctx.reach_id, nonce=nonce)
        try:
            # The tool can assign or mutate these attributes, bypassing the checks in CallContext.
            progress, checkpoint = json_codec.decode(json_codec.encode([ctx.last_progress, ctx.checkpoint]))
            renewal.progress = progress and JobProgress.model_validate(self._secrets.mask_data(progress))
            renewal.checkpoint = self._secrets.mask_data(checkpoint)
        except ValueError as error:
            log.warning("a progress or checkpoint is not JSON data", reach_id=ctx.reach_id, error=type(error).__name__)
        return renewal

    async def run_renewal_loop(self) -> None:
        """Until cancelled, renew each lease several times per period, and sooner if it has changes to store."""
        while True:
            await self._has_leases.wait()
            await wait_for_event(self._changed, 0.2)
            self._changed.clear()
            now = time.monotonic()
            for active in self._active_leases.values():
                if now - active.renewed_at > active.lease_s and active.executor.invocation.target.repeatable:
                    active.executor.interrupt("lost")  # Another worker may be starting it.
            due_nonces = [
                nonce
                for nonce, active in self._active_leases.items()
                if active.has_changes or now - active.renewed_at > min(active.lease_s / 4, 1)
            ]
            if due_nonces:
                await self._renew_leases(due_nonces, now)
                await asyncio.sleep(PROGRESS_INTERVAL_S)

    async def _renew_leases(self, nonces: list[str], now: float) -> None:
        # Renewals bypass the batcher, so that queued claims cannot make a lease expire.
        try:
            timeout_s = min(self._active_leases[nonce].lease_s for nonce in nonces) / 2
            reply = await asyncio.wait_for(self._sync.send_items([*map(self._build_renewal, nonces)]), timeout_s)
        except ReachError, TimeoutError:
            return
        for nonce, lease in reply.leases.items():
            if active := self._active_leases.get(nonce):
                active.renewed_at = now
                if lease.action != "run":
                    active.executor.interrupt("cancel" if lease.action == "cancel" else "lost")

    def interrupt_calls(self, *, only_resumable_jobs: bool) -> None:
        """Interrupt the leased calls for a shutdown: all of them, or only the jobs that can be resumed."""
        self.is_draining = True
        for active in self._active_leases.values():
            target = active.executor.invocation.target
            if not only_resumable_jobs or (target.job and target.repeatable):
                active.executor.interrupt("drain")
