"""Template rendering, pagination, redirects and error pages."""

import re
from collections.abc import Callable, Coroutine, Sequence
from functools import cache
from typing import Annotated, Any, NamedTuple
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse, Response
from fastapi.routing import APIRoute
from jinja2 import ChainableUndefined, Environment, PackageLoader, StrictUndefined
from pydantic import ValidationError

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput, ReachError, Unauthenticated, describe_validation_error, get_http_status
from reach.services.hub.console import formats, notices
from reach.services.hub.refusal_log import record_refusal

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; img-src 'self'; script-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
# These are rendered as escape sequences. Otherwise an agent could show an approver one account number while the call
# carries another.
INVISIBLE_CHARACTERS = re.compile(
    "[\x00-\x08\x0b\x0c\x0e-\x1f\x7f\u061c\u200b\u200e\u200f\u202a-\u202e\u2060-\u2069\ud800-\udfff]"
)
PAGE_SIZE = 50
PageNumber = Annotated[int, Query(ge=1, le=10_000)]


class RowPage(NamedTuple):
    rows: Sequence[Any]
    number: int
    has_more: bool


def compute_row_limit(page_number: int) -> int:
    """Return how many rows to fetch to fill page `page_number` and detect a next page."""
    return page_number * PAGE_SIZE + 1


def select_page[Row](
    rows: Sequence[Row], page_number: int, describe_row: Callable[[Row], Any] = lambda row: row
) -> RowPage:
    end = page_number * PAGE_SIZE
    return RowPage([describe_row(row) for row in rows[end - PAGE_SIZE : end]], page_number, len(rows) > end)


def build_url(path: str, /, **query: Any) -> str:
    parameters = {name: value for name, value in query.items() if value}
    return f"{path}?{urlencode(parameters, errors='replace')}" if parameters else path


class _ChainableStrictUndefined(ChainableUndefined, StrictUndefined):
    """Raises on any use of an undefined name. A template marks an optional value as `a.b.c|default`."""


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("reach.services.hub.console"),
        autoescape=True,
        undefined=_ChainableStrictUndefined,
        finalize=lambda value: "" if value is None else value,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= formats.FILTERS
    environment.globals["url"] = build_url
    return environment


def render_page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    query = dict(request.query_params)
    notice = notices.read_notice(request)

    def build_current_url(**changes: Any) -> str:
        return build_url(request.url.path, **(query | changes))

    session = getattr(request.state, "session", None)
    html = (
        _get_environment()
        .get_template(f"{template}.html")
        .render(values, session=session, notice=notice, current_url=build_current_url)
    )
    response = HTMLResponse(INVISIBLE_CHARACTERS.sub(lambda match: f"\\u{ord(match[0]):04x}", html), status, HEADERS)
    if notice:
        response.delete_cookie(notices.COOKIE_NAME)
    return response


def build_redirect(path: str, /, **query: Any) -> Response:
    return RedirectResponse(build_url(path, **query), 303, HEADERS)


def parse_json_field(form: dict[str, str], name: str) -> Any:
    try:
        return json_codec.decode(form.get(name, "").strip() or "null")
    except ValueError as error:
        raise InvalidInput(f"The {name} field is not JSON: {error}.") from None


def _handle_error(request: Request, error: ReachError) -> Response:
    if isinstance(error, Unauthenticated):
        should_return = request.method == "GET" and request.url.path != "/"
        return build_redirect(
            "/console/sign-in", next=should_return and build_url(request.url.path, **request.query_params)
        )
    record_refusal(request, error)
    return render_page(request, "error", get_http_status(error), error=error)


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_page_request(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestValidationError as error:
                message = "; ".join(f"{detail['loc'][-1]}: {detail['msg']}" for detail in error.errors())
                return _handle_error(request, InvalidInput(message))
            except ValidationError as error:
                return _handle_error(request, InvalidInput(describe_validation_error(error)))
            except ReachError as error:
                return _handle_error(request, error)

        return handle_page_request


def create_page_router(prefix: str = "/console") -> APIRouter:
    return APIRouter(prefix=prefix, route_class=_PageRoute, include_in_schema=False)
