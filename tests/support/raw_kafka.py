"""An agent that uses no Reach code: only confluent-kafka and the standard library."""

import hmac
import json
from datetime import UTC, datetime

from confluent_kafka import OFFSET_BEGINNING, Consumer, Producer, TopicPartition

from support.waiting import wait_until


class RawTopicReader:
    def __init__(self, kafka, topic, partitions=1):
        self.records = []
        options = {"group.id": "unused", "enable.auto.commit": False, "log_level": 0, "socket.timeout.ms": 5000}
        self._consumer = Consumer({"bootstrap.servers": kafka, **options})
        self._consumer.assign([TopicPartition(topic, index, OFFSET_BEGINNING) for index in range(partitions)])

    def wait_for_record(self, predicate, timeout_s=40):
        """Return the first (value, record) whose value satisfies `predicate`, waiting up to `timeout_s` for it."""

        def find_or_poll():
            match = next((pair for pair in self.records if predicate(pair[0])), None)
            if not match:
                self.records += self.poll_records(100)
            return match

        return wait_until(find_or_poll, timeout_s, 0, describe=lambda: [value for value, _ in self.records[-5:]])

    def poll_records(self, max_count):
        """Return up to `max_count` new (value, record) pairs, without adding them to `records`."""
        return [
            (json.loads(record.value()), record)
            for record in self._consumer.consume(max_count, 0.05)
            if not record.error()
        ]

    def close(self):
        self._consumer.close()


class RawAgent:
    def __init__(self, platform, name, key, **config):
        self.name, self.key, self.topic = name, key, platform.topics.intents
        kafka = platform.env["REACH_KAFKA"]
        self.producer = Producer({"bootstrap.servers": kafka, "message.max.bytes": 3_000_000, **config})
        self.results = RawTopicReader(kafka, platform.topics.get_results_topic(name))
        self.dead_letters = RawTopicReader(kafka, platform.topics.dead_letters)

    def encode_intent(self, call_id, **fields):
        return json.dumps({"id": call_id, "agent": self.name, "time": datetime.now(UTC).isoformat(), **fields}).encode()

    def compute_signature(self, value, key=None):
        return hmac.new((key or self.key).encode(), self.topic.encode() + b"\n" + value, "sha256").hexdigest()

    def produce_intent(self, value, headers=None):
        """Produce `value` to partition 0, so that records are adjacent, and return its offset."""
        offsets = []
        headers = [("reach-signature", self.compute_signature(value))] if headers is None else headers
        self.producer.produce(
            self.topic, value, b"k", 0, lambda _, record: offsets.append(record.offset()), headers=headers
        )
        assert self.producer.flush(20) == 0
        return offsets[0]

    def wait_for_final_result(self, call_id):
        return self.results.wait_for_record(lambda result: result["id"] == call_id and result["final"])[0]

    def wait_for_dead_letter(self, offset):
        position = (self.topic, 0, offset)
        return self.dead_letters.wait_for_record(
            lambda letter: (letter["topic"], letter["partition"], letter["offset"]) == position
        )[0]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.results.close()
        self.dead_letters.close()
