import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from reach.domain.routing.types import RoutingEntry, RoutingFeedback
from reach.embedding.encoder import load_encoder
from reach.operations.training.trainer import (
    train_model,
)

TOKENS = [f"m{n}" for n in range(8)]
TOOLS = [RoutingEntry(f"tool{n}@1", f"tool{n}", f"tool{n}", "") for n in range(4)]


def build_word_order_feedback():
    """Return feedback whose texts are permutations of the same words. Only the first word determines the tool."""
    rng = random.Random(0)
    rows = []
    for number in range(400):
        first, *rest = rng.sample(TOKENS, len(TOKENS))
        tool = TOOLS[TOKENS.index(first) % len(TOOLS)]
        rows.append(RoutingFeedback(str(number), "admin", " ".join([first, *rest]), tool.tool_id, trusted=True))
    return rows


CREATE_TINY_MODEL = """
import sys, torch
from transformers import BertConfig, BertModel, BertTokenizer

directory, *words = sys.argv[1:]
torch.manual_seed(0)
vocabulary = {word: n for n, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words])}
sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
BertModel(BertConfig(vocab_size=len(vocabulary), **sizes)).save_pretrained(directory)
BertTokenizer(vocab=vocabulary).save_pretrained(directory)
"""


@pytest.fixture
def tiny_model(training_python, tmp_path, monkeypatch):
    """A real, untrained BERT that is small enough to train in seconds."""
    monkeypatch.setattr("reach.operations.training.trainer.LEARNING_RATE", 3e-3)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    subprocess.run([training_python, "-c", CREATE_TINY_MODEL, tmp_path / "tiny", *TOKENS], check=True)
    return str(tmp_path / "tiny")


@pytest.mark.slow
@pytest.mark.timeout(600)  # It starts torch three times.
def test_training_yields_a_better_model_that_the_router_can_load(tiny_model, tmp_path):
    with ThreadPoolExecutor(2) as pool:  # Two first loads at once must share one export.
        revisions = {encoder.revision for encoder in pool.map(load_encoder, [tiny_model] * 2)}
    report = train_model(TOOLS, build_word_order_feedback(), tiny_model, tmp_path / "new", steps=600)
    assert report.better, report
    assert report.new.top1 > report.old.top1 + 0.2
    assert report.trained_on + report.held_back == len({row.text for row in build_word_order_feedback()})
    assert revisions == {report.base_revision}
    base, tuned = load_encoder(tiny_model), load_encoder(report.model)
    assert tuned.revision == report.revision != report.base_revision
    assert tuned._tokenizer is base._tokenizer  # Compiling another would block the router during promotion.
