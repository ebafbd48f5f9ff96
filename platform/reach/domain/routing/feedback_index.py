"""Converts routing feedback into score adjustments.

Trusted feedback and an agent's own feedback have full weight. Each other agent has one bounded vote on a tool,
regardless of how many rows it submits.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np

from reach.domain.routing.embedding_space import EmbeddingSpace, StoredVectors, Vectors
from reach.domain.routing.tokenization import normalize_text
from reach.domain.routing.types import RoutingFeedback

MIN_WEIGHT = 0.001
MAX_CORRECTION = 0.8  # The adjustment from full-weight feedback on an identical text.
SAME_REQUEST_COSINE = 0.85  # The cosine at which a correction starts to apply.
MAX_PEER_VOTE = 0.03
MAX_TOTAL_PEER_VOTE = 0.09
SIMILAR_REQUEST_COSINE = 0.4


def normalize_feedback(feedback: Iterable[RoutingFeedback]) -> list[RoutingFeedback]:
    """Return one row per author, tool and text, sorted. The highest weight wins; negative feedback wins a tie."""
    rows = [
        replace(
            row,
            agent="" if row.trusted else row.agent,
            text=normalize_text(row.text),
            weight=min(row.weight, 1.0),
            useful=row.useful and row.tool_id is not None,
        )
        for row in feedback
        if row.weight >= MIN_WEIGHT and row.text.strip()
    ]
    rows.sort(key=lambda row: (row.weight, not row.useful))
    unique_rows = {(row.trusted, row.agent, row.tool_id, row.text): row for row in rows}
    return sorted(
        unique_rows.values(), key=lambda row: (row.trusted, row.agent, row.tool_id or "", row.useful, row.text)
    )


@dataclass
class ScoreAdjustments:
    """Score adjustments for one text and one agent, by tool id. The key None applies to every tool."""

    own: dict[str | None, float] = field(default_factory=lambda: defaultdict(float))
    peers: dict[str | None, float] = field(default_factory=lambda: defaultdict(float))
    # Tools with own or trusted positive feedback on a similar text.
    recalled_tool_ids: set[str | None] = field(default_factory=set)

    def get_own_adjustment(self, tool_id: str) -> float:
        return self.own.get(tool_id, 0.0) + self.own.get(None, 0.0)

    def get_peer_adjustment(self, tool_id: str) -> float:
        return max(-MAX_TOTAL_PEER_VOTE, min(MAX_TOTAL_PEER_VOTE, self.peers.get(tool_id, 0.0)))


class FeedbackIndex:
    def __init__(self, rows: Sequence[RoutingFeedback], space: EmbeddingSpace, previous: FeedbackIndex | None) -> None:
        """Index `rows`, which must come from `normalize_feedback`, reusing the vectors of `previous`."""
        vectors_by_text: dict[str, Vectors | StoredVectors] = {}
        if previous:
            vectors_by_text.update(zip(previous._texts, previous._vectors, strict=True))
        self._texts: list[str] = [row.text for row in rows]
        new_texts = list(set(self._texts) - vectors_by_text.keys())
        vectors_by_text.update(zip(new_texts, space.embed_cached(new_texts), strict=True))
        self._vectors: Vectors = np.array([vectors_by_text[text] for text in self._texts], np.float32)
        self._weights = np.array([row.weight for row in rows], np.float32)
        # The first row of each group with the same author, tool and sign.
        self._group_heads: list[RoutingFeedback] = []
        self._examples: dict[tuple[str, str | None], slice] = {}
        starts = [0]
        for _, group in groupby(rows, key=lambda row: (row.trusted, row.agent, row.tool_id, row.useful)):
            group_rows = list(group)
            self._group_heads.append(group_rows[0])
            starts.append(starts[-1] + len(group_rows))
            if group_rows[0].useful and not group_rows[0].trusted:
                self._examples[group_rows[0].agent, group_rows[0].tool_id] = slice(*starts[-2:])
        self._starts = np.array(starts[:-1])

    def get_own_examples(self, agent: str | None, tool_id: str) -> tuple[Vectors, Vectors] | None:
        """Return the vectors and weights of the texts for which `agent` found `tool_id` useful, or None."""
        rows = self._examples.get((agent, tool_id)) if agent is not None else None
        return None if rows is None else (self._vectors[rows], self._weights[rows])

    def compute_adjustments(self, query: Vectors, agent: str | None) -> ScoreAdjustments:
        adjustments = ScoreAdjustments()
        if not self._group_heads:
            return adjustments
        cosines = self._vectors @ query
        same = np.maximum.reduceat(self._weights * _rescale_cosines(cosines, SAME_REQUEST_COSINE) ** 2, self._starts)
        similar = np.maximum.reduceat(self._weights * _rescale_cosines(cosines, SIMILAR_REQUEST_COSINE), self._starts)
        for index in np.flatnonzero(similar):
            row = self._group_heads[index]
            sign = 1 if row.useful else -1
            if not (row.trusted or row.agent == agent):
                adjustments.peers[row.tool_id] += sign * MAX_PEER_VOTE * float(similar[index])
                continue
            adjustments.own[row.tool_id] += sign * MAX_CORRECTION * float(same[index])
            if row.useful and (same[index] or not row.trusted):
                adjustments.recalled_tool_ids.add(row.tool_id)
        return adjustments


def _rescale_cosines(cosines: Vectors, start: float) -> Vectors:
    return np.clip((cosines - start) / (1 - start), 0, 1)
