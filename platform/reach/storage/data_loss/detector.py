"""Keeps a hub or a coordinator from using a database that has lost commits, until `reach recover` has run.

Such a database is treated as unavailable: reads continue, and writes wait. Each connection is checked before its first
use. One is also checked every second, to detect a restore that closes no connection.
"""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import structlog

from reach.kafka.publisher import Publisher
from reach.protocol.errors import Unavailable
from reach.protocol.messages import MessageSigner
from reach.runtime.tasks import BackgroundTasks, Batcher, run_periodically
from reach.settings import Settings
from reach.storage.data_loss import watermark
from reach.storage.database import Connection, Database

log = structlog.get_logger()
# After this long without a check, the process may have missed increments, and reads the watermark from Kafka.
STALE_AFTER_S = 3.0
DATA_LOSS_MESSAGE = (
    "PostgreSQL has lost commits, as after a restore, so writes could run twice. "
    "Stop the platform and run `reach recover`."
)


class DataLossDetector:
    def __init__(self, settings: Settings, signer: MessageSigner, publisher: Publisher, pool_size: int) -> None:
        self.database = Database(settings.get_required("postgres"), pool_size=pool_size, validate=self._check_watermark)
        self._signer = signer
        self._publisher = publisher
        self._highest_watermark = 0
        self._checked_at = float("-inf")
        self._is_behind = False
        self._kafka_reads: Batcher[None, int] = Batcher(lambda _: watermark.read_from_kafka(settings))
        self._sending: asyncio.Future[None] | None = None

    async def advance_watermark(self) -> None:
        """Check the watermark, then increment it and publish the new value. Raise Unavailable after data loss."""
        async with self.database.connection() as connection:
            await self._check_watermark(connection)
            if self._sending:
                if not self._sending.done():
                    return  # Kafka is down; further sends would only use memory.
                sent, self._sending = self._sending, None
                sent.result()
            cursor = await connection.execute(watermark.INCREMENT, [self._highest_watermark])
            for (advanced,) in await cursor.fetchall():
                self._highest_watermark = max(self._highest_watermark, advanced)
                self._sending = self._publisher.publish_messages([watermark.build_message(self._signer, advanced)])

    def close(self) -> None:
        self._kafka_reads.close()

    async def _check_watermark(self, connection: Connection) -> None:
        if not self._is_behind and time.monotonic() - self._checked_at > STALE_AFTER_S:
            published = await self._kafka_reads.submit(None)
            self._highest_watermark = max(self._highest_watermark, published)
        expected = self._highest_watermark  # It may increase while the query runs.
        stored = await watermark.read_from_postgres(connection)
        was_behind, self._is_behind = self._is_behind, stored < expected
        if self._is_behind:
            if not was_behind:
                log.error(DATA_LOSS_MESSAGE, mark=stored, expected=expected)
            self.database.reset_validation()
            raise Unavailable(DATA_LOSS_MESSAGE)
        self._highest_watermark, self._checked_at = max(self._highest_watermark, stored), time.monotonic()


@asynccontextmanager
async def open_verified_database(
    settings: Settings, signer: MessageSigner, publisher: Publisher, *, pool_size: int = 8
) -> AsyncIterator[Database]:
    """Yield a Database that raises Unavailable while its watermark is lower than the one in Kafka."""
    detector, tasks = DataLossDetector(settings, signer, publisher, pool_size), BackgroundTasks()
    async with detector.database as database:
        tasks.spawn(run_periodically(1, "check PostgreSQL for lost commits", detector.advance_watermark))
        try:
            yield database
        finally:
            await tasks.cancel()
            detector.close()
