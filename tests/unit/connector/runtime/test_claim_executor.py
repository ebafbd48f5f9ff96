"""How a worker acts on each reply to a claim, with scripted replies in place of the hub."""

import json
from types import SimpleNamespace

import pytest

from reach.protocol.call import Invocation
from reach.protocol.errors import Unavailable
from reach.protocol.worker import SignedInvocation
from reach_connector import Connector
from reach_connector.files import NO_FILE_STORE
from reach_connector.runtime.claim_executor import ClaimExecutor
from reach_connector.runtime.guarded_service import GuardedService
from reach_connector.runtime.leases import LeaseManager
from reach_connector.runtime.payload_store import PayloadStore
from reach_connector.runtime.sync_client import SyncClient
from reach_connector.runtime.user_tokens import UserTokenService
from reach_connector.runtime.verification import InvocationVerifier
from support.history_events import build_call, build_target

GRANTED, EXPIRED, DROPPED = {"order": "run", "lease_s": 60}, {"order": "run", "lease_s": 0}, {"order": "drop"}
NO_REPLY = None


class ScriptedHub:
    """Answers each claim with the next of `leases`, and appends each claim and report to `events`."""

    def __init__(self, leases, events):
        self.nonces = set()
        self._leases, self._events = iter(leases), events

    async def open_websocket(self, path):
        raise Unavailable("The WebSocket is refused.")

    async def request(self, method, path, body, **options):
        sync_request, leases = json.loads(body), {}
        self._events += [f"report {report['outcome']['status']}" for report in sync_request.get("reports", ())]
        for claim in sync_request.get("claims", ()):
            self._events.append(f"claim {claim['retry']}")
            self.nonces.add(claim["nonce"])
            if (lease := next(self._leases)) is NO_REPLY:
                raise Unavailable("The connection was reset.")
            leases[claim["nonce"]] = lease
        return json.dumps({"leases": leases}).encode()


@pytest.mark.parametrize(
    ("leases", "expected_events"),
    [
        ([], ""),
        ([GRANTED], "claim 0, acknowledge, write, report ok"),
        ([DROPPED], "claim 0, acknowledge"),
        ([NO_REPLY, GRANTED], "claim 0, claim 1, acknowledge, write, report ok"),
        ([EXPIRED, DROPPED], "claim 0, claim 1, acknowledge"),
    ],
)
async def test_write_runs_only_under_a_valid_lease_and_a_started_claim_is_completed(leases, expected_events):
    connector, events = Connector("shop"), []
    connector.tool("order.create", effect="write")(lambda sku: events.append("write"))
    service = connector.service()
    guarded_service = GuardedService(service, "key", NO_FILE_STORE, PayloadStore(None), UserTokenService(service, None))
    guarded_service.slots.resize(1)
    hub = ScriptedHub(leases, events)
    sync = SyncClient(hub, SimpleNamespace(has_passed=True), "worker")
    lease_manager = LeaseManager(sync, guarded_service.service.secrets)
    executor = ClaimExecutor(guarded_service, InvocationVerifier("key", "topic"), sync, lease_manager)
    target = build_target(tool="order.create", effect="write", repeatable=False, timeout_s=30)

    await executor.claim_and_execute(
        SignedInvocation(invocation="", signature=""),
        Invocation(call=build_call("a"), target=target, claim=True),
        on_claimed=lambda: events.append("acknowledge"),
        should_claim=lambda: bool(leases) and not events,
    )

    assert ", ".join(events) == expected_events
    assert len(hub.nonces) <= 1 and guarded_service.slots.in_use == 0
