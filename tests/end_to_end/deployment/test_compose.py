"""The Compose file, started once, and the runbook's commands run against it."""

import json
import re
import textwrap

import psycopg
import pytest
import yaml
from confluent_kafka import Producer
from prometheus_client.parser import text_string_to_metric_families

from reach.protocol.errors import Unauthenticated
from reach_agent import Plan, ReachClient
from support.compose import REPOSITORY_ROOT, ComposeEmulator
from support.doctor import run_doctor
from support.platform import find_free_port, send_http_request
from support.waiting import wait_until

WORKERS = ("hub", "router", "coordinator", "recorder")
CONNECTORS = ("shop", "shop-reports")
ORDER = {"customer_id": "C-1", "sku": "P-1000", "quantity": 1}
RUNBOOK = [
    textwrap.dedent(block)
    for block in re.findall(r"```sh\n(.*?)```", (REPOSITORY_ROOT / "docs/runbook.md").read_text(), re.S)
]


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    stack = ComposeEmulator(tmp_path_factory.mktemp("compose"))
    try:
        stack.start_services()
        yield stack
    finally:
        stack.stop_all()


def send_hub_request(compose, method, path, body=None, **query):
    return send_http_request(
        method, compose.get_url("hub", 9090) + path, compose.read_platform_settings()["admin_key"], body, **query
    )


def call_admin_api(compose, method, path, body=None, **query):
    status, content = send_hub_request(compose, method, path, body, **query)
    assert status < 300, content
    return json.loads(content)


def create_agent_client(compose, name):
    key = call_admin_api(
        compose, "POST", "/v1/principals", {"kind": "agent", "name": name, "roles": ["shop_assistant"]}
    )["key"]
    return ReachClient(compose.get_url("hub", 9090), key=key)


def get_stored_mark(compose):
    with psycopg.connect(compose.read_platform_settings()["postgres"]) as connection:
        return connection.execute("select mark from ledger_mark").fetchone()[0]


def get_erp_effects(compose):
    token = (compose.get_root_directory("erp") / "secrets/erp/token").read_text()
    return json.loads(send_http_request("GET", compose.get_url("erp", 8100) + "/effects", token)[1])


def scrape_samples(compose, *services):
    pages = (send_http_request("GET", compose.get_url(name, 9464) + "/metrics")[1].decode() for name in services)
    return [sample for page in pages for family in text_string_to_metric_families(page) for sample in family.samples]


def get_gauge_value(compose, name, **labels):
    return next(
        (
            sample.value
            for sample in scrape_samples(compose, "coordinator")
            if (sample.name, sample.labels) == (name, labels)
        ),
        None,
    )


def test_services_are_healthy_and_serve_a_read_a_write_and_a_job(compose):
    assert all(compose.is_healthy(name) for name, spec in compose.services.items() if "healthcheck" in spec)
    completed = compose.run_command("hub", "reach", "ask", "is P-1000 in stock", "--agent", "shop_agent", "--json")
    assert json.loads(completed.stdout)["payload"]["sku"] == "P-1000"
    with create_agent_client(compose, "buyer") as client:
        ctx = client.begin()
        job, order = ctx.submit("report.export"), ctx.invoke("order.create", ORDER)
        assert order.payload["order_id"] == get_erp_effects(compose)[-1]["result"]["order_id"]
        assert job.result(wait=60).payload["rows"] > 0


def test_secrets_persist_and_are_mounted_only_where_needed(compose):
    def read_secrets(name):
        return "".join(file.read_text() for file in compose.get_root_directory(name).glob("secrets/*/*"))

    before = read_secrets("secrets"), read_secrets("shop")
    compose.start_services("secrets", "shop-install")
    assert (read_secrets("secrets"), read_secrets("shop")) == before
    generated = {
        file.parent.name: file.read_text()
        for file in compose.get_root_directory("secrets").glob("secrets/*/*")
        if not file.suffix
    }
    assert len(set(generated.values())) == 5
    assert all(re.fullmatch("[0-9a-f]{64}", value) for value in generated.values())
    for name in (*CONNECTORS, "erp"):
        visible_text = read_secrets(name) + str(compose.build_environment(name))
        assert [owner for owner, value in generated.items() if value in visible_text] == ["erp"]
        assert len(re.findall(r"reach\.\w+\.\w+\.\w+\.[0-9a-f]{40}", visible_text)) == (name != "erp")


def test_the_dashboard_and_the_alerts_use_only_what_is_exported(compose):
    monitoring = REPOSITORY_ROOT / "ops/monitoring"
    panels = json.loads((monitoring / "grafana/dashboard.json").read_text())["panels"]
    rules = yaml.safe_load((monitoring / "alerts.yml").read_text())["groups"][0]["rules"]
    queries = " ".join(item["expr"] for item in [*rules, *(target for panel in panels for target in panel["targets"])])
    [scraped] = yaml.safe_load((monitoring / "prometheus.yml").read_text())["scrape_configs"][0]["dns_sd_configs"]
    assert (scraped["names"], scraped["port"]) == ([*WORKERS, *CONNECTORS], 9464)

    producer = Producer({"bootstrap.servers": compose.translate_text("hub", "kafka:19092"), "log_level": 0})
    producer.produce("reach.intents", b"not JSON")
    assert producer.flush(30) == 0
    with create_agent_client(compose, "measured") as client:
        assert client.begin().invoke("price.query", {"sku": "P-1000"}).status == "ok"
    trigger = {"name": "measured", "source": {"webhook": {"secret_env": "HOOK_SECRET"}}, "agent": "shop_agent"}
    call_admin_api(compose, "PUT", "/v1/policy", {"triggers": [trigger]})
    expected = set(re.findall(r"\b(?:reach|process)_\w+", queries))
    wait_until(
        lambda: expected <= {sample.name for sample in scrape_samples(compose, *scraped["names"])}, interval_s=0.3
    )
    exported = {
        (sample.name, *label)
        for sample in scrape_samples(compose, *scraped["names"])
        for label in sample.labels.items()
    }
    call_admin_api(compose, "PUT", "/v1/policy", {"triggers": []})
    assert set(re.findall(r'(reach_\w+)\{(\w+)="(\w+)"', queries)) <= exported
    assert set(re.findall(r"by \((?:\w+, )?(\w+)\)", queries)) <= {label for _, label, _ in exported}
    wait_until(lambda: get_gauge_value(compose, "reach_connector_replicas", release="shop@1.0.0") == 1)


def test_doctor_finds_nothing_wrong_with_the_platform_or_a_connector(compose):
    assert run_doctor(compose.build_environment("hub")) == {}
    # Simulate the base install, which has none of these modules.
    without_server = "import sys; sys.modules.update(psycopg=None, redis=None, numpy=None, alembic=None, fastapi=None)"
    program = f"{without_server}; from reach.cli.main import main; main()"
    findings = json.loads(compose.run_command("shop", "python", "-c", program, "doctor", "--json").stdout)
    assert {item["status"] for item in findings} == {"ok"}
    assert {item["check"] for item in findings} == {"hub", "clock", "key", "connector", "backend", "kafka", "topics"}


def test_doctor_names_a_listener_that_is_meant_for_the_host(compose):
    completed = compose.run_command(
        "shop", "reach", "doctor", check=False, REACH_KAFKA=compose.translate_text("shop", "kafka:9092")
    )
    assert completed.returncode == 1
    assert f"advertises 127.0.0.1:{compose.ports['9092']}" in completed.stdout
    assert "advertised.listeners" in completed.stdout


def build_refund_plan():
    plan = Plan()
    hold = plan.step("hold", "stock.reserve", {"sku": "P-1000", "quantity": 1})
    plan.step("refund", "refund.create", {"order_id": "SO-1002", "amount": 501}, after=[hold])
    return plan


def test_the_runbook_restores_an_older_backup_and_no_write_runs_twice(compose):
    def run_runbook_block(number):
        url = compose.read_platform_settings()["postgres"]
        return compose.run_command("migrate", "sh", "-ec", RUNBOOK[number], REACH_POSTGRES=url).stdout

    def get_pending_approval_ids():
        return {item["id"] for item in call_admin_api(compose, "GET", "/v1/approvals")}

    def decide_approval(reach_id, approved):
        call_admin_api(compose, "POST", "/v1/approvals", {"id": reach_id, "approved": approved})

    def send_intent(call_id, tool, params):
        intent = {"agent": "clerk", "id": call_id, "tool": tool, "params": params, "ttl_s": 3600}
        call_admin_api(compose, "POST", "/v1/intents", intent, wait=0)

    refund = {"order_id": "SO-1002", "amount": 599}
    with create_agent_client(compose, "clerk") as client, create_agent_client(compose, "leaver") as leaver:
        ctx = client.begin()
        pending = {name: ctx.invoke("refund.create", refund, id=name) for name in ("approved", "rejected", "untouched")}
        plans = {name: ctx.run(build_refund_plan(), id=name) for name in ("still", "finished")}
        assert {item.status for item in (*pending.values(), *plans.values())} == {"awaiting_approval"}
        run_runbook_block(0)
        dumped_mark = get_stored_mark(compose)

        decide_approval(pending["approved"].reach_id, True)
        decide_approval(pending["rejected"].reach_id, False)
        decide_approval(
            next(name for name in get_pending_approval_ids() if name.startswith(plans["finished"].reach_id)), True
        )
        ended = {"approved": "ok", "rejected": "denied", "finished": "ok"}
        assert {name: client.result(name, wait=30).status for name in ended} == ended
        order = ctx.invoke("order.create", ORDER, id="later")
        assert ctx.invoke("order.create", {**ORDER, "quantity": 2}, id="later").error.code == "id_reused"
        assert ctx.run(build_refund_plan(), id="halfway").status == "awaiting_approval"
        send_intent("held_later", "refund.create", refund)
        wait_until(lambda: "held_later" in get_pending_approval_ids())
        call_admin_api(compose, "POST", "/v1/principals/leaver/revoke", {})
        compose.stop_services("shop")
        send_intent("in_flight", "order.create", ORDER)
        wait_until(lambda: "in_flight" in str(call_admin_api(compose, "GET", "/v1/calls", agent="clerk")))
        effects_before_restore = get_erp_effects(compose)
        # The hub and the coordinator each publish a mark before they create the next.
        wait_until(lambda: get_stored_mark(compose) > dumped_mark + 2)
        assert "is running" in compose.run_command("migrate", "reach", "recover", check=False).stderr

        compose.stop_services(*WORKERS)
        run_runbook_block(1)
        problems = wait_until(
            lambda: (findings := run_doctor(compose.build_environment("hub"))).keys() >= set(WORKERS) and findings
        )
        assert "reach recover" in problems["catalog"]
        assert "reach recover" in problems["ledger"]
        assert all(f"Start `reach {name}`" in problems[name] for name in ("router", "coordinator", "recorder"))
        compose.start_services("hub", "coordinator")  # Before `reach recover` has run.
        wait_until(lambda: "reach recover" in compose.processes["coordinator"].log.read_text())
        wait_until(lambda: b"reach recover" in send_hub_request(compose, "GET", "/v1/approvals")[1])
        compose.stop_services("hub", "coordinator")
        assert "2 were in progress" in run_runbook_block(2)
        compose.start_services(*WORKERS, "shop")

        assert ctx.invoke("order.create", ORDER, id="later").payload == order.payload
        statuses = {name: ctx.invoke("refund.create", refund, id=name).status for name in ("approved", "rejected")}
        assert statuses | {"finished": ctx.run(build_refund_plan(), id="finished").status} == ended
        assert ctx.run(build_refund_plan(), id="halfway").status == "unknown"
        assert client.result("in_flight").status == "unknown"
        assert {name.partition(".")[0] for name in get_pending_approval_ids()} == {
            "untouched",
            "held_later",
            plans["still"].reach_id,
        }
        with pytest.raises(Unauthenticated):
            leaver.begin().invoke("price.query", {"sku": "P-1000"})
        assert "held_later" in {item["id"] for item in call_admin_api(compose, "GET", "/v1/calls", agent="clerk")}
        assert get_erp_effects(compose) == effects_before_restore

        wait_until(lambda: get_gauge_value(compose, "reach_ledger_open", status="unknown") == 2)
        call_admin_api(compose, "POST", "/v1/ledger/settle", {"id": "in_flight", "happened": False})
        assert client.result("in_flight").error.code == "did_not_happen"


def test_doctor_names_under_replicated_topics(compose):
    address = f"{compose.hosts['kafka']}:{find_free_port()}"
    second = compose.create_broker(
        "kafka-2",
        compose.build_environment("kafka")
        | {
            "KAFKA_NODE_ID": "2",
            "KAFKA_PROCESS_ROLES": "broker",
            "KAFKA_LOG_DIRS": str(compose.get_root_directory("kafka-2") / "data"),
            "KAFKA_LISTENERS": f"CONTAINERS://{address}",
            "KAFKA_ADVERTISED_LISTENERS": f"CONTAINERS://{address}",
        },
    )
    with second:
        connector = compose.build_environment("shop")
        wait_until(lambda: "fewer than 2 replicas" in run_doctor(connector).get("replicas", ""), 90, 0.5)
        key = call_admin_api(compose, "POST", "/v1/principals", {"kind": "connector", "name": "mirrored"})["key"]
    wait_until(
        lambda: (
            "reach.invocations.mirrored are under-replicated"
            in run_doctor(connector, REACH_KEY=key).get("replicas", "")
        )
    )
