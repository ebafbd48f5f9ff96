"""Neither one agent's flood, writes that wait for the hub, nor a hung connector blocks other calls."""

import asyncio
import threading

import pytest

from reach_connector.runtime.backpressure import MAX_BUFFERED_CALLS
from support.platform import find_free_port
from support.teams import create_connector_team
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive

FLOOD_SIZE = 3 * MAX_BUFFERED_CALLS
LONG_WAIT = {"wait": 120}


async def wait_for_condition(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.02)


async def test_flooding_agent_does_not_block_another_and_loses_no_call(team, platform):
    numbered = team.build_tool("get", parameters=[{"name": "n", "type": "integer"}], timeout_s=60)
    team.run_workers(team.register("1.0.0", numbered, concurrency_limit=2))
    other_key, tool = platform.create_agent(f"resource:{team.name}")[1], f"{team.name}.get"
    overtaken = threading.Event()

    def respond(request):
        if request.query["n"] == "-1":
            overtaken.set()
        overtaken.wait(0.5)  # At this rate the flood would last six minutes.

    team.backend.respond = respond
    async with (
        platform.create_async_client(team.agent_key, "kafka") as flooder,
        platform.create_async_client(other_key) as other,
    ):
        flood = [asyncio.create_task(flooder.begin().invoke(tool, {"n": n}, **LONG_WAIT)) for n in range(FLOOD_SIZE)]
        await wait_for_condition(lambda: len(team.backend.requests) > 2)
        assert (await other.begin().invoke(tool, {"n": -1}, wait=60)).ok
        assert all(result.ok for result in await asyncio.gather(*flood))
    assert {int(request.query["n"]) for request in team.backend.requests} == set(range(-1, FLOOD_SIZE))


async def test_reads_are_not_blocked_by_writes_waiting_for_a_paused_hub(team, platform):
    write = team.build_tool("put", method="POST", parameters=[{"name": "n", "type": "integer"}])
    path, address = team.register("1.0.0", team.build_tool("get"), write), f"127.0.0.1:{find_free_port()}"
    with platform.create_process("hub", REACH_HUB__LISTEN=address) as hub:
        team.run_workers(path, REACH_URL=f"http://{address}")
        async with platform.create_async_client(team.agent_key, "kafka") as client:
            ctx = client.begin()
            assert (await ctx.invoke(f"{team.name}.get", **LONG_WAIT)).ok
            hub.pause()
            writes = [
                asyncio.create_task(ctx.invoke(f"{team.name}.put", {"n": n}, **LONG_WAIT)) for n in range(FLOOD_SIZE)
            ]
            await asyncio.sleep(0)
            for _ in range(8):  # Enough reads to queue behind the writes in every partition.
                assert (await ctx.invoke(f"{team.name}.get", wait=15)).ok
            assert not team.backend.get_requests("put")
            hub.resume()
            results = await asyncio.gather(*writes)
    keys = [request.headers["Idempotency-Key"] for request in team.backend.get_requests("put")]
    # A claim that the hub committed as it resumed may have expired before the worker received the reply.
    done = {result.reach_id for result in results if result.ok}
    assert len(keys) == len(set(keys)) and done <= set(keys) and len(done) > FLOOD_SIZE - MAX_BUFFERED_CALLS


def test_a_hung_connector_delays_no_other_service(platform, tmp_path):
    with create_connector_team(platform, tmp_path) as team, platform.create_client(team.agent_key) as client:
        platform.call_api("POST", "/v1/policy", {"rule": f"agent:{team.agent};resource:prices;action:read"})
        tools = team.build_tool("get", timeout_s=120), team.build_tool("put", method="POST", timeout_s=120)
        [worker], resumed = team.run_workers(team.register("1.0.0", *tools)), threading.Event()
        team.backend.respond = lambda _: resumed.wait(120) and None

        def send_intents(action, count):
            body = {"tool": f"{team.name}.{action}", "session": action}
            for n in range(count):
                platform.call_api("POST", "/v1/intents", body | {"id": f"{action}{n}"}, key=team.agent_key, wait=0)

        try:
            send_intents("put", 4)
            wait_until(lambda: team.backend.get_requests("put"))
            worker.pause()
            send_intents("get", 50)
            send_intents("put", 50)
            # Same agent, endpoint and partitions. These calls finish while the others are blocked.
            for _ in range(12):
                assert client.begin().invoke("price.query", {"sku": "P-1013"}, wait=60).ok
            assert not team.backend.get_requests("get")
        finally:
            resumed.set()
            worker.resume()
        wait_until(lambda: client.result("get49").final and client.result("put49").final, 60)
