"""Counts the operations that requests need and a search does not offer, with and without the selection of steps.

Usage: python ops/routing/measure_multi_step.py SPEC REQUESTS [SPEC REQUESTS ...] [--model NAME] [--limit 8]

REQUESTS has RestBench's format: a JSON list of {"query": text, "solution": ["GET /path", ...]}. In a solution,
"GET /a | GET /b" accepts either operation. An operation counts once for a request, however often it is called.
"""

import argparse
import json
import re
from collections import Counter
from itertools import batched
from pathlib import Path

from import_dataset import import_tools

from reach.domain.routing.index import ToolIndex
from reach.embedding.encoder import DEFAULT_MODEL, load_encoder
from reach.operations.training.datasets import ToolRow


def normalize_operation(operation: str) -> str:
    """Remove surrounding spaces and the names of placeholders, in which labels and descriptions can differ."""
    return re.sub(r"\{[^}]*\}", "{}", operation.strip())


def count_misses(index: ToolIndex, spec_path: Path, requests_path: Path, limit: int) -> Counter[str]:
    tools = import_tools(spec_path)
    index.sync(ToolRow.model_validate(tool).build_entry() for tool in tools)
    operations = {tool["tool_id"]: normalize_operation(f"{tool['method']} {tool['endpoint']}") for tool in tools}
    counts: Counter[str] = Counter()
    for request in json.loads(requests_path.read_bytes()):
        steps = {frozenset(map(normalize_operation, step.split("|"))) for step in request["solution"]}
        counts.update(requests=1, needed=len(steps))
        for name, route in (("route_text", index.route_text), ("route_task", index.route_task)):
            offered = {operations[candidate.tool_id] for candidate in route(request["query"], limit=limit).candidates}
            miss_count = sum(offered.isdisjoint(step) for step in steps)
            counts.update({f"{name}_misses": miss_count, f"{name}_complete_requests": int(not miss_count)})
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("paths", type=Path, nargs="+", metavar="SPEC REQUESTS")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--limit", type=int, default=8)
    options = parser.parse_args()
    if len(options.paths) % 2:
        parser.error("each SPEC needs a REQUESTS file")
    index, total = ToolIndex(load_encoder(options.model)), Counter[str]()
    for spec_path, requests_path in batched(options.paths, 2, strict=True):
        counts = count_misses(index, spec_path, requests_path, options.limit)
        total.update(counts)
        print(requests_path.stem, json.dumps(counts))
    print("total", json.dumps(total))


if __name__ == "__main__":
    main()
