"""The WebSocket of /connector/sync, between the SDK's client and a real hub."""

import asyncio
import json

import aiohttp
import pytest

from reach.protocol import limits
from reach.runtime.hub_client import HubClient
from reach.runtime.settings import ConnectionSettings
from reach_connector.runtime.sync_stream import SYNC_PATH, SyncStream
from support.service_fixtures import publish_job_service


def build_renewal(nonce):
    return json.dumps({"worker": "test", "renewals": [{"reach_id": "absent", "nonce": nonce}]}).encode()


async def open_stream(stream):
    async with asyncio.timeout(30):
        stream.open_in_background()
        while not await stream.send_request(build_renewal("probe"), 30):
            await asyncio.sleep(0.01)


@pytest.fixture(scope="module")
def service(platform):
    with publish_job_service(platform) as published:
        yield published


@pytest.fixture
async def stream(platform, service):
    hub = HubClient(ConnectionSettings(url=platform.url), service.key)
    stream = SyncStream(hub)
    await open_stream(stream)
    yield stream
    await stream.close()
    await hub.close()


async def test_only_a_connector_can_open_it(platform, service):
    _, agent_key = platform.create_agent()
    async with aiohttp.ClientSession() as session:
        for headers, status in (({}, 401), ({"Authorization": f"Bearer {agent_key}"}, 403)):
            with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
                await session.ws_connect(platform.url + SYNC_PATH, headers=headers)
            assert refusal.value.status == status


async def test_what_it_cannot_answer_is_left_to_a_post(stream):
    assert await stream.send_request(b" " * (limits.SYNC_MESSAGE_BYTES + 1), 30) is None
    assert json.loads(await stream.send_request(build_renewal("a"), 30))["leases"]["a"]["order"] == "drop"
    assert await stream.send_request(b"not a batch", 30) is None
    await open_stream(stream)


async def test_the_reply_to_a_cancelled_request_answers_no_later_one(stream):
    request = asyncio.create_task(stream.send_request(build_renewal("cancelled"), 30))
    await asyncio.sleep(0)
    request.cancel()
    await asyncio.wait([request])
    assert await stream.send_request(build_renewal("next"), 30) is None


async def test_a_revoked_key_ends_an_open_stream(platform, service, stream):
    path = f"/v1/principals/{service.name}"
    new_key = platform.call_api("POST", f"{path}/rotate", {})["key"]
    platform.call_api("POST", f"{path}/revoke", {"key_id": service.key.split(".")[3]})
    service.key = new_key
    assert await stream.send_request(build_renewal("a"), 30) is None
