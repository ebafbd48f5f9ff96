"""What every confirmation page shares: it returns to the page that linked to it, or shows why its action failed."""

from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

from fastapi import Request
from fastapi.responses import RedirectResponse, Response
from pydantic import ValidationError

from reach.protocol.errors import InvalidInput, describe_validation_error, get_http_status
from reach.services.hub.console.notices import set_notice
from reach.services.hub.console.rendering import HEADERS, render_page


class ActionReport(NamedTuple):
    text: str
    changed: bool
    warnings: tuple[str, ...] = ()


def get_return_path(request: Request, default_path: str) -> str:
    path = request.query_params.get("back", "")
    return path if path.startswith("/console/") and path.isprintable() else default_path


def render_confirmation(request: Request, template: str, default_path: str, **values: Any) -> Response:
    """Render `template`, with the error and the fields of the form if `submit_action` has refused it."""
    form, error = getattr(request.state, "refused_form", ({}, None))
    values |= {"form": form, "back": get_return_path(request, default_path)}
    return render_page(request, template, get_http_status(error) if error else 200, error=error, **values)


async def submit_action(
    request: Request,
    form: dict[str, str],
    default_path: str,
    perform_action: Callable[[], Awaitable[ActionReport]],
    show_confirmation: Callable[[], Awaitable[Response]],
) -> Response:
    """Run `perform_action` and redirect with its report. If it refuses `form`, return `show_confirmation` instead."""
    try:
        if "expected_state" not in form:
            raise InvalidInput("The form has no expected_state, so nothing was done. Check this page, and submit it.")
        report = await perform_action()
    except InvalidInput as error:
        request.state.refused_form = form, error
    except ValidationError as error:
        request.state.refused_form = form, InvalidInput(describe_validation_error(error))
    else:
        response = RedirectResponse(get_return_path(request, default_path), 303, HEADERS)
        repeat = [] if report.changed else ["This request was a repeat, and changed nothing more."]
        tone = "warn" if report.warnings else "good"
        set_notice(request, response, " ".join([report.text, *repeat, *report.warnings]), tone)
        return response
    return await show_confirmation()
