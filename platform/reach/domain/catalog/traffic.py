"""The share of sessions that each version serves, derived from the selection that the router makes."""

from collections import Counter
from itertools import pairwise

from reach.domain.catalog.items import Release
from reach.domain.catalog.state import Catalog, ToolVersion, parse_version


def compute_tool_share(catalog: Catalog, tool_version: ToolVersion) -> int:
    """Return the percentage of the sessions that pin no version whose calls of the tool go to `tool_version`."""
    tool_id = tool_version.spec.tool_id
    percents = {
        catalog.releases[version.release_name].get_traffic_percent() for version in catalog.tool_versions[tool_id]
    }
    shares: Counter[ToolVersion | None] = Counter()
    for start, end in pairwise(sorted({0, 100, *percents})):
        shares[catalog.select_tool_version(tool_id, bucket=start)] += end - start
    return shares[tool_version]


def compute_release_share(catalog: Catalog, release: Release) -> int:
    """Return the lowest share among the tools of `release`: a tool that no other version has always gets 100."""
    # Tools that the same releases provide have the same share, so one of each kind is enough.
    samples = {
        tuple(version.release_name for version in catalog.tool_versions[tool_id]): tool_version
        for tool_id, tool_version in catalog.tools.get(release.name, {}).items()
    }
    return min((compute_tool_share(catalog, tool_version) for tool_version in samples.values()), default=0)


def collect_publication_warnings(catalog: Catalog, release: Release, replica_count: int) -> list[str]:
    """Return the ways in which the published `release` is not served as its percentage suggests."""
    warnings, share, percent = [], compute_release_share(catalog, release), release.get_traffic_percent()
    newer_versions = [
        other.version
        for other in catalog.get_releases(release.service)
        if parse_version(other.version) > parse_version(release.version) and compute_release_share(catalog, other)
    ]
    amount = f"{share}% of sessions, not {percent}%" if share else "no traffic"
    default_major = catalog.get_default_major(release.service)
    if share < percent:
        if release.degraded:
            cause = "its probes fail"
        elif release.major != default_major:
            cause = f"callers use major version {default_major} unless they ask for this one, or it becomes the default"
        else:
            cause = f"the newer {', '.join(newer_versions) or 'tool version'} takes precedence"
        warnings.append(f"{release.name} gets {amount}: {cause}.")
    if not replica_count:
        warnings.append(f"No worker runs {release.name}, so its calls will time out until one does.")
    return warnings
