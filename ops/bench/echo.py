"""The lower bound for three Kafka hops: bare aiokafka with `acks=all`, and no parsing, checks, groups or commits.

`echo.py SECONDS` runs the client. `echo.py relay N` forwards hop N to hop N + 1.
"""

import asyncio
import os
import sys

import uvloop
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from load import measure_and_report

HOP_TOPICS = [f"bench.echo.{number}" for number in range(3)]


async def connect_clients(topic):
    kafka = os.environ["REACH_KAFKA"]
    consumer = AIOKafkaConsumer(topic, bootstrap_servers=kafka)
    producer = AIOKafkaProducer(bootstrap_servers=kafka, acks="all", enable_idempotence=True)
    await consumer.start()
    await consumer.seek_to_end()
    await producer.start()
    return consumer, producer


async def iterate_values(consumer):
    while True:
        for records in (await consumer.getmany(timeout_ms=1000)).values():
            for record in records:
                yield record.value


async def run_relay(hop):
    consumer, producer = await connect_clients(HOP_TOPICS[hop])
    print("ready", flush=True)
    async for value in iterate_values(consumer):
        await producer.send(HOP_TOPICS[hop + 1], value)


async def run_client():
    consumer, producer = await connect_clients(HOP_TOPICS[2])
    pending = {}

    async def receive_replies():
        async for value in iterate_values(consumer):
            pending.pop(value).set_result(None)

    async def send_call(n):
        value = b"%0200d" % n
        reply = pending[value] = asyncio.get_running_loop().create_future()
        await producer.send(HOP_TOPICS[0], value)
        await reply

    receiver = asyncio.create_task(receive_replies())
    await measure_and_report(send_call)
    receiver.cancel()
    await consumer.stop()
    await producer.stop()


if __name__ == "__main__":
    uvloop.run(run_relay(int(sys.argv[2])) if sys.argv[1] == "relay" else run_client())
