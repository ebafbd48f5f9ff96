"""The A/B report, which compares equivalent tools on the texts for which they were all candidates."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from statistics import NormalDist
from typing import Any

from reach.domain.catalog.items import Lesson
from reach.domain.learning.choices import FAILURE_STATUSES, ToolChoice

REPORTED_STATUSES = ("ok", "confirm", *FAILURE_STATUSES)
COUNTER_NAMES = ("offered", "first", "confirmed", "calls", "succeeded", "useful", "complaints")
SIGNIFICANCE_LEVEL = 0.05
MIN_CALLS = 5


def build_ab_report(choices: Iterable[ToolChoice], lessons: Iterable[Lesson]) -> list[dict[str, Any]]:
    """Return one entry for each set of equivalent tools, in descending order of call count."""
    groups: dict[frozenset[str], dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    usefulness = {(lesson.call, lesson.tool_id): lesson.useful for lesson in lessons if lesson.source != "confirmed"}
    for choice in choices:
        call, decision = choice.aggregate.call, choice.routed_aggregate.call and choice.routed_aggregate.call.decision
        assert call and decision
        tools = [candidate["tool_id"] for candidate in decision.candidates or () if candidate.get("equivalent")]
        if len(tools) < 2:
            continue
        counts = groups[frozenset(tools)]
        for tool in tools:
            counts[tool].update(
                offered=int(not choice.is_confirmation),
                first=int(not choice.is_confirmation and tool == tools[0]),
                useful=int(usefulness.get((call.reach_id, tool)) is True),
                complaints=int(usefulness.get((call.reach_id, tool)) is False),
            )
        if call.tool and call.tool in tools:
            counts[call.tool].update(
                calls=1, succeeded=int(choice.status == "ok"), confirmed=int(choice.is_confirmation)
            )
    return sorted(map(_summarize_group, groups.values()), key=lambda group: -group["calls"])


def _summarize_group(counts: dict[str, Counter[str]]) -> dict[str, Any]:
    calls = sum(counter["calls"] for counter in counts.values())
    rows: list[dict[str, Any]] = [
        {
            "tool": tool,
            **{name: counter[name] for name in COUNTER_NAMES},
            "share": round(counter["calls"] / calls, 3) if calls else None,
            "success_rate": round(counter["succeeded"] / counter["calls"], 3) if counter["calls"] else None,
        }
        for tool, counter in counts.items()
    ]
    rows.sort(key=lambda row: (-(row["success_rate"] or 0), -row["calls"], row["tool"]))
    p_value = _compute_p_value(*rows[:2])
    better = rows[0]["tool"] if p_value is not None and p_value < SIGNIFICANCE_LEVEL else None
    return {"calls": calls, "tools": rows, "better": better, "p_value": p_value}


def _compute_p_value(a: dict[str, Any], b: dict[str, Any]) -> float | None:
    """Return the p-value of a two-sided z-test on two success rates, or None with fewer than MIN_CALLS calls."""
    if min(a["calls"], b["calls"]) < MIN_CALLS:
        return None
    pooled = (a["succeeded"] + b["succeeded"]) / (a["calls"] + b["calls"])
    standard_error = (pooled * (1 - pooled) * (1 / a["calls"] + 1 / b["calls"])) ** 0.5
    return (
        round(2 * NormalDist().cdf(-abs(a["success_rate"] - b["success_rate"]) / standard_error), 4)
        if standard_error
        else 1.0
    )
