"""The use of each budget, by period and `per` value."""

from alembic import op

revision = "0011"
down_revision = "0010"

STATEMENTS = [
    # `used` has no index and the pages have free space, so that updating a contended counter touches no index.
    """create table budget_use (
        key text collate "C" primary key, counter_id text not null, period_end float8 not null, label text,
        used numeric not null) with (fillfactor = 70)""",
    "create index on budget_use (period_end, counter_id)",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
