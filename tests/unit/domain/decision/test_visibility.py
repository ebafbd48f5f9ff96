import pytest

from reach.domain.catalog.items import Principal, Release
from reach.domain.catalog.state import Catalog
from reach.domain.decision.verdict import DecisionContext, DecisionDefaults
from reach.domain.decision.visibility import get_exclusion_reason
from reach.protocol.tool import ToolSpec


@pytest.mark.parametrize(("version_range", "expected_reason"), [(None, "unhealthy"), ("~1.0", "wrong version")])
def test_a_version_is_unhealthy_only_if_it_would_otherwise_be_chosen(version_range, expected_reason):
    catalog, metadata = Catalog(), {"name": "", "description": "", "group": "port", "effect": "read"}
    catalog.apply_changes({"principal/agent/ann": Principal(kind="agent", name="ann")}, 1)
    for version in ("1.0.0", "1.1.0"):
        release = Release(service="port", version=version, state="published", rollout=[(0, 100)])
        release.degraded = version == "1.1.0"
        tool = ToolSpec(tool_id="berth", version=version, **metadata)
        catalog.apply_changes({f"release/port@{version}": release, f"tool/port@{version}/berth": tool}, 2)
    context = DecisionContext("ann", "", version=version_range)
    assert (
        get_exclusion_reason("berth@1.1.0", context, catalog, DecisionDefaults(default_allow=True)) == expected_reason
    )
    assert get_exclusion_reason("berth@1.0.0", context, catalog, DecisionDefaults(default_allow=True)) is None
