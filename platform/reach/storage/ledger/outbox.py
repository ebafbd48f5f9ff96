"""The transactional outbox. Messages are published right after their commit; polling recovers those of a crash."""

import asyncio
import time

import structlog
from pydantic import TypeAdapter

from reach.kafka.publisher import Publisher
from reach.protocol.messages import FROM_LEDGER, Message
from reach.storage.database import Database

log = structlog.get_logger()
MESSAGES = TypeAdapter(list[Message])
# Records that only the history needs wait this long for others, since each send also wakes the topic's consumers.
HISTORY_LINGER_S = 0.02
CLAIM_OVERDUE = """
    update outbox set due_at = %(now)s + 10
    where id in (select id from outbox where due_at < %(now)s order by due_at limit 200 for update skip locked)
    returning id, messages
"""


class Outbox:
    def __init__(self, database: Database, publisher: Publisher) -> None:
        self._database = database
        self._publisher = publisher
        self._sending: set[str] = set()
        self._sent: list[str] = []
        self._lingering: dict[str, list[Message]] = {}
        self._linger_timer: asyncio.TimerHandle | None = None

    def publish_row(self, outbox_id: str, messages: list[Message]) -> None:
        """Send the `messages` of the committed row `outbox_id`, and mark it for deletion once Kafka has answered.

        If all are for the history, they go with the next other message, or after HISTORY_LINGER_S.
        """
        self._lingering[outbox_id] = messages
        if any(message.headers[-1][0] != FROM_LEDGER for message in messages):
            self._send_lingering()
        elif self._linger_timer is None:
            self._linger_timer = asyncio.get_running_loop().call_later(HISTORY_LINGER_S, self._send_lingering)

    def _send_lingering(self) -> None:
        if self._linger_timer:
            self._linger_timer.cancel()
        rows, self._lingering, self._linger_timer = self._lingering, {}, None
        for outbox_id, messages in rows.items():
            self.send_messages(outbox_id, messages)

    def send_messages(self, outbox_id: str | None, messages: list[Message]) -> asyncio.Future[None]:
        def on_send_done(sending: asyncio.Future[None]) -> None:
            self._sending.discard(outbox_id or "")
            if not sending.cancelled():
                if error := sending.exception():
                    log.error("Kafka rejected an outbox message; its entry remains in the ledger", error=str(error))
                if outbox_id:
                    self._sent.append(outbox_id)

        if outbox_id:
            self._sending.add(outbox_id)
        sending = self._publisher.publish_messages(messages)
        sending.add_done_callback(on_send_done)
        return sending

    async def delete_sent(self) -> None:
        sent, self._sent = self._sent, []
        if sent:
            await self._database.execute(
                "delete from outbox where id = any(string_to_array(%s, ' '))", [" ".join(sent)]
            )

    async def republish_overdue(self) -> None:
        """Publish the outbox rows that their own process did not delete in time."""
        if len(self._sending) > 1000:
            return  # Kafka is down; further sends would only use memory.
        for row in await self._database.fetch_rows(CLAIM_OVERDUE, {"now": time.time()}):
            if row["id"] not in self._sending:
                self.send_messages(row["id"], MESSAGES.validate_json(row["messages"]))
