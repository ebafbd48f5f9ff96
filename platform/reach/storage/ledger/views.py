"""Builds the masked views of ledger entries, loading the plans that their masking needs."""

import asyncio
from collections.abc import Sequence
from typing import Any

from reach.domain.catalog.state import Catalog
from reach.domain.ledger.entry import Entry
from reach.domain.ledger.views import describe_entry
from reach.protocol.intent import get_root_id
from reach.storage.database import Database
from reach.storage.ledger import queries


async def describe_entries(entries: Sequence[Entry], database: Database, catalog: Catalog) -> list[dict[str, Any]]:
    """Return `describe_entry` of each of `entries`, with one query for the plans of all the steps among them."""
    plan_ids = list({get_root_id(entry.call.reach_id) for entry in entries if entry.call.is_step})
    plans = {plan.call.reach_id: plan for plan in await queries.fetch_entries(database, plan_ids)} if plan_ids else {}
    pairs = [(entry, plans.get(get_root_id(entry.call.reach_id)) if entry.call.is_step else None) for entry in entries]
    catalog_snapshot = catalog.copy()
    # Masking large payloads is slow, and must not delay the hub's claims and leases.
    return await asyncio.to_thread(lambda: [describe_entry(entry, plan, catalog_snapshot) for entry, plan in pairs])
