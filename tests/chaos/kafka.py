"""Inspects Kafka through confluent-kafka, independently of Reach's client. Any query may raise KafkaException."""

from contextlib import closing

from confluent_kafka import OFFSET_BEGINNING, Consumer, ConsumerGroupState, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic, OffsetSpec

from support.waiting import wait_until

REQUEST_TIMEOUT_S = 5
# Such a producer retries indefinitely, so every record is eventually acknowledged.
RETRYING_PRODUCER_CONFIG = {
    "enable.idempotence": True,
    "message.timeout.ms": 0,
    "request.timeout.ms": 5000,
    "socket.timeout.ms": 5000,
    "log_level": 0,
}


def wait_for_kafka(query, timeout_s=120):
    """Return the first truthy result of `query`, retrying on KafkaException during elections and restarts."""

    def try_query():
        try:
            return query()
        except KafkaException:
            return None

    return wait_until(try_query, timeout_s, interval_s=0.25)


class KafkaInspector:
    def __init__(self, addresses):
        timeouts = {"reconnect.backoff.max.ms": 500, "socket.timeout.ms": REQUEST_TIMEOUT_S * 1000}
        self._config = {"bootstrap.servers": addresses, "log_level": 0, **timeouts}
        self._admin = AdminClient(self._config)

    def _open_consumer(self, group):
        """Return a consumer that never joins `group`. The admin client's offset calls are unsafe if a broker hangs."""
        return closing(Consumer({**self._config, "group.id": group, "enable.auto.commit": False}))

    def _list_topics(self):
        return self._admin.list_topics(timeout=REQUEST_TIMEOUT_S).topics

    def create_topic(self, name):
        topic = NewTopic(name, num_partitions=4, replication_factor=3, config={"min.insync.replicas": "2"})
        self._admin.create_topics([topic])[name].result()

    def list_partitions(self, topics):
        metadata = self._list_topics()
        return [TopicPartition(topic, number) for topic in topics for number in metadata[topic].partitions]

    def is_in_sync(self):
        return all(
            len(partition.isrs) == 3
            for topic in self._list_topics().values()
            for partition in topic.partitions.values()
        )

    def get_replication(self):
        """Return (minimum replica count, min.insync.replicas) by topic."""
        topics = self._list_topics()
        configs = self._admin.describe_configs([ConfigResource("topic", name) for name in topics])
        return {
            resource.name: (
                min(len(partition.replicas) for partition in topics[resource.name].partitions.values()),
                int(config.result()["min.insync.replicas"].value),
            )
            for resource, config in configs.items()
        }

    def get_end_offsets(self, topics):
        latest = {partition: OffsetSpec.latest() for partition in self.list_partitions(topics)}
        offsets = self._admin.list_offsets(latest, request_timeout=REQUEST_TIMEOUT_S)
        return {(partition.topic, partition.partition): end.result().offset for partition, end in offsets.items()}

    def get_committed_offsets(self, group, topics):
        with self._open_consumer(group) as consumer:
            offsets = consumer.committed(self.list_partitions(topics), REQUEST_TIMEOUT_S)
        return {(partition.topic, partition.partition): partition.offset for partition in offsets}

    def get_lag(self, group, topics):
        committed = self.get_committed_offsets(group, topics)
        return sum(
            max(end - max(committed[partition], 0), 0) for partition, end in self.get_end_offsets(topics).items()
        )

    def count_assigned_members(self, group):
        described = self._admin.describe_consumer_groups([group], request_timeout=REQUEST_TIMEOUT_S)[group].result()
        is_stable = described.state == ConsumerGroupState.STABLE
        return sum(bool(member.assignment.topic_partitions) for member in described.members) if is_stable else 0

    def rewind_group(self, group, topics):
        """Commit offset 0 for `group` on `topics`, and return True if it took effect. Kafka refuses while it has
        members.
        """
        starts = [TopicPartition(partition.topic, partition.partition, 0) for partition in self.list_partitions(topics)]
        with self._open_consumer(group) as consumer:
            consumer.commit(offsets=starts, asynchronous=False)
        return set(self.get_committed_offsets(group, topics).values()) == {0}

    def read_all_topics(self):
        """Yield the keys, headers and values of every record, in batches of up to 5,000 records."""
        end_offsets = wait_for_kafka(
            lambda: self.get_end_offsets([name for name in self._list_topics() if not name.startswith("__")])
        )
        unread = {partition for partition, end in end_offsets.items() if end}
        with self._open_consumer("reader") as consumer:
            consumer.assign([TopicPartition(*partition, OFFSET_BEGINNING) for partition in unread])
            while unread:
                records = consumer.consume(5000, 1)
                for record in records:
                    if record.offset() + 1 >= end_offsets[record.topic(), record.partition()]:
                        unread.discard((record.topic(), record.partition()))
                yield b"\n".join(
                    b"%a %a %b" % (record.key(), record.headers(), record.value() or b"") for record in records
                )
