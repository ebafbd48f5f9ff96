"""Records that only the history needs are sent together, and keep the time of their transaction."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from reach.domain.history.events import parse_event
from reach.protocol.call import Command
from reach.protocol.messages import FROM_LEDGER, Message
from reach.storage.ledger.outbox import Outbox
from support.history_events import build_call
from support.ledger_simulation import SETTINGS


async def test_a_record_for_the_history_goes_with_the_next_other_record_or_after_the_linger():
    sent, has_sent = [], asyncio.Event()

    def publish_messages(messages):
        sent.extend(message.value for message in messages)
        has_sent.set()
        return Mock()

    def publish_row(value, header):
        outbox.publish_row(value.decode(), [Message("topic", b"", value, [(header, b"1")])])

    outbox = Outbox(None, SimpleNamespace(publish_messages=publish_messages))
    publish_row(b"step", FROM_LEDGER)
    assert sent == []
    publish_row(b"plan", "other")
    assert sent == [b"step", b"plan"]
    has_sent.clear()
    publish_row(b"last", FROM_LEDGER)
    await asyncio.wait_for(has_sent.wait(), 30)
    assert sent == [b"step", b"plan", b"last"]


@pytest.mark.parametrize(
    ("header", "expected_at"), [(b"99.980", 99.98), (b"1", 100), (b"101", 100), (b"nan", 100), (b"x", 100), (None, 100)]
)
def test_an_event_has_the_ledgers_time_only_if_that_is_just_before_the_append(header, expected_at):
    signer = SETTINGS.build_signer()
    message = signer.sign_command(Command(kind="answered", call=build_call("a")))
    headers = {**dict(message.headers), FROM_LEDGER: header}
    record = SimpleNamespace(
        topic=message.topic, partition=0, offset=0, value=message.value, headers=headers, appended_at=100
    )
    assert parse_event(record, signer).at == expected_at
