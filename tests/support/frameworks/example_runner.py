"""Runs a program of docs/frameworks.md with a scripted model. As a process, it is killed as soon as it prints."""

import json
import os
import re
import signal
import sys
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

PAGE = Path(__file__).parents[3] / "docs/frameworks.md"


def read_example(framework):
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    return next(block for block in blocks if f"from reach_agent.frameworks.{framework} import" in block)


def run_example(framework, script, arguments, print_values):
    model = import_module(f"support.frameworks.{framework}_driver").build_model(script)
    program = read_example(framework).replace('os.environ["MODEL"]', "model")
    with patch.object(sys, "argv", ["agent.py", *arguments]):
        exec(program, {"model": model, "print": print_values})


def print_and_kill(*values):
    print(json.dumps(values), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    run_example(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3:], print_and_kill)
