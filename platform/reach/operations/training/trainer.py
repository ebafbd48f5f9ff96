"""Fine-tunes a model on feedback, and compares it with the base model on held-out texts."""

import hashlib
import json
import math
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from reach.domain.routing.feedback_index import normalize_feedback
from reach.domain.routing.index import ToolIndex
from reach.domain.routing.tokenization import normalize_text, split_words, strip_codes
from reach.domain.routing.tool_texts import build_definition_text, build_example_texts
from reach.domain.routing.types import Route, RoutingEntry, RoutingFeedback
from reach.embedding.encoder import load_encoder
from reach.embedding.training_environment import run_training_job
from reach.operations.training.datasets import LabelledQuery
from reach.operations.training.evaluation import EvaluationScores, is_in_top_k, score_routes
from reach.protocol.errors import InvalidInput

HOLDOUT_FRACTION = 0.25
MIN_HOLDOUT_SIZE = 10
MAX_ROWS_PER_AGENT_AND_TOOL = 20
LEARNING_RATE = 5e-5
MAX_STEPS = 400
TARGET_PRECISION = 0.97
SIGNIFICANCE_LEVEL = 0.1  # For the one-sided sign test on the held-out texts.


@dataclass(frozen=True)
class TrainingReport:
    better: bool
    reason: str
    model: str  # The model directory, which load_encoder accepts.
    revision: str
    base_revision: str
    trained_on: int
    held_back: int
    old: EvaluationScores
    new: EvaluationScores


@dataclass(frozen=True)
class DatasetSplit:
    entries: list[RoutingEntry]
    feedback: list[RoutingFeedback]
    queries: list[LabelledQuery]
    trusted: list[bool]  # For each query, whether its label comes from an administrator or the catalog.


def train_model(
    entries: Iterable[RoutingEntry],
    feedback: Iterable[RoutingFeedback],
    base_model: str,
    output_directory: str | Path,
    *,
    steps: int | None = None,
    seed: int = 0,
    on_progress: Callable[[str], None] = lambda message: None,
) -> TrainingReport:
    """Write a fine-tuned model to `output_directory`, and report whether it routes better. Does not promote it.

    Blocks for minutes. Raise InvalidInput if the directory is not empty or there is too little feedback to evaluate.
    """
    model_directory = Path(output_directory).resolve()
    if model_directory.exists() and (not model_directory.is_dir() or any(model_directory.iterdir())):
        raise InvalidInput(f"{model_directory} is in use. Give a new or empty directory for the trained model.")
    data = split_dataset(entries, feedback, seed)
    examples_by_tool = defaultdict(list)
    for row in data.feedback:
        if row.useful:
            examples_by_tool[row.tool_id].append(row)
    texts = {
        entry.tool_id: build_example_texts(entry, examples_by_tool[entry.tool_id]) | {build_definition_text(entry): 1.0}
        for entry in data.entries
    }
    if len(data.queries) < MIN_HOLDOUT_SIZE or sum(map(bool, examples_by_tool.values())) < 2:
        required_count = round(MIN_HOLDOUT_SIZE / HOLDOUT_FRACTION)
        raise InvalidInput(
            f"Too little feedback to train on: it takes about {required_count} different texts, on two tools or more."
        )

    def route_holdout(model: str) -> tuple[str, list[Route]]:
        on_progress(f"scoring {model} on {len(data.queries)} held-back texts")
        encoder = load_encoder(model)
        index = ToolIndex(encoder)
        index.sync(data.entries, data.feedback)
        return encoder.revision, [index.route_text(query.text) for query in data.queries]

    base_revision, old = route_holdout(base_model)
    job = {
        "base_model": base_model,
        "texts_by_tool": texts,
        "output_directory": str(model_directory),
        "steps": steps or min(MAX_STEPS, max(20, len(data.feedback) // 12)),
        "seed": seed,
        "learning_rate": LEARNING_RATE,
    }
    with tempfile.NamedTemporaryFile("w") as job_file:
        json.dump(job, job_file)
        job_file.flush()
        run_training_job("reach.operations.training.finetune", job_file.name, on_output=on_progress)
    revision, new = route_holdout(str(model_directory))
    better, reason = compare_routes(data, old, new)
    sizes = len(data.feedback), len(data.queries)
    scores = score_routes(data.queries, old), score_routes(data.queries, new)
    return TrainingReport(better, reason, str(model_directory), revision, base_revision, *sizes, *scores)


def split_dataset(entries: Iterable[RoutingEntry], feedback: Iterable[RoutingFeedback], seed: int = 0) -> DatasetSplit:
    """Hold out a quarter of the feedback and examples, by text, so that no text is in both sets."""

    def is_held_out(text: str) -> bool:
        return _hash_to_fraction(text, seed) < HOLDOUT_FRACTION

    entries = sorted(entries, key=lambda entry: entry.key)
    tool_ids = {entry.tool_id for entry in entries}
    rows = _cap_rows_per_agent(
        [row for row in normalize_feedback(feedback) if row.tool_id is None or row.tool_id in tool_ids], seed
    )
    labelled = [(row.text, row.tool_id, row.trusted) for row in rows if row.useful or row.tool_id is None]
    labelled += [(normalize_text(text), entry.tool_id, True) for entry in entries for text in entry.examples]
    labels: dict[str, dict[bool, set[str | None]]] = defaultdict(lambda: defaultdict(set))
    for text, tool_id, trusted in labelled:
        if is_held_out(text):
            labels[strip_codes(text)][trusted].add(tool_id)
    return DatasetSplit(
        [replace(entry, examples=tuple(text for text in entry.examples if not is_held_out(text))) for entry in entries],
        [replace(row, trusted=True) for row in rows if not is_held_out(row.text)],  # A model serves every agent.
        [
            LabelledQuery(text=text, expect=tuple(sorted(filter(None, labels_by_trust[max(labels_by_trust)]))))
            for text, labels_by_trust in labels.items()
        ],
        [max(labels_by_trust) for labels_by_trust in labels.values()],
    )


def compare_routes(data: DatasetSplit, old: Sequence[Route], new: Sequence[Route]) -> tuple[bool, str]:
    """Return whether the `new` routes are significantly better than the `old` ones, and the reason."""
    changes = [
        is_in_top_k(query, new_route, 1) - is_in_top_k(query, old_route, 1)
        for query, old_route, new_route in zip(data.queries, old, new, strict=True)
    ]
    gained, lost = changes.count(1), changes.count(-1)
    summary = f"{gained} held-back texts gained the right tool and {lost} lost it"
    old_precision, new_precision = (score_routes(data.queries, routes).auto_precision for routes in (old, new))
    min_precision = TARGET_PRECISION if old_precision is None else min(TARGET_PRECISION, old_precision)
    if new_precision is not None and new_precision < min_precision:
        return False, f"the precision of automatic routes fell to {new_precision:.1%}"
    if sum(change for change, trusted in zip(changes, data.trusted, strict=True) if trusted) < 0:
        return False, "it is worse on the catalog's examples and trusted feedback"
    p_value = sum(math.comb(gained + lost, wins) for wins in range(gained, gained + lost + 1)) / 2 ** (gained + lost)
    return (True, summary) if p_value < SIGNIFICANCE_LEVEL else (False, f"no clear gain: {summary}")


def _cap_rows_per_agent(rows: list[RoutingFeedback], seed: int) -> list[RoutingFeedback]:
    """Keep at most MAX_ROWS_PER_AGENT_AND_TOOL untrusted rows for each agent and tool."""
    counts: Counter[tuple[str, str | None]] = Counter()
    capped_rows = []
    for row in sorted(rows, key=lambda row: (-row.weight, _hash_to_fraction(row.text, seed + 1))):
        counts[row.agent, row.tool_id] += not row.trusted
        if row.trusted or counts[row.agent, row.tool_id] <= MAX_ROWS_PER_AGENT_AND_TOOL:
            capped_rows.append(row)
    return capped_rows


def _hash_to_fraction(text: str, seed: int) -> float:
    """Hash `text` into [0, 1), ignoring case, punctuation and codes."""
    normalized_text = " ".join([str(seed), *split_words(strip_codes(normalize_text(text)))])
    return int.from_bytes(hashlib.sha256(normalized_text.encode()).digest()[:4]) / 2**32
