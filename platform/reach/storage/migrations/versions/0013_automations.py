"""The state of schedules and triggers."""

from alembic import op

revision = "0013"
down_revision = "0012"

# Times are seconds since the epoch.
STATEMENTS = [
    """create table firings (
        id text collate "C" primary key, sequence int8 generated always as identity, cause text collate "C" not null,
        agent text not null, reach_id text collate "C" not null, at float8 not null,
        stored_at timestamptz not null default now(), state text not null, reason text, is_call bool not null,
        content text, traceparent text, tracestate text, available_at float8 not null default 0, sent_at float8,
        lease text, delivery_count int4 not null default 0)""",
    "create index on firings (cause, sequence)",
    "create index on firings (stored_at)",
    "create index on firings (sequence) where state = 'pending'",
    "create index on firings (agent, sequence) where state = 'waiting'",
    "create index on firings (cause, state) where state in ('held', 'waiting')",
    """create table schedule_states (
        name text collate "C" primary key, revision int8 not null, definition text not null, next_tick int8,
        check_at float8, last_run_id text collate "C")""",
    "create index on schedule_states (check_at)",
    "create table trigger_states (name text primary key, error text)",
    'create table event_counters (key text collate "C" primary key, count int8 not null, expires_at float8 not null)',
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
