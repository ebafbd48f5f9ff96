"""The ledger's job offer and purge queries, on a table with a long queue."""

import time

import psycopg
import pytest

from reach.storage.database import Database
from reach.storage.ledger import queries
from reach.storage.migrations.migrate import migrate_tables
from support.platform import create_unique_name

ENQUEUE_JOBS = """
    insert into ledger (reach_id, agent, kind, status, release, holds, created_at, closed_at, offer_at, body)
    select %(agent)s || n, %(agent)s, 'job', 'queued', 'erp@1.0.0', '{}', 0, 1e18, %(at)s + n, json_build_object(
        'state', 'queued', 'created_at', 0, 'call', json_build_object(
            'reach_id', %(agent)s || n, 'id', n::text, 'agent', %(agent)s::text, 'key_id', 'k', 'digest', 'd',
            'received_at', 0, 'routed_at', 0, 'deadline', 0, 'traceparent', ''))
    from generate_series(1, %(count)s) as n
"""
NOW = 1e6


@pytest.fixture
async def ledger(services):
    """A ledger without workers, in which the agent `flood` has queued 10,000 jobs before any other agent."""
    name, server = create_unique_name("jobs"), services.env["REACH_POSTGRES"]
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"create database {name}")
    migrate_tables(url := psycopg.conninfo.make_conninfo(server, dbname=name))
    async with Database(url) as database:
        for agent, count, at in (("flood", 10_000, 0), ("ann", 2, 20_000), ("zoe", 1, 30_000), ("later", 5, NOW)):
            await database.execute(ENQUEUE_JOBS, {"agent": agent, "count": count, "at": at})
        yield database


async def take_offered_jobs(ledger, jobs):
    taken = [entry.call.reach_id for entry in (await queries.fetch_work(ledger, "erp@1.0.0", NOW, jobs))[0]]
    await ledger.execute("update ledger set status = 'running', offer_at = null where reach_id = any(%s)", [taken])
    return taken


def count_rows_read(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return own * (plan.get("Relation Name") == "ledger") + sum(map(count_rows_read, plan.get("Plans", ())))


async def test_job_offers_are_round_robin_and_do_not_scan_the_queue(ledger):
    for _ in ("without statistics", "with them"):
        parameters = {"release": "erp@1.0.0", "now": NOW, "jobs": 3, "skipped_tools": []}
        [row] = await ledger.fetch_rows("explain (analyze, format json) " + queries.SELECT_WORK, parameters)
        assert count_rows_read(row["QUERY PLAN"][0]["Plan"]) < 50, row
        await ledger.execute("analyze ledger")
    await ledger.execute("delete from job_turns")
    assert await take_offered_jobs(ledger, 0) == []
    assert [await take_offered_jobs(ledger, 1) for _ in range(4)] == [["ann1"], ["flood1"], ["zoe1"], ["ann2"]]
    await ledger.execute(ENQUEUE_JOBS, {"agent": "bob", "count": 2, "at": 40_000})
    assert await take_offered_jobs(ledger, 5) == ["bob1", "flood2", "bob2", "flood3", "flood4"]


async def test_purge_keeps_the_steps_of_retained_entries(ledger):
    """A plan can stay open for longer than the retention, and its finished steps are needed until it ends."""
    await ledger.execute("update ledger set closed_at = 10 where agent = 'ann'")
    await ledger.execute("update ledger set reach_id = 'zoe1.step' where reach_id = 'ann1'")
    await ledger.execute("update ledger set closed_at = %s where reach_id = 'later1'", [time.time()])
    await ledger.execute("insert into blobs values ('old', 'ann', to_timestamp(10), ''), ('new', 'ann', now(), '')")
    await queries.purge_closed_entries(ledger, time.time() - 3600)
    kept = {row["reach_id"] for row in await ledger.fetch_rows("select reach_id from ledger where agent <> 'flood'")}
    assert kept == {"zoe1", "zoe1.step", *(f"later{n}" for n in range(1, 6))}
    assert await ledger.fetch_rows("select id from blobs") == [{"id": "new"}]
