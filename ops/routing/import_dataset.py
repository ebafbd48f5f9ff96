"""Builds a directory that `reach eval` reads from an API description, with the tools as `reach import` writes them.

Usage: python ops/routing/import_dataset.py SPEC OUTPUT_DIRECTORY [--queries ops/routing/evaluation/NAME.jsonl]
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import yaml

TOOL_KEYS = ("tool_id", "name", "description", "parameters", "method", "endpoint", "group", "effect", "dangers")


def import_tools(spec_path: Path) -> list[dict[str, Any]]:
    """Run `reach import` on `spec_path`, and return the manifest's tools as rows of tools.jsonl."""
    with TemporaryDirectory() as temporary_directory:
        manifest_path = Path(temporary_directory) / "manifest.yaml"
        command = [Path(sys.executable).with_name("reach"), "import", spec_path, "--output", manifest_path]
        subprocess.run(command, check=True)
        tools = yaml.load(manifest_path.read_bytes(), yaml.CSafeLoader)["tools"]
    return [{key: tool[key] for key in TOOL_KEYS if key in tool} for tool in tools]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("spec", type=Path)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("--queries", type=Path, help="a file to copy to queries.jsonl")
    options = parser.parse_args()
    lines = [json.dumps(tool, ensure_ascii=False) + "\n" for tool in import_tools(options.spec)]
    options.output_directory.mkdir(parents=True, exist_ok=True)
    (options.output_directory / "tools.jsonl").write_text("".join(lines), encoding="utf-8")
    if options.queries:
        shutil.copyfile(options.queries, options.output_directory / "queries.jsonl")


if __name__ == "__main__":
    main()
