"""Runs the checks of `reach doctor` in the test's process."""

import asyncio
import os
import tempfile
from contextlib import chdir
from unittest.mock import patch

from reach.operations.doctor import hub
from reach.operations.doctor.runner import run_checks


def run_doctor(variables, endpoint=None, **overrides):
    """Run the checks with only these REACH_* variables, and return the text of warnings and faults by check name."""
    env = {name: value for name, value in os.environ.items() if not name.startswith("REACH_")}
    with (
        tempfile.TemporaryDirectory() as directory,
        chdir(directory),
        patch.dict(os.environ, {**env, **variables, **overrides, "XDG_STATE_HOME": directory}, clear=True),
        patch.object(hub, "ROUTER_TIMEOUT_S", 30),
    ):
        findings = asyncio.run(run_checks(endpoint))
    problems = {}
    for status, check, detail, fix in findings:
        if status in ("warning", "fault"):
            problems[check] = problems.get(check, "") + f"{status}: {detail} {fix}\n"
    return problems
