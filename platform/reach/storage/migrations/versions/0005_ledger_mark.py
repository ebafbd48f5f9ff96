"""The watermark, which is also published to Kafka and reveals a restored database."""

from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.execute("create table ledger_mark (mark bigint not null, raised_at timestamptz not null)")
    op.execute("insert into ledger_mark values (0, 'epoch')")
