"""The shop's ERP with realistic backend faults, and a log of the compensations that it receives."""

import asyncio

from aiohttp import web

from support.service_fixtures import ErpServer

LOGIN_PAGE = "<!doctype html><title>Sign in</title><form method=post><input type=password name=password></form>"

RECORD_FIELD_BY_COMPENSATION = {"release_stock": "hold_id", "void_payment": "payment_id", "cancel_order": "order_id"}


class FaultyErp(ErpServer):
    def __init__(self, late_commit_s):
        super().__init__()
        self.injected_faults = {}  # By idempotency key.
        self.release_faults = {}  # By hold_id: one fault for each of the next requests to release it.
        self.compensation_requests = []  # (operation, id of the record), for each that no fault has refused.
        self.late_commits = set()
        self._late_commit_s = late_commit_s
        self._runner.app.middlewares.insert(1, self._inject_chaos_fault)  # After the authentication.

    @web.middleware
    async def _inject_chaos_fault(self, request, handler):
        fault, operation = (
            self.injected_faults.get(request.headers.get("Idempotency-Key")),
            request.match_info.route.name,
        )
        if record_field := RECORD_FIELD_BY_COMPENSATION.get(operation):
            record_id = request.match_info.get(record_field) or (await request.json())[record_field]
            if self.release_faults.get(record_id):
                fault = self.release_faults[record_id].pop(0)
            if fault != "refusal":
                self.compensation_requests.append((operation, record_id))
        match fault:
            case "refusal":
                return web.json_response({"error": f"{record_id} is locked."}, status=409)
            case "late commit":
                await request.read()
                task = asyncio.create_task(self._commit_later(request, handler))
                self.late_commits.add(task)
                task.add_done_callback(self.late_commits.discard)
                return web.Response(status=504, text="upstream timed out")
            case "commit then error":
                await handler(request)
                # Backends quote their input in errors.
                return web.json_response({"error": f"No receipt for {request.headers.get('Card')}"}, status=500)
            case "login page":
                return web.Response(text=LOGIN_PAGE, content_type="text/html")
            case "login redirect":
                return web.Response(status=303, headers={"Location": "/sign-in"})
            case "dropped reply":
                reply = await handler(request)
                request.transport.abort()
                return reply
        return await handler(request)

    async def _commit_later(self, request, handler):
        await asyncio.sleep(self._late_commit_s)
        await handler(request)
