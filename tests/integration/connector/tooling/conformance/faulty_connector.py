"""A connector that violates the protocol.

`careless` runs every invocation, `sloppy` sends invalid results, and `brittle` exits on a malformed record.
"""

import json
import os
import sys
import time
import urllib.request

from confluent_kafka import Consumer, Producer

from reach.protocol import keys
from reach.protocol.call import Invocation
from reach.protocol.errors import Malformed
from reach.protocol.messages import build_result_message
from reach.protocol.result import Outcome
from reach.protocol.structs import encode
from reach.protocol.topics import Topics

fault, version = sys.argv[1:]
key, topics = os.environ["REACH_KEY"], Topics(os.environ["REACH_ENVIRONMENT"])
_, service, key_id = keys.parse_identity(key)
kafka = {"bootstrap.servers": os.environ["REACH_KAFKA"]}
producer = Producer(kafka)
consumer = Consumer(
    {**kafka, "group.id": topics.get_connector_group_id(service, version), "auto.offset.reset": "earliest"}
)
consumer.subscribe([topics.get_invocations_topic(service)])
beat_at = 0

while True:
    if time.monotonic() > beat_at + 1:
        beat = json.dumps({"worker": fault, "version": version, "holding": 1}).encode()
        url = os.environ["REACH_URL"] + "/connector/heartbeat"
        urllib.request.urlopen(urllib.request.Request(url, beat, {"Authorization": f"Bearer {key}"})).close()
        beat_at = time.monotonic()
    if (record := consumer.poll(0.2)) is None:
        continue
    headers = dict(record.headers() or ())
    try:
        invocation = Invocation.from_json(record.value() or b"")
    except Malformed:
        if fault == "brittle" and headers.get("reach-version") == version.encode():
            raise
        continue
    call, target = invocation.call, invocation.target
    is_signed = keys.verify_signature(keys.sign(key, record.topic(), record.value()), headers.get("reach-signature"))
    is_plain_read = target.effect == "read" and not invocation.claim
    is_due = target.service_version == version and time.time() < call.deadline
    if fault != "careless" and not (is_signed and is_plain_read and is_due):
        continue
    print("ran", target.tool, flush=True)
    result_key = keys.seal_result_key(key, invocation.sealed_keys[key_id], invocation.seal_context)
    result = call.build_result(Outcome(status="ok", payload={"code": "A-1"}))
    if fault == "sloppy":
        result_key, result.digest, result.payload = result_key.lstrip("0"), "", {"code": 1}
    message = build_result_message(invocation.reply_to, call, encode(result), result_key)
    producer.produce(message.topic, message.value, message.key, headers=message.headers)
    producer.flush()
