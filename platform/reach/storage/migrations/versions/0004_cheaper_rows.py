"""Reduces the cost of each write: cached query plans, and no pglz compression."""

from alembic import op

revision = "0004"
down_revision = "0003"

STATEMENTS = [
    "alter function open_ledger set plan_cache_mode = force_generic_plan",
    "alter table outbox alter messages set storage external",  # Its rows are deleted within a second.
    "alter table ledger set (toast_tuple_target = 8160)",
    """do $$ begin
        alter table ledger alter body set compression lz4;
        alter table events alter body set compression lz4;
        alter table blobs alter content set compression lz4;
    exception when feature_not_supported then null;  -- A server that was built without it.
    end $$""",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
