"""The trace and replay commands, on the calls of `bank_scenario.py`."""

import asyncio
import base64
import json
from datetime import UTC, datetime

import pytest
import structlog
from aiokafka import AIOKafkaProducer
from click.testing import CliRunner

from reach.cli.main import reach
from reach.domain.catalog.state import Catalog
from reach.domain.history.filters import Filters
from reach.operations.training.datasets import read_dataset
from reach.protocol import keys
from reach.protocol.call import Command, DeadLetter
from reach.protocol.errors import Forbidden, InvalidInput, NotFound
from reach.protocol.structs import encode
from reach.storage.database import Database
from reach.storage.history.listing import list_calls
from reach.storage.history.lookup import find_recorded_result
from reach.storage.history.statistics import compute_statistics
from reach.storage.history.trace import find_traces
from support.bank_scenario import CARD, open_bank
from support.history_events import OK, build_call
from support.platform import create_unique_name
from support.waiting import wait_until


@pytest.fixture(scope="module")
def bank(platform, tmp_path_factory):
    with open_bank(platform, tmp_path_factory.mktemp("bank")) as scenario:
        yield scenario


def run_cli(bank, *arguments, exit_code=0, **env):
    """Run a command in this process, which saves a second of imports, and return its standard output."""
    environment = bank.platform.build_environment(**env)
    logging = structlog.get_config()
    try:
        result = CliRunner().invoke(reach, list(map(str, arguments)), env=environment, catch_exceptions=False)
    finally:
        structlog.configure(**logging)  # The command configured a stream that is now closed.
    assert result.exit_code == exit_code, result.output
    assert CARD not in result.output
    return result.stdout


def run_replay(bank, command, *arguments, **options):
    return json.loads(run_cli(bank, "replay", command, "--json", "--agent", bank.agent, *arguments, **options))


def summarize_changes(report):
    return {
        change["id"].rpartition(".")[2]: (*change["changed"], change["after"]["verdict"])
        for change in report["changes"]
    }


def produce_record(bank, topic, value, headers=()):
    async def send_record():
        async with AIOKafkaProducer(bootstrap_servers=bank.platform.env["REACH_KAFKA"]) as producer:
            await producer.send_and_wait(topic, value, headers=list(headers))

    asyncio.run(send_record())


@pytest.fixture(scope="module")
def exported(bank):
    path = bank.directory / "calls.jsonl"
    run_replay(bank, "export", "-o", path)
    return path


@pytest.fixture
def untouched_backend(bank):
    before = list(bank.server.requests)
    yield
    # Any call that the test had sent would be served before this one.
    bank.send_intent(f"after-{len(before)}", "ok", tool=bank.balance, params={"account": "A-0"}, session="other")
    assert bank.server.requests == [*before, ("/balance", {"account": "A-0"})]
    bank.wait_for_record(f"after-{len(before)}", "ok")


def test_a_trace_shows_the_text_scores_rule_and_timings(bank):
    [trace] = json.loads(run_cli(bank, "trace", "text", "--agent", bank.agent, "--json"))
    assert json.loads(run_cli(bank, "trace", trace["reach_id"], "--json")) == [trace]
    assert trace["params"] == {"account": "A-7"}
    assert trace["result"]["payload"] == {"balance": 900, "card": "***"}
    printed = run_cli(bank, "trace", trace["reach_id"])
    best = trace["decision"]["candidates"][0]
    assert f"{best['score']:.3f}  {bank.balance}" in printed
    for part in ("savings account A-7", f"agent:{bank.agent};tool:{bank.balance}", "to router", "platform", "tool"):
        assert part in printed


def test_a_session_shows_its_calls_steps_and_approvals(bank):
    traces = {item["id"]: item for item in json.loads(run_cli(bank, "trace", f"{bank.name}-chat", "--json"))}
    assert not {"lookup", "why"} & traces.keys()
    assert [(step["step"], step["status"]) for step in traces["plan"]["steps"]] == [("look", "ok"), ("pay", "ok")]
    assert traces["plan"]["steps"][1]["params"] == {"card": "***", "amount": 900}
    assert [item["status"] for item in traces["paid"]["attempts"]] == ["ok", "ok", "invalid"]
    assert (traces["paid"]["status"], traces["paid"]["text"]) == ("ok", "please charge ***")
    assert traces["paid"]["result"]["payload"] == {"receipt": "charged ***"}
    printed = run_cli(bank, "trace", f"{bank.name}-chat")
    assert "approved by admin  agreed" in printed
    assert "step pay  ok" in printed
    for query_id in ("lookup", "why"):
        assert query_id in run_cli(bank, "trace", query_id, "--agent", bank.agent)


def test_an_agent_sees_only_its_own_calls(bank):
    api, (_, key) = bank.platform.call_api, bank.platform.create_agent()
    reach_id = api("GET", "/v1/traces", key=bank.key, id="read")[0]["reach_id"]
    for name in ("read", reach_id, f"{bank.name}-chat"):
        with pytest.raises(NotFound):
            api("GET", "/v1/traces", key=key, id=name)
    assert api("GET", "/v1/calls", key=key) == []
    assert api("GET", "/v1/statistics", key=key)["tools"] == []
    for path in ("/v1/calls", "/v1/statistics", "/v1/audit", "/v1/dead-letters"):
        with pytest.raises(Forbidden):
            api("GET", path, key=key, agent=bank.agent)
    with pytest.raises(Forbidden):
        api("POST", "/v1/redrive", {}, bank.key)


def test_calls_and_changes_are_listed(bank):
    calls = json.loads(run_cli(bank, "calls", "--tool", bank.pay, "--status", "denied", "--since", "1h", "--json"))
    assert [(call["id"], call["code"]) for call in calls] == [("huge", "not_allowed")]
    assert calls[0]["reach_id"] in run_cli(bank, "calls", "--agent", bank.agent)
    assert json.loads(run_cli(bank, "calls", "--agent", bank.agent, "--until", "1h", "--json")) == []
    assert f"{bank.name}@1.0.0" in run_cli(bank, "audit", "--action", "publish")
    assert json.loads(run_cli(bank, "audit", "--actor", "nobody", "--json")) == []


def test_a_dead_letter_is_listed_without_its_sensitive_values(bank):
    produce_record(
        bank, bank.platform.topics.intents, json.dumps({"agent": bank.name, "params": {"card": CARD}}).encode()
    )
    produce_record(bank, bank.platform.topics.intents, b'{"params": {"card": "%s"' % CARD.encode())

    def find_letters():
        letters = json.loads(run_cli(bank, "dead-letters", "--json"))
        return {"unsigned", "malformed"} <= {letter["reason"] for letter in letters} and [
            letter for letter in letters if (letter["value"] or {}).get("agent") == bank.name
        ]

    assert [letter["value"]["params"] for letter in wait_until(find_letters)] == [{"card": "***"}]


def test_with_nothing_changed_diff_reports_nothing(bank, exported, untouched_backend):
    report = run_replay(bank, "diff", "--fail-on-change")
    assert (report["changes"], report["masked"], report["undecided"]) == ([], 0, 0)
    assert report["compared"] >= 21
    from_file = run_replay(bank, "diff", "--file", exported, "--fail-on-change")
    assert from_file["changes"] == []
    assert from_file["compared"] >= 7
    assert from_file["masked"] >= 12


def test_a_forged_record_is_not_replayed(bank):
    topics, agent = bank.platform.topics, create_unique_name("forger")
    call = build_call("forged", agent=agent)
    produce_record(bank, topics.commands, encode(Command(kind="answered", call=call)), [("reach-signature", b"0" * 64)])
    produce_record(bank, topics.steps, encode(call.build_result(OK)), [("reach-signature", b"0" * 64)])
    run_replay(bank, "export", "-o", path := bank.directory / "with-forgery.jsonl")
    exported = {json.loads(line)["reach_id"] for line in path.read_text().splitlines()}
    assert len(exported) > 20
    assert call.reach_id not in exported


def test_diff_reports_what_a_policy_would_change(bank, exported, untouched_backend):
    rules = [*bank.rules, f"effect:deny;tool:{bank.pay};when:params.amount == 900"]
    rules.append(f"tool:{bank.pay};approval:required;when:params.amount == 20")
    policy = bank.directory / "policy.yaml"
    policy.write_text(json.dumps([f"agent:{bank.agent};{rule}" for rule in rules]))
    report = run_replay(bank, "diff", "--policy", policy, "--tool", bank.pay, "--fail-on-change", exit_code=3)
    assert summarize_changes(report) == {"chosen": ("verdict", "awaiting_approval"), "pay": ("verdict", "denied")}
    policy.write_text("rules: []")
    report = run_replay(bank, "diff", "--policy", policy, "--file", exported, "--tool", bank.pay)
    assert summarize_changes(report)["paid"] == ("verdict", "denied")


def test_diff_reports_what_a_manifest_would_change(bank, untouched_backend):
    candidate = bank.directory / "candidate.yaml"
    candidate.write_text(bank.manifest.read_text().replace("1.0.0", "1.1.0").replace(r"A-\d+", "A-[0-6]+|A-429"))
    report = run_replay(bank, "diff", "--manifest", candidate)
    assert summarize_changes(report) == {"text": ("validity", "invalid")}
    assert f"-> {bank.balance} invalid (account)" in run_cli(
        bank, "replay", "diff", "--manifest", candidate, "--agent", bank.agent
    )
    assert bank.platform.call_api("GET", "/v1/traces", key=bank.key, id="text")[0]["version"] == "1.0.0"


@pytest.mark.parametrize("source", ["kafka", "file"])
def test_rebuild_restores_traces_and_statistics(bank, settings, source, untouched_backend):
    empty_database_url, path = settings.get_required("postgres"), bank.directory / "rebuilt.jsonl"
    run_replay(bank, "export", "-o", path)
    arguments = ["--file", path] if source == "file" else []
    first = run_replay(bank, "rebuild", *arguments, REACH_POSTGRES=empty_database_url)
    assert first["restored"] == first["events"] > 40
    assert run_replay(bank, "rebuild", *arguments, REACH_POSTGRES=empty_database_url)["restored"] == 0
    assert run_replay(bank, "rebuild", *arguments)["restored"] == 0

    async def read_restored():
        async with Database(empty_database_url) as database:
            calls = await list_calls(database, Filters())
            read = next(call for call in calls if call["id"] == "read")
            traces = await find_traces(database, Catalog(), f"{bank.name}-chat")
            return (
                calls,
                traces,
                await compute_statistics(database, 0),
                await find_recorded_result(database, read["reach_id"]),
            )

    calls, traces, totals, result = asyncio.run(read_restored())
    api = bank.platform.call_api
    assert calls == api("GET", "/v1/calls", key=bank.key)
    assert totals == api("GET", "/v1/statistics", key=bank.key, since="1970-01-01T00:00:00Z")
    # Masking a call to a misspelled tool needs the catalog, which is empty here.
    originals = api("GET", "/v1/traces", key=bank.key, id=f"{bank.name}-chat")
    assert [trace for trace in traces if trace["id"] != "typo"] == [
        trace for trace in originals if trace["id"] != "typo"
    ]
    assert (result and result.payload["card"]) == (CARD if source == "kafka" else None)


def test_export_is_masked_filtered_and_usable_by_eval(bank, exported, untouched_backend):
    assert CARD not in exported.read_text()
    assert exported.stat().st_mode & 0o077 == 0
    lines = [json.loads(line) for line in exported.read_text().splitlines()]
    since, until = (next(line["at"] for line in lines if line["id"] == name) for name in ("text", "invalid"))
    for source in ([], ["--file", exported]):
        printed = run_cli(
            bank, "replay", "export", *source, "--session", f"{bank.name}-chat", "--since", since, "--until", until
        )
        assert [json.loads(line)["id"] for line in printed.splitlines()] == ["text", "unsure", "chosen"]
    run_replay(bank, "export", "--for-eval", bank.directory / "eval")
    queries = {query.text: query.expect for query in read_dataset(bank.directory / "eval").queries}
    assert queries["take money from bank card ***"] == (bank.pay,)


def test_malformed_export_error_names_the_line(bank, exported):
    broken = bank.directory / "broken.jsonl"
    first, second, *_ = exported.read_text().splitlines()
    broken.write_text(f"\ufeff{first}\r\n\r\n{second[:-20]}")
    with pytest.raises(InvalidInput, match=r"broken\.jsonl, line 3"):
        run_replay(bank, "export", "--file", broken, "-o", bank.directory / "copy.jsonl")
    assert not list(bank.directory.glob("*copy.jsonl*"))


def test_redrive_sends_only_what_is_safe_and_only_once(bank, exported):
    before, bank.server.is_failing = len(bank.server.requests), False
    listed = {row["id"]: row["skipped"] for row in run_replay(bank, "redrive")}
    assert listed == {
        "late": "the same call was made again, as late-retry",
        "late-retry": None,
        "unanswered": None,
        "failing": None,
        "limited": None,
        "declined": "it reached its backend, or may have",
    }
    assert {row["id"]: row["skipped"] for row in run_replay(bank, "redrive", "--file", exported)} == listed
    assert all(row["skipped"] for row in run_replay(bank, "redrive", "lost", "paid", "plan", "declined", "--yes"))
    assert len(bank.server.requests) == before

    rule = {"rule": f"effect:deny;agent:{bank.agent};tool:{bank.pay};when:params.amount == 6"}
    bank.platform.call_api("POST", "/v1/policy", rule)
    outcomes = {row["id"]: row["outcome"] for row in run_replay(bank, "redrive", "--yes") if not row["skipped"]}
    assert outcomes == {"late-retry": "ok", "unanswered": "denied", "failing": "ok", "limited": "rate_limited"}
    run_replay(bank, "redrive", "--yes", "--tool", bank.pay)
    bank.platform.call_api("POST", "/v1/policy/remove", rule)
    sent = sorted(bank.server.requests[before:], key=str)
    assert sent == [("/balance", {"account": "A-503"}), ("/pay", {"card": CARD, "amount": 5})]
    assert bank.wait_for_record("late-retry", "ok")["attempt"] == 2
    assert bank.wait_for_record("late-retry", "ok")["reach_id"] in run_cli(bank, "audit", "--action", "redrive")


def test_a_dead_letter_is_sent_again_only_if_its_signature_holds(bank):
    (agent, key), topics = bank.platform.create_agent(*bank.rules), bank.platform.topics
    now, before = datetime.now(UTC).isoformat(), len(bank.server.requests)
    for amount, signed_with in ((31, key), (32, "another key")):
        intent = {"id": f"letter-{amount}", "agent": agent, "time": now, "tool": bank.pay}
        value = json.dumps(intent | {"params": {"card": CARD, "amount": amount}}).encode()
        origin = {"source": agent, "topic": topics.intents, "partition": 0, "offset": 10**9 + amount}
        signed_value = {
            "value": base64.b64encode(value).decode(),
            "signature": keys.sign(signed_with, topics.intents, value),
        }
        produce_record(
            bank, topics.dead_letters, encode(DeadLetter(reason="undeliverable", message="", **origin, **signed_value))
        )

    def find_letters():
        ids = [
            letter["id"] for letter in bank.platform.call_api("GET", "/v1/dead-letters") if letter["source"] == agent
        ]
        return len(ids) == 2 and ids

    ids = wait_until(find_letters)
    rows = json.loads(run_cli(bank, "replay", "redrive", *ids, "--yes", "--json"))
    assert [row["outcome"] or row["skipped"] for row in rows] == ["ok", "it does not prove who sent it"]
    run_cli(bank, "replay", "redrive", *ids, "--yes")
    bank.wait_for_record("letter-31", "ok", key)
    [row] = json.loads(run_cli(bank, "replay", "redrive", "--dead-letters", "--agent", agent, "--json"))
    assert row["skipped"] == "it succeeded"
    assert bank.server.requests[before:] == [("/pay", {"card": CARD, "amount": 31})]
