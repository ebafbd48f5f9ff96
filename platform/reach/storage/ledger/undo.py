"""Reads a session's writes from the ledger, and starts the plan that undoes them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from reach.domain.access.actor import Actor
from reach.domain.catalog.state import Catalog
from reach.domain.decision.verdict import DecisionDefaults
from reach.domain.ledger import events
from reach.domain.ledger.entry import Entry
from reach.domain.saga.model import RetryRequested
from reach.domain.state_tokens import check_state_token
from reach.domain.undo.plan import compute_undo_id, create_undo_entry
from reach.domain.undo.preview import ACTIONABLE_STATES, SessionPreview, list_related_ids, preview_writes
from reach.protocol import limits
from reach.protocol.call import Command
from reach.protocol.errors import Conflict, InvalidInput
from reach.protocol.intent import compute_reach_id, get_root_id
from reach.protocol.result import FINAL_STATUSES
from reach.storage.database import Database
from reach.storage.ledger import queries
from reach.storage.ledger.ledger import Ledger
from reach.storage.ledger.transaction import STILL_OPEN, AuditRecord
from reach.storage.ledger.unit_of_work import LedgerUnitOfWork

# An undo's record in Kafka has the parameters of all its writes, so a page ends before their entries exceed this.
PAGE_BYTES = limits.RECORD_BYTES // 2
MAX_OPEN_ENTRIES = 20
SELECT_WRITES = """
    select reach_id, octet_length(body) as size from ledger
    where session = %(session)s and agent = %(agent)s and effect_at <= %(at)s
        and (effect_at < %(at)s or reach_id < %(reach_id)s)
    order by effect_at desc, reach_id desc limit %(limit)s
"""
SELECT_CURSOR = "select effect_at as at, reach_id from ledger where reach_id = %s and session = %s and agent = %s"
SELECT_OPEN = """
    select reach_id from ledger
    where closed_at = 1e18 and session = %s and agent = %s and status <> 'unknown' and strpos(reach_id, '.') = 0
    order by status = 'needs_attention', created_at limit %s
"""


class UndoResult(NamedTuple):
    plan_ids: list[str]  # The new undo, and the earlier ones whose failed compensations are retried.
    changed: bool


async def _select_page(database: Database, agent: str, session: str, after: str | None) -> tuple[list[str], bool]:
    """Return the reach_ids of the newest writes that follow `after`, and whether there are older ones."""
    cursor: dict[str, Any] = {"at": STILL_OPEN, "reach_id": ""}
    if after:
        cursors = await database.fetch_rows(SELECT_CURSOR, [after, session, agent])
        if not cursors or cursors[0]["at"] is None:
            raise InvalidInput(f"after must be the reach_id of a listed write; the session has no {after!r}.")
        cursor = cursors[0]
    arguments = {"session": session, "agent": agent, "limit": limits.PLAN_STEPS + 1, **cursor}
    rows = await database.fetch_rows(SELECT_WRITES, arguments)
    reach_ids: list[str] = []
    total_bytes = 0
    for row in rows[: limits.PLAN_STEPS]:
        total_bytes += row["size"]
        if reach_ids and total_bytes > PAGE_BYTES:
            break
        reach_ids.append(row["reach_id"])
    return reach_ids, len(rows) > len(reach_ids)


async def _fetch_entries_by_id(database: Database, reach_ids: Sequence[str]) -> dict[str, Entry]:
    entries = await queries.fetch_entries(database, list(set(reach_ids))) if reach_ids else []
    return {entry.call.reach_id: entry for entry in entries}


async def add_undo_links(database: Database, traces: Sequence[dict[str, Any]]) -> None:
    """Set `undone_by` in each of `traces` and their steps: the undo that has compensated that write, or None."""
    calls = [call for trace in traces for call in (trace, *trace["steps"])]
    write_ids = [call["reach_id"] for call in calls if call["effect"] == "write" and call["session"]]
    writes = await _fetch_entries_by_id(database, write_ids)
    for call in calls:
        write = writes.get(call["reach_id"])
        call["undone_by"] = get_root_id(write.undo_step) if write and write.undo_step and write.is_compensated else None


class SessionUndo:
    def __init__(self, ledger: Ledger, catalog: Catalog, defaults: DecisionDefaults, platform_key: str) -> None:
        self._ledger = ledger
        self._catalog = catalog
        self._defaults = defaults
        self._platform_key = platform_key

    async def load_preview(self, agent: str, session: str, after: str | None) -> SessionPreview:
        """Return the page of the session's writes that follows the write `after`. No entry is locked."""
        database = self._ledger.database
        # Open entries are read first, so that a write which ends meanwhile is in one of the two lists.
        open_ids = [
            row["reach_id"] for row in await database.fetch_rows(SELECT_OPEN, [session, agent, MAX_OPEN_ENTRIES])
        ]
        open_entries = await _fetch_entries_by_id(database, open_ids)
        reach_ids, has_more = await _select_page(database, agent, session, after)
        writes = await _fetch_entries_by_id(database, reach_ids)
        plans = await _fetch_entries_by_id(
            database, [name for write in writes.values() for name in list_related_ids(write)]
        )
        ordered_writes = [writes[reach_id] for reach_id in reach_ids if reach_id in writes]
        return SessionPreview(
            agent,
            session,
            preview_writes(ordered_writes, plans, self._catalog, self._defaults),
            [entry for entry in open_entries.values() if entry.get_listed_outcome().status not in FINAL_STATUSES],
            reach_ids[-1] if has_more else None,
        )

    async def confirm_preview(
        self,
        preview: SessionPreview,
        expected_state: str,
        actor: Actor,
        reason: str | None,
        check_access: Callable[[SessionPreview], None],
    ) -> UndoResult:
        """Compensate the writes of `preview`, if it still has the token `expected_state`; otherwise raise Conflict.

        A repeat returns the undo that `expected_state` has started, and changes nothing. `check_access` gets the
        preview that is about to run, and may raise.
        """
        call_id = compute_undo_id(expected_state, self._platform_key)
        undo_id = compute_reach_id(preview.agent, call_id)
        # The other writes stay unlocked, because a running undo locks them after its own plan, in the other order.
        actionable = [item.write for item in preview.writes if item.state in ACTIONABLE_STATES]
        lock_ids = {
            undo_id,
            *(name for write in actionable for name in (write.call.reach_id, *list_related_ids(write))),
        }

        async def operation(unit: LedgerUnitOfWork) -> UndoResult:
            if (earlier := await unit.transaction.get(undo_id)) and earlier.call.session == preview.session:
                return UndoResult([undo_id], changed=False)
            unit.require_current_catalog()
            current = await self._refresh_preview(unit, preview)
            check_access(current)
            check_state_token(expected_state, current.state_token, "The session")
            if refusal := current.check_confirmable():
                raise Conflict(refusal)
            plan_ids = await _start_compensations(unit, current, call_id, actor)
            for plan_id in plan_ids:
                detail = _build_audit_detail(current, plan_id if plan_id != undo_id else None, reason)
                unit.transaction.audit_records[plan_id] = AuditRecord(actor, "undo", detail)
            return UndoResult(plan_ids, changed=True)

        return await self._ledger.run_transaction(operation, lock_ids)

    async def _refresh_preview(self, unit: LedgerUnitOfWork, preview: SessionPreview) -> SessionPreview:
        """Return `preview` with each actionable write decided again, from its locked entries."""
        items = []
        for item in preview.writes:
            if item.state not in ACTIONABLE_STATES:
                items.append(item)
            elif write := await unit.transaction.get(item.write.call.reach_id):
                # An undo that has just taken the write is not locked. Without it, the write is not actionable.
                names = list_related_ids(item.write)
                plans = {name: plan for name in names if (plan := await unit.transaction.get(name))}
                items += preview_writes([write], plans, unit.catalog, self._defaults)
        return preview._replace(writes=items)


async def _start_compensations(
    unit: LedgerUnitOfWork, preview: SessionPreview, call_id: str, actor: Actor
) -> list[str]:
    """Retry the failed compensations of `preview`, and start an undo of its pending writes. Return the plans' ids."""
    plan_ids: dict[str, None] = {}
    for item in reversed(preview.writes):
        if item.state == "undo_failed":
            plan_id, _, step_id = str(item.write.undo_step).partition(".")
            plan_ids[plan_id] = None
            unit.saga_events.appendleft((plan_id, RetryRequested(step_id)))  # The newest comes first.
    if pending := [item for item in preview.writes if item.state == "pending"]:
        undo = create_undo_entry(call_id, pending, actor.label, unit.catalog, unit.now)
        assert undo.plan
        for item, step in zip(reversed(pending), undo.plan.steps, strict=True):
            await unit.apply_event(
                item.write, events.UndoAssigned(f"{undo.call.reach_id}.{step.id}", item.compensation)
            )
        # For the history, and for `reach recover`, which restores the assignments from it.
        unit.transaction.messages.append(
            unit.signer.sign_command(Command(kind="answered", call=undo.call, plan=undo.plan))
        )
        await unit.apply_event(undo, events.Admitted(None, is_background=True))
        plan_ids[undo.call.reach_id] = None
    return list(plan_ids)


def _build_audit_detail(preview: SessionPreview, retried_plan_id: str | None, reason: str | None) -> dict[str, Any]:
    """Return the detail for the retries of `retried_plan_id`, or for the new undo if that is None."""
    writes = [
        {"reach_id": item.write.call.reach_id, "tool": item.write.call.tool, "compensation": item.target.tool}
        for item in preview.writes
        if item.target and (item.undo and item.undo.call.reach_id) == retried_plan_id
    ]
    detail = {"agent": preview.agent, "session": preview.session, "retry": retried_plan_id is not None}
    return detail | {"reason": reason, "writes": writes}
