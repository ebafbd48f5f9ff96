"""`reach apply` and `reach export` against a running platform."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach.protocol.errors import Conflict, Forbidden, InvalidInput, Unauthenticated
from support.platform import create_unique_name

PATH = "/v1/configuration"
STOCK = ("inventory.stock.query", {"sku": "P-1000"})


def apply_document(platform, document, key=None, **options):
    return platform.call_api("POST", PATH, {"files": {"a.json": json.dumps(document)}, **options}, key=key)


def list_agents(platform):
    return [agent["name"] for agent in platform.call_api("GET", PATH)["agents"]]


def test_files_are_reviewed_by_a_viewer_applied_exported_and_pruned(platform, tmp_path):
    agent, directory, keys_file = create_unique_name("agent"), tmp_path / "config", tmp_path / "keys.json"
    viewer = {"kind": "admin", "name": create_unique_name("viewer"), "admin_role": "viewer"}
    viewer_key = platform.call_api("POST", "/v1/principals", viewer)["key"]
    directory.mkdir()
    exported = platform.run_cli("export", key=viewer_key).stdout
    (directory / "exported.yaml").write_text(exported)
    (directory / "team.yaml").write_text(
        f"agents: [{{name: {agent}, roles: [a]}}]\nrules: ['agent:{agent};resource:stock']"
    )

    review = platform.run_cli("apply", directory, "--prune", "--dry-run", key=viewer_key).stdout.splitlines()
    assert review[:-1] == [f"+ agents: {agent}", '    roles: ["a"]', f"+ rules: agent:{agent};resource:stock"]
    assert agent not in list_agents(platform)
    with pytest.raises(Forbidden):
        apply_document(platform, {"agents": [{"name": agent}]}, viewer_key)

    digest = review[-1].rstrip(".").split()[-1]
    applied = platform.run_cli("apply", directory, "--prune", "--expect", digest, "--keys-file", keys_file, "--json")
    [issued] = json.loads(keys_file.read_text())
    assert keys_file.stat().st_mode & 0o777 == 0o600
    assert issued["key"] not in applied.stdout + applied.stderr
    with platform.create_client(issued["key"], "kafka") as client:
        assert client.begin().invoke(*STOCK).status == "ok"
    record = platform.call_api("GET", "/v1/audit", action="configuration.apply")[0]
    assert (record["subject"], len(record["detail"])) == (str(directory), 2)
    assert issued["key"].split(".")[3] not in json.dumps(platform.call_api("GET", PATH))

    (directory / "team.yaml").unlink()
    assert platform.run_cli("apply", directory, "--prune").stdout.endswith("Applied: 0 added, 0 changed, 2 removed.\n")
    with pytest.raises(Unauthenticated):
        platform.call_api("GET", "/v1/whoami", key=issued["key"])
    assert platform.call_api("POST", PATH, {"files": {"a.yaml": exported}, "prune": True})["diff"] == []


def test_a_new_principal_has_no_key_until_one_is_issued(platform):
    name = create_unique_name("agent")
    assert apply_document(platform, {"agents": [{"name": name}]})["added"] == [{"kind": "agent", "name": name}]
    key = platform.call_api("POST", f"/v1/principals/{name}/rotate", {})["key"]
    assert platform.call_api("GET", "/v1/whoami", key=key)["name"] == name


def test_one_invalid_entry_applies_nothing(platform):
    name = create_unique_name("agent")
    with pytest.raises(InvalidInput, match=r"a\.json, line 1: rules: tool:misspelt matches no tool"):
        apply_document(platform, {"agents": [{"name": name}], "rules": [f"effect:deny;agent:{name};tool:misspelt"]})
    assert name not in list_agents(platform)


def test_of_several_diffs_from_one_catalog_only_one_applies(platform):
    documents = [{"agents": [{"name": create_unique_name("agent")}]} for _ in range(3)]
    digests = [apply_document(platform, document, dry_run=True)["digest"] for document in documents]
    with ThreadPoolExecutor() as pool:
        futures = [
            pool.submit(apply_document, platform, item, expect=digest)
            for item, digest in zip(documents, digests, strict=True)
        ]
    assert sorted(isinstance(future.exception(), Conflict) for future in futures) == [False, True, True]
    assert sum(document["agents"][0]["name"] in list_agents(platform) for document in documents) == 1
