"""Users' encrypted backend tokens, the OAuth clients that they belong to, and consent links."""

from alembic import op

revision = "0009"
down_revision = "0008"

STATEMENTS = [
    """create table grant_clients (
        service text not null, id text not null, public_key text not null, scope text not null, authorization_url text,
        seen_at timestamptz not null default now(), primary key (service, id))""",
    # `tokens` and `input_token` are JWEs for the connector's key.
    """create table grants (
        id text collate "C" primary key, service text not null, client text not null, agent text not null,
        identity_key text not null, subject text not null, email text, version bigint not null default 0,
        tokens text, tokens_expire_at timestamptz, renew_at timestamptz,
        input_token text, input_digest text not null, input_expires_at timestamptz not null,
        lease_nonce text, lease_expires_at timestamptz, granted_at timestamptz not null default now(),
        revoked_at timestamptz)""",
    "create index on grants (identity_key)",
    "create index on grants (service, client) where input_token is not null",
    "create index on grants (service, client, renew_at) where renew_at is not null",
    "create index on grants (service, revoked_at) where revoked_at is not null",
    """create table consent_links (
        id text primary key, service text not null, client text not null, agent text not null,
        identity_key text not null, expires_at timestamptz not null,
        subject text, email text, state text unique, code_challenge text,
        unique (service, client, agent, identity_key))""",
    """create table token_revocations (
        id text primary key default md5(gen_random_uuid()::text), service text not null, client text not null,
        grant_id text not null, tokens text not null, created_at timestamptz not null default now(),
        retry_at timestamptz not null default now())""",
]


def upgrade() -> None:
    for statement in STATEMENTS:
        op.get_bind().exec_driver_sql(statement)
