"""The ERP's HTTP API.

It does not deduplicate by `Idempotency-Key`: a request sent twice takes effect twice. It records every effect with its
key, so a caller can look up whether a write happened.
"""

import hmac
import json
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import ValidationError, validate_call

from reach_shop.erp.shop import Record, RequestRejected, Shop

# Each operation is the method of `Shop` with that name.
READS = {
    "lookup_stock": "POST /stock/lookup",
    "get_price": "GET /prices/{sku}",
    "search_products": "GET /products",
    "get_customer": "GET /customers/{customer_id}",
    "get_order": "GET /orders/{order_id}",
    "list_orders": "GET /orders",
    "quote_shipping": "GET /shipping/quote",
    "track_shipment": "GET /shipments/{order_id}",
    "get_return": "GET /returns/{return_id}",
    "list_sales": "GET /sales",
}
WRITES = {
    "create_order": "POST /orders",
    "cancel_order": "POST /orders/{order_id}/cancel",
    "reserve_stock": "POST /stock/reserve",
    "release_stock": "POST /stock/release",
    "charge_payment": "POST /payments",
    "void_payment": "POST /payments/{payment_id}/void",
    "create_refund": "POST /refunds",
    "create_shipment": "POST /shipments",
    "create_return": "POST /returns",
    "set_price": "PUT /prices/{sku}",
    "set_stock": "PUT /stock/{sku}",
}


@dataclass
class AuditLog:
    effects: list[Record] = field(default_factory=list)
    first_results: dict[str, Record] = field(default_factory=dict)
    requests: Counter[str] = field(default_factory=Counter)
    in_flight: int = 0
    peak_concurrency: int = 0

    def record_effect(self, operation: str, key: str | None, params: Record, result: Record) -> None:
        seq = len(self.effects) + 1
        self.effects.append({"seq": seq, "operation": operation, "key": key, "params": params, "result": result})
        if key is not None:
            self.first_results.setdefault(key, result)


def create_app(token: str, issuer: str | None = None) -> web.Application:
    """Return an app with a newly seeded shop, which requires the bearer `token`; /me takes a token from `issuer`.

    A middleware appended to the app runs after the request is authenticated and counted.
    """
    shop, audit = Shop(), AuditLog()

    @web.middleware
    async def authenticate_and_count(request: web.Request, handler: Handler) -> web.StreamResponse:
        authorization = request.headers.get("Authorization", "").encode(errors="replace")
        if request.path not in ("/readyz", "/me") and not hmac.compare_digest(
            authorization, f"Bearer {token}".encode()
        ):
            return _build_response({"error": "The bearer token is missing or wrong."}, 401)
        operation = request.match_info.route.name
        if operation is None:
            return await handler(request)
        audit.requests[operation] += 1
        audit.in_flight += 1
        audit.peak_concurrency = max(audit.peak_concurrency, audit.in_flight)
        try:
            return await handler(request)
        finally:
            audit.in_flight -= 1

    async def list_effects(_: web.Request) -> web.Response:
        return _build_response(audit.effects)

    async def get_effect(request: web.Request) -> web.Response:
        result = audit.first_results.get(request.match_info["key"])
        return (
            _build_response(result)
            if result
            else _build_response({"error": "Nothing took effect under that key."}, 404)
        )

    async def get_totals(_: web.Request) -> web.Response:
        return _build_response(
            {**shop.compute_totals(), "requests": audit.requests, "peak_concurrency": audit.peak_concurrency}
        )

    async def get_readiness(_: web.Request) -> web.Response:
        return _build_response({"ready": True})

    app = web.Application(middlewares=[authenticate_and_count])
    for operation, route in (READS | WRITES).items():
        method, path = route.split()
        handler = _build_handler(operation, validate_call(getattr(shop, operation)), audit)
        app.router.add_route(method, path, handler, name=operation)
    app.router.add_get("/effects", list_effects)
    app.router.add_get("/effects/{key:.+}", get_effect)
    app.router.add_get("/totals", get_totals)
    app.router.add_get("/readyz", get_readiness)
    if issuer:
        from reach_shop.erp.users import build_account_handler  # It needs the `oauth` extra.

        app.router.add_get("/me", build_account_handler(issuer))
    return app


def _build_handler(operation: str, run_operation: Callable[..., Record], audit: AuditLog) -> Handler:
    async def handle_request(request: web.Request) -> web.Response:
        try:
            params = {**request.query, **await _read_body(request), **request.match_info}
            result = dict(
                run_operation(**params)
            )  # Copy the record, so that later updates do not alter the logged effect.
        except RequestRejected as refusal:
            return _build_response({"error": str(refusal)}, refusal.status)
        except ValidationError as error:
            problems = (
                f"{problem['loc'][0] if problem['loc'] else 'request'}: {problem['msg']}" for problem in error.errors()
            )
            return _build_response({"error": "; ".join(problems)}, 400)
        if operation in WRITES:
            audit.record_effect(operation, request.headers.get("Idempotency-Key"), params, result)
        return _build_response(result)

    return handle_request


async def _read_body(request: web.Request) -> Record:
    try:
        body = json.loads(await request.read() or "{}")
    except ValueError:
        body = None
    if not isinstance(body, dict):
        raise RequestRejected(400, "The body must be a JSON object.")
    return body


def _build_response(value: object, status: int = 200) -> web.Response:
    return web.json_response(text=json.dumps(value, default=_encode_json_value), status=status)


def _encode_json_value(value: Decimal | datetime) -> Any:
    return value.isoformat() if isinstance(value, datetime) else float(value)
