"""Fits the constants in reach/domain/routing/confidence.py, and cross-validates the fit by data set.

Usage: python ops/routing/calibrate.py DIR DIR ... [--model NAME]. Each DIR is a directory that `reach eval` reads, or
holds several of them, which then count as one data set.
"""

import argparse
import random
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from scipy.optimize import minimize

from reach.domain.routing.confidence import (
    AUTO_THRESHOLD,
    RELEVANCE_WEIGHTS,
    SPARSE_AUTO_THRESHOLD,
    WEIGHTS,
    ConfidenceFeatures,
)
from reach.domain.routing.index import ToolIndex
from reach.domain.routing.tokenization import normalize_text, strip_codes
from reach.domain.routing.tool_texts import build_definition_text
from reach.embedding.encoder import DEFAULT_MODEL, load_encoder
from reach.operations.training.datasets import read_dataset

TARGET_PRECISION = 0.97
SMALL_CATALOG_COUNT = 160  # For each data set.
# The weight of each scenario in the fit. "hidden" is only evaluated.
SCENARIO_WEIGHTS = {"whole": 1.0, "missing": 0.15, "small": 1.0, "hidden": 0.0}


@dataclass
class CalibrationSample:
    features: ConfidenceFeatures
    is_correct: np.ndarray
    in_scope: np.ndarray
    eligible: np.ndarray  # No other condition prevents an automatic route.
    is_sparse: np.ndarray


class MemoizedEncoder:
    """Keeps every vector in memory, because each query is routed and each tool is indexed many times."""

    def __init__(self, encoder):
        self.encoder, self.dimension, self.vectors = encoder, encoder.dimension, {}

    def encode(self, text):
        return self.encode_cached([text])[0].astype(np.float32)

    def encode_cached(self, texts):
        new_texts = list({text for text in texts if text not in self.vectors})
        self.vectors.update(zip(new_texts, self.encoder.encode_cached(new_texts), strict=True))
        return np.array([self.vectors[text] for text in texts], np.float16).reshape(-1, self.dimension)


def observe_query(index, query, tool_ids, visible=None):
    ranking = index.rank_tools(query.text, visible)
    first = ranking.ranked[0]
    return (
        ranking.build_features(first),
        first.entry.tool_id in query.expect,
        not tool_ids.isdisjoint(query.expect),
        ranking.has_match() and not ranking.has_better_hidden_tool(),
        first.is_sparse,
    )


def iter_observations(encoder, entries, queries, feedback, small_catalog_count):
    """Yield (scenario name, observation) pairs."""
    rng = random.Random(0)
    ids = [entry.tool_id for entry in entries]
    in_scope_queries = [query for query in queries if query.expect]
    full_index, subset = ToolIndex(encoder), ToolIndex(encoder)

    def index_subset(tool_ids):
        subset_entries = [entry for entry in entries if entry.tool_id in tool_ids]
        subset.sync(subset_entries, [row for row in feedback if row.tool_id in tool_ids])

    full_index.sync(entries, feedback)
    all_tool_ids = set(ids)
    yield from (("whole", observe_query(full_index, query, all_tool_ids)) for query in queries)

    for _ in range(4):
        subset_ids = all_tool_ids - set(rng.sample(ids, len(ids) // 10))
        index_subset(subset_ids)
        yield from (
            ("missing", observe_query(subset, query, subset_ids))
            for query in in_scope_queries
            if subset_ids.isdisjoint(query.expect)
        )

    # Catalogs of 1 to 20 tools, half of them of similar tools, with equal numbers of in-scope and other queries.
    for number in range(small_catalog_count):
        seed = entries[ids.index(rng.choice(in_scope_queries).expect[0])]
        pool = (
            [scored.entry.tool_id for scored in full_index.rank_tools(build_definition_text(seed), limit=40).ranked]
            if number % 8 < 4
            else ids
        )
        subset_ids = {seed.tool_id, *rng.sample(pool, min(len(pool), (0, 1, 4, 19)[number % 4]))}
        others = set(pool) - subset_ids
        positive_queries = [query for query in in_scope_queries if not subset_ids.isdisjoint(query.expect)]
        negative_queries = [query for query in queries if others.issuperset(query.expect)]
        index_subset(subset_ids)
        visible = frozenset(entry.key for entry in entries if entry.tool_id in subset_ids)
        for query in (
            *rng.sample(positive_queries, min(4, len(positive_queries))),
            *rng.sample(negative_queries, min(4, len(negative_queries))),
        ):
            yield "small", observe_query(subset, query, subset_ids)
            if len(subset_ids) <= 2:
                yield "hidden", observe_query(full_index, query, subset_ids, visible)


def collect_samples(directories, model):
    """Return the samples, keyed by data set, tool representation and scenario."""
    encoder = MemoizedEncoder(load_encoder(model))
    rows = defaultdict(list)
    for directory in directories:
        parts = sorted(path.parent for path in directory.glob("**/tools.jsonl"))
        for part in parts:
            data = read_dataset(part, (part / "feedback.jsonl").exists())
            encoder.encode_cached([strip_codes(normalize_text(query.text)) for query in data.queries])  # In one batch.
            forms = {"registered": (data.entries, [])}
            if any(entry.examples for entry in data.entries):
                forms["no examples"] = [replace(entry, examples=()) for entry in data.entries], []
            if data.feedback:
                forms["feedback"] = data.entries, data.feedback
            count = max(8, SMALL_CATALOG_COUNT // len(parts))
            for form, (entries, feedback) in forms.items():
                for scenario, row in iter_observations(encoder, entries, data.queries, feedback, count):
                    rows[directory.name, form, scenario].append(row)
    samples = {}
    for key, observations in rows.items():
        features, *flags = zip(*observations, strict=True)
        stacked = (np.array([getattr(row, name) for row in features]) for name in ("signals", "gaps", "text_count"))
        samples[key] = CalibrationSample(ConfidenceFeatures(*stacked), *map(np.array, flags))
    return samples


def fit_weights(samples):
    """Return the maximum-likelihood weights, data sets weighted equally, and the lowest threshold precise on all."""

    def compute_loss(weights):
        total = 0.0
        for (name, _, scenario), sample in samples.items():
            probability = np.clip(sample.features.compute_confidence(weights), 1e-9, 1 - 1e-9)
            forms = sum(key[0] == name and key[2] == scenario for key in samples)
            total -= (
                SCENARIO_WEIGHTS[scenario]
                / forms
                * np.log(np.where(sample.is_correct, probability, 1 - probability)).mean()
            )
        return total

    weights = minimize(compute_loss, np.array([20.0] + [0.0] * (len(WEIGHTS) - 1))).x.round(2)
    full_catalog_samples = [
        sample for (_, form, scenario), sample in samples.items() if scenario == "whole" and form != "no examples"
    ]
    precise = (
        percent / 100
        for percent in range(50, 100)
        if all(
            compute_metrics(sample, weights, percent / 100)[1] >= TARGET_PRECISION for sample in full_catalog_samples
        )
    )
    return weights, next(precise, 0.99)


def compute_metrics(sample, weights, threshold):
    """Return the automatic rate of in-scope queries, the precision, and the automatic rate of out-of-scope queries."""
    thresholds = np.where(sample.is_sparse, max(threshold, SPARSE_AUTO_THRESHOLD), threshold)
    auto = sample.eligible & (sample.features.compute_confidence(weights) >= thresholds)
    parts = auto[sample.in_scope], sample.is_correct[auto], auto[~sample.in_scope]
    return [subset.mean() if len(subset) else np.nan for subset in parts]


def print_metrics(title, samples, weights, threshold):
    print(f"\n{title}, from {threshold}: automatic / precision / out of scope automatic, in percent")
    for name, form in dict.fromkeys(key[:2] for key in samples):
        cells = (
            f"{scenario} "
            + "/".join(f"{100 * rate:5.1f}" for rate in compute_metrics(samples[key], weights, threshold))
            for scenario in SCENARIO_WEIGHTS
            if (key := (name, form, scenario)) in samples
        )
        print(f"{name:12} {form:12}", " | ".join(cells).replace("nan", "  -"))


def print_report(samples):
    print_metrics("As shipped", samples, WEIGHTS, AUTO_THRESHOLD)
    weights, threshold = fit_weights(samples)
    print_metrics("Fitted on all", samples, weights, threshold)
    print(
        "SHARPNESS =",
        tuple(weights[:2].tolist()),
        "RELEVANCE_WEIGHTS =",
        dict(zip(RELEVANCE_WEIGHTS, weights[2:].tolist(), strict=True)),
    )
    names = sorted({key[0] for key in samples})
    for name in names if len(names) > 1 else ():
        training_samples = {key: sample for key, sample in samples.items() if key[0] != name}
        print_metrics(
            f"Fitted without {name}",
            {key: samples[key] for key in samples if key not in training_samples},
            *fit_weights(training_samples),
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path, metavar="DIR")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    arguments = parser.parse_args()
    print_report(collect_samples(arguments.directories, arguments.model))
