"""Finds the tools of one service that the router confuses, by routing each example while it is held out."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from reach.domain.catalog.items import Release, build_release_key, build_tool_key
from reach.domain.catalog.state import Catalog
from reach.domain.decision.visibility import build_routing_entries
from reach.domain.routing.index import ToolIndex
from reach.domain.routing.types import Route, RoutingEntry
from reach.operations.training.datasets import LabelledQuery
from reach.operations.training.evaluation import is_in_top_k, score_routes
from reach.protocol.tool import ServiceSpec

MAX_FOLDS = 10


@dataclass(frozen=True)
class Confusion:
    tool: str
    ranked_first: str | None  # None: no tool matched.
    examples: list[str]
    automatic: int  # How many of `examples` would be routed to `ranked_first` without confirmation.


@dataclass(frozen=True)
class ConfusionReport:
    examples: int
    top1: float | None
    recall5: float | None
    tools_without_examples: int
    confusions: list[Confusion]  # Those with automatic routes first, then the most frequent.


def build_service_entries(spec: ServiceSpec) -> list[RoutingEntry]:
    """Return the routing entries that a router builds for `spec`."""
    # Not through register_release, which rejects a reference to another service's tool.
    catalog, release = Catalog(), Release(service=spec.service_name, version=spec.version, state="published")
    tools = {build_tool_key(release, tool.tool_id): tool for tool in spec.tools}
    catalog.apply_changes({build_release_key(release): release, **tools}, 1)
    return build_routing_entries(catalog)


def find_confusions(index: ToolIndex, entries: Sequence[RoutingEntry]) -> ConfusionReport:
    """Route every example of `entries` while `index` lacks it. The contents of `index` are replaced."""
    routed = list(_route_held_out_examples(index, entries))
    misrouted: dict[tuple[str, str | None], list[tuple[str, Route]]] = defaultdict(list)
    for query, route in routed:
        if not is_in_top_k(query, route, 1):
            first_tool_id = route.candidates[0].tool_id if route.candidates else None
            misrouted[query.expect[0], first_tool_id].append((query.text, route))
    confusions = [
        Confusion(*tool_ids, [text for text, _ in rows], sum(route.outcome == "auto" for _, route in rows))
        for tool_ids, rows in misrouted.items()
    ]
    confusions.sort(key=lambda confusion: (-confusion.automatic, -len(confusion.examples), confusion.tool))
    scores = score_routes([query for query, _ in routed], [route for _, route in routed])
    unchecked_count = sum(not entry.examples for entry in entries)
    return ConfusionReport(scores.queries, scores.top1, scores.recall5, unchecked_count, confusions)


def _route_held_out_examples(
    index: ToolIndex, entries: Sequence[RoutingEntry]
) -> Iterator[tuple[LabelledQuery, Route]]:
    """Each fold holds out examples of every tool at once, so the index is rebuilt at most MAX_FOLDS times."""
    for fold in range(min(MAX_FOLDS, max((len(entry.examples) for entry in entries), default=0))):
        folds = [(entry, entry.examples[fold::MAX_FOLDS]) for entry in entries]
        index.sync(
            replace(entry, examples=tuple(text for text in entry.examples if text not in held_out))
            for entry, held_out in folds
        )
        for entry, held_out in folds:
            for text in held_out:
                yield LabelledQuery(text=text, expect=(entry.tool_id,)), index.route_text(text)
