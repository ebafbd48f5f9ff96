"""One replica of a connector. It depends only on Kafka, the hub and its own key."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

from reach.kafka.consumer import ConsumeLoop
from reach.kafka.offset_ranges import reload_records
from reach.kafka.offsets import ConsumedRecord
from reach.kafka.publisher import Publisher
from reach.protocol.call import Invocation
from reach.protocol.errors import Malformed, ReachError
from reach.protocol.messages import SIGNATURE, VERSION
from reach.protocol.worker import CapacityShare, SignedInvocation
from reach.runtime.hub_client import HubClient
from reach.runtime.process import HealthChecks
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import BackgroundTasks
from reach_connector.files import FileStore
from reach_connector.runtime.background import BackgroundWork
from reach_connector.runtime.backpressure import AgentBuffers
from reach_connector.runtime.claim_executor import ClaimExecutor
from reach_connector.runtime.guarded_service import GuardedService
from reach_connector.runtime.hub_api import ContractCheck
from reach_connector.runtime.leases import LeaseManager
from reach_connector.runtime.payload_store import PayloadStore
from reach_connector.runtime.read_executor import ReadExecutor
from reach_connector.runtime.share_manager import KAFKA_HEARTBEAT_MS, ShareManager
from reach_connector.runtime.supervision import Supervisor
from reach_connector.runtime.sync_client import SyncClient
from reach_connector.runtime.user_tokens import UserTokenService
from reach_connector.runtime.verification import InvocationVerifier
from reach_connector.runtime.worker_id import generate_worker_id
from reach_connector.service.service import Service

DRAIN_TIMEOUT_S = 9.0
MAX_UNFINISHED_RECORDS = 20_000


class ConnectorWorker:
    def __init__(
        self, settings: ConnectionSettings, service: Service, key: str, hub: HubClient, user_tokens: UserTokenService
    ) -> None:
        self._settings = settings
        self._spec = service.spec
        self._version = service.spec.version.encode()
        self._topic = settings.topics.get_invocations_topic(self._spec.service_name)
        self._publisher = Publisher(settings)
        self._guarded_service = GuardedService(service, key, FileStore(hub), PayloadStore(hub), user_tokens)
        worker_id = generate_worker_id()
        contract = ContractCheck(hub, self._spec)
        self._supervisor = Supervisor()
        self._share_manager = ShareManager(settings, self._guarded_service, hub, contract, worker_id)
        self._verifier = InvocationVerifier(key, self._topic)
        self._sync = SyncClient(hub, contract, worker_id)
        self._leases = LeaseManager(self._sync, service.secrets)
        self._claim_executor = ClaimExecutor(self._guarded_service, self._verifier, self._sync, self._leases)
        self._read_executor = ReadExecutor(self._guarded_service, self._publisher, key)
        self._background = BackgroundWork(self._guarded_service, self._verifier, self._claim_executor, self._sync, hub)
        self._buffers = AgentBuffers(
            self._guarded_service.slots, partial(reload_records, settings), self._resume_records
        )
        self._consume_loop: ConsumeLoop | None = None
        self._stopping_tasks = BackgroundTasks()
        self._call_tasks = BackgroundTasks()
        self._maintenance_tasks = BackgroundTasks()
        self._polling_tasks = BackgroundTasks()
        self._is_draining = False
        self._is_full = False

    @property
    def is_ready(self) -> bool:
        if not self._supervisor.is_healthy or self._sync.is_waiting_for_hub:
            return False
        return self._is_in_group() or self._share_manager.share.standby or self._is_full

    @property
    def is_alive(self) -> bool:
        # A restart would fix neither a slow backend nor an unreachable hub.
        is_blocked = self._guarded_service.slots.in_use > 0 or self._sync.is_waiting_for_hub
        return self._consume_loop is None or self._consume_loop.is_making_progress or is_blocked

    def _is_in_group(self) -> bool:
        return self._consume_loop is not None and self._consume_loop.joined.is_set()

    def start(self) -> None:
        share_manager, supervise_loop = self._share_manager, self._supervisor.supervise_loop
        self._maintenance_tasks.spawn(supervise_loop("confirm the share", share_manager.run_confirmation_loop))
        self._maintenance_tasks.spawn(
            supervise_loop("heartbeat", partial(share_manager.run_heartbeat_loop, self._apply_share, self._is_in_group))
        )
        self._maintenance_tasks.spawn(supervise_loop("renew leases", self._leases.run_renewal_loop))
        self._polling_tasks.spawn(supervise_loop("fetch jobs", self._background.poll_work))
        for tool in self._spec.tools:
            if tool.probe:
                self._polling_tasks.spawn(
                    supervise_loop(f"probe {tool.tool_id}", partial(share_manager.run_probe_loop, tool))
                )

    async def stop(self) -> None:
        """Finish the running calls and return resumable jobs to the hub. Unstarted calls are redelivered."""
        self._is_draining = True
        deadline = time.monotonic() + DRAIN_TIMEOUT_S
        self._background.set_job_slots(0)
        await self._polling_tasks.cancel()
        await self._buffers.close()
        self._leases.interrupt_calls(only_resumable_jobs=True)
        if self._consume_loop:
            await self._consume_loop.stop(DRAIN_TIMEOUT_S - 2)
        for timeout_s in (deadline - time.monotonic(), 1.0):
            ends_at = time.monotonic() + timeout_s
            for tasks in (self._call_tasks, self._background.tasks):
                await tasks.wait(max(ends_at - time.monotonic(), 0))
            self._leases.interrupt_calls(only_resumable_jobs=False)
        for tasks in (self._maintenance_tasks, self._stopping_tasks, self._call_tasks, self._background.tasks):
            await tasks.cancel()
        if not self._guarded_service.slots.in_use:
            with suppress(ReachError):
                await self._share_manager.send_heartbeat(is_stopping=True)
        await self._sync.close()
        await self._publisher.close(1)

    async def _apply_share(self, share: CapacityShare) -> None:
        """Join the consumer group only while `share` allows serving, so that partitions go to usable workers."""
        should_consume = share.slots > 0 and not share.standby
        if self._is_draining:
            return
        self._background.set_job_slots(share.job_slots if should_consume else 0)
        # Jobs can hold every slot of a share that has shrunk. The other replicas then take its partitions.
        self._is_full = share.has_peers and 0 < share.slots <= self._background.running_job_count
        should_consume = should_consume and not self._is_full
        if should_consume and self._consume_loop is None:
            group = self._settings.topics.get_connector_group_id(self._spec.service_name, self._spec.version)

            async def handle_records(records: list[ConsumedRecord]) -> None:
                self._handle_records(loop, records)

            loop = self._consume_loop = ConsumeLoop(
                self._settings,
                self._publisher,
                group,
                handle_records,
                topics=[self._topic],
                client_id=self._share_manager.worker_id,
                max_unfinished=MAX_UNFINISHED_RECORDS,
                heartbeat_ms=KAFKA_HEARTBEAT_MS,
            )
            loop.start()
        elif not should_consume and self._consume_loop:
            self._stopping_tasks.spawn(self._consume_loop.stop(1))
            self._consume_loop = None

    def _resume_records(self, records: list[ConsumedRecord]) -> None:
        if self._consume_loop:
            self._handle_records(self._consume_loop, records, were_deferred=True)

    def _handle_records(self, loop: ConsumeLoop, records: list[ConsumedRecord], *, were_deferred: bool = False) -> None:
        """Skip, dead-letter, defer or start each of `records`. Records that `were_deferred` are not deferred again."""
        now = time.time()
        for record in records:
            if record.headers.get(VERSION) != self._version:
                record.mark_done()  # Each version's group reads the whole topic.
                continue
            signature = record.headers.get(SIGNATURE) or b""
            try:
                invocation = self._verifier.verify_invocation(record.value, signature)
            except Malformed as error:
                loop.publish_dead_letter(record, error.code, error.message)
                continue
            buffer_key = (invocation.call.agent, invocation.claim)
            if invocation.target.service_version != self._spec.version or now > invocation.call.deadline:
                record.mark_done()  # The platform times it out.
            elif not (were_deferred or self._buffers.has_capacity(buffer_key)):
                self._buffers.defer_record(buffer_key, record)
            elif invocation.claim:
                ticket = SignedInvocation.from_record(record.value, signature)
                execution = self._claim_executor.claim_and_execute(
                    ticket, invocation, record.mark_done, record.is_assigned
                )
                self._call_tasks.spawn(execution, self._buffers.admit_record(buffer_key, record))
            elif self._is_write(invocation):
                loop.publish_dead_letter(record, "unclaimed_write", "This worker runs a write only under a claim.")
            elif not self._read_executor.can_reply(invocation):
                loop.publish_dead_letter(
                    record, "bad_invocation", "The invocation lacks reply_to, or a result key for this worker."
                )
            else:
                execution = self._read_executor.execute_read(loop, record, invocation)
                self._call_tasks.spawn(execution, self._buffers.admit_record(buffer_key, record))

    def _is_write(self, invocation: Invocation) -> bool:
        """Return True if `invocation` or the local spec says so. After a start without the hub, the two may differ."""
        local_spec = self._guarded_service.specs.get(invocation.target.tool)
        return invocation.target.effect == "write" or (local_spec is not None and local_spec.effect == "write")


@asynccontextmanager
async def run_connector_process(
    settings: ConnectionSettings, service: Service, key: str
) -> AsyncIterator[HealthChecks]:
    """Open `service` and run a worker for the duration of the context. Yield its health checks."""
    hub = HubClient(settings, key)
    async with service:
        user_tokens = UserTokenService(service, hub)
        worker = ConnectorWorker(settings, service, key, hub, user_tokens)
        await user_tokens.start()
        worker.start()
        try:
            yield HealthChecks(lambda: worker.is_ready, lambda: worker.is_alive)
        finally:
            await worker.stop()
            await user_tokens.stop()
            await hub.close()
