"""Deletes history that is older than `retention.history`."""

from psycopg import sql

from reach.storage.database import BULK_TIMEOUT_S, Database
from reach.storage.history.store import DAY_S

DELETE_BATCH_SIZE = 5000
# A delete skips the rows that a writer has locked, so that the two cannot deadlock. The next purge finds them.
DELETE_OLD_CALLS = """
    delete from calls where reach_id = any(array(
        select reach_id from calls where at < %s and overdue_at is null order by at limit %s for update skip locked
    ))
"""
DELETE_OLD_STATISTICS = """
    delete from call_statistics where (span_s, agent, at, tool) in (
        select span_s, agent, at, tool from call_statistics where at + span_s <= %s for update skip locked
    )
"""
EXCLUDE_WRITERS = "select pg_advisory_xact_lock(2, 1)"
SELECT_PARTITIONS = "select inhrelid::regclass::text as name from pg_inherits where inhparent = 'events'::regclass"
SELECT_OLDEST_OPEN = "select least(min(at), %s) as at from calls where overdue_at is not null"


async def purge_history(database: Database, cutoff: float) -> None:
    """Delete the ended calls and the statistics from before `cutoff`, and drop each day of events that expired.

    An open call and its events are kept until it ends.
    """
    deleted_count = DELETE_BATCH_SIZE
    while deleted_count == DELETE_BATCH_SIZE:
        async with database.transaction() as connection:
            deleted_count = (await connection.execute(DELETE_OLD_CALLS, (cutoff, DELETE_BATCH_SIZE))).rowcount
    async with database.transaction(BULK_TIMEOUT_S) as connection:
        await connection.execute(DELETE_OLD_STATISTICS, (cutoff,))
    [oldest_retained] = await database.fetch_rows(SELECT_OLDEST_OPEN, (cutoff,))
    for partition in await database.fetch_rows(SELECT_PARTITIONS):
        if (int(partition["name"].rpartition("_")[2]) + 1) * DAY_S <= oldest_retained["at"]:
            async with database.transaction() as connection:
                await connection.execute(EXCLUDE_WRITERS)
                # While the drop waits for a long query, such as a backup, it blocks all readers. The next purge
                # retries.
                await connection.execute("set local lock_timeout = '1s'")
                await connection.execute(sql.SQL("drop table if exists {}").format(sql.Identifier(partition["name"])))
