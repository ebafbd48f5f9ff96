"""For any input, each parser returns a usable value or raises its documented error."""

import copy
import json
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import reach_shop
from reach.domain.catalog.items import Principal, build_principal_key
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.policy_file import parse_policy
from reach.domain.decision.intent_verification import IntentVerifier, UnverifiableRecordError
from reach.domain.decision.intents import decide_intent
from reach.domain.decision.plans import find_references
from reach.domain.decision.verdict import DecisionDefaults
from reach.domain.history.filters import Filters
from reach.domain.policy.rule import Rule, parse_rule
from reach.manifest import parse_manifest
from reach.operations.replay.export_format import read_lines
from reach.protocol import expressions, json_codec, keys
from reach.protocol.call import Call
from reach.protocol.errors import InvalidInput, Unauthenticated
from reach.protocol.messages import SIGNATURE, MessageSigner
from reach.protocol.structs import encode
from reach.protocol.topics import Topics
from reach.protocol.units import parse_rate
from reach.protocol.yaml_loader import load_yaml
from reach_connector.tooling.importers import ImportOptions, import_spec
from support.catalogs import MONDAY_NOON_UTC as NOW
from support.catalogs import build_catalog, build_tool, decide_fields
from support.fuzzing import FUZZ, build_fuzz_settings

pytestmark = pytest.mark.timeout(3600 if FUZZ else 180)


def token_texts(words, max_tokens=12):
    """Generate text from a language's own tokens, which reaches deeper into its parser than random characters."""
    word = st.sampled_from([*words.split(" "), " ", "\n", "\0", "é", "９", "9" * 30, "9" * 400])
    return st.lists(word | st.characters(codec="utf-8"), max_size=max_tokens).map("".join)


EDGE_VALUES = st.sampled_from(
    [
        *(None, True, 0, -1, 0.5, 2**31, 2**64, 10**400, 1e308, "", " ", "\0", "*", "(", "{", "{x}", "${", "${x}", "#"),
        *("#/", "a.b", "9" * 400 + "d", "0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "http://[", "object"),
        *([], {}, [[]], [None], [{}], {"": {}}, {"$ref": "#"}, {"type": []}, {"type": "array"}, {"name": "x"}),
    ]
)
VALUES = st.recursive(
    EDGE_VALUES | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=4,
)


def iter_locations(node):
    for key in list(node) if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ():
        yield node, key
        yield from iter_locations(node[key])


@st.composite
def mutated_documents(draw, *documents):
    """Generate one of the valid `documents` with up to three values replaced, moved or removed."""
    document = copy.deepcopy(draw(st.sampled_from(documents)))
    for _ in range(draw(st.integers(1, 3))):
        if locations := list(iter_locations(document)):
            (node, key), (other, other_key) = (locations[draw(st.integers(0, len(locations) - 1))] for _ in range(2))
            node[key] = copy.deepcopy(draw(EDGE_VALUES | VALUES | st.just(other[other_key])))
            if draw(st.integers(0, 5)) == 5:
                del node[key]
    return document


def encode_json(value):
    return json.dumps(value).encode()


CATALOG: Catalog = build_catalog(
    [build_tool("get", properties={"n": {"type": "integer"}, "at": {"type": "number"}}), build_tool("put", "write")],
    "role:clerk;resource:shop",
)
KEYRING = keys.Keyring("s" * 32)
KEY_ID = keys.compute_fingerprint("s" * 32) + "00000001"
KEY = KEYRING.get_key("agent", "bot", KEY_ID)
BOT = Principal(kind="agent", name="bot", roles=["clerk"], keys={KEY_ID: None})
CATALOG.apply_changes({build_principal_key("agent", "bot"): BOT}, CATALOG.revision + 1)
VERIFIER = IntentVerifier(CATALOG, MessageSigner(KEYRING, Topics()))
TIME = "2027-01-04T12:00:00Z"
HEAD = {"id": "a", "agent": "bot", "time": TIME, "session": "s", "user": {"id": 1}, "attempt": 1, "ttl_s": 5}
STEPS = [
    {"id": "a", "tool": "get", "params": {"n": "${user.id}"}, "version": "^1"},
    {"id": "b", "tool": "put", "after": ["a"], "when": "steps.a.n > 1", "purpose": "p"},
]
INTENTS = [
    HEAD | {"tool": "get", "params": {"n": "1", "at": 2}, "version": "1", "not_before": TIME, "max_bytes": 500},
    HEAD | {"steps": STEPS, "mode": "parallel", "snapshot": {"id": "t", "time": TIME}},
    HEAD | {"find": {"text": "stock", "limit": 3}},
]


def verify_intent(value):
    headers = {SIGNATURE: keys.sign(KEY, "intents", value).encode()}
    return VERIFIER.verify_record(SimpleNamespace(topic="intents", value=value, headers=headers, appended_at=NOW), NOW)


def has_original_sender(value):
    """Return True if `value` is JSON with the agent and id of HEAD, so that it must receive a result."""
    try:
        fields = json.loads(value)
    except ValueError, RecursionError:
        return False
    return isinstance(fields, dict) and (fields.get("agent"), fields.get("id")) == ("bot", "a")


@build_fuzz_settings(150)
@given(mutated_documents(*INTENTS).map(encode_json) | st.binary(max_size=20))
@example(b'{"agent": "bot", "id": "a", "params": ' + b"[" * 100_000)
@example(b'{"agent": "bot", "id": "a", "tool": "get", "params": {"at": 1e999}}')
def test_intents(value):
    try:
        verified = verify_intent(value)
    except UnverifiableRecordError as error:
        assert error.code in ("malformed", "unknown_agent", "bad_id") and not has_original_sender(value)
        return
    assert Call.from_json(encode(verified.call)).agent == "bot"
    if not (intent := verified.intent):
        assert (verified.rejection.status, verified.rejection.started) == ("invalid", False)
    elif intent.tool or intent.steps:
        verdict = decide_intent(intent, CATALOG, DecisionDefaults(), NOW)
        assert encode(verdict.rejection or verdict.plan or verdict.target)


@build_fuzz_settings(150)
@given(
    token_texts("1 0 2 1.0.0 . ^ ~ >= < = == || - x * , v + alpha", 8).filter(lambda text: text.isprintable() and text)
)
def test_version_ranges(text):
    verdict = decide_fields(CATALOG, tool="get", version=text[:200])
    assert verdict.target or verdict.rejection.error.message


RULE = {"role": "a", "tool": ["b"], "action": "read", "window": "mon 09:00-10:00 UTC", "rate": "5/s", "when": "true"}
WINDOWS = token_texts("mon fri - , 09:00 24:00 99:59 UTC Asia/Shanghai Asia / .. tzdata.zi __init__.py")
AMOUNTS = token_texts("1 0 5 . / s ms m d e - 1/ 1/1", 5)


@build_fuzz_settings(200)
@given(
    token_texts("role:a; tool:b; effect: deny action: when: rate: window: approver: ; ： ' \" \\ , *")
    | mutated_documents(RULE)
    | WINDOWS.map(lambda text: RULE | {"window": text})
    | AMOUNTS.map(lambda text: RULE | {"rate": text})
    | AMOUNTS.map(lambda text: RULE | {"approval_timeout": text})
)
@example(RULE | {"rate": "1/" + "9" * 400 + "d"})
@example(RULE | {"window": "a" + " " * 30_000 + "! !"})
@example(RULE)
def test_rules_with_their_windows_rates_and_durations(written):
    try:
        rule = parse_rule(written)
    except InvalidInput as error:
        assert error.message and written != RULE
    else:
        assert Rule.model_validate_json(encode(rule)).id == rule.id
        assert parse_rate(rule.rate or "1/s")[1] < 1e11


@build_fuzz_settings(60)
@given(AMOUNTS | token_texts("2027-01-02 0001-01-01 9999-12-31 T 23:59 Z + -", 5))
@example("5m")
@example("2027-01-02")
def test_times_in_filters(text):
    try:
        filters = Filters.parse(since=text)
    except InvalidInput as error:
        assert error.message and text not in ("5m", "2027-01-02")
    else:
        since = filters.to_query_parameters()["since"]
        assert Filters.parse(since=since).since == pytest.approx(filters.since, abs=1)


CEL = token_texts(
    "steps.a user params l s 1 0 -1 1u 1e308 'x' \" ''' r b null true . , ( ) [ ] { } : ? + / % == && ! in // $ ${ "
    "l.map(x, l.filter(x, .all(x, .map( x x) .? [? size( has( concat( int( timestamp( duration( .matches( l[ s[",
    10,
)
TERMS = st.recursive(
    st.sampled_from(["l", "s", "x", "user", "1", "'a'", "r'\\'", "[]", "{}", ".l", "1.5", "b'\\xff'", "map"]),
    lambda term: st.builds(
        str.format,
        st.sampled_from(
            [
                *("{}.map(x, {})", "{}.filter(x, {})", "{}.all(x, {})", "{}[{}]", "({} + {})", "[{}, {}]", "{}.id"),
                *("{{{}: {}}}", "concat({}, {})", "{} in {}", "{}.map({})", "{}.map(x, true, {})", "{}.size() // {}\n"),
            ]
        ),
        term,
        term,
    ),
    max_leaves=8,
)


@build_fuzz_settings(200)
@given(CEL | TERMS)
@example("[" * 400 + "l.map(x, x)" + "]" * 400)
@example("'\\" * 300_000)
def test_expressions_and_plan_references(source):
    variables = {"l": [1, [2], {"id": 3}], "s": "é", "user": {"id": 2**63}, "steps": {"a": None}}
    for template in (source, "${" + source + "}"):
        try:
            rendered = expressions.render(template, variables)
        except expressions.ExpressionError:
            assert "${" in template
        else:
            assert rendered == template or "${" in template
            assert json_codec.decode(json_codec.encode(rendered)) == rendered
        with suppress(expressions.ExpressionError):
            find_references(template)


def build_exponential_aliases(line):
    return ("rules:\n- &a0 {k: v}\n" + "".join(line.format(n + 1, n) for n in range(60))).encode()


YAML = token_texts(
    "rules: role: a - : ? [ ] { } , &a *a <<: | > ' \" # --- % \\ud83d \\ude00 \\U99999999 1 1e999 ! "
    "!!int !!float !!bool !!null !!binary !!timestamp !!set !!omap !!map !!seq !!str !!merge"
)


@build_fuzz_settings(200)
@given(YAML.map(str.encode) | YAML.map(lambda text: text.encode("utf-16")) | st.binary(max_size=20))
@example(b"a: !!int x")
@example(b"a: !!bool x")
@example(b"a: !!map x")
@example(b"a: !!timestamp 2027-13-45")
@example(b"a: " + b"9" * 5000)
@example(b'a: "\\ud83d\\ude00" # \xff')
@example(b"rules: &a [{role: a, tool: b, action: *a}]")
@example(b"[" * 100_000)
@example(b"- {role: a, tool: b, action: " + b"[" * 900 + b"]" * 900 + b"}")
@example(
    build_exponential_aliases("- &a{0} [*a{1}, *a{1}]\n")
    .replace(b"rules:\n", b"rules:\n- action:\n ")
    .replace(b"\n- &", b"\n - &")
)
@example(build_exponential_aliases("- &a{0} {{<<: [*a{1}, *a{1}]}}\n"))
def test_yaml_as_a_policy_and_as_a_manifest(content):
    for parse in (parse_policy, parse_manifest):
        try:
            parse(content, "the file")
        except InvalidInput as error:
            assert "the file" in error.message


SHOP = load_yaml((Path(reach_shop.__file__).parent / "shop.yaml").read_bytes(), "shop.yaml")
SHOP = json.loads(json.dumps(SHOP))
# A plan needs a backend tool beside it, since `auth` is an error when no tool uses it.
MANIFESTS = [SHOP | {"tools": [tool, SHOP["tools"][0]] if "steps" in tool else [tool]} for tool in SHOP["tools"]]


@build_fuzz_settings(150)
@given(mutated_documents(*MANIFESTS))
def test_manifests(document):
    try:
        spec = parse_manifest(encode_json(document), "the file").get_contract()
    except InvalidInput as error:
        assert "the file, line" in error.message
    else:
        assert type(spec).model_validate_json(encode(spec)).service_name == spec.service_name


@build_fuzz_settings(60)
@given(
    st.builds(
        lambda at, cut, new: KEY[:at] + new + KEY[at + cut :], *[st.integers(0, 70)] * 2, token_texts(". admin", 2)
    )
)
@example(KEY)
def test_keys(text):
    if text == KEY:
        assert KEYRING.authenticate(text) == ("agent", "bot", KEY_ID)
    else:
        with pytest.raises(Unauthenticated):
            KEYRING.authenticate(text)


RESULT = {"id": "a", "reach_id": "r", "agent": "bot", "key_id": "k", "digest": "d", "status": "ok", "final": True}
LINE = {"events": [{"reach_id": "r", "at": 1, "kind": "result", "partition": 0, "offset": 0, "body": RESULT}]}


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers")


def parse_export(directory, content):
    (directory / "export.jsonl").write_bytes(content)
    return list(read_lines(directory / "export.jsonl", lambda *_: None))


@build_fuzz_settings(60)
@given(mutated_documents(LINE).map(encode_json) | st.binary(max_size=20))
def test_export_lines(directory, content):
    try:
        assert all(parse_export(directory, content))
    except InvalidInput as error:
        assert "export.jsonl" in error.message


PET = {
    "type": "object",
    "required": ["id"],
    "properties": {"id": {"type": "integer", "minimum": 1}, "tags": {"type": "array", "items": {"enum": ["a"]}}},
}
BODY = {"content": {"application/json": {"schema": {"allOf": [{"$ref": "#/components/schemas/Pet"}]}}}}
OPERATION = {
    "operationId": "putPet",
    "summary": "Put a pet.",
    "tags": ["pets"],
    "parameters": [{"name": "id", "in": "path", "required": True, "schema": {"type": "string", "pattern": "a+"}}],
    "requestBody": BODY,
    "responses": {"200": BODY},
}
DESCRIPTIONS = [
    {
        "openapi": "3.0.0",
        "info": {"title": "Pets", "version": "1.0"},
        "servers": [{"url": "http://127.0.0.1:1/{v}", "variables": {"v": {"default": "v1"}}}],
        "security": [{"key": []}],
        "paths": {"/pets/{id}": {"put": OPERATION}},
        "components": {"schemas": {"Pet": PET}, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    },
    {
        "swagger": "2.0",
        "host": "127.0.0.1:1",
        "schemes": ["http"],
        "paths": {"/pets": {"post": {"parameters": [{"name": "pet", "in": "body", "schema": PET}], "responses": {}}}},
    },
    {"tools": [{"name": "pet", "description": "A pet.", "inputSchema": PET, "annotations": {"readOnlyHint": True}}]},
]
PROTO = 'syntax = "proto3" ; message A { repeated A a = 1 ; } service S { rpc Get ( A ) returns ( A ) ; }'
WSDL = (next(Path(__file__).parents[1].rglob("orders.wsdl"))).read_text().splitlines()


def texts_missing_parts(parts, joiner):
    index_sets = st.sets(st.integers(0, len(parts) - 1), min_size=1, max_size=2)
    return index_sets.map(
        lambda removed_indexes: joiner.join(part for at, part in enumerate(parts) if at not in removed_indexes).encode()
    )


def run_import(directory, name, content):
    """Import `content` from a file. It must reference no URL that an importer would fetch."""
    (directory / name).write_bytes(content)
    return import_spec(ImportOptions(str(directory / name), directory / "out.yaml", "http://127.0.0.1:1", force=True))


def check_import(directory, name, content):
    """An importer may reject `content`, but a manifest that it writes must load."""
    try:
        imported_count = run_import(directory, name, content).imported_count
    except InvalidInput as error:
        assert error.message
    else:
        assert not imported_count or parse_manifest((directory / "out.yaml").read_bytes(), "out.yaml").tools


@build_fuzz_settings(100)
@given(mutated_documents(*DESCRIPTIONS).map(encode_json))
def test_importing_openapi_and_mcp(directory, content):
    check_import(directory, "spec.json", content)


@build_fuzz_settings(20)
@given(
    st.tuples(st.just("a.proto"), texts_missing_parts(PROTO.split(), " "))
    | st.tuples(st.just("a.wsdl"), texts_missing_parts(WSDL, "\n"))
)
def test_importing_proto_and_wsdl(directory, file):
    check_import(directory, *file)


def test_the_seed_documents_are_valid(directory):
    assert len(parse_export(directory, encode_json(LINE))) == 1
    files = [("spec.json", encode_json(document)) for document in DESCRIPTIONS]
    files += [("a.proto", PROTO.encode()), ("a.wsdl", "\n".join(WSDL).encode())]
    assert all(run_import(directory, *file).imported_count for file in files)
    assert all(parse_manifest(encode_json(manifest), "shop").tools for manifest in MANIFESTS)
    assert all(verify_intent(encode_json(intent)).intent for intent in INTENTS)
