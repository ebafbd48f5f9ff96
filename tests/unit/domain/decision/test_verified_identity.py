"""How the router verifies an assertion, and what policy does with the identity."""

import json
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest

from reach.domain.catalog.items import Principal, build_principal_key
from reach.domain.decision.intent_verification import IntentVerifier
from reach.domain.ledger.join_keys import compute_join_key
from reach.protocol import keys
from reach.protocol.identity import Assertion, Identity, remove_assertions, sign_assertion
from reach.protocol.messages import SIGNATURE, MessageSigner
from reach.protocol.structs import encode
from reach.protocol.topics import Topics
from support.catalogs import MONDAY_NOON_UTC, build_catalog, build_tool, decide_fields, summarize_verdict

OLD_KEYRING, KEYRING = keys.Keyring("o" * 32), keys.Keyring("n" * 32, ["o" * 32])
KEY_ID = KEYRING.generate_key_id()
IDENTITY = Identity("https://provider.test", "u1", "u1@b.test", ("support",))
TOOLS = [build_tool("get"), build_tool("pay", "write", properties={"note": {"type": "string"}})]
SUPPORT, GUEST = {"subject": "u1", "groups": ["staff", "support"]}, {"subject": "u2"}


def build_assertion(identity=IDENTITY, agent="bot", expires_at=MONDAY_NOON_UTC + 60, keyring=KEYRING):
    return sign_assertion(keyring, Assertion(agent, identity, expires_at))


def verify_fields(routed_at=MONDAY_NOON_UTC, **fields):
    catalog, topic = build_catalog(TOOLS), Topics().intents
    catalog.apply_changes(
        {build_principal_key("agent", "bot"): Principal(kind="agent", name="bot", keys={KEY_ID: None})}, 5
    )
    time = datetime.fromtimestamp(MONDAY_NOON_UTC, UTC).isoformat()
    value = json.dumps({"id": "a1", "agent": "bot", "time": time, "tool": "pay", **fields}).encode()
    headers = {SIGNATURE: keys.sign(KEYRING.get_key("agent", "bot", KEY_ID), topic, value).encode()}
    record = SimpleNamespace(topic=topic, value=value, headers=headers, appended_at=MONDAY_NOON_UTC)
    return IntentVerifier(catalog, MessageSigner(KEYRING, Topics())).verify_record(record, routed_at)


@pytest.mark.parametrize("keyring", [KEYRING, OLD_KEYRING])
def test_an_assertion_gives_the_identity_however_late_it_is_routed_and_is_not_kept(keyring):
    assertion = build_assertion(keyring=keyring)
    verified = verify_fields(routed_at=MONDAY_NOON_UTC + 3000, assertion=assertion)
    assert verified.call.identity == verified.intent.identity.to_identity() == IDENTITY
    assert assertion.encode() not in encode(verified.call) + encode(verified.intent)


@pytest.mark.parametrize(
    ("fields", "code"),
    [
        ({"assertion": build_assertion(expires_at=MONDAY_NOON_UTC - 1)}, "assertion_expired"),
        ({"assertion": build_assertion(agent="other")}, "bad_assertion"),
        ({"assertion": build_assertion(keyring=keys.Keyring("x" * 32))}, "bad_assertion"),
        (
            {"assertion": build_assertion(IDENTITY.replace(subject="u2"))[:-64] + build_assertion()[-64:]},
            "bad_assertion",
        ),
        ({"assertion": ""}, "bad_assertion"),
        ({"assertion": {"subject": "u1"}}, "bad_assertion"),
        ({"assertion": "é" * 20_000}, "bad_assertion"),
        ({"identity": SUPPORT}, "unverified_identity"),
        ({"identity": SUPPORT, "explain": True}, "unverified_identity"),
    ],
)
def test_an_identity_that_the_platform_has_not_signed_for_this_agent_is_denied(fields, code):
    verified = verify_fields(**fields)
    assert (verified.intent, verified.rejection.status, verified.rejection.error.code) == (None, "denied", code)


def test_a_stated_identity_does_not_replace_the_assertions():
    assert verify_fields(assertion=build_assertion(), identity=GUEST).intent.identity.subject == "u1"


def test_the_digest_and_the_join_key_depend_only_on_the_issuer_and_the_subject():
    target = decide_fields(build_catalog(TOOLS, "role:*;resource:*"), tool="pay").target

    def compute_keys(**fields):
        call = verify_fields(**fields).call
        return call.digest, compute_join_key(call, target, None, None)

    renewed = build_assertion(IDENTITY.replace(email=None, groups=()), expires_at=MONDAY_NOON_UTC + 99)
    assert compute_keys(assertion=renewed) == compute_keys(assertion=build_assertion())
    identities = (IDENTITY, IDENTITY.replace(subject="u2"), IDENTITY.replace(issuer="https://other.test"))
    pairs = [compute_keys(), *(compute_keys(assertion=build_assertion(identity)) for identity in identities)]
    assert [len(set(values)) for values in zip(*pairs, strict=True)] == [4, 4]


def test_only_assertions_are_removed_from_a_dead_letter():
    lookalike = build_assertion().partition(".")[0]
    value = json.dumps({"assertion": build_assertion(), "params": {"assertion": lookalike}}).encode()
    assert json.loads(remove_assertions(value)) == {"assertion": "removed", "params": {"assertion": lookalike}}


ALLOW_ALL = "role:*;tool:pay;approval:none"


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        (["group:support;tool:pay;approval:none"], ["allowed", "denied", "denied"]),
        (["agent:other;group:support;tool:pay;approval:none"], ["denied", "denied", "denied"]),
        (["group:*;tool:pay;approval:none"], ["allowed", "allowed", "denied"]),
        ([ALLOW_ALL, "effect:deny;group:sup*;tool:pay"], ["denied", "allowed", "denied"]),
        ([ALLOW_ALL, "effect:deny;group:support;tool:pay;when:params.note == 'x'"], ["allowed", "allowed", "allowed"]),
        ([ALLOW_ALL, "group:support;tool:pay;approval:required"], ["approval", "allowed", "approval"]),
        ([f"{ALLOW_ALL};when:identity.subject != 'u2'"], ["allowed", "denied", "denied"]),
        ([f"{ALLOW_ALL};when:identity == null || 'staff' in identity.groups"], ["allowed", "denied", "allowed"]),
        ([ALLOW_ALL, "effect:deny;role:*;tool:pay;when:identity.email == 'x'"], ["denied", "denied", "denied"]),
    ],
)
def test_rules_decide_for_a_member_a_guest_and_no_user(rules, expected):
    catalog = build_catalog(TOOLS, *rules)
    # The label imitates an identity, and has no effect.
    fields = {"tool": "pay", "params": {"note": "n"}, "user": SUPPORT}
    verdicts = [decide_fields(catalog, identity=identity, **fields) for identity in (SUPPORT, GUEST, None)]
    assert list(map(summarize_verdict, verdicts)) == expected


def test_each_user_sees_their_own_tools_through_the_agents_cache():
    catalog = build_catalog(TOOLS, "group:support;tool:pay", "role:*;tool:get", "effect:deny;group:support;tool:get")
    identities = [IDENTITY, IDENTITY.replace(groups=()), None]
    for _ in range(2):
        visible_keys = [
            catalog.get_visible_keys("bot", None, debug=False, default_allow=False, identity=identity)
            for identity in identities
        ]
        assert visible_keys == [{"pay@1.0.0"}, {"get@1.0.0"}, set()]


def test_a_plan_that_reads_identity_needs_one():
    catalog = build_catalog(TOOLS, ALLOW_ALL)
    steps = [{"id": "a", "tool": "pay", "params": {"note": "${identity.subject}"}}]
    assert decide_fields(catalog, steps=steps, identity=GUEST).plan
    assert decide_fields(catalog, steps=steps).rejection.error.code == "identity_required"


def test_a_tool_that_acts_as_the_user_asks_for_no_approval_without_one():
    catalog = build_catalog([build_tool("pay", "write", on_behalf_of="user")], "role:*;tool:pay")
    assert summarize_verdict(decide_fields(catalog, tool="pay", identity=GUEST)) == "approval"
    assert decide_fields(catalog, tool="pay").rejection.error.code == "identity_required"
