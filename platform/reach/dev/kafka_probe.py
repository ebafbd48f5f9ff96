"""`python -m reach.dev.kafka_probe ADDRESSES [CA USER]` exits once it has produced a record and consumed it in a group.

The password of USER is read from standard input. It is a separate program because the client logs errors, and may hang,
while a cluster is starting.
"""

import asyncio
import ssl
import sys
import uuid
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient, NewTopic

from reach.protocol.kafka_users import MECHANISM

TOPIC = "dev-probe"


async def probe_cluster(addresses: str, authority: str | None = None, user: str | None = None) -> None:
    client_options: dict[str, Any] = {"bootstrap_servers": addresses, "retry_backoff_ms": 20}
    if authority:
        client_options |= {"security_protocol": "SASL_SSL", "ssl_context": ssl.create_default_context(cafile=authority)}
        client_options |= {
            "sasl_mechanism": MECHANISM,
            "sasl_plain_username": user,
            "sasl_plain_password": sys.stdin.read(),
        }
    admin = AIOKafkaAdminClient(**client_options)
    await admin.start()
    await admin.create_topics([NewTopic(TOPIC, num_partitions=1, replication_factor=min(len(addresses.split(",")), 3))])
    await admin.close()
    token = uuid.uuid4().hex
    async with AIOKafkaProducer(**client_options, enable_idempotence=True) as producer:
        await producer.send_and_wait(TOPIC, token.encode())
    # Use a new group: an existing one would wait for the session of a killed probe to expire.
    group = {"group_id": f"{TOPIC}-{token}", "enable_auto_commit": False, "auto_offset_reset": "earliest"}
    async with AIOKafkaConsumer(TOPIC, **client_options, **group, fetch_max_wait_ms=20) as consumer:
        while (await consumer.getone()).value != token.encode():
            pass


if __name__ == "__main__":
    asyncio.run(probe_cluster(*sys.argv[1:]))
