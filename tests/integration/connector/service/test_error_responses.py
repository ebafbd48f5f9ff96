"""The reasons and invalid fields in the error responses of common frameworks."""

import pytest
from aiohttp import web

from reach_connector import ToolError
from support.connector_manifests import build_manifest_service, call_once

ERROR_SHAPES = {
    "fastapi": {"detail": [{"loc": ["query", "qty"], "msg": "Too low"}]},
    "rfc9457": {"title": "Not valid", "errors": [{"pointer": "#/qty", "detail": "Too low"}]},
    "rfc7807": {"title": "Not valid", "invalid-params": [{"name": "qty", "reason": "Too low"}]},
    "django": {"qty": ["Too low"]},
    "aspnet": {"title": "Not valid", "status": 400, "errors": {"qty": ["Too low"]}},
    "jsonapi": {"errors": [{"source": {"pointer": "/data/attributes/qty"}, "detail": "Too low"}]},
    "spring": {"error": "Not valid", "path": "/x", "errors": [{"field": "qty", "defaultMessage": "Too low"}]},
    "stripe": {"error": {"param": "qty", "message": "Too low"}},
    "google": {
        "error": {
            "message": "Not valid",
            "details": [{"fieldViolations": [{"field": "qty", "description": "Too low"}]}],
        }
    },
    "paypal": {"name": "INVALID", "message": "Not valid", "details": [{"field": "/qty", "description": "Too low"}]},
    "kubernetes": {
        "message": "Not valid",
        "details": {"name": "a", "causes": [{"field": "qty", "message": "Too low"}]},
    },
    "zod": {"issues": [{"path": ["qty"], "message": "Too low"}]},
}


@pytest.mark.parametrize("shape", ERROR_SHAPES)
async def test_error_names_its_invalid_fields(http_server, tmp_path, shape):
    http_server.respond = lambda _: web.json_response(
        ERROR_SHAPES[shape], status=422, content_type="application/problem+json"
    )
    tool = {"method": "POST", "endpoint": "/x", "parameters": [{"name": "quantity", "as": "qty"}]}
    with pytest.raises(ToolError) as raised:
        await call_once(build_manifest_service(tmp_path, http_server.address, tool), {"quantity": 0})
    general_message = "Not valid; " * ("Not valid" in str(ERROR_SHAPES[shape]))
    assert raised.value.message == f"The backend answered 422: {general_message}qty: Too low"
    assert raised.value.fields == {"quantity": "Too low"}


@pytest.mark.parametrize(
    ("body", "reason", "fields"),
    [
        ({"lines": [{}, {"sku": ["Unknown.", "Too long."]}]}, "lines.1.sku: Unknown. Too long.", ["lines.1.sku"]),
        ({"errors": ["Out of stock", "Closed"]}, "Out of stock; Closed", []),
        ({"error": "Bad Request", "path": "/x"}, "Bad Request", []),
        ({"errors": [{"message": "Closed"}, {"field": "qty", "code": "missing"}]}, "Closed; qty: missing", ["qty"]),
    ],
)
async def test_an_error_keeps_every_reason_and_invents_no_field(http_server, tmp_path, body, reason, fields):
    http_server.respond = lambda _: web.json_response(body, status=400)
    with pytest.raises(ToolError) as raised:
        await call_once(build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x", "reply": "binary"}))
    assert (raised.value.message, list(raised.value.fields or ())) == (f"The backend answered 400: {reason}", fields)
