"""The client of the hub's /connector/sync endpoint, which carries claims, lease renewals and outcomes."""

import asyncio
from functools import partial
from typing import Any

from reach.protocol.errors import ReachError
from reach.protocol.structs import encode
from reach.protocol.worker import (
    Claim,
    LeaseRenewal,
    OutcomeReport,
    ReconciliationResult,
    SyncReply,
    SyncRequest,
)
from reach.runtime.hub_client import HubClient
from reach.runtime.retry import retry_until_success
from reach.runtime.tasks import BackgroundTasks, Batcher
from reach_connector.runtime.hub_api import ContractCheck, parse_reply
from reach_connector.runtime.sync_stream import SYNC_PATH, SyncStream

SYNC_TIMEOUT_S = 20.0

type SyncItem = Claim | LeaseRenewal | OutcomeReport | ReconciliationResult
FIELD_BY_ITEM_TYPE = {
    Claim: "claims",
    LeaseRenewal: "renewals",
    OutcomeReport: "reports",
    ReconciliationResult: "reconciliation_results",
}


class SyncClient:
    """Batches a worker's items into sync requests, and tracks whether the hub answers claims."""

    def __init__(self, hub: HubClient, contract: ContractCheck, worker_id: str) -> None:
        self.hub_reachable = asyncio.Event()
        """Cleared when a claim gets no reply. Claims await it without holding a slot, so that reads continue."""
        self.hub_reachable.set()
        self._hub = hub
        self._stream = SyncStream(hub)
        self._contract = contract
        self._worker_id = worker_id
        self._batcher: Batcher[SyncItem, SyncReply] = Batcher(self.send_items, max_batch_size=128)
        self._background_tasks = BackgroundTasks()

    @property
    def is_waiting_for_hub(self) -> bool:
        return not self.hub_reachable.is_set()

    async def send_items(self, items: list[SyncItem]) -> SyncReply:
        """Send `items` at once in a request of their own. Raises ReachError."""
        if not self._contract.has_passed:
            await self._contract.verify_contract()
        batch: dict[str, Any] = {}
        for item in items:
            batch.setdefault(FIELD_BY_ITEM_TYPE[type(item)], []).append(item)
        body = encode(SyncRequest(worker=self._worker_id, **batch))
        if (content := await self._stream.send_request(body, SYNC_TIMEOUT_S)) is None:
            content = await self._hub.request("POST", SYNC_PATH, body, timeout_s=SYNC_TIMEOUT_S)
            self._stream.open_in_background()
        return parse_reply(SyncReply, content, self._hub, SYNC_PATH)

    def submit_item(self, item: SyncItem) -> asyncio.Future[SyncReply]:
        """Add `item` to the next batch, and return a future for that batch's reply."""
        return self._batcher.submit(item)

    async def submit_claim(self, claim: Claim | OutcomeReport, timeout_s: float) -> SyncReply | None:
        """Return the reply to `claim`. Without one in `timeout_s`, clear `hub_reachable` and return None."""
        try:
            async with asyncio.timeout(timeout_s):
                return await self._batcher.submit(claim)
        except ReachError, TimeoutError:
            if not self.is_waiting_for_hub:
                self.hub_reachable.clear()
                reconnect = retry_until_success("claim at the hub", partial(self.send_items, []), ReachError)
                self._background_tasks.spawn(reconnect, self.hub_reachable.set)
            return None

    async def report_outcome(self, item: OutcomeReport | ReconciliationResult) -> SyncReply:
        """Send `item` to the hub, retrying until the hub replies. The hub ignores a repeat.

        A payload must have passed `PayloadStore.finalize_payload`, or it can fail the other items of its batch.
        """
        return await retry_until_success("report an outcome to the hub", partial(self.submit_item, item), ReachError)

    def report_in_background(self, report: OutcomeReport) -> None:
        self._background_tasks.spawn(self.report_outcome(report))

    async def close(self) -> None:
        await self._background_tasks.wait(1)
        await self._background_tasks.cancel()
        self._batcher.close()
        await self._stream.close()
