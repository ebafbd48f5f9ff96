"""Determines which services may receive the access tokens of an agent's users."""

from reach.domain.catalog.state import Catalog
from reach.domain.policy.evaluation import is_visible


def find_user_services(catalog: Catalog, agent: str, *, default_allow: bool) -> frozenset[str]:
    """Return the services with an `on_behalf_of` tool that `agent` may call, or that compensates a tool that it may."""
    live_versions = [
        version
        for version in catalog.iter_tool_versions()
        if catalog.releases[version.release_name].state in ("published", "retiring")
    ]
    user_versions = [version for version in live_versions if version.spec.on_behalf_of]
    user_tool_ids, reachable_tool_ids = {version.spec.tool_id for version in user_versions}, set()
    for version in live_versions:
        spec = version.spec
        tool_ids = user_tool_ids.intersection([spec.tool_id, spec.compensate.tool if spec.compensate else ""])
        if tool_ids and is_visible(catalog.get_rules(agent, version), default_allow):
            reachable_tool_ids |= tool_ids
    return frozenset(version.service for version in user_versions if version.spec.tool_id in reachable_tool_ids)
