"""Embeds text with ONNX Runtime. Texts are not batched, because an int8 graph's output depends on the whole batch."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
from cachetools import LRUCache, cached
from filelock import FileLock
from tokenizers import CompiledTokenizer, Tokenizer, Truncation

from reach.domain.routing.embedding_space import StoredVectors, Vectors
from reach.embedding.default_model import BASE_REVISION, DELTA_PATH
from reach.embedding.default_model import DEFAULT_MODEL as DEFAULT_MODEL
from reach.embedding.training_environment import run_training_job
from reach.embedding.vector_cache import VectorCache
from reach.protocol.errors import ReachError
from reach.toolchain.cache import get_cache_directory

MIN_PROBE_COSINE = 0.9
EXPORT_FORMAT = 2  # Increment it when the output of export.py changes.
CACHE_BATCH_SIZE = 256


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()


@cached(LRUCache(1), key=lambda path, max_tokens: (_hash_file(path), max_tokens))
def _compile_tokenizer(path: Path, max_tokens: int) -> CompiledTokenizer:
    """Compiling takes a second and 270 MB, so a fine-tuned model reuses its base's tokenizer."""
    tokenizer = Tokenizer.from_file(str(path))  # Unlike from_str, it releases the GIL.
    tokenizer.padding = None
    tokenizer.truncation = Truncation(max_length=max_tokens)
    return tokenizer.compile()


class OnnxEncoder:
    """An exported model. `revision` identifies its weights."""

    def __init__(self, directory: Path) -> None:
        metadata = json.loads((directory / "facts.json").read_bytes())
        self.revision: str = metadata["revision"]
        self.dimension: int = metadata["dimension"]
        self._prompt: str = metadata["prompt"]
        self._vector_cache = VectorCache(directory / "vectors.sqlite")
        self._tokenizer = _compile_tokenizer(directory / "tokenizer.json", metadata["max_tokens"])
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        self._session = onnxruntime.InferenceSession(
            directory / "model.onnx",
            options,
            ["CPUExecutionProvider"],
            # On a CPU the fused operator is slower than the two it replaces.
            disabled_optimizers=["SkipLayerNormFusion"],
        )

    def encode(self, text: str) -> Vectors:
        """Return the unit vector of `text`, bypassing the cache."""
        ids = self._tokenizer.encode(self._prompt + text).ids
        vector: Vectors = self._session.run(None, {"ids": np.array([ids], dtype=np.int64)})[0][0]
        return vector / np.linalg.norm(vector)

    def encode_cached(self, texts: Sequence[str]) -> StoredVectors:
        """Return one row for each of `texts`, computing only those that are not in the on-disk cache."""
        vectors = np.empty((len(texts), self.dimension), dtype=np.float16)
        for start in range(0, len(texts), CACHE_BATCH_SIZE):
            batch = texts[start : start + CACHE_BATCH_SIZE]
            known = self._vector_cache.read_vectors(batch)
            new = {text: self.encode(text).astype(np.float16).tobytes() for text in set(batch) - known.keys()}
            self._vector_cache.write_vectors(new)
            known |= new
            vectors[start : start + CACHE_BATCH_SIZE] = [np.frombuffer(known[text], dtype=np.float16) for text in batch]
        return vectors


def load_encoder(model: str = DEFAULT_MODEL) -> OnnxEncoder:
    """Load `model`, a sentence-transformers name or directory. Raise ReachError on failure.

    The first call downloads and exports the model, which blocks for a minute or two. Later calls need no network.
    """
    try:
        directory = get_export_directory(model)
        if not directory.exists():
            _export_once(model, directory)
        return OnnxEncoder(directory)
    except ReachError as error:
        raise _build_load_error(model, error.message) from error
    except Exception as error:  # ONNX Runtime and tokenizers raise bare Exceptions.
        raise _build_load_error(model, f"{error}. Check the model cache, {_get_model_cache_directory()}") from error


def get_export_directory(model: str) -> Path:
    """Return the cache directory of `model`. It changes with the default model's delta and a local model's files."""
    identity, source = [str(EXPORT_FORMAT), model], Path(model)
    if model == DEFAULT_MODEL:
        identity += [BASE_REVISION, _hash_file(DELTA_PATH)]
    elif source.is_dir():
        files = sorted(path for path in source.resolve().rglob("*") if path.is_file())
        identity[1:] = [f"{path}:{path.stat().st_size}:{path.stat().st_mtime_ns}" for path in files]
    digest = hashlib.sha256("\n".join(identity).encode()).hexdigest()[:12]
    return _get_model_cache_directory() / f"{re.sub(r'[^A-Za-z0-9_-]', '-', source.name)[:60]}-{digest}"


def _get_model_cache_directory() -> Path:
    return get_cache_directory() / "models"


def _export_once(model: str, directory: Path) -> None:
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if directory.exists():
            return
        # Export to a staging directory and rename it, so that an interrupted export is never loaded.
        for abandoned in directory.parent.glob(f"{directory.name}.partial-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        # It is per process, because an orphaned export may still be writing to its own.
        staging_directory = directory.with_suffix(f".partial-{os.getpid()}")
        staging_directory.mkdir()
        try:
            run_training_job("reach.embedding.export", model, staging_directory)
            _check_agreement(staging_directory)
        except Exception:
            shutil.rmtree(staging_directory)
            raise
        staging_directory.rename(directory)


def _check_agreement(directory: Path) -> None:
    """Raise ReachError if the exported graph and this process's tokenizer do not reproduce the original's vectors."""
    encoder, probes = OnnxEncoder(directory), json.loads((directory / "facts.json").read_bytes())["probes"]
    agreement = min(float(encoder.encode(text) @ np.array(vector)) for text, vector in probes.items())
    if not agreement >= MIN_PROBE_COSINE:
        raise ReachError(f"its int8 form gives other vectors than the original (cosine {agreement:.2f})")


def _build_load_error(model: str, cause: str) -> ReachError:
    return ReachError(f"Cannot load the routing model {model!r}: {cause}", code="model_unavailable")
