"""Handles each batch of intents in stages: verify, decide, refresh the catalog if needed, dispatch.

Verifying and deciding have no side effects, so they run before the catalog is known to be current, and run again if
it has changed. Only allowed reads, and intents that the coordinator answers, are dispatched without that refresh, and
only within MAX_READ_CATALOG_AGE_S of the last one. A costly decision, or the parsing of a large record, leaves its
batch and runs in the background.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from typing import Any

import structlog

from reach.domain.catalog.state import Catalog
from reach.domain.decision.explanation import build_explanation, collect_exclusion_reasons
from reach.domain.decision.intent_verification import IntentVerifier, UnverifiableRecordError
from reach.domain.decision.intents import decide_intent
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults, Verdict
from reach.domain.decision.visibility import find_tools, get_visible_keys
from reach.domain.routing.types import Route
from reach.kafka.admin import create_topics
from reach.kafka.consumer import ConsumeLoop
from reach.kafka.offsets import ConsumedRecord
from reach.protocol.call import Decision
from reach.protocol.errors import Unavailable
from reach.protocol.expressions import DELEGATE
from reach.protocol.intent import Intent, Snapshot
from reach.protocol.messages import MessageSigner
from reach.protocol.result import Outcome, build_expired_outcome, build_rejected_outcome
from reach.runtime.process import HealthChecks
from reach.runtime.retry import retry_until_success
from reach.runtime.tasks import BackgroundTasks
from reach.services.router.background_decisions import (
    BackgroundDecider,
    CostlyExpressionError,
    evaluate_if_cheap,
    has_many_values,
    is_large_intent,
)
from reach.services.router.dispatcher import ConsumedIntent, DecidedIntent, Dispatcher
from reach.services.router.result_shards import ShardRegistry
from reach.services.router.text_router import MAX_QUEUED_PER_AGENT, TextRouter
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower
from reach.storage.process_context import open_process_context

log = structlog.get_logger()
MAX_READ_CATALOG_AGE_S = 1.0
# A batch is split once it has held the event loop for this long.
MAX_DECIDING_S = 0.015
DEFAULT_CANDIDATE_LIMIT = 5
EXPLAINED_CANDIDATE_LIMIT = 10


@dataclass(slots=True)
class _DecidedBatch:
    """A batch's records, grouped by how they are dispatched, as decided at `now` on the catalog at `revision`."""

    revision: int
    now: float
    unverifiable: list[tuple[ConsumedRecord, UnverifiableRecordError]] = field(default_factory=list)
    forwarded: list[ConsumedIntent] = field(default_factory=list)  # Malformed, get, cancel or feedback.
    queries: list[ConsumedIntent] = field(default_factory=list)  # Text, find, explain or a new snapshot.
    calls: list[DecidedIntent] = field(default_factory=list)  # A tool id or steps.
    costly_calls: list[ConsumedIntent] = field(default_factory=list)  # The same, but too costly to decide inline.
    large_records: list[ConsumedRecord] = field(default_factory=list)  # Too costly to verify inline.

    def list_records(self) -> list[ConsumedRecord]:
        verified_intents = (
            *self.forwarded,
            *self.queries,
            *self.costly_calls,
            *(verified for verified, _ in self.calls),
        )
        return [
            *self.large_records,
            *(record for record, _ in self.unverifiable),
            *(verified.record for verified in verified_intents),
        ]

    def pop_stale_tolerant(self) -> _DecidedBatch:
        """Remove and return the part that may be dispatched on a catalog that is recent but perhaps not current."""
        tolerant = _DecidedBatch(self.revision, self.now, forwarded=self.forwarded)
        self.forwarded = []
        allowed = [call for call in self.calls if not call[1].rejection]
        # With a write among them, the reads wait too, so that the batch needs only one round trip to Redis.
        if all(verdict.target and verdict.target.effect == "read" for _, verdict in allowed):
            tolerant.calls = allowed
            self.calls = [call for call in self.calls if call[1].rejection]
        return tolerant


class Router:
    def __init__(
        self,
        follower: CatalogFollower,
        defaults: DecisionDefaults,
        signer: MessageSigner,
        text_router: TextRouter,
        dispatcher: Dispatcher,
        shards: ShardRegistry,
        background_decider: BackgroundDecider,
    ) -> None:
        self._follower = follower
        self._catalog = follower.catalog
        self._defaults = defaults
        self._signer = signer
        self._verifier = IntentVerifier(follower.catalog, signer)
        self._text_router = text_router
        self._dispatcher = dispatcher
        self._shards = shards
        self._background_decider = background_decider
        self._tasks = BackgroundTasks()

    async def stop(self) -> None:
        await self._tasks.cancel()
        self._background_decider.close()

    async def handle_batch(self, records: list[ConsumedRecord]) -> None:
        pending = deque(records)
        await self._handle_next_records(pending)
        while pending:
            await asyncio.sleep(0)
            await self._handle_next_records(pending)

    async def _handle_next_records(self, pending: deque[ConsumedRecord]) -> None:
        follower, received_at = self._follower, time.monotonic()
        if received_at - follower.confirmed_at >= MAX_READ_CATALOG_AGE_S or follower.unreadable_records:
            await _refresh_catalog(follower)
            await self._dispatch_batch(self._decide_batch(pending))
            return
        batch = self._decide_batch(pending)
        await self._dispatch_batch(batch.pop_stale_tolerant())
        if remaining_records := batch.list_records():
            await _refresh_catalog(follower)
            if self._catalog.revision == batch.revision:
                await self._dispatch_batch(batch)
                return
            # The catalog is now current for these, so they need no further refresh.
            outdated = deque(remaining_records)
            while outdated:
                await self._dispatch_batch(self._decide_batch(outdated))

    def _decide_batch(self, pending: deque[ConsumedRecord]) -> _DecidedBatch:
        """Take records from `pending` for up to MAX_DECIDING_S, and verify and decide them. Publishes nothing."""
        batch, deadline = _DecidedBatch(self._catalog.revision, time.time()), time.monotonic() + MAX_DECIDING_S
        with DELEGATE.set(evaluate_if_cheap):
            self._decide_record(pending.popleft(), batch)
            while pending and time.monotonic() < deadline:
                self._decide_record(pending.popleft(), batch)
        return batch

    def _decide_record(self, record: ConsumedRecord, batch: _DecidedBatch) -> None:
        """Verify `record`, decide it if it names a tool or steps, and add it to `batch`."""
        if has_many_values(record.value):
            batch.large_records.append(record)
            return
        try:
            verified = self._verifier.verify_record(record, batch.now)
        except UnverifiableRecordError as error:
            batch.unverifiable.append((record, error))
        else:
            self._add_verified(verified, batch)

    def _add_verified(self, verified: ConsumedIntent, batch: _DecidedBatch) -> None:
        intent, record = verified.intent, verified.record
        verified.call.result_shard = self._shards.select_shard(verified.call.agent, record.headers)
        if intent is None or intent.get or intent.cancel or intent.feedback:
            batch.forwarded.append(verified)
        elif intent.explain or not (intent.tool or intent.steps):
            batch.queries.append(verified)
        elif is_large_intent(intent, record.value):
            batch.costly_calls.append(verified)
        else:
            try:
                batch.calls.append((verified, self._decide_call(verified, self._catalog, batch.now)))
            except CostlyExpressionError:
                batch.costly_calls.append(verified)

    def _decide_call(
        self, verified: ConsumedIntent, catalog: Catalog, now: float, route: Route | None = None
    ) -> Verdict:
        """Return the verdict, which for an internal error is a rejection. Raises CostlyExpressionError."""
        assert verified.intent
        try:
            verdict = decide_intent(verified.intent, catalog, self._defaults, now, route)
        except CostlyExpressionError:
            raise
        except Exception as error:
            return Verdict(Decision(catalog=catalog.revision), _report_internal_error(verified, error))
        if route:
            verdict.decision.model = self._text_router.model_revision
        return verdict

    async def _decide_without_blocking(self, verified: ConsumedIntent, route: Route | None = None) -> Verdict:
        assert verified.intent
        if not is_large_intent(verified.intent, verified.record.value):
            with suppress(CostlyExpressionError), DELEGATE.set(evaluate_if_cheap):
                return self._decide_call(verified, self._catalog, time.time(), route)
        return await self._background_decider.run_decision(
            verified.call.agent, lambda catalog: self._decide_call(verified, catalog, time.time(), route)
        )

    async def _dispatch_call(self, verified: ConsumedIntent, route: Route | None = None) -> None:
        verdict = await self._decide_without_blocking(verified, route)
        if self._follower.unreadable_records:
            await _refresh_catalog(self._follower)
            await self._dispatch_call(verified, route)
        elif not verified.record.revoked:
            await self._dispatcher.dispatch_verdicts([(verified, verdict)], time.time())

    async def _dispatch_large_record(self, record: ConsumedRecord) -> None:
        def verify_record(catalog: Catalog) -> ConsumedIntent:
            return IntentVerifier(catalog, self._signer).verify_record(record, time.time())

        # The agent is not known yet, so all large records share one turn.
        verified = await self._background_decider.run_decision("", verify_record)
        if not record.revoked:
            batch = _DecidedBatch(self._catalog.revision, time.time())
            self._add_verified(verified, batch)
            await self._dispatch_batch(batch)

    async def _run_or_dead_letter(self, record: ConsumedRecord, dispatch: Callable[[], Awaitable[None]]) -> None:
        try:
            await dispatch()
        except UnverifiableRecordError as error:
            self._dispatcher.send_dead_letter(record, error)
        except Exception as error:  # It may have been published, so it cannot be rejected.
            log.exception("cannot dispatch an intent", topic=record.topic, offset=record.offset)
            message = f"Handling it raised {type(error).__name__}."
            self._dispatcher.send_dead_letter(record, UnverifiableRecordError(message, code="unhandled"))

    async def _answer_textless_query(self, verified: ConsumedIntent, intent: Intent) -> None:
        try:
            await self._answer_query(verified, intent)
        except Exception as error:
            self._dispatcher.send_result(verified, _report_internal_error(verified, error))

    async def _dispatch_batch(self, batch: _DecidedBatch) -> None:
        for record, error in batch.unverifiable:
            self._dispatcher.send_dead_letter(record, error)
        for verified in batch.forwarded:
            self._dispatcher.forward_undecided(verified)
        for verified in batch.queries:
            self._start_query(verified)
        for verified in batch.costly_calls:
            self._tasks.spawn(self._run_or_dead_letter(verified.record, partial(self._dispatch_call, verified)))
        for record in batch.large_records:
            self._tasks.spawn(self._run_or_dead_letter(record, partial(self._dispatch_large_record, record)))
        if batch.calls:
            await self._dispatcher.dispatch_verdicts(batch.calls, batch.now)

    def _start_query(self, verified: ConsumedIntent) -> None:
        """Queue an intent that needs semantic routing, or answer it now if it needs none."""
        intent = verified.intent
        assert intent
        text = intent.find.text if intent.find else None if intent.tool else intent.text
        if not text:
            self._tasks.spawn(self._answer_textless_query(verified, intent))
        elif not self._text_router.enqueue_job(intent.agent, partial(self._route_text, verified, intent, text)):
            message = f"The limit of {MAX_QUEUED_PER_AGENT} texts waiting to be routed is reached. Slow down."
            self._dispatcher.send_result(verified, build_rejected_outcome("rate_limited", "text_queue_full", message))

    async def _route_text(self, verified: ConsumedIntent, intent: Intent, text: str) -> None:
        if verified.record.revoked:
            return
        if time.time() > verified.call.deadline:
            self._dispatcher.send_result(verified, build_expired_outcome())
            return
        try:
            context = DecisionContext.from_intent(intent)
            visible_keys = await self._background_decider.scan_catalog(
                intent.agent, lambda catalog: get_visible_keys(context, catalog, self._defaults)
            )
            if intent.find:
                route = await self._text_router.route_task(text, visible_keys, intent.agent, intent.find.limit)
            else:
                route = await self._text_router.route_text(text, visible_keys, intent.agent, DEFAULT_CANDIDATE_LIMIT)
            if self._follower.unreadable_records:
                await _refresh_catalog(self._follower)
            if intent.find or intent.explain:
                unfiltered = None
                if intent.explain and verified.call.sent_by:
                    unfiltered = await self._text_router.route_text(text, None, intent.agent, EXPLAINED_CANDIDATE_LIMIT)
                await self._answer_query(verified, intent, route, unfiltered)
            else:
                await self._dispatch_call(verified, route)
        except Exception as error:
            _report_internal_error(verified, error)
            outcome = build_rejected_outcome("unavailable", "routing_failed", "Routing failed; call the tool by id.")
            self._dispatcher.send_result(verified, outcome)

    async def _answer_query(
        self, verified: ConsumedIntent, intent: Intent, route: Route | None = None, unfiltered: Route | None = None
    ) -> None:
        """Answer an intent that executes no tool: a search, a new snapshot or an explanation."""
        defaults, context = self._defaults, DecisionContext.from_intent(intent)
        scan_catalog = partial(self._background_decider.scan_catalog, intent.agent)
        payload: Any
        if find := intent.find:
            if route or find.tool:
                payload = find_tools(find, context, self._catalog, defaults, route)
            else:
                payload = await scan_catalog(lambda catalog: find_tools(find, context, catalog, defaults, None))
        elif intent.snapshot == "new":
            payload = Snapshot(id=context.affinity_key, time=datetime.now(UTC))
        else:
            verdict = await self._decide_without_blocking(verified, route)
            payload = build_explanation(verdict, self._catalog, for_admin=bool(verified.call.sent_by))
            payload["left_out"] = {}
            if route:
                payload["left_out"] = await scan_catalog(
                    lambda catalog: collect_exclusion_reasons(route, unfiltered, context, catalog, defaults)
                )
            verified.call.sensitive = (verdict.tool_version and verdict.tool_version.spec.sensitive) or None
        self._dispatcher.send_result(verified, Outcome(status="ok", payload=payload))


async def _refresh_catalog(follower: CatalogFollower) -> None:
    await retry_until_success("read the catalog", follower.catch_up, Unavailable)


def _report_internal_error(verified: ConsumedIntent, error: Exception) -> Outcome:
    """Log `error`, and return the intent's outcome."""
    log.error("cannot decide an intent", reach_id=verified.call.reach_id, exc_info=error)
    message = f"Deciding the intent raised {type(error).__name__}. Nothing ran."
    return build_rejected_outcome("unavailable", "routing_failed", message)


async def _create_result_shard(settings: Settings, name: str) -> None:
    topic = settings.topics.get_results_topic(name)
    await create_topics(settings, [topic], partitions=1, retention_s=settings.retention.topics)


@asynccontextmanager
async def run_router(settings: Settings) -> AsyncIterator[HealthChecks]:
    async with open_process_context(settings) as context:
        follower, catalog, topics = context.follower, context.follower.catalog, settings.topics
        # A router with an unreadable record must not take partitions that another router can serve.
        await _refresh_catalog(follower)
        loop = ConsumeLoop(
            settings,
            context.publisher,
            topics.get_group_id("router"),
            lambda records: router.handle_batch(records),
            topics=[topics.intents],
        )
        dispatcher = Dispatcher(loop, catalog, context.signer, context.principal_keys, context.rate_limiter)
        text_router = TextRouter(follower, settings.routing.model)
        shards = ShardRegistry(partial(_create_result_shard, settings))
        router: Router = Router(
            follower,
            settings.build_decision_defaults(),
            context.signer,
            text_router,
            dispatcher,
            shards,
            BackgroundDecider(catalog),
        )
        text_router.start()
        loop.start()
        try:
            yield HealthChecks(
                lambda: loop.joined.is_set() and not follower.unreadable_records, lambda: loop.is_making_progress
            )
        finally:
            await loop.stop()
            await router.stop()
            await shards.close()
            await text_router.stop()
