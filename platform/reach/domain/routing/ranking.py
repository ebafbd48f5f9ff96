"""Scores the tools that are nearest to one text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from reach.domain.routing.confidence import COMPETITOR_COUNT, MAX_SPARSE_TERMS, ConfidenceFeatures
from reach.domain.routing.embedding_space import EmbeddingSpace, StoredVectors, Vectors, compute_similarity
from reach.domain.routing.feedback_index import FeedbackIndex, ScoreAdjustments
from reach.domain.routing.literal_matching import ExclusionMatcher, Mention
from reach.domain.routing.outcome_scores import OutcomeScores
from reach.domain.routing.parameter_extraction import accepts_code_in_text
from reach.domain.routing.read_requests import is_destructive, is_read_request
from reach.domain.routing.retrieval import ToolProfile, ToolRetriever
from reach.domain.routing.types import Candidate, RoutingEntry

KEYWORD_WEIGHT = 0.3
WEAK_BM25 = 6.0  # Keeps one common word from earning the full keyword weight when nothing matches better.
SHORTLIST_SIZE = COMPETITOR_COUNT + 3
HIDDEN_SHORTLIST_SIZE = 3
HIDDEN_TOOL_MARGIN = 0.03  # Within this margin, a hidden tool counts as a duplicate of the visible one.
MATCH_THRESHOLD = 0.25  # For the top tool.
CANDIDATE_THRESHOLD = 0.1  # For the other candidates.
GENERIC_TEXT_MATCH_THRESHOLD = 0.5
BACKGROUND_MARGIN = 0.1
EQUIVALENCE_COSINE = 0.8  # Between the centroids of two tools.
NEGATIVE_FEEDBACK_THRESHOLD = -0.1  # Below this adjustment, the caller must confirm the tool.


@dataclass(frozen=True, slots=True)
class ScoredTool:
    entry: RoutingEntry
    mention: Mention
    semantic: float
    keyword: float
    own_adjustment: float
    peer_adjustment: float
    outcome_score: float
    text_count: float
    is_sparse: bool

    @property
    def key(self) -> str:
        return self.entry.key

    def compute_score(self, with_peers: bool = True) -> float:
        return self.semantic + self.keyword + self.own_adjustment + with_peers * self.peer_adjustment

    @property
    def sort_key(self) -> tuple[int, float, str]:
        return -self.mention, -(self.compute_score() + self.outcome_score), self.key

    def build_candidate(self, equivalent: bool) -> Candidate:
        parts = (self.semantic, self.keyword, self.own_adjustment + self.peer_adjustment + self.outcome_score)
        score, semantic, keyword, feedback = (round(number, 4) for number in (sum(parts), *parts))
        named = bool(self.mention)
        return Candidate(self.key, self.entry.tool_id, score, semantic, keyword, feedback, named, equivalent)


class Ranking:
    """The scores for one text. `ranked` lists visible tools, best first; `excluded` those that a keyword removed."""

    def __init__(
        self,
        retriever: ToolRetriever,
        feedback_index: FeedbackIndex | None,
        outcome_scores: OutcomeScores,
        text: str,
        space: EmbeddingSpace | None,
        visible_keys: frozenset[str] | None,
        agent: str | None,
        limit: int,
    ) -> None:
        query = space.embed_query(text) if space else None
        self._space, self._outcome_scores, self._text = space, outcome_scores, text
        self._retriever, self._feedback_index, self._query, self._agent = retriever, feedback_index, query, agent
        self._visible, self._hidden = retriever.partition_by_visibility(visible_keys)
        bm25 = retriever.keywords.score_documents(text)
        self._keyword = bm25 * (KEYWORD_WEIGHT / (float(bm25.max(initial=0)) + WEAK_BM25))
        self._mentions = retriever.names.find_mentions(text)
        self._exclusions = ExclusionMatcher(text)
        self._adjustments = ScoreAdjustments()
        if feedback_index and query is not None:
            self._adjustments = feedback_index.compute_adjustments(query, agent)
        self.excluded: dict[str, str] = {}

        recalled = [
            row for tool_id in self._adjustments.recalled_tool_ids for row in retriever.rows_by_tool_id.get(tool_id, ())
        ]
        rows = {row for row in (*self._mentions, *recalled) if self._visible.mask[row] and self._apply_exclusions(row)}
        nearest_rows = retriever.find_nearest_rows(query, self._keyword, self._visible)
        rows.update(islice(filter(self._apply_exclusions, nearest_rows), max(limit, SHORTLIST_SIZE)))
        shortlist = sorted(rows, key=lambda row: retriever.profiles[row].entry.key)
        self._equivalents = _find_equivalent_tools(retriever, shortlist) if space else {}
        best: dict[str, ScoredTool] = {}
        for scored in sorted(self._score_rows(shortlist), key=lambda tool: tool.sort_key):
            best.setdefault(scored.entry.tool_id, scored)  # Keep only the best version of each tool.
        self.ranked = self._leaders = list(best.values())  # `_leaders` are the tools that may rank first.
        if self.ranked and _needs_write_request(self.ranked[0]) and is_read_request(text):
            self._leaders = [tool for tool in self.ranked if not _needs_write_request(tool)]
            self.ranked.sort(key=lambda tool: tool not in self._leaders[:1])

    def select_candidates(self) -> list[ScoredTool]:
        """Return the top tool, the tools that the text names, and those that score above the candidate threshold."""
        floor = 0 if self._query is None else CANDIDATE_THRESHOLD
        return [tool for tool in self.ranked if tool is self.ranked[0] or tool.mention or tool.compute_score() > floor]

    def score_entries(self, entries: Iterable[RoutingEntry], limit: int | None = None) -> list[ScoredTool]:
        """Score the first `limit` of the indexed `entries` that are visible and that no keyword excludes."""
        rows = dict.fromkeys(self._retriever.get_row(entry.key) for entry in entries)
        permitted_rows = (row for row in rows if self._visible.mask[row] and self._apply_exclusions(row))
        return self._score_rows(list(islice(permitted_rows, limit)))

    def find_code_matches(self) -> list[ScoredTool]:
        """Return the ranked reads with a parameter that matches a code in the text. Writes are never included."""
        reads = (
            tool for tool in self.ranked if not tool.entry.writes and tool.own_adjustment >= NEGATIVE_FEEDBACK_THRESHOLD
        )
        return [tool for tool in reads if accepts_code_in_text(self._text, tool.entry.parameters)]

    def build_candidates(self, selected: Sequence[ScoredTool]) -> tuple[Candidate, ...]:
        tool_ids = [tool.entry.tool_id for tool in selected]
        equivalent_ids = self._equivalents.get(tool_ids[0], set()).intersection(tool_ids) if selected else set()
        return tuple(
            tool.build_candidate(bool(equivalent_ids) and tool.entry.tool_id in {tool_ids[0], *equivalent_ids})
            for tool in selected
        )

    def build_features(self, scored: ScoredTool, with_peers: bool = False) -> ConfidenceFeatures:
        competitor_scores = [other.compute_score(with_peers) for other in self.ranked if other is not scored]
        similarity = scored.semantic + scored.own_adjustment
        return ConfidenceFeatures.from_scores(
            scored.compute_score(with_peers),
            similarity,
            scored.text_count,
            competitor_scores,
            self._visible.size,
        )

    def compute_confidence(self) -> float:
        """Return the confidence in the top tool. Feedback from other agents can lower it but never raise it."""
        peer_modes = {False, any(scored.peer_adjustment for scored in self.ranked)}
        return min(
            float(self.build_features(self.ranked[0], with_peers).compute_confidence()) for with_peers in peer_modes
        )

    def has_match(self) -> bool:
        """Return whether any tool reaches the match threshold, ignoring feedback from other agents."""
        if self._space is None or self._query is None:
            return bool(self._leaders)
        background = self._space.compute_background_similarity(self._query)

        def exceeds_threshold(scored: ScoredTool) -> bool:
            # Examples share generic phrasing ("tell me ...") with unrelated texts. A closer background text indicates
            # that the similarity is only phrasing.
            is_generic_text = scored.text_count > 1 and background > scored.semantic + BACKGROUND_MARGIN
            threshold = GENERIC_TEXT_MATCH_THRESHOLD if is_generic_text else MATCH_THRESHOLD
            return scored.compute_score(with_peers=False) > threshold

        return any(tool.mention or exceeds_threshold(tool) for tool in self._leaders)

    def has_better_hidden_tool(self) -> bool:
        """Return whether a tool that the agent may not use outscores the top one, which forbids an automatic route."""
        nearest_rows = self._retriever.find_nearest_rows(self._query, self._keyword, self._hidden)
        profiles = self._retriever.profiles
        rows = [row for row in nearest_rows if not self._exclusions.find_excluding_keyword(profiles[row].entry)]
        threshold = self.ranked[0].compute_score(with_peers=False) + HIDDEN_TOOL_MARGIN
        return any(
            tool.compute_score(with_peers=False) > threshold for tool in self._score_rows(rows[:HIDDEN_SHORTLIST_SIZE])
        )

    def _apply_exclusions(self, row: int) -> bool:
        """Return False, and record the reason, if a keyword in the text excludes the tool at `row`."""
        entry = self._retriever.profiles[row].entry
        keyword = self._exclusions.find_excluding_keyword(entry)
        if keyword is None or self._mentions.get(row) is Mention.ID:
            return True
        self.excluded[entry.key] = f"excluded by keyword {keyword}"
        return False

    def _score_rows(self, rows: Sequence[int]) -> list[ScoredTool]:
        profiles = [self._retriever.profiles[row] for row in rows]
        texts = [self._get_text_vectors(profile) for profile in profiles]
        semantic = [0.0] * len(rows) if self._query is None else compute_similarity(self._query, texts)
        return [
            ScoredTool(
                profile.entry,
                self._mentions.get(row, Mention.NONE),
                semantic=similarity * self._space.damping if self._space else 0.0,
                keyword=float(self._keyword[row]),
                own_adjustment=self._get_own_adjustment(profile.entry.tool_id),
                peer_adjustment=self._adjustments.get_peer_adjustment(profile.entry.tool_id),
                outcome_score=self._get_outcome_score(profile.entry.tool_id),
                text_count=sum(weights.tolist()),
                is_sparse=len(weights) == 1 and len(set(profile.terms)) <= MAX_SPARSE_TERMS,
            )
            for row, profile, similarity, (_, weights) in zip(rows, profiles, semantic, texts, strict=True)
        ]

    def _get_outcome_score(self, tool_id: str) -> float:
        return self._outcome_scores.get_adjustment(self._agent, tool_id) if tool_id in self._equivalents else 0.0

    def _is_deprioritized(self, tool_id: str) -> bool:
        """Return whether `tool_id` is failing and has an equivalent. Its positive feedback is then ignored."""
        return tool_id in self._equivalents and self._outcome_scores.is_failing(self._agent, tool_id)

    def _get_own_adjustment(self, tool_id: str) -> float:
        adjustment = self._adjustments.get_own_adjustment(tool_id)
        return min(adjustment, 0.0) if self._is_deprioritized(tool_id) else adjustment

    def _get_text_vectors(self, profile: ToolProfile) -> tuple[Vectors | StoredVectors, Vectors]:
        """Return the vectors and weights of `profile`, extended by the agent's own examples."""
        tool_id = profile.entry.tool_id
        own_examples = self._feedback_index and self._feedback_index.get_own_examples(self._agent, tool_id)
        if own_examples and not self._is_deprioritized(tool_id):
            vectors, weights = own_examples
            return np.concatenate([profile.vectors, vectors]), np.concatenate([profile.weights, weights])
        return profile.vectors, profile.weights


def _needs_write_request(tool: ScoredTool) -> bool:
    """Return whether `tool` is destructive, and neither its id in the text nor a correction asks for it."""
    is_requested = tool.mention is Mention.ID or tool.own_adjustment > -NEGATIVE_FEEDBACK_THRESHOLD
    return not is_requested and is_destructive(tool.entry)


def _find_equivalent_tools(retriever: ToolRetriever, rows: Sequence[int]) -> dict[str, set[str]]:
    """Map each tool id to the other tools in `rows` that have the same effect and a nearly identical centroid."""
    equivalents: dict[str, set[str]] = {}
    entries, centroids = [retriever.profiles[row].entry for row in rows], retriever.get_centroids(rows)
    for left, right in np.argwhere(centroids @ centroids.T >= EQUIVALENCE_COSINE).tolist():
        one, other = entries[left], entries[right]
        if one.tool_id != other.tool_id and one.writes == other.writes:
            equivalents.setdefault(one.tool_id, set()).add(other.tool_id)
    return equivalents
