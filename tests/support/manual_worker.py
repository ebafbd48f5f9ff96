"""Lets a test send a connector worker's requests to the hub."""

import json
from contextlib import closing

from support.platform import send_http_request
from support.raw_kafka import RawTopicReader


def sync_worker(service, **items):
    return service.platform.call_api("POST", "/connector/sync", {"worker": "test", **items}, service.key)


def sync_raw_text(service, text):
    """Send `text`, which may be invalid, as the fields of a batch. Return the HTTP status and the reply."""
    body = f'{{"worker": "test", {text}}}'.encode()
    status, content = send_http_request("POST", f"{service.platform.url}/connector/sync", service.key, body)
    return status, json.loads(content)


def claim_ticket(service, ticket, nonce, **fields):
    return sync_worker(service, claims=[{"ticket": ticket, "nonce": nonce, **fields}])["leases"][nonce]["order"]


def read_ticket(service, reach_id):
    """Return the ticket of a recent invocation on the service's topic."""
    platform = service.platform
    with closing(
        RawTopicReader(platform.env["REACH_KAFKA"], platform.topics.get_invocations_topic(service.name), 4)
    ) as reader:
        _, record = reader.wait_for_record(lambda invocation: invocation["call"]["reach_id"] == reach_id)
    return {"invocation": record.value().decode(), "signature": dict(record.headers())["reach-signature"].decode()}


def fetch_job_tickets(service, **query):
    """Return the ticket of each queued job, by reach_id."""
    work = service.platform.call_api("GET", "/connector/work", key=service.key, version="1.0.0", jobs=100, **query)
    return {json.loads(ticket["invocation"])["call"]["reach_id"]: ticket for ticket in work["jobs"]}
