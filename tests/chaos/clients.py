"""The agent that sends the workload and records the history, and the approver that decides its approvals."""

import json
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.client import HTTPException
from itertools import cycle

from chaos import workload
from chaos.kafka import RETRYING_PRODUCER_CONFIG
from reach.protocol.intent import compute_reach_id
from support.platform import send_http_request
from support.raw_kafka import RawAgent

DUPLICATE_PROBABILITY = 0.04
HTTP_TIMEOUT_S = 5  # A half-open connection never answers.


@dataclass
class ClientHistory:
    """Everything that the clients sent and received."""

    agent: str
    sent: dict = field(default_factory=dict)  # By id: (kind, fields).
    unacknowledged: int = 0
    duplicates: int = 0
    results: list = field(default_factory=list)  # Every final one, except for reads.
    reads: dict = field(default_factory=dict)  # By id: each (status, sku) received.
    approved: set = field(default_factory=set)  # The reach_ids that the approver approved.
    dead_letters: list = field(default_factory=list)
    revoked_agents: list = field(default_factory=list)
    payments: list = field(default_factory=list)  # Those of the HTTP and MCP clients.
    revoked_writes: dict = field(default_factory=dict)  # By reach_id: (revocation method, final status).


class WorkloadAgent(RawAgent):
    def __init__(self, shop, rng):
        super().__init__(shop.platform, shop.agent, shop.agent_key, **RETRYING_PRODUCER_CONFIG)
        self.history = ClientHistory(shop.agent)
        self.open_calls = {}  # The ids without an outcome, oldest first, with their sequence numbers.
        self.results_read = 0
        self._shop = shop
        self._rng = rng

    def send_workload(self, count):
        weights = [kind.weight for kind in workload.KINDS.values()]
        for kind in self._rng.choices(list(workload.KINDS), weights, k=count):
            self.send_new_call(kind)
            if self._rng.random() < DUPLICATE_PROBABILITY:
                # Pick an intent recent enough to race with its first copy, or one from any time in the run.
                newest = len(self.history.sent) - 1
                self.history.duplicates += 1
                self._send_call(f"call-{newest - self._rng.randint(0, self._rng.choice((min(newest, 3), newest)))}")

    def send_new_call(self, kind):
        number = len(self.history.sent)
        self.history.sent[call_id := f"call-{number}"] = kind, workload.build_intent_fields(kind, self._shop, self._rng)
        self.open_calls[call_id] = number
        if erp_fault := workload.KINDS[kind].erp_fault:
            key = compute_reach_id(self.name, call_id) + (".pay" if kind.endswith("plan") else "")
            self._shop.erp.injected_faults[key] = erp_fault
        self._send_call(call_id)

    def _send_call(self, call_id):
        value = self.encode_intent(call_id, **self.history.sent[call_id][1])
        headers = [("reach-signature", self.compute_signature(value))]
        self.history.unacknowledged += 1
        # Use a random partition, so that two copies of an intent can reach different routers.
        key = str(self._rng.random())
        self.producer.produce(self.topic, value, key, on_delivery=self._handle_delivery, headers=headers)

    def _handle_delivery(self, error, _):
        self.history.unacknowledged -= error is None

    def is_answered_up_to(self, number):
        return next(iter(self.open_calls.values()), number) >= number

    def poll_results(self):
        """Process the results that have arrived, blocking briefly if there are none."""
        self.producer.poll(0)
        for result, record in self.results.poll_records(5000):
            self.results_read = record.offset() + 1
            if result["final"] and (sent := self.history.sent.get(result["id"])):
                self.open_calls.pop(result["id"], None)
                if sent[0].endswith("read"):
                    answer = result["status"], result.get("payload", {}).get("sku")
                    self.history.reads.setdefault(result["id"], set()).add(answer)
                else:
                    self.history.results.append(result)


class ApproverThread(threading.Thread):
    """Decides pending approvals through alternating hubs, and retries requests that a fault interrupts."""

    def __init__(self, cluster, history, detector):
        super().__init__(daemon=True)
        self._hubs = cycle(cluster.hub_urls)
        self._key = cluster.platform.call_api("POST", "/v1/principals", {"kind": "approver", "name": "lead"})["key"]
        self._history = history
        self._detector = detector
        self._is_running = True

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self._is_running = False

    def run(self):
        while self._is_running:
            with suppress(OSError, HTTPException):
                self._decide_approvals(f"{next(self._hubs)}/v1/approvals")
            time.sleep(0.5)

    def _decide_approvals(self, url):
        status, body = send_http_request("GET", url, self._key, timeout_s=HTTP_TIMEOUT_S, limit=500)
        self._detector.search_content("/v1/approvals", body)
        for request in json.loads(body) if status == 200 else ():
            if (customer := request["params"]["customer_id"]) in (workload.APPROVED, workload.REJECTED):
                if customer == workload.APPROVED:
                    self._history.approved.add(request["reach_id"])
                decision = {"id": request["reach_id"], "approved": customer == workload.APPROVED}
                send_http_request("POST", url, self._key, decision, HTTP_TIMEOUT_S)
