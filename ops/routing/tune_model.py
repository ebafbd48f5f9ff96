"""Trains the default routing model's weight delta on a CPU. docs/routing.md describes the data."""

import argparse
import gzip
import json
import random
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from request_templates import generate_request, parse_summary

from reach.domain.routing.embedding_space import load_background_texts
from reach.domain.routing.keywords import KeywordIndex, extract_terms
from reach.domain.routing.tokenization import normalize_text, strip_codes
from reach.domain.routing.tool_texts import EVIDENCE_WEIGHTS, build_evidence_texts
from reach.embedding.default_model import DELTA_PATH
from reach.embedding.training_environment import run_training_job
from reach.manifest.http import PLACEHOLDER
from reach.operations.training.datasets import ToolRow
from reach_connector.tooling.importers.naming import (
    assign_tool_ids,
    build_name_and_description,
    format_description,
    format_group_name,
    format_identifier,
)

TRAINING_DIRECTORY = Path(__file__).with_name("training")
# These APIs mention TMDB, which is one of RestBench's two.
EXCLUDED_PROVIDERS = {"etmdb.com", "trakt.tv", "jellyfin.local", "kumpeapps.com", "geodesystems.com"}
DEVELOPMENT_SHARE = 7  # One provider in this many is held out.
MIN_DEVELOPMENT_REQUESTS = 15
TEMPLATED_REQUESTS_PER_OPERATION = 2
SIBLING_COUNT = MINED_NEGATIVE_COUNT = 4


def read_json_lines(text):
    return [json.loads(line) for line in text.split("\n") if line.strip()]


def clean_text(text):
    """Return `text` as the router passes it to the model."""
    return strip_codes(normalize_text(text))


def is_held_out(api):
    return zlib.crc32(api.partition("/")[0].encode()) % DEVELOPMENT_SHARE == 0


def build_tool_rows(api, operations, with_summary=True):
    """Return the rows of tools.jsonl that `reach import` would give for `operations`."""
    service = format_identifier(api.partition(".")[0])
    names = [
        row["operation_id"] or f"{row['method'].lower()}_{format_identifier(PLACEHOLDER.sub(r'by_\1', row['path']))}"
        for row in operations
    ]
    labels = [f"{row['method']} {row['path']}" for row in operations]
    tool_ids = assign_tool_ids(service, list(zip(labels, names, strict=True)))
    return [
        {
            "tool_id": tool_id,
            **build_name_and_description(name, row["summary"] if with_summary else None, row["description"]),
            "parameters": {
                "properties": {
                    key: {"description": format_description(text, 600)} for key, text in row["parameters"].items()
                }
            },
            "method": row["method"],
            "endpoint": row["path"],
            "group": "/".join([service, *map(format_group_name, row["tags"][:1])]),
        }
        for tool_id, name, row in zip(tool_ids, names, operations, strict=True)
    ]


def build_evidence(entry):
    return {kind: strip_codes(text) for kind, text in build_evidence_texts(entry).items()}


def build_api_catalog(api, operations, written_requests):
    """Return the corpus entry of one API. Each tool has three forms, because descriptions differ in what they give."""
    rng, tools, summaries = random.Random(api), [], []
    for row, plain_row in zip(build_tool_rows(api, operations), build_tool_rows(api, operations, False), strict=True):
        entry = ToolRow(**row).build_entry()
        bare_id = entry.tool_id.partition(".")[2]
        without_http = replace(entry, tool_id=bare_id, name=bare_id, path="", group="")
        tools.append([build_evidence(form) for form in (entry, ToolRow(**plain_row).build_entry(), without_http)])
        summaries.append((entry.name, entry.method, entry.path))
    by_meaning, by_resource = defaultdict(list), defaultdict(list)
    resources = [summary[2].partition("/{")[0] for summary in summaries]
    for index, summary in enumerate(summaries):
        by_meaning[repr(parse_summary(*summary))].append(index)
        by_resource[resources[index]].append(index)
    templated = {
        clean_text(text): [index, *(other for other in by_meaning[repr(parse_summary(*summary))] if other != index)]
        for index, summary in enumerate(summaries)
        for _ in range(TEMPLATED_REQUESTS_PER_OPERATION)
        if (text := generate_request(*summary, rng))
    }
    written = [(clean_text(text), expected) for text, expected in written_requests.items()]
    return {
        "tools": tools,
        "siblings": [
            sorted(by_resource[resource], key=lambda other: abs(other - index))[1 : SIBLING_COUNT + 1]
            for index, resource in enumerate(resources)
        ],
        "written": written,
        "templated": list(templated.items()),
        "mined_negatives": mine_negatives(tools, written),
    }


def mine_negatives(tools, requests):
    """Return, for each of `requests`, the wrong tools that keyword search ranks highest."""
    keywords, negatives = KeywordIndex(), {}
    for forms in tools:
        keywords.add_document(extract_terms(" | ".join(forms[0].values())))
    for text, expected in requests:
        scores = keywords.score_documents(text)
        best = (-scores).argsort(kind="stable")[:MINED_NEGATIVE_COUNT].tolist()
        negatives[text] = [index for index in best if scores[index] > 0 and index not in expected]
    return negatives


def read_apis(operations_path):
    """Return the operations of each API, its written requests with their operations' indexes, and the other texts."""
    operations_by_api, indexes = defaultdict(list), {}
    for row in read_json_lines(gzip.decompress(operations_path.read_bytes()).decode()):
        indexes[row["api"], row["method"], row["path"]] = len(operations_by_api[row["api"]])
        operations_by_api[row["api"]].append(row)
    requests_by_api = defaultdict(lambda: defaultdict(list))
    for row in read_json_lines((TRAINING_DIRECTORY / "requests.jsonl").read_text(encoding="utf-8")):
        for text in row["texts"]:
            requests_by_api[row["api"]][text].append(indexes[row["api"], row["method"], row["path"]])
    apis = {
        api: (operations, requests_by_api[api])
        for api, operations in operations_by_api.items()
        if api.partition("/")[0] not in EXCLUDED_PROVIDERS
    }
    return apis, (TRAINING_DIRECTORY / "out_of_scope.txt").read_text(encoding="utf-8").splitlines()


def build_corpus(apis, out_of_scope):
    return {
        "evidence_weights": EVIDENCE_WEIGHTS,
        "background": [*map(strip_codes, load_background_texts())],
        "out_of_scope": [*map(clean_text, out_of_scope)],
        "apis": [
            build_api_catalog(api, operations, requests)
            for api, (operations, requests) in apis.items()
            if requests and not is_held_out(api)
        ],
    }


def write_development_sets(apis, directory):
    """Write each held-out API that has enough written requests as a directory that `reach eval` reads."""
    for api, (operations, requests) in apis.items():
        if is_held_out(api) and len(requests) >= MIN_DEVELOPMENT_REQUESTS:
            tools = build_tool_rows(api, operations)
            queries = [{"text": text, "expect": [tools[i]["tool_id"] for i in rows]} for text, rows in requests.items()]
            (api_directory := directory / format_identifier(api)).mkdir(parents=True, exist_ok=True)
            for name, rows in ("tools.jsonl", tools), ("queries.jsonl", queries):
                (api_directory / name).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("operations", type=Path, help="operations.jsonl.gz")
    parser.add_argument("--output", type=Path, default=DELTA_PATH)
    parser.add_argument("--development-sets", type=Path, help="write the held-out APIs here, and do not train")
    options = parser.parse_args()
    apis, out_of_scope = read_apis(options.operations)
    if options.development_sets:
        write_development_sets(apis, options.development_sets)
        return
    corpus = build_corpus(apis, out_of_scope)
    with TemporaryDirectory() as directory:
        (corpus_path := Path(directory, "corpus.json")).write_text(json.dumps(corpus), encoding="utf-8")
        run_training_job(Path(__file__).with_name("train_delta.py"), corpus_path, options.output, on_output=print)


if __name__ == "__main__":
    main()
