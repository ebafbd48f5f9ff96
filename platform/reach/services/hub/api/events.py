"""Endpoints that receive webhooks, and that deliver events to subscribed agents."""

import asyncio
import os
import time
from typing import Any, Literal

from fastapi import APIRouter, Request, Response

from reach.domain.automation.signatures import answer_challenge, read_secrets, verify_request
from reach.domain.automation.triggers import StoredTrigger, build_event
from reach.domain.catalog.automations import is_plain_read
from reach.kafka.publisher import Undeliverable
from reach.protocol import limits
from reach.protocol.errors import NotFound, Unavailable
from reach.protocol.events import EventLease, EventReply, EventRequest
from reach.protocol.units import Name
from reach.services.hub.auth import Agent, authorize_request
from reach.services.hub.request_bodies import BoundedRoute, read_body
from reach.services.hub.responses import build_json_response
from reach.services.hub.state import Hub
from reach.storage.automation.events import sign_event_record

router = APIRouter(tags=["events"], route_class=BoundedRoute)
PUBLISH_TIMEOUT_S = 5.0


@router.post("/hooks/{name}", status_code=202)
async def receive_webhook(request: Request, hub: Hub, name: Name) -> Response:
    """Take one signed event for a trigger: 202 once Kafka has it, or 200 if `when` is false."""
    body = await read_body(request, limits.EVENT_BYTES)
    await hub.follower.catch_up()
    trigger = hub.catalog.get_policy_items(StoredTrigger).get(name)
    if not (trigger and (webhook := trigger.source.webhook)):
        raise NotFound(f"There is no trigger {name} with a webhook.")
    now, headers, secrets = time.time(), request.headers, read_secrets(webhook, os.environ)
    if not webhook.hmac and (challenge := headers.get("webhook-challenge")):
        return Response(None, 204, {"webhook-challenge-response": answer_challenge(secrets[0], challenge)})
    signed_id = verify_request(webhook, secrets, headers, body, now)
    event = build_event(trigger, body, signed_id, headers, now, is_read=is_plain_read(hub.catalog, trigger))
    if event is None:
        return build_json_response({"status": "ignored"})
    try:
        async with asyncio.timeout(PUBLISH_TIMEOUT_S):
            await hub.publisher.publish_messages([sign_event_record(hub.signer, event)])
    except TimeoutError, Undeliverable:
        raise Unavailable("Kafka did not acknowledge the event. Send it again; it acts once.") from None
    return build_json_response({"status": "accepted", "id": event.firing.id}, 202)


@router.post("/v1/events/next", response_model=EventReply)
async def claim_next_event(request: Request, hub: Hub, agent: Agent, body: EventRequest) -> Response:
    """Acknowledge an event, if one is named, and lease the agent's oldest available one."""
    queue, deadline = hub.event_queue, time.monotonic() + body.wait
    if body.acknowledge:
        await queue.acknowledge_event(agent.name, body.acknowledge)
    while not (event := await queue.claim_event(agent.name, body.lease)):
        # An event that is leased to a closed connection would wait for the lease to expire.
        if not await queue.wait_for_event(agent.name, deadline) or await request.is_disconnected():
            break
        await authorize_request(request, "agent")  # Its key may have been revoked meanwhile.
    return build_json_response(EventReply(event=event, lease_s=queue.lease_s))


@router.post("/v1/events/{action}")
async def update_event(
    hub: Hub, agent: Agent, action: Literal["acknowledge", "renew", "release"], body: EventLease
) -> dict[str, Any]:
    """End the delivery of an event, extend its lease, or make it available again. `held` is whether it is leased."""
    if action == "acknowledge":
        await hub.event_queue.acknowledge_event(agent.name, body.id)
        return {"held": False}
    was_held = await hub.event_queue.update_lease(agent.name, body, release=action == "release")
    return {"held": was_held and action == "renew"}
