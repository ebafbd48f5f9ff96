"""Round-robin scheduling of a release's jobs among agents."""

from alembic import op

revision = "0003"
down_revision = "0002"

STATEMENTS = [
    "create table job_turns (release text primary key, last_agent text not null)",
    "create index ledger_jobs on ledger (release, agent, offer_at) where status = 'queued' and offer_at is not null",
    "create index ledger_doubts on ledger (release, offer_at) where status = 'unknown' and offer_at is not null",
    # With this index, the planner could scan all of one agent's jobs to find another's.
    "drop index ledger_release_status_offer_at_idx",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
