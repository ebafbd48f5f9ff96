"""The order of the router's stages: which intents wait for a catalog refresh, and which are decided again."""

import asyncio
import json
import time
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from reach.domain.catalog.items import Principal, build_rule_key
from reach.domain.decision.verdict import DecisionDefaults
from reach.domain.policy.rule import parse_rule
from reach.protocol import keys
from reach.protocol.messages import SIGNATURE
from reach.services.router import background_decisions
from reach.services.router import router as router_module
from reach.services.router.background_decisions import BackgroundDecider
from reach.services.router.result_shards import ShardRegistry
from reach.services.router.router import Router
from reach.settings import Settings
from support.catalogs import build_catalog, build_tool, summarize_verdict

SIGNER = Settings(secret="s" * 32).build_signer()
KEY_ID, NEW_KEY_ID = SIGNER.keyring.generate_key_id(), SIGNER.keyring.generate_key_id()
INTENTS = {
    "read": {"tool": "get"},
    "write": {"tool": "put"},
    "hidden": {"tool": "audit"},
    "malformed": {"tool": 7},
    "cancel": {"cancel": "earlier"},
    "text": {"text": "get it"},
    "list": {"find": {"limit": 5}},
    "large": {"tool": "get", "user": {"id": "u", "note": "," * 2000}},
    "large_mistyped": {"tool": "put", "params": {"n": [1.5] * 2000}},
    "large_invalid": {"tool": list(range(2000))},
    **{
        name: {"params": {"items": list(range(1000))}, "steps": [{"id": "a", "tool": "put", "params": {"n": source}}]}
        for name, source in {
            "costly": "${size(params.items.map(x, x))}",
            "mistyped": "${params.items.map(x, x)}",
            "endless": "${size(params.items.map(x, params.items.map(y, y)))}",
        }.items()
    },
}


@pytest.fixture(autouse=True)
def keep_batches_whole(monkeypatch):
    monkeypatch.setattr(router_module, "MAX_DECIDING_S", 60)


def build_rule_change(text):
    rule = parse_rule(text)
    return {build_rule_key(rule): rule}


def build_key_change(key_id):
    return {"principal/agent/bot": Principal(kind="agent", name="bot", roles=["clerk"], keys={key_id: None})}


class RecordingCollaborators:
    """The router's follower, text router and dispatcher. It logs their calls; a refresh applies `pending_changes`."""

    def __init__(self, catalog_age_s, pending_changes):
        tools = [
            build_tool("get"),
            build_tool("put", "write", properties={"n": {"type": "integer"}}),
            build_tool("audit", group="finance"),
        ]
        self.catalog = build_catalog(tools, "role:clerk;resource:shop;approval:none")
        self.catalog.apply_changes(build_key_change(KEY_ID), 5)
        self.confirmed_at, self.unreadable_records = time.monotonic() - catalog_age_s, {}
        self.pending_changes, self.log = pending_changes, []

    async def catch_up(self):
        self.log.append("refresh")
        if self.pending_changes:
            self.catalog.apply_changes(self.pending_changes, 6)

    def enqueue_job(self, agent, job):
        self.log.append("text:queued")
        return True

    def send_dead_letter(self, record, error):
        self.log.append(error.code)

    def forward_undecided(self, verified):
        self.log.append(f"{verified.call.id}:forwarded")

    def send_result(self, verified, outcome):
        self.log.append(f"{verified.call.id}:{outcome.status}")

    async def dispatch_verdicts(self, decided, now):
        self.log += [f"{verified.call.id}:{summarize_verdict(verdict)}" for verified, verdict in decided]


def build_record(name, key_id):
    value = json.dumps({"id": name, "agent": "bot", "time": datetime.now(UTC).isoformat(), **INTENTS[name]}).encode()
    key = SIGNER.keyring.get_key("agent", "bot", key_id)
    headers = {SIGNATURE: keys.sign(key, "intents", value).encode()}
    return SimpleNamespace(topic="intents", value=value, headers=headers, appended_at=time.time(), revoked=False)


async def handle_batch(names, pending_changes=None, catalog_age_s=-60, key_id=KEY_ID):
    """Return the log. The default age is negative, so that the catalog stays recent on a slow machine."""
    fakes = RecordingCollaborators(catalog_age_s, pending_changes)
    decider = BackgroundDecider(fakes.catalog)
    router = Router(fakes, DecisionDefaults(), SIGNER, fakes, fakes, ShardRegistry(None), decider)
    await router.handle_batch([build_record(name, key_id) for name in names.split()])
    async with asyncio.timeout(60):
        while len(fakes.log) - fakes.log.count("refresh") < len(names.split()):
            await asyncio.sleep(0.005)
    await router.stop()
    return " ".join(fakes.log)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("read", "read:allowed"),
        ("cancel malformed", "cancel:forwarded malformed:forwarded"),
        ("write", "refresh write:allowed"),
        ("read write", "refresh read:allowed write:allowed"),
        ("hidden read", "read:allowed refresh hidden:denied"),
        ("text list read", "read:allowed refresh text:queued list:ok"),
    ],
)
async def test_only_allowed_reads_and_forwarded_intents_skip_the_refresh(names, expected):
    assert await handle_batch(names) == expected


async def test_a_read_waits_for_the_refresh_of_an_old_catalog():
    deny = build_rule_change("effect:deny;role:*;tool:get")
    assert await handle_batch("read", deny, catalog_age_s=2) == "refresh read:denied"


@pytest.mark.parametrize(
    ("names", "changes", "key_id", "expected"),
    [
        ("write", build_rule_change("effect:deny;role:*;tool:put"), KEY_ID, "refresh write:denied"),
        ("hidden read", build_rule_change("role:*;tool:audit"), KEY_ID, "read:allowed refresh hidden:allowed"),
        ("write", build_key_change(NEW_KEY_ID), KEY_ID, "refresh bad_signature"),
        ("cancel read", build_key_change(NEW_KEY_ID), NEW_KEY_ID, "refresh cancel:forwarded read:allowed"),
        ("read", None, NEW_KEY_ID, "refresh bad_signature"),
    ],
    ids=["new deny rule", "new allow rule", "revoked key", "new key", "unknown key"],
)
async def test_a_catalog_change_is_applied_to_the_intents_that_waited(names, changes, key_id, expected):
    assert await handle_batch(names, changes, key_id=key_id) == expected


async def test_costly_plans_get_their_verdicts_after_the_rest_of_their_batch():
    expected = "refresh write:allowed costly:allowed mistyped:invalid endless:invalid"
    assert await handle_batch("costly mistyped endless write") == expected


@pytest.mark.parametrize(
    ("names", "changes", "key_id", "expected"),
    [
        ("large write", None, KEY_ID, "refresh write:allowed large:allowed"),
        ("large_invalid read", None, KEY_ID, "read:allowed refresh large_invalid:forwarded"),
        ("large_mistyped write", None, KEY_ID, "refresh write:allowed large_mistyped:invalid"),
        ("large", build_key_change(NEW_KEY_ID), KEY_ID, "refresh bad_signature"),
        ("large", build_key_change(NEW_KEY_ID), NEW_KEY_ID, "refresh large:allowed"),
    ],
)
async def test_a_large_record_is_verified_after_the_rest_of_its_batch(names, changes, key_id, expected):
    assert await handle_batch(names, changes, key_id=key_id) == expected


async def test_a_batch_that_takes_too_long_is_split(monkeypatch):
    monkeypatch.setattr(router_module, "MAX_DECIDING_S", 0)
    assert await handle_batch("read write") == "read:allowed refresh write:allowed"


async def test_a_background_scan_is_repeated_if_a_rule_changes_meanwhile(monkeypatch):
    monkeypatch.setattr(background_decisions, "MAX_INLINE_TOOLS", 0)
    catalog, loop = build_catalog([build_tool("get")], "role:clerk;resource:shop"), asyncio.get_running_loop()

    async def add_rule():
        catalog.apply_changes(build_rule_change("effect:deny;role:*;tool:get"), 9)

    def count_rules(snapshot):
        if snapshot.revision < 9:
            asyncio.run_coroutine_threadsafe(add_rule(), loop).result()
        return len(snapshot.rules)

    decider = BackgroundDecider(catalog)
    assert await decider.scan_catalog("bot", count_rules) == 2
    decider.close()
