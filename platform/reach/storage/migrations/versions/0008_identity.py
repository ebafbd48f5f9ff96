"""Calls, ledger entries and stored payloads get their verified user. No earlier row has one."""

from alembic import op

revision = "0008"
down_revision = "0007"

STATEMENTS = [
    "alter table calls add subject text, add email text",
    "create index calls_by_subject on calls (subject, at) where subject is not null",
    "create index calls_by_email on calls (email, at) where email is not null",
    "alter table ledger add identity_key text",
    "alter table blobs add identity_key text",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
