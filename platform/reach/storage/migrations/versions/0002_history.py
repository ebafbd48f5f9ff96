"""History: the recorded log, one summary row for each call, and statistics."""

from alembic import op

revision = "0002"
down_revision = "0001"

# Times are seconds since the epoch, by the broker's clock. Bodies are bytes, because JSON may hold \u0000.
STATEMENTS = [
    """
    create table events (
        reach_id text collate "C" not null,
        at float8 not null,
        kind text not null,
        log_partition int4 not null,
        log_offset int8 not null,
        masked bool not null,
        body bytea not null
    ) partition by range (at)
    """,
    "create index events_by_call on events (reach_id)",
    "create index dead_letters_by_time on events (at) where kind = 'dead_letter'",
    """
    create table calls (
        reach_id text collate "C" primary key,
        at float8 not null,
        agent text collate "C" not null,
        id text not null,
        session text collate "C",
        tool text collate "C",
        version text,
        kind text,  -- Null for what is no call, such as a lookup.
        status text not null,
        code text,
        attempt int4 not null,
        duration_ms float8,
        result_at float8,
        never_started bool not null,
        work text,  -- The same for writes that ask for the same thing.
        overdue_at float8,
        expired float8[]  -- The deadlines that have been acted on.
    )
    """,
    "create index calls_by_time on calls (at)",
    "create index calls_by_agent on calls (agent, at)",
    "create index calls_by_tool on calls (tool, at)",
    "create index calls_by_session on calls (session, at) where session is not null",
    "create index calls_by_status on calls (status, at) where status <> 'ok'",
    "create index calls_open on calls (overdue_at) where overdue_at is not null",
    """
    create table call_statistics (
        span_s int4 not null,
        at float8 not null,
        tool text collate "C" not null,
        agent text collate "C" not null,
        calls int8 not null,
        successes int8 not null,
        latency int8[] not null,
        primary key (span_s, agent, at, tool)
    ) partition by list (span_s)
    """,
    # Finding the busiest tools reads every tool's sum over all agents, so those rows are kept together.
    *(
        statement
        for span_s in (60, 3600, 86400)
        for name in [f"call_statistics_{span_s}"]
        for statement in (
            f"create table {name} partition of call_statistics for values in ({span_s}) partition by list (agent)",
            f"create table {name}_all partition of {name} for values in (chr(10))",
            f"create table {name}_each partition of {name} default",
        )
    ),
    "create index call_statistics_by_tool on call_statistics (tool, at)",
    """
    create function lock_history(days int4[]) returns void language plpgsql as $$
    declare
        day int8;
    begin
        perform pg_advisory_xact_lock(2, 1);
        foreach day in array days loop
            if to_regclass('events_' || day) is null then
                execute 'create table events_' || day || ' partition of events for values from ('
                    || day * 86400 || ') to (' || (day + 1) * 86400 || ')';
            end if;
        end loop;
    end $$
    """,
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.execute(statement)


def downgrade() -> None:
    op.execute("drop function lock_history")
    op.execute("drop table call_statistics, calls, events")
