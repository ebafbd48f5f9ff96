"""Estimates the probability that the top candidate is correct: P(it is relevant) times P(it beats its competitors).

`ops/routing/calibrate.py` fits the constants, as docs/routing.md describes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log

import numpy as np
from numpy.typing import NDArray

COMPETITOR_COUNT = 9
MAX_CATALOG_SIZE = 4096  # The largest catalog on which the weights were fitted.

AUTO_THRESHOLD = 0.89
SPARSE_AUTO_THRESHOLD = 0.96  # For a tool described by only a few terms, whose confidence the fit overestimates.
MAX_SPARSE_TERMS = 3

SHARPNESS = (14.85, 7.94)  # The intercept, and the coefficient of 1 / text_count.
RELEVANCE_WEIGHTS = {
    "constant": -5.75,
    "similarity": 12.08,
    "margin": 2.87,
    "competitors": -4.5,  # A text that is similar to many tools identifies none.
    "texts": -0.26,  # Among many examples, one is close by chance.
    "tools": 0.5,  # A small catalog leaves more requests out of scope.
}
WEIGHTS = np.array([*SHARPNESS, *RELEVANCE_WEIGHTS.values()])

FloatArray = NDArray[np.float64]


@dataclass(frozen=True)
class ConfidenceFeatures:
    """The features of one candidate, or of a batch if each array has an additional leading axis."""

    signals: FloatArray  # In the order of RELEVANCE_WEIGHTS.
    gaps: FloatArray  # Each competitor's score minus the candidate's.
    text_count: FloatArray

    @classmethod
    def from_scores(
        cls,
        score: float,
        similarity: float,
        text_count: float,
        competitor_scores: Sequence[float],
        tool_count: int,
    ) -> ConfidenceFeatures:
        scores = np.array([*sorted(competitor_scores, reverse=True), *[-9.0] * COMPETITOR_COUNT][:COMPETITOR_COUNT])
        signals = {
            "constant": 1.0,
            "similarity": similarity,
            "margin": min(max(score - max(scores[0], 0), 0), 0.3),
            "competitors": np.maximum(scores, 0).mean(),
            "texts": log(text_count),
            "tools": log(min(tool_count, MAX_CATALOG_SIZE)),
        }
        return cls(np.array([signals[name] for name in RELEVANCE_WEIGHTS]), scores - score, np.array(text_count))

    def compute_confidence(self, weights: FloatArray = WEIGHTS) -> FloatArray:
        sharpness = weights[0] + weights[1] / self.text_count
        relevance = 1 / (1 + np.exp(-self.signals @ weights[2:]))
        probability: FloatArray = relevance / (1 + np.exp(self.gaps * sharpness[..., None]).sum(axis=-1))
        return probability
