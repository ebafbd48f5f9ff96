from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach.domain.catalog import releases, traffic
from unit.domain.catalog.test_version_selection import STEPS, build_catalog


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ("1.0.0, 1.1.0", [0, 100]),
        ("1.0.0, 1.1.0 canary", [70, 30]),
        ("1.0.0, 2.0.0 canary", [100, 0]),
        ("1.1.0, 1.0.0 canary", [0, 100]),
        ("1.0.0, 1.1.0 canary, 1.0.0 retire", [0, 100]),
        ("1.0.0, 1.1.0, 1.1.0 degraded", [100, 0]),
    ],
)
def test_a_share_is_what_a_version_serves(steps, expected):
    catalog = build_catalog(steps.split(", "))
    assert [traffic.compute_release_share(catalog, release) for release in catalog.get_releases("s")] == expected


@given(st.lists(STEPS, min_size=1, max_size=8))
def test_shares_equal_the_selections_over_all_buckets(steps):
    catalog = build_catalog(steps)
    counts = Counter(catalog.select_tool_version("t", bucket=bucket) for bucket in range(100))
    assert all(
        traffic.compute_tool_share(catalog, version) == counts[version] for version in catalog.tool_versions["t"]
    )


@pytest.mark.parametrize(
    ("steps", "version", "is_allowed"),
    [
        ("1.0.0", "1.0.0", False),
        ("1.0.0, 1.1.0 canary", "1.0.0", False),
        ("1.0.0, 1.1.0", "1.0.0", False),
        ("1.1.0, 1.0.0 canary", "1.1.0", False),
        ("1.0.0, 1.1.0", "1.1.0", True),
        ("1.0.0, 1.1.0 canary", "1.1.0", True),
        ("1.1.0, 1.0.0 canary", "1.0.0", True),
    ],
)
def test_a_rollback_needs_a_fully_published_version_to_return_to(steps, version, is_allowed):
    catalog = build_catalog(steps.split(", "))
    assert (releases.check_rollback(catalog, catalog.releases[f"s@{version}"]) is None) == is_allowed


def test_a_publication_that_is_served_as_configured_has_no_warning():
    catalog = build_catalog(["1.0.0", "1.1.0 canary"])
    assert traffic.collect_publication_warnings(catalog, catalog.releases["s@1.1.0"], replica_count=1) == []
