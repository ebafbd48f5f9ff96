"""Fine-tunes a model so that texts of the same tool have similar vectors. Runs in the training environment."""

import json
import random
import sys
from collections.abc import Mapping
from pathlib import Path

import torch
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

from reach.domain.routing.tokenization import strip_codes
from reach.embedding.export import get_query_prompt, load_model

TOOLS_PER_BATCH = 32
SIMILARITY_SCALE = 30.0


def finetune_model(
    base_model: str,
    texts_by_tool: Mapping[str, Mapping[str, float]],
    output_directory: str,
    steps: int,
    seed: int,
    learning_rate: float,
) -> None:
    """Train `base_model` and save it in `output_directory`.

    Each step samples two texts by weight from each of several tools. The other tools' texts are the negatives.
    """
    rng = random.Random(seed)
    torch.manual_seed(seed)
    model = load_model(base_model).train()
    for name, parameter in model.named_parameters():
        # Freeze word embeddings: they are most of the model, and a few thousand texts would update only some.
        parameter.requires_grad = "word_embeddings" not in name
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) * 10, steps - step) / steps)
    loss = MultipleNegativesRankingLoss(model, scale=SIMILARITY_SCALE)
    tools = [texts for _, texts in sorted(texts_by_tool.items()) if len(texts) > 1]
    for step in range(1, steps + 1):
        pairs = [_sample_pair(texts, rng) for texts in rng.sample(tools, min(TOOLS_PER_BATCH, len(tools)))]
        columns = [
            model.preprocess(list(column), prompt=get_query_prompt(model)) for column in zip(*pairs, strict=True)
        ]
        value = loss(columns, None)
        optimizer.zero_grad()
        value.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        schedule.step()
        if step % 20 == 0 or step == steps:
            print(f"step {step} of {steps}, loss {value.item():.3f}")
    model.save(output_directory, create_model_card=False)


def _sample_pair(texts: Mapping[str, float], rng: random.Random) -> tuple[str, str]:
    remaining = dict(texts)
    first = rng.choices(list(remaining), list(remaining.values()))[0]
    del remaining[first]
    return strip_codes(first), strip_codes(rng.choices(list(remaining), list(remaining.values()))[0])


if __name__ == "__main__":
    finetune_model(**json.loads(Path(sys.argv[1]).read_bytes()))
