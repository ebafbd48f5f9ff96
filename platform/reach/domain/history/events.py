"""History events: Kafka records that have been verified and parsed."""

import hashlib
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import NamedTuple, Protocol

from pydantic import ValidationError

from reach.protocol.call import Command, DeadLetter, Invocation
from reach.protocol.errors import Malformed, ReachError, describe_validation_error
from reach.protocol.messages import FROM_LEDGER, SIGNATURE, MessageSigner
from reach.protocol.result import Result, decode_result

MAX_LEDGER_DELAY_S = 1.0
EventContent = Invocation | Command | Result | DeadLetter
EventPosition = tuple[float, int, int, str]
REQUEST_KINDS = ("invocation", "command")
PARSERS: dict[str, Callable[[bytes], EventContent]] = {
    "invocation": Invocation.from_json,
    "command": Command.from_json,
    "result": decode_result,
    "progress": decode_result,
    "dead_letter": DeadLetter.model_validate_json,
}


class InvalidRecordError(ReachError):
    """The record is malformed, or its signature is invalid."""


class LogRecord(Protocol):
    topic: str
    partition: int
    offset: int
    value: bytes
    headers: dict[str, bytes | None]
    appended_at: float


class HistoryEvent(NamedTuple):
    """The fields before `content` are the columns of the `events` table, in order."""

    reach_id: str  # For a dead letter, the id of the letter.
    at: float
    kind: str
    partition: int
    offset: int
    masked: bool  # True if sensitive values were removed, as in an export.
    body: bytes
    content: EventContent

    @property
    def position(self) -> EventPosition:
        return get_position(self)


# Orders a call's events and identifies redeliveries. The offset alone is not enough: a broker can reuse it after a
# power failure.
get_position: Callable[[HistoryEvent], EventPosition] = itemgetter(
    *map(HistoryEvent._fields.index, ("at", "offset", "partition", "kind"))
)


def parse_stored_event(
    reach_id: str, at: float, kind: str, partition: int, offset: int, masked: bool, body: bytes
) -> HistoryEvent:
    return HistoryEvent(reach_id, at, kind, partition, offset, masked, body, PARSERS[kind](body))


def parse_event(record: LogRecord, signer: MessageSigner) -> HistoryEvent:
    """Verify and parse `record`. Raise InvalidRecordError if it is malformed or its signature is invalid."""
    try:
        reach_id, kind, content = _verify_content(record.topic, record.value, record.headers, signer)
    except (ValidationError, Malformed) as error:
        raise InvalidRecordError(
            f"The value cannot be read: {describe_validation_error(error)}", code="malformed"
        ) from None
    at = _get_ledger_time(record) if FROM_LEDGER in record.headers else record.appended_at
    return HistoryEvent(reach_id, at, kind, record.partition, record.offset, False, record.value, content)


def _get_ledger_time(record: LogRecord) -> float:
    """Return the time in the FROM_LEDGER header, which is not signed; or the append time if that is not close."""
    try:
        at = float(record.headers[FROM_LEDGER] or b"")
    except ValueError:
        return record.appended_at
    return at if 0 <= record.appended_at - at <= MAX_LEDGER_DELAY_S else record.appended_at


def _verify_content(
    topic: str, value: bytes, headers: Mapping[str, bytes | None], signer: MessageSigner
) -> tuple[str, str, EventContent]:
    topics = signer.topics
    if topics.is_results_topic(topic):
        result = decode_result(value)
        if not signer.is_authentic(topic, value, headers, result):
            raise InvalidRecordError("The result is not signed with its call's key.", code="bad_signature")
        return result.reach_id, "result" if result.final else "progress", result
    if topic == topics.dead_letters:
        letter = DeadLetter.model_validate_json(value)
        origin = (letter.source, letter.topic, letter.partition, letter.offset, letter.size, letter.signature)
        return "dl-" + hashlib.sha256(repr(origin).encode()).hexdigest()[:16], "dead_letter", letter
    if not signer.keyring.is_signed_by_platform(topic, value, headers.get(SIGNATURE)):
        raise InvalidRecordError("The record is not signed with the platform's key.", code="bad_signature")
    if topic == topics.commands:
        command = Command.from_json(value)
        return command.call.reach_id, "command", command
    invocation = Invocation.from_json(value)
    return invocation.call.reach_id, "invocation", invocation
