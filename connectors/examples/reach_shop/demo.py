"""The demo of the shop example. Every line that it prints comes from a real call."""

import base64
import hmac
import json
import time
import urllib.request
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlencode

from rich.console import Console
from rich.text import Text

from reach.protocol.errors import ReachError
from reach_agent import Plan, ReachClient, Result, SnapshotDrift

FIRST_TEXT_CALL_TIMEOUT_S = 900  # The very first run downloads the routing model and exports it.


class ShopDemo:
    def __init__(self, env: Mapping[str, str], client: ReachClient, console: Console) -> None:
        self.results: list[dict[str, Any]] = []
        self._env = env
        self._client = client
        self._console = console
        self._ctx = client.begin(session_id="demo")

    def _print_line(self, label: str, text: object) -> None:
        self._console.print(Text.assemble((f"  {label:<10}", "dim"), str(text)), soft_wrap=True)

    def _print_title(self, title: str, detail: str) -> None:
        self._console.print(Text.assemble("\n", (title, "bold"), f"  {detail}"), soft_wrap=True)

    def _send_request(self, method: str, url: str, key: str, body: Any = None) -> Any:
        return self._send_json(method, url, {"Authorization": f"Bearer {key}"}, body)

    def _send_json(self, method: str, url: str, headers: dict[str, str], body: Any) -> Any:
        headers = headers | {"Content-Type": "application/json"}
        request = urllib.request.Request(
            url, None if body is None else json.dumps(body).encode(), headers, method=method
        )
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30) as reply:
            return json.load(reply)

    def _call_erp(self, method: str, path: str, body: Any = None) -> Any:
        return self._send_request(method, self._env["SHOP_URL"] + path, self._env["SHOP_TOKEN"], body)

    def _call_hub(self, method: str, path: str, body: Any = None) -> Any:
        return self._send_request(method, self._env["REACH_URL"] + path, self._env["REACH_ADMIN_KEY"], body)

    def _count_effects(self) -> int:
        return len(self._call_erp("GET", "/effects"))

    def _print_effects(self, first_index: int) -> None:
        self._print_line(
            "the ERP", ", ".join(effect["operation"] for effect in self._call_erp("GET", "/effects")[first_index:])
        )

    def _print_result(self, result: Result, expected_status: str, routed_by: str = "id") -> None:
        """Print `result`, and raise `ReachError` unless its status is `expected_status`."""
        self.results.append(result.model_dump(mode="json", exclude_none=True))
        if result.candidates:
            self._print_line("route", ", ".join(f"{card.tool} ({card.score:.2f})" for card in result.candidates[:3]))
        else:
            tool = f"{result.tool} {result.version or ''}".strip()
            self._print_line("route", f"{tool}, by {routed_by}" if result.tool else "a plan, step by step")
        detail = result.error.message if result.error else json.dumps(result.payload, ensure_ascii=False)
        self._print_line("result", f"{result.status}  {detail if result.error or result.payload else ''}")
        if timings := result.timings:
            durations_ms = {"to router": timings.to_router_ms, "platform": timings.platform_ms, "tool": timings.tool_ms}
            self._print_line(
                "timings", ", ".join(f"{name} {duration_ms:.1f} ms" for name, duration_ms in durations_ms.items())
            )
        if result.status != expected_status:
            raise ReachError(f"The demo expected {expected_status} here, and got {result.status}.")

    def show_reads(self) -> None:
        ctx = self._ctx
        with self._console.status("Loading the routing model (the first run downloads it)"):
            ctx.ask("how much is P-1000", wait=FIRST_TEXT_CALL_TIMEOUT_S)
        self._print_title("A call by id", 'inventory.stock.query {"sku": "P-1000"}')
        self._print_result(ctx.invoke("inventory.stock.query", {"sku": "P-1000"}), "ok")
        self._print_line(
            "trimmed", f"from the ERP's {len(self._call_erp('POST', '/stock/lookup', {'sku': 'P-1000'}))} fields"
        )
        for title, text, expected in (
            ("In English", "how much does P-1003 cost?", "ok"),
            ("In Chinese", "这个B20417还有没有货", "ok"),
            ("An ambiguous question", "where is my order SO-1003?", "confirm"),
        ):
            self._print_title(title, text)
            self._print_result(ctx.ask(text), expected, routed_by="meaning")
        self._print_title("A denial", 'payment.void {"payment_id": "PAY-1001"}')
        self._print_result(ctx.invoke("payment.void", {"payment_id": "PAY-1001"}), "denied")
        self._print_title("Bad parameters", 'shipping.quote {"sku": "keyboard"}')
        self._print_result(ctx.invoke("shipping.quote", {"sku": "keyboard"}), "invalid")

    def show_refund(self) -> None:
        self._print_title("A refund that needs approval", 'refund.create {"order_id": "SO-1002", "amount": 599}')
        pending = self._ctx.invoke("refund.create", {"order_id": "SO-1002", "amount": 599})
        self._print_result(pending, "awaiting_approval")
        decision = {"id": pending.reach_id, "approved": True, "reason": "One of the two arrived broken."}
        approval = self._send_request(
            "POST", f"{self._env['REACH_URL']}/v1/approvals", self._env["SHOP_APPROVER_KEY"], decision
        )
        self._print_line("approved", f"by {approval['approval']['by']}: {approval['approval']['reason']}")
        self._print_result(self._client.result(pending.id, wait=30), "ok")

    def show_budget(self) -> None:
        refund = {"order_id": "SO-1002", "amount": 450}
        self._print_title("A refund past the order's daily budget", f"refund.create {json.dumps(refund)}")
        self._print_result(self._ctx.invoke("refund.create", refund), "denied")

    def show_job(self) -> None:
        self._print_title("A long job", "report.export")
        job = self._ctx.submit("report.export")
        self._print_line("handle", job.status)
        deadline, last_progress = time.monotonic() + 60, None
        while not (result := job.result(wait=0.15)).final and time.monotonic() < deadline:
            if result.progress and result.progress != last_progress:
                last_progress = result.progress
                self._print_line("progress", f"{last_progress.done:g}/{last_progress.total:g}  {last_progress.message}")
        self._print_result(result, "ok")

    def show_checkout(self) -> None:
        self._print_title("A checkout that fails at shipping", "reserve, charge, ship to Antarctica")
        plan = Plan()
        hold = plan.step("hold", "stock.reserve", {"sku": "P-1000", "quantity": 2})
        pay = plan.step("pay", "payment.charge", {"customer_id": "C-1", "amount": 49.8, "hold_id": hold.hold_id})
        plan.step("ship", "shipping.create", {"hold_id": hold.hold_id, "country": "AQ"}, after=pay)
        effect_count = self._count_effects()
        result = self._ctx.run(plan)
        self._print_result(result, "failed")
        self._print_line("saga", result.saga and f"{result.saga.state}: {json.dumps(result.saga.steps)}")
        self._print_effects(effect_count)

    def show_undo(self) -> None:
        session = {"agent": self._client.agent_id, "session": "demo-undo"}
        self._print_title(
            "An operator undoes a session", "reach undo --agent {agent} --session {session} --yes".format(**session)
        )
        ctx, effect_count = self._client.begin(session["session"]), self._count_effects()
        ctx.invoke("order.create", {"customer_id": "C-2", "sku": "P-1003", "quantity": 1})
        ctx.invoke("payment.charge", {"customer_id": "C-2", "amount": 15})
        preview = self._call_hub("GET", f"/v1/undo?{urlencode(session)}")
        for write in preview["writes"]:
            compensation = write["compensation"]
            self._print_line(
                "preview", f"{write['tool']} by {compensation['tool']} {json.dumps(compensation['params'])}"
            )
        [plan_id] = self._call_hub("POST", "/v1/undo", {**session, "expected_state": preview["state_token"]})["plans"]
        undo_id = self._call_hub("GET", f"/v1/ledger/entry?id={plan_id}")["id"]
        self._print_result(self._client.result(undo_id, wait=30), "ok")
        self._print_effects(effect_count)

    def show_trigger(self) -> None:
        event = {"id": "EV-1", "type": "parcel.refused", "order_id": "SO-1003", "note": "the box was open"}
        self._print_title("A webhook that is delivered twice", json.dumps(event))
        effect_count, timestamp = self._count_effects(), str(int(time.time()))
        signed_content = f"{event['id']}.{timestamp}.{json.dumps(event)}".encode()
        signature = base64.b64encode(hmac.digest(self._env["SHOP_HOOK_SECRET"].encode(), signed_content, "sha256"))
        headers = {
            "webhook-id": event["id"],
            "webhook-timestamp": timestamp,
            "webhook-signature": f"v1,{signature.decode()}",
        }
        for _ in range(2):
            reply = self._send_json("POST", f"{self._env['REACH_URL']}/hooks/parcel_refused", headers, event)
            self._print_line("webhook", f"{reply['status']} as {reply['id']}")
        self._print_result(self._client.result(reply["id"], wait=30), "ok")
        self._print_effects(effect_count)

    def show_snapshot(self) -> None:
        self._print_title("One snapshot", "compare the stock and price of two products while the ERP changes")
        for attempt in (1, 2):
            try:
                with self._ctx.snapshot():
                    readings = [self._read_stock_and_price("P-1001")]
                    if attempt == 1:
                        self._call_erp("PUT", "/prices/P-1002", {"price": 999})
                        self._call_erp("PUT", "/stock/P-1001", {"available_qty": 3})
                        self._print_line("the ERP", "raises P-1002 to 999, and sells P-1001 down to 3")
                    readings.append(self._read_stock_and_price("P-1002"))
                    self._print_line(f"try {attempt}", "; ".join(readings))
            except SnapshotDrift as drift:
                self._print_line("drift", f"{drift.message} The price was read as of the task's start.")
            else:
                self._print_line("result", "consistent")
                return

    def _read_stock_and_price(self, sku: str) -> str:
        stock, price = (
            self._ctx.invoke(tool, {"sku": sku}).payload for tool in ("inventory.stock.query", "price.query")
        )
        return f"{sku}: {stock['available']} at {price['price']}"


def run_demo(env: Mapping[str, str], console: Console) -> list[dict[str, Any]]:
    """Run every section of the demo against the stack that `env` describes, and return the printed results."""
    with ReachClient(
        f"kafka://{env['REACH_KAFKA']}", key=env["SHOP_AGENT_KEY"], environment=env.get("REACH_ENVIRONMENT")
    ) as client:
        demo = ShopDemo(env, client, console)
        for show_section in (
            demo.show_reads,
            demo.show_refund,
            demo.show_budget,
            demo.show_job,
            demo.show_checkout,
            demo.show_undo,
            demo.show_trigger,
            demo.show_snapshot,
        ):
            show_section()
    return demo.results
