"""Canonical join keys, and columns to filter approvals and jobs and to find the control of a reconcile hook."""

from alembic import op

from reach.domain.ledger.entry import Entry

revision = "0006"
down_revision = "0005"

STATEMENTS = [
    "alter table ledger add required_roles text[], add job_tool text, add control_tool text",
    "create index ledger_controls on ledger (control_tool, closed_at) where control_tool is not null",
    # Open writes come first and successes next, so that later failures cannot hide the write to join.
    """create function lock_ledger_rows(locks json, reach_ids json, join_keys json, since float8)
    returns table (body text) language plpgsql
    set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
    begin
        perform pg_advisory_xact_lock(2, each::int) from json_array_elements_text(locks) as each;
        return query
            select ledger.body from ledger where reach_id = any(array(select json_array_elements_text(reach_ids)))
            union all
            select identical.body from json_array_elements_text(join_keys) as requested, lateral (
                select ledger.body from ledger where join_key = requested and closed_at > since
                order by closed_at = 1e18 desc, status = 'ok' desc, closed_at desc limit 2) as identical;
    end $$""",
    # An older hub or coordinator would miss the new join keys and repeat a write. It treats this SQLSTATE as an
    # outage, so it changes nothing and its work waits for a new process.
    """create or replace function open_ledger(locks json, reach_ids json, join_keys json, since float8)
    returns table (body text) language plpgsql as $$
    begin
        raise object_not_in_prerequisite_state using message = 'The ledger was migrated; upgrade this process.';
    end $$""",
]
OPEN_CALLS = """
    select reach_id, body from ledger where closed_at = 1e18 and strpos(reach_id, '.') = 0 and reach_id > %s
    order by reach_id limit 500
"""
SET_JOIN_KEYS = """
    update ledger set join_key = updated.join_key from unnest(%s::text[], %s::text[]) as updated (reach_id, join_key)
    where ledger.reach_id = updated.reach_id collate "C"
"""


def upgrade() -> None:
    connection = op.get_bind()
    for statement in STATEMENTS:
        connection.exec_driver_sql(statement)
    reach_ids = [""]
    while rows := connection.exec_driver_sql(OPEN_CALLS, (reach_ids[-1],)).all():
        reach_ids = [row.reach_id for row in rows]
        connection.exec_driver_sql(SET_JOIN_KEYS, (reach_ids, [Entry.from_json(row.body).join_key for row in rows]))
