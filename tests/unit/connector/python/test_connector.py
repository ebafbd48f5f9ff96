import asyncio
import threading
import time
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from structlog.testing import capture_logs

from reach.protocol.errors import InvalidInput
from reach_connector import CallContext, Connector, OutcomeUnknown, ToolError, load_service
from support.connector_manifests import TOKEN, build_context, call_once


class Line(BaseModel):
    sku: str
    price: Decimal


@dataclass
class Order:
    lines: list[Line]


def build_function_service(function, **keys):
    connector = Connector("shop")
    connector.tool("t", **keys)(function)
    return connector.service()


async def test_a_signature_and_docstring_give_the_contract_and_values_arrive_typed():
    def order(ctx: CallContext, lines: list[Line], day: date, schema: Literal["a"] = "a", n: int = Field(2, ge=1)):
        """Place
        an order.

        Args:
            lines: What to buy,
                a line each.
            day (date): When.
        """
        return [lines[0].price * n, day.year, schema, ctx.user]

    service = build_function_service(order)
    [spec] = service.spec.tools
    properties = spec.parameters["properties"]
    assert (spec.description, spec.effect, spec.parameters["required"]) == (
        "Place an order.",
        "write",
        ["lines", "day"],
    )
    assert [property_schema.get("description") for property_schema in properties.values()] == [
        "What to buy, a line each.",
        "When.",
        None,
        None,
    ]
    assert (properties["n"]["minimum"], len(service.notes)) == (1, 1)
    params = {"lines": [{"sku": "P", "price": "0.10"}], "day": "2027-01-02"}
    assert (await call_once(service, params, user="ann")).payload == ["0.20", 2027, "a", "ann"]
    with pytest.raises(ToolError, match="day: Field required"):
        await call_once(service, {"lines": []})


async def test_return_annotation_projects_at_every_depth():
    async def orders() -> dict[str, Order | None]:
        return {"a": {"lines": [{"sku": "P", "price": Decimal("1.5"), "cost": 1}], "margin": 2}, "b": None}

    outcome = await call_once(build_function_service(orders, effect="read"))
    assert outcome.payload == {"a": {"lines": [{"sku": "P", "price": "1.5"}]}, "b": None}


@pytest.mark.parametrize(
    ("reply", "payload", "drifts", "probe_fails"),
    [
        ({"n": 1, "deep": {"x": [5]}, "cost": 2}, {"n": 1, "x": 5}, False, False),
        ([{"n": 1, "deep": None, "cost": 2}], [{"n": 1, "x": None}], False, False),
        ({"n": 1}, {"n": 1}, False, True),
        ({"renamed": 1}, {}, True, True),
        ({"n": "1"}, {"n": "1"}, True, True),
        ({"n": {"cost": 2}}, {"n": {}}, True, True),
        ("the whole secret page", None, True, True),
        (object(), None, True, True),
    ],
)
async def test_schema_drift_exposes_no_undeclared_field(reply, payload, drifts, probe_fails):
    returns = [{"name": "n", "type": "integer"}, {"name": "x", "from": "deep.x.0"}, {"name": "y", "required": False}]
    outcome = await call_once(build_function_service(lambda: reply, returns=returns))
    assert (outcome.status, outcome.payload, bool(outcome.warnings)) == ("ok", payload, drifts)
    assert (
        bool(await build_function_service(lambda: reply, returns=returns, effect="read", probe={}).probe("t"))
        == probe_fails
    )


async def test_non_finite_numbers_become_text():
    outcome = await call_once(build_function_service(lambda: [float("nan"), float("-inf")], effect="read"))
    assert outcome.payload == ["NaN", "-Infinity"]


async def test_a_purpose_chooses_fields():
    purposes = {"quote": {"fields": ["n", "lines.sku"]}, "count": {}}
    full_payload = {"n": 1, "bin": "A", "lines": [{"sku": "P", "cost": 1}]}
    service = build_function_service(lambda: full_payload, effect="read", purposes=purposes)
    assert (await call_once(service, purpose="quote")).payload == {"n": 1, "lines": [{"sku": "P"}]}
    assert (await call_once(service, purpose="count")).payload == full_payload


@pytest.mark.parametrize("error", [KeyError("x"), StopIteration(), SystemExit(1), ConnectionRefusedError()])
async def test_an_exception_fails_a_read_and_leaves_a_write_unknown(error):
    def fail():
        raise error

    for effect, expected_class in (("read", ToolError), ("write", OutcomeUnknown)):
        with pytest.raises((ToolError, OutcomeUnknown)) as raised:
            await call_once(build_function_service(fail, effect=effect))
        assert (type(raised.value), raised.value.code, raised.value.retryable) == (
            expected_class,
            "tool_exception",
            False,
        )


async def test_refusal_names_the_exceptions_that_mean_that_nothing_changed():
    def pay(amount: int):
        raise KeyError("receipt") if amount else PermissionError("The card is blocked")

    service = build_function_service(pay, refusal=(PermissionError, ConnectionRefusedError))
    with pytest.raises(ToolError, match="The card is blocked"):
        await call_once(service, {"amount": 0})
    with pytest.raises(OutcomeUnknown):
        await call_once(service, {"amount": 1})
    with pytest.raises(InvalidInput, match="refusal: give the exception classes"):
        build_function_service(pay, refusal="reply.code != 0")


async def test_secrets_and_sensitive_values_stay_out_of_errors_and_logs(monkeypatch):
    monkeypatch.setenv("ERP_TOKEN", TOKEN)
    monkeypatch.setenv("ERP_LOGIN", "not-named-like-one")
    connector, card = Connector("shop"), "4111" + "2222"

    @connector.tool("t", sensitive=["card"])
    def pay(card: str):
        raise ValueError(f"{TOKEN} {connector.secret('ERP_LOGIN')} {card}")

    with capture_logs() as logs, pytest.raises(OutcomeUnknown) as raised:
        await call_once(connector.service(), {"card": card})
    assert raised.value.message == "ValueError: *** *** ***"
    assert logs[0]["traceback"].endswith("ValueError: *** *** ***\n")


async def test_sync_tools_run_concurrently():
    barrier = threading.Barrier(60, timeout=20)
    service = build_function_service(lambda: barrier.wait())
    outcomes = await asyncio.gather(*(service.call("t", {}, build_context()) for _ in range(60)))
    assert sorted(outcome.payload for outcome in outcomes) == list(range(60))


async def test_a_cancelled_thread_is_waited_for_and_its_result_kept():
    started = threading.Event()

    def slow(ctx: CallContext):
        started.set()
        while not ctx.canceled:
            time.sleep(0.005)
        time.sleep(0.05)
        return "charged"

    task = asyncio.create_task(build_function_service(slow).call("t", {}, build_context()))
    await asyncio.to_thread(started.wait)
    for _ in range(2):
        task.cancel()
        await asyncio.sleep(0.01)
    assert (await task).payload == "charged"


async def test_hooks_plans_and_lifespans():
    connector, events = Connector("shop", "2.1"), []

    @connector.lifespan
    async def clients():
        events.append("open")
        yield
        events.append("close")

    connector.tool("t", effect="write", returns=["id"])(lambda order, amount: None)
    connector.reconcile("t")(lambda order: {"id": order, "cost": 1} if order else None)
    connector.plan("both", [{"id": "a", "tool": "t"}], mode="sequential", parameters=Line)
    async with connector.service() as service:
        assert (await service.reconcile("t", {"order": 7, "amount": 1}, build_context())).payload == {"id": 7}
        assert await service.reconcile("t", {"order": 0, "amount": 1}, build_context()) is None
    write, plan = service.spec.tools
    assert (write.reconcile, plan.plan.mode, plan.version, events) == (True, "sequential", "2.1.0", ["open", "close"])


async def test_base_connector_authenticates_once_and_again_on_auth_expired(tmp_path):
    (tmp_path / "erp.py").write_text(
        '''
from reach_connector import AuthExpired, BaseConnector

class StockLevel(BaseConnector):
    """How many units there are."""
    effect = "read"
    parameters = [{"name": "sku", "type": "string", "required": True}]
    logins = 0

    def auth(self):
        self.logins += 1
        return f"session-token-{self.logins}"

    async def invoke(self, params):
        if self.logins < 2:
            raise AuthExpired("Too old.")
        return {"SKU": params["sku"], "echo": self.credentials}

    def transform(self, raw):
        return [raw["SKU"], raw["echo"], self.logins, self.endpoint]
'''
    )
    async with load_service(tmp_path / "erp.py", name="stock.query", endpoint="http://erp") as service:
        outcomes = await asyncio.gather(
            *(service.call("stock.query", {"sku": "P"}, build_context()) for _ in range(20))
        )
    assert [outcome.payload for outcome in outcomes] == [["P", "***", 2, "http://erp"]] * 20
    assert (service.spec.service_name, service.spec.tools[0].description) == (
        "stock_level",
        "How many units there are.",
    )


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("@c.tool('t', efect='read')\ndef f(): ...", "line 3: t: efect: unknown key; did you mean effect"),
        ("@c.tool\ndef f(): ...", "line 3: Give the tool its id"),
        ("@c.tool('t')\ndef f(x: Connector): ...", "line 3: f has an annotation that gives no JSON Schema"),
        ("@c.tool('t')\ndef f(*x): ...", "by name"),
        ("@c.tool('t')\ndef f(): yield", "returns one value"),
        ("def f(:", "line 3: SyntaxError"),
        ("import absent_module", "line 3: ModuleNotFoundError"),
        ("c.secret('ERP_TOKEN')", "registering needs none"),
        ("d = Connector('other')", "holds 2"),
        ("", "has no tools"),
    ],
)
def test_error_in_a_python_file_names_its_line_and_cause(tmp_path, code, reason):
    (tmp_path / "erp.py").write_text(
        f"from reach_connector import Connector\nc = Connector('erp')\n{code}", "utf-8-sig"
    )
    with pytest.raises(InvalidInput, match=reason):
        load_service(tmp_path / "erp.py")
