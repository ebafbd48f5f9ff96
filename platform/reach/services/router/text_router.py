"""Runs semantic routing on a dedicated thread, so that a burst of text never delays a call by id."""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TYPE_CHECKING

import structlog

from reach.domain.catalog.items import Lesson
from reach.domain.catalog.state import ToolVersion
from reach.domain.decision.visibility import convert_lessons, convert_tool_versions, list_published_releases
from reach.domain.routing.types import Route, RoutingEntry
from reach.runtime.tasks import BackgroundTasks, wait_for_event
from reach.storage.catalog.follower import CatalogFollower

if TYPE_CHECKING:
    from reach.domain.routing.index import ToolIndex

log = structlog.get_logger()
RoutingJob = Callable[[], Awaitable[None]]

MAX_QUEUED_PER_AGENT = 1000
MAX_QUEUED_TOTAL = 4000
MODEL_RETRY_INTERVAL_S = 60.0
KEYWORD_ONLY_MODEL = "keywords"  # The model name that is reported when no model can be loaded.


def _sync_index(index: ToolIndex, entries: dict[ToolVersion, RoutingEntry], lessons: list[Lesson]) -> None:
    index.sync(entries.values(), convert_lessons(lessons))


class TextRouter:
    """Schedules routing jobs round-robin by agent, so that a burst delays only the agent that sent it."""

    def __init__(self, follower: CatalogFollower, configured_model: str | None) -> None:
        self.model_revision: str | None = None
        self._follower = follower
        self._catalog = follower.catalog
        self._configured_model = configured_model
        self._executor = ThreadPoolExecutor(1, "routing")
        self._index: ToolIndex  # Set before the first job runs.
        self._pending_index: tuple[ToolIndex, str] | None = None
        self._loaded = asyncio.Event()
        self._entries: dict[ToolVersion, RoutingEntry] = {}
        self._tools_revision: int | None = None
        self._feedback_revision: int | None = None  # None until the index holds the entries.
        self._queues: dict[str, deque[RoutingJob]] = {}
        self._queued_count = 0
        self._work_available = asyncio.Event()
        self._catalog_changed = asyncio.Event()
        self._tasks = BackgroundTasks()

    def start(self) -> None:
        """Call it before the router takes calls: importing the numerical libraries holds the GIL on any thread."""
        import reach.domain.routing.index
        import reach.embedding.encoder  # noqa: F401

        def handle_catalog_change() -> None:
            self._work_available.set()
            self._catalog_changed.set()

        self._follower.on_change = handle_catalog_change
        self._tasks.spawn(self._maintain_model())
        self._tasks.spawn(self._run_jobs())

    async def stop(self) -> None:
        await self._tasks.cancel()
        self._executor.shutdown(wait=False, cancel_futures=True)

    def enqueue_job(self, agent: str, job: RoutingJob) -> bool:
        """Queue `job` to run once the index is current. Return False if a queue limit is reached."""
        if self._queued_count >= MAX_QUEUED_TOTAL or len(self._queues.get(agent, ())) >= MAX_QUEUED_PER_AGENT:
            return False
        self._queues.setdefault(agent, deque()).append(job)
        self._queued_count += 1
        self._work_available.set()
        return True

    async def route_text(self, text: str, visible_keys: frozenset[str] | None, agent: str, limit: int) -> Route:
        """Route `text` on the routing thread. Call it only from a job."""
        route = await self._run_in_executor(self._index.route_text, text, visible_keys, agent, limit)
        return replace(route, revision=self._feedback_revision)

    async def route_task(self, text: str, visible_keys: frozenset[str] | None, agent: str, limit: int) -> Route:
        """Find the tools for every step of `text`, on the routing thread. Call it only from a job."""
        return await self._run_in_executor(self._index.route_task, text, visible_keys, agent, limit)

    async def _run_in_executor[T, *Arguments](self, function: Callable[[*Arguments], T], *arguments: *Arguments) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._executor, function, *arguments)

    async def _run_jobs(self) -> None:
        await self._loaded.wait()
        while True:
            await self._work_available.wait()
            self._work_available.clear()
            try:
                await self._refresh_index()
                while self._queues:
                    agent = next(iter(self._queues))
                    queue = self._queues.pop(agent)
                    job = queue.popleft()
                    self._queued_count -= 1
                    if queue:
                        self._queues[agent] = queue
                    await job()
                    await self._refresh_index()
            except Exception:
                log.exception("cannot update the routing index")
                await asyncio.sleep(1)
                self._work_available.set()

    async def _refresh_index(self) -> None:
        """Update the index from the catalog. Called only between jobs, so that each job sees one revision."""
        if self._pending_index:
            self._index, self.model_revision = self._pending_index
            self._pending_index = self._feedback_revision = None
        catalog = self._catalog
        while (catalog.tools_revision, catalog.lessons_revision) != (self._tools_revision, self._feedback_revision):
            if catalog.tools_revision != self._tools_revision:
                revision = catalog.tools_revision
                self._entries, self._tools_revision = await self._build_entries(), revision
            self._feedback_revision = None
            lessons, revision = list(catalog.lessons.values()), catalog.lessons_revision
            await self._run_in_executor(_sync_index, self._index, self._entries, lessons)
            self._feedback_revision = revision

    async def _build_entries(self) -> dict[ToolVersion, RoutingEntry]:
        """Convert the catalog's tools on another thread, because a large catalog would hold the event loop."""
        tool_versions, published = list(self._catalog.iter_tool_versions()), list_published_releases(self._catalog)
        return await asyncio.to_thread(convert_tool_versions, tool_versions, published, self._entries)

    def _list_model_names(self) -> list[str | None]:
        """Return the model names in order of preference: promoted, previously promoted, configured."""
        promoted = self._catalog.settings.get("model")
        names = [promoted.value, *reversed(promoted.earlier), ""] if promoted else [""]
        return list(dict.fromkeys(name or self._configured_model for name in names))

    async def _maintain_model(self) -> None:
        """Load the preferred model, and reload on promotion. The old index serves until the new one is built."""
        loaded: str | None = KEYWORD_ONLY_MODEL
        retry_at: dict[str | None, float] = {}
        while True:
            self._catalog_changed.clear()
            for name in self._list_model_names():
                if name == loaded:
                    break
                if time.monotonic() >= retry_at.get(name, 0):
                    try:
                        await self._load_model(name)
                        loaded = name
                        break
                    except Exception as error:
                        retry_at[name] = time.monotonic() + MODEL_RETRY_INTERVAL_S
                        log.error("cannot load the routing model; will try again", model=name, error=str(error))
            if not self._loaded.is_set() and loaded == KEYWORD_ONLY_MODEL:
                await self._load_model(KEYWORD_ONLY_MODEL)
            await wait_for_event(self._catalog_changed, MODEL_RETRY_INTERVAL_S)

    async def _load_model(self, name: str | None) -> None:
        entries, lessons = await self._build_entries(), list(self._catalog.lessons.values())

        def build_index() -> tuple[ToolIndex, str]:
            from reach.domain.routing.index import ToolIndex
            from reach.embedding.encoder import DEFAULT_MODEL, load_encoder

            encoder = None if name == KEYWORD_ONLY_MODEL else load_encoder(name or DEFAULT_MODEL)
            index = ToolIndex(encoder)
            _sync_index(index, entries, lessons)
            return index, encoder.revision if encoder else KEYWORD_ONLY_MODEL

        self._pending_index = await asyncio.to_thread(build_index)
        log.info("routing is ready", model=self._pending_index[1], tools=len(entries))
        self._loaded.set()
        self._work_available.set()
