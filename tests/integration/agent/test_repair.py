import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reach_agent import InvalidInput, ModelEndpoint, ReachClient, RepairRequest
from support.platform import create_unique_name, find_free_port

TEXT_WITHOUT_ID = "which quay is the vessel docked at, number twenty"


def test_a_repair_is_given_the_faults_the_schema_and_the_text(routing_client, routing_service):
    asked = []
    result = routing_client.begin().ask(
        TEXT_WITHOUT_ID, repair=lambda request: asked.append(request) or {"ship": "MV-20"}
    )
    assert result.payload == {"ship": "MV-20"}
    [request] = asked
    assert (request.tool, request.text, request.fields) == (
        routing_service("berth"),
        TEXT_WITHOUT_ID,
        {"ship": "is required"},
    )
    assert request.parameters["properties"]["ship"]["pattern"] == r"^MV-\d+$"


@pytest.mark.parametrize(("answer", "rounds"), [({"ship": "still wrong"}, [1, 2]), (None, [1])])
def test_after_two_rounds_or_none_the_fallback_is_the_message(routing_client, routing_service, answer, rounds):
    seen = []

    async def repair(request):
        seen.append(request.round)
        return answer

    result = routing_client.begin().invoke(routing_service("berth"), {"ship": "wrong"}, repair=repair)
    assert (result.status, result.error.message, seen) == ("invalid", "Please give the vessel's number.", rounds)


def test_a_safe_coercion_needs_no_round(routing_client, routing_service):
    params = {"first": "3", "last": 4, "night": "true"}
    assert routing_client.begin().invoke(routing_service("cranes"), params, repair=pytest.fail).payload == [3, 4, True]


def test_a_repair_that_returns_no_parameters_is_an_error(routing_client, routing_service):
    with pytest.raises(InvalidInput, match="it gave a str"):
        routing_client.begin().invoke(routing_service("berth"), repair=lambda _: '{"ship": "MV-1"}')


@pytest.mark.parametrize(("length", "ship"), [(20, "MV-501"), (200, "MV-502")])
def test_a_repaired_write_under_a_business_key_happens_once(routing_client, routing_service, length, ship):
    key = create_unique_name("tow").ljust(length, "x")

    def request_tug(*answers):
        return routing_client.begin().invoke(
            routing_service("tug"), {}, id=key, repair=lambda asked: answers[asked.round - 1]
        )

    assert [request_tug({"ship": "?"}, {"ship": ship}).payload for _ in range(2)] == [ship] * 2
    assert request_tug({"ship": ship}).error.code == "id_reused"
    assert routing_service.tug_log.read_text().split().count(ship) == 1


@pytest.fixture
def server():
    """Speaks Chat Completions, and answers with its `answers` in turn: a status, or a message's content."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.asked.append((self.path, self.headers["Authorization"], body))
            answer = server.answers.pop(0)
            self.send_response(answer if isinstance(answer, int) else 200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"role": "assistant", "content": answer}}]}).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.answers = [], []
        server.endpoint = ModelEndpoint(f"http://127.0.0.1:{server.server_port}/v1/", "small", key="k1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def ctx(platform, routing_client, server):
    with ReachClient(platform.url, key=routing_client.key, model=server.endpoint) as with_model:
        yield with_model.begin()


async def test_the_endpoint_is_sent_no_credential(server):
    params = {"ship": "7", "login": {"access_token": "planted-token"}}
    fields = {"fields": {}, "parameters": {}, "message": "", "round": 1}
    server.answers = ['{"params": {"ship": "MV-7"}}']
    repaired = await server.endpoint(RepairRequest(tool="t", text="use planted-token", params=params, **fields))
    assert "planted-token" not in json.dumps(server.asked)
    assert repaired == params | {"ship": "MV-7"}


def test_the_endpoint_fills_parameters_from_text_and_satisfies_a_constraint(ctx, routing_service, server):
    server.answers = ['```json\n{"params": {"ship": "MV-20"}}\n```', '{"params": {"first": 2, "last": 9}}']
    assert ctx.ask(TEXT_WITHOUT_ID).payload == {"ship": "MV-20"}
    assert ctx.invoke(routing_service("cranes"), {"first": 9, "last": 2}).payload == [2, 9, False]
    assert {(path, key, body["model"]) for path, key, body in server.asked} == {
        ("/v1/chat/completions", "Bearer k1", "small")
    }
    fill_request, correction_request = (json.loads(body["messages"][-1]["content"]) for *_, body in server.asked)
    assert (fill_request["text"], correction_request["fields"]) == (
        TEXT_WITHOUT_ID,
        {"first, last": "must not begin after it ends"},
    )


def test_the_endpoint_changes_a_write_only_when_that_call_asks(ctx, routing_client, routing_service, server):
    server.answers = ['{"params": {"ship": "MV-600"}}']
    assert routing_client.begin().ask(TEXT_WITHOUT_ID).status == "invalid"
    assert ctx.invoke(routing_service("tug"), {"ship": "600"}).status == "invalid"
    assert server.asked == []
    assert ctx.invoke(routing_service("tug"), {"ship": "600"}, repair=server.endpoint).payload == "MV-600"


@pytest.mark.parametrize(
    ("answer", "warning"),
    [
        (500, "answered 500"),
        ("I am sorry.", "JSON"),
        (None, "JSON"),
        ('{"params": 3}', "JSON"),
        ('{"params": null}', None),
    ],
)
def test_a_useless_endpoint_leaves_the_refusal(ctx, server, answer, warning):
    server.answers = [answer]
    result = ctx.ask(TEXT_WITHOUT_ID)
    assert (result.status, result.error.message) == ("invalid", "Please give the vessel's number.")
    assert warning in result.warnings[0] if warning else result.warnings is None


def test_an_endpoint_that_is_down_leaves_the_refusal(routing_client):
    result = routing_client.begin().ask(
        TEXT_WITHOUT_ID, repair=ModelEndpoint(f"http://127.0.0.1:{find_free_port()}/v1", "small")
    )
    assert result.status == "invalid"
    assert "Cannot reach the model" in result.warnings[0]
