"""Computes routing metrics on labelled queries."""

from collections.abc import Sequence
from dataclasses import dataclass

from reach.domain.routing.index import ToolIndex
from reach.domain.routing.types import Route
from reach.operations.training.datasets import LabelledQuery


@dataclass(frozen=True)
class EvaluationScores:
    """Routing metrics. Each rate is a fraction, or None if its denominator is zero."""

    top1: float | None  # Of in-scope queries: the right tool is first. A no_match is a miss.
    recall5: float | None
    auto_rate: float | None  # Of in-scope queries.
    auto_precision: float | None  # Of all automatic routes: one for an out-of-scope query is an error.
    out_of_scope_auto_rate: float | None
    no_match_rate: float | None  # Of in-scope queries.
    out_of_scope_no_match_rate: float | None
    queries: int
    out_of_scope: int
    wrong_auto_routes: int


def evaluate_index(index: ToolIndex, queries: Sequence[LabelledQuery]) -> EvaluationScores:
    return score_routes(queries, [index.route_text(query.text, agent=query.agent) for query in queries])


def score_routes(queries: Sequence[LabelledQuery], routes: Sequence[Route]) -> EvaluationScores:
    pairs = list(zip(queries, routes, strict=True))
    in_scope = [(query, route) for query, route in pairs if query.expect]
    out_of_scope_routes = [route for query, route in pairs if not query.expect]
    automatic = [is_in_top_k(query, route, 1) for query, route in pairs if route.outcome == "auto"]
    return EvaluationScores(
        top1=_compute_fraction([is_in_top_k(query, route, 1) for query, route in in_scope]),
        recall5=_compute_fraction([is_in_top_k(query, route, 5) for query, route in in_scope]),
        auto_rate=_compute_fraction([route.outcome == "auto" for _, route in in_scope]),
        auto_precision=_compute_fraction(automatic),
        out_of_scope_auto_rate=_compute_fraction([route.outcome == "auto" for route in out_of_scope_routes]),
        no_match_rate=_compute_fraction([route.outcome == "no_match" for _, route in in_scope]),
        out_of_scope_no_match_rate=_compute_fraction([route.outcome == "no_match" for route in out_of_scope_routes]),
        queries=len(pairs),
        out_of_scope=len(out_of_scope_routes),
        wrong_auto_routes=automatic.count(False),
    )


def is_in_top_k(query: LabelledQuery, route: Route, k: int) -> bool:
    return any(candidate.tool_id in query.expect for candidate in route.candidates[:k])


def _compute_fraction(flags: Sequence[bool]) -> float | None:
    return round(sum(flags) / len(flags), 4) if flags else None
