"""Derives lessons from an agent's feedback, or an administrator's correction, on one recorded call."""

from collections.abc import Sequence

from reach.domain.catalog.items import Lesson
from reach.domain.catalog.state import Catalog
from reach.domain.history.aggregate import CallAggregate
from reach.domain.learning.retention import build_lesson
from reach.domain.learning.text_sanitization import extract_lesson_text, sanitize_text
from reach.protocol.errors import InvalidInput


def derive_lessons(
    calls: Sequence[CallAggregate],
    catalog: Catalog,
    source: str,
    author: str,
    at: float,
    *,
    useful: bool,
    correct_tool_id: str | None,
    text: str | None = None,
) -> list[Lesson]:
    """Return the lessons for feedback on `calls[0]`. Raise InvalidInput if nothing can be learned from it.

    `useful` rates the chosen tool; if none was chosen, False means that no tool fits. `correct_tool_id` names the tool
    that should have been chosen. `text` replaces the call's text.
    """
    call = calls[0].call if calls else None
    chosen_tool_id = call.tool if call and call.tool in catalog.tool_versions else None
    usefulness_by_tool: dict[str | None, bool]
    if correct_tool_id and correct_tool_id != chosen_tool_id:
        usefulness_by_tool = (
            {correct_tool_id: True, chosen_tool_id: False} if chosen_tool_id else {correct_tool_id: True}
        )
    elif chosen_tool_id or not useful:
        usefulness_by_tool = {chosen_tool_id: useful or correct_tool_id is not None}
    else:
        raise InvalidInput("That call chose no tool; name the one that was right.", code="no_tool")
    text = sanitize_text(text) if text else extract_lesson_text(calls, usefulness_by_tool, catalog)
    reach_id = call.reach_id if call else None
    return [
        build_lesson(source, author, text, tool_id, is_useful, at, reach_id)
        for tool_id, is_useful in usefulness_by_tool.items()
    ]
