"""Ledger queries that do not lock entries."""

from collections.abc import Callable, Sequence
from typing import Any, LiteralString

from reach.domain.access.scope import ServiceScope
from reach.domain.ledger.entry import REACH_ID, Entry
from reach.protocol.errors import InvalidInput, NotFound
from reach.protocol.identity import get_identity_key
from reach.protocol.intent import compute_reach_id
from reach.storage.database import Database
from reach.storage.ledger import saga_parts
from reach.storage.ledger.transaction import STILL_OPEN

# An entry is in a scope if it uses at least one service, and none outside the scope. The test of its
# first service spares most rows the subquery.
IN_SCOPE = """(%(services)s::text[] is null
    or split_part(holds[1], '@', 1) = any(%(services)s::text[])
        and (select bool_and(split_part(held, '@', 1) = any(%(services)s::text[])) from unnest(holds) as held))"""
ENTRY_COLUMNS = """body, case when kind = 'plan' then
    array(select array[name, part.body] from saga_parts part where part.reach_id = ledger.reach_id) end as parts"""
LIST = f"""
    select {ENTRY_COLUMNS} from ledger
    where (%(kind)s::text is null or kind = %(kind)s) and (%(agent)s::text is null or agent = %(agent)s)
      and (%(statuses)s::text[] is null or status = any(%(statuses)s))
      and coalesce(required_roles <@ %(roles)s::text[], true) and {IN_SCOPE}
      and created_at <= %(created_at)s and (created_at < %(created_at)s or reach_id < %(reach_id)s)
    order by created_at desc, reach_id desc limit %(limit)s
"""
LIST_OPEN = LIST.replace("where (%(kind)s", "where closed_at = 1e18 and (%(kind)s")
MIN_LIST_BATCH = 200
NEVER_CLOSED = ("awaiting_approval", "queued", "running", "unknown", "needs_attention")
# For a status that an entry shows, the values of the `status` column that can hold such entries.
STORED_STATUSES = {
    "awaiting_approval": ["awaiting_approval", "running"],
    "queued": ["queued", "dispatched", "approved"],
    "running": ["running", "needs_attention"],
    "failed": ["failed", "needs_attention"],
    "canceled": ["canceled", "needs_attention"],
}
# Without `kind=plan`, `unknown` lists what can be settled: a flagged plan's steps, and not the plan.
STORED_PLAN_STATUSES = STORED_STATUSES | {"unknown": ["unknown", "needs_attention"]}
CONTROLS = """
    select body from ledger where control_tool = %(tool)s and (%(user)s::text is null or identity_key = %(user)s)
"""
CONTROL_BEFORE = f"{CONTROLS} and closed_at <= %(at)s order by closed_at desc limit 1"
CONTROL_AFTER = f"{CONTROLS} and closed_at > %(at)s order by closed_at limit 1"
# `waiting` is a loose index scan over the agents, so the cost does not depend on the queue length. The round-robin
# resumes after the agent that was served last, because a worker often asks for a single job. The interval between
# lookups of an unknown write grows with its age.
SELECT_WORK = """
    with recursive waiting (agent) as (
        select ''::text
        union all
        select next.agent from waiting, lateral (
            select agent from ledger
            where release = %(release)s and status = 'queued' and offer_at is not null and agent > waiting.agent
            order by agent limit 1) as next),
    jobs as (
        select agent, body, row_number() over (order by round, agent <= coalesce(
            (select last_agent from job_turns where release = %(release)s), ''), agent) as job_rank
        from waiting, lateral (
            select body, row_number() over (order by offer_at) as round from (
                select body, offer_at from ledger
                where release = %(release)s and status = 'queued' and agent = waiting.agent and offer_at <= %(now)s
                  and coalesce(job_tool <> all(%(skipped_tools)s::text[]), true)
                order by offer_at limit %(jobs)s) as oldest) as own
        order by job_rank limit %(jobs)s),
    turn as (
        insert into job_turns select %(release)s, agent from jobs order by job_rank desc limit 1
        on conflict (release) do update set last_agent = excluded.last_agent),
    unknown_writes as (
        update ledger set offer_at = %(now)s + least(1 + (%(now)s - created_at) / 10, 300)
        where reach_id in (
            select reach_id from ledger where release = %(release)s and offer_at <= %(now)s and status = 'unknown'
            order by offer_at limit 4 for update skip locked)
        returning body)
    (select body from jobs order by job_rank) union all select body from unknown_writes
"""
PURGE = """
    with purged as (
        delete from ledger where reach_id in (
            select reach_id from ledger old where closed_at < %s and not exists (
                select from ledger plan
                where plan.reach_id = split_part(old.reach_id, '.', 1) and plan.closed_at = 1e18)
            limit 5000)
        returning reach_id),
    purged_parts as (delete from saga_parts where reach_id = any(array(select reach_id from purged)))
    select from purged
"""
PURGE_BLOBS = "delete from blobs where id in (select id from blobs where created_at < to_timestamp(%s) limit 100)"


def parse_entries(rows: list[dict[str, Any]]) -> list[Entry]:
    """Parse `rows`, which must have ENTRY_COLUMNS if they include plans."""
    entries = [Entry.from_json(row["body"]) for row in rows]
    for entry, row in zip(entries, rows, strict=True):
        if saga_parts.has_parts(entry):
            saga_parts.attach_parts(entry, {name: saga_parts.parse_part(name, 0, body) for name, body in row["parts"]})
    return entries


async def fetch_entries(database: Database, reach_ids: list[str]) -> list[Entry]:
    query = f"select {ENTRY_COLUMNS} from ledger where reach_id = any(%s)"
    return parse_entries(await database.fetch_rows(query, [reach_ids]))


def is_in_scope(entry: Entry, scope: ServiceScope | None) -> bool:
    return scope is None or (bool(entry.services) and entry.services <= scope.services)


async def find_entry(database: Database, name: str, agents: list[str], *, scope: ServiceScope | None) -> Entry:
    """Return the entry in `scope` of one of `agents` whose reach_id, or else whose id, is `name`."""
    reach_ids = [name.replace("\0", ""), *(compute_reach_id(agent, name) for agent in agents)]
    entries = [
        entry
        for entry in await fetch_entries(database, reach_ids)
        if entry.call.agent in agents and is_in_scope(entry, scope)
    ]
    # Any agent can use any text as an id, or cancel it, and that must not hide another agent's call.
    matches = (
        [entry for entry in entries if entry.call.reach_id == name]
        or [entry for entry in entries if not entry.is_tombstone]
        or [entry for entry in entries if not REACH_ID.fullmatch(name)]
    )
    if not matches:
        raise NotFound(f"The ledger has no write, job or plan {name!r}.")
    if len(matches) > 1:
        choices = ", ".join(f"{entry.call.reach_id} ({entry.call.agent})" for entry in matches)
        raise InvalidInput(f"Several agents have used that id; name one of {choices}.")
    return matches[0]


async def list_entries(
    database: Database,
    limit: int,
    after: str | None = None,
    *,
    scope: ServiceScope | None,
    kind: str | None = None,
    status: str | None = None,
    agent: str | None = None,
) -> list[Entry]:
    """Return up to `limit` entries, newest first, that follow the one whose reach_id is `after`."""

    stored_statuses = STORED_PLAN_STATUSES if kind == "plan" else STORED_STATUSES

    def has_listed_status(entry: Entry) -> bool:
        return status not in stored_statuses or entry.get_listed_outcome().status == status

    filters = {
        "kind": kind,
        "agent": agent,
        "statuses": status and stored_statuses.get(status, [status]),
        "services": scope and list(scope.services),
    }
    return await _scan_entries(
        database, LIST_OPEN if status in NEVER_CLOSED else LIST, filters, has_listed_status, limit, after
    )


async def list_approvals(
    database: Database, limit: int, after: str | None, roles: list[str] | None, predicate: Callable[[Entry], bool]
) -> list[Entry]:
    """Like `list_entries`, for the entries that await an approver with `roles` (None: any) and match `predicate`."""
    return await _scan_entries(
        database, LIST_OPEN, {"statuses": ["awaiting_approval"], "roles": roles}, predicate, limit, after
    )


async def _scan_entries(
    database: Database,
    query: LiteralString,
    filters: dict[str, Any],
    predicate: Callable[[Entry], bool],
    limit: int,
    after: str | None,
) -> list[Entry]:
    batch_size = max(limit, MIN_LIST_BATCH)
    arguments = dict.fromkeys(("kind", "agent", "statuses", "roles", "services")) | filters | {"limit": batch_size}
    batch = await fetch_entries(database, [after.replace("\0", "")]) if after else []
    if after and not batch:
        raise InvalidInput(f"after must be the reach_id of a listed entry; the ledger has no {after!r}.")
    matches: list[Entry] = []
    while True:
        created_at, reach_id = (batch[-1].created_at, batch[-1].call.reach_id) if batch else (STILL_OPEN, "")
        batch = parse_entries(
            await database.fetch_rows(query, arguments | {"created_at": created_at, "reach_id": reach_id})
        )
        matches += filter(predicate, batch)
        if len(matches) >= limit or len(batch) < batch_size:
            return matches[:limit]


async def find_control_write(database: Database, entry: Entry, *, is_per_user: bool) -> Entry | None:
    """Return a successful write of the same tool as `entry`, which its reconcile hook must be able to find.

    An older one is preferred: finding it also shows that the backend has not yet expired its record of `entry`.
    With `is_per_user` it is the same user's, since another user's token may see records that this user's cannot.
    """
    assert entry.target
    user = get_identity_key(entry.call.identity) if is_per_user else None
    arguments = {"tool": entry.target.tool, "at": entry.created_at, "user": user}
    for query in (CONTROL_BEFORE, CONTROL_AFTER):
        if controls := parse_entries(await database.fetch_rows(query, arguments)):
            return controls[0]
    return None


async def fetch_timers(database: Database, until: float, limit: int) -> dict[str, float]:
    """Return the due time, by reach_id, of the earliest `limit` timers that are due by `until`."""
    query = "select reach_id, due_at from ledger where due_at <= %s order by due_at limit %s"
    return {row["reach_id"]: row["due_at"] for row in await database.fetch_rows(query, [until, limit])}


async def fetch_work(
    database: Database, release: str, now: float, max_jobs: int, skipped_tools: Sequence[str] = ()
) -> tuple[list[Entry], list[Entry]]:
    """Return up to `max_jobs` ready jobs of `release`, and its unknown writes that are due for a lookup.

    Jobs are taken round-robin by agent, oldest first.
    """
    arguments = {"release": release, "now": now, "jobs": max_jobs, "skipped_tools": list(skipped_tools)}
    entries = parse_entries(await database.fetch_rows(SELECT_WORK, arguments))
    return [entry for entry in entries if not entry.is_unknown], [entry for entry in entries if entry.is_unknown]


async def count_open_entries(database: Database, *, scope: ServiceScope | None) -> dict[str, int]:
    """Return the number of open entries in `scope`, by the value of the `status` column."""
    query = f"select status, count(*) from ledger where closed_at = 1e18 and {IN_SCOPE} group by status"
    rows = await database.fetch_rows(query, {"services": scope and list(scope.services)})
    return {row["status"]: row["count"] for row in rows}


async def count_dependent_entries(database: Database, release: str) -> int:
    """Return the number of open calls and plans that depend on `release`."""
    query = "select count(*) from ledger where closed_at = %s and %s = any(holds)"
    return int((await database.fetch_rows(query, [STILL_OPEN, release]))[0]["count"])


async def purge_closed_entries(database: Database, before: float) -> None:
    """Delete the entries that closed, and the blobs created, before `before`. An open plan keeps its steps."""
    while await database.execute(PURGE, [before]):
        pass
    while await database.execute(PURGE_BLOBS, [before]):
        pass
