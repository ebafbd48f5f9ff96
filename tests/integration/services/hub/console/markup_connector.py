"""A connector that puts HTML markup in every field that it controls, and an agent that calls it."""

from datetime import UTC, datetime, timedelta

from reach.protocol.structs import encode
from reach_connector import load_service
from support.platform import create_unique_name
from support.waiting import wait_until

MARKUP = """"'></textarea></title></pre></svg><img data-planted src=x><script data-planted>1</script>{{7*7}}"""
CARD = "4111222233334444"
SCHEDULED_AT = datetime.now(UTC) + timedelta(days=1)
LONG_TOOL = "warehouse_inventory_replenishment_forecast_by_distribution_center.query"
TOOLS = '''
import asyncio
from pydantic import BaseModel
from reach_connector import CallContext, Connector, OutcomeUnknown, ToolError

connector = Connector("SERVICE", version="1.0.0")
markup = MARKUP
paid = []

@connector.tool("SERVICE.echo", effect="read", examples=[markup], sensitive=["card"], description=markup)
def echo(note: str, card: str = "") -> dict:
    return {markup: note, "card": card}

@connector.tool("SERVICE.pay", compensate={"tool": "SERVICE.refuse", "params": {"note": "params.note"}})
def pay(note: str) -> int:
    """Pay a supplier."""
    paid.append(note)
    return paid.count(note)

@connector.tool("SERVICE.stamp")
def stamp(note: str) -> str:
    """Stamp a form, which cannot be undone."""
    return note

@connector.tool("SERVICE.refuse")
def refuse(note: str) -> str:
    """Always fails."""
    raise ToolError(markup)

@connector.tool("SERVICE.lose")
def lose(note: str) -> str:
    """Always ends with an unknown outcome."""
    raise OutcomeUnknown(markup)

class Booking(BaseModel):
    booking: str
    card: str = ""

@connector.tool(
    "SERVICE.book", sensitive=["card"], compensate={"tool": "SERVICE.stamp", "params": {"note": "result.booking"}}
)
def book(note: str) -> Booking:
    """Ends with an unknown outcome, and its compensation needs its result."""
    raise OutcomeUnknown("The reply was lost.")

@connector.tool("SERVICE.lend", compensate={"tool": "SERVICE.lose", "params": {"note": "params.note"}})
def lend(note: str) -> str:
    """Its compensation ends with an unknown outcome."""
    return note

@connector.tool("SERVICE.LONG_TOOL", name="Stock level", effect="read", examples=["还有库存吗"])
def forecast(note: str) -> str:
    """按配送中心查询补货预测并返回未来三十天每个仓库的建议采购数量。"""
    return note

@connector.tool("SERVICE.crawl", effect="read", job=True)
async def crawl(ctx: CallContext) -> str:
    """Stays at three quarters."""
    ctx.progress(2_469_000, 3_292_000, markup)
    await asyncio.sleep(120)
    return "done"
'''


class MarkupConnector:
    def __init__(self, platform, directory):
        self.platform, self.service, self.path = platform, create_unique_name("markup"), directory / "connector.py"
        self.path.write_text(
            TOOLS.replace("SERVICE", self.service).replace("LONG_TOOL", LONG_TOOL).replace("MARKUP", repr(MARKUP))
        )
        self.spec = load_service(self.path).spec
        self.key = self.register_version("1.0.0", publish=True)["key"]
        self.role = create_unique_name("manager")
        self.agent, self.agent_key = platform.create_agent(
            f"resource:{self.service};approval:none",
            f"tool:{self.service}.pay;when:params.note.startsWith('big');approver:{self.role}",
        )

    def register_version(self, version, **query):
        return self.platform.call_api(
            "PUT", "/v1/services", encode(self.spec.model_copy(update={"version": version})), **query
        )

    def register_copy(self, service, version="1.0.0", **query):
        """Register another service with one tool, and no worker."""
        tools = [
            self.spec.tools[0].model_copy(update={"tool_id": f"{service}.echo", "version": version, "group": service})
        ]
        spec = self.spec.model_copy(update={"service_name": service, "version": version, "tools": tools})
        return self.platform.call_api("PUT", "/v1/services", encode(spec), **query)

    def add_administrator(self, role, *services):
        principal = {"kind": "admin", "name": create_unique_name(role), "admin_role": role, "services": services}
        return self.platform.call_api("POST", "/v1/principals", principal)["key"]

    def schedule_job(self):
        job = self.call_tool("crawl", params={}, not_before=SCHEDULED_AT.isoformat(), wait=0)
        wait_until(lambda: job["reach_id"] in str(self.platform.call_api("GET", "/v1/ledger", agent=self.agent)))
        return job

    def add_approver(self, *roles):
        name = create_unique_name("approver")
        return name, self.platform.call_api(
            "POST", "/v1/principals", {"kind": "approver", "name": name, "roles": roles}
        )["key"]

    def send_intent(self, wait=30, **intent):
        return self.platform.call_api("POST", "/v1/intents", intent, self.agent_key, wait=wait)

    def call_tool(self, tool, note=MARKUP, **intent):
        return self.send_intent(tool=f"{self.service}.{tool}", **{"params": {"note": note}, **intent})

    def run_plan(self, *tools):
        steps = [{"id": tool, "tool": f"{self.service}.{tool}", "params": {"note": MARKUP}} for tool in tools]
        return self.send_intent(steps=steps, mode="sequential", id=create_unique_name(MARKUP))

    def get_entry(self, call):
        return self.platform.call_api("GET", "/v1/ledger/entry", id=call["reach_id"])

    def request_approval(self, note="big", **intent):
        """Send a call that needs approval, and return it once it is recorded as awaiting approval."""
        return self.wait_for_status(self.call_tool("pay", note, wait=0.05, **intent), "awaiting_approval")

    def wait_for_status(self, call, status, **filters):
        def is_listed():
            rows = self.platform.call_api("GET", "/v1/calls", agent=self.agent, status=status, **filters)
            return call["reach_id"] in [row["reach_id"] for row in rows]

        wait_until(is_listed)
        return call
