"""The catalog, the ledger and the workers.

JSON is kept as text, since jsonb cannot hold every string that an agent may send.
"""

from alembic import op

revision = "0001"
down_revision = None

STATEMENTS = [
    "create table catalog (key text primary key, revision bigint not null, item text)",
    "create index on catalog (revision)",
    """create table audit (
        id bigserial primary key, at timestamptz not null default now(),
        actor text not null, action text not null, subject text not null, detail text)""",
    # Times are seconds since the epoch. closed_at is 1e18 while an entry is open, so that one range finds both.
    """create table ledger (
        reach_id text collate "C" primary key, agent text not null, kind text not null, status text not null,
        release text, holds text[] not null, join_key text collate "C", created_at float8 not null,
        closed_at float8 not null, due_at float8, offer_at float8, body text not null)""",
    "create index on ledger (closed_at)",
    "create index on ledger (kind, created_at)",
    "create index on ledger (due_at) where due_at is not null",
    "create index on ledger (release, status, offer_at) where offer_at is not null",
    "create index on ledger (join_key, closed_at) where join_key is not null",
    # Two statements, so that the rows are read after the locks are taken. Index scans are forced, because PostgreSQL
    # caches the plan that it made while the table was small.
    """create function open_ledger(locks json, reach_ids json, join_keys json, since float8)
    returns table (body text) language plpgsql set enable_seqscan = off set jit = off as $$
    begin
        perform pg_advisory_xact_lock(2, each::int) from json_array_elements_text(locks) as each;
        return query
            select ledger.body from ledger where reach_id = any(array(select json_array_elements_text(reach_ids)))
            union all
            select alike.body from json_array_elements_text(join_keys) as wanted, lateral (
                select ledger.body from ledger where join_key = wanted and closed_at > since
                order by closed_at desc limit 2) as alike;
    end $$""",
    "create table outbox (id text primary key, due_at float8 not null, messages bytea not null)",
    """create table blobs (
        id text primary key, agent text not null, created_at timestamptz not null default now(),
        content bytea not null)""",
    """create table webhooks (
        id text primary key, body text not null, tries int not null default 0,
        due_at timestamptz not null default now())""",
    """create table workers (
        service text not null, id text not null, version text not null, held int not null, faults text not null,
        calls int not null, errors int not null, joined_at timestamptz not null default now(),
        seen_at timestamptz not null default now(), primary key (service, id))""",
    "create table hub_pulse (since timestamptz not null, seen_at timestamptz not null)",
    "insert into hub_pulse values (now(), now())",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
