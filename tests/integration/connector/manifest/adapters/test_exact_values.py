"""Generated values go through each protocol to a real server, and come back unchanged or are refused."""

import asyncio
import base64
import re
from contextlib import nullcontext
from decimal import Decimal

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from reach.protocol import json_codec
from reach_connector import Connector, ToolError
from support.backends import BackendConfig, echo
from support.connector_manifests import build_context, build_manifest_service, call_once

FIELDS = ["integer", "decimal", "text", "binary"]
SQL_ECHO = """
    SELECT :integer::numeric AS integer, :decimal::numeric AS decimal, :text::text AS text,
        decode(:binary, 'base64') AS binary
"""
SERVERS = {
    "http": lambda _: echo.serve_http(),
    "soap": lambda _: echo.serve_soap(),
    "grpc": lambda _: echo.serve_grpc(),
    "mcp_http": lambda _: echo.serve_mcp_http(),
    "mcp_stdio": lambda _: echo.serve_mcp_stdio(),
    "kafka": lambda get_fixture: echo.serve_kafka(get_fixture("services").env["REACH_KAFKA"]),
    "dubbo": lambda get_fixture: nullcontext(get_dubbo_echo(get_fixture("dubbo_provider"))),
    "sql": lambda get_fixture: nullcontext(get_sql_echo(get_fixture)),
}
# For each protocol that has limits: whether it cannot carry these values.
LIMITS = {
    "soap": lambda values: re.search("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]", values["text"]),
    "grpc": lambda values: not -(2**63) <= values["integer"] < 2**63 or not is_double(values["decimal"]),
    "sql": lambda values: "\x00" in values["text"],
}
decimal_texts = st.builds("{}e{}".format, st.integers(-(10**40), 10**40), st.integers(-45, 5))
value_records = st.fixed_dictionaries(
    {
        "integer": st.integers(-(2**63), 2**63 - 1) | st.integers(-(10**60), 10**60),
        "decimal": decimal_texts.map(json_codec.parse_decimal) | st.floats(-1e30, 1e30),
        "text": st.text(),
        "binary": st.binary().map(lambda content: base64.b64encode(content).decode()),
    }
)


def is_double(number):
    return Decimal(repr(float(number))) == Decimal(str(number))


def get_dubbo_echo(provider):
    return BackendConfig(provider.address, provider.keys | {"method": "echo", "arguments": None, "refusal": None})


def get_sql_echo(get_fixture):
    get_fixture("monkeypatch").setenv("ERP_DSN", get_fixture("services").env["REACH_POSTGRES"])
    return BackendConfig(None, {"type": "sql", "query": SQL_ECHO, "rows": "one", "dsn_env": "ERP_DSN"})


def normalize_numbers(values):
    """Compare numbers by their digits in JSON, where 0.1 is one tenth. A number that became text would differ."""
    return {name: value if isinstance(value, str) else Decimal(str(value)) for name, value in values.items()}


async def check_round_trips(service, is_refused):
    loop = asyncio.get_running_loop()

    @settings(max_examples=60)
    @given(value_records)
    @example({"integer": 2**63 - 1, "decimal": 0.00005, "text": " 1.10\r\n", "binary": ""})
    @example({"integer": 89860012345678901234, "decimal": 0.1 + 0.2, "text": "", "binary": "/w=="})
    @example(
        {"integer": 0, "decimal": json_codec.parse_decimal("1.000000000000000001"), "text": "陶喆😀", "binary": ""}
    )
    def check_round_trip(values):
        call = asyncio.run_coroutine_threadsafe(service.call("t", values, build_context()), loop)
        if is_refused(values):
            with pytest.raises(ToolError, match=r"Nothing was sent|do not fit the proto|NUL"):
                call.result()
        else:
            assert normalize_numbers(call.result().payload) == normalize_numbers(values)

    await asyncio.to_thread(check_round_trip)


@pytest.fixture(params=SERVERS)
def server(request):
    return SERVERS[request.param](request.getfixturevalue), LIMITS.get(request.param, lambda _: False)


async def test_values_round_trip_or_are_rejected(server, tmp_path):
    async with server[0] as backend:
        tool = {**backend.keys, "effect": "read", "parameters": FIELDS, "connect_timeout_s": 10}
        async with build_manifest_service(tmp_path, backend.address, tool) as service:
            await check_round_trips(service, server[1])


async def test_a_python_tool_gets_and_returns_values_unchanged():
    connector = Connector("echo")

    @connector.tool("t", effect="read")
    async def echo_values(integer: int, decimal: Decimal, text: str, binary: str):
        return {"integer": integer, "decimal": json_codec.ExactDecimal(decimal), "text": text, "binary": binary}

    await check_round_trips(connector.service(), lambda _: False)


async def test_grpc_keeps_nested_numbers_and_names_invalid_fields(tmp_path):
    async with echo.serve_grpc() as backend, build_manifest_service(tmp_path, backend.address, backend.keys) as service:
        ids = {"list": [2**63 - 1], "by_name": {"a": 2**64 - 1}}
        values = {"integer": 5.0, "weight": 0.1, "serial": 2**64 - 1, "extra": {"fields": "7", "n": 0.5}, "ids": ids}
        payload = (await service.call("t", values, build_context())).payload
        assert {name: payload[name] for name in values} == values
        for values, field in (
            ({"weight": 16_777_217}, "weight"),
            ({"extra": {"id": 2**53 + 1}}, "extra.id"),
            ({"text": "reject this text"}, "text"),
        ):
            with pytest.raises(ToolError, match=field) as raised:
                await service.call("t", values, build_context())
            assert list(raised.value.fields) == [field]


async def test_sql_keeps_json_intervals_and_nan(services, tmp_path, monkeypatch):
    monkeypatch.setenv("ERP_DSN", services.env["REACH_POSTGRES"])
    query = (
        "SELECT :document::jsonb AS document, :numbers::numeric[] AS numbers, '1 mon'::interval AS term, 'NaN'::numeric"
    )
    tool = {"type": "sql", "query": query, "rows": "one", "dsn_env": "ERP_DSN", "parameters": ["document", "numbers"]}
    values = {"document": {"fee": json_codec.parse_decimal("1.000000000000000001")}, "numbers": [1, 0.1 + 0.2]}
    outcome = await call_once(build_manifest_service(tmp_path, None, tool), values)
    assert outcome.payload == values | {"term": "P1M", "numeric": "NaN"}
