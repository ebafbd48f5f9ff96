"""The vector space in which texts are compared."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from reach.domain.routing.tokenization import normalize_text, strip_codes

MAX_NEAREST_TEXTS = 16
RIDGE_PENALTY = 0.5
SPAN_WEIGHT = 0.6
REFERENCE_STD = 0.134  # Of cosines between background texts, under the default model. Every score constant assumes it.

Vectors = NDArray[np.float32]
StoredVectors = NDArray[np.float16]


class TextEncoder(Protocol):
    dimension: int

    def encode(self, text: str) -> Vectors:
        """Return the unit vector of `text`."""

    def encode_cached(self, texts: Sequence[str]) -> StoredVectors:
        """Return one unit vector for each of `texts`, which are expected to be requested again."""


@cache
def load_background_texts() -> tuple[str, ...]:
    """Return assorted model-written requests, which represent out-of-scope text."""
    return tuple(
        map(normalize_text, files(__package__).joinpath("background.txt").read_text(encoding="utf-8").splitlines())
    )


class EmbeddingSpace:
    """Unit vectors, centred on the background texts so that unrelated texts score near 0 with any model."""

    def __init__(self, encoder: TextEncoder) -> None:
        self._encoder = encoder
        self.dimension = encoder.dimension
        raw = encoder.encode_cached(load_background_texts()).astype(np.float32)
        self._centroid: Vectors = raw.mean(axis=0)
        self._background = normalize_vectors(raw - self._centroid)
        cosine_std = float((self._background @ self._background.T)[np.triu_indices(len(raw), 1)].std())
        # Without damping, a model with a wider spread of cosines would be overconfident.
        self.damping = REFERENCE_STD / max(cosine_std, REFERENCE_STD)

    def embed_query(self, text: str) -> Vectors:
        return normalize_vectors(self._encoder.encode(strip_codes(text)) - self._centroid)

    def compute_background_similarity(self, query: Vectors) -> float:
        return self.damping * float((self._background @ query).max())

    def embed_cached(self, texts: Sequence[str]) -> StoredVectors:
        raw = self._encoder.encode_cached([strip_codes(text) for text in texts])
        return normalize_vectors(raw - self._centroid).astype(np.float16)


def normalize_vectors(vectors: Vectors) -> Vectors:
    scaled: Vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)
    return scaled


def compute_similarity(query: Vectors, tools: Sequence[tuple[Vectors | StoredVectors, Vectors]]) -> list[float]:
    """Return the similarity of `query` to each tool, given as (vectors, weights).

    It combines the cosine to the tool's centroid with the ridge projection onto the span of its texts. The projection
    supports tools with several uses, whose centroid resembles none of their examples.
    """
    width = min(MAX_NEAREST_TEXTS, max((len(weights) for _, weights in tools), default=1))
    centroids = np.empty((len(tools), len(query)), np.float32)
    texts = np.zeros((len(tools), width, len(query)), np.float32)  # Padded, so that one call solves for all tools.
    ridge = np.ones((len(tools), width), np.float32)
    for index, (stored, weights) in enumerate(tools):
        vectors = np.asarray(stored, np.float32)
        centroids[index] = weights @ vectors
        if len(weights) > width:
            nearest = np.argsort(-(vectors @ query) * weights, kind="stable")[:width]
            vectors, weights = vectors[nearest], weights[nearest]
        texts[index, : len(weights)] = vectors
        ridge[index, : len(weights)] = RIDGE_PENALTY / weights
    cosines = np.maximum(texts @ query, 0)
    coefficients = np.linalg.solve(
        texts @ texts.transpose(0, 2, 1) + ridge[:, None] * np.eye(width), cosines[..., None]
    )
    spanned = np.sqrt((cosines * coefficients[..., 0]).sum(axis=1))
    return list(((1 - SPAN_WEIGHT) * (normalize_vectors(centroids) @ query) + SPAN_WEIGHT * spanned).tolist())
