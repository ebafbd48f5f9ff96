"""Selects the checks from the settings, and runs them in order."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from aiokafka.errors import KafkaError

from reach.operations.doctor import kafka
from reach.operations.doctor.findings import DoctorFinding
from reach.operations.doctor.hub import check_hub
from reach.operations.doctor.topics import check_topics
from reach.operations.doctor.variables import check_variables
from reach.protocol.errors import ReachError, Unauthenticated
from reach.protocol.keys import parse_identity
from reach.settings import Settings

CHECK_TIMEOUT_S = 45


async def run_checks(endpoint: str | None = None) -> list[DoctorFinding]:
    """Return the findings of every check that applies. `endpoint` overrides a connector's backend address."""
    findings = list(check_variables())
    try:
        settings = Settings.load()
    except ReachError as error:
        return [
            *findings,
            DoctorFinding("fault", "settings", error.message, "Correct it, and run `reach doctor` again."),
        ]
    is_platform = settings.secret or settings.postgres or settings.redis
    findings += await _collect_findings("hub", check_hub(settings, endpoint))
    findings += await _collect_findings(
        "kafka", _check_as_platform(settings) if is_platform else _check_as_client(settings)
    )
    # Deduplicate: a missing secret fails several checks with the same message.
    return list({finding.detail: finding for finding in findings}.values())


async def _collect_findings(check: str, findings: AsyncIterator[DoctorFinding]) -> list[DoctorFinding]:
    """Collect `findings`. If they raise or exceed CHECK_TIMEOUT_S, append a fault named `check`."""
    collected = []
    try:
        async with asyncio.timeout(CHECK_TIMEOUT_S):
            async for finding in findings:
                collected.append(finding)
    except (ReachError, KafkaError, OSError, ValueError) as error:
        reason = error.message if isinstance(error, ReachError) else f"The check could not finish: {error!r}"
        collected.append(DoctorFinding("fault", check, reason))
    return collected


def _has_no_fault(findings: list[DoctorFinding]) -> bool:
    return all(finding.status != "fault" for finding in findings)


async def _check_as_client(settings: Settings) -> AsyncIterator[DoctorFinding]:
    topics, kind, name = settings.topics, "", ""
    if settings.key:
        with suppress(Unauthenticated):  # `check_hub` reports a malformed key.
            kind, name, _ = parse_identity(settings.get_required("key").strip())
    if kind != "connector" and "kafka" not in settings.model_fields_set:
        yield DoctorFinding("skipped", "kafka", "REACH_KAFKA is not set, and calls over HTTP do not need it.")
        return
    connection = await kafka.check_connection(settings)
    for finding in connection:
        yield finding
    topics_by_kind = {
        "agent": [topics.intents, topics.get_results_topic(name)],
        "connector": [topics.get_invocations_topic(name), topics.steps],
    }
    if _has_no_fault(connection) and kind in topics_by_kind:
        async for finding in check_topics(settings, topics_by_kind[kind], is_platform=False):
            yield finding


async def _check_as_platform(settings: Settings) -> AsyncIterator[DoctorFinding]:
    from reach.operations.doctor import storage
    from reach.operations.doctor.redis import check_redis
    from reach.storage.migrations.migrate import list_expected_topics

    postgres, redis, connection = await asyncio.gather(
        _collect_findings("postgres", storage.check_postgres(settings)),
        _collect_findings("redis", check_redis(settings)),
        _collect_findings("kafka", _check_kafka_connection(settings)),
    )
    for finding in (*postgres, *redis, *connection):
        yield finding
    if not _has_no_fault(connection):
        return
    topics = settings.topics
    has_tables = any(finding.check == "migrations" and finding.status != "fault" for finding in postgres)
    names = await asyncio.to_thread(list_expected_topics, settings) if has_tables else [topics.intents, topics.catalog]
    for check, findings in (
        ("topics", check_topics(settings, names, is_platform=True)),
        ("workers", kafka.check_workers(settings)),
        ("catalog", storage.check_catalog(settings, has_tables=has_tables)),
        *([("ledger", storage.check_mark(settings))] if has_tables else []),
    ):
        for finding in await _collect_findings(check, findings):
            yield finding


async def _check_kafka_connection(settings: Settings) -> AsyncIterator[DoctorFinding]:
    for finding in await kafka.check_connection(settings):
        yield finding
