"""Answers `get` and `cancel` intents from the ledger, or from the history if the ledger has no entry."""

import asyncio
from typing import NamedTuple

from reach.domain.ledger.entry import REACH_ID, Entry
from reach.protocol.call import Call
from reach.protocol.intent import compute_reach_id
from reach.protocol.result import Outcome, Result, build_rejected_outcome
from reach.storage.database import Database
from reach.storage.history.lookup import find_recorded_call, find_recorded_result
from reach.storage.ledger import queries
from reach.storage.ledger.ledger import Ledger

# The recorder lags, so a call that is in neither store is looked up again after each of these delays.
RETRY_DELAYS_S = (0.05, 0.1, 0.15, 0.3, 0.4)


class CallLookup(NamedTuple):
    reach_id: str
    result: Result | None = None
    pending_call: Call | None = None  # Set if the history has the call but no result.
    entry: Entry | None = None


def build_answer(request: Call, target_id: str, answer: Result | Outcome | None) -> Result:
    """Return `answer`, the result of an earlier call, under the id of `request`.

    `target_id` may be a reach_id. The `about` field of the result is the id of the call that was found.
    """
    if not isinstance(answer, Result):
        return request.build_result(answer or Outcome(status="pending"), about=target_id)
    update = {"id": request.id, "reach_id": request.reach_id, "digest": request.digest, "about": answer.id}
    return answer.model_copy(update=update | {"identity_key": answer.identity_key or request.identity_key})


def _is_visible(entry: Entry, identity_key: str | None) -> bool:
    if entry.is_tombstone:  # A user's tombstone says nothing about the calls of the agent's other users.
        return entry.call.identity_key == identity_key
    return entry.call.is_accessible_to(identity_key)


async def look_up_call(database: Database, request: Call, name: str) -> CallLookup:
    """Find the call whose id, or else whose reach_id, is `name`. Waits up to 1 s for it to appear.

    It must be of the agent of `request`, and of its user if it has one. Any other is treated as absent.
    """
    agent, identity_key = request.agent, request.identity_key
    by_id = compute_reach_id(agent, name)
    is_reach_id = REACH_ID.fullmatch(name) is not None
    candidates = [by_id, name] if is_reach_id and "." not in name else [by_id]
    pending_call = None
    for delay_s in (*RETRY_DELAYS_S, 0):
        for reach_id in candidates:
            entries = await queries.fetch_entries(database, [reach_id])
            if entries and _is_visible(entries[0], identity_key):
                # The tombstone of an id says nothing about a call that has the same text as its reach_id.
                if entries[0].call.agent == agent and not (entries[0].is_tombstone and is_reach_id):
                    return CallLookup(reach_id, entries[0].build_result(), entry=entries[0])
            elif (result := await find_recorded_result(database, reach_id, identity_key)) and result.agent == agent:
                return CallLookup(reach_id, result)
            elif (call := await find_recorded_call(database, reach_id, identity_key)) and call.agent == agent:
                candidates, pending_call = [reach_id], call
                break
        await asyncio.sleep(delay_s)
    return CallLookup(candidates[0], pending_call=pending_call)


async def fetch_result(ledger: Ledger, request: Call, name: str) -> Result | None:
    """Return the current result of the call `name`. If it is open, its later results reach the sender of `request`."""
    lookup = await look_up_call(ledger.database, request, name)
    entry = lookup.entry
    if entry and not entry.outcome and not entry.reaches_reader_of(request.result_shard):
        entry = await ledger.share_results(lookup.reach_id, request.result_shard)
        return entry.build_result() if entry else None
    return lookup.result


async def cancel_call(ledger: Ledger, request: Call, name: str) -> Result | Outcome:
    """Cancel the call `name` of the agent of `request`. Return its current result, or a `not_found` outcome."""
    lookup = await look_up_call(ledger.database, request, name)
    unseen_call = lookup.pending_call
    if not (lookup.result or unseen_call):
        # The call is in transit or was never sent. A tombstone keeps it from starting, and takes its digest when it
        # arrives.
        unseen_call = request.replace(reach_id=lookup.reach_id, id=name, digest="", attempt=1)
    entry = await ledger.cancel_call(lookup.reach_id, unseen_call, request.identity_key)
    if entry and not (entry.is_tombstone and REACH_ID.fullmatch(name)):
        return entry.build_result()
    message = (
        f"{request.agent} has no call with the id or reach_id {name!r}. If it was only just sent, cancel it again."
    )
    return lookup.result or build_rejected_outcome("invalid", "not_found", message).model_copy(update={"started": None})
