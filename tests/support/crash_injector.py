"""Runs a `reach` command that SIGKILLs itself at each given crash point in turn, and restarts it after each kill.

    python crash_injector.py claim:step:after_commit,report:write:before_commit hub

A crash point is ACTION:SUBJECT:PHASE. Each run is a fork of this process, so a restart repeats no imports.
"""

import asyncio
import functools
import importlib
import itertools
import os
import signal
import sys

SKIPPED_HITS = 2  # So that each run has calls in every state when it is killed.
MODULES = {
    "hub": "reach.services.hub.hub",
    "coordinator": "reach.services.coordinator.coordinator",
    "connector": "reach_connector.runtime.worker",
}


def wrap_method(owner, name):
    """Return a decorator that replaces the async function `name` of `owner`, and is passed the original first."""

    def install_wrapper(wrapper):
        original = getattr(owner, name)
        setattr(owner, name, functools.wraps(original)(lambda *arguments: wrapper(original, *arguments)))

    return install_wrapper


def inject_ledger_crash(action, is_step, phase, on_crash_point):
    from reach.storage.ledger import admission, worker_sync
    from reach.storage.ledger.ledger import Ledger
    from reach.storage.ledger.transaction import LedgerTransaction

    functions = {
        "claim": (worker_sync, "claim_invocation"),
        "report": (worker_sync, "apply_report"),
        "admit": (admission, "apply_command"),
        "apply_step_reply": (admission, "apply_step_reply"),
    }

    @wrap_method(*functions[action])
    async def mark_transaction(original, unit, *arguments):
        before = set(unit.transaction.changed)
        result = await original(unit, *arguments)
        changed = [entry for name, entry in unit.transaction.changed.items() if name not in before]
        if any((entry.call.is_step or entry.kind == "plan") == is_step for entry in changed):
            unit.transaction.should_crash = True
        return result

    @wrap_method(LedgerTransaction, "save")
    async def save_transaction(original, transaction, *arguments):
        should_crash = hasattr(transaction, "should_crash") and phase == "before_commit"
        if should_crash and transaction.is_optimistic:  # Its `save` also commits.
            on_crash_point()
        await original(transaction, *arguments)
        if should_crash and not transaction.is_optimistic:
            on_crash_point()

    @wrap_method(Ledger, "_publish")
    async def publish_transaction(original, ledger, transaction):
        if hasattr(transaction, "should_crash") and phase == "after_commit":
            on_crash_point()
        await original(ledger, transaction)
        if hasattr(transaction, "should_crash") and phase == "after_publish":
            await asyncio.sleep(0.1)
            on_crash_point()


def inject_connector_crash(action, is_step, phase, on_crash_point):
    """Call `on_crash_point` around the worker's sync. The backend has committed before any report."""
    from reach.protocol.call import Invocation
    from reach.protocol.worker import Claim, OutcomeReport
    from reach_connector.runtime.sync_client import SyncClient

    def get_reach_id(item):
        return item.reach_id if action == "report" else Invocation.from_json(item.ticket.invocation).call.reach_id

    @wrap_method(SyncClient, "send_items")
    async def sync_items(original, calls, items):
        kind = OutcomeReport if action == "report" else Claim
        matching = [item for item in items if isinstance(item, kind) and ("." in get_reach_id(item)) == is_step]
        if matching and phase == "before_commit":
            on_crash_point()
        reply = await original(calls, items)
        # The claim of a duplicate is refused, and commits nothing.
        if phase == "after_commit" and any(
            kind is OutcomeReport or reply.leases[item.nonce].action == "run" for item in matching
        ):
            on_crash_point()
        return reply


def run_child(point, arguments):
    from reach.cli.main import main

    hit_counter = itertools.count()

    def on_crash_point():
        if next(hit_counter) == SKIPPED_HITS:
            print(f"killed at {point}", flush=True)
            os.kill(os.getpid(), signal.SIGKILL)

    if point:
        action, subject, phase = point.split(":")
        (inject_connector_crash if arguments[0] == "connector" else inject_ledger_crash)(
            action, subject == "step", phase, on_crash_point
        )
    sys.argv[1:] = arguments
    main()


def supervise_children(points, arguments):
    importlib.import_module(MODULES[arguments[0]])
    for point in itertools.chain(points.split(","), itertools.repeat("", 10)):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if not (child := os.fork()):
            return run_child(point, arguments)
        signal.signal(signal.SIGTERM, lambda number, _, child=child: os.kill(child, number))
        if os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) != -signal.SIGKILL:
            return None
    return None


if __name__ == "__main__":
    supervise_children(sys.argv[1], sys.argv[2:])
