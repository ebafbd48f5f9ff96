"""Merges new lessons into the stored ones, and evicts lessons over the limits.

Lessons are stored under numbered keys, which are reused, because the catalog keeps a row for every deleted key.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import count
from typing import NamedTuple

from reach.domain.catalog.items import CatalogChanges, Lesson
from reach.domain.routing.tokenization import split_words
from reach.protocol.errors import Conflict

# The weight of a lesson from each source, in ascending order of precedence.
WEIGHTS_BY_SOURCE = {"outcomes": 0.25, "confirmed": 0.5, "feedback": 1.0, "correction": 1.0}
MAX_LESSONS_PER_AGENT = 500
MAX_AGENT_LESSONS = 5000
MAX_CORRECTIONS = 5000


class ToolOutcome(NamedTuple):
    """The outcome of one call whose tool was chosen from text."""

    agent: str
    tool_id: str
    succeeded: bool
    at: float


Observation = Lesson | ToolOutcome


def build_lesson(
    source: str, agent: str, text: str, tool_id: str | None, useful: bool, at: float, call: str | None = None
) -> Lesson:
    """Build a lesson whose id depends only on its author, tool and words, so that a repeat is deduplicated."""
    trusted = source == "correction"
    subject = "\n".join(["" if trusted else agent, tool_id or "", *split_words(text)])
    return Lesson(
        id=hashlib.sha256(subject.encode()).hexdigest()[:12],
        agent=agent,
        text=text,
        tool_id=tool_id,
        useful=useful,
        weight=WEIGHTS_BY_SOURCE[source],
        trusted=trusted,
        at=at,
        source=source,
        call=call,
    )


def compute_lesson_changes(stored: Mapping[str, Lesson], observations: Iterable[Observation]) -> CatalogChanges:
    """Return the changes that merge `observations` into `stored`. Raise Conflict above MAX_CORRECTIONS."""
    retained = {lesson.id: lesson for lesson in stored.values()}
    for item in sorted(observations, key=lambda item: item.at):
        if isinstance(item, ToolOutcome):
            _merge_outcome(retained, item)
        else:
            _merge_lesson(retained, item)
    if sum(lesson.trusted for lesson in retained.values()) > MAX_CORRECTIONS:
        raise Conflict(f"The limit of {MAX_CORRECTIONS} corrections is reached; see `reach feedback remove`.")
    _evict_excess_lessons(retained)
    slots = {lesson.id: slot for slot, lesson in stored.items() if lesson.id in retained}
    used_slots = set(slots.values())
    free_slots = (slot for slot in map(str, count()) if slot not in used_slots)
    lessons_by_slot = {slots.get(lesson_id) or next(free_slots): lesson for lesson_id, lesson in retained.items()}
    return {
        f"lesson/{slot}": lessons_by_slot.get(slot)
        for slot in {*stored, *lessons_by_slot}
        if lessons_by_slot.get(slot) is not stored.get(slot)
    }


def _get_precedence(lesson: Lesson) -> tuple[int, float]:
    sources = list(WEIGHTS_BY_SOURCE)
    return sources.index(lesson.source) if lesson.source in sources else len(sources), lesson.at


def _merge_lesson(retained: dict[str, Lesson], new: Lesson) -> None:
    old = retained.get(new.id)
    if old and _get_precedence(old) > _get_precedence(new):
        return
    if not old or (old.source, old.useful) != (new.source, new.useful):
        retained[new.id] = new
    new_words = split_words(new.text)
    for other in list(retained.values()):
        if _supersedes(new, other) and split_words(other.text) == new_words:
            del retained[other.id]


def _supersedes(new: Lesson, other: Lesson) -> bool:
    """Return whether `new` replaces `other`, given that both have the same text."""
    is_in_scope = new.trusted or other.agent == new.agent
    if not is_in_scope or other.id == new.id or _get_precedence(other) > _get_precedence(new):
        return False
    if other.tool_id == new.tool_id:
        return other.useful != new.useful
    # Each asserts a different correct answer.
    return all(lesson.useful or lesson.tool_id is None for lesson in (new, other))


def _merge_outcome(retained: dict[str, Lesson], outcome: ToolOutcome) -> None:
    """Update the tool's outcome score. No text is learned: a success does not show that the tool was the right one."""
    increment = build_lesson("outcomes", outcome.agent, "", outcome.tool_id, outcome.succeeded, outcome.at)
    old = retained.get(increment.id)
    score = max(-1.0, min(1.0, increment.signed_weight + (old.signed_weight if old else 0)))
    if score == 0:
        del retained[increment.id]
    elif not old or score != old.signed_weight:
        retained[increment.id] = increment.model_copy(update={"useful": score > 0, "weight": abs(score)})


def _evict_excess_lessons(retained: dict[str, Lesson]) -> None:
    """Evict from the agent with the most lessons, lowest precedence and oldest first, until all limits hold."""
    by_agent = defaultdict(list)
    for lesson in sorted(retained.values(), key=_get_precedence, reverse=True):
        if not lesson.trusted:
            by_agent[lesson.agent].append(lesson)
    total = sum(map(len, by_agent.values()))
    while (
        len(largest_group := max(by_agent.values(), key=len, default=[])) > MAX_LESSONS_PER_AGENT
        or total > MAX_AGENT_LESSONS
    ):
        del retained[largest_group.pop().id]
        total -= 1
