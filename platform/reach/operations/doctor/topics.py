"""Checks of Kafka topics: existence, replication and settings."""

from collections.abc import AsyncIterator, Callable, Iterator
from typing import Any

from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from reach.kafka.admin import open_admin
from reach.operations.doctor.findings import DoctorFinding, format_names
from reach.protocol import limits
from reach.settings import DAY_S, Settings


async def check_topics(settings: Settings, names: list[str], *, is_platform: bool) -> AsyncIterator[DoctorFinding]:
    """Check that the topics in `names` exist and are replicated. With `is_platform`, also check their settings."""
    async with open_admin(settings) as admin:
        # Describing topics by name would auto-create them, with the wrong settings, on a broker that allows it.
        visible = {topic["topic"]: topic for topic in await admin.describe_topics()}
        broker_count = len((await admin.describe_cluster())["brokers"])
        present = [visible[name] for name in names if name in visible]
        faults = list(_check_missing_topics(settings, names, visible, is_platform))
        faults += _check_replication(present, broker_count)
        if is_platform and present:
            configs = await _fetch_topic_configs(admin, [topic["topic"] for topic in present])
            faults += _check_topic_configs(settings, configs)
    for finding in faults or [DoctorFinding("ok", "topics", f"All {len(names)} topics passed the checks.")]:
        yield finding


def _check_missing_topics(
    settings: Settings, names: list[str], visible: dict[str, Any], is_platform: bool
) -> Iterator[DoctorFinding]:
    if not (missing := [name for name in names if name not in visible]):
        return
    fix = "Run `reach migrate`." if is_platform else "Check REACH_ENVIRONMENT, and have `reach migrate` run."
    if settings.has_kafka_login:
        fix += " A topic also looks missing to a user without its ACLs: see `reach key kafka-users`."
    suffix = missing[0].removeprefix(settings.topics.prefix)
    other_prefixes = [
        name.removesuffix(f"reach.{suffix}") for name in visible if f".{name}".endswith(f".reach.{suffix}")
    ]
    if other_prefixes and len(missing) == len(names):
        environments = format_names([repr(prefix.removesuffix(".")) for prefix in sorted(other_prefixes)])
        mismatch = f"REACH_ENVIRONMENT is {settings.environment!r}, and this cluster holds {environments}."
        fix = f"{mismatch} If it is correct: {fix}"
    yield DoctorFinding("fault", "topics", f"Kafka has no topic {format_names(missing)}.", fix)


def _check_replication(topics: list[dict[str, Any]], broker_count: int) -> Iterator[DoctorFinding]:
    def select_topics(predicate: Callable[[dict[str, Any]], bool]) -> list[str]:
        return [topic["topic"] for topic in topics if any(map(predicate, topic["partitions"]))]

    if offline := select_topics(lambda partition: partition["leader"] < 0):
        yield DoctorFinding(
            "fault", "replicas", f"Partitions of {format_names(offline)} have no leader.", "Start their brokers."
        )
    if under_replicated := select_topics(lambda partition: len(partition["isr"]) < len(partition["replicas"])):
        fix = "Start the broker that is down, or let it catch up, before you stop another."
        yield DoctorFinding(
            "warning", "replicas", f"Partitions of {format_names(under_replicated)} are under-replicated.", fix
        )
    minimum = min(broker_count, 3)
    if names := select_topics(lambda partition: len(partition["replicas"]) < minimum):
        detail = f"There are {broker_count} brokers, but {format_names(names)} have fewer than {minimum} replicas."
        yield DoctorFinding("warning", "replicas", detail, "Add replicas with kafka-reassign-partitions.sh.")


async def _fetch_topic_configs(admin: Any, names: list[str]) -> dict[str, dict[str, str]]:
    replies = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name) for name in names])
    return {
        name: {entry[0]: entry[1] for entry in entries}
        for reply in replies
        for code, _, _, name, entries in reply.resources
        if not code
    }


def _check_topic_configs(settings: Settings, configs: dict[str, dict[str, str]]) -> Iterator[DoctorFinding]:
    if not configs:
        yield DoctorFinding("skipped", "topics", "This Kafka user may not read the topics' settings.")
    topics_by_problem: dict[tuple[Any, str, str], list[str]] = {}
    for name, config in configs.items():
        for problem in _find_config_problems(settings, name, config):
            topics_by_problem.setdefault(problem, []).append(name)
    for (status, impact, remedy), names in topics_by_problem.items():
        fix = f"For each: kafka-configs.sh --alter --topic NAME --add-config {remedy}"
        yield DoctorFinding(status, "topics", f"{format_names(names)}: {impact}.", fix)


def _find_config_problems(settings: Settings, name: str, config: dict[str, str]) -> Iterator[tuple[str, str, str]]:
    """Yield (status, impact, corrected setting) for each problem in the `config` of the topic `name`."""
    if config["message.timestamp.type"] != "LogAppendTime":
        yield "fault", "senders set the time from which deadlines count", "message.timestamp.type=LogAppendTime"
    if int(config["max.message.bytes"]) < limits.RECORD_BYTES:
        yield "fault", "large records are refused", f"max.message.bytes={limits.RECORD_BYTES + 2**20}"
    if name == settings.topics.catalog:
        if config["cleanup.policy"] != "compact":
            yield "fault", "rules, keys and tools will be deleted with age", "cleanup.policy=compact"
        return
    if config["cleanup.policy"] != "delete":
        yield "fault", "compaction drops records of calls", "cleanup.policy=delete"
    retention = settings.retention
    retention_s, remedy = int(config["retention.ms"]) / 1000, f"retention.ms={retention.topics * 1000:.0f}"
    segment_s = int(config["segment.ms"]) / 1000
    if retention_s < 0 or retention_s + segment_s + limits.SIGNATURE_WINDOW_S + limits.MAX_TTL_S > retention.ledger:
        yield "fault", "records outlast retention.ledger, so a redelivered write could run twice", remedy
    elif retention_s < retention.topics:
        impact = f"records are kept {retention_s / DAY_S:.3g} days, less than the retention.topics that a restore needs"
        yield "warning", impact, remedy
    if int(config["retention.bytes"]) >= 0:
        yield "warning", "records are deleted by size, perhaps unread", "retention.bytes=-1"
