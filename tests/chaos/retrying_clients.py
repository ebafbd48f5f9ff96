"""HTTP and MCP clients that lose a response, and then retry the same payment until it has an outcome."""

import asyncio
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count

import mcp
from mcp.client.streamable_http import streamable_http_client

from chaos import leaks, workload
from chaos.background_client import BackgroundClient

FIRST_AMOUNT = 1000  # Above the workload's amounts. An MCP call has no id, so its amount identifies its effect.
PERIOD_S = 0.5
MAX_OPEN = 20
TIMEOUT_S = 25


@dataclass
class RetriedPayment:
    protocol: str
    amount: int
    result: dict | None = None


class RetryingClients(BackgroundClient):
    def __init__(self, cluster, seed):
        _, key = cluster.platform.create_agent(cluster.shop.rule)
        super().__init__(cluster, seed, headers={"Authorization": f"Bearer {key}"}, timeout=TIMEOUT_S)
        self.payments = []

    @property
    def open_count(self):
        return sum(payment.result is None for payment in self.payments)

    async def generate_work(self):
        amounts = count(FIRST_AMOUNT)
        while self.is_sending:
            if self.open_count < MAX_OPEN:
                amount = next(amounts)
                self.payments.append(RetriedPayment(("http", "mcp")[amount % 2], amount))
                self.start_task(self._send_payment(self.payments[-1]))
            await asyncio.sleep(PERIOD_S)

    async def _send_payment(self, payment):
        send = self._send_over_http if payment.protocol == "http" else self._send_over_mcp
        # Drop the first response, either while the call is in flight or after it has ended.
        with suppress(Exception):
            await asyncio.wait_for(send(payment), self._random.choice((0.02, 0.1, 0.3, TIMEOUT_S)))
        while payment.result is None:
            with suppress(Exception):
                result = await asyncio.wait_for(send(payment), 2 * TIMEOUT_S)
                if result["final"]:
                    payment.result = result
            await asyncio.sleep(0.5)

    def _build_call(self, payment):
        # A model may format the same number differently when it retries.
        amount = self._random.choice((int, float))(payment.amount) if payment.protocol == "mcp" else payment.amount
        params = {"customer_id": workload.UNRESTRICTED, "amount": amount, "card": leaks.CARD}
        return {"tool": self._cluster.shop("payment.charge"), "params": params}

    async def _send_over_http(self, payment):
        user = {"id": "shopper", "access_token": leaks.ACCESS_TOKEN}
        intent = {"id": f"payment-{payment.amount}", "user": user, **self._build_call(payment)}
        url = f"{self.choose_hub_url()}/v1/intents"
        return (await self._web.post(url, json=intent, params={"wait": 10})).json()

    async def _send_over_mcp(self, payment):
        async with self._connect_mcp() as client:
            return (await client.call_tool("call_tool", self._build_call(payment))).structured_content

    @asynccontextmanager
    async def _connect_mcp(self):
        url = f"{self.choose_hub_url()}/mcp"
        async with mcp.Client(streamable_http_client(url, http_client=self._web)) as client:
            yield client
