"""Fine-tunes the base model on a corpus from tune_model.py, and writes the change of its weights.

It runs in the training environment. A tool's vector is computed as the index computes it: the weighted sum of the
centred vectors of its evidence texts.
"""

import json
import random
import sys
from collections import defaultdict
from itertools import batched, islice
from pathlib import Path
from statistics import fmean

import torch
from torch.nn.functional import cross_entropy, normalize, pad
from transformers import AutoModel, AutoTokenizer

from reach.embedding.default_model import BASE_MODEL, BASE_REVISION
from reach.embedding.weight_delta import write_delta

STEP_COUNT = 1200
# Most steps read a quarter of what the router reads, which halves their cost. The last ones see the parameters too.
SHORT_MAX_TOKENS, LONG_MAX_TOKENS, LONG_STEP_FRACTION = 32, 80, 0.2
MIN_ROW_FILL = 0.8  # The fraction of a padded row that is not padding.
LEARNING_RATE = 1.5e-4
SIMILARITY_SCALE = 20.0
GROUP_SIZE = 32  # Requests for neighbouring operations of one API, which are each other's negatives.
MIN_REQUESTS_PER_STEP = 56
NEGATIVE_PROBABILITY = 0.3  # That a request brings a sibling or a mined negative into its batch.
PARAPHRASE_WEIGHT = 0.25
BACKGROUND_STRIDE = 12  # Vectors are centred on one background text in this many.
OUT_OF_SCOPE_PER_STEP = 2
NO_MATCH_COSINE = 0.25  # The similarity at which "no tool fits" competes with the tools.
DUPLICATE_COSINE = 0.6  # A tool of another API that is this close to the right one is no negative.
DELTA_SCALE = 0.75  # Interpolates with the base model, which is better at comparing a request with examples.


class Encoder:
    def __init__(self, evidence_weights):
        self.model = AutoModel.from_pretrained(BASE_MODEL, revision=BASE_REVISION, dtype=torch.float32).eval()
        self.model.requires_grad_(False).encoder.requires_grad_(True)  # The embeddings stay as they are.
        # CLS pooling reads only the first token, so drop the others after the last attention layer.
        self.model.encoder.layer[-1].attention.output.register_forward_pre_hook(
            lambda _, inputs: tuple(tokens[:, :1] for tokens in inputs)
        )
        self.weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.tokenizer = AutoTokenizer.from_pretrained(BASE_MODEL, revision=BASE_REVISION)
        self.evidence_weights = evidence_weights
        self.max_tokens = SHORT_MAX_TOKENS

    def encode_texts(self, texts):
        """Return the unit vectors of `texts`. Texts of similar length share a chunk, which saves padding."""
        token_ids = dict(
            zip(texts, self.tokenizer(texts, truncation=True, max_length=self.max_tokens).input_ids, strict=True)
        )
        remaining, rows, vectors = sorted(token_ids, key=lambda text: len(token_ids[text])), {}, []
        while remaining:
            padding = [self.tokenizer.pad_token_id] * (width := len(token_ids[remaining[-1]]))
            chunk = [text for text in remaining if len(token_ids[text]) > MIN_ROW_FILL * width]
            del remaining[-len(chunk) :]
            rows |= {text: row for row, text in enumerate(chunk, len(rows))}
            ids = torch.tensor([(token_ids[text] + padding)[:width] for text in chunk])
            vectors.append(self.model(input_ids=ids, attention_mask=ids != padding[0]).last_hidden_state[:, 0])
        return normalize(torch.cat(vectors))[[rows[text] for text in texts]]

    def embed_batch(self, texts, tools, background):
        """Return the centred vectors of `texts` and of `tools`, which are mappings from evidence kind to text."""
        evidence = [(row, kind, text) for row, tool in enumerate(tools) for kind, text in tool.items()]
        rows, kinds, evidence_texts = zip(*evidence, strict=True)
        raw = self.encode_texts([*background, *texts, *evidence_texts])
        centred = normalize(raw[len(background) :] - raw[: len(background)].mean(0))
        weighted = centred[len(texts) :] * torch.tensor([[self.evidence_weights[kind]] for kind in kinds])
        sums = raw.new_zeros(len(tools), raw.shape[1]).index_add(0, torch.tensor(rows), weighted)
        return centred[: len(texts)], normalize(sums)


def iter_groups(apis, rng):
    """Yield an API's number and a group of its written requests. Each pass has each request once."""
    while True:
        groups = []
        for number, api in enumerate(apis):
            requests = sorted(api["written"], key=lambda request: request[1])
            offset = rng.randrange(len(requests))
            requests = requests[offset:] + requests[:offset]
            groups += [(number, group) for group in batched(requests, GROUP_SIZE, strict=False)]
        yield from rng.sample(groups, len(groups))


def iter_batches(apis, rng):
    """Yield the requests as (text, API number, acceptable tool indexes), and the tools by (API number, index)."""
    requests_by_tool, groups = defaultdict(list), iter_groups(apis, rng)
    for number, api in enumerate(apis):
        for text, expected in api["written"] + api["templated"]:
            requests_by_tool[number, expected[0]].append((text, number, expected))
    while True:
        requests, tools, form_numbers = [], {}, {}
        while len(requests) < MIN_REQUESTS_PER_STEP:
            number, group = next(groups)
            api, form_number = apis[number], form_numbers.setdefault(number, rng.choice([0, 0, 1, 2]))
            for text, expected in group:
                requests.append((text, number, expected))
                negatives = api["mined_negatives"][text] + api["siblings"][expected[0]]
                adds_negative = negatives and rng.random() < NEGATIVE_PROBABILITY
                for index in (expected[0], rng.choice(negatives)) if adds_negative else expected[:1]:
                    tools[number, index] = api["tools"][index][form_number]
        # A request costs a fifth of a tool's tokens, so each negative gets one too.
        targets = {(number, expected[0]) for _, number, expected in requests}
        requests += [rng.choice(requests_by_tool[key]) for key in tools if key not in targets and requests_by_tool[key]]
        yield requests, tools


def compute_paraphrase_loss(vectors, targets, also_fits):
    """Return the loss of choosing, for each request, another one for the same tool, as with a tool's examples."""
    is_self = torch.eye(len(vectors), dtype=torch.bool)
    is_paraphrase = (targets[:, None] == targets) & ~is_self
    logits = (SIMILARITY_SCALE * vectors @ vectors.T).masked_fill(
        is_self | (also_fits[:, targets] & ~is_paraphrase), -torch.inf
    )
    return -logits.log_softmax(1)[is_paraphrase].sum() / is_paraphrase.sum().clamp(min=1)


def compute_loss(encoder, requests, tools, out_of_scope, background):
    """Return the loss of choosing the tool of each of `requests`, and no tool for each text of `out_of_scope`."""
    texts = [text for text, _, _ in requests]
    vectors, tool_vectors = encoder.embed_batch([*texts, *out_of_scope], list(tools.values()), background)
    columns = {key: column for column, key in enumerate(tools)}
    targets = torch.tensor([columns[number, expected[0]] for _, number, expected in requests])
    api_numbers = torch.tensor([number for number, _ in tools])
    also_fits = (api_numbers[targets, None] != api_numbers) & (
        tool_vectors[targets] @ tool_vectors.T > DUPLICATE_COSINE
    )
    also_fits |= torch.tensor(
        [[key[0] == n and key[1] in expected[1:] for key in tools] for _, n, expected in requests]
    )
    also_fits[range(len(requests)), targets] = False
    logits = SIMILARITY_SCALE * pad(vectors @ tool_vectors.T, (0, 1), value=NO_MATCH_COSINE)
    tool_loss = cross_entropy(
        logits.masked_fill(pad(also_fits, (0, 1, 0, len(out_of_scope))), -torch.inf),
        pad(targets, (0, len(out_of_scope)), value=len(tools)),
    )
    return tool_loss + PARAPHRASE_WEIGHT * compute_paraphrase_loss(vectors[: len(requests)], targets, also_fits)


def train_encoder(encoder, corpus, rng):
    optimizer = torch.optim.AdamW(encoder.weights.values(), lr=LEARNING_RATE, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) * 20, STEP_COUNT - step) / STEP_COUNT
    )
    losses = []
    for step, batch in enumerate(islice(iter_batches(corpus["apis"], rng), STEP_COUNT), 1):
        encoder.max_tokens = LONG_MAX_TOKENS if step > STEP_COUNT * (1 - LONG_STEP_FRACTION) else SHORT_MAX_TOKENS
        out_of_scope = rng.choices(corpus["out_of_scope"], k=OUT_OF_SCOPE_PER_STEP)
        background = corpus["background"][rng.randrange(BACKGROUND_STRIDE) :: BACKGROUND_STRIDE]
        loss = compute_loss(encoder, *batch, out_of_scope, background)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(encoder.weights.values(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
        if step % 20 == 0:
            print(f"step {step} of {STEP_COUNT}, loss {fmean(losses[-20:]):.3f}")


def main(corpus_path, output_path):
    corpus = json.loads(Path(corpus_path).read_bytes())
    encoder = Encoder(corpus["evidence_weights"])
    base_weights = {name: weight.detach().clone() for name, weight in encoder.weights.items()}
    train_encoder(encoder, corpus, random.Random(0))
    delta = {name: (weight.detach() - base_weights[name]) * DELTA_SCALE for name, weight in encoder.weights.items()}
    write_delta(Path(output_path), {name: change.numpy() for name, change in delta.items()})


if __name__ == "__main__":
    main(*sys.argv[1:])
