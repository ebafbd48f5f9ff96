"""The table of budget counters, which changes in the same transaction as the entries that hold the charges."""

from decimal import Decimal
from typing import Any

import prometheus_client
from pydantic_core import to_json

from reach.domain.budgets.amounts import EXACT, format_amount
from reach.domain.budgets.budget import Budget
from reach.domain.budgets.periods import find_period
from reach.domain.budgets.usage import BudgetUsage, Charge
from reach.protocol.tool import MASK
from reach.storage.database import Connection, Database

EXCESS_COUNTER = prometheus_client.Counter(
    "reach_budget_exceeded", "Writes that a budget denied or sent to approval.", ["budget", "action"]
)
# One statement, in order of key and after every other lock, so that transactions cannot deadlock on counters.
ADD_USE = """
    insert into budget_use (key, counter_id, period_end, label, used)
    select key, counter_id, period_end, label, used from json_populate_recordset(null::budget_use, %(rows)s::json)
    order by key
    on conflict (key) do update set used = budget_use.used + excluded.used,
        label = case when excluded.label = %(mask)s then excluded.label
            else coalesce(budget_use.label, excluded.label) end
    returning key, used
"""
SELECT_USE = """
    select period.counter_id, counter.label, counter.used, counter.counter_count
    from unnest(%(counter_ids)s::text[], %(period_ends)s::float8[]) as period (counter_id, period_end), lateral (
        select label, used, count(*) over () as counter_count from budget_use
        where counter_id = period.counter_id and period_end = period.period_end and used > 0
        order by used desc, label limit %(limit)s) as counter
    order by counter.used desc, counter.label
"""
# A masked counter is never found, so that a guess of its value cannot be confirmed.
SELECT_COUNTER = "select label, used from budget_use where key = %s and label is distinct from %s"
PURGE = """
    delete from budget_use where key in (
        select key from budget_use where period_end < %s limit 5000 for update skip locked)
"""


class StaleBudgetUseError(Exception):
    """A budget decision assumed a wrong use. The transaction must roll back, and decide again."""


class BudgetChanges(BudgetUsage):
    """The budget decisions of one transaction."""

    def __init__(self, stored_use: dict[str, Decimal]) -> None:
        """`stored_use` outlives the transaction: `save` updates it for the next attempt."""
        super().__init__(stored_use)
        self.labels: dict[str, str | None] = {}
        self._latest_use = stored_use

    def add_labels(self, charges: list[Charge], labels: list[str | None]) -> None:
        for charge, label in zip(charges, labels, strict=True):
            if charge.key not in self.labels or label == MASK:
                self.labels[charge.key] = label

    async def save(self, connection: Connection) -> None:
        """Lock and change the counters. Raise StaleBudgetUseError if that invalidates a decision."""
        rows = [
            {
                "key": key,
                "counter_id": charge.counter_id,
                "period_end": charge.period_end,
                "label": self.labels.get(key),
                "used": format_amount(self.deltas[key]),
            }
            for key, charge in self.counters.items()
        ]
        cursor = await connection.execute(ADD_USE, {"rows": to_json(rows).decode(), "mask": MASK})
        self.check_stored_use({key: EXACT.subtract(used, self.deltas[key]) for key, used in await cursor.fetchall()})

    def check_stored_use(self, stored_use: dict[str, Decimal]) -> None:
        if not self.is_valid(stored_use):
            self._latest_use.update(stored_use)
            raise StaleBudgetUseError

    def record_metrics(self) -> None:
        """Call this after the commit."""
        for budget in self.exceeded_budgets:
            EXCESS_COUNTER.labels(budget.name, budget.on_exceed).inc()


async def fetch_counters(database: Database, budgets: list[Budget], now: float, limit: int) -> list[dict[str, Any]]:
    """Return the `limit` most used counters of each of `budgets`, in its period at `now`."""
    arguments = {
        "counter_ids": [budget.counter_id for budget in budgets],
        "period_ends": [find_period(budget.period, budget.time_zone, now).end for budget in budgets],
        "limit": limit,
    }
    return await database.fetch_rows(SELECT_USE, arguments) if budgets else []


async def fetch_counter(database: Database, key: str) -> list[dict[str, Any]]:
    return await database.fetch_rows(SELECT_COUNTER, [key, MASK])


async def purge_counters(database: Database, before: float) -> None:
    """Delete the counters of the periods that ended before `before`."""
    while await database.execute(PURGE, [before]):
        pass
