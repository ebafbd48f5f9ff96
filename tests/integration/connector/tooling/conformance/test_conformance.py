import asyncio
import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reach.dev import toolchain
from reach.protocol.errors import InvalidInput
from reach.toolchain.cache import ensure_cached, get_cache_directory
from reach_connector.tooling import conformance
from support.teams import create_connector_team
from support.waiting import wait_until

ROOT = Path(__file__).parents[5]
JAVA = ROOT / "connectors/examples/java"
PROBE = {"params": {}}
CHECK_COUNT = 10
NO_REPLY_CHECKS = {
    "ignores a bad signature",
    "ignores another version",
    "ignores an expired call",
    "runs no write without a claim",
}


@pytest.fixture
def team(platform, tmp_path):
    with create_connector_team(platform, tmp_path) as connector_team:
        yield connector_team


def run_verify_command(platform, key, *arguments):
    process = platform.run_cli("connector", "verify", "--json", *arguments, key=key, check=False)
    assert process.stdout, process.stderr
    checks = json.loads(process.stdout)
    failed = {check["check"]: check["detail"] for check in checks if check["result"] != "passed"}
    assert process.returncode == bool(failed)
    return len(checks), failed


@pytest.fixture(scope="module")
def java():
    files = [JAVA / "pom.xml", *sorted((JAVA / "src").rglob("*.java"))]
    source_digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:12]

    def build_command(output_directory, _):
        settings = [f"-Doutput={output_directory}", f"-DoutputDirectory={output_directory / 'dependency'}"]
        return [toolchain.maven(), "-B", "-q", "-f", files[0], *settings, "compile", toolchain.COPY_DEPENDENCIES_GOAL]

    build = ensure_cached("the Java example", get_cache_directory() / f"java-example-{source_digest}", build_command)
    classpath = f"{build / 'classes'}{os.pathsep}{build / 'dependency' / '*'}"
    return [toolchain.java(), "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx128m", "-cp", classpath]


def test_the_java_example_passes_the_vectors_and_fails_a_changed_one(java, tmp_path):
    vectors, changed = ROOT / "schemas/vectors.json", tmp_path / "changed.json"
    assert subprocess.check_output([*java, "example.Vectors", vectors]) == b"3 vectors pass\n"
    changed.write_bytes(vectors.read_bytes().replace("三号仓".encode(), "四号仓".encode()))
    assert b"Expected" in subprocess.run([*java, "example.Vectors", changed], capture_output=True).stderr


def test_the_java_example_passes_the_suite_and_writes_once(java, platform):
    key = json.loads(platform.run_cli("register", "--contract", JAVA / "service.json", "--publish").stdout)["key"]
    worker = platform.create_process("example.Points", key=key, command=java)

    def get_replicas():
        return platform.call_api("GET", "/v1/releases", key=key)[0]["replicas"]

    worker.start(wait=False)
    try:
        with platform.create_client(platform.create_agent("resource:points;approval:none")[1]) as client:
            session = client.begin()
            awards = [session.invoke("points.award", {"customer": "顾客", "points": 5}, id="a") for _ in range(2)]
            assert [award.payload for award in awards] == [{"points": 5}] * 2
            assert run_verify_command(platform, key) == (CHECK_COUNT, {})
            assert session.invoke("points.balance", {"customer": "顾客"}).payload == {"points": 5}
    finally:
        worker.stop()
    assert get_replicas() == []


def test_the_suite_passes_the_python_worker_fails_faulty_ones_and_never_writes(team, platform, tmp_path):
    def register_version(owner, version):
        return owner.register(
            version, owner.build_tool("get", probe=PROBE), owner.build_tool("put", method="POST"), publish=False
        )

    def start_faulty(owner, fault, version):
        register_version(owner, version)
        faulty = [sys.executable, Path(__file__).with_name("faulty_connector.py")]
        owner.workers.append(worker := platform.create_process(fault, version, key=owner.key, command=faulty))
        worker.start(wait=False)

    def get_failed_checks(owner, version):
        wait_until(lambda: owner.get_release(version)["replicas"], 60, 0.2)
        checks = asyncio.run(conformance.verify_connector(team.settings, owner.key, version))
        assert len(checks) == CHECK_COUNT
        return {check.check: check.detail for check in checks if check.result != "passed"}

    # The `careless` worker answers for every version, so it needs a service of its own.
    with create_connector_team(platform, tmp_path) as other, ThreadPoolExecutor(4) as pool:
        start_faulty(team, "brittle", "3.0.0"), start_faulty(team, "sloppy", "2.0.0")
        (
            start_faulty(other, "careless", "1.0.0"),
            team.start_worker(register_version(team, "1.0.0")),
            register_version(team, "4.0.0"),
        )
        runs = pool.map(get_failed_checks, [team, team, team, other], ["1.0.0", "2.0.0", "3.0.0", "1.0.0"])
        assert run_verify_command(platform, team.key)[1].keys() == {"sends heartbeats"}
        with pytest.raises(InvalidInput, match="calls only reads"):
            asyncio.run(conformance.verify_connector(team.settings, team.key, tool_id=f"{team.name}.put"))
        python, sloppy, brittle, careless = runs
        ran = set(other.workers[0].log.read_text().splitlines())
    assert python == {}
    assert sloppy.keys() == {"signs its result", "names the call", "fits returns"}
    assert "digest" in sloppy["names the call"] and "/code" in sloppy["fits returns"]
    assert brittle.keys() == {"survives garbage", *NO_REPLY_CHECKS}
    assert careless.keys() == NO_REPLY_CHECKS
    assert {request.action for request in team.backend.requests} == {"get"} and ran == {f"ran {other.name}.get"}
