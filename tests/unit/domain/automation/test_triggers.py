import base64
import hmac
import json
from collections import Counter
from datetime import UTC, datetime

import pytest
from pydantic import ValidationError
from standardwebhooks import Webhook

from reach.domain.automation.loop_guard import MAX_DEPTH, admit_firings
from reach.domain.automation.signatures import read_secrets, verify_request
from reach.domain.automation.triggers import StoredTrigger, Trigger, WebhookSource, build_event
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.files import parse_files
from reach.domain.configuration.reconciliation import reconcile_catalog
from reach.domain.configuration.sections import ApplyOptions, export_configuration
from reach.operations.configuration_files import format_configuration
from reach.protocol import limits
from reach.protocol.errors import InvalidInput, Unauthenticated, Unavailable

NOW = 1_800_000_000
SECRET = "whsec_" + base64.b64encode(b"0123456789abcdef0123456789abcdef").decode()
STANDARD = WebhookSource(secret_env="SHOP_HOOK_SECRET")
DEFINITION = {"name": "paid", "agent": "a", "tool": "t.x", "source": {"topic": "orders"}}


def build_trigger(**fields):
    return Trigger.model_validate(DEFINITION | fields)


def receive_event(trigger, event, default_id="d", headers=None, at=NOW, is_read=False):
    body = event if isinstance(event, bytes) else json.dumps(event).encode()
    return build_event(trigger, body, default_id, headers or {}, at, is_read=is_read)


def sign_headers(body, secret=SECRET, at=NOW):
    signature = Webhook(secret).sign("msg_1", datetime.fromtimestamp(at, UTC), body)
    return {"webhook-id": "msg_1", "webhook-timestamp": str(at), "webhook-signature": signature}


@pytest.mark.parametrize("secret", [SECRET, SECRET.rstrip("="), SECRET.removeprefix("whsec_")])
def test_the_official_librarys_signature_is_accepted_among_others(secret):
    headers = sign_headers("é".encode(), secret, NOW - 300)
    headers["webhook-signature"] = f"v1,bm8= v1a,é {headers['webhook-signature']}"
    assert verify_request(STANDARD, ["x" * 16, secret], headers, "é".encode(), NOW) == "msg_1"


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"webhook-id": "msg_2"}, "bad_signature"),
        ({"webhook-timestamp": str(NOW + 1)}, "bad_signature"),
        (sign_headers(b"[]"), "bad_signature"),
        ({"webhook-signature": ""}, "unsigned"),
        (sign_headers(b"{}", at=NOW - 301), "bad_timestamp"),
        (sign_headers(b"{}", at=NOW + 301), "bad_timestamp"),
        ({"webhook-timestamp": "nan"}, "bad_timestamp"),
    ],
)
def test_a_changed_or_old_request_is_refused(changes, code):
    with pytest.raises(Unauthenticated) as raised:
        verify_request(STANDARD, [SECRET], sign_headers(b"{}") | changes, b"{}", NOW)
    assert raised.value.code == code


@pytest.mark.parametrize(
    ("layout", "format_digest"),
    [
        ({"header": "X-Hub-Signature-256", "prefix": "sha256="}, lambda digest: f"sha256={digest.hex()}"),
        ({"header": "X-Shopify-Hmac-Sha256", "encoding": "base64"}, lambda digest: base64.b64encode(digest).decode()),
    ],
)
def test_an_hmac_header_gives_an_id_that_no_unsigned_header_changes(layout, format_digest):
    source = WebhookSource(secret_env="SHOP_HOOK_SECRET", hmac=layout)
    headers = {layout["header"].lower(): format_digest(hmac.digest(SECRET.encode(), b"{}", "sha256"))}
    event_ids = {verify_request(source, [SECRET], headers | {"webhook-id": text}, b"{}", NOW) for text in "ab"}
    assert len(event_ids) == 1
    with pytest.raises(Unauthenticated, match=layout["header"]):
        verify_request(source, [SECRET], headers, b"{} ", NOW)


def test_a_secret_must_be_long_and_may_have_a_predecessor():
    environment = {"SHOP_HOOK_SECRET": SECRET + "\n", "SHOP_HOOK_SECRET_PREVIOUS": "p" * 16}
    assert read_secrets(STANDARD, environment) == [SECRET, "p" * 16]
    with pytest.raises(Unavailable, match="Set SHOP_HOOK_SECRET"):
        read_secrets(STANDARD, environment | {"SHOP_HOOK_SECRET": "short"})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(
            ({"source": {"webhook": {"secret_env": name}}}, "contains HOOK_SECRET")
            for name in ("REACH_SECRET", "REACH_WEBHOOK_SECRET", "PGPASSWORD", "PATH", SECRET)
        ),
        *(({"source": {"topic": topic}}, "Reach's own") for topic in ("reach.intents", "staging.reach.results.a")),
        ({"source": {"topic": "__consumer_offsets"}}, "begins with a letter"),
        ({"source": {}}, "exactly one"),
        ({"when": None}, "when is empty"),
        ({"when": "evnt.type == 1"}, "refers to evnt"),
        ({"tool": None, "steps": []}, "tool is empty"),
        ({"event_id": "headers.id"}, "refers to headers"),
    ],
)
def test_an_invalid_trigger_names_its_error(fields, message):
    with pytest.raises(ValidationError, match=message):
        build_trigger(**fields)


def test_event_data_is_a_value_with_exact_numbers():
    trigger = build_trigger(params={"note": "Re: ${event.note}", "amount": "${event.amount}"}, event_id="event.id")
    body = b'\xef\xbb\xbf{"id": 12345678901234567890123, "note": "${event.id}", "amount": 0.12345678901234567891}'
    firing = receive_event(trigger, body).firing
    assert firing.id == "trigger:paid:12345678901234567890123"
    assert '"params":{"note":"Re: ${event.id}","amount":0.12345678901234567891}' in firing.content


def test_when_is_decided_before_the_id_is_needed():
    assert receive_event(build_trigger(when='event.type == "paid"', event_id="event.id"), {"type": "ping"}) is None


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (b"id=1", "not JSON"),
        (b"[" * 40 + b"]" * 40, "nests deeper"),
        (b" " * limits.EVENT_BYTES + b"1", "over the limit"),
        ({}, "which is missing"),
        *(({"id": event_id}, "must give a string") for event_id in (None, "", True, 1.5, [1])),
    ],
    ids=lambda value: str(value)[:20],
)
def test_an_unusable_event_is_refused(event, message):
    with pytest.raises(InvalidInput, match=message):
        receive_event(build_trigger(event_id="event.id"), event)


def test_any_event_id_gives_its_own_valid_call_id():
    trigger = build_trigger(name="n" * 64, event_id="event")
    call_ids = {receive_event(trigger, text).firing.id for text in ("a" * 100, "a" * 5000, "a\0", "a ", "订单")}
    assert len(call_ids) == 5 and all(call_id.isprintable() and len(call_id) < 180 for call_id in call_ids)


def test_a_chain_that_keeps_the_trace_context_is_held_at_its_depth():
    headers, states = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "vendor=x"}, []
    for _ in range(MAX_DEPTH + 1):
        firing = receive_event(build_trigger(), {}, headers=headers).firing
        headers = {"traceparent": firing.traceparent, "tracestate": firing.tracestate}
        states.append(firing.reason)
    assert states == [None] * MAX_DEPTH + ["depth"]
    assert firing.tracestate == "reach=9,vendor=x"


def test_a_loop_without_trace_context_is_held_by_its_repeats_or_its_rate():
    trigger, counts = build_trigger(params={"order": "${event}"}, max_rate="4/m", max_repeats="2/m"), Counter()
    events = [receive_event(trigger, order, f"e{index}") for index, order in enumerate("aaabcd")]
    events += [receive_event(trigger, "a", "read", is_read=True), receive_event(trigger, "a", "later", at=NOW + 60)]
    reasons = [firing.reason for firing in admit_firings(events, counts, ())]
    assert reasons == [None, None, "max_repeats", None, None, "max_rate", None, None]


def test_only_a_new_source_moves_the_time_from_which_a_topic_is_read():
    catalog = Catalog()

    def apply_trigger(now, **fields):
        declarations = parse_files({"f.json": json.dumps({"triggers": [DEFINITION | fields]})})
        planned = reconcile_catalog(catalog, declarations, ApplyOptions(now=now, allow_unmatched=True))
        catalog.apply_changes(planned.changes, catalog.revision + 1)
        return len(planned.diff), catalog.get_policy_items(StoredTrigger)["paid"].since

    assert [apply_trigger(1), apply_trigger(2), apply_trigger(3, when="true")] == [(1, 1), (0, 1), (1, 1)]
    assert apply_trigger(4, source={"topic": "other"}) == (1, 4)
    assert export_configuration(catalog)["triggers"] == [DEFINITION | {"source": {"topic": "other"}}]
    with pytest.raises(InvalidInput, match="there is no agent a"):
        reconcile_catalog(Catalog(), parse_files({"f": json.dumps({"triggers": [DEFINITION]})}), ApplyOptions())


def test_an_export_applies_without_a_difference():
    text = """
    schedules:
      - {name: s, cron: "@daily", agent: a, tool: t.x, params: {n: 0.12345678901234567891, day: 2027-01-08, x: null}}
    triggers:
      - name: t
        agent: a
        source: {webhook: {secret_env: A_HOOK_SECRET, hmac: {header: X-Signature}}}
        steps: [{id: first, tool: t.x, params: {n: 1.0000000000000000000001e+30}}]
    """
    catalog, options = Catalog(), ApplyOptions(allow_unmatched=True)
    catalog.apply_changes(reconcile_catalog(catalog, parse_files({"f": text}), options).changes, 1)
    exported = format_configuration(export_configuration(catalog))
    assert "0.12345678901234567891" in exported
    assert reconcile_catalog(catalog, parse_files({"f": exported}), options).diff == []
