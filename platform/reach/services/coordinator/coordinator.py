"""The coordinator's consumer, timer loop and start-up. All state is in PostgreSQL, so replicas can be added freely."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from pydantic import ValidationError

from reach.kafka.consumer import ConsumeLoop
from reach.kafka.offsets import ConsumedRecord
from reach.kafka.publisher import Publisher
from reach.protocol import json_codec
from reach.protocol.call import Command
from reach.protocol.errors import Malformed, Unavailable
from reach.protocol.messages import FROM_LEDGER, SIGNATURE, MessageSigner
from reach.protocol.result import Outcome, Result
from reach.runtime.process import HealthChecks
from reach.runtime.retry import retry_until_success
from reach.runtime.tasks import BackgroundTasks, run_periodically
from reach.services.coordinator import lookups, webhooks
from reach.services.coordinator.automation import run_automations
from reach.services.learning.learner import SCAN_INTERVAL_S, Learner
from reach.settings import Settings
from reach.storage.catalog.store import CatalogStore
from reach.storage.data_loss.detector import open_verified_database
from reach.storage.ledger import queries
from reach.storage.ledger.budget_counters import purge_counters
from reach.storage.ledger.ledger import Ledger
from reach.storage.process_context import open_process_context

TIMER_BATCH_SIZE = 200
TIMER_POLL_INTERVAL_S = 0.25
# Applies while no timer is due within TIMER_LOOKAHEAD_S.
IDLE_TIMER_POLL_INTERVAL_S = 1.0
TIMER_LOOKAHEAD_S = 60.0
PURGE_INTERVAL_S = 600.0


class Coordinator:
    """Consumes the commands and steps topics: changes go to the ledger, and queries are answered in the background."""

    def __init__(
        self,
        settings: Settings,
        signer: MessageSigner,
        publisher: Publisher,
        ledger: Ledger,
        learner: Learner,
        tasks: BackgroundTasks,
    ) -> None:
        self._signer = signer
        self._ledger = ledger
        self._learner = learner
        self._tasks = tasks
        self._topics = settings.topics
        self.loop = ConsumeLoop(
            settings,
            publisher,
            self._topics.get_group_id("coordinator"),
            self._handle_batch,
            topics=[self._topics.commands, self._topics.steps],
            max_records=200,
        )

    def _parse_record(self, record: ConsumedRecord) -> Command | Result | None:
        """Return the verified content of `record`, or None after acknowledging or dead-lettering it."""
        if FROM_LEDGER in record.headers or record.value.startswith(b'{"kind":"answered"'):
            record.mark_done()  # Only the recorder needs these.
            return None
        signer = self._signer
        try:
            if record.topic == self._topics.steps:
                reply = json_codec.decode_model(Result, record.value)
                if signer.is_authentic(record.topic, record.value, record.headers, reply):
                    return reply
            elif signer.keyring.is_signed_by_platform(record.topic, record.value, record.headers.get(SIGNATURE)):
                return Command.from_json(record.value)
            message = "The record is signed by neither the platform nor the call's connector."
            self.loop.publish_dead_letter(record, "bad_signature", message)
        except ValidationError, Malformed:
            self.loop.publish_dead_letter(record, "malformed", "The value is neither a command nor a step's result.")
        return None

    async def _handle_batch(self, records: list[ConsumedRecord]) -> None:
        changes: list[tuple[ConsumedRecord, Command | Result]] = []
        requests: list[tuple[ConsumedRecord, Command]] = []
        for record in records:
            event = self._parse_record(record)
            if isinstance(event, Command) and event.kind in ("get", "cancel", "feedback"):
                requests.append((record, event))
            elif event:
                changes.append((record, event))
        if changes:
            apply = partial(self._ledger.apply_records, [event for _, event in changes])
            await retry_until_success("write to the ledger", apply, Unavailable)
        for record, _ in changes:
            record.mark_done()  # After the commit, so a crash causes a redelivery and never a loss.
        for record, command in requests:
            self._tasks.spawn(self._answer_query(record, command))

    async def _answer_query(self, record: ConsumedRecord, command: Command) -> None:
        """Publish the answer to a get, cancel or feedback `command`, then acknowledge `record`."""
        call = command.call
        subject = (call.other_fields or {})[command.kind]
        target_id = subject["id"] if command.kind == "feedback" else subject

        async def run_query() -> Result | Outcome | None:
            if command.kind == "get":
                return await lookups.fetch_result(self._ledger, call, target_id)
            if command.kind == "cancel":
                return await lookups.cancel_call(self._ledger, call, target_id)
            return await self._learner.handle_feedback(call)

        try:
            answer = await retry_until_success(f"answer a {command.kind}", run_query, Unavailable)
        except Exception as error:
            self.loop.publish_dead_letter(record, "unhandled", f"Answering it raised {error!r}.")
            raise
        self.loop.publish_and_acknowledge(
            record, [self._signer.sign_result(call, lookups.build_answer(call, target_id, answer))]
        )


async def _fire_due_timers(ledger: Ledger) -> None:
    """Poll for due timers and fire them. Runs until PostgreSQL raises Unavailable."""
    while True:
        now = time.time()
        upcoming = await queries.fetch_timers(ledger.database, now + TIMER_LOOKAHEAD_S, TIMER_BATCH_SIZE)
        if due := [reach_id for reach_id, due_at in upcoming.items() if due_at <= now]:
            await ledger.fire_timers(due)
        else:
            await asyncio.sleep(TIMER_POLL_INTERVAL_S if upcoming else IDLE_TIMER_POLL_INTERVAL_S)


def _start_maintenance_tasks(tasks: BackgroundTasks, settings: Settings, ledger: Ledger, learner: Learner) -> None:
    async def purge_ledger() -> None:
        before = time.time() - settings.retention.ledger
        await queries.purge_closed_entries(ledger.database, before)
        await purge_counters(ledger.database, before)

    tasks.spawn(run_periodically(TIMER_POLL_INTERVAL_S, "fire timers", partial(_fire_due_timers, ledger)))
    tasks.spawn(run_periodically(1, "delete sent outbox rows", ledger.outbox.delete_sent))
    tasks.spawn(run_periodically(2, "republish overdue outbox rows", ledger.outbox.republish_overdue))
    tasks.spawn(run_periodically(SCAN_INTERVAL_S, "learn from calls", learner.scan_history))
    tasks.spawn(run_periodically(PURGE_INTERVAL_S, "purge the ledger", purge_ledger))
    if settings.webhook.url:
        deliver = partial(webhooks.deliver_webhooks, ledger.database, settings.webhook)
        tasks.spawn(run_periodically(0.5, "send webhooks", deliver))


@asynccontextmanager
async def run_coordinator(settings: Settings) -> AsyncIterator[HealthChecks]:
    """Run the coordinator's consumer and maintenance tasks until the context exits."""
    async with (
        open_process_context(settings) as context,
        open_verified_database(settings, context.signer, context.publisher) as database,
        run_automations(settings, context.signer, context.publisher, context.follower, database) as event_consumer,
    ):
        signer, follower, publisher = context.signer, context.follower, context.publisher
        ledger = Ledger(settings, database, signer, follower, publisher, context.rate_limiter)
        store = CatalogStore(database, follower, publisher, signer)
        defaults = settings.build_decision_defaults()
        learner = Learner(database, store, follower, defaults, context.redis, settings.topics.prefix)
        tasks = BackgroundTasks()
        loop = Coordinator(settings, signer, publisher, ledger, learner, tasks).loop
        loop.start()
        _start_maintenance_tasks(tasks, settings, ledger, learner)
        try:
            yield HealthChecks(
                lambda: loop.joined.is_set() and not (database.is_stalled or follower.unreadable_records),
                lambda: loop.is_making_progress and event_consumer.is_making_progress,
            )
        finally:
            await loop.stop()
            await tasks.cancel()
            learner.close()
