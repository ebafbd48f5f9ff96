"""Checks of Kafka: connectivity and login, advertised listeners, and consumer groups."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Any

from aiokafka import errors as kafka_errors
from aiokafka.admin import AIOKafkaAdminClient

from reach.kafka.admin import open_admin
from reach.kafka.compat import get_bootstrap_brokers, parse_addresses
from reach.kafka.login_errors import find_login_error
from reach.operations.doctor.findings import DoctorFinding
from reach.operations.doctor.network import check_reachable, get_connection_error
from reach.runtime.tasks import close_quietly
from reach.settings import Settings

LOGIN_TIMEOUT_S = 6.0
ADDRESS_PATTERN = r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d{1,5})?"
IMPACT_BY_ROLE = {
    "router": "no call is answered",
    "coordinator": "jobs, plans and approvals make no progress",
    "recorder": "nothing is traced, and unanswered calls never time out",
}


async def check_connection(settings: Settings) -> list[DoctorFinding]:
    """Check the bootstrap addresses, the login and the advertised listeners. After a fault, skip other Kafka checks."""
    if not all(re.fullmatch(ADDRESS_PATTERN, address.strip()) for address in settings.kafka.split(",")):
        return [DoctorFinding("fault", "kafka", "REACH_KAFKA cannot be parsed.", "Write it like one:9092,two:9092.")]
    addresses = parse_addresses(settings.kafka)
    results = await asyncio.gather(
        *(check_reachable("kafka", "Kafka", host, port, "REACH_KAFKA") for host, port in addresses)
    )
    unreachable_findings = [finding for finding in results if finding]
    if len(unreachable_findings) == len(addresses):
        return unreachable_findings
    if login_error := await find_login_error(settings):
        cause, _, fix = login_error.message.partition(". ")
        return [DoctorFinding("fault", "kafka", f"{cause}.", fix)]
    if (brokers := await _fetch_advertised_brokers(settings)) is None:
        tls, sasl = "on" if settings.kafka_tls else "off", settings.sasl_mechanism or "off"
        detail = f"{settings.kafka} accepts connections, but sends no Kafka response (TLS {tls}, SASL {sasl})."
        fix = "Check the port, REACH_KAFKA_SCRAM and REACH_KAFKA_TLS, or REACH_KAFKA_MECHANISM for another login."
        return [DoctorFinding("fault", "kafka", detail, fix)]
    findings = [finding._replace(status="warning") for finding in unreachable_findings]
    if settings.sasl_mechanism in ("PLAIN", "OAUTHBEARER") and not settings.kafka_tls:
        detail = f"The {settings.sasl_mechanism} login is sent unencrypted."
        findings.append(DoctorFinding("warning", "kafka", detail, "Use a TLS listener, and unset REACH_KAFKA_TLS."))
    elif settings.has_kafka_login:
        detail = f"Kafka accepts the {settings.sasl_mechanism or 'client certificate'} login."
        findings.append(DoctorFinding("ok", "kafka", detail))
    reasons = await asyncio.gather(*(get_connection_error(broker.host, broker.port) for broker in brokers))
    for broker, reason in zip(brokers, reasons, strict=True):
        if reason:
            detail = (
                f"Kafka answers at {settings.kafka}, but advertises {broker.host}:{broker.port} "
                f"(broker {broker.nodeId}), and {reason}."
            )
            fix = (
                "Set that broker's advertised.listeners to an address that works from here, "
                "or put in REACH_KAFKA the port of the listener that is meant for this network."
            )
            findings.append(DoctorFinding("fault", "listeners", detail, fix))
    if not any(reasons):
        findings.append(
            DoctorFinding("ok", "kafka", f"All {len(brokers)} broker(s) answer at the addresses they advertise.")
        )
    return findings


async def _fetch_advertised_brokers(settings: Settings) -> list[Any] | None:
    """Return the brokers in the bootstrap response, or None if there is no response.

    It sends no further request, which would go to the advertised addresses and hang if they are wrong.
    """
    admin = AIOKafkaAdminClient(**settings.build_kafka_options())
    try:
        await asyncio.wait_for(admin.start(), LOGIN_TIMEOUT_S * len(settings.kafka.split(",")))
        return get_bootstrap_brokers(admin)
    except kafka_errors.KafkaError, OSError:
        return None
    finally:
        await close_quietly(admin.close())


async def check_workers(settings: Settings) -> AsyncIterator[DoctorFinding]:
    """Check that the consumer group of each platform process has a member."""
    async with open_admin(settings) as admin:
        for role, impact in IMPACT_BY_ROLE.items():
            group = settings.topics.get_group_id(role)
            # A cluster on which no group has ever formed has no coordinator to describe one.
            group_exists = any(name == group for name, *_ in await admin.list_consumer_groups())
            member_count = len((await admin.describe_consumer_groups([group]))[0].groups[0][5]) if group_exists else 0
            if member_count:
                yield DoctorFinding("ok", role, f"{member_count} {role}(s) are running.")
            else:
                fix = f"Start `reach {role}`. If one runs, read its log, and compare REACH_ENVIRONMENT with this one."
                yield DoctorFinding("fault", role, f"No {role} is running, so {impact}.", fix)
