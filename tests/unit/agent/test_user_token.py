import asyncio
import json
from types import SimpleNamespace

import pytest

from reach.protocol.errors import InvalidInput, Unauthenticated, Unavailable
from reach_agent import user_token
from reach_agent.user_token import AssertionSource


@pytest.fixture
def hub(monkeypatch):
    """A clock, and an exchange that issues 100-second assertions to the user that a token's first letter names."""
    hub = SimpleNamespace(now=1000.0, is_down=False, tokens=[])
    monkeypatch.setattr(user_token, "time", SimpleNamespace(time=lambda: hub.now))

    async def exchange(body):
        if hub.is_down:
            raise Unavailable("The hub is down.")
        hub.tokens.append(token := json.loads(body)["token"])
        return json.dumps({"assertion": f"for {token}", "expires_in": 100, "identity_key": token[0]}).encode()

    hub.exchange = exchange
    return hub


async def test_concurrent_calls_share_one_exchange_and_renew_before_expiry(hub):
    tokens = iter(["a1", "a2"])

    async def fetch_token():
        return next(tokens)

    source = AssertionSource(fetch_token, hub.exchange)
    assert await asyncio.gather(*(source.get_assertion() for _ in range(5))) == ["for a1"] * 5
    hub.now += 80
    assert (await source.get_assertion(), hub.tokens) == ("for a2", ["a1", "a2"])


async def test_an_assertion_is_used_until_it_nearly_expires_while_the_hub_is_down(hub):
    source = AssertionSource("a1", hub.exchange)
    await source.get_assertion()
    hub.is_down, hub.now = True, hub.now + 80
    assert await source.get_assertion() == "for a1"
    hub.now += 20
    with pytest.raises(Unavailable):
        await source.get_assertion()
    assert await source.get_identity_key() == "a"


async def test_a_session_never_changes_its_user(hub):
    source = AssertionSource(iter(["a1", "b1"]).__next__, hub.exchange)
    await source.get_assertion()
    hub.now += 80
    with pytest.raises(Unauthenticated, match="another user's token"):
        await source.get_assertion()


@pytest.mark.parametrize("token", ["", lambda: None, b"a1"])
async def test_a_missing_token_is_an_error_and_not_a_call_without_a_user(hub, token):
    with pytest.raises(InvalidInput, match="user_token must be"):
        await AssertionSource(token, hub.exchange).get_assertion()
