"""Busy processes of one agent read separate result shards, and still get the results that they wait for."""

import asyncio
import itertools
import threading
from contextlib import AsyncExitStack

import pytest

from reach.kafka import shard_reader
from reach.kafka.publisher import Publisher
from reach.protocol import keys
from reach.protocol.intent import compute_reach_id
from reach.services.hub.intent_gateway import IntentGateway
from reach.settings import Settings
from support.service_fixtures import publish_shop_service

ITEM = {"sku": "P-1013", "quantity": 1}


@pytest.fixture(scope="module")
def shop(platform):
    with publish_shop_service(platform, timeout_s=60) as service:
        service.start_worker()
        yield service


@pytest.fixture
async def create_gateway(platform, monkeypatch):
    """Return a function that creates a hub's gateway, which moves to a shard after a few results."""
    monkeypatch.setattr(shard_reader, "MOVE_THRESHOLD", 3)
    monkeypatch.setattr(shard_reader, "WINDOW_S", 600)
    env = platform.stack.platform_environment
    settings = Settings(kafka=env["REACH_KAFKA"], environment=env["REACH_ENVIRONMENT"], secret=env["REACH_SECRET"])
    async with AsyncExitStack() as cleanup:
        cleanup.push_async_callback((publisher := Publisher(settings)).close)

        def create():
            gateway = IntentGateway(settings, settings.build_signer().keyring, None, publisher, None)
            cleanup.push_async_callback(gateway.close)
            return gateway

        yield create


def get_shards(client):
    return client._transport._client._shards


async def repeat_until(operation, is_done):
    async with asyncio.timeout(60):
        while not is_done():
            await operation()
            await asyncio.sleep(0.02)


async def test_processes_of_one_agent_separate_and_get_each_others_results(platform, shop, create_gateway):
    async with (
        platform.create_async_client(shop.agent_key, "kafka") as first,
        platform.create_async_client(shop.agent_key, "kafka") as second,
    ):
        reads = []

        async def read_stock():
            for client in (first, second):
                reads.append(await client.begin().invoke(shop("inventory.stock.query"), {"sku": "P-1013"}))
                assert reads[-1].ok

        def are_separate():
            return len({get_shards(client).current.name for client in (first, second)} - {None}) == 2

        await repeat_until(read_stock, are_separate)
        topics = []
        for client in (first, second):
            intent_client = client._transport._client

            def offer_record(record, waiters, offer=intent_client._offer_record):
                topics.append(record.topic)
                offer(record, waiters)

            intent_client._offer_record = offer_record
        # The router uses the shared topic until it has seen a shard in the brokers' metadata.
        await repeat_until(read_stock, lambda: len({topic for topic in topics[-2:] if ".shard-" in topic}) == 2)
        # The history has the results of shards, and answers the other process from them.
        assert (await second.result(reads[-2].id, wait=60)).payload == reads[-2].payload

        # Each write is open at the first process while another one starts to wait for it.
        (resent_id, resent_key), (awaited_id, awaited_key) = shop.create_call_id(), shop.create_call_id()
        shop.erp.faults[resent_key] = shop.erp.faults[awaited_key] = gate = threading.Event()
        writes = [
            asyncio.create_task(first.begin().invoke(shop("stock.reserve"), ITEM, id=call_id, wait=60))
            for call_id in (resent_id, awaited_id)
        ]
        await repeat_until(read_stock, lambda: {resent_key, awaited_key} <= set(shop.erp.received_keys))
        with shop.create_raw_agent() as raw:
            raw.send_intent(resent_id, tool=shop("stock.reserve"), params=ITEM)
            raw.send_intent("lookup", get=awaited_id)
            for call_id in (resent_id, "lookup"):
                await asyncio.to_thread(raw.wait_for_status, call_id, "running")
            gate.set()
            for result in await asyncio.gather(*writes):
                assert raw.wait_for_status(result.id, "ok")["payload"] == result.payload


async def test_a_hub_reads_one_shard_for_all_agents(platform, shop, create_gateway):
    gateway, call_ids, topics = create_gateway(), itertools.count(), set()
    identities = [keys.parse_identity(key) for key in (shop.agent_key, platform.create_agent(shop.rule)[1])]
    handle_record = gateway._shards._on_record

    def record_topic(record):
        topics.add((record.topic, record.key))
        return handle_record(record)

    gateway._shards._on_record = record_topic

    async def read_with_one_id():
        intent = {"id": f"hub-{next(call_ids)}", "tool": shop("inventory.stock.query"), "params": {"sku": "P-1013"}}
        results = await asyncio.gather(*(gateway.send_intent(identity, intent, 60) for identity in identities))
        assert [(result.status, result.reach_id) for result in results] == [
            ("ok", compute_reach_id(identity.name, intent["id"])) for identity in identities
        ]

    await repeat_until(read_with_one_id, lambda: len(topics) > 2)
    assert {topic.partition(".shard-")[0] for topic, _ in topics} == {platform.topics.get_results_topic("_hub")}
