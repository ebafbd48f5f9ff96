"""The actions of `reach replay`. Each consumes the batches of `iter_past_calls`, and returns counts."""

from collections.abc import AsyncIterator, Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from reach.domain.configuration.policy_file import Policy
from reach.domain.history.events import HistoryEvent
from reach.operations.replay.candidate import build_candidate_catalog
from reach.operations.replay.diff import DecisionDiffer
from reach.operations.replay.export import export_calls, export_for_eval, open_atomic_writer
from reach.operations.replay.rebuild import rebuild_history
from reach.operations.replay.sources import read_current_catalog
from reach.protocol.tool import ServiceSpec
from reach.settings import Settings
from reach.storage.database import BULK_TIMEOUT_S, Database

type EventBatches = AsyncIterator[list[HistoryEvent]]


async def compare_decisions(
    settings: Settings,
    batches: EventBatches,
    *,
    services: list[ServiceSpec],
    policy: Policy | None,
    model: str | None,
    on_change: Callable[[dict[str, Any], int], None],
) -> dict[str, int]:
    """Decide each call again with `services` published, and with `policy` and `model` if they are given.

    Calls `on_change` with each changed decision and the number of changes so far, including that one.
    """
    catalog = build_candidate_catalog(await read_current_catalog(settings), services, policy)
    promoted = catalog.settings.get("model")
    model = model or (promoted and promoted.value) or settings.routing.model
    differ = DecisionDiffer(
        catalog, settings.build_decision_defaults(), model, simulate_budgets=bool(policy and policy.has_budgets)
    )
    async for events in batches:
        for change in differ.iter_changes(events):
            on_change(change, differ.counts["changed"])
    for change in differ.iter_budget_changes():
        on_change(change, differ.counts["changed"])
    return differ.counts


async def restore_history(settings: Settings, batches: EventBatches) -> dict[str, int]:
    """Insert the events that PostgreSQL lacks. Safe to repeat."""
    async with Database(settings.get_required("postgres"), pool_size=1, timeout_s=BULK_TIMEOUT_S) as database:
        return await rebuild_history(batches, database)


async def write_export(settings: Settings, batches: EventBatches, *, output: Path | BinaryIO) -> dict[str, int]:
    """Write masked calls to `output` as JSON Lines. A path is replaced atomically."""
    catalog = await read_current_catalog(settings)
    with open_atomic_writer(output) if isinstance(output, Path) else nullcontext(output) as stream:
        return await export_calls(batches, catalog, stream)


async def write_eval_dataset(settings: Settings, batches: EventBatches, *, output_directory: Path) -> dict[str, int]:
    """Write a dataset for `reach eval` to `output_directory`."""
    return await export_for_eval(batches, await read_current_catalog(settings), output_directory)
