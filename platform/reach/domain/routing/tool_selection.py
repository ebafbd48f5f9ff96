"""Selects the tools for a whole task: the best matches for its text and its clauses, and their prerequisites.

Each tool gets an estimate of the chance that the task needs it, and the tools with the highest estimates are selected.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

from reach.domain.routing.prerequisites import (
    ProviderIndex,
    find_missing_resources,
    find_required_resources,
    get_service,
)
from reach.domain.routing.ranking import NEGATIVE_FEEDBACK_THRESHOLD, Ranking, ScoredTool
from reach.domain.routing.types import RoutingEntry

SCORE_TEMPERATURE = 0.06  # A tool whose score is lower by this much is less likely by a factor of e.
PROVIDER_TEMPERATURE = 0.3  # Higher, because a request seldom describes the lookup that it needs.
CLAUSE_WEIGHT = 0.8
CONTEXT_WEIGHT = 0.3  # Of the whole text in a clause's scores, since "email it" does not say what to email.
PREREQUISITE_WEIGHT = 0.7
SIBLING_DISCOUNT = 0.7  # For each likelier sibling, since a task seldom needs many tools of one kind.
MAX_DEPENDENT_TOOLS = 16  # The tools whose prerequisites are looked up.
MAX_SCORED_PROVIDERS = 16  # For each identifier.


def select_tools(
    text: str,
    matches: Sequence[ScoredTool],
    ranking: Ranking,
    clause_rankings: Sequence[Ranking],
    providers: ProviderIndex,
    limit: int,
) -> list[ScoredTool]:
    """Return at most `limit` tools, with their scores in `ranking`, which is that of the whole `text`.

    `matches` are the candidates of that ranking. The first of them, and those that the text names, stay in front.
    """
    estimates = _NeedEstimates()
    estimates.add_alternatives(
        matches, [(tool.compute_score() + tool.outcome_score) / SCORE_TEMPERATURE for tool in matches], 1.0
    )
    for clause_ranking in filter(Ranking.has_match, clause_rankings):
        clause_matches = {tool.key: tool for tool in clause_ranking.select_candidates()}
        tools = _score_additions(ranking, [tool.entry for tool in clause_matches.values()])
        scores = [clause_matches[tool.key].compute_score() + CONTEXT_WEIGHT * tool.compute_score() for tool in tools]
        estimates.add_alternatives(tools, [score / SCORE_TEMPERATURE for score in scores], CLAUSE_WEIGHT)

    resource_chances: dict[tuple[str, frozenset[str]], float] = defaultdict(float)
    for tool in estimates.list_likeliest()[:MAX_DEPENDENT_TOOLS]:
        for resource_names in find_missing_resources(tool.entry, text):
            resource_chances[get_service(tool.entry), resource_names] += estimates.chances[tool.key]
    for (service, resource_names), chance in resource_chances.items():
        found = providers.find_providers(service, resource_names)
        priors = {provider.entry.key: provider.prior for provider in reversed(found)}
        tools = _score_additions(ranking, [provider.entry for provider in found], MAX_SCORED_PROVIDERS)
        logits = [tool.compute_score() / PROVIDER_TEMPERATURE + math.log(priors[tool.key]) for tool in tools]
        estimates.add_alternatives(tools, logits, PREREQUISITE_WEIGHT * min(chance, 1.0))

    estimates.discount_siblings()
    leaders = [tool for tool in matches if tool is matches[0] or tool.mention]
    return list({tool.entry.tool_id: tool for tool in (*leaders, *estimates.list_likeliest())}.values())[:limit]


class _NeedEstimates:
    def __init__(self) -> None:
        self.chances: dict[str, float] = defaultdict(float)  # By key, like `_tools`.
        self._tools: dict[str, ScoredTool] = {}

    def add_alternatives(self, tools: Sequence[ScoredTool], logits: Sequence[float], chance: float) -> None:
        """Divide the `chance` that one of `tools` is needed among them, by the softmax of their `logits`."""
        highest = max(logits, default=0.0)
        weights = [math.exp(logit - highest) for logit in logits]
        for tool, weight in zip(tools, weights, strict=True):
            self._tools.setdefault(tool.key, tool)
            self.chances[tool.key] += (1 - self.chances[tool.key]) * chance * weight / sum(weights)

    def discount_siblings(self) -> None:
        """Lower the chance of each tool for every likelier one with the same effect on the same top-level resource."""
        sibling_counts: Counter[tuple[str, str, bool, bool]] = Counter()
        for tool in self.list_likeliest():
            entry = tool.entry
            root = entry.path.strip("/").partition("/")[0] or entry.tool_id.rpartition(".")[0]
            kind = get_service(entry), root, entry.writes, bool(find_required_resources(entry))
            self.chances[tool.key] *= SIBLING_DISCOUNT ** sibling_counts[kind]
            sibling_counts[kind] += 1

    def list_likeliest(self) -> list[ScoredTool]:
        return sorted(self._tools.values(), key=lambda tool: -self.chances[tool.key])


def _score_additions(ranking: Ranking, entries: Sequence[RoutingEntry], limit: int | None = None) -> list[ScoredTool]:
    """Score the first `limit` of `entries` that `ranking` permits, and drop those that feedback speaks against."""
    return [
        tool for tool in ranking.score_entries(entries, limit) if tool.own_adjustment >= NEGATIVE_FEEDBACK_THRESHOLD
    ]
