"""The audit log: who changed what, and which requests were refused."""

from collections.abc import AsyncIterator, Iterable
from typing import Any, Literal

from reach.domain.access.actor import Actor
from reach.domain.access.scope import ServiceScope
from reach.domain.history.filters import AuditFilters, format_time
from reach.protocol import json_codec
from reach.storage.database import BULK_TIMEOUT_S, Connection, Database

ANONYMOUS = "anonymous"
MAX_ID = 2**62
EXPORT_BATCH_SIZE = 500
INSERT_RECORD = """
    insert into audit (actor, actor_subject, action, subject, detail, outcome, services, reach_id)
    values (%s, %s, %s, %s, %s, %s, %s, %s)
"""
SELECT_RECORDS = """
    select id, extract(epoch from at)::float8 as at, actor, actor_subject, action, subject, outcome, services, reach_id,
        detail
    from audit
    where at >= to_timestamp(%(since)s) and at < to_timestamp(%(until)s) and id > %(after)s and id < %(before)s
        {conditions}
    order by id {direction} limit %(limit)s
"""
TRIM_ANONYMOUS = """
    delete from audit where actor = 'anonymous'
        and id <= (select id from audit where actor = 'anonymous' order by id desc offset %s limit 1)
"""


async def trim_anonymous_records(connection: Connection, max_count: int) -> None:
    """Delete all but the newest `max_count` records of unauthenticated requests. No other record is ever deleted."""
    await connection.execute(TRIM_ANONYMOUS, [max_count])


async def write_audit_record(
    connection: Connection,
    actor: Actor | str,
    action: str,
    subject: str,
    detail: Any = None,
    *,
    services: Iterable[str] = (),
    reach_id: str | None = None,
    outcome: Literal["done", "refused"] = "done",
) -> None:
    """Insert one record. A team sees it if it has all of `services`; without any, no team does.

    `reach_id` is the call that the action applied to. The key `reason` of `detail` is listed as the record's reason.
    """
    label, actor_subject = (actor, None) if isinstance(actor, str) else (actor.label, actor.subject)
    encoded_detail, service_names = json_codec.encode(detail).decode(), sorted(set(services)) or None
    await connection.execute(
        INSERT_RECORD,
        (label, actor_subject, action, subject.replace("\0", ""), encoded_detail, outcome, service_names, reach_id),
    )


async def _fetch_records(
    database: Database, filters: AuditFilters, scope: ServiceScope | None, direction: str, **bounds: int
) -> list[dict[str, Any]]:
    since, until = filters.period
    conditions = [
        "%(service)s = any(services)" if name == "service" else f"{name} = %({name})s" for name in filters.exact_matches
    ]
    if scope:
        conditions.append("services <@ %(scope)s::text[]")
    query = SELECT_RECORDS.format(conditions="".join(f" and {text}" for text in conditions), direction=direction)
    values = {"since": since, "until": until, "scope": scope and list(scope.services), "after": 0, "before": MAX_ID}
    async with database.connection(BULK_TIMEOUT_S) as connection:
        cursor = await connection.execute(query, values | filters.exact_matches | bounds, prepare=False)
        names = [column.name for column in cursor.description or ()]
        return [_parse_record(dict(zip(names, row, strict=True))) for row in await cursor.fetchall()]


def _parse_record(row: dict[str, Any]) -> dict[str, Any]:
    detail = row["detail"] and json_codec.decode(row["detail"])
    reason = detail.get("reason") if isinstance(detail, dict) else None
    return row | {"at": format_time(row["at"]), "detail": detail, "reason": reason}


async def list_audit(
    database: Database,
    filters: AuditFilters,
    limit: int = 50,
    before: int | None = None,
    *,
    scope: ServiceScope | None,
) -> list[dict[str, Any]]:
    """Return one page of records, newest first. `before` is the last id of the previous page."""
    return await _fetch_records(database, filters, scope, "desc", limit=limit, before=before or MAX_ID)


async def iter_audit_batches(
    database: Database, filters: AuditFilters, *, scope: ServiceScope | None
) -> AsyncIterator[list[dict[str, Any]]]:
    """Yield every matching record, oldest first. No connection is held between batches."""
    after = 0
    while batch := await _fetch_records(database, filters, scope, "asc", limit=EXPORT_BATCH_SIZE, after=after):
        yield batch
        after = batch[-1]["id"]
