"""Runs the decisions that would block the event loop on a thread, with a snapshot of the catalog."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from reach.domain.catalog.state import Catalog
from reach.domain.decision.parameters import SCHEMA_ERROR_DELEGATE
from reach.protocol.expressions import DELEGATE, Evaluation
from reach.protocol.intent import Intent
from reach.services.router.decision_process import DecisionProcess

# Each bounds the work on the event loop to about 10 ms.
MAX_INLINE_STEPS = 3000
MAX_INLINE_VALUES = 1500
MAX_INLINE_PLAN_BYTES = 8192
MAX_INLINE_TOOLS = 1500


class CostlyExpressionError(Exception):
    """The decision must be made again in the background."""


def has_many_values(content: bytes) -> bool:
    return content.count(b",") > MAX_INLINE_VALUES


def is_large_intent(intent: Intent, content: bytes) -> bool:
    """Return True if `intent`, whose JSON is `content`, has too many values or expressions to decide inline."""
    return has_many_values(content) or (bool(intent.steps) and len(content) > MAX_INLINE_PLAN_BYTES)


def evaluate_if_cheap(evaluation: Evaluation, source: str) -> Any:
    """The expression delegate of the event loop. Raises CostlyExpressionError."""
    if evaluation.has_long_number or evaluation.estimate_total_steps(source) > MAX_INLINE_STEPS:
        raise CostlyExpressionError
    return evaluation.evaluate_directly(source)


class BackgroundDecider:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._snapshot: Catalog | None = None
        self._executor = ThreadPoolExecutor(1, "decisions")
        self._process = DecisionProcess()
        # An agent has one job at a time in the shared lock's queue, so agents take turns.
        self._agent_locks: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._lock = asyncio.Lock()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        self._process.close()

    async def run_decision[T](self, agent: str, decide: Callable[[Catalog], T]) -> T:
        """Return `decide(snapshot)`, for a snapshot whose tools, rules and principals are still current on return."""

        def decide_on_thread(snapshot: Catalog) -> T:
            with (
                DELEGATE.set(self._process.evaluate_expression),
                SCHEMA_ERROR_DELEGATE.set(self._process.describe_schema_errors),
            ):
                return decide(snapshot)

        while True:
            async with self._agent_locks[agent], self._lock:
                if self._snapshot is None or self._snapshot.revision != self._catalog.revision:
                    self._snapshot = self._catalog.take_snapshot(self._snapshot)
                snapshot = self._snapshot
                result = await asyncio.get_running_loop().run_in_executor(self._executor, decide_on_thread, snapshot)
            if snapshot.access_revision == self._catalog.access_revision:
                return result

    async def scan_catalog[T](self, agent: str, scan: Callable[[Catalog], T]) -> T:
        """Like `run_decision`, for a `scan` of every tool. A small catalog is scanned inline."""
        is_small = len(self._catalog.tool_versions) <= MAX_INLINE_TOOLS
        return scan(self._catalog) if is_small else await self.run_decision(agent, scan)
