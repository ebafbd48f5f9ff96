"""The playground page: explain or run a text or a tool as any agent. A write runs only after a confirmation."""

import secrets
import time
from typing import Any

from fastapi import Request
from fastapi.responses import Response
from pydantic import ValidationError

from reach.domain.access.actor import Actor
from reach.domain.catalog.state import Catalog, ToolVersion
from reach.domain.history.masking import mask_documents
from reach.domain.state_tokens import check_state_token, compute_token
from reach.protocol import json_codec
from reach.protocol.errors import Forbidden, InvalidInput, ReachError, Unavailable, describe_validation_error
from reach.protocol.intent import compute_reach_id
from reach.services.hub.api.actions import Action
from reach.services.hub.api.releases import count_replicas
from reach.services.hub.auth import list_visible_agents
from reach.services.hub.console.dependencies import Form, SignedIn, SignedInTeamAdmin
from reach.services.hub.console.page_store import PageStore
from reach.services.hub.console.rendering import build_redirect, create_page_router, parse_json_field, render_page
from reach.services.hub.refusal_log import record_refusal
from reach.services.hub.state import Hub, HubState
from reach.storage.audit import write_audit_record

router = create_page_router()
RESULT_WAIT_S = 20.0
INTENT_FIELDS = ("agent", "text", "tool", "purpose", "user", "params", "draft")
COUNT_RUN_RECORDS = "select count(*) from audit where reach_id = %s and action = 'playground.run'"


def _render_playground(request: Request, hub: HubState, admin: Actor, values: dict[str, Any]) -> Response:
    principals = (hub.catalog.principals.get(("agent", name)) for name in list_visible_agents(admin, hub.catalog))
    agents = sorted(
        principal.name for principal in principals if principal and principal.get_valid_key_ids(time.time())
    )
    return render_page(request, "playground", agents=agents, intent_fields=INTENT_FIELDS, **values)


@router.get("/playground")
async def show_playground(
    request: Request, hub: Hub, session: SignedIn, admin: SignedInTeamAdmin, tool: str = "", page: str = ""
) -> Response:
    values: dict[str, Any] | None = {"form": {"tool": tool}}
    if page:
        values = await PageStore(hub.redis, hub.settings.topics.prefix, session).load_page(page)
    expired = {"form": {}, "error": {"message": "That result has expired. A call that ran is under Traces."}}
    return _render_playground(request, hub, admin, values or expired)


@router.post("/playground")
async def submit_playground(
    request: Request, hub: Hub, session: SignedIn, admin: SignedInTeamAdmin, form: Form
) -> Response:
    values: dict[str, Any] = {"form": form}
    try:
        values |= await _explain_and_run(hub, admin, form)
    except ValidationError as error:
        values["error"] = {"message": describe_validation_error(error)}
    except ReachError as error:
        if isinstance(error, Forbidden):
            record_refusal(request, error)
        values["error"] = {"message": error.message}
    if page_id := await PageStore(hub.redis, hub.settings.topics.prefix, session).save_page(values):
        return build_redirect("/console/playground", page=page_id)
    return _render_playground(request, hub, admin, values)


def _build_intent(form: dict[str, str], catalog: Catalog) -> dict[str, Any]:
    intent: dict[str, Any] = {
        name: value for name in ("text", "tool", "purpose", "user") if (value := form.get(name, "").strip())
    }
    if not intent.keys() & {"text", "tool"}:
        raise InvalidInput("Type a sentence, or name a tool.")
    if intent.keys() >= {"text", "tool"}:
        raise InvalidInput(
            "Nothing was called: the form has both a sentence and a tool, and the tool would run whatever the sentence "
            "says. Clear one of them."
        )
    tool_id, separator, version_range = intent.get("tool", "").partition("@")
    if separator:
        # A candidate's key has its service's version, which can differ from the tool's.
        matches = (version for version in catalog.tool_versions.get(tool_id, ()) if version.key == intent["tool"])
        intent |= {"tool": tool_id, "version": next((version.spec.version for version in matches), version_range)}
    return intent | {"params": parse_json_field(form, "params"), "draft": "draft" in form, "ttl_s": RESULT_WAIT_S}


def _list_explained_versions(explanation: dict[str, Any], catalog: Catalog, *, draft: bool) -> list[ToolVersion]:
    """Return the releases' copies of the tool version that `explanation` names, one of which would run."""
    states = ("published", "draft") if draft else ("published",)
    versions = [
        version
        for version in catalog.tool_versions.get(explanation["tool"], ())
        if version.spec.version == explanation["version"] and catalog.releases[version.release_name].state in states
    ]
    return versions[:1] if draft else versions


def _mask_values(catalog: Catalog, intent: dict[str, Any], explanation: dict[str, Any], *others: Any) -> None:
    tool_ids = {intent.get("tool"), explanation.get("tool"), *(other.get("tool") for other in others)} - {None}
    explanation["target"] = {"params": explanation.pop("params", None)}
    calls = [{"call": {"tool": tool_id, "user": intent.get("user"), "asked": intent}} for tool_id in tool_ids or [None]]
    mask_documents([explanation, *others], catalog, context=calls)
    explanation["params"] = explanation.pop("target")["params"]


async def _explain_and_run(hub: HubState, admin: Actor, form: dict[str, str]) -> dict[str, Any]:
    intent, agent, action = _build_intent(form, hub.catalog), form.get("agent", ""), form.get("action")
    explained = await hub.gateway.send_intent(admin, intent | {"explain": True}, RESULT_WAIT_S, as_agent=agent)
    if explained.status != "ok":
        raise InvalidInput(explained.error.message) if explained.error else Unavailable("No router answered in time.")
    explanation, replica_counts = explained.payload, await count_replicas(hub)
    versions = _list_explained_versions(explanation, hub.catalog, draft=intent["draft"])
    would_run = explanation["verdict"] in ("allowed", "awaiting_approval")
    is_write = would_run and not (versions and all(version.spec.effect == "read" for version in versions))
    nonce = form.get("nonce") or secrets.token_hex(8)
    state_token = compute_token(nonce, agent, intent, explanation["verdict"], [version.key for version in versions])
    values: dict[str, Any] = {
        "explanation": explanation,
        "is_draft": any(hub.catalog.releases[version.release_name].state == "draft" for version in versions),
        "has_no_worker": would_run and bool(versions) and not any(replica_counts[v.release_name] for v in versions),
        "confirmation": None,
        "result": None,
    }
    confirmation = Action(reason=form.get("reason"), expected_state=form.get("expected_state", ""))
    reason = {"approval": {"reason": confirmation.reason}}
    if action == "run" and is_write and not values["has_no_worker"]:
        values["confirmation"] = {"nonce": nonce, "state_token": state_token}
    elif action in ("run", "confirm") and not values["has_no_worker"]:
        if action == "confirm":
            check_state_token(confirmation.expected_state, state_token, "The call's version or verdict")
        # A repeated confirmation has the same token, and so the same id.
        intent["id"] = f"console-{state_token}"
        result = await hub.gateway.send_intent(admin, intent, RESULT_WAIT_S, as_agent=agent)
        values["result"] = json_codec.to_json_value(result)
    _mask_values(hub.catalog, intent, explanation, values["result"] or {}, reason)
    if action == "confirm" and values["result"]:
        detail = {"agent": agent, "tool": explanation["tool"], "params": explanation["params"], **reason["approval"]}
        await _record_run(hub, admin, compute_reach_id(agent, intent["id"]), detail, versions)
    return values


async def _record_run(
    hub: HubState, admin: Actor, reach_id: str, detail: dict[str, Any], versions: list[ToolVersion]
) -> None:
    """Write the audit record of the confirmed call `reach_id`, unless a repeat of the confirmation has."""
    async with hub.database.transaction() as connection:
        await connection.execute("select pg_advisory_xact_lock(17, hashtext(%s))", [reach_id])
        if await (await connection.execute(COUNT_RUN_RECORDS, [reach_id])).fetchone() == (0,):
            services = [version.service for version in versions]
            await write_audit_record(
                connection, admin, "playground.run", reach_id, detail, services=services, reach_id=reach_id
            )
