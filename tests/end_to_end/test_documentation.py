"""Run the commands and code of the README and the tutorial, as a reader would."""

import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

from dotenv import dotenv_values

from support.platform import create_installation_env, find_free_port

ROOT = Path(__file__).parents[2]
CODE_BLOCK = re.compile(r"(?P<prose>.*?)```(?P<language>\w+)\n(?P<code>.*?)```", re.DOTALL)
# The test run is already inside the installed environment.
INSTALL_COMMAND = re.compile(r"^(make |\. \.venv/|mkdir ~/).*\n", re.MULTILINE)
DEV_COMMAND = re.compile(r"^reach dev\b[^#\n]*", re.MULTILINE)


@contextmanager
def run_in_process_group(script, directory, env):
    with subprocess.Popen(
        ["bash", "-e", "-o", "pipefail", "-c", script],
        cwd=directory,
        env=env,
        stdout=subprocess.PIPE,
        text=True,
        process_group=0,
    ) as process:
        try:
            yield process
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGTERM)


def build_script(page):
    """Return the page's blocks as one shell script, and the outputs that the page shows."""
    commands, expected_outputs = [], []
    for prose, language, code in CODE_BLOCK.findall(page):
        if language == "sh":
            commands.append(DEV_COMMAND.sub("", INSTALL_COMMAND.sub("", code)))
        elif language == "python":
            file_name = re.search(r"\b[Ss]ave this .*?as `(\w+\.py)`", prose, re.DOTALL)
            command = f"cat > {file_name[1]}" if file_name else "python"
            commands.append(f"{command} <<'END'\n{code}END\n")
        else:
            expected_outputs.append(code)
    return "".join(commands), expected_outputs


def run_page(path, services, directory):
    """Start the page's `reach dev`, run its other blocks, check the outputs that it shows, and return stdout."""
    page = path.read_text()
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "XDG_STATE_HOME": str(directory / "state"),
    }
    dev_env = env | create_installation_env(services)
    with run_in_process_group(f"exec {DEV_COMMAND.search(page)[0]}", directory, dev_env) as dev:
        assert any("Reach is ready" in line for line in dev.stdout)
        hub_url = dotenv_values(directory / ".reach" / "env")["REACH_URL"]
        script, expected_outputs = build_script(page.replace("8200", str(find_free_port())))
        script = script.replace("http://127.0.0.1:9090", hub_url)
        with run_in_process_group(f"exec > stdout.txt\n{script}", directory, env) as reader:
            exit_status = reader.wait()
        stdout = (directory / "stdout.txt").read_text()
        assert exit_status == 0, stdout
        dev.terminate()
        dev.communicate()
    for expected in expected_outputs:
        assert expected in stdout
    return stdout


def test_readme_calls_a_tool_by_id_and_by_text(services, tmp_path):
    stdout = run_page(ROOT / "README.md", services, tmp_path)
    assert "B20417" in stdout
    assert stdout.count("'sku': 'P-1000'") == 2


def test_tutorial_reaches_an_approved_write(services, tmp_path):
    stdout = run_page(ROOT / "docs" / "tutorial.md", services, tmp_path)
    trace = stdout.rpartition("write: ok")[2]
    assert "finance_lead" in trace
    assert "late delivery" in trace
