"""The layout of a plan's graph: each step is right of its dependencies, and its compensation is below it."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

from reach.domain.saga.model import StepState
from reach.protocol.call import PlannedStep, ValidatedPlan

WIDTH, HEIGHT, COMPENSATION_OFFSET = 216, 68, 100
COLUMN_GAP, ROW_GAP, MARGIN = 64, 28, 4


class StepNode(NamedTuple):
    step: PlannedStep
    x: int
    y: int


class PlanGraph(NamedTuple):
    nodes: list[StepNode]
    edges: list[str]  # SVG paths.
    width: int
    height: int


def label_step(state: StepState, is_plan_stopped: bool) -> tuple[str, str]:
    """Return the status to show for a step, and for its compensation."""
    if state.compensation_attempts:
        return "done", state.status
    return "not_run" if state.status == "pending" and is_plan_stopped else state.status, "not_run"


def lay_out_plan(plan: ValidatedPlan) -> PlanGraph:
    dependencies = {step.id: set(step.after) for step in plan.steps}
    if plan.sequential:
        for earlier, later in pairwise(plan.steps):
            dependencies[later.id] = {earlier.id}
    row_height = HEIGHT + ROW_GAP + (COMPENSATION_OFFSET if any(step.undoable for step in plan.steps) else 0)
    columns: dict[str, int] = {}
    row_counts: Counter[int] = Counter()
    nodes: dict[str, StepNode] = {}
    for step in plan.steps:
        column = columns[step.id] = max((columns[name] + 1 for name in dependencies[step.id]), default=0)
        nodes[step.id] = StepNode(
            step, MARGIN + column * (WIDTH + COLUMN_GAP), MARGIN + row_counts[column] * row_height
        )
        row_counts[column] += 1

    edges = []
    ancestors: dict[str, set[str]] = {}
    for name, node in nodes.items():
        # Omit transitive edges, which would be hidden behind the steps in between.
        indirect = set().union(*(ancestors[earlier] for earlier in dependencies[name]))
        ancestors[name] = indirect | dependencies[name]
        edges += [_build_edge_path(nodes[earlier], node) for earlier in sorted(dependencies[name] - indirect)]
    width = len(row_counts) * (WIDTH + COLUMN_GAP) - COLUMN_GAP
    return PlanGraph(
        list(nodes.values()), edges, width + 2 * MARGIN, max(row_counts.values()) * row_height - ROW_GAP + 2 * MARGIN
    )


def _build_edge_path(start: StepNode, end: StepNode) -> str:
    x1, y1, x2, y2 = start.x + WIDTH, start.y + HEIGHT // 2, end.x - 2, end.y + HEIGHT // 2
    bend = COLUMN_GAP // 2
    if x2 - x1 < COLUMN_GAP:
        return f"M{x1} {y1} C{x1 + bend} {y1} {x2 - bend} {y2} {x2} {y2}"
    # An edge that crosses other columns runs in the gap below its row.
    gap = start.y + HEIGHT + ROW_GAP // 2
    return (
        f"M{x1} {y1} C{x1 + bend} {y1} {x1 + bend} {gap} {x1 + COLUMN_GAP} {gap} "
        f"H{x2 - COLUMN_GAP} C{x2 - bend} {gap} {x2 - bend} {y2} {x2} {y2}"
    )
