"""Exports a sentence-transformers model as an int8 ONNX graph. Runs in the training environment."""

import hashlib
import json
import sys
from pathlib import Path
from typing import Any

from reach.embedding.default_model import BASE_MODEL, BASE_REVISION, DEFAULT_MODEL, DELTA_PATH
from reach.embedding.weight_delta import read_delta

MAX_TOKENS = 128
PROBES = ("Is the blue kettle still in stock in the northern warehouse, and how soon could it ship?", "退款")


def load_model(name: str) -> Any:
    """Load the model `name` in float32 on the CPU, for export or training."""
    import torch
    from sentence_transformers import SentenceTransformer

    source, revision = (BASE_MODEL, BASE_REVISION) if name == DEFAULT_MODEL else (name, None)
    model = SentenceTransformer(source, revision=revision, device="cpu", model_kwargs={"dtype": torch.float32})
    if name == DEFAULT_MODEL:
        weights = model.transformers_model.state_dict()
        for weight_name, change in read_delta(DELTA_PATH).items():
            weights[weight_name] += torch.from_numpy(change)
    model.max_seq_length = min(model.max_seq_length or MAX_TOKENS, MAX_TOKENS)
    return model


def get_query_prompt(model: Any) -> str:
    """Return the model's query prompt. All texts get it, because requests are mostly compared with other requests."""
    return str(model.prompts.get("query") or model.prompts.get(model.default_prompt_name) or "")


def _prune_graph(model: Any) -> None:
    """Remove the operations that a single unpadded text does not need."""
    body = model.transformers_model
    body.set_attn_implementation("eager")  # The default one guards against rows that are all padding.
    if body.config.model_type in ("bert", "xlm-roberta") and getattr(model[1], "pooling_mode", None) == "cls":
        # CLS pooling reads only the first token, so drop the others after the last attention layer.
        last = body.encoder.layer[-1].attention.output
        last.register_forward_pre_hook(lambda _, inputs: tuple(tokens[:, :1] for tokens in inputs))


def export_model(name: str, output_directory: Path) -> None:
    import torch
    from onnxruntime.quantization import QuantType, quantize_dynamic

    torch.set_num_threads(1)
    model = load_model(name).eval()
    prompt = get_query_prompt(model)

    class SingleTextModule(torch.nn.Module):  # type: ignore[misc]
        """Every module of the model, pooling included, for one unpadded text."""

        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, ids: Any) -> Any:
            return self.model({"input_ids": ids})["sentence_embedding"]

    expected = model.encode(list(PROBES), prompt=prompt, normalize_embeddings=True)
    _prune_graph(model)
    float32_path = output_directory / "float32.onnx"
    torch.onnx.export(
        SingleTextModule().eval(),
        (torch.tensor([model.tokenizer("where is my order")["input_ids"]]),),
        str(float32_path),
        input_names=["ids"],
        output_names=["vector"],
        dynamic_axes={"ids": {1: "tokens"}},
        opset_version=17,
        dynamo=False,
    )
    quantize_dynamic(
        float32_path,
        output_directory / "model.onnx",
        weight_type=QuantType.QInt8,
        per_channel=True,
        reduce_range=True,  # Processors without VNNI overflow on eight-bit weights.
        use_external_data_format=True,  # Memory-mapped, so unused vocabulary rows take no memory.
    )
    float32_path.unlink()
    model.tokenizer.backend_tokenizer.save(str(output_directory / "tokenizer.json"), pretty=False)

    digest = hashlib.sha256(prompt.encode())
    for _, tensor in sorted(model.state_dict().items()):
        digest.update(tensor.contiguous().numpy())
    metadata = {
        "revision": digest.hexdigest()[:16],
        "prompt": prompt,
        "max_tokens": model.max_seq_length,
        "dimension": expected.shape[1],
        "probes": dict(zip(PROBES, expected.tolist(), strict=True)),
    }
    (output_directory / "facts.json").write_text(json.dumps(metadata), encoding="utf-8")


if __name__ == "__main__":
    try:
        export_model(sys.argv[1], Path(sys.argv[2]))
    except Exception as error:
        sys.exit(f"\n{type(error).__name__}: {' '.join(str(error).split())}")  # The parent shows the last line.
