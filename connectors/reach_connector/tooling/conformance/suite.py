"""The conformance checks. Each record is sent to every partition, so that every serving replica receives it."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Literal

from aiokafka.errors import KafkaError

from reach.kafka.admin import create_topics
from reach.kafka.publisher import Publisher
from reach.kafka.topic_reader import TopicReader
from reach.protocol import json_codec, keys
from reach.protocol.errors import Forbidden, InvalidInput, Unavailable
from reach.runtime.hub_client import HubClient
from reach.runtime.settings import ConnectionSettings
from reach_connector.tooling.conformance import trials
from reach_connector.tooling.conformance.target import UNKNOWN_TOOL_ID, count_replicas, find_target_service
from reach_connector.tooling.conformance.trials import Headers, Trial, TrialFactory

# Applies to each reply: a rate-limited connector may need far longer for all of them.
REPLY_TIMEOUT_S = 10.0
QUIET_PERIOD_S = 1.0
TTL_S = 300.0
OTHER_VERSION = "0.0.0-verify"


@dataclass(frozen=True)
class ConformanceResult:
    check: str
    result: Literal["passed", "failed", "skipped"]
    detail: str | None = None


def _build_result(name: str, faults: Iterable[str | None]) -> ConformanceResult:
    fault = next(filter(None, faults), None)
    return ConformanceResult(name, "failed" if fault else "passed", fault)


class TrialClient:
    """Sends trials and collects their replies by call id."""

    def __init__(self, factory: TrialFactory, producer: Any, partitions: list[int]) -> None:
        self.factory = factory
        self.partitions = partitions
        self.replied_ids: set[str] = set()
        self.final_replies: dict[str, tuple[Any, dict[str, Any]]] = {}
        self._producer = producer
        self._reply_received = asyncio.Event()

    def on_record(self, record: Any) -> None:
        with suppress(ValueError, TypeError, KeyError, AttributeError):
            reply = json_codec.decode(record.value)
            self.replied_ids.add(reply["id"])
            if reply.get("status") != "running":
                self.final_replies.setdefault(reply["id"], (record, reply))
            self._reply_received.set()

    async def send_record(self, value: bytes | None, headers: Headers, partition: int) -> None:
        await self._producer.send_and_wait(self.factory.topic, value, b"verify", partition, headers=headers)

    async def send_trials(self, trials_to_send: list[Trial]) -> list[Trial]:
        """Send `trials_to_send` round-robin over the partitions, and return those that get no final reply."""
        for index, trial in enumerate(trials_to_send):
            await self.send_record(trial.value, trial.headers, self.partitions[index % len(self.partitions)])
        timeout_s = REPLY_TIMEOUT_S + max(trial.read.spec.timeout_s or 0 for trial in trials_to_send)
        while unanswered := [trial for trial in trials_to_send if trial.invocation.call.id not in self.final_replies]:
            self._reply_received.clear()
            try:
                await asyncio.wait_for(self._reply_received.wait(), timeout_s)
            except TimeoutError:
                break
        return unanswered


def _build_forbidden_trials(factory: TrialFactory, now: float) -> dict[str, dict[str, Trial]]:
    """Return the trials that a connector must not run, by check name and then by description."""

    def build_trial(ttl_s: float = TTL_S, **changes: Any) -> Trial:
        return factory.build_trial(factory.target_service.reads[0], now, ttl_s, **changes)

    def sign_trial(original: Trial, signer: TrialFactory = factory, **options: str) -> Trial:
        return replace(original, headers=signer.build_headers(original.value, **options))

    unsigned, changed = build_trial(), build_trial()
    return {
        "ignores a bad signature": {
            "signed with another key": sign_trial(build_trial(), replace(factory, key="another")),
            "signed for another topic": sign_trial(build_trial(), topic=f"other.{factory.topic}"),
            "with no signature": replace(unsigned, headers=unsigned.headers[1:]),
            "changed after signing": replace(changed, value=changed.value + b" "),
        },
        "ignores another version": {
            "for another version": build_trial(service_version=OTHER_VERSION),
            "whose header alone had its version": sign_trial(build_trial(service_version=OTHER_VERSION)),
        },
        "ignores an expired call": {"a minute past its deadline": build_trial(-60)},
        "runs no write without a claim": {
            "whose claim the hub refuses": build_trial(claim=True),
            "marked as a write": build_trial(effect="write", repeatable=False),
        },
    }


async def _run_checks(client: TrialClient) -> list[ConformanceResult]:
    factory, partitions = client.factory, client.partitions
    reads = factory.target_service.reads

    def build_valid_trials(count: int) -> list[Trial]:
        return [factory.build_trial(reads[index % len(reads)], time.time(), TTL_S) for index in range(count)]

    def describe_unanswered(unanswered: list[Trial], suffix: str = "") -> list[str]:
        return [f"no reply to {trial.invocation.target.tool} on {factory.reply_to}{suffix}" for trial in unanswered]

    started_at, read_trials = time.monotonic(), build_valid_trials(max(len(partitions), len(reads)))
    checks = [_build_result("answers a read", describe_unanswered(await client.send_trials(read_trials)))]
    if checks[0].result == "failed":
        return checks  # A connector that never replies would pass the remaining checks.
    elapsed_s = time.monotonic() - started_at
    replies = [(trial, *client.final_replies[trial.invocation.call.id]) for trial in read_trials]
    checks += [
        _build_result("signs its result", (trials.find_signature_fault(trial, record) for trial, record, _ in replies)),
        _build_result("names the call", (trials.find_correlation_fault(trial, record) for trial, record, _ in replies)),
        ConformanceResult(
            "fits returns", "skipped", "no read has a probe or sample parameters; name one with --tool and --params"
        )
        if reads[0].spec.tool_id == UNKNOWN_TOOL_ID
        else _build_result("fits returns", (trials.find_payload_fault(trial, reply) for trial, _, reply in replies)),
    ]
    forbidden: dict[str, list[tuple[str, Trial]]] = {}
    for partition in partitions:
        for name, trials_by_case in _build_forbidden_trials(factory, time.time()).items():
            forbidden.setdefault(name, []).extend(trials_by_case.items())
            for trial in trials_by_case.values():
                await client.send_record(trial.value, trial.headers, partition)
        for value, headers in factory.build_malformed_records():
            await client.send_record(value, headers, partition)
    # A reply to these proves that all earlier records in their partitions have been read.
    unanswered = await client.send_trials(build_valid_trials(len(partitions)))
    checks.append(
        _build_result("survives garbage", describe_unanswered(unanswered, " after records that are not invocations"))
    )
    await asyncio.sleep(QUIET_PERIOD_S + elapsed_s)
    for name, cases in forbidden.items():
        faults = [
            f"it answered a call {case}" for case, trial in cases if trial.invocation.call.id in client.replied_ids
        ]
        checks.append(
            _build_result(name, [*faults, "inconclusive, since the connector stopped replying" if unanswered else None])
        )
    return checks


async def verify_connector(
    settings: ConnectionSettings,
    key: str,
    version: str | None = None,
    tool_id: str | None = None,
    params: Any = None,
    reply_topic: str | None = None,
) -> list[ConformanceResult]:
    """Run the checks against the running workers of the service that `key` belongs to. Only reads are called.

    Raises a ReachError if the checks cannot run.
    """
    identity = keys.parse_identity(key)
    if identity.kind != "connector":
        raise Forbidden(f"REACH_KEY must be the connector's own key, not that of the {identity.kind} {identity.name}.")
    topic = settings.topics.get_invocations_topic(identity.name)
    scratch_topic = settings.topics.get_verify_topic(identity.name)
    if reply_topic and reply_topic != scratch_topic and reply_topic.startswith(settings.topics.prefix):
        raise InvalidInput(f"{reply_topic} is one of Reach's own topics; name a scratch topic.")
    async with AsyncExitStack() as stack:
        hub, publisher = HubClient(settings, key), Publisher(settings)
        stack.push_async_callback(hub.close)
        stack.push_async_callback(publisher.close)
        target_service = await find_target_service(hub, version, tool_id, params)
        if not (replica_count := await count_replicas(hub, target_service, REPLY_TIMEOUT_S)):
            detail = (
                f"the hub receives no heartbeat from {target_service.service}@{target_service.version}; is it running?"
            )
            return [_build_result("sends heartbeats", [detail])]
        if reply_topic is None:
            await create_topics(settings, [scratch_topic], partitions=1, retention_s=3600)
        factory = TrialFactory(target_service, key, topic, reply_topic or scratch_topic)
        try:
            producer = await publisher.connect()
            client = TrialClient(factory, producer, sorted(await producer.partitions_for(topic)))
            reply_reader = TopicReader(settings, factory.reply_to, client.on_record)
            await reply_reader.start()
            stack.push_async_callback(reply_reader.stop)
            return [
                ConformanceResult("sends heartbeats", "passed", f"replicas: {replica_count}"),
                *await _run_checks(client),
            ]
        except KafkaError as error:
            raise Unavailable(f"Kafka at {settings.kafka} rejects records for {topic}: {error!r}") from None
