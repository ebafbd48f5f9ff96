"""Plants secrets in calls and plans, and searches every outward view for them."""

import json
import shutil
import urllib.request
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

import psycopg
import pytest
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from reach.protocol.intent import compute_reach_id
from support.platform import create_unique_name
from support.raw_kafka import RawAgent
from support.service_fixtures import PublishedService
from support.waiting import wait_until
from support.webhooks import start_webhook_coordinator

SECRETS = {
    "a sensitive result": "4012888877771881",
    "a value derived from it": "40128888",
    "a sensitive parameter in progress": "DE89370400440532013000",
    "a token in user": "planted-user-token-93417",
    "a credential parameter": "planted-header-58210",
}
USER = {"id": "customer-42", "access_token": SECRETS["a token in user"]}
HEADER = {"authorization_header": f"Bearer {SECRETS['a credential parameter']}"}


def fetch_console_pages(platform, paths):
    opener = urllib.request.build_opener(urllib.request.HTTPCookieProcessor())
    opener.open(platform.url + "/console/sign-in", urlencode({"key": platform.env["REACH_ADMIN_KEY"]}).encode()).close()
    pages = {}
    for path in paths:
        with opener.open(f"{platform.url}/console/{path}") as reply:
            assert "sign-in" not in reply.url
            pages[f"console {path.partition('?')[0]}"] = reply.read().decode()
    return pages


@pytest.fixture(scope="module")
def views(platform):
    """The text of each view, while the calls wait and after they have ended."""
    texts, session = {}, create_unique_name("session")

    def record_views(new_texts):
        for name, text in new_texts.items():
            texts[name] = texts.get(name, "") + (text if isinstance(text, str) else json.dumps(text))

    def record_hub_views():
        paths = ("approvals", "ledger", "dead-letters", "audit")
        record_views({path: platform.call_api("GET", f"/v1/{path}") for path in paths})
        record_views({"traces": platform.call_api("GET", "/v1/traces", id=session)})
        record_views({"entry": platform.call_api("GET", "/v1/ledger/entry", id=f"{plan_id}.pay")})
        pages = ["approvals", "jobs", "plans", f"plan?id={plan_id}", f"trace?id={session}", "dead-letters", "audit"]
        record_views(fetch_console_pages(platform, pages))

    with ExitStack() as cleanup:
        path = platform.stack.directory / f"{create_unique_name('vault')}.py"
        shutil.copy(Path(__file__).with_name("vault_connector.py"), path)
        vault = PublishedService(platform, path, cleanup)
        worker, webhooks = vault.start_worker(), start_webhook_coordinator(platform, cleanup)
        platform.call_api("POST", "/v1/policy", {"rule": f"agent:{vault.agent};tool:{vault('pay')};approval:required"})
        plan_id = compute_reach_id(vault.agent, "plan")

        def send_intent(call_id, **fields):
            intent = {"id": call_id, "session": session, "user": USER, **fields}
            return platform.call_api("POST", "/v1/intents", intent, vault.agent_key)

        find = {"id": "find", "tool": vault("find")}
        payment = {
            "reference": "card ${steps.find.card}",
            "memo": "${string(int(steps.find.card) / 100000000)}",
            **HEADER,
        }
        send_intent("plan", steps=[find, {"id": "pay", "tool": vault("pay"), "params": payment}])
        verify = {"id": "verify", "tool": vault("verify"), "params": {"reference": "${steps.find.card}"}}
        assert send_intent("failing plan", steps=[find, verify])["status"] == "failed"
        iban = SECRETS["a sensitive parameter in progress"]
        send_intent("job", tool=vault("export"), params={"iban": iban}, background=True)
        vault.wait_for_result("job", lambda result: result.progress and result.progress.message)
        with RawAgent(platform, vault.agent, vault.agent_key) as raw_agent:
            raw_user = USER | {"access_token": "planted-raw-token"}
            raw_agent.produce_intent(raw_agent.encode_intent("raw", session=session, user=raw_user, tool=vault("find")))
            assert raw_agent.wait_for_final_result("raw")["status"] == "ok"
            unsigned = raw_agent.encode_intent("unsigned", tool=vault("pay"), params={"iban": iban, **HEADER})
            raw_agent.wait_for_dead_letter(raw_agent.produce_intent(unsigned, []))
        wait_until(lambda: any(plan_id in body for body in webhooks))
        platform.wait_for_recorder()
        record_hub_views()

        ruling = {"id": f"{plan_id}.pay", "approved": True, "reason": f"I checked {SECRETS['a sensitive result']}"}
        record_views({"ruling": platform.call_api("POST", "/v1/approvals", ruling)})
        vault.wait_for_result("plan", "failed")
        vault.client.cancel("job")
        vault.wait_for_result("job", "canceled")
        platform.wait_for_recorder()
        record_hub_views()
        record_views({"plans show": platform.run_cli("plans", "show", plan_id).stdout})
        record_views({"export": platform.run_cli("replay", "export", "--session", session).stdout})
        record_views({"webhooks": "".join(webhooks), "worker log": worker.log.read_text()})
    return texts


@pytest.mark.parametrize("secret", SECRETS)
def test_no_view_shows_a_secret(views, secret):
    assert [name for name, text in views.items() if SECRETS[secret] in text] == []


def test_the_views_show_the_calls_that_hold_the_secrets(views):
    expected = {
        "card ***": ["approvals", "webhooks", "ledger", "entry", "ruling", "traces", "export", "console approvals"],
        "customer-42": ["approvals", "webhooks", "traces", "export", "console plan"],
        "exporting ***": ["ledger", "traces", "export", "console jobs", "console trace"],
        "Declined ": ["plans show", "ledger", "traces", "console plan"],
        "I checked ***": ["audit", "console audit", "ledger", "traces"],
        "unsigned": ["dead-letters", "console dead-letters"],
        "KeyError": ["worker log"],
    }
    assert [(text, name) for text, names in expected.items() for name in names if text not in views[name]] == []


def test_a_token_in_user_reaches_neither_kafka_nor_postgres(platform, views):
    consumer = Consumer({"bootstrap.servers": platform.env["REACH_KAFKA"], "group.id": "unused", "log_level": 0})
    consumer.assign([TopicPartition(platform.topics.intents, index, OFFSET_BEGINNING) for index in range(4)])
    try:
        [value] = wait_until(
            lambda: [message.value() for message in consumer.consume(10_000, 0.1) if message.key() == b"failing plan"]
        )
    finally:
        consumer.close()
    assert json.loads(value)["user"] == {"id": "customer-42"}
    query = "select count(*) from events where position(%s in body) > 0"
    with psycopg.connect(platform.env["REACH_POSTGRES"]) as connection:
        needles = [b"customer-42", USER["access_token"].encode(), b"planted-raw-token"]
        counts = [connection.execute(query, [needle]).fetchone()[0] for needle in needles]
    assert counts[0] > 0 and counts[1:] == [0, 0]
