"""The built wheel, installed outside the checkout with the newest libraries that it allows."""

import json
import os
import subprocess
import sys

import pytest
import uv

from support.compose import REPOSITORY_ROOT

UV = (uv.find_uv_bin(), "--quiet")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("dist")
    subprocess.run([*UV, "build", "--wheel", "--out-dir", output_directory, REPOSITORY_ROOT], check=True)
    [path] = output_directory.glob("*.whl")
    return path


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_wheel_runs_the_demo_without_the_lock_file(wheel, tmp_path):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "VIRTUAL_ENV")}

    def run_command(*command):
        return subprocess.run(command, cwd=tmp_path, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout

    run_command(*UV, "venv", "--python", sys.executable, ".venv")
    run_command(*UV, "pip", "install", "--python", ".venv", "--only-binary", ":all:", f"{wheel}[server]")
    installed = run_command(UV[0], "pip", "freeze", "--python", ".venv").lower().splitlines()
    assert any(name.startswith("onnxruntime") for name in installed)
    assert [name for name in installed if name.startswith(("torch", "nvidia", "cuda", "triton"))] == []
    results = json.loads(run_command(tmp_path / ".venv/bin/reach", "demo", "--json"))
    routed_by_text = results[1:3]
    assert [(result["status"], result["tool"]) for result in routed_by_text] == [
        ("ok", "price.query"),
        ("ok", "inventory.stock.query"),
    ]


@pytest.mark.parametrize("extras", ["", "[mcp]"])
def test_the_base_package_needs_no_compiler_on_the_newest_python(wheel, tmp_path, extras):
    target = ["--python-version", "3.15", "--target", tmp_path, "--python", sys.executable]
    subprocess.run([*UV, "pip", "install", "--only-binary", ":all:", *target, f"{wheel}{extras}"], check=True)
    assert (tmp_path / "reach_agent").is_dir()
