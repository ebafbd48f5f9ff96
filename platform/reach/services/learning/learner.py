"""Runs in the coordinator: handles feedback from agents, and scans the history for lessons."""

import time
from itertools import islice

from redis.asyncio import Redis

from reach.domain.decision.calls import is_tool_visible
from reach.domain.decision.verdict import DecisionDefaults
from reach.domain.learning.choices import ACCEPTED_STATUSES, FAILURE_STATUSES, derive_observations
from reach.domain.learning.feedback import derive_lessons
from reach.domain.learning.retention import Observation, compute_lesson_changes
from reach.protocol.call import Call
from reach.protocol.errors import InvalidInput
from reach.protocol.intent import Feedback
from reach.protocol.result import Outcome, build_rejected_outcome
from reach.runtime.tasks import Batcher
from reach.services.learning.recorded_calls import list_recent_choices, load_call_chain, load_choices
from reach.storage.catalog.follower import CatalogFollower
from reach.storage.catalog.store import CatalogStore
from reach.storage.database import Database

SCAN_INTERVAL_S = 1.0
SCAN_OVERLAP_S = 30.0  # Calls are listed by start time, and may take this long to end and be recorded.
MAX_LISTED_CALLS = 2000
MAX_LOADED_CALLS = 100  # Per scan. Above it, only confirmations and the newest calls are sampled.
LEARNED_STATUSES = (*ACCEPTED_STATUSES, *FAILURE_STATUSES)
SELECT_NEWEST_CALL_TIME = "select coalesce(max(at), 0) as at from calls"


class Learner:
    def __init__(
        self,
        database: Database,
        store: CatalogStore,
        follower: CatalogFollower,
        defaults: DecisionDefaults,
        redis: Redis,
        key_prefix: str,
    ) -> None:
        self._database = database
        self._store = store
        self._follower = follower
        self._defaults = defaults
        self._redis = redis
        self._lock_key = f"{key_prefix}learning:turn"
        self._watermark_key = f"{key_prefix}learning:reached"
        self._processed_key = f"{key_prefix}learning:done"
        self._save_batcher: Batcher[list[Observation], None] = Batcher(self._save_observations)
        self._newest_at = 0.0
        self._last_active_at = float("-inf")

    def close(self) -> None:
        self._save_batcher.close()

    async def _save_observations(self, batches: list[list[Observation]]) -> None:
        observations = [item for batch in batches for item in batch]
        await self._store.commit_changes(
            "coordinator", None, "", lambda catalog: compute_lesson_changes(catalog.lessons, observations)
        )

    async def handle_feedback(self, call: Call) -> Outcome:
        """Commit the lessons of a feedback call. Once it returns `ok`, routers apply them to the next text.

        Raise Unavailable if PostgreSQL or Kafka fails.
        """
        feedback, catalog = Feedback.model_validate((call.other_fields or {})["feedback"]), self._follower.catalog
        if feedback.tool:
            await self._follower.catch_up()
            tool_version = catalog.select_tool_version(feedback.tool)
            if not (tool_version and is_tool_visible(call.agent, call.identity, tool_version, catalog, self._defaults)):
                return build_rejected_outcome("invalid", "unknown_tool", f"{call.agent} has no tool {feedback.tool!r}.")
        try:
            calls = await load_call_chain(self._database, call.agent, feedback.id, call.identity_key)
            lessons = derive_lessons(
                calls,
                catalog,
                "feedback",
                call.agent,
                call.received_at,
                useful=feedback.useful,
                correct_tool_id=feedback.tool,
            )
        except InvalidInput as error:
            return build_rejected_outcome("invalid", error.code, error.message)
        await self._save_batcher.submit(list(lessons))
        summaries = [lesson.model_dump(include={"id", "tool_id", "useful"}) for lesson in lessons]
        return Outcome(status="ok", payload={"lessons": summaries})

    async def scan_history(self) -> None:
        """Learn from the calls recorded since the last scan by any coordinator.

        Redis holds the scan lock and the processed ids. Losing them repeats at most SCAN_OVERLAP_S of history.
        """
        [newest] = await self._database.fetch_rows(SELECT_NEWEST_CALL_TIME)
        if newest["at"] != self._newest_at:
            self._newest_at, self._last_active_at = newest["at"], time.monotonic()
        if time.monotonic() - self._last_active_at > SCAN_OVERLAP_S:
            return
        lock = self._redis.lock(self._lock_key, timeout=15, blocking=False, thread_local=False)
        if not await lock.acquire():
            return
        try:
            since = float(await self._redis.get(self._watermark_key) or newest["at"]) - SCAN_OVERLAP_S
            await self._learn_from_calls(since)
            await self._redis.set(self._watermark_key, newest["at"])
            await self._redis.zremrangebyscore(self._processed_key, "-inf", since)
        finally:
            await lock.release()

    async def _learn_from_calls(self, since: float) -> None:
        """Learn from up to MAX_LOADED_CALLS unprocessed calls that started after `since`, and mark them processed."""
        start_times = await list_recent_choices(
            self._database, since, LEARNED_STATUSES, MAX_LISTED_CALLS, confirmations_first=True
        )
        scores = await self._redis.zmscore(self._processed_key, list(start_times)) if start_times else []
        unprocessed_ids = (reach_id for reach_id, score in zip(start_times, scores, strict=True) if score is None)
        if not (reach_ids := list(islice(unprocessed_ids, MAX_LOADED_CALLS))):
            return
        self._last_active_at = time.monotonic()
        choices, catalog = await load_choices(self._database, reach_ids), self._follower.catalog
        if observations := [item for choice in choices for item in derive_observations(choice, catalog)]:
            await self._save_batcher.submit(observations)
        await self._redis.zadd(self._processed_key, {reach_id: start_times[reach_id] for reach_id in reach_ids})
