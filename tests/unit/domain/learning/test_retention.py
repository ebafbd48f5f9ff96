import pytest

from reach.domain.catalog.state import Catalog
from reach.domain.learning import retention
from reach.domain.learning.retention import ToolOutcome, build_lesson, compute_lesson_changes
from reach.protocol.errors import Conflict


def apply_observations(*observations, catalog=None):
    catalog = catalog or Catalog()
    for item in observations:
        catalog.apply_changes(compute_lesson_changes(catalog.lessons, [item]), catalog.revision + 1)
    return catalog


def summarize_lessons(catalog):
    return {(lesson.agent, lesson.source, lesson.tool_id, lesson.useful) for lesson in catalog.lessons.values()}


@pytest.mark.parametrize(
    ("observations", "retained_indexes"),
    [
        ([("confirmed", "ann", "a", True), ("confirmed", "ann", "b", True)], [1]),
        ([("feedback", "ann", "a", False), ("confirmed", "ann", "a", True)], [0]),
        ([("confirmed", "ann", "a", True), ("feedback", "ann", "a", False)], [1]),
        ([("feedback", "ann", None, False), ("feedback", "ann", "a", True)], [1]),
        ([("feedback", "ann", "a", False), ("feedback", "ann", "b", True)], [0, 1]),
        ([("feedback", "ann", "a", True), ("feedback", "bob", "b", True)], [0, 1]),
        ([("feedback", "ann", "a", True), ("correction", "admin:root", "b", True)], [1]),
        ([("correction", "admin:root", "b", True), ("feedback", "ann", "b", False)], [0, 1]),
    ],
)
def test_a_lesson_supersedes_only_weaker_conflicting_lessons_in_its_scope(observations, retained_indexes):
    lessons = [
        build_lesson(source, author, "High tide?", *rest, at) for at, (source, author, *rest) in enumerate(observations)
    ]
    assert summarize_lessons(apply_observations(*lessons)) == {
        (observations[n][1], observations[n][0], *observations[n][2:]) for n in retained_indexes
    }


def test_repeated_or_late_observations_change_nothing():
    first, second = (build_lesson("feedback", "ann", "high tide", "a", at == 1, at) for at in (1, 2))
    catalog = apply_observations(first, second, *[ToolOutcome("ann", "a", True, 3)] * 4)
    again = [first, build_lesson("feedback", "ann", "High tide!", "a", False, 4), ToolOutcome("ann", "a", True, 5)]
    assert compute_lesson_changes(catalog.lessons, again) == {}


def test_an_agent_over_its_limit_evicts_only_its_own_lessons_and_reuses_keys(monkeypatch):
    monkeypatch.setattr(retention, "MAX_LESSONS_PER_AGENT", 5)
    monkeypatch.setattr(retention, "MAX_AGENT_LESSONS", 8)
    catalog = apply_observations(
        build_lesson("confirmed", "ann", "tide", "a", True, 0), build_lesson("feedback", "eve", "x", "a", True, 0)
    )
    apply_observations(
        *(build_lesson("confirmed", "eve", f"text {n}", "a", True, n) for n in range(50)), catalog=catalog
    )
    assert {lesson.text for lesson in catalog.lessons.values()} == {"tide", "x", *(f"text {n}" for n in range(46, 50))}
    apply_observations(
        *(build_lesson("confirmed", "bob", f"text {n}", "a", True, n) for n in range(50)), catalog=catalog
    )
    assert sorted(catalog.lessons) == [str(n) for n in range(8)]
    assert ("ann", "confirmed", "a", True) in summarize_lessons(catalog)


def test_corrections_over_the_limit_are_rejected_not_evicted(monkeypatch):
    monkeypatch.setattr(retention, "MAX_CORRECTIONS", 2)
    with pytest.raises(Conflict, match="limit of 2"):
        apply_observations(*(build_lesson("correction", "admin:root", f"text {n}", "a", True, n) for n in range(3)))
