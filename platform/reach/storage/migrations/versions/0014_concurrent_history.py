"""Lets recorders write concurrently: a revision for each call replaces the writers' lock."""

from alembic import op

revision = "0014"
down_revision = "0013"

STATEMENTS = [
    "alter table calls add revision int4 not null default 1",
    # The shared lock keeps a partition from being dropped. `events` is locked before any row of `calls`, so that a
    # writer that creates a partition never waits for one that waits for it.
    """
    create function prepare_event_partitions(days int4[]) returns void language plpgsql as $$
    declare
        day int8;
    begin
        perform pg_advisory_xact_lock_shared(2, 1);
        foreach day in array days loop
            if to_regclass('events_' || day) is null then
                lock table only events in access exclusive mode;
                execute 'create table if not exists events_' || day || ' partition of events for values from ('
                    || day * 86400 || ') to (' || (day + 1) * 86400 || ')';
            end if;
        end loop;
        lock table only events in row exclusive mode;
    end $$
    """,
    # An older recorder would overwrite summaries without checking their revision. It treats this SQLSTATE as an outage,
    # so its records wait for a new process.
    """create or replace function lock_history(days int4[]) returns void language plpgsql as $$
    begin
        raise object_not_in_prerequisite_state using message = 'The history was migrated; upgrade this process.';
    end $$""",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
