"""`Stack`, with each `reach` command replaced by a script that records its start, its stop and its environment."""

import json
import os
import signal
import sys
from types import SimpleNamespace

import psutil
import pytest
from dotenv import dotenv_values

from reach.dev import stack as stack_module
from reach.dev.process import StartFailed
from reach.dev.stack import Stack
from support.waiting import wait_until

UNUSED_SERVERS = {
    "REACH_KAFKA": "kafka.invalid:9092",
    "REACH_POSTGRES": "postgresql://postgres.invalid/reach",
    "REACH_REDIS": "redis://redis.invalid",
}
WORKER_SCRIPT = """
import http.server, json, os, signal, sys
name = sys.argv[1]

def record_event(event):
    with open(os.environ["EVENTS"], "a") as events:
        events.write(json.dumps([event, name, dict(os.environ)]) + "\\n")

class ReadyHandler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()

record_event("start")
if name == os.environ.get("BROKEN"):
    sys.exit("simulated failure")
if name != "migrate":
    signal.signal(signal.SIGTERM, lambda *_: (record_event("stop"), os._exit(0)))
    host, port = os.environ["REACH_HUB__LISTEN" if name == "hub" else "REACH_HEALTH_LISTEN"].split(":")
    http.server.HTTPServer((host, int(port)), ReadyHandler).serve_forever()
"""


@pytest.fixture
def events(tmp_path, monkeypatch):
    installation = SimpleNamespace(env={"AGENT_KEY": "a"}, connectors={"stock": (["stock"], {"REACH_KEY": "k"})})
    monkeypatch.setattr(stack_module, "REACH_COMMAND", (sys.executable, "-c", WORKER_SCRIPT))
    monkeypatch.setattr("reach_shop.install.install_shop", lambda _: installation)
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))

    def read_events(kind):
        lines = map(json.loads, (tmp_path / "events").read_text().splitlines())
        return {name: env for event, name, env in lines if event == kind}

    return read_events


def test_connectors_start_last_stop_first_and_hold_no_platform_secret(tmp_path, events):
    with Stack(tmp_path / "stack", env=UNUSED_SERVERS, usual_ports=False) as stack:
        written = dotenv_values(stack.env_file)
    started = events("start")
    assert (next(iter(started)), list(started)[-1], next(iter(events("stop")))) == ("migrate", "stock", "stock")
    assert written == stack.env
    private = {written[name] for name in ("REACH_SECRET", "REACH_ADMIN_KEY", "REACH_POSTGRES", "REACH_REDIS")}
    assert private <= set(started["router"].values())
    assert private.isdisjoint([*started["stock"].values(), *stack.workers["erp"].env.values()])
    assert [started["stock"].get(name) for name in ("REACH_KEY", "SHOP_TOKEN", "AGENT_KEY")] == [
        "k",
        written["SHOP_TOKEN"],
        None,
    ]


def test_a_worker_that_dies_is_restarted(tmp_path, events):
    with Stack(tmp_path / "stack", examples=False, env=UNUSED_SERVERS, usual_ports=False) as stack:
        router = stack.workers["router"]
        first = router.pid
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: router.pid not in (None, first))
        router.wait_ready()


@pytest.mark.parametrize("broken", ["migrate", "recorder", "stock"])
def test_worker_start_failure_stops_the_stack(tmp_path, events, broken):
    before = psutil.Process().children()
    with pytest.raises(StartFailed, match=rf"(?s)^{broken} .*simulated failure"):
        Stack(tmp_path / "stack", env={**UNUSED_SERVERS, "BROKEN": broken}, usual_ports=False).start()
    assert set(psutil.Process().children()) <= set(before)
    assert not (tmp_path / "stack" / "env").exists()
