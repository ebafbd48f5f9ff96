"""Two agents contend for a budget, and operators undo their sessions while further writes contend for what that frees.

A pool is one counter of the budget, with the calls that count against it. Its name is their `user` and their session.
"""

import asyncio
import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count

from chaos import workload
from chaos.background_client import RETRY_INTERVAL_S, BackgroundClient
from reach.protocol.intent import compute_reach_id

BUDGET_NAME, BUDGET_LIMIT = "holds", 20
SKU = "P-1014"  # The workload does not reserve it.
MAX_OPEN_POOLS = 3
OPERATORS_PER_SESSION = 2
# What the ERP does with the first requests to release a hold, in turn by pool. Four refusals use up a plan's tries.
RELEASE_FAULTS = (["refusal"] * 4, ["dropped reply"], [], ["commit then error"], ["refusal"], [])


@dataclass
class PoolCall:
    pool: str
    is_in_undone_session: bool
    result: dict | None = None


@dataclass
class PoolHistory:
    calls: dict = field(default_factory=dict)  # By reach_id.
    undo_states: dict = field(default_factory=dict)  # By a write's reach_id: its state when an operator stopped.
    confirmations: Counter = field(default_factory=Counter)  # How many were accepted, and how many repeated another.
    saw_failed_compensation: bool = False
    used: dict | None = None  # By pool: what the platform reports at the end. None if the run has stalled.
    unsettled_pools: set = field(default_factory=set)  # Those that still have an open ledger entry at the end.


class BudgetPools(BackgroundClient):
    def __init__(self, cluster, seed, detector):
        super().__init__(cluster, seed)
        self.history = PoolHistory()
        self.due_count = self.finished_count = 0  # Of pools.
        self._detector = detector
        self._admin_key = cluster.platform.env["REACH_ADMIN_KEY"]
        self._agent_keys = dict(cluster.platform.create_agent(cluster.shop.rule) for _ in range(2))
        cluster.shop.erp.set_stock(SKU, 10**9)

    def build_configuration(self):
        budget = {
            "name": BUDGET_NAME,
            "tool": self._cluster.shop("stock.reserve"),
            "agent": list(self._agent_keys),
            "amount": "params.quantity",
            "per": "user",
            "limit": BUDGET_LIMIT,
            "period": "1y",
        }
        return {"budgets": [budget]}

    def read_final_state(self):
        budget = self._cluster.platform.call_api("GET", f"/v1/budgets/{BUDGET_NAME}", limit=10_000)
        self.history.used = {counter["per"]: int(counter["used"]) for counter in budget["counters"]}
        query = "select distinct session from ledger where closed_at = 1e18 and agent = any(%s) and session is not null"
        rows = self._cluster.fetch_rows(query, [list(self._agent_keys)])
        self.history.unsettled_pools = {session.partition("/")[0] for (session,) in rows}

    async def generate_work(self):
        for number in count():
            while number >= min(self.due_count, self.finished_count + MAX_OPEN_POOLS):
                await asyncio.sleep(0.1)
            self.start_task(self._run_pool(f"pool-{number}", RELEASE_FAULTS[number % len(RELEASE_FAULTS)]))

    def _build_write(self, quantity):
        return {"tool": self._cluster.shop("stock.reserve"), "params": {"sku": SKU, "quantity": quantity}}

    def _build_plan(self, *quantities, is_failing=False):
        steps = [{"id": f"hold{index}", **self._build_write(quantity)} for index, quantity in enumerate(quantities)]
        if is_failing:
            order = {"sku": workload.SOLD_OUT, "quantity": 1, "customer_id": workload.UNRESTRICTED}
            steps.append({"id": "order", "tool": self._cluster.shop("order.create"), "params": order})
        return {"steps": steps, "mode": "sequential"}

    async def _run_pool(self, pool, release_faults):
        def build_writes(write_count):
            return [self._build_write(self._random.randint(4, 7)) for _ in range(write_count)]

        try:
            first_plan = await self._send_call(pool, pool, self._build_plan(2, 2))
            if first_plan["status"] == "ok":
                self._cluster.shop.erp.release_faults[first_plan["payload"]["hold0"]["hold_id"]] = list(release_faults)
            job = {**self._build_write(3), "background": True}
            intents = [*build_writes(5), job, self._build_plan(3, 9), self._build_plan(2, is_failing=True)]
            self._random.shuffle(intents)
            await asyncio.gather(*(self._send_call(pool, pool, intent) for intent in intents))
            await asyncio.gather(
                *(self._undo_session(agent, pool) for agent in list(self._agent_keys) * OPERATORS_PER_SESSION),
                *(
                    self._send_call(pool, f"{pool}/kept", intent, delay_s=self._random.uniform(0, 1.5))
                    for intent in build_writes(5)
                ),
            )
        finally:
            self.finished_count += 1

    async def _send_call(self, pool, session, fields, delay_s=0):
        """Send an intent as either agent, again and again until its result is final, and return that."""
        await asyncio.sleep(delay_s)
        agent, key = self._random.choice(list(self._agent_keys.items()))
        intent = {"id": f"{pool}-{len(self.history.calls)}", "session": session, "user": pool, **fields}
        call = self.history.calls[compute_reach_id(agent, intent["id"])] = PoolCall(pool, session == pool)
        while True:
            response = await self.request_until_answered("POST", "/v1/intents", key, json=intent, params={"wait": 5})
            assert response.is_success, response.text
            if (result := response.json())["final"]:
                call.result = result
                return result
            await asyncio.sleep(RETRY_INTERVAL_S)

    async def _undo_session(self, agent, session):
        """Preview and confirm, as one of several operators, until no compensation is left to run."""
        query = {"agent": agent, "session": session}
        while True:
            response = await self.request_until_answered("GET", "/v1/undo", self._admin_key, params=query)
            if response.status_code == 404:
                return
            self._detector.search_content("/v1/undo", response.raise_for_status().content)
            preview = json.loads(response.content)
            states = {write["reach_id"]: write["state"] for write in preview["writes"]}
            if preview["refusal"] is None:
                self.history.saw_failed_compensation |= "undo_failed" in states.values()
                confirmation = {**query, "expected_state": preview["state_token"]}
                await asyncio.gather(*(self._confirm_undo(confirmation, timeout_s) for timeout_s in (0.01, None, None)))
            elif not (preview["open"] or "undoing" in states.values()):
                self.history.undo_states |= states
                return
            await asyncio.sleep(RETRY_INTERVAL_S)

    async def _confirm_undo(self, confirmation, timeout_s):
        """Send `confirmation`. With `timeout_s`, the connection is dropped while the hub may be committing it."""
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                response = await self.request_until_answered("POST", "/v1/undo", self._admin_key, json=confirmation)
            is_changed = response.status_code != 409 and response.raise_for_status().json()["changed"]
            self.history.confirmations["accepted" if is_changed else "repeated"] += 1
