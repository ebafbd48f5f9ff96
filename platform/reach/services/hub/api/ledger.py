"""Endpoints for approvals, jobs, plans and unknown writes. An entry's `id` is its reach_id or its intent's id."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import Field

from reach.domain.access.actor import Actor
from reach.domain.access.authority import Authority, require_authority, require_entry_access
from reach.domain.access.scope import resolve_scope
from reach.domain.ledger.entry import Entry
from reach.protocol import limits
from reach.protocol.errors import InvalidInput, NotFound
from reach.protocol.units import Name
from reach.services.hub.api.actions import Action
from reach.services.hub.auth import Operator, ViewerOrAgent, ViewerOrApprover, list_visible_agents, require
from reach.services.hub.request_bodies import BoundedRoute
from reach.services.hub.state import Hub, HubState
from reach.storage.ledger import queries
from reach.storage.ledger.decisions import find_earlier_decisions
from reach.storage.ledger.ledger import ActionResult
from reach.storage.ledger.operator_actions import check_approver
from reach.storage.ledger.transaction import AuditRecord
from reach.storage.ledger.views import describe_entries

router = APIRouter(tags=["ledger"], route_class=BoundedRoute)
Limit = Annotated[int, Query(ge=1, le=10_000)]
After = Annotated[str | None, Query(description="The reach_id of the last entry of the previous page.")]


class EntryAction(Action):
    id: str


class ApprovalDecision(EntryAction):
    approved: bool


class Settlement(EntryAction):
    happened: bool
    payload: Any = Field(default=None, description="What the write returned. A compensation may need it.")


class PlanRepair(EntryAction):
    step: str | None = None


async def _describe_entry(hub: HubState, entry: Entry) -> dict[str, Any]:
    return (await describe_entries([entry], hub.database, hub.catalog))[0]


async def _describe_action(hub: HubState, result: ActionResult) -> dict[str, Any]:
    return await _describe_entry(hub, result.entry) | {"changed": result.changed}


async def find_visible_entry(hub: HubState, actor: Actor, name: str) -> Entry:
    """Return the entry whose reach_id or id is `name`. Raise NotFound unless it is in the scope of `actor`."""
    agents, scope = list_visible_agents(actor, hub.catalog), resolve_scope(actor, hub.catalog)
    return await queries.find_entry(hub.database, name, agents, scope=scope)


async def _find_reach_id(hub: HubState, actor: Actor, request: EntryAction) -> str:
    """Return the reach_id of the entry that `request` names. Raise Forbidden unless `actor` may operate it."""
    try:
        entry = await find_visible_entry(hub, actor, request.id)
    except NotFound:
        # An action on another team's entry is refused, not reported as missing, so that the audit log records it.
        foreign = await queries.fetch_entries(hub.database, [request.id.replace("\0", "")])
        if actor.kind == "agent" or actor.get_services() is None or not foreign:
            raise
        entry = foreign[0]
    require_entry_access(actor, "operator", entry)
    return entry.call.reach_id


def _build_audit_record(identity: Actor, action: str, request: EntryAction) -> AuditRecord:
    payload = {"payload": request.payload} if isinstance(request, Settlement) else {}
    return AuditRecord(identity, action, request.model_dump(exclude={"id", "payload"}) | payload)


async def _describe_page(
    hub: HubState, entries: list[Entry], limit: int, request: Request, response: Response
) -> list[dict[str, Any]]:
    """Return the first `limit` of `entries`, and link to the next page if there are more."""
    if len(entries) > limit:
        url = request.url.include_query_params(after=entries[limit - 1].call.reach_id)
        response.headers["Link"] = f'<?{url.query}>; rel="next"'
    return await describe_entries(entries[:limit], hub.database, hub.catalog)


@router.get("/v1/ledger")
async def list_entries(
    request: Request,
    response: Response,
    hub: Hub,
    identity: ViewerOrAgent,
    kind: Literal["call", "job", "plan"] | None = None,
    status: Name | None = None,
    agent: Name | None = None,
    limit: Limit = 50,
    after: After = None,
) -> list[dict[str, Any]]:
    """List ledger entries, newest first. The `Link` header has the next page, if there is one."""
    agent = identity.name if identity.kind == "agent" else agent
    entries = await queries.list_entries(
        hub.database,
        limit + 1,
        after,
        kind=kind,
        status=status,
        agent=agent,
        scope=resolve_scope(identity, hub.catalog),
    )
    return await _describe_page(hub, entries, limit, request, response)


@router.get("/v1/ledger/entry")
async def show_entry(hub: Hub, identity: ViewerOrAgent, id: str) -> dict[str, Any]:
    return await _describe_entry(hub, await find_visible_entry(hub, identity, id))


async def find_approvals(hub: HubState, identity: Actor, limit: int, after: str | None = None) -> list[Entry]:
    """Return the entries that await approval, and that `identity` may decide or has in its scope."""
    scope = resolve_scope(identity, hub.catalog)
    roles = sorted(identity.approver_roles) if identity.kind == "approver" else None

    def is_listed(entry: Entry) -> bool:
        return queries.is_in_scope(entry, scope) or check_approver(identity, entry) is None

    return await queries.list_approvals(hub.database, limit, after, roles, is_listed)


async def add_earlier_decisions(
    hub: HubState, entries: Sequence[Entry], views: Sequence[dict[str, Any]]
) -> list[dict[str, Any]]:
    """Return `views`, the descriptions of `entries`, each with the decisions about identical calls."""
    decisions = await find_earlier_decisions(hub.database, entries, hub.signer.keyring.platform_key)
    return [view | {"earlier_decisions": earlier} for view, earlier in zip(views, decisions, strict=True)]


@router.get("/v1/approvals")
async def list_approvals(
    request: Request, response: Response, hub: Hub, identity: ViewerOrApprover, limit: Limit = 200, after: After = None
) -> list[dict[str, Any]]:
    """List the calls that this approver may decide, newest first. The `Link` header has the next page, if any."""
    entries = await find_approvals(hub, identity, limit + 1, after)
    views = await _describe_page(hub, entries, limit, request, response)
    return await add_earlier_decisions(hub, entries[:limit], views)


@router.post("/v1/approvals")
async def decide_approval(
    hub: Hub, identity: Annotated[Actor, require(None, "approver")], decision: ApprovalDecision
) -> dict[str, Any]:
    """Approve or reject a call that awaits approval."""
    require_authority(identity, Authority(None, ("approver",)))  # The console calls this for anyone who is signed in.
    agents = list_visible_agents(identity, hub.catalog)
    reach_id = (await queries.find_entry(hub.database, decision.id, agents, scope=None)).call.reach_id
    audit = _build_audit_record(identity, "approve" if decision.approved else "reject", decision)
    get_approver = partial(hub.authenticator.refresh_actor, identity)
    result = await hub.ledger.decide_approval(reach_id, audit, get_approver, decision.approved, decision.reason)
    return await _describe_action(hub, result)


@router.post("/v1/ledger/cancel", name="cancel")
async def cancel_entry(
    hub: Hub, identity: Annotated[Actor, require("operator", "agent")], cancellation: EntryAction
) -> dict[str, Any]:
    """Cancel a call that has not started, a running job, or a plan."""
    reach_id, audit = (
        await _find_reach_id(hub, identity, cancellation),
        _build_audit_record(identity, "cancel", cancellation),
    )
    return await _describe_action(hub, await hub.ledger.cancel_entry(reach_id, audit))


@router.post("/v1/ledger/settle", name="settle")
async def settle_write(hub: Hub, admin: Operator, settlement: Settlement) -> dict[str, Any]:
    """Record whether a write with the outcome `unknown` happened."""
    if limits.exceeds_depth(settlement.payload, limits.PAYLOAD_NESTING):
        raise InvalidInput(f"payload nests deeper than the limit of {limits.PAYLOAD_NESTING} levels.")
    reach_id, audit = await _find_reach_id(hub, admin, settlement), _build_audit_record(admin, "settle", settlement)
    result = await hub.ledger.settle_write(reach_id, audit, settlement.happened, settlement.payload)
    return await _describe_action(hub, result)


@router.post("/v1/plans/{action}", name="mend_plan")
async def repair_plan(
    hub: Hub, admin: Operator, action: Literal["retry", "resolve"], repair: PlanRepair
) -> dict[str, Any]:
    """Retry a plan's failed compensations, or record that its flagged steps were resolved manually."""
    reach_id, audit = await _find_reach_id(hub, admin, repair), _build_audit_record(admin, f"plan.{action}", repair)
    result = await hub.ledger.repair_plan(reach_id, audit, repair.step, retry=action == "retry")
    return await _describe_action(hub, result)
