"""Platform-only checks: PostgreSQL, and whether PostgreSQL and Kafka belong to the same installation."""

import time
from collections.abc import AsyncIterator
from pathlib import Path

import psycopg
from aiokafka import AIOKafkaProducer
from alembic.script import ScriptDirectory
from psycopg.conninfo import conninfo_to_dict

from reach.operations.doctor.findings import UNTRUSTED_CERTIFICATE_FIX, DoctorFinding, check_clock_skew
from reach.operations.doctor.network import check_reachable
from reach.operations.recovery.catalog import read_published_catalog
from reach.protocol.structs import encode
from reach.runtime.tasks import close_quietly
from reach.settings import Settings
from reach.storage import migrations
from reach.storage.catalog.follower import CatalogRecord
from reach.storage.data_loss import watermark
from reach.storage.database import Connection

PASSWORD_ENCODING_HINT = "Percent-encode any of @ : / # in the password."
RECOVERY_FIX = (
    "If the database was restored, stop the platform and run `reach recover`. "
    "If not, REACH_POSTGRES names another installation's database."
)
SERVER_STATE_QUERY = """
    select extract(epoch from clock_timestamp())::float8, current_setting('transaction_read_only') = 'on',
        'off' in (current_setting('fsync'), current_setting('synchronous_commit')),
        (select count(*) from pg_stat_activity where datname is not null), current_setting('max_connections')::int,
        to_regclass('alembic_version') is not null, pg_backend_pid()
"""
FIX_BY_ERROR_TEXT = {
    "certificate": UNTRUSTED_CERTIFICATE_FIX,
    "password": "Correct the user or password in REACH_POSTGRES.",
    "authentication failed": "Correct the user or password in REACH_POSTGRES.",
    "no such database": "Add it to the pooler's [databases], or correct its name in REACH_POSTGRES.",
    "does not exist": "Create it, or correct its name in REACH_POSTGRES.",
    "pg_hba": "Allow this machine in pg_hba.conf, or add ?sslmode=verify-full to REACH_POSTGRES.",
}


async def _connect_postgres(settings: Settings) -> Connection:
    return await psycopg.AsyncConnection.connect(settings.get_required("postgres"), connect_timeout=5, autocommit=True)


async def check_postgres(settings: Settings) -> AsyncIterator[DoctorFinding]:
    try:
        address = conninfo_to_dict(settings.get_required("postgres"))
    except psycopg.ProgrammingError:  # Its message would quote the password.
        address = {}
    # An unescaped @ or / makes part of the password parse as the host or database name, which must not be shown.
    if not address or "@" in f"{address.get('host')}{address.get('dbname')}":
        fix = f"Write postgresql://USER:PASSWORD@HOST/NAME. {PASSWORD_ENCODING_HINT}"
        yield DoctorFinding("fault", "postgres", "REACH_POSTGRES cannot be parsed.", fix)
        return
    host, port = str(address.get("host") or "/"), str(address.get("port") or 5432)
    is_one_server = not host.startswith("/") and "," not in host and port.isdigit()
    if is_one_server and (fault := await check_reachable("postgres", "PostgreSQL", host, int(port), "REACH_POSTGRES")):
        yield fault
        return
    try:
        connection = await _connect_postgres(settings)
    except psycopg.Error as error:
        reason = str(error).splitlines()[0].rpartition("FATAL:")[2]
        fix = next(
            (fix for error_text, fix in FIX_BY_ERROR_TEXT.items() if error_text in reason), "Check REACH_POSTGRES."
        )
        yield DoctorFinding("fault", "postgres", f"PostgreSQL refuses the connection: {reason.strip()}.", fix)
        return
    async with connection:
        requested_at = time.time()
        [(now, is_read_only, is_not_durable, connection_count, max_connections, has_tables, backend_pid)] = await (
            await connection.execute(SERVER_STATE_QUERY)
        ).fetchall()
        yield DoctorFinding("ok", "postgres", "PostgreSQL accepts the login.")
        yield check_clock_skew("PostgreSQL", requested_at, time.time(), now)
        if backend_pid != connection.info.backend_pid:
            yield DoctorFinding("ok", "postgres", "A connection pooler is in use, so statements are not prepared.")
        if is_read_only:
            yield DoctorFinding("fault", "postgres", "PostgreSQL is read-only.", "Point REACH_POSTGRES at the primary.")
        if is_not_durable:
            detail = "A crash can lose commits, and a write whose claim is lost can run twice."
            yield DoctorFinding("fault", "postgres", detail, "Turn fsync and synchronous_commit on.")
        if connection_count > 0.8 * max_connections:
            detail = f"{connection_count} of {max_connections} connections are in use."
            yield DoctorFinding("warning", "postgres", detail, "Raise max_connections.")
        rows = (
            await (await connection.execute("select version_num from alembic_version")).fetchall() if has_tables else []
        )
        yield _check_migration(rows[0][0] if rows else None)


def _check_migration(applied: str | None) -> DoctorFinding:
    revisions = [script.revision for script in ScriptDirectory(Path(migrations.__file__).parent).walk_revisions()]
    if applied == revisions[0]:
        return DoctorFinding("ok", "migrations", f"The tables are at migration {applied}.")
    if applied and applied not in revisions:
        detail = f"The tables are at migration {applied}, which a newer Reach made."
        return DoctorFinding("warning", "migrations", detail, "Upgrade this installation.")
    detail = f"The tables are at migration {applied}, not {revisions[0]}." if applied else "The database has no tables."
    return DoctorFinding("fault", "migrations", detail, "Run `reach migrate`.")


async def check_catalog(settings: Settings, *, has_tables: bool) -> AsyncIterator[DoctorFinding]:
    records, unverified = await read_published_catalog(settings)
    if unverified and not records:
        fix = "Use the installation's own secret. During a rotation, name the other one in REACH_OTHER_SECRETS."
        yield DoctorFinding("fault", "secret", "REACH_SECRET is not the secret that signed the catalog.", fix)
        return
    yield DoctorFinding(
        "ok", "secret", "REACH_SECRET signed the catalog." if records else "The catalog is still empty."
    )
    if records:
        yield await _check_broker_clock(settings)
    if not has_tables:
        return
    kafka_revision = max((record.revision for record in records.values()), default=0)
    async with await _connect_postgres(settings) as connection:
        [(postgres_revision,)] = await (
            await connection.execute("select coalesce(max(revision), 0) from catalog")
        ).fetchall()
    if postgres_revision < kafka_revision:
        detail = f"Kafka holds catalog revision {kafka_revision}, and PostgreSQL only {postgres_revision}."
        yield DoctorFinding("fault", "catalog", f"{detail} Writes could run twice.", RECOVERY_FIX)
    elif postgres_revision > kafka_revision:
        detail = f"PostgreSQL holds catalog revision {postgres_revision}, and Kafka only {kafka_revision}."
        yield DoctorFinding("warning", "catalog", detail, "A running hub publishes the rest within seconds.")


async def check_mark(settings: Settings) -> AsyncIterator[DoctorFinding]:
    kafka_mark = await watermark.read_from_kafka(settings)
    async with await _connect_postgres(settings) as connection:
        is_behind = await watermark.read_from_postgres(connection) < kafka_mark
    if is_behind:
        yield DoctorFinding(
            "fault", "ledger", "PostgreSQL has lost commits, so hubs and coordinators refuse it.", RECOVERY_FIX
        )
    else:
        yield DoctorFinding("ok", "ledger", "PostgreSQL is not behind Kafka.")


async def _check_broker_clock(settings: Settings) -> DoctorFinding:
    """Check the broker's clock by the append time of a probe record, since Kafka has no API for its time.

    Readers ignore revision 0, and compaction keeps only one such record.
    """
    record = encode(CatalogRecord(key="doctor", revision=0))
    message = settings.build_signer().sign_event(b"reach.catalog", settings.topics.catalog, "doctor", record)
    producer = AIOKafkaProducer(**settings.build_kafka_options(), acks="all")
    try:
        await producer.start()
        requested_at = time.time()
        metadata = await producer.send_and_wait(message.topic, message.value, message.key, headers=message.headers)
        return check_clock_skew("Kafka", requested_at, time.time(), metadata.timestamp / 1000)
    finally:
        await close_quietly(producer.stop())
