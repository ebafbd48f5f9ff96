"""`mutations.py MUTATION COMMAND...` runs a `reach` command with one guarantee broken, which the harness must detect.

Each mutation returns its patches. `patch.object` raises if its target has been renamed.
"""

import sys
from unittest.mock import patch

from reach.cli.main import main
from reach.kafka.consumer import ConsumeLoop
from reach.kafka.offsets import PartitionProgress
from reach.services.hub import shares
from reach.storage.ledger.unit_of_work import LedgerUnitOfWork


def disable_deduplication():
    """Make the ledger treat a redelivered call as new if its entry has ended."""
    deduplicate_call = LedgerUnitOfWork.deduplicate_call

    async def ignore_ended_entry(unit, call):
        entry = await unit.transaction.get(call.reach_id)
        is_ended = entry is not None and entry.kind == "call" and entry.state == "ended"
        return is_ended or await deduplicate_call(unit, call)

    return [patch.object(LedgerUnitOfWork, "deduplicate_call", ignore_ended_entry)]


def commit_before_processing():
    """Make every worker commit a batch's offsets before it processes the batch."""
    deliver_records, commit_offsets = ConsumeLoop._deliver_records, ConsumeLoop._commit_offsets

    async def commit_and_deliver(loop, records):
        await commit_offsets(loop)
        await deliver_records(loop, records)

    return [
        patch.object(PartitionProgress, "safe_offset", property(lambda progress: progress.next_offset)),
        patch.object(ConsumeLoop, "_deliver_records", commit_and_deliver),
    ]


def grant_full_limit_to_each_replica():
    """Grant each replica of a connector the whole concurrency limit."""
    return [patch.object(shares, "grant_slots", lambda worker, workers, limit, now: limit)]


MUTATIONS = {
    "ledger": disable_deduplication,
    "commit": commit_before_processing,
    "limit": grant_full_limit_to_each_replica,
}

if __name__ == "__main__":
    for patcher in MUTATIONS[sys.argv.pop(1)]():
        patcher.start()
    main()
