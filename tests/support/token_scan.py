"""Searches everything that a platform has written for tokens: topics, logs, the replay export and PostgreSQL."""

import base64
import re
from collections import Counter

import psycopg
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition
from psycopg import sql

from support.waiting import wait_until

# Any JWT counts, so that a token that the test never saw, such as a refreshed one, is found too.
JWT = re.compile(rb"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{16,}")
BASE64 = re.compile(rb"[A-Za-z0-9+/]{100,}={0,2}")
SELECT_COLUMNS = """
    select table_name, column_name, data_type from information_schema.columns
    where table_schema = current_schema() order by 1, 2
"""


def iter_topic_contents(platform):
    options = {"group.id": "unused", "enable.auto.commit": False, "enable.partition.eof": True, "fetch.wait.max.ms": 10}
    consumer = Consumer({"bootstrap.servers": platform.env["REACH_KAFKA"], **options})
    try:
        unread = {
            (name, index)
            for name, topic in consumer.list_topics(timeout=30).topics.items()
            if name.startswith(platform.topics.prefix)
            for index in topic.partitions
        }
        consumer.assign([TopicPartition(name, index, OFFSET_BEGINNING) for name, index in unread])
        records = []

        def read_to_end():
            for record in consumer.consume(1000, 0.05):
                if not record.error():
                    records.append(record)
                elif record.error().code() == KafkaError._PARTITION_EOF:
                    unread.discard((record.topic(), record.partition()))
            return not unread

        wait_until(read_to_end, 60, 0, describe=lambda: unread)
    finally:
        consumer.close()
    for record in records:
        parts = [record.key(), record.value(), *(value for _, value in record.headers() or ())]
        yield f"topic {record.topic().removeprefix(platform.topics.prefix)}", b"\n".join(filter(None, parts))


def iter_log_contents(platform):
    for path in sorted((platform.stack.directory / "logs").glob("*.log")):
        yield f"log {path.stem}", path.read_bytes()


def iter_export_contents(platform):
    yield "export", platform.run_cli("replay", "export").stdout.encode()


def iter_column_contents(platform):
    with psycopg.connect(platform.env["REACH_POSTGRES"]) as connection:
        for table, column, data_type in connection.execute(SELECT_COLUMNS).fetchall():
            value = sql.SQL("{}" if data_type == "bytea" else "convert_to({}::text, 'UTF8')")
            query = sql.SQL("select {} from {}").format(value.format(sql.Identifier(column)), sql.Identifier(table))
            yield f"column {table}.{column}", b"\n".join(row[0] or b"" for row in connection.execute(query))


def decode_embedded(content):
    """Return `content` followed by each of its base64 strings decoded, as a dead letter's value is."""
    runs = (run.rstrip(b"=") for run in BASE64.findall(content))
    return b"\n".join([content, *(base64.b64decode(run[: len(run) // 4 * 4]) for run in runs)])


def find_tokens(platform, tokens=(), *, any_jwt=True):
    """Return the locations, such as "topic intents" or "column events.body", that hold one of `tokens` or a JWT."""
    platform.wait_for_recorder()
    needles, locations, searched_bytes = [token.encode() for token in tokens], set(), Counter()
    for iter_contents in (iter_topic_contents, iter_log_contents, iter_export_contents, iter_column_contents):
        for location, content in iter_contents(platform):
            searched_bytes[location.partition(" ")[0]] += len(content)
            content = decode_embedded(content)
            if any(needle in content for needle in needles) or (any_jwt and JWT.search(content)):
                locations.add(location)
    assert set(+searched_bytes) == {"topic", "log", "export", "column"}, f"Part of the scan was empty: {searched_bytes}"
    return locations


def assert_no_tokens(platform, tokens=()):
    """Fail if any JWT, or one of the strings `tokens`, is stored or logged. The platform must have served a call."""
    assert find_tokens(platform, tokens) == set()
