"""The choice of a tool's version for a call."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reach.domain.catalog import releases
from reach.domain.catalog.state import Catalog, parse_version, parse_version_range
from reach.protocol.errors import Conflict
from reach.protocol.tool import ServiceSpec, ToolSpec


def build_catalog(steps):
    """Apply `steps`, each 'VERSION ACTION', at the times 1, 2, 3 and so on. A conflicting step is skipped."""
    catalog = Catalog()
    for now, step in enumerate(steps, 1):
        version, _, action = step.partition(" ")
        if f"s@{version}" not in catalog.releases:
            tool = ToolSpec(tool_id="t", version=version, name="t", description="", group="s", effect="read")
            spec = ServiceSpec(service_name="s", version=version, tools=[tool])
            catalog.apply_changes(releases.register_release(catalog, spec, by_admin=True), now)
        release = catalog.releases[f"s@{version}"]
        try:
            if action in ("draft", "degraded"):
                changes = releases.update_release(release, degraded=action == "degraded")
            elif action == "rollback":
                changes = releases.roll_back_release(catalog, release, now)
            elif action == "retire":
                changes = releases.begin_retirement(release, now)
            else:
                changes = releases.publish_release(
                    catalog, release, now, 30 if "canary" in action else 100, "default" in action
                )
        except Conflict:
            continue
        catalog.apply_changes(changes, now)
    return catalog


@pytest.mark.parametrize(
    ("steps", "selection", "expected"),
    [
        ("1.0.0 draft", {}, {None}),
        ("1.0.0, 1.1.0 draft", {"debug": True}, {"1.1.0"}),
        ("1.9.0, 1.10.0", {}, {"1.10.0"}),
        ("1.0.0, 2.0.0", {}, {"1.0.0"}),
        ("1.0.0, 2.0.0", {"version_range": "^2"}, {"2.0.0"}),
        ("1.0.0, 2.0.0", {"version_range": "^3"}, {None}),
        ("1.0.0, 2.0.0 default, 1.1.0", {}, {"2.0.0"}),
        ("1.0.0, 2.0.0 default, 1.0.0 default", {}, {"1.0.0"}),
        ("1.0.0, 2.0.0 default, 2.0.0 rollback", {}, {"1.0.0"}),
        ("1.0.0, 2.0.0, 1.0.0 retire", {}, {"2.0.0"}),
        ("1.0.0, 1.1.0 canary", {}, {"1.0.0", "1.1.0"}),
        ("1.0.0, 1.1.0 canary", {"version_range": "1.1.0"}, {"1.1.0"}),
        ("1.0.0, 2.0.0 canary", {}, {"1.0.0"}),
        ("1.0.0, 2.0.0 canary default", {}, {"1.0.0", "2.0.0"}),
        ("1.0.0, 1.1.0, 1.1.0 degraded", {}, {"1.0.0"}),
        ("1.0.0, 2.0.0 default, 2.0.0 degraded", {}, {"2.0.0"}),
        ("1.0.0, 2.0.0, 2.0.0 degraded", {"version_range": "*"}, {"1.0.0"}),
        ("1.0.0, 1.1.0", {"at": 1.5}, {"1.0.0"}),
    ],
)
def test_a_call_gets_its_version_by_range_default_canary_and_health(steps, selection, expected):
    catalog = build_catalog(steps.split(", "))
    tool_versions = [catalog.select_tool_version("t", affinity_key=str(session), **selection) for session in range(40)]
    assert {selected and selected.spec.version for selected in tool_versions} == expected


ACTIONS = ["", "", "draft", "default", "canary", "canary default", "rollback", "retire", "degraded"]
STEPS = st.builds(
    "{} {}".format, st.sampled_from(["1.0.0", "1.1.0", "2.0.0", "2.1.0", "3.0.0"]), st.sampled_from(ACTIONS)
)


@given(st.lists(STEPS, max_size=12), st.sampled_from([None, "^1", "^2", ">=1.1", "2.0.0"]), st.text(max_size=3))
def test_a_published_version_in_range_is_chosen_whenever_there_is_one(steps, version_range, session):
    catalog = build_catalog(steps)
    published = [release for release in catalog.releases.values() if release.state == "published"]
    matching_versions = {
        release.version
        for release in published
        if parse_version(release.version) in parse_version_range(version_range or "*")
    }
    selected = catalog.select_tool_version("t", version_range, session)
    assert selected.spec.version in matching_versions if matching_versions else selected is None
    if selected and not version_range:
        assert catalog.releases[selected.release_name].major <= catalog.get_default_major("s")


@given(st.lists(STEPS, max_size=8), st.lists(STEPS, max_size=8), st.text(max_size=3))
def test_later_publications_never_change_a_snapshot(before, after, session):
    after = [step for step in after if "rollback" not in step]
    selected = build_catalog(before).select_tool_version("t", None, session, at=len(before))
    if selected:
        assert build_catalog(before + after).select_tool_version("t", None, session, at=len(before)).key == selected.key
