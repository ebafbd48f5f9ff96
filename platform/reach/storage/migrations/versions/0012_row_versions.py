"""Row versions for optimistic transactions, and a table for the parts of large sagas."""

from alembic import op

revision = "0012"
down_revision = "0011"

STATEMENTS = [
    "alter table ledger add version int8 not null default 1",
    """create table saga_parts (
        reach_id text collate "C", name text collate "C", version int8 not null, body text not null,
        primary key (reach_id, name))""",
    "alter table outbox set (toast_tuple_target = 8160)",
    """do $$ begin
        alter table outbox alter messages set storage extended, alter messages set compression lz4;
        alter table saga_parts alter body set compression lz4;
    exception when feature_not_supported then null;  -- A server that was built without it.
    end $$""",
    """create function read_ledger_rows(locks json, reach_ids json, join_keys json, since float8)
    returns table (version int8, body text) language plpgsql
    set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
    begin
        perform pg_advisory_xact_lock(2, each::int) from json_array_elements_text(locks) as each;
        return query
            select ledger.version, ledger.body from ledger
            where reach_id = any(array(select json_array_elements_text(reach_ids)))
            union all
            select identical.* from json_array_elements_text(join_keys) as requested, lateral (
                select ledger.version, ledger.body from ledger where join_key = requested and closed_at > since
                order by closed_at = 1e18 desc, status = 'ok' desc, closed_at desc limit 2) as identical;
    end $$""",
    # Two statements, so that the versions are read after the locks are taken. It never waits for a lock, because the
    # caller's decisions would be out of date afterwards. The version of a row that does not exist is 0.
    """create function verify_ledger_rows(locks json, versions json, join_keys json, since float8, max_revision int8)
    returns boolean language plpgsql strict
    set enable_seqscan = off set jit = off set plan_cache_mode = force_generic_plan as $$
    begin
        perform from json_array_elements_text(locks) as each where not pg_try_advisory_xact_lock(2, each::int);
        if found then
            return false;
        end if;
        return coalesce((select max(revision) from catalog), 0) <= max_revision
            and not exists (
                select from json_each_text(versions) as expected
                where value::int8 <> coalesce((select version from ledger where reach_id = expected.key), 0))
            and not exists (
                select from json_array_elements_text(join_keys) as requested, lateral (
                    select from ledger where join_key = requested and closed_at > since limit 1) as identical);
    end $$""",
    # An older hub or coordinator would change a row without changing its version. It treats this SQLSTATE as an
    # outage, so it changes nothing and its work waits for a new process.
    """create or replace function lock_ledger_rows(locks json, reach_ids json, join_keys json, since float8)
    returns table (body text) language plpgsql as $$
    begin
        raise object_not_in_prerequisite_state using message = 'The ledger was migrated; upgrade this process.';
    end $$""",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
