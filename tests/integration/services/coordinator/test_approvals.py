import base64
import hmac
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reach.protocol.errors import Conflict, Forbidden
from support.platform import create_unique_name
from support.waiting import wait_until

RESERVE, PARAMS = "stock.reserve", {"sku": "P-1019", "quantity": 1}


def add_approver(platform, *roles):
    added = platform.call_api(
        "POST", "/v1/principals", {"kind": "approver", "name": create_unique_name("approver"), "roles": roles}
    )
    return added["approver"], added["key"]


def decide_approval(platform, key, pending, approved=True):
    return platform.call_api(
        "POST", "/v1/approvals", {"id": pending.reach_id, "approved": approved, "reason": "why"}, key
    )


def count_effects(platform, pending):
    return sum(effect["key"] == pending.reach_id for effect in platform.call_erp("GET", "/effects"))


def test_an_approval_survives_a_restart_outlasts_its_ttl_and_covers_one_call(platform):
    (finance_approver, finance_key), (_, roleless_key) = add_approver(platform, "finance"), add_approver(platform)
    with platform.create_client(platform.create_agent(f"tool:{RESERVE};approver:finance")[1]) as client:
        ctx = client.begin()
        pending, own = ctx.invoke(RESERVE, PARAMS, ttl_s=3), ctx.invoke(RESERVE, PARAMS, user=finance_approver)
        assert (pending.status, pending.final, count_effects(platform, pending)) == ("awaiting_approval", False, 0)
        coordinator = platform.stack.workers["coordinator"]
        coordinator.kill()
        coordinator.start()

        with pytest.raises(Forbidden, match="role finance"):
            decide_approval(platform, roleless_key, pending)
        with pytest.raises(Forbidden, match="someone else"):
            decide_approval(platform, finance_key, own)
        assert pending.reach_id in platform.run_cli("approvals", "list", key=finance_key).stdout
        platform.run_cli("approvals", "approve", pending.id, "--reason", "checked", key=finance_key)
        done = client.result(pending.id, wait=30)
        assert (done.status, done.approval.by, done.approval.reason) == ("ok", finance_approver, "checked")
        with pytest.raises(Conflict):
            decide_approval(platform, finance_key, pending, approved=False)
        assert ctx.invoke(RESERVE, PARAMS).status == "awaiting_approval"
        assert (count_effects(platform, pending), count_effects(platform, own)) == (1, 0)


def test_a_rejection_a_new_deny_and_a_timeout_each_stop_the_write(platform):
    _, key = add_approver(platform)
    name, agent_key = platform.create_agent(
        f"tool:{RESERVE}", f"tool:{RESERVE};when:params.quantity == 2;approval_timeout:1s"
    )
    with platform.create_client(agent_key) as client:
        ctx = client.begin()
        rejected, denied_later = ctx.invoke(RESERVE, PARAMS, id="r"), ctx.invoke(RESERVE, PARAMS, id="o")
        ignored = ctx.invoke(RESERVE, {**PARAMS, "quantity": 2})
        decide_approval(platform, key, rejected, approved=False)
        assert ctx.invoke(RESERVE, PARAMS, id="r").error.code == "rejected"
        platform.call_api("POST", "/v1/policy", {"rule": f"effect:deny;agent:{name};resource:*"})
        decide_approval(platform, key, denied_later)
        ended = [client.result(pending.id, wait=30).error.code for pending in (rejected, denied_later, ignored)]
    assert ended == ["rejected", "denied_by_rule", "approval_timed_out"]
    assert [count_effects(platform, pending) for pending in (rejected, denied_later, ignored)] == [0, 0, 0]


def test_signed_webhook_is_retried_until_acknowledged(platform):
    received = []

    class WebhookReceiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.append((self.headers, self.rfile.read(int(self.headers["content-length"]))))
            self.send_response(500 if len(received) == 1 else 204)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), WebhookReceiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        default_coordinator = platform.stack.workers["coordinator"]
        default_coordinator.stop()
        try:
            hook = {"REACH_WEBHOOK__URL": f"http://127.0.0.1:{server.server_port}/", "REACH_WEBHOOK__SECRET": "shh"}
            with (
                platform.create_process("coordinator", **hook),
                platform.create_client(platform.create_agent(f"tool:{RESERVE}")[1]) as client,
            ):
                pending = client.begin().invoke(RESERVE, PARAMS)
                wait_until(lambda: len(received) == 2)
        finally:
            default_coordinator.start()
            server.shutdown()
    headers, body = received[1]
    signed = f"{headers['webhook-id']}.{headers['webhook-timestamp']}.".encode() + body
    assert headers["webhook-signature"] == "v1," + base64.b64encode(hmac.digest(b"shh", signed, "sha256")).decode()
    assert headers["webhook-id"] == received[0][0]["webhook-id"]
    event = json.loads(body)
    assert (event["type"], event["data"]["reach_id"], event["data"]["params"]) == (
        "approval.requested",
        pending.reach_id,
        PARAMS,
    )
