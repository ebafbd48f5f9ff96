"""The contract of every protocol adapter, checked against a real server of each protocol."""

import asyncio
import re
import secrets
from contextlib import nullcontext

import pytest
import pytest_asyncio

from reach.protocol.errors import InvalidInput
from reach_connector import BackendTimeout, NotSent, OutcomeUnknown, ToolError
from reach_connector.errors import UserNotAuthorized
from support.backends import servers
from support.connector_manifests import BEARER, TOKEN, build_context, build_manifest_service

pytestmark = pytest.mark.asyncio(loop_scope="module")
TRACEPARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"
SERVERS = {
    "http": lambda _: servers.serve_http(),
    "soap11": lambda _: servers.serve_soap("Soap11", "text/xml"),
    "soap12": lambda _: servers.serve_soap("Soap12", "application/soap+xml"),
    "grpc_proto": lambda _: servers.serve_grpc(proto=servers.PROTO),
    "grpc_reflection": lambda _: servers.serve_grpc(),
    "dubbo": lambda get_fixture: nullcontext(get_fixture("dubbo_provider")),
    "mcp_stdio": lambda _: servers.serve_mcp_stdio(),
    "mcp_http": lambda _: servers.serve_mcp_http(),
    "kafka": lambda get_fixture: servers.serve_kafka(get_fixture("services").env["REACH_KAFKA"]),
    "sql": lambda get_fixture: servers.serve_sql(get_fixture("services").env["REACH_POSTGRES"]),
}


def build_tools(backend, **changes):
    common = {**backend.keys, "parameters": [{"name": "sku", "type": "string", "required": True}], **changes}
    common["connect_timeout_s"] = 10
    if backend.accepts_token:
        common["auth"] = BEARER
    returns = [{"name": "sku", "type": "string"}, {"name": "free", "from": "available", "type": "integer"}]
    drifted = [{"name": "sku", "type": "integer"}]
    yield {**common, "tool_id": "read", "effect": "read", "returns": returns, "probe": {"params": {"sku": "P-1"}}}
    yield {**common, "tool_id": "raw", "effect": "read"}
    yield {**common, "tool_id": "drifted", "effect": "read", "returns": drifted, "probe": {"params": {"sku": "P-1"}}}
    if common.get("type") != "sql":
        yield {**common, "tool_id": "write", "effect": "write"}
        yield {**common, "tool_id": "drifted_write", "effect": "write", "returns": drifted}


@pytest.fixture(scope="module")
def server(request):
    return SERVERS[request.param](request.getfixturevalue)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def backend(server):
    async with server as backend:
        yield backend


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def service(backend, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ERP_TOKEN", TOKEN)
        async with build_manifest_service(
            tmp_path_factory.mktemp("erp"), backend.address, *build_tools(backend)
        ) as service:
            await service.call("read", {"sku": "warm"}, build_context())
            yield service


def pytest_generate_tests(metafunc):
    """Run each test on every server that supports it. Kafka and SQL come last, so that no server starts twice."""
    excluded_server_count = getattr(metafunc.function, "excluded_server_count", 0)
    metafunc.parametrize("server", list(SERVERS)[: len(SERVERS) - excluded_server_count], indirect=True, scope="module")


def requires_writes(test):
    test.excluded_server_count = 1
    return test


def requires_token(test):
    test.excluded_server_count = 2
    return test


class FixedUserToken:
    def __init__(self, username):
        self.grant_id = username

    async def get_token(self):
        return f"token-of-{self.grant_id}"


@requires_token
async def test_each_request_carries_its_own_users_token_or_is_not_sent(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("ERP_SECRET", "client-secret")
    auth = {"type": "oauth2", "on_behalf_of": "user", "token_url": "http://127.0.0.1:1", "client_id": "erp"}
    tool = {**backend.keys, "effect": "read", "auth": auth | {"client_secret_env": "ERP_SECRET"}}
    tool |= {"parameters": [{"name": "sku", "type": "string"}], "connect_timeout_s": 10}
    if "command" in backend.keys:
        with pytest.raises(InvalidInput, match="cannot receive a user's token"):
            build_manifest_service(tmp_path, backend.address, tool)
        return
    async with build_manifest_service(tmp_path, backend.address, tool) as service:
        for username in ("first", "second", "first"):
            outcome = await service.call("t", {"sku": "P-1"}, build_context(user_token=FixedUserToken(username)))
            assert outcome.payload["login"] == f"Bearer token-of-{username}"
        with pytest.raises(UserNotAuthorized):
            await service.call("t", {"sku": "P-1"}, build_context())


async def test_read_is_projected_and_keeps_zero_values(service):
    outcome = await service.call("read", {"sku": "P-1"}, build_context())
    assert (outcome.status, outcome.payload, outcome.warnings) == ("ok", {"sku": "P-1", "free": 0}, None)


async def test_special_characters_round_trip_as_text(service):
    sku = "订单 '); DROP TABLE t; -- </sku><admin>1</admin> \" %s {x} ${y} ../ \\ 😀"
    assert (await service.call("read", {"sku": sku}, build_context())).payload["sku"] == sku


async def test_concurrent_calls_get_their_own_responses(service):
    skus = [f"P-{number}" for number in range(12)]
    outcomes = await asyncio.gather(*(service.call("read", {"sku": sku}, build_context()) for sku in skus))
    assert [outcome.payload["sku"] for outcome in outcomes] == skus


async def test_rejection_is_not_retryable_and_includes_the_reason(service):
    with pytest.raises(ToolError, match="No such product") as raised:
        await service.call("read", {"sku": "refuse"}, build_context())
    assert not raised.value.retryable


async def test_a_slow_backend_times_out_and_the_next_call_works(service):
    with pytest.raises(BackendTimeout):
        await service.call("read", {"sku": "slow"}, build_context(timeout_s=0.2))
    assert (await service.call("read", {"sku": "P-2"}, build_context())).payload["sku"] == "P-2"


async def test_a_cancelled_call_stops_and_the_next_call_works(service):
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(service.call("read", {"sku": "slow"}, build_context(timeout_s=None)), 0.1)
    assert (await service.call("read", {"sku": "P-2"}, build_context())).payload["sku"] == "P-2"


async def test_schema_drift_fails_a_read_and_its_probe(service):
    with pytest.raises(ToolError, match=r"sku: .*integer") as raised:
        await service.call("drifted", {"sku": "P-1"}, build_context())
    assert raised.value.code == "schema_drift"
    assert "schema drift" in await service.probe("drifted")
    assert await service.probe("read") is None


async def test_unreachable_backend_raises_not_sent(backend, tmp_path):
    address = re.sub(r"//[^/]+", f"//127.0.0.1:{servers.find_free_port()}", backend.address)
    async with build_manifest_service(tmp_path, address, *build_tools(backend, **backend.unreachable_keys)) as service:
        with pytest.raises(NotSent):
            await service.call(service.spec.tools[-1].tool_id, {"sku": "P-1"}, build_context())


@requires_writes
async def test_only_a_write_sends_an_idempotency_key(service):
    ctx = build_context(traceparent=TRACEPARENT)
    payload = (await service.call("write", {"sku": "P-3"}, ctx)).payload
    assert (payload["key"], payload["trace"]) == (ctx.reach_id, TRACEPARENT)
    assert not (await service.call("raw", {"sku": "P-3"}, ctx)).payload.get("key")


@requires_writes
async def test_backend_crash_leaves_a_write_unknown_without_a_retry(service):
    sku = f"crash-{secrets.token_hex(4)}"
    with pytest.raises(OutcomeUnknown):
        await service.call("write", {"sku": sku}, build_context(timeout_s=1))
    assert (await service.call("raw", {"sku": sku}, build_context())).payload["seen"] == 2


@requires_writes
async def test_error_that_can_follow_a_commit_leaves_a_write_unknown(backend, service):
    assert backend.ambiguous_signals
    for signal in backend.ambiguous_signals:
        sku = f"commit:{signal}:{secrets.token_hex(4)}"
        with pytest.raises(OutcomeUnknown):
            await service.call("write", {"sku": sku}, build_context())
        assert (await service.call("raw", {"sku": sku}, build_context())).payload["seen"] == 2, signal


@requires_writes
async def test_refusal_and_success_conditions_classify_a_write(backend, tmp_path):
    write = {**backend.keys, "effect": "write", "parameters": ["sku"], "connect_timeout_s": 10}
    refusal = "has(reply.error) || reply.message.contains('No such product') || reply.sku == 'rejected'"
    tool = {**write, "refusal": refusal, "success": "reply.sku == 'paid'"}
    async with build_manifest_service(tmp_path, backend.address, tool) as service:
        assert (await service.call("t", {"sku": "paid"}, build_context())).status == "ok"
        for sku in ("refuse", "rejected"):
            with pytest.raises(ToolError) as raised:
                await service.call("t", {"sku": sku}, build_context())
            assert not raised.value.retryable
        with pytest.raises(OutcomeUnknown, match="does not match the tool's `success`"):
            await service.call("t", {"sku": "pending"}, build_context())


async def test_job_without_a_timeout_ends_at_the_idle_timeout(backend, tmp_path):
    tool = {**backend.keys, "parameters": ["sku"], "job": True, "connect_timeout_s": 10, "idle_timeout_s": 0.1}
    async with build_manifest_service(tmp_path, backend.address, tool) as service:
        with pytest.raises(BackendTimeout):
            await service.call("t", {"sku": "slow"}, build_context(timeout_s=None))


@requires_writes
async def test_schema_drift_in_a_write_is_ok_with_a_warning(service):
    outcome = await service.call("drifted_write", {"sku": "P-1"}, build_context())
    assert (outcome.status, outcome.payload) == ("ok", {"sku": "P-1"})
    assert outcome.warnings[0].startswith("schema drift: sku")


@requires_token
async def test_token_is_sent_and_redacted_from_the_reply(service):
    assert (await service.call("raw", {"sku": "P-1"}, build_context())).payload["login"] in ("Bearer ***", "***")
