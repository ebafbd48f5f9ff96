"""A worker's share of its service's limits, and the heartbeats and probes that determine it.

The hub reassigns a share once both it and Kafka have lost the worker. A share is therefore valid only while one of the
two keeps confirming it, which Kafka does while the hub is down. A worker without a granted share serves only if Kafka
shows it to be the service's only worker, so the limit holds in both cases.
"""

import asyncio
import random
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress

import structlog

from reach.kafka.admin import list_group_members
from reach.protocol.errors import Conflict, ReachError, Unauthenticated, Unavailable
from reach.protocol.structs import encode
from reach.protocol.tool import ToolSpec
from reach.protocol.units import parse_rate
from reach.protocol.worker import CapacityShare, Heartbeat
from reach.runtime.hub_client import HubClient
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import wait_for_event
from reach_connector.runtime.guarded_service import GuardedService
from reach_connector.runtime.hub_api import ContractCheck, request_model

log = structlog.get_logger()
NO_SHARE = CapacityShare(slots=0, job_slots=0)
REFUSED_SHARE = CapacityShare(slots=0, job_slots=0, heartbeat_s=10)
DEFAULT_CONCURRENCY_LIMIT = 12
# Counted from a missed heartbeat. With both heartbeat intervals, it is below Kafka's session timeout and the hub's
# `worker_timeout`.
SHARE_EXPIRY_S = 4.0
KAFKA_HEARTBEAT_MS = 500
FAILED_PROBE_INTERVAL_S = 5.0
GROUP_CHECK_INTERVAL_S = 1.0


class ShareManager:
    def __init__(
        self,
        settings: ConnectionSettings,
        guarded_service: GuardedService,
        hub: HubClient,
        contract: ContractCheck,
        worker_id: str,
    ) -> None:
        self.share = NO_SHARE
        self.worker_id = worker_id
        self._settings = settings
        self._guarded_service = guarded_service
        self._slots = guarded_service.slots
        self._spec = guarded_service.service.spec
        self._hub = hub
        self._contract = contract
        self._is_granted = False
        self._faults: dict[str, str] = {}
        self._state_changed = asyncio.Event()
        # The request's time: the reply may have waited while this process was paused.
        self._confirmed_at = float("-inf")
        guarded_service.rate_limiter.before_request = self._reacquire_if_expired

    @property
    def _overdue_s(self) -> float:
        return time.monotonic() - self._confirmed_at - self.share.heartbeat_s

    def revoke_expired_share(self) -> None:
        """Drop an unconfirmed share, which the hub may have reassigned while this worker was paused or partitioned."""
        if self.share.slots and self._overdue_s > SHARE_EXPIRY_S:
            log.warning("neither the hub nor Kafka has confirmed this worker; its share has expired")
            self.share, self._is_granted = NO_SHARE, False
            self._slots.revoke_all()
            self._state_changed.set()

    async def _reacquire_if_expired(self) -> bool:
        self.revoke_expired_share()
        return await self._slots.reacquire_if_revoked()

    async def run_confirmation_loop(self) -> None:
        """Confirm the share through Kafka's group membership while the hub is unreachable, until cancelled."""
        while True:
            self.revoke_expired_share()
            if self._is_granted and self.share.slots and self._overdue_s > GROUP_CHECK_INTERVAL_S / 2:
                requested_at = time.monotonic()
                with suppress(Unavailable, TimeoutError):
                    async with asyncio.timeout(SHARE_EXPIRY_S / 2):
                        if self.worker_id in await self._list_group_members():
                            self.revoke_expired_share()
                            self._confirmed_at = max(self._confirmed_at, requested_at)
            await asyncio.sleep(min(max(-self._overdue_s, 0) + 0.25, 1))

    async def _list_group_members(self) -> set[str]:
        group_prefix = self._settings.topics.get_connector_group_id(self._spec.service_name, "")
        try:
            async with asyncio.timeout(SHARE_EXPIRY_S):
                return set(await list_group_members(self._settings, group_prefix))
        except TimeoutError:
            raise Unavailable(f"Kafka did not list the service's workers within {SHARE_EXPIRY_S:g} s.") from None

    def _accept_share(self, share: CapacityShare, requested_at: float, *, is_granted: bool) -> None:
        self.revoke_expired_share()  # Slots held under an expired share are revoked even if the new share is valid.
        self.share, self._is_granted, self._confirmed_at = share, is_granted, max(self._confirmed_at, requested_at)

    async def send_heartbeat(self, *, is_stopping: bool = False) -> CapacityShare:
        """Send one heartbeat and return the granted share. `is_stopping` releases the share."""
        call_count, error_count = self._guarded_service.error_window.get_totals()
        heartbeat = Heartbeat(
            worker=self.worker_id,
            version=self._spec.version,
            held_slots=0 if is_stopping else max(self.share.slots, self._slots.in_use),
            faults=self._faults,
            calls=call_count,
            errors=error_count,
            is_stopping=is_stopping,
        )
        return await request_model(
            self._hub, CapacityShare, "POST", "/connector/heartbeat", encode(heartbeat), timeout_s=3
        )

    async def run_heartbeat_loop(
        self, apply_share: Callable[[CapacityShare], Awaitable[None]], is_in_group: Callable[[], bool]
    ) -> None:
        """Send heartbeats and pass each resulting share to `apply_share`, until cancelled."""
        is_failing = False
        while True:
            self._state_changed.clear()
            previous_share, was_in_group, requested_at = self.share, is_in_group(), time.monotonic()
            try:
                share = await self.send_heartbeat()
                await self._contract.verify_contract()
                self._accept_share(share, requested_at, is_granted=True)
                is_failing = False
            except (Unauthenticated, Conflict) as error:
                # It cannot serve with a revoked key or a changed contract, so other replicas must get its partitions.
                if not is_failing or self.share.slots:
                    log.error("the hub refuses this worker; taking no calls", error=error.message)
                self.share, self._is_granted, is_failing = REFUSED_SHARE, True, True
            except ReachError as error:
                if not is_failing:
                    log.warning("heartbeat failed; keeping the last share", slots=self.share.slots, error=error.message)
                is_failing = True
                if not self._is_granted:
                    await self._serve_if_alone(was_in_group)
            self.revoke_expired_share()
            is_provisional = not self._is_granted and not was_in_group
            self._slots.resize(0 if is_provisional else self.share.slots)
            if self.share.slots or self.share.rate_per_s:  # Running calls keep the previous rate limit.
                self._guarded_service.rate_limiter.rate_per_s = self.share.rate_per_s
            await apply_share(self.share)
            # The hub can reassign released slots only after the next heartbeat.
            is_urgent = self.share.slots < previous_share.slots or not self.share.slots or not self._is_granted
            await wait_for_event(
                self._state_changed, self.share.heartbeat_s * (random.uniform(0.1, 0.4) if is_urgent else 1)
            )

    async def _serve_if_alone(self, is_in_group: bool) -> None:
        """Take the whole limit if Kafka lists no other worker.

        The check runs before joining the group and repeats afterwards, so this worker yields to any later one.
        """
        requested_at = time.monotonic()
        if is_in_group and self._slots.limit and requested_at - self._confirmed_at < GROUP_CHECK_INTERVAL_S:
            return
        try:
            members = await self._list_group_members()
        except Unavailable:
            if not self._slots.limit:
                self.share = NO_SHARE
            return
        if members - {self.worker_id} or (is_in_group and not members):
            self.share = NO_SHARE
            self._slots.resize(0)
            await asyncio.sleep(random.random())
            return
        call_count, period_s = parse_rate(self._spec.rate_limit) if self._spec.rate_limit else (0, 1)
        full_share = CapacityShare(
            slots=self._spec.concurrency_limit or DEFAULT_CONCURRENCY_LIMIT,
            job_slots=0,
            rate_per_s=call_count / period_s or None,
        )
        self._accept_share(full_share, requested_at, is_granted=False)

    async def run_probe_loop(self, tool: ToolSpec) -> None:
        """Run the probe of `tool` periodically and record its failure for the heartbeat, until cancelled."""
        assert tool.probe
        while True:
            async with self._slots:
                await self._guarded_service.rate_limiter.acquire()
                fault = await self._guarded_service.service.probe(tool.tool_id, self._guarded_service.reserve_slot)
            if fault != self._faults.get(tool.tool_id):
                log.warning("probe fails" if fault else "probe passes again", tool=tool.tool_id, fault=fault)
                self._faults = {
                    name: message for name, message in (self._faults | {tool.tool_id: fault}).items() if message
                }
                self._state_changed.set()
            await asyncio.sleep(min(tool.probe.every_s, FAILED_PROBE_INTERVAL_S) if fault else tool.probe.every_s)
