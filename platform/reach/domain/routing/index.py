"""Ranks tools for a text, and decides whether the top one can be called without confirmation."""

from collections import defaultdict
from collections.abc import Iterable

from reach.domain.routing.clauses import build_clause_queries
from reach.domain.routing.confidence import AUTO_THRESHOLD, SPARSE_AUTO_THRESHOLD
from reach.domain.routing.embedding_space import EmbeddingSpace, TextEncoder
from reach.domain.routing.feedback_index import FeedbackIndex, normalize_feedback
from reach.domain.routing.literal_matching import Mention
from reach.domain.routing.outcome_scores import OutcomeScores
from reach.domain.routing.ranking import NEGATIVE_FEEDBACK_THRESHOLD, Ranking
from reach.domain.routing.retrieval import ExamplesByTool, ToolRetriever
from reach.domain.routing.tokenization import normalize_text
from reach.domain.routing.tool_selection import select_tools
from reach.domain.routing.types import BELOW_THRESHOLD, Route, RouteOutcome, RoutingEntry, RoutingFeedback

MAX_CHARACTERS = 4000


class ToolIndex:
    """The routing index. Not thread-safe. Without an encoder it ranks by keyword and never routes automatically."""

    def __init__(self, encoder: TextEncoder | None) -> None:
        self._space = EmbeddingSpace(encoder) if encoder else None
        self._feedback: list[RoutingFeedback] = []
        self._trusted_examples: ExamplesByTool = {}
        self._retriever = ToolRetriever(self._space)
        self._feedback_index: FeedbackIndex | None = None
        self._outcome_scores = OutcomeScores()

    def sync(self, entries: Iterable[RoutingEntry], feedback: Iterable[RoutingFeedback] = ()) -> None:
        """Replace the index's contents, embedding only new texts. Routes depend on neither order nor earlier calls."""
        feedback = list(feedback)
        self._outcome_scores = OutcomeScores(row for row in feedback if not row.text)
        feedback = [row for row in feedback if row.text]
        feedback_index, trusted_examples = self._feedback_index, self._trusted_examples
        if feedback != self._feedback:
            rows = normalize_feedback(feedback)
            trusted_examples = _group_trusted_examples(rows)
            feedback_index = FeedbackIndex(rows, self._space, feedback_index) if self._space else None
        self._retriever.sync(entries, trusted_examples)
        self._feedback, self._feedback_index, self._trusted_examples = feedback, feedback_index, trusted_examples

    def rank_tools(
        self, text: str, visible_keys: frozenset[str] | None = None, agent: str | None = None, limit: int = 5
    ) -> Ranking:
        """Return the scores from which `route_text` derives its result."""
        text = normalize_text(text[:MAX_CHARACTERS])
        return Ranking(
            self._retriever, self._feedback_index, self._outcome_scores, text, self._space, visible_keys, agent, limit
        )

    def route_text(
        self, text: str, visible_keys: frozenset[str] | None = None, agent: str | None = None, limit: int = 5
    ) -> Route:
        """Route `text` among `visible_keys`, or among all tools if that is None. The result names no other tool."""
        if not any(character.isalnum() for character in text):
            return Route("no_match", (), 0.0, "the text holds no words")
        ranking = self.rank_tools(text, visible_keys, agent, limit)
        outcome, confidence, reason = self._classify_ranking(ranking, is_complete_text=len(text) <= MAX_CHARACTERS)
        candidates = [] if outcome == "no_match" else ranking.select_candidates()[:limit]
        if outcome != "auto" and len(candidates) < limit:
            code_matches = [scored for scored in ranking.find_code_matches() if scored not in candidates]
            candidates = (candidates + code_matches)[:limit]
            if candidates and outcome == "no_match":
                outcome, reason = "confirm", "no tool fits the words, but these take a code that the text holds"
        keys = {scored.key for scored in candidates}
        exclusion_reasons = {scored.key: BELOW_THRESHOLD for scored in ranking.ranked[:limit] if scored.key not in keys}
        return Route(
            outcome,
            ranking.build_candidates(candidates),
            round(confidence, 4),
            reason,
            exclusion_reasons | ranking.excluded,
        )

    def route_task(
        self, text: str, visible_keys: frozenset[str] | None = None, agent: str | None = None, limit: int = 8
    ) -> Route:
        """Like `route_text`, and with the same first candidate, but cover every step of `text`. It is never `auto`."""
        if not any(character.isalnum() for character in text):
            return Route("no_match", (), 0.0, "the text holds no words")
        text = normalize_text(text[:MAX_CHARACTERS])
        ranking = self.rank_tools(text, visible_keys, agent, limit)
        matches = ranking.select_candidates() if ranking.has_match() else []
        matches += [tool for tool in ranking.find_code_matches() if tool not in matches]
        clause_rankings = [self.rank_tools(query, visible_keys, agent) for query in build_clause_queries(text)]
        tools = select_tools(text, matches, ranking, clause_rankings, self._retriever.providers, limit)
        return Route("confirm" if tools else "no_match", ranking.build_candidates(tools), 0.0, "a search for tools")

    def _classify_ranking(self, ranking: Ranking, is_complete_text: bool) -> tuple[RouteOutcome, float, str]:
        if not ranking.has_match():
            return "no_match", 0.0, "no available tool fits the text"
        if not self._space:
            return "confirm", 0.0, "matched by keyword only, as the routing model is not loaded"
        first, *others = ranking.ranked
        confidence = ranking.compute_confidence()
        if not is_complete_text:
            return "confirm", confidence, f"only the first {MAX_CHARACTERS} characters were read"
        if first.own_adjustment < NEGATIVE_FEEDBACK_THRESHOLD:
            return "confirm", confidence, "feedback speaks against the closest tool"
        if first.mention is Mention.ID:
            if others and others[0].mention is Mention.ID:
                return "confirm", confidence, "the text names several tools"
            return "auto", 1.0, "the text holds the tool's id"
        if confidence >= (SPARSE_AUTO_THRESHOLD if first.is_sparse else AUTO_THRESHOLD):
            if not ranking.has_better_hidden_tool():
                return "auto", confidence, "one tool clearly fits best"
            confidence /= 2
        return "confirm", confidence, "no tool fits clearly enough"


def _group_trusted_examples(rows: Iterable[RoutingFeedback]) -> ExamplesByTool:
    examples = defaultdict(list)
    for row in rows:
        if row.trusted and row.useful:
            examples[row.tool_id].append(row)
    return examples
