"""Finds earlier approvals and rejections of identical calls.

They are read from the audit log, because a later attempt of a rejected call replaces its ledger row.
"""

from collections.abc import Sequence
from typing import Any

from reach.domain.history.filters import format_time
from reach.domain.ledger.entry import Entry
from reach.domain.ledger.join_keys import compute_join_key
from reach.protocol import json_codec
from reach.protocol.keys import compute_mac
from reach.storage.database import Database

MAX_DECISIONS = 5
# `detail` is matched as text, because PostgreSQL's JSON types reject some of the strings that it may hold.
SELECT_DECISIONS = """
    select at, actor, action, detail, request_key from (
        select *, row_number() over (partition by request_key order by id desc) as rank from (
            select id, extract(epoch from at)::float8 as at, actor, action, detail,
                substring(left(detail, 64) from '^."request_key":"([^"]+)"') as request_key
            from audit where action in ('approve', 'reject') and at > now() - interval '30 days') as decisions
        where request_key = any(%s)) as ranked
    where rank <= %s order by id desc
"""


def compute_request_key(entry: Entry, platform_key: str) -> str:
    """Return a key that calls with the same agent, user, tool and parameters share, in any session or plan.

    It is a MAC, so that a reader of the audit log cannot test guesses of a sensitive parameter against it.
    """
    call = entry.call.replace(reach_id="", session=None)
    target = entry.target and entry.target.replace(effect="write")  # Only a write has a join key.
    join_key = compute_join_key(call, target, entry.plan, None) or entry.call.digest
    return compute_mac(platform_key, f"approval\n{join_key}".encode())[:32]


async def find_earlier_decisions(
    database: Database, entries: Sequence[Entry], platform_key: str
) -> list[list[dict[str, Any]]]:
    """Return the latest decisions about calls identical to each of `entries`, newest first."""
    request_keys = [compute_request_key(entry, platform_key) for entry in entries]
    decisions: dict[str, list[dict[str, Any]]] = {key: [] for key in request_keys}
    for row in await database.fetch_rows(SELECT_DECISIONS, [request_keys, MAX_DECISIONS]) if entries else ():
        decisions[row["request_key"]].append(
            {
                "approved": row["action"] == "approve",
                "by": row["actor"].partition(":")[2],
                "at": format_time(row["at"]),
                "reason": json_codec.decode(row["detail"]).get("reason"),
            }
        )
    return [decisions[key] for key in request_keys]
