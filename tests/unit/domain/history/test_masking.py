import base64
import json

import pytest

from reach.domain.catalog.state import Catalog
from reach.domain.history.dead_letters import mask_dead_letter
from reach.domain.history.events import parse_stored_event
from reach.domain.history.mask import Mask
from reach.domain.history.masking import mask_events
from reach.domain.history.trace import build_trace
from reach.operations.replay.export_format import encode_line
from reach.protocol.call import Command, DeadLetter, Invocation
from reach.protocol.result import Outcome, build_failed_outcome, build_rejected_outcome
from reach.protocol.structs import encode
from reach.protocol.tool import ToolSpec
from support.history_events import OK, build_answered_events, build_call, build_events, build_target

CARD = "4111111111111111"


def render_masked(events, catalog=None):
    """Return the trace of `events`, and the combined text of their trace and their export line."""
    events = mask_events(events, catalog or Catalog())
    return build_trace(events), json.dumps(build_trace(events)) + encode_line(events).decode()


def build_catalog(**fields):
    catalog = Catalog()
    spec = ToolSpec(
        tool_id="stock.query", version="1.0.0", name="", description="", group="g", effect="write", **fields
    )
    catalog.apply_changes({"tool/shop@1.0.0/stock.query": spec}, 1)
    return catalog


@pytest.mark.parametrize(
    ("value", "text", "expected"),
    [
        (CARD, f"card x{CARD}y refused", "card x***y refused"),
        (100, "PIN 100 for P-1000", "PIN *** for P-1000"),
        ("张三", "给张三退款", "给***退款"),
        ("Ann@Example.com", "GET /?to=ann%40example.com: 404", "GET /?to=***: 404"),
        ('é"secret', 'İ got "\\u00e9\\"secret"', 'İ got "***"'),
        ({"number": ["abcdef", "defghi"]}, "<abcdefghi>", "<***>"),
        (True, "it is True", "it is True"),
    ],
)
def test_sensitive_value_is_masked_inside_text(value, text, expected):
    mask = Mask(["card"])
    mask.add_sensitive_values({"order": [{"card": value}]})
    assert mask.mask_text(text) == expected


def test_sensitive_value_is_masked_in_every_step_of_a_plan():
    steps = [{"id": "find", "tool": "card.find"}, {"id": "pay", "tool": "pay", "params": {"ref": "${steps.find.card}"}}]
    plan = build_call(
        "plan", other_fields={"steps": steps}, tool=None, user={"note": f"has {CARD}"}, sensitive=["card"]
    )
    find, pay = (build_call(key, reach_id=f"{plan.reach_id}.{key}", other_fields=None) for key in ("find", "pay"))
    declined = build_failed_outcome("failed", "declined", f"{CARD} was declined")
    events = [
        *build_events(Command(kind="admit", call=plan), plan.build_result(declined)),
        *build_answered_events(
            find, Outcome(status="ok", payload={"card": CARD, "by": {CARD: int(CARD)}, "bank": "First"})
        ),
        *build_answered_events(pay, declined, params={"ref": CARD}),
    ]
    trace, exposed_text = render_masked(events)
    assert CARD not in exposed_text
    assert plan.digest[:16] not in exposed_text
    assert trace["result"]["error"]["message"] == "*** was declined"
    assert trace["steps"][0]["result"]["payload"] == {"card": "***", "by": {"***": "***"}, "bank": "First"}
    assert [step["status"] for step in trace["steps"]] == ["ok", "failed"]
    assert render_masked(mask_events(events, Catalog())) == (trace, exposed_text)


def test_sensitive_name_does_not_mask_protocol_fields():
    call = build_call("a", sensitive=["status", "id", "tool"])
    trace, _ = render_masked(build_answered_events(call, Outcome(status="ok", payload={"status": "ok", "n": 1})))
    assert (trace["status"], trace["id"], trace["result"]["payload"]) == ("ok", "a", {"status": "***", "n": 1})


@pytest.mark.parametrize("tool", ["stock.query", "stock.qeury"])
def test_field_marked_sensitive_after_the_call_is_masked(tool):
    call = build_call("a", tool=tool, other_fields={"tool": tool, "params": {"card": CARD, "sku": "P-1"}})
    events = build_events(
        Command(kind="refuse", call=call, outcome=build_rejected_outcome("no_match", "unknown_tool", "None."))
    )
    assert render_masked(events, build_catalog(sensitive=["card"]))[0]["params"] == {"card": "***", "sku": "P-1"}
    assert render_masked(events, build_catalog())[0]["params"]["card"] == CARD


def test_a_sentence_is_masked_though_no_parameter_was_taken_from_it():
    schema = {"type": "object", "properties": {"voucher": {"type": "string", "pattern": r"V-\d+"}}}
    text = "pay P-1000 with V-77 or 4111 1111 1111 1111, and mail ann@example.com"
    events = build_events(Command(kind="answered", call=build_call("a", other_fields={"text": text})))
    trace, _ = render_masked(events, build_catalog(sensitive=["voucher"], parameters=schema))
    assert trace["text"] == "pay P-1000 with *** or ***, and mail ***"


def test_result_is_withheld_without_its_request():
    lookup, outcome = build_call("b", other_fields={"get": "a"}), Outcome(status="ok", payload={"card": CARD})
    assert (
        CARD
        not in render_masked(build_events(Command(kind="get", call=lookup), lookup.build_result(outcome, about="a")))[1]
    )
    assert CARD not in render_masked(build_events(build_call("a").build_result(outcome)))[1]


def test_a_call_without_sensitive_values_is_left_as_it_is():
    call = build_call("a", sensitive=["card"])
    events = build_events(Invocation(call=call, target=build_target()), call.build_result(OK))
    assert mask_events(events, Catalog()) == events


@pytest.mark.parametrize(
    ("name", "is_masked"),
    [
        *((name, True) for name in ("access_token", "accessToken", "X-API-Key", "authorization_header", "Cookie")),
        *((name, True) for name in ("new_password", "clientSecret", "APIKey", "auth_header", "password_confirmation")),
        *((name, False) for name in ("page_token", "nextPageToken", "secret_name", "authorization_id", "author")),
        *((name, False) for name in ("key", "max_tokens", "token_type", "secretary", "idempotency_key")),
    ],
)
def test_a_credential_is_masked_by_its_name(name, is_masked):
    trace, _ = render_masked(build_answered_events(build_call("a"), params={name: "s3cr3t-value"}))
    assert trace["params"] == {name: "***" if is_masked else "s3cr3t-value"}


def test_a_credential_is_masked_by_its_format():
    token = "eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhbm4ifQ.c2lnbmF0dXJl"
    call = build_call("a", other_fields={"tool": "stock.query", "text": f"use {token} for the bearer of this note"})
    trace, exposed_text = render_masked(
        build_answered_events(call, build_failed_outcome("failed", "denied", "Bearer abcdef0123456789 has expired"))
    )
    assert trace["text"] == "use *** for the bearer of this note"
    assert "abcdef0123456789" not in exposed_text


@pytest.mark.parametrize(
    ("params", "rendered", "expected"),
    [
        ({"ref": "${steps.find.salary / 12}", "n": 3}, {"ref": 7500, "n": 3}, {"ref": "***", "n": 3}),
        ({"to": ["x", "${steps['find'].salary + 1}"]}, {"to": ["x", 90001]}, {"to": ["x", "***"]}),
        ({"ref": "was ${steps.find.salary}"}, {"ref": "was 90000"}, {"ref": "was ***"}),
        ({"ref": "was ${steps.find.salary}"}, {"ref": "was 85000"}, {"ref": "***"}),  # From before a restart.
        ({"ref": "${steps.find.grade}"}, {"ref": "senior"}, {"ref": "senior"}),
    ],
)
def test_a_value_that_a_plan_computes_from_a_sensitive_one_is_masked(params, rendered, expected):
    steps = [{"id": "find", "tool": "find"}, {"id": "pay", "tool": "pay", "params": params}]
    plan = build_call("plan", other_fields={"steps": steps}, tool=None, sensitive=["salary"])
    find, pay = (build_call(key, reach_id=f"{plan.reach_id}.{key}", other_fields=None) for key in ("find", "pay"))
    events = [
        *build_events(Command(kind="admit", call=plan)),
        *build_answered_events(find, Outcome(status="ok", payload={"salary": 90000, "grade": "senior"})),
        *build_answered_events(pay, params=rendered),
    ]
    assert render_masked(events)[0]["steps"][1]["params"] == expected


def test_a_value_that_a_later_step_takes_as_sensitive_is_masked_before_that_step_runs():
    steps = [{"id": "find", "tool": "find"}, {"id": "pay", "tool": "pay", "params": {"card": "${steps.find.pans[1]}"}}]
    plan = build_call("plan", other_fields={"steps": steps}, tool=None, sensitive=["card"])
    find = build_call("find", reach_id=f"{plan.reach_id}.find", other_fields=None)
    events = [
        *build_events(Command(kind="admit", call=plan)),
        *build_answered_events(find, Outcome(status="ok", payload={"pans": ["x", CARD]})),
    ]
    assert render_masked(events)[0]["steps"][0]["result"]["payload"] == {"pans": ["x", "***"]}


def test_a_dead_letter_of_a_step_is_shown_without_its_data():
    step = build_call("pay", reach_id=f"{'a' * 32}.pay", other_fields=None)
    value = base64.b64encode(encode(Invocation(call=step, target=build_target(params={"ref": CARD})))).decode()
    letter = DeadLetter(reason="bad_signature", message="", source="", topic="t", partition=0, offset=0, value=value)
    event = mask_dead_letter(parse_stored_event("dl-1", 0, "dead_letter", 0, 0, False, encode(letter)), Catalog())
    document = json.loads(base64.b64decode(event.content.value))
    assert (document["call"]["tool"], document["target"]) == ("stock.query", "***")
