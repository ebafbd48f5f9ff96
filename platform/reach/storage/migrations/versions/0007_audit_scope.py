"""Audit records get an outcome, the provider's subject of their actor, their services and their call."""

from alembic import op

revision = "0007"
down_revision = "0006"

STATEMENTS = [
    """alter table audit
        add actor_subject text, add outcome text not null default 'done', add services text[], add reach_id text""",
    """update audit set
        reach_id = subject,
        services = (
            select array_agg(distinct split_part(held, '@', 1)) from ledger, unnest(holds) as held
            where ledger.reach_id = audit.subject collate "C")
    where action in ('approve', 'reject', 'cancel', 'settle', 'plan.retry', 'plan.resolve')""",
    """update audit set services = array[split_part(subject, '@', 1)]
    where action in ('register', 'publish', 'rollback', 'retire', 'retired', 'connector.add')""",
    "create index audit_by_call on audit (reach_id) where reach_id is not null",
    "create index audit_decisions on audit (at) where action in ('approve', 'reject')",
    "create index audit_anonymous on audit (id) where actor = 'anonymous'",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
