"""The console's router, its static files and the endpoint for sign-in links."""

from functools import cache
from importlib.resources import files
from typing import Literal

from fastapi import APIRouter
from fastapi.responses import Response

from reach.services.hub.auth import ViewerOrApprover
from reach.services.hub.console import (
    automations,
    budgets,
    catalog,
    catalog_actions,
    history,
    ledger,
    ledger_actions,
    overview,
    playground,
    sign_in,
    undo,
)
from reach.services.hub.console.dependencies import Sessions
from reach.services.hub.console.rendering import HEADERS, build_url
from reach.services.hub.console.sessions import LINK_TTL_S

PAGE_ROUTERS = [
    module.router
    for module in (
        sign_in,
        overview,
        catalog,
        playground,
        history,
        ledger,
        budgets,
        catalog_actions,
        ledger_actions,
        undo,
        automations,
    )
]
router = APIRouter()
for page_router in PAGE_ROUTERS:
    router.include_router(page_router)

MEDIA_TYPES = {
    "console.css": "text/css",
    "icon.svg": "image/svg+xml",
    "console.js": "text/javascript",
    "idiomorph.js": "text/javascript",
}


@router.post("/v1/console/links", tags=["console"], name="new_link")
async def issue_sign_in_link(sessions: Sessions, identity: ViewerOrApprover) -> dict[str, str | int]:
    """Return a path on this hub that signs one browser in with the identity of the request's key."""
    return {"path": build_url("/console/sign-in", link=await sessions.issue_link(identity)), "lasts_s": LINK_TTL_S}


@cache
def _read_static_file(name: str) -> bytes:
    return (files("reach.services.hub.console") / "static" / name).read_bytes()


@router.get("/console/static/{name}", include_in_schema=False)
async def get_static_file(name: Literal["console.css", "icon.svg", "console.js", "idiomorph.js"]) -> Response:
    return Response(
        _read_static_file(name), headers=HEADERS | {"Cache-Control": "max-age=300"}, media_type=MEDIA_TYPES[name]
    )
