"""Stores firings, and publishes their intents.

A firing's row is both its deduplication key and its outbox. The intent is stored once, and signed by the platform each
time that it is published, so neither an edit nor a rotation of keys changes what a crash makes Reach publish again.
"""

import time
from collections.abc import Sequence
from typing import Any

from reach.domain.automation.firings import Firing
from reach.kafka.publisher import Publisher
from reach.protocol import json_codec, keys
from reach.protocol.messages import SENT_BY, Message, MessageSigner, build_event_message, derive_sender_key
from reach.runtime.intents import format_current_time
from reach.storage.database import BULK_TIMEOUT_S, Connection, Database

PUBLISH_BATCH_SIZE = 200
REPUBLISH_AFTER_S = 10
INSERT_FIRINGS = """
    insert into firings (id, cause, agent, reach_id, at, state, reason, is_call, content, traceparent, tracestate)
    select id, cause, agent, reach_id, at, state, reason, is_call, content, traceparent, tracestate
    from json_populate_recordset(null::firings, %s::text::json)
    on conflict (id) do nothing
"""
CLAIM_PENDING = """
    with claimed as (
        update firings set available_at = %(retry_at)s where id = any(array(
            select id from firings where state = 'pending' and available_at <= %(now)s
            order by sequence limit %(limit)s for update skip locked))
        returning sequence, id, cause, content, traceparent, tracestate)
    select * from claimed order by sequence
"""
MARK_SENT = "update firings set state = 'sent', content = null, sent_at = %s where id = any(%s)"
DELETE_EXPIRED = """
    delete from firings where id = any(array(
        select id from firings where stored_at < to_timestamp(%s) and state <> 'pending' limit 5000))
"""


async def insert_firings(connection: Connection, firings: Sequence[Firing]) -> None:
    """Store those of `firings` whose id is new, in order."""
    if firings:
        rows = [
            {**{name: getattr(firing, name) for name in Firing.__struct_fields__}, "reach_id": firing.reach_id}
            for firing in firings
        ]
        await connection.execute(INSERT_FIRINGS, [json_codec.encode(rows).decode()])


def _sign_intent(signer: MessageSigner, row: dict[str, Any]) -> Message:
    topic, cause = signer.topics.intents, row["cause"]
    value = json_codec.encode(json_codec.decode(row["content"]) | {"time": format_current_time()})
    signature = keys.sign_uncached(derive_sender_key(signer.keyring.platform_key, cause), topic, value)
    headers = {SENT_BY: cause, "traceparent": row["traceparent"], "tracestate": row["tracestate"]}
    extra_headers = [(name, text.encode()) for name, text in headers.items() if text]
    return build_event_message(b"reach.intent", topic, row["id"], value, signature, None, *extra_headers)


async def publish_pending_intents(database: Database, signer: MessageSigner, publisher: Publisher) -> None:
    """Publish the intents of all pending firings. Blocks while Kafka is down, and another process may repeat them."""
    while True:
        now = time.time()
        parameters = {"now": now, "retry_at": now + REPUBLISH_AFTER_S, "limit": PUBLISH_BATCH_SIZE}
        if not (rows := await database.fetch_rows(CLAIM_PENDING, parameters)):
            return
        await publisher.publish_messages([_sign_intent(signer, row) for row in rows])
        await database.execute(MARK_SENT, [time.time(), [row["id"] for row in rows]])


async def purge_firings(database: Database, retention_s: float) -> None:
    """Delete the firings older than `retention_s`, and the counters of past windows."""
    now = time.time()
    while await database.execute(DELETE_EXPIRED, [now - retention_s]):
        pass
    await database.execute("delete from event_counters where expires_at < %s", [now], BULK_TIMEOUT_S)
