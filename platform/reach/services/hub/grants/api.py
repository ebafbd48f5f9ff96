"""The endpoints with which users and administrators list and revoke grants."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request

from reach.domain.access.authority import Authority, require_authority
from reach.domain.catalog.items import AdminRole
from reach.protocol.errors import NotFound
from reach.protocol.grants import Digest, Text
from reach.protocol.units import Name
from reach.services.hub.state import Hub
from reach.services.hub.user_auth import Caller, UserCaller, authenticate_caller
from reach.storage.grants import administration
from reach.storage.grants.administration import GrantAccess

router = APIRouter(prefix="/v1/grants", tags=["grants"])


def _require_user_or_role(role: AdminRole) -> Any:
    async def check_caller(request: Request) -> Caller:
        caller = await authenticate_caller(request)
        return caller if isinstance(caller, UserCaller) else require_authority(caller, Authority(role, ("connector",)))

    return Depends(check_caller)


def _resolve_access(caller: Caller, role: AdminRole) -> GrantAccess:
    """Return a user's own grants, or those of the services for which an administrator or connector has `role`."""
    if isinstance(caller, UserCaller):
        return GrantAccess(caller.identity.key, None)
    return GrantAccess(None, caller.get_services(role))


@router.get("")
async def list_grants(
    hub: Hub,
    caller: Annotated[Caller, _require_user_or_role("viewer")],
    service: Name | None = None,
    agent: Name | None = None,
    user: Text | None = None,
    after: Digest | None = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> list[dict[str, Any]]:
    """List grants in order of id, without their tokens. `user` is a subject or an e-mail address; `after` is an id."""
    access = _resolve_access(caller, "viewer")
    return await administration.list_grants(
        hub.database, access, service=service, agent=agent, user=user, after=after or "", limit=limit
    )


@router.delete("/{grant_id}")
async def revoke_grant(
    hub: Hub, caller: Annotated[Caller, _require_user_or_role("operator")], grant_id: Digest
) -> dict[str, Any]:
    """Delete a grant's tokens. Its connector drops its copies, and revokes them at the provider."""
    actor = f"user:{caller.identity.email or caller.identity.subject}" if isinstance(caller, UserCaller) else caller
    grant = await administration.revoke_grant(hub.database, _resolve_access(caller, "operator"), grant_id, actor)
    if grant is None:
        raise NotFound(f"There is no grant {grant_id} that you may revoke; see `reach grant list`.")
    return grant
