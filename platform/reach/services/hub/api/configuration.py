"""Endpoints that export the catalog's configuration, and make the catalog match configuration files."""

import asyncio
import time
from contextlib import suppress
from typing import Any

from fastapi import APIRouter, Request
from pydantic import Field, ValidationError

from reach.domain.access.actor import Actor
from reach.domain.access.authority import Authority, require_authority
from reach.domain.catalog.items import CatalogChanges, Principal
from reach.domain.catalog.state import Catalog
from reach.domain.configuration.files import parse_files
from reach.domain.configuration.reconciliation import reconcile_catalog
from reach.domain.configuration.sections import ApplyOptions, export_configuration
from reach.protocol import limits
from reach.protocol.errors import Conflict, InvalidInput, Unavailable, describe_validation_error
from reach.protocol.intent import StrictModel
from reach.services.hub.api.principals import finish_removal
from reach.services.hub.auth import PlatformViewer
from reach.services.hub.request_bodies import BoundedRoute, read_body
from reach.services.hub.state import Hub, HubState
from reach.storage.migrations.migrate import ensure_topics, list_principal_topics

router = APIRouter(prefix="/v1/configuration", tags=["configuration"], route_class=BoundedRoute)
CHANGED_MESSAGE = "The catalog or the files changed since the diff was made, so nothing was applied. Review a new diff."


class ApplyRequest(StrictModel):
    files: dict[str, str] = Field(description="The text of each file, by its name.")
    source: str = Field(default="files", max_length=1000, description="The subject of the audit record.")
    dry_run: bool = False
    expect: str | None = Field(default=None, description="The digest of an earlier dry run, which must still hold.")
    prune: bool = False
    allow_mass_removal: bool = False
    allow_unmatched: bool = False
    restore: bool = False
    issue_keys: bool = Field(default=False, description="Return a key for each new principal, which else has none.")


# The body is read by the endpoint, because it may exceed the limit of other requests.
BODY_SCHEMA = {"required": True, "content": {"application/json": {"schema": ApplyRequest.model_json_schema()}}}


async def _copy_current_catalog(hub: HubState) -> Catalog:
    await hub.follower.catch_up()
    hub.follower.check_readable()  # An unreadable item would be missing from an export, and escape pruning.
    return hub.catalog.copy()


@router.get("")
async def get_configuration(hub: Hub, _: PlatformViewer) -> dict[str, Any]:
    """Return the content of a file that describes the catalog's configuration. It has no secret."""
    return await asyncio.to_thread(export_configuration, await _copy_current_catalog(hub))


@router.post("", openapi_extra={"requestBody": BODY_SCHEMA})
async def apply_configuration(request: Request, hub: Hub, actor: PlatformViewer) -> dict[str, Any]:
    """Make the catalog match the files in one change, and return the diff. A viewer may only make a dry run."""
    try:
        body = ApplyRequest.model_validate_json(await read_body(request, limits.CONFIGURATION_BYTES))
    except ValidationError as error:
        raise InvalidInput(describe_validation_error(error)) from None
    if not body.dry_run:
        require_authority(actor, Authority("admin", platform_wide=True))
    flags = body.model_dump(include={"prune", "allow_mass_removal", "allow_unmatched", "restore"})
    key_id = hub.signer.keyring.generate_key_id() if body.issue_keys else None
    options = ApplyOptions(now=time.time(), key_id=key_id, **flags)
    declarations = await asyncio.to_thread(parse_files, body.files)
    previous = await _copy_current_catalog(hub)
    planned = await asyncio.to_thread(reconcile_catalog, previous, declarations, options)
    if body.expect not in (None, planned.digest):
        raise Conflict(CHANGED_MESSAGE, code="catalog_changed")
    reply = {"applied": False, "digest": planned.digest, "diff": planned.diff, "undeclared": planned.undeclared}
    if body.dry_run or not planned.diff:
        return reply

    principals = [item for item in planned.changes.values() if isinstance(item, Principal)]
    added = [item for item in principals if (item.kind, item.name) not in previous.principals]
    if topics := [topic for item in added for topic in list_principal_topics(hub.settings, item.kind, item.name)]:
        await ensure_topics(hub.settings, topics)
    removed = [key.split("/")[1:] for key, item in planned.changes.items() if key.startswith("principal/") and not item]
    kafka_keys = {(kind, name): hub.kafka_users.list_keys(kind, name) for kind, name in removed}

    def propose_changes(catalog: Catalog) -> CatalogChanges:
        if catalog.revision == previous.revision:
            return planned.changes
        # Keys may have been rotated or revoked meanwhile, which the digest does not cover.
        current = reconcile_catalog(catalog, declarations, options)
        if current.digest != planned.digest:
            raise Conflict(CHANGED_MESSAGE, code="catalog_changed")
        return current.changes

    await hub.store.commit_changes(actor, "configuration.apply", body.source, propose_changes)
    return reply | {
        "applied": True,
        "removed": [await _finish_removal(hub, actor, *principal, keys) for principal, keys in kafka_keys.items()],
        "added": await _describe_added_principals(hub, added, key_id),
    }


async def _finish_removal(hub: HubState, actor: Actor, kind: str, name: str, kafka_keys: list[str]) -> dict[str, Any]:
    try:
        details = await finish_removal(hub, actor, kind, name, kafka_keys)
    except Unavailable as error:  # The response must still be sent, because it has the only copy of the new keys.
        details = {"notes": [error.message]}
    return {"kind": kind, "name": name, **details}


async def _describe_added_principals(hub: HubState, added: list[Principal], key_id: str | None) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = [{"kind": item.kind, "name": item.name} for item in added]
    if key_id is None:
        return rows
    with suppress(Unavailable):  # The hub keeps trying.
        await hub.kafka_users.sync_users()
    for row in rows:
        row["key"] = hub.signer.keyring.get_key(row["kind"], row["name"], key_id)
        if not hub.settings.kafka_admin:
            row |= await hub.kafka_users.handle_issued_key(row["key"])
    return rows
