import json
from dataclasses import replace

import pytest

from reach.domain.catalog.contracts import find_contract_differences
from reach.domain.catalog.state import ToolVersion
from reach.domain.decision.visibility import convert_tool_versions
from reach.manifest.document import parse_manifest
from reach.manifest.http import sanitize_path
from reach.operations.training.datasets import read_dataset

TOOL = {
    "tool_id": "crm.dropTag",
    "description": "Take a tag off a contact.",
    "method": "delete",
    "endpoint": "https://crm.internal:8443/v2/contact-tags?key=s3cret",
    "group": "crm/tags",
    "dangers": ["deletes"],
}


def build_spec():
    manifest = {"service_name": "crm", "version": "1.0.0", "tools": [TOOL]}
    return parse_manifest(json.dumps(manifest).encode(), "crm.json").get_contract().tools[0]


def test_a_manifest_tool_gives_the_same_entry_in_a_data_set_and_in_the_catalog(tmp_path):
    (tmp_path / "tools.jsonl").write_text(json.dumps(TOOL))
    (tmp_path / "queries.jsonl").write_text('{"text": "hello", "expect": []}')
    [entry] = convert_tool_versions([ToolVersion("crm@1.0.0", build_spec())], {"crm@1.0.0"}, {}).values()
    assert read_dataset(tmp_path).entries == [replace(entry, parameters={})]
    assert (entry.method, entry.path, entry.group) == ("DELETE", "/contact-tags", "crm/tags")
    assert entry.writes and entry.deletes


def test_a_tool_registered_without_method_and_path_still_accepts_its_worker():
    spec = build_spec()
    assert find_contract_differences(spec.model_copy(update={"method": None, "path": None}), spec) == []


def test_an_entry_is_reused_until_its_release_changes_state():
    version = ToolVersion("crm@1.0.0", build_spec())
    draft = convert_tool_versions([version], set(), {})
    assert convert_tool_versions([version], set(), draft)[version] is draft[version]
    assert convert_tool_versions([version], {"crm@1.0.0"}, draft)[version].live


@pytest.mark.parametrize(
    ("endpoint", "expected"),
    [
        ("/api/v1/users/{user_id}/api_keys", "/api/users/{user_id}/api_keys"),
        ("HTTPS://user:password@10.0.0.7/oauth2/token?secret=abc", "/oauth2/token"),
        ("/services/T0123ABC/B0456DEF/x9Kq2mZ7", "/services"),
        ("/bot123456:ABC-DEF/sendMessage", "/sendMessage"),
        ("/订单/{id}:cancel", "/订单/{id}/:cancel"),
    ],
)
def test_only_the_words_of_a_path_reach_the_catalog(endpoint, expected):
    assert sanitize_path(endpoint) == expected
