"""Outcome classification, beyond the cases that test_adapters.py runs on every protocol."""

import asyncio
import os
import secrets
from contextlib import nullcontext
from urllib.parse import urlsplit

import pytest
from aiohttp import web
from aiokafka import AIOKafkaConsumer, TopicPartition

from reach_connector import BackendTimeout, OutcomeUnknown, Throttled, ToolError
from support.backends import servers
from support.connector_manifests import build_context, build_manifest_service, call_once
from support.processes import pause_process
from support.proxy import ProxyNetwork

POST = {"method": "POST", "endpoint": "/pay"}
GET = {"endpoint": "/pay"}
LOGIN_PAGE = "<html><body>Please sign in</body></html>"


@pytest.fixture
def call_tool(http_server, tmp_path):
    return lambda tool, params=None: call_once(build_manifest_service(tmp_path, http_server.address, tool), params)


def build_redirect_handler(path, status, target):
    return lambda request: target() if request.path == path else web.Response(status=status, headers={"Location": path})


@pytest.mark.parametrize(
    ("status", "build_page", "keys"),
    [
        (303, lambda: web.Response(text=LOGIN_PAGE, content_type="text/html"), {}),
        (307, lambda: web.Response(text=LOGIN_PAGE, content_type="text/html"), {}),
        (307, lambda: web.Response(text=LOGIN_PAGE, content_type="text/html"), {"reply": "text"}),
        (308, lambda: web.Response(text=LOGIN_PAGE, content_type="text/html"), {"reply": "json"}),
        (307, lambda: web.Response(text="Please sign in"), {}),
        (307, lambda: web.Response(), {}),
        (307, lambda: {"message": "Please sign in"}, {}),
        (307, lambda: web.Response(status=405), {}),  # The page of the record that the write has just created.
    ],
)
async def test_a_write_that_is_redirected_to_a_login_page_is_unknown(http_server, call_tool, status, build_page, keys):
    http_server.respond = build_redirect_handler("/login", status, build_page)
    with pytest.raises(OutcomeUnknown):
        await call_tool(POST | keys)


async def test_conventional_success_responses_prove_a_write(http_server, call_tool):
    for http_server.respond in (
        lambda _: web.Response(status=204),
        lambda _: web.Response(status=200),
        lambda _: web.Response(status=201, text="created"),
        lambda _: web.json_response({"id": 1, "error": "Disk full"}, status=201),
        build_redirect_handler("/pay/", 307, web.Response),
        build_redirect_handler("/v2/pay", 308, web.Response),
    ):
        outcome = await call_tool(POST)
        assert (outcome.status, outcome.warnings) == ("ok", None)


@pytest.mark.parametrize(
    "body",
    [{"error": "no_stock"}, {"error": {"code": 41}}, {"errors": [{"message": "No"}]}, {"ok": False}, {"success": 0}],
)
async def test_an_error_inside_a_successful_reply_leaves_a_write_unknown(http_server, call_tool, body):
    http_server.respond = lambda _: body
    for tool in (POST, {**POST, "refusal": "has(reply.refused)"}):
        with pytest.raises(OutcomeUnknown, match="reports an error"):
            await call_tool(tool)
    for tool in (GET, {**POST, "success": "status == 200"}):
        assert (await call_tool(tool)).payload == body


@pytest.mark.parametrize(
    "body",
    [
        {"error": None},
        {"error": "OK"},
        {"error": {"code": 0, "message": ""}},
        {"errors": []},
        {"ok": True, "errors": ["Deprecated"]},
        {"job": {"error": "Its last run failed"}},
    ],
)
async def test_a_reply_that_reports_no_error_proves_a_write(http_server, call_tool, body):
    http_server.respond = lambda _: body
    assert (await call_tool(POST)).payload == body


@pytest.mark.parametrize(
    "body",
    [
        {"error": "not found"},
        {"items": [], "page": 1},
        {"code": 0, "data": None},
        {"found": False},
        {"orders": [], "total": 0},
    ],
)
async def test_an_error_or_an_empty_search_result_does_not_settle_a_write(http_server, tmp_path, body):
    http_server.respond = lambda _: body
    async with build_manifest_service(
        tmp_path, http_server.address, {**POST, "reconcile": {"endpoint": "/payments"}}
    ) as service:
        with pytest.raises(OutcomeUnknown):
            await service.reconcile("t", {}, build_context())


async def test_an_error_in_a_kafka_reply_leaves_a_write_unknown(services, tmp_path):
    async with servers.serve_kafka(services.env["REACH_KAFKA"]) as backend:
        tool = {name: value for name, value in backend.keys.items() if name != "refusal"}
        service = build_manifest_service(tmp_path, backend.address, tool | {"effect": "write", "parameters": ["sku"]})
        with pytest.raises(OutcomeUnknown, match="reports an error"):
            await call_once(service, {"sku": "refused"})


async def test_success_condition_accepts_a_redirect_html_and_a_conflict(http_server, call_tool):
    for success, http_server.respond in (
        ("status == 303", lambda _: web.Response(status=303, headers={"Location": "/orders/1"})),
        ("reply.contains('Paid')", lambda _: web.Response(text="<p>Paid</p>", content_type="text/html")),
        ("status == 409 && reply.paid", lambda _: web.json_response({"paid": True}, status=409)),
        ("status == 202", lambda _: web.Response(status=202)),
    ):
        outcome = await call_tool({**POST, "success": success})
        assert (outcome.status, outcome.warnings) == ("ok", None)


@pytest.mark.parametrize("keys", [{"refusal": {"when": "reply.code != 0"}}, {"success": "!has(reply.error)"}])
async def test_a_condition_does_not_match_a_reply_that_it_was_not_written_for(http_server, call_tool, keys):
    for http_server.respond in (
        lambda _: web.json_response({"code": 504}, status=504),
        lambda _: web.Response(text='{"code": 41, "error": "mislabelled"}'),
        lambda _: web.Response(text='{"code": 4', content_type="application/json"),
        lambda _: web.Response(text=LOGIN_PAGE, content_type="text/html"),
    ):
        with pytest.raises(OutcomeUnknown):
            await call_tool(POST | keys)


async def test_503_throttles_a_read_and_a_write_that_declares_it_a_refusal(http_server, call_tool):
    http_server.respond = lambda _: web.Response(status=503, headers={"Retry-After": "2"})
    for tool in (GET, {**POST, "refusal": "status == 503"}):
        with pytest.raises(Throttled) as raised:
            await call_tool(tool)
        assert raised.value.retry_after_s == 2


async def test_202_sets_accepted_and_207_sets_partly_failed(http_server, call_tool):
    http_server.respond = lambda _: web.json_response({"job": 1}, status=202)
    outcome = await call_tool(POST)
    assert "accepted" in "".join(outcome.warnings or ())
    assert (outcome.status, outcome.accepted, outcome.payload) == ("ok", True, {"job": 1})
    assert (await call_tool({**POST, "select": "order"})).accepted
    assert (await call_tool({**POST, "success": "has(reply.job)"})).accepted

    item = "<response><href>/a</href><status>HTTP/1.1 {} Text</status></response>"
    multistatus = f'<multistatus xmlns="DAV:">{item.format(200)}{item.format(423)}</multistatus>'
    for http_server.respond, expected in (
        (lambda _: web.json_response([{"status": 201}, {"status": 409}], status=207), "1 of 2 items failed"),
        (lambda _: web.Response(status=207, text=multistatus, content_type="application/xml"), "1 of 2 items failed"),
        (lambda _: web.json_response({"rejected": ["b"]}, status=207), "may have partly failed"),
    ):
        outcome = await call_tool(POST)
        assert (outcome.partly_failed, expected in outcome.warnings[0]) == (True, True)
    http_server.respond = lambda _: web.json_response([{"status": 201}], status=207)
    assert (await call_tool(POST)).warnings is None


@pytest.mark.parametrize(
    ("code", "expected_class"), [("Client", ToolError), ("Client.Auth", ToolError), ("ClientTimeout", OutcomeUnknown)]
)
async def test_a_soap_fault_in_gbk_that_is_sent_with_200_is_no_success(http_server, call_tool, code, expected_class):
    fault = f"<e:Fault><faultcode>e:{code}</faultcode><faultstring>余额不足</faultstring></e:Fault>"
    envelope = f'<e:Envelope xmlns:e="{servers.ENVELOPES["text/xml"]}"><e:Body>{fault}</e:Body></e:Envelope>'
    http_server.respond = lambda _: web.Response(text=envelope, content_type="text/xml", charset="gbk")
    with pytest.raises(expected_class, match="余额不足"):
        await call_tool({"type": "soap", "wsdl": servers.WSDL, "operation": "Lookup"}, {"sku": "P"})


@pytest.mark.parametrize("error_name", ["UNAUTHENTICATED", "AUTHORIZATION"], ids=["grpc", "dubbo"])
async def test_an_authorization_error_renews_the_token_and_does_not_repeat_a_write(
    http_server, tmp_path, request, error_name
):
    http_server.respond = lambda _: {"access_token": f"token-{len(http_server.requests)}"}
    auth = {"type": "oauth2", "token_url": http_server.address, "client_id": "reach", "client_secret_env": "ERP_TOKEN"}
    is_grpc = error_name == "UNAUTHENTICATED"
    async with servers.serve_grpc() if is_grpc else nullcontext(request.getfixturevalue("dubbo_provider")) as backend:
        write = {**backend.keys, "parameters": ["sku"], "auth": auth}
        async with build_manifest_service(
            tmp_path, backend.address, write, {**write, "tool_id": "r", "effect": "read"}
        ) as service:
            params = {"sku": f"commit:{error_name}:{secrets.token_hex(4)}"}
            with pytest.raises(OutcomeUnknown):
                await service.call("t", params, build_context())
            assert (await service.call("t", params, build_context())).payload["seen"] == 2
            assert len(http_server.requests) == 2
            params = {"sku": f"commit:{error_name}:{secrets.token_hex(4)}"}
            assert (await service.call("r", params, build_context())).payload["seen"] == 2


async def test_a_kafka_write_is_not_sent_after_its_timeout(services, tmp_path):
    [broker] = services.kafka
    async with servers.serve_kafka(services.env["REACH_KAFKA"]) as backend:
        tool = {**backend.keys, "parameters": ["sku"], "connect_timeout_s": 30}
        async with build_manifest_service(tmp_path, backend.address, tool) as service:
            await service.call("t", {"sku": "before"}, build_context())
            # A frozen broker leaves the first write in its socket, and the client holds the second back.
            with pause_process(broker):
                in_flight = asyncio.create_task(service.call("t", {"sku": "in flight"}, build_context(timeout_s=3)))
                for _ in range(50):  # Sending takes several iterations of the event loop, however slow each is.
                    await asyncio.sleep(0.002)
                queued = service.call("t", {"sku": "queued"}, build_context(timeout_s=0.2))
                errors = await asyncio.gather(in_flight, queued, return_exceptions=True)
            assert [isinstance(error, OutcomeUnknown) for error in errors] == [True, True]
            await service.call("t", {"sku": "after"}, build_context())
        async with AIOKafkaConsumer(bootstrap_servers=services.env["REACH_KAFKA"]) as consumer:
            consumer.assign([partition := TopicPartition(tool["request_topic"], 0)])
            consumer.seek(partition, 0)
            keys = []
            while b"after" not in keys:
                keys.append((await consumer.getone()).key)
    assert b"queued" not in keys


async def test_sql_job_times_out_on_a_half_open_connection(services, tmp_path, monkeypatch):
    url = urlsplit(services.env["REACH_POSTGRES"])
    with ProxyNetwork() as network:
        proxy = network.add_proxy("postgres", url.port)
        monkeypatch.setenv("ERP_DSN", url.geturl().replace(f":{url.port}", f":{proxy.port}"))
        tool = {"type": "sql", "query": "SELECT 1 AS n", "dsn_env": "ERP_DSN", "job": True, "idle_timeout_s": 0.2}
        async with build_manifest_service(tmp_path, None, tool) as service:
            await service.call("t", {}, build_context())
            assert proxy.make_half_open(os.getpid()) == 1
            with pytest.raises(BackendTimeout):
                await service.call("t", {}, build_context(timeout_s=None))
            assert (await service.call("t", {}, build_context())).payload == [{"n": 1}]


async def test_an_http_job_ends_when_its_upload_stalls(tmp_path):
    writers = []
    async with await asyncio.start_server(lambda _, writer: writers.append(writer), "127.0.0.1") as server:
        address = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        tool = {**POST, "job": True, "idle_timeout_s": 0.1, "connect_timeout_s": 0.5}
        with pytest.raises(BackendTimeout):
            await call_once(build_manifest_service(tmp_path, address, tool), {"text": "x" * 12_000_000}, timeout_s=None)
        writers[0].transport.abort()
