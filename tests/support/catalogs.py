"""Builders for in-memory catalogs and verdicts."""

from datetime import UTC, datetime

from reach.domain.catalog import releases
from reach.domain.catalog.items import Principal, build_principal_key, build_rule_key
from reach.domain.catalog.state import Catalog
from reach.domain.decision.intents import decide_intent
from reach.domain.decision.verdict import DecisionDefaults
from reach.domain.policy.rule import parse_rule
from reach.protocol.intent import Intent
from reach.protocol.tool import ServiceSpec, ToolSpec

MONDAY_NOON_UTC = datetime(2027, 1, 4, 12, tzinfo=UTC).timestamp()


def build_tool(tool_id, effect="read", group="shop", properties=None, required=(), **keys):
    schema = {
        "type": "object",
        "properties": properties or {},
        "required": list(required),
        "additionalProperties": False,
    }
    metadata = {"name": tool_id, "description": tool_id, "version": "1.0.0"}
    return ToolSpec(tool_id=tool_id, group=group, effect=effect, parameters=schema, **metadata, **keys)


def build_catalog(tools, *rules):
    """Return a catalog with `tools` published, `rules` added, and the agent `bot` with the role `clerk`."""
    catalog = Catalog()
    catalog.apply_changes(
        {build_principal_key("agent", "bot"): Principal(kind="agent", name="bot", roles=["clerk"])}, 1
    )
    spec = ServiceSpec(service_name="erp", version="1.0.0", tools=tools)
    catalog.apply_changes(releases.register_release(catalog, spec, by_admin=True), 2)
    catalog.apply_changes(releases.publish_release(catalog, catalog.releases["erp@1.0.0"], 1.0), 3)
    catalog.apply_changes({build_rule_key(rule): rule for rule in map(parse_rule, rules)}, 4)
    return catalog


def decide_fields(catalog, now=MONDAY_NOON_UTC, route=None, defaults=None, **fields):
    intent = Intent(id="a1", agent="bot", time=datetime.fromtimestamp(now, UTC), **fields)
    return decide_intent(intent, catalog, defaults or DecisionDefaults(), now, route)


def summarize_verdict(verdict):
    return verdict.rejection.status if verdict.rejection else "approval" if verdict.approval else "allowed"
