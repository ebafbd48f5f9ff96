"""Ledger entries of writes get their session, and those that may be in effect get the time that orders an undo."""

from alembic import op

revision = "0010"
down_revision = "0009"

STATEMENTS = [
    "alter table ledger add session text, add effect_at float8",
    # PostgreSQL's JSON operators reject the escapes of NUL and of unpaired surrogates, which parameters may hold.
    r"""with parsed as materialized (
        select reach_id, regexp_replace(body, '\\u(0000|d[89a-f][0-9a-f]{2})', '\\u0020', 'gi')::json as entry
        from ledger where strpos(body, '"session":') > 0 and strpos(body, '"effect":"write"') > 0)
    update ledger set session = entry #>> '{call,session}', effect_at = case
        when kind <> 'plan' and entry #>> '{call,session}' is not null
            and (status in ('ok', 'unknown') or status = 'canceled' and entry #>> '{outcome,started}' is null)
        then created_at end
    from parsed
    where ledger.reach_id = parsed.reach_id and coalesce(entry ->> 'is_compensation', 'false') = 'false'
        and (entry #>> '{target,effect}' = 'write' or kind = 'plan')""",
    # Only a write that has ended is indexed, so a write costs one index entry and not one for each of its states.
    "create index ledger_sessions on ledger (session, agent, effect_at) where effect_at is not null",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
