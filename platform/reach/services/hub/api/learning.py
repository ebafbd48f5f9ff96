"""Endpoints for routing feedback and the routing model."""

import time
from dataclasses import asdict
from typing import Annotated, Any, Self

from fastapi import APIRouter, Query
from pydantic import Field, model_validator

from reach.domain.access.actor import Actor
from reach.domain.catalog.items import CatalogChanges, Lesson, SharedSetting
from reach.domain.catalog.state import Catalog
from reach.domain.decision.visibility import build_routing_entries, build_routing_feedback
from reach.domain.history.aggregate import CallAggregate
from reach.domain.history.filters import Filters, format_time
from reach.domain.learning import ab_report, retention
from reach.domain.learning.choices import ToolChoice
from reach.domain.learning.feedback import derive_lessons
from reach.protocol.errors import Conflict, NotFound
from reach.protocol.intent import CallId, StrictModel, Text
from reach.services.hub.auth import Admin, PlatformOperator, PlatformViewer, require
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub, HubState
from reach.services.learning.recorded_calls import (
    NOT_RECORDED_MESSAGE,
    list_recent_choices,
    load_call_chain,
    load_choices,
)
from reach.storage.history.listing import find_calls_by_id

router = APIRouter(prefix="/v1", tags=["learning"], route_class=BoundedRoute)

MAX_REPORTED_CALLS = 5000
READ_BATCH_SIZE = 100  # Parsing a batch blocks the event loop, and so delays the calls through this hub.
MAX_EARLIER_MODELS = 20


class Correction(StrictModel):
    id: CallId | None = Field(default=None, description="A call's reach_id, or its intent's id.")
    agent: CallId | None = Field(default=None, description="The agent of the call, if several agents used that id.")
    text: Text | None = Field(default=None, description="In place of the call's text, or without a call.")
    tool: CallId | None = Field(default=None, description="The correct tool.")
    useful: bool = Field(default=True, description="False: the chosen tool was wrong, or, with none, no tool fits.")

    @model_validator(mode="after")
    def _require_id_or_text(self) -> Self:
        if not (self.id or self.text):
            raise ValueError("give a call's id, or a text")
        return self


class LessonRemoval(StrictModel):
    ids: list[str] = []
    agent: CallId | None = Field(default=None, description="Remove every lesson from this agent.")


class ModelPromotion(StrictModel):
    model: Annotated[str, Field(min_length=1, max_length=1000)]
    replaces: str | None = Field(description="The model that it was compared with; null for the default.")


def _describe_lessons(lessons: list[Lesson]) -> list[dict[str, Any]]:
    return [lesson.model_dump() | {"at": format_time(lesson.at)} for lesson in lessons]


def _is_lesson_visible(identity: Actor, lesson: Lesson) -> bool:
    return identity.has_role("viewer") or (lesson.agent == identity.name and not lesson.trusted)


@router.get("/feedback")
async def list_lessons(
    hub: Hub,
    identity: Annotated[Actor, require("viewer", "agent", platform_wide=True)],
    agent: str | None = None,
    tool: str | None = None,
    source: str | None = None,
) -> list[dict[str, Any]]:
    """List the lessons, newest first. An agent sees only its own."""
    await hub.follower.catch_up()
    lessons = [
        lesson
        for lesson in hub.catalog.lessons.values()
        if _is_lesson_visible(identity, lesson)
        and agent in (None, lesson.agent)
        and tool in (None, lesson.tool_id)
        and source in (None, lesson.source)
    ]
    return _describe_lessons(sorted(lessons, key=lambda lesson: -lesson.at))


async def _load_related_calls(hub: HubState, call_id: str, agent: str | None) -> list[CallAggregate]:
    matches = await find_calls_by_id(hub.database, [call_id], agent)
    if len(matches) > 1:
        raise Conflict(f"Several agents used the id {call_id!r}; name one with --agent.")
    if not matches:
        raise NotFound(NOT_RECORDED_MESSAGE.format(call_id))
    return await load_call_chain(hub.database, matches[0].agent, matches[0].id)


@router.post("/feedback", name="correct")
async def add_correction(hub: Hub, admin: PlatformOperator, correction: Correction) -> list[dict[str, Any]]:
    """Add a correction that applies to every agent's routing, and return the resulting lessons."""
    calls = await _load_related_calls(hub, correction.id, correction.agent) if correction.id else []
    lessons = []

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        if correction.tool and correction.tool not in catalog.tool_versions:
            raise NotFound(f"There is no tool {correction.tool!r}; see `reach tools list`.")
        author = f"admin:{admin.name}"
        lessons.extend(
            derive_lessons(
                calls,
                catalog,
                "correction",
                author,
                time.time(),
                useful=correction.useful,
                correct_tool_id=correction.tool,
                text=correction.text,
            )
        )
        return retention.compute_lesson_changes(catalog.lessons, lessons)

    await hub.store.commit_changes(admin, "feedback.add", correction.id or correction.tool or "", propose_changes)
    return _describe_lessons(lessons)


@router.post("/feedback/remove")
async def remove_lessons(
    hub: Hub, identity: Annotated[Actor, require("operator", "agent", platform_wide=True)], removal: LessonRemoval
) -> list[dict[str, Any]]:
    """Remove lessons by id or by agent, and return them."""
    removed: list[Lesson] = []

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        visible = {key: lesson for key, lesson in catalog.lessons.items() if _is_lesson_visible(identity, lesson)}
        if unknown := set(removal.ids) - {lesson.id for lesson in visible.values()}:
            raise NotFound(f"There is no lesson {min(unknown)!r}; see `reach feedback list`.")
        selected = {
            key: lesson for key, lesson in visible.items() if lesson.id in removal.ids or lesson.agent == removal.agent
        }
        removed.extend(selected.values())
        return {f"lesson/{key}": None for key in selected}

    await hub.store.commit_changes(
        identity, "feedback.remove", removal.agent or " ".join(removal.ids)[:1000], propose_changes
    )
    return _describe_lessons(removed)


@router.get("/feedback/report")
async def compare_tools(
    hub: Hub,
    _: PlatformViewer,
    since: str = "7d",
    limit: Annotated[int, Query(ge=1, le=MAX_REPORTED_CALLS)] = MAX_REPORTED_CALLS,
) -> list[dict[str, Any]]:
    """Compare equivalent tools over the latest calls that were routed by text."""
    reach_ids = list(
        await list_recent_choices(
            hub.database, Filters.parse(since=since).period[0], ab_report.REPORTED_STATUSES, limit
        )
    )
    routing_choices: list[ToolChoice] = []
    for start in range(0, len(reach_ids), READ_BATCH_SIZE):
        routing_choices += await load_choices(hub.database, reach_ids[start : start + READ_BATCH_SIZE])
    return ab_report.build_ab_report(routing_choices, hub.catalog.lessons.values())


def _get_model_setting(catalog: Catalog) -> SharedSetting:
    return catalog.settings.get("model") or SharedSetting(value="")


def _describe_model(hub: HubState) -> dict[str, Any]:
    setting, configured = _get_model_setting(hub.catalog), hub.settings.routing.model
    return {"model": setting.value or configured, "earlier": [model or configured for model in setting.earlier]}


@router.get("/model")
async def show_model(hub: Hub, _: PlatformViewer) -> dict[str, Any]:
    """Return the routing model and its predecessors, oldest first. Null is the default model."""
    await hub.follower.catch_up()
    return _describe_model(hub)


@router.get("/model/training-data", name="training_data")
async def get_training_data(hub: Hub, _: PlatformViewer) -> dict[str, Any]:
    """Return the routing model, the tools and the feedback that `reach train` needs."""
    await hub.follower.catch_up()
    catalog = hub.catalog
    entries = [asdict(entry) for entry in build_routing_entries(catalog) if entry.live]
    return {
        **_describe_model(hub),
        "entries": entries,
        "feedback": [asdict(row) for row in build_routing_feedback(catalog)],
    }


@router.post("/model", name="promote")
async def promote_model(hub: Hub, admin: Admin, promotion: ModelPromotion) -> dict[str, Any]:
    """Make `model` the routing model, unless the current one is no longer `replaces`."""

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        if _describe_model(hub)["model"] != promotion.replaces:
            raise Conflict("The routing model has changed since this one was compared with it; train again.")
        current = _get_model_setting(catalog)
        return {
            "setting/model": SharedSetting(
                value=promotion.model, earlier=[*current.earlier, current.value][-MAX_EARLIER_MODELS:]
            )
        }

    await hub.store.commit_changes(admin, "model.promote", promotion.model, propose_changes)
    return _describe_model(hub)


@router.post("/model/rollback", name="roll_back")
async def roll_back_model(hub: Hub, admin: Admin) -> dict[str, Any]:
    """Restore the previous routing model."""

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        current = _get_model_setting(catalog)
        if not current.value:
            raise Conflict("No model has been promoted, so there is none to roll back.")
        return {
            "setting/model": SharedSetting(
                value=current.earlier[-1] if current.earlier else "", earlier=current.earlier[:-1]
            )
        }

    await hub.store.commit_changes(admin, "model.rollback", "model", propose_changes)
    return _describe_model(hub)
