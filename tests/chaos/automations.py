"""A schedule, and triggers whose events are sent several times. Each tick and event opens one return in the ERP.

The return's reason is the call's id, so the ERP's own log shows what caused it.
"""

import asyncio
import json
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import partial
from itertools import count

from confluent_kafka import Producer
from standardwebhooks import Webhook

from chaos.background_client import RETRY_INTERVAL_S, BackgroundClient
from chaos.cluster import HOOK_SECRET, HOOK_SECRET_VARIABLE
from chaos.kafka import RETRYING_PRODUCER_CONFIG
from reach.protocol.errors import Unavailable
from reach.protocol.intent import compute_reach_id
from reach.protocol.result import FINAL_STATUSES
from reach_agent import AsyncReachClient

TICK_INTERVAL_S = 2
MAX_OPEN_DELIVERIES = 30
TOPIC = "shop.events"
TRIGGER_NAMES = ("webhook", "topic", "subscription")
RETURN = {"order_id": "SO-1001"}
EVENTS_PER_SUBSCRIPTION = 3


@dataclass
class AutomationHistory:
    """Calls are named by their ids."""

    ticks: list = field(default_factory=list)  # Those that had to run.
    acknowledged_events: Counter = field(default_factory=Counter)  # How often the hub or Kafka accepted each.
    statuses: dict = field(default_factory=dict)  # The final status of each call, in the ledger.
    handled_events: set = field(default_factory=set)  # Those whose acknowledgment by the subscriber has returned.
    resumed_events: set = field(default_factory=set)  # Those that the subscriber got again after it had stopped.
    repeated_events: set = field(default_factory=set)  # Those that it got again after its acknowledgment.


def format_tick_id(timestamp):
    return f"schedule:ticks:{datetime.fromtimestamp(timestamp, UTC):%Y-%m-%dT%H:%M:%SZ}"


class Automations(BackgroundClient):
    def __init__(self, cluster, seed):
        super().__init__(cluster, seed)
        self.history = AutomationHistory()
        self.due_count = self._started_count = 0  # Of events.
        self._open_count = 0  # Of deliveries.
        self._agent, self._agent_key = cluster.platform.create_agent(cluster.shop.rule)
        self._producer = Producer(
            {"bootstrap.servers": cluster.platform.env["REACH_KAFKA"], **RETRYING_PRODUCER_CONFIG}
        )
        self._stopped_at = None
        cluster.kafka.create_topic(TOPIC)

    def build_configuration(self):
        call = {"agent": self._agent, "tool": self._cluster.shop("return.create")}
        schedule = {"name": "ticks", "cron": f"*/{TICK_INTERVAL_S} * * * * *", "missed": "all", "overlap": "allow"}
        schedule |= {**call, "params": {**RETURN, "reason": "schedule:ticks:${tick.time}"}}
        trigger = {"event_id": "event.number", "max_rate": "1000000/h"}
        calling_trigger = {**trigger, **call, "params": {**RETURN, "reason": "${event.reason}"}}
        webhook = {"webhook": {"secret_env": HOOK_SECRET_VARIABLE}}
        triggers = [
            {"name": "webhook", "source": webhook, **calling_trigger},
            {"name": "topic", "source": {"topic": TOPIC}, **calling_trigger},
            {"name": "subscription", "source": webhook, **trigger, "agent": self._agent},
        ]
        return {"schedules": [schedule], "triggers": triggers}

    def list_consumer_groups(self):
        """Return the topics of each group that consumes events, once the configuration is applied."""
        topics = self._cluster.platform.topics
        [(item,)] = self._cluster.fetch_rows("select item::text from catalog where key = 'trigger/topic'")
        topic_group = topics.get_group_id(f"trigger.topic.{int(json.loads(item)['since'] * 1000)}")
        return {topics.get_group_id("events"): [topics.events], topic_group: [TOPIC]}

    def mark_last_tick(self):
        """Require every tick until now to have an outcome."""
        self._stopped_at = time.time()

    def count_unfinished(self):
        """Update `history` from the ledger, and return the number of ticks and events that have no outcome yet."""
        history, stopped_at = self.history, int(self._stopped_at or time.time())
        open_count = self.due_count - self._started_count + self._open_count
        event_ids = list(history.acknowledged_events)
        query = "select reach_id, status from ledger where agent = %s and status = any(%s)"
        statuses = dict(self._cluster.fetch_rows(query, [self._agent, list(FINAL_STATUSES)]))
        [(first_tick,)] = self._cluster.fetch_rows("select min(at) from firings where cause = 'schedule:ticks'")
        first_tick = int(first_tick or stopped_at - stopped_at % TICK_INTERVAL_S)
        history.ticks = [format_tick_id(tick) for tick in range(first_tick, stopped_at + 1, TICK_INTERVAL_S)]
        call_ids = [*history.ticks, *event_ids]
        history.statuses = {
            call_id: status for call_id in call_ids if (status := statuses.get(compute_reach_id(self._agent, call_id)))
        }
        unhandled_ids = {name for name in event_ids if ":subscription:" in name} - history.handled_events
        return open_count + len(call_ids) - len(history.statuses) + len(unhandled_ids)

    async def generate_work(self):
        self.start_task(self._run_subscriber())
        for number in count():
            while self._open_count >= MAX_OPEN_DELIVERIES or number >= self.due_count:
                await asyncio.sleep(0.1)
            # Each event, a copy that races with it or not, and a copy of an event from any time in the run.
            for event_number in (number, *[number] * self._random.randint(0, 1), self._random.randint(0, number)):
                self._open_count += 1
                self.start_task(self._deliver_event(event_number))
            self._started_count += 1

    async def _deliver_event(self, number):
        name = TRIGGER_NAMES[number % len(TRIGGER_NAMES)]
        call_id = f"trigger:{name}:{number}"
        body = json.dumps({"number": number, "reason": call_id})
        try:
            if name == "topic":
                await self._produce_event(body)
            else:
                build_headers = partial(_sign_webhook, f"delivery-{self._random.random()}", body)
                response = await self.request_until_answered(
                    "POST", f"/hooks/{name}", None, build_headers, content=body
                )
                assert response.status_code == 202, response.text
            self.history.acknowledged_events[call_id] += 1
        finally:
            self._open_count -= 1

    async def _produce_event(self, body):
        errors = []
        # A random partition, so that two copies of an event can reach different coordinators.
        self._producer.produce(
            TOPIC, body, str(self._random.random()), on_delivery=lambda error, _: errors.append(error)
        )
        while not errors:
            await asyncio.sleep(0.05)
            self._producer.poll(0)
        assert errors == [None], errors

    async def _run_subscriber(self):
        while True:
            with suppress(Unavailable, TimeoutError):
                async with AsyncReachClient(self.choose_hub_url(), key=self._agent_key) as client:
                    await self._handle_events(client)
            await asyncio.sleep(0.05)

    async def _handle_events(self, client):
        """Handle a few events, and stop after the write of the last one, before its acknowledgment."""
        history, remaining_count = self.history, EVENTS_PER_SUBSCRIPTION
        async for event in client.events(wait=3):
            if event.id in history.handled_events:
                history.repeated_events.add(event.id)
            elif event.attempt > 1:
                history.resumed_events.add(event.id)
            tool, params = self._cluster.shop("return.create"), {**RETURN, "reason": event.data["reason"]}
            while not (await client.begin().invoke(tool, params, id=event.id, wait=5)).final:
                await asyncio.sleep(RETRY_INTERVAL_S)
            if not (remaining_count := remaining_count - 1):
                return
            await self._acknowledge_event(event)

    async def _acknowledge_event(self, event):
        # Until it returns, because an acknowledgment whose response is lost would leave the event unhandled here.
        acknowledgment = {"id": event.id, "lease": "0" * 32}
        response = await self.request_until_answered(
            "POST", "/v1/events/acknowledge", self._agent_key, json=acknowledgment
        )
        response.raise_for_status()
        self.history.handled_events.add(event.id)


def _sign_webhook(delivery_id, body):
    now = datetime.now(UTC)
    signature = Webhook(HOOK_SECRET).sign(delivery_id, now, body)
    return {"webhook-id": delivery_id, "webhook-timestamp": str(int(now.timestamp())), "webhook-signature": signature}
