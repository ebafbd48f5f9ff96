"""Measure routing latency and memory on generated catalogs, against semantic-router. Prints one JSON object.

Each measurement runs in its own process, on one thread. Reach's latency covers all of `ToolIndex.route`, embedding
included, for an agent that may see half of the tools. The first run embeds the catalogs, which takes minutes; later
runs read the vectors from the user's cache.
"""

import argparse
import hashlib
import itertools
import json
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

PEER_REQUIREMENTS = ("semantic-router[fastembed]==1.1.1", "torch", "transformers")
PEER_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PEER_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
PEER_MAX_CATALOG_SIZE = 10_000
PEER_QUERIES = 100
ROUTER_PROCESS_CATALOG_SIZE = 10_000
PARAMETERS = {"type": "object", "properties": {"reference": {"type": "string"}}}
WARM_UP_QUERIES = 20
SINGLE_THREAD_ENV = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "RAYON")}


def parse_word_pairs(text):
    return [tuple(pair.strip().split("/")) for pair in text.split(",")]


ACTIONS = parse_word_pairs(
    "look up/查询, create/创建, cancel/取消, approve/审批, export/导出, update/修改, archive/归档, count/统计,"
    "forecast/预测, audit/审计"
)
KINDS = parse_word_pairs(
    "overdue/逾期, draft/草稿, domestic/国内, overseas/海外, urgent/紧急, recurring/定期, disputed/争议,"
    "seasonal/季节性, wholesale/批发, internal/内部"
)
ENTITIES = parse_word_pairs(
    "orders/订单, invoices/发票, shipments/货运, refunds/退款, contracts/合同, tickets/工单, quotes/报价,"
    "payments/付款, licences/许可证, budgets/预算"
)
DEPARTMENTS = parse_word_pairs(
    "sales/销售, finance/财务, warehouse/仓储, legal/法务, support/客服, marketing/市场, research/研发,"
    "purchasing/采购, factory/工厂, retail/零售"
)
DESCRIPTION = ("{0} the {1} {2} of the {3} department at site {4}.", "{0}{3}部门在站点{4}的{1}{2}。")
EXAMPLES = (
    ("please {0} {1} {2} for {3}", "can you {0} our {1} {3} {2}", "{3} wants to {0} some {1} {2}"),
    ("请{0}{3}的{1}{2}", "帮我{0}一下{1}的{3}{2}", "{3}那边想{0}{1}{2}"),
)
QUESTIONS = {
    "english": "I need to {0} the {1} {2} that {3} raised last week, starting with R-{4}",
    "chinese": "我需要{0}{3}部门上周提交的{1}{2}，从R-{4}开始",
}


def generate_subjects():
    combinations = list(itertools.product(ACTIONS, KINDS, ENTITIES, DEPARTMENTS))
    random.Random(0).shuffle(combinations)
    return combinations


def generate_catalog(size):
    """Yield the name, title, description and three examples of `size` tools. Every second tool is Chinese.

    Beyond 10,000 tools the texts repeat with another site code, which avoids embedding them. The search is exhaustive,
    so its latency is the same as with distinct vectors.
    """
    for number, subject in zip(range(size), itertools.cycle(generate_subjects())):
        language, site = number % 2, f"S{100 + number // 10_000}"
        parts = [word[language] for word in subject]
        name = "_".join([*(word[0] for word in subject), site]).replace(" ", "_").lower()
        title = " ".join(parts)
        yield (
            name,
            title,
            DESCRIPTION[language].format(*parts, site),
            [template.format(*parts) for template in EXAMPLES[language]],
        )


def generate_questions(language, size, count):
    rng, subjects = random.Random(1), generate_subjects()[:size]
    column = list(QUESTIONS).index(language)
    return [
        QUESTIONS[language].format(*(word[column] for word in rng.choice(subjects)), 1000 + n) for n in range(count)
    ]


def measure_latency(route, size, count):
    row = {}
    for name in QUESTIONS:
        latencies_ms = []
        for text in generate_questions(name, size, WARM_UP_QUERIES + count):
            start = time.perf_counter()
            route(text)
            latencies_ms.append((time.perf_counter() - start) * 1000)
        percentiles = statistics.quantiles(latencies_ms[WARM_UP_QUERIES:], n=100, method="inclusive")
        row[name] = {"p50_ms": round(percentiles[49], 2), "p99_ms": round(percentiles[98], 2)}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return row | {"peak_memory_mb": round(peak / (2**20 if sys.platform == "darwin" else 2**10))}


def measure_reach(size, count):
    from reach.domain.routing.index import ToolIndex
    from reach.domain.routing.types import RoutingEntry
    from reach.embedding.encoder import load_encoder

    entries = [
        RoutingEntry(f"{name}@1.0.0", name, title, description, tuple(examples), PARAMETERS)
        for name, title, description, examples in generate_catalog(size)
    ]
    index = ToolIndex(load_encoder())
    index.sync(entries[:-1])
    start = time.perf_counter()
    index.sync(entries)
    add_one_ms = round((time.perf_counter() - start) * 1000)
    visible = frozenset(entry.key for entry in random.Random(2).sample(entries, (size + 1) // 2))
    latencies = measure_latency(lambda text: index.route_text(text, visible, "bench"), size, count)
    return latencies | {"add_one_tool_ms": add_one_ms}


def measure_router_process(size, count):
    """Return the peak resident memory of `reach router` while it loads the catalog and serves queries."""
    import psutil

    from reach.dev.signals import interrupt_on_signals
    from reach.dev.stack import REACH_COMMAND, Stack
    from reach_agent import ReachClient

    common = {"version": "1.0.0", "group": "bench", "effect": "read", "parameters": PARAMETERS}
    tools = [
        {"tool_id": name, "name": title, "description": description, "examples": examples, **common}
        for name, title, description, examples in generate_catalog(size)
    ]

    def run_queries(stack):
        def run_cli(*arguments):
            return json.loads(subprocess.check_output([*REACH_COMMAND, *arguments], env=stack.platform_environment))

        contract = stack.directory / "contract.json"
        contract.write_text(json.dumps({"service_name": "bench", "version": "1.0.0", "tools": tools}))
        run_cli("register", contract, "--contract", "--publish", "--policy", "role:bench;resource:bench;approval:none")
        agent = run_cli("agent", "add", "bench", "--role", "bench")
        with ReachClient(stack.env["REACH_URL"], key=agent["key"]) as client:
            for text in (text for language in QUESTIONS for text in generate_questions(language, size, count)):
                if not client.begin().find(text):
                    sys.exit(f"The router found no tool for {text!r}.")

    with (
        interrupt_on_signals(),
        tempfile.TemporaryDirectory(prefix="reach-bench-") as directory,
        ThreadPoolExecutor(1) as pool,
        Stack(Path(directory), examples=False, usual_ports=False) as stack,
    ):
        router, queries, sizes = psutil.Process(stack.workers["router"].pid), pool.submit(run_queries, stack), []
        while wait([queries], timeout=0.02).not_done:
            sizes.append(router.memory_info().rss >> 20)
        queries.result()
    return {"peak_memory_mb": max(sizes)}


def create_onnx_encoder():
    """Return the peer's tuned encoder: FastEmbed, with int8 weights like Reach's."""
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from semantic_router.encoders import FastEmbedEncoder

    TextEmbedding.add_custom_model(
        PEER_ONNX_MODEL,
        pooling=PoolingType.MEAN,
        normalization=True,
        sources=ModelSource(hf=PEER_ONNX_MODEL),
        dim=384,
        model_file="onnx/model_quantized.onnx",
    )
    return FastEmbedEncoder(name=PEER_ONNX_MODEL, threads=1, cache_dir=str(Path(sys.prefix) / "models"))


def create_torch_encoder():
    from semantic_router.encoders import HuggingFaceEncoder

    return HuggingFaceEncoder(name=PEER_MODEL, device="cpu")


def measure_peer(make_encoder, size, count):
    import numpy as np
    from semantic_router import IndexedRouter
    from semantic_router.index import LocalIndex

    encoder = make_encoder()
    records = [
        (name, text) for name, _, description, examples in generate_catalog(size) for text in (description, *examples)
    ]
    names, texts = map(list, zip(*records, strict=True))
    # Both encoders use the same model, so they share the catalog's vectors. Embedding is not timed.
    vectors_path = Path(sys.prefix) / f"{hashlib.sha256(repr((PEER_MODEL, texts)).encode()).hexdigest()[:16]}.npy"
    if not vectors_path.exists():
        np.save(vectors_path, np.array([encoder([text])[0] for text in texts], np.float32))
    index = LocalIndex()
    index.add(list(np.load(vectors_path).astype(float)), names, texts)
    return measure_latency(IndexedRouter(encoder, index=index), size, count)


PEERS = {
    "semantic_router_onnx": partial(measure_peer, create_onnx_encoder),
    "semantic_router_torch": partial(measure_peer, create_torch_encoder),
}
MEASUREMENTS = {"reach": measure_reach, "whole_router": measure_router_process, **PEERS}


def measure_in_subprocess(python, target, size, count):
    print(f"routing: {target}, {size} tools", file=sys.stderr)
    # -P: the other modules in this directory must not shadow libraries.
    command = [python, "-P", __file__, "--measure", target, "--sizes", str(size), "--queries", str(count)]
    completed = subprocess.run(command, env=os.environ | SINGLE_THREAD_ENV, capture_output=True, text=True)
    if completed.returncode:
        sys.exit(f"Measuring {target} at {size} tools failed:\n{completed.stderr[-3000:]}")
    return json.loads(completed.stdout.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1_200, 10_000, 100_000])
    parser.add_argument(
        "--queries", type=int, default=500, help=f"in each language; the peer gets at most {PEER_QUERIES}"
    )
    parser.add_argument("--no-peer", action="store_true")
    parser.add_argument("--measure", choices=MEASUREMENTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        print(json.dumps(MEASUREMENTS[arguments.measure](arguments.sizes[0], arguments.queries)))
        return

    from environment import install_peer

    from reach.embedding.encoder import DEFAULT_MODEL

    peer = None if arguments.no_peer else install_peer("semantic-router", *PEER_REQUIREMENTS)
    rows = []
    for size in arguments.sizes:
        row = {"tools": size, "reach": measure_in_subprocess(sys.executable, "reach", size, arguments.queries)}
        for target in PEERS if peer and size <= PEER_MAX_CATALOG_SIZE else ():
            row[target] = peer_row = measure_in_subprocess(peer, target, size, min(arguments.queries, PEER_QUERIES))
            peer_row["times_reach_at_p50"] = {
                name: round(peer_row[name]["p50_ms"] / row["reach"][name]["p50_ms"], 1) for name in QUESTIONS
            }
        if size == ROUTER_PROCESS_CATALOG_SIZE:
            row["whole_router"] = measure_in_subprocess(sys.executable, "whole_router", size, arguments.queries)
        rows.append(row)
    print(
        json.dumps(
            {"model": DEFAULT_MODEL, "peer": peer and f"{PEER_REQUIREMENTS[0]} with {PEER_MODEL}", "rows": rows},
            indent=2,
        )
    )


if __name__ == "__main__":
    main()
