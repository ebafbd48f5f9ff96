"""Revokes a permission while writes that it allowed are waiting in the connectors' topic."""

from contextlib import suppress
from http.client import HTTPException
from itertools import cycle
from json import loads

from chaos.clients import HTTP_TIMEOUT_S
from chaos.kafka import wait_for_kafka
from support.platform import create_unique_name, send_http_request
from support.waiting import wait_until

REVOCATION_METHODS = ("deny", "disallow", "revoke", "disable")
BACKLOG_SIZE = 10
TIMEOUT_S = 180


def _has_ended(entry):
    return entry["status"] not in ("queued", "running")


class PermissionRevoker:
    def __init__(self, cluster, history):
        self._history = history
        self._cluster = cluster
        self._hubs = cycle(cluster.hub_urls)
        self._tool = cluster.shop("refund.create")  # The workload does not use it, so it can be disabled.

    def revoke_under_backlog(self, method):
        cluster, name = self._cluster, create_unique_name("revoked")
        self._request_with_retry("POST", "/v1/principals", {"kind": "agent", "name": name}, accept=(200, 409))
        key = self._request_with_retry("POST", f"/v1/principals/{name}/rotate", {})["key"]
        rule = f"agent:{name};tool:{self._tool};approval:none"
        self._request_with_retry("POST", "/v1/policy", {"rule": rule})
        connectors = cluster.get_workers("connector")
        for connector in connectors:
            connector.pause()
        try:
            reach_ids = [self._send_write(key, number) for number in range(BACKLOG_SIZE)]
            self._wait_until_routed()
            if method == "deny":
                self._request_with_retry("POST", "/v1/policy", {"rule": f"agent:{name};tool:{self._tool};effect:deny"})
            elif method == "disallow":
                self._request_with_retry("POST", "/v1/policy/remove", {"rule": rule}, accept=(200, 404))
            elif method == "revoke":
                self._history.revoked_agents.append(name)
                self._request_with_retry("POST", f"/v1/principals/{name}/revoke", {})
            else:
                self._request_with_retry("POST", f"/v1/tools/{self._tool}/disable")
        finally:
            for connector in connectors:
                connector.resume()
        for reach_id in reach_ids:
            entry = self._request_with_retry("GET", f"/v1/ledger/entry?id={reach_id}", until=_has_ended)
            self._history.revoked_writes[reach_id] = method, entry["status"]
        if method == "disable":
            self._request_with_retry("POST", f"/v1/tools/{self._tool}/disable?undo=true")

    def _send_write(self, key, number):
        intent = {"id": f"refund-{number}", "tool": self._tool, "params": {"order_id": "SO-1001", "amount": 1}}
        return self._request_with_retry("POST", "/v1/intents?wait=0", intent, key, accept=(200, 202))["reach_id"]

    def _wait_until_routed(self):
        kafka, topics = self._cluster.kafka, self._cluster.platform.topics
        end_offsets = wait_for_kafka(lambda: kafka.get_end_offsets([topics.intents]))

        def is_routed():
            committed = kafka.get_committed_offsets(topics.get_group_id("router"), [topics.intents])
            return all(max(committed[partition], 0) >= end for partition, end in end_offsets.items())

        wait_for_kafka(is_routed)

    def _request_with_retry(self, method, path, body=None, key=None, accept=(200,), until=lambda reply: True):
        """Retry on alternating hubs until the status is in `accept` and `until(reply)` holds. Return the reply."""
        key = key or self._cluster.platform.env["REACH_ADMIN_KEY"]
        responses = []

        def try_request():
            with suppress(OSError, HTTPException):
                status, content = send_http_request(method, next(self._hubs) + path, key, body, HTTP_TIMEOUT_S)
                responses.append((status, content))
                return status in accept and until(loads(content))

        wait_until(try_request, TIMEOUT_S, 0.2, describe=lambda: f"{method} {path} returned {responses[-1:]}")
        return loads(responses[-1][1])
