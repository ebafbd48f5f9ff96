"""The notice that reports an action's result on the next page. A cookie carries it, so that it appears only once."""

import base64
import time
from hmac import compare_digest
from typing import NamedTuple

from fastapi import Request
from fastapi.responses import Response

from reach.protocol import json_codec
from reach.protocol.keys import compute_mac

COOKIE_NAME = "reach_notice"
COOKIE_TTL_S = 30
MAX_NOTICE_CHARS = 600


class Notice(NamedTuple):
    text: str
    tone: str
    at: float


def _sign_notice(request: Request, encoded: str) -> str:
    """Another port of the host can set this cookie, and must not be able to put text on a page."""
    return compute_mac(request.state.session.form_token, f"notice\n{encoded}".encode())[:32]


def set_notice(request: Request, response: Response, text: str, tone: str) -> None:
    encoded = base64.urlsafe_b64encode(json_codec.encode([text[:MAX_NOTICE_CHARS], tone, time.time()])).decode()
    value = f"{encoded}.{_sign_notice(request, encoded)}"
    response.set_cookie(COOKIE_NAME, value, max_age=COOKIE_TTL_S, httponly=True, samesite="lax")


def read_notice(request: Request) -> Notice | None:
    """Return the pending notice of the session. A background refresh, perhaps of another tab, gets none."""
    encoded, _, signature = request.cookies.get(COOKIE_NAME, "").partition(".")
    if not (signature and hasattr(request.state, "session")) or "reach-refresh" in request.headers:
        return None
    if not compare_digest(signature.encode(), _sign_notice(request, encoded).encode()):
        return None
    return Notice(*json_codec.decode(base64.urlsafe_b64decode(encoded)))
