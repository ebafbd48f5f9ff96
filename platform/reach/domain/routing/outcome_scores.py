"""Per-agent scores of how often each tool has recently succeeded.

A success does not show that the tool was the right one. An outcome score therefore only orders equivalent tools and
never increases confidence, so a wrong automatic route is not reinforced by its own success.
"""

from collections import defaultdict
from collections.abc import Iterable

from reach.domain.routing.types import RoutingFeedback

OWN_WEIGHT = 0.09  # The weight of the agent's own score, and the bound on the total adjustment.
PEER_WEIGHT = 0.02
FAILING_THRESHOLD = -0.5


class OutcomeScores:
    def __init__(self, rows: Iterable[RoutingFeedback] = ()) -> None:
        self._scores: dict[tuple[str | None, str | None], float] = {}
        for row in sorted(rows, key=lambda row: (row.agent, row.weight, not row.useful)):
            self._scores[row.agent, row.tool_id] = min(row.weight, 1.0) * (1 if row.useful else -1)
        self._totals_by_tool: dict[str | None, float] = defaultdict(float)
        for (_, tool_id), score in self._scores.items():
            self._totals_by_tool[tool_id] += score

    def get_adjustment(self, agent: str | None, tool_id: str) -> float:
        own = self._scores.get((agent, tool_id), 0.0)
        return max(
            -OWN_WEIGHT,
            min(OWN_WEIGHT, OWN_WEIGHT * own + PEER_WEIGHT * (self._totals_by_tool.get(tool_id, 0.0) - own)),
        )

    def is_failing(self, agent: str | None, tool_id: str) -> bool:
        return self._scores.get((agent, tool_id), 0.0) <= FAILING_THRESHOLD
