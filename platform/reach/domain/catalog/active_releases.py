"""Determines which releases receive traffic and therefore need a worker."""

from collections.abc import Mapping

from reach.domain.catalog.state import parse_version


def get_active_releases(percents: Mapping[str, int]) -> list[str]:
    """Return, for each major, the newest fully published release and any newer canaries.

    `percents` maps each `service@version` to its traffic share.
    """
    active_releases, covered_majors = [], set()
    for name in sorted(percents, key=lambda name: parse_version(name.partition("@")[2]), reverse=True):
        service, _, version = name.partition("@")
        service_major = service, parse_version(version).major
        if percents[name] and service_major not in covered_majors:
            active_releases.append(name)
            if percents[name] == 100:
                covered_majors.add(service_major)
    return sorted(active_releases)
