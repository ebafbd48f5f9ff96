"""What the catalog says about a schedule or a trigger."""

from collections.abc import Iterator

from reach.domain.automation.definitions import Automation
from reach.domain.catalog.state import Catalog


def build_pause_key(kind: str, name: str) -> str:
    return f"paused/{kind}/{name}"


def is_plain_read(catalog: Catalog, automation: Automation) -> bool:
    """Return True if the tool of `automation` is a read in every version."""
    versions = catalog.tool_versions.get(automation.tool or "")
    return bool(versions) and all(version.spec.effect == "read" for version in versions or ())


def find_catalog_error(catalog: Catalog, automation: Automation, now: float) -> str | None:
    """Return why no call of `automation` can run, or None."""
    agent = catalog.principals.get(("agent", automation.agent))
    if agent is None:
        return f"There is no agent {automation.agent}."
    if not (agent.is_keyless or agent.get_valid_key_ids(now)):
        return f"Every key of {automation.agent} is revoked or has expired; run `reach key rotate`."
    for tool_id in automation.tool_ids:
        if catalog.select_tool_version(tool_id) is None:
            return f"There is no published tool {tool_id}."
    return None


def find_unmatched_automations(catalog: Catalog, automations: list[Automation]) -> Iterator[tuple[str, str]]:
    """Yield the name of each of `automations` whose agent or tool does not exist, with the reason. A draft exists."""
    for automation in automations:
        if ("agent", automation.agent) not in catalog.principals:
            yield automation.name, f"there is no agent {automation.agent}"
        for tool_id in automation.tool_ids:
            if tool_id not in catalog.tool_versions:
                yield automation.name, f"there is no tool {tool_id}"
