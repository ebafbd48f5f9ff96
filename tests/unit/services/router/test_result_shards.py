import asyncio

import pytest

from reach.protocol.errors import Unavailable
from reach.protocol.messages import CREATE_SHARD, RESULT_SHARD
from reach.services.router.result_shards import ShardRegistry


async def select_twice(headers, error=None):
    """Return the shards selected before and after the registry's background work, and those that it created."""
    created = []

    async def create_shard(name):
        created.append(name)
        if error:
            raise error

    registry = ShardRegistry(create_shard)
    selected = []
    for _ in range(2):
        selected.append(registry.select_shard("bot", headers))
        await asyncio.sleep(0)
    await registry.close()
    return selected, created


@pytest.mark.parametrize("name", ["bot.shard-0", "bot.shard-31", "_hub.shard-1"])
async def test_a_shard_is_selected_only_once_it_exists(name):
    assert await select_twice({RESULT_SHARD: name.encode()}) == ([None, name], [name])


async def test_a_request_to_create_a_shard_does_not_select_it():
    assert await select_twice({CREATE_SHARD: b"bot.shard-2"}) == ([None, None], ["bot.shard-2"])


async def test_a_shard_that_cannot_be_created_is_not_selected():
    assert await select_twice({RESULT_SHARD: b"bot.shard-2"}, Unavailable("Down.")) == ([None, None], ["bot.shard-2"])


@pytest.mark.parametrize(
    "header",
    [None, b"", b"\xff", b"bot", b"other", b"other.shard-0", b"bot.shard-32", b"bot.shard-01", b"bot.shard-0.x"],
)
async def test_any_other_name_is_ignored(header):
    assert await select_twice({RESULT_SHARD: header, CREATE_SHARD: header}) == ([None, None], [])
