"""The ledger's only writer. Each method is one transaction, whose rows and outbox commit together.

Every method raises Unavailable when a store cannot be reached, after which it is safe to call again.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

from reach.domain.access.actor import Actor
from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.ledger import action_rules, events, joins
from reach.domain.ledger.authorization import EntryAuthorizer
from reach.domain.ledger.entry import Entry, create_entry
from reach.domain.ledger.join_keys import compute_join_key
from reach.domain.state_tokens import check_state_token
from reach.kafka.publisher import Publisher
from reach.protocol import json_codec
from reach.protocol.call import Call, Command, Invocation
from reach.protocol.errors import Conflict, NotFound, Unauthenticated, Unavailable
from reach.protocol.intent import get_root_id
from reach.protocol.keys import compute_mac
from reach.protocol.messages import MessageSigner
from reach.protocol.result import Result
from reach.protocol.worker import ReconciliationRequest, SyncReply, SyncRequest, WorkOffer
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower
from reach.storage.database import Database
from reach.storage.ledger import admission, operator_actions, queries, worker_sync
from reach.storage.ledger.budget_counters import StaleBudgetUseError
from reach.storage.ledger.entry_cache import EntryCache
from reach.storage.ledger.hub_liveness import get_hub_uptime_s
from reach.storage.ledger.job_notifications import JobNotifier
from reach.storage.ledger.outbox import Outbox
from reach.storage.ledger.saga_executor import run_sagas
from reach.storage.ledger.transaction import AuditRecord, LedgerTransaction
from reach.storage.ledger.unit_of_work import ExternalState, LedgerUnitOfWork, StaleCatalogError
from reach.storage.rate_limiter import RateLimiter


class ActionResult(NamedTuple):
    entry: Entry
    changed: bool  # False for a repeat of the entry's latest action.


class Ledger:
    def __init__(
        self,
        settings: Settings,
        database: Database,
        signer: MessageSigner,
        follower: CatalogFollower,
        publisher: Publisher,
        rate_limiter: RateLimiter,
    ) -> None:
        self.database = database
        self.outbox = Outbox(database, publisher)
        self.job_notifier = JobNotifier(rate_limiter.redis, settings.topics.prefix)
        self._lease_s = settings.runtime.lease
        self._cache = EntryCache()
        self._signer = signer
        self._follower = follower
        self._rate_limiter = rate_limiter
        self._principal_keys = PrincipalKeys(follower.catalog, signer)
        self._create_unit = partial(
            LedgerUnitOfWork,
            settings=settings,
            signer=signer,
            principal_keys=self._principal_keys,
            authorizer=EntryAuthorizer(follower.catalog, self._principal_keys, settings.build_decision_defaults()),
            follower=follower,
            rate_limiter=rate_limiter,
        )

    async def apply_records(self, records: Sequence[Command | Result]) -> None:
        """Apply the router's admit and refuse commands, and the replies to plans' reads."""

        async def operation(unit: LedgerUnitOfWork) -> None:
            for record in records:
                if isinstance(record, Result):
                    await admission.apply_step_reply(unit, record)
                else:
                    await admission.apply_command(unit, record)

        reach_ids = [record.reach_id for record in records if isinstance(record, Result)]
        commands = [record for record in records if isinstance(record, Command)]
        await self._run_optimistically(operation, reach_ids, commands)

    async def fire_timers(self, reach_ids: list[str]) -> None:
        async def operation(unit: LedgerUnitOfWork) -> None:
            # A lease expires only if its worker has had a hub at which to renew it.
            enforce = await get_hub_uptime_s(unit.transaction.connection) > self._lease_s
            for reach_id in reach_ids:
                await admission.fire_timer(unit, reach_id, enforce_lease_expiry=enforce)

        await self.run_transaction(operation, reach_ids)

    async def sync_worker(self, service: str, batch: SyncRequest) -> SyncReply:
        claims = worker_sync.verify_claims(self._signer, service, batch.claims)
        return await self._run_optimistically(
            lambda unit: worker_sync.apply_batch(unit, service, batch, claims),
            [
                item.reach_id
                for items in (batch.renewals, batch.reports, batch.reconciliation_results)
                for item in items
            ],
            [invocation for _, invocation in claims],
            grants_leases=True,
        )

    async def _find_control_write(self, release: str, entry: Entry) -> Entry | None:
        assert entry.target
        tool_version = self._follower.catalog.tools.get(release, {}).get(entry.target.tool)
        is_per_user = tool_version is None or bool(tool_version.spec.on_behalf_of)
        return await queries.find_control_write(self.database, entry, is_per_user=is_per_user)

    async def find_work(self, release: str, max_jobs: int, skipped_tools: Sequence[str] = ()) -> WorkOffer:
        """Return queued jobs of `release`, and its unknown writes that are due for a lookup. No entry changes."""
        now = time.time()
        build_ticket = partial(worker_sync.build_ticket, self._principal_keys, now=now)
        jobs, unknown_writes = await queries.fetch_work(self.database, release, now, max_jobs, skipped_tools)
        work = WorkOffer(jobs=[build_ticket(entry) for entry in jobs])
        for entry in unknown_writes:
            is_conclusive = entry.is_processing_time_over(now)
            control = await self._find_control_write(release, entry) if is_conclusive else None
            work.reconciliation_requests.append(
                ReconciliationRequest(
                    ticket=build_ticket(entry),
                    nonce=entry.nonce or "",
                    worker=entry.worker or "",
                    conclusive=is_conclusive,
                    control=build_ticket(control) if control else None,
                )
            )
        return work

    async def share_results(self, reach_id: str, shard: str | None) -> Entry | None:
        """Make the later results of `reach_id` reach a process that reads `shard`, and return its current entry."""

        async def operation(unit: LedgerUnitOfWork) -> Entry | None:
            if entry := await unit.transaction.get(reach_id):
                await unit.apply_event(entry, events.ResultAwaited(shard))
            return await unit.transaction.get(reach_id)

        return await self.run_transaction(operation, [reach_id])

    async def cancel_call(
        self, reach_id: str, unseen_call: Call | None, identity_key: str | None = None
    ) -> Entry | None:
        """Cancel `reach_id` for its own agent, and return its entry; or None if it is not for the user `identity_key`.

        If there is no entry yet, a canceled one is created for `unseen_call`, so that the call can never start.
        """

        async def operation(unit: LedgerUnitOfWork) -> Entry | None:
            entry = await unit.transaction.get(reach_id)
            # One user's tombstone stops no other's call, so it yields to a real call and to the agent's own tombstone.
            is_vacant = entry is None or (entry.is_tombstone and entry.call.identity is not None)
            if unseen_call and is_vacant and (entry is None or unseen_call.digest or identity_key is None):
                entry = create_entry(unseen_call, unit.now)
            if entry and not entry.call.is_accessible_to(identity_key):
                return None
            if entry:
                await unit.apply_event(entry, events.CancelRequested())
                await run_sagas(unit)
            return await unit.transaction.get(reach_id)

        return await self.run_transaction(operation, [reach_id])

    async def cancel_entry(self, reach_id: str, audit: AuditRecord) -> ActionResult:
        """Cancel `reach_id` and record `audit`. An administrator also cancels the calls that joined it."""

        async def action(unit: LedgerUnitOfWork, entry: Entry) -> None:
            if refusal := action_rules.check_cancelable(entry):
                raise Conflict(refusal)
            await unit.apply_event(entry, events.CancelRequested(includes_followers=audit.actor.kind == "admin"))

        return await self._run_audited(reach_id, audit, action)

    async def decide_approval(
        self,
        reach_id: str,
        audit: AuditRecord,
        get_approver: Callable[[], Actor | None],
        approved: bool,
        reason: str | None,
    ) -> ActionResult:
        """Approve or reject `reach_id`, and record `audit`.

        `get_approver` is called once the catalog is current, and returns None for a revoked key.
        """

        async def action(unit: LedgerUnitOfWork, entry: Entry) -> None:
            unit.require_current_catalog()
            if (approver := get_approver()) is None:
                raise Unauthenticated("The key has been revoked or has expired.")
            await operator_actions.decide_approval(unit, entry, approver, approved, reason)

        return await self._run_audited(reach_id, audit, action)

    async def settle_write(self, reach_id: str, audit: AuditRecord, happened: bool, payload: Any) -> ActionResult:
        actor_name = audit.actor.name
        return await self._run_audited(
            reach_id,
            audit,
            lambda unit, entry: operator_actions.settle_write(unit, entry, happened, payload, actor_name),
        )

    async def repair_plan(self, reach_id: str, audit: AuditRecord, step_id: str | None, *, retry: bool) -> ActionResult:
        return await self._run_audited(
            reach_id,
            audit,
            lambda unit, entry: operator_actions.repair_plan(unit, entry, step_id, audit.actor.name, retry=retry),
        )

    async def _run_audited(
        self, reach_id: str, audit: AuditRecord, action: Callable[[LedgerUnitOfWork, Entry], Awaitable[None]]
    ) -> ActionResult:
        """Run `action` and record `audit`, if the entry still has the `expected_state` in `audit.detail`.

        Raise Conflict if it does not, or if `action` does not apply. A repeat of the entry's latest action, by the same
        actor and with the same arguments, does nothing instead. `action` must raise Conflict before any change.
        """
        arguments = dict(audit.detail)
        expected_state = arguments.pop("expected_state", None)
        request = json_codec.encode([audit.actor.label, audit.action, expected_state, arguments])
        action_key = compute_mac(self._signer.keyring.platform_key, b"action\n" + request)[:16]

        async def operation(unit: LedgerUnitOfWork) -> ActionResult:
            if (entry := await unit.transaction.get(reach_id)) is None:
                raise NotFound(f"The ledger no longer has {reach_id}.")
            try:
                subject = f"The {entry.kind}, which is {entry.status},"
                check_state_token(expected_state, action_rules.compute_state_token(entry), subject)
                await action(unit, entry)
            except Conflict:
                if entry.last_action_key != action_key:
                    raise
                return ActionResult(entry, changed=False)
            await run_sagas(unit)
            await unit.apply_event(unit.transaction.get_loaded(reach_id), events.ActionRecorded(action_key))
            entry = unit.transaction.get_loaded(reach_id)
            detail = await operator_actions.build_audit_detail(unit, entry, arguments)
            unit.transaction.audit_records[reach_id] = audit._replace(detail=detail)
            return ActionResult(entry, changed=True)

        return await self.run_transaction(operation, [reach_id])

    async def _run_optimistically[T](
        self,
        operation: Callable[[LedgerUnitOfWork], Awaitable[T]],
        reach_ids: Collection[str],
        requests: Sequence[Command | Invocation],
        *,
        grants_leases: bool = False,
    ) -> T:
        """Like `run_transaction`, but in one round trip if every entry is new or cached and nothing conflicts."""
        external = ExternalState()
        try:
            result, transaction = await self._commit(operation, reach_ids, requests, external, is_optimistic=True)
        except Unavailable:
            raise
        except Exception:  # Not only LocksRequiredError: unverified rows may be inconsistent with each other.
            result, transaction = await self._commit(operation, reach_ids, requests, external, is_optimistic=False)
        self._cache.add_entries(transaction.stored, has_leases=grants_leases)
        await self._publish(transaction)
        return result

    async def run_transaction[T](
        self, operation: Callable[[LedgerUnitOfWork], Awaitable[T]], reach_ids: Collection[str] = ()
    ) -> T:
        """Run `operation` with the entries of `reach_ids` locked, commit its changes, and publish its messages."""
        result, transaction = await self._commit(operation, reach_ids, (), ExternalState(), is_optimistic=False)
        await self._publish(transaction)
        return result

    async def _commit[T](
        self,
        operation: Callable[[LedgerUnitOfWork], Awaitable[T]],
        reach_ids: Collection[str],
        requests: Sequence[Command | Invocation],
        external: ExternalState,
        *,
        is_optimistic: bool,
    ) -> tuple[T, LedgerTransaction]:
        """Run `operation` on the entries of `reach_ids` and `requests`, and commit its changes.

        If it needs a newer catalog or a rate counter, the locks are released first and `operation` may run again.
        """
        calls = [request.call for request in requests]
        # An event of a step advances its plan.
        names = [*reach_ids, *(call.reach_id for call in calls)]
        load_ids = {*names, *map(get_root_id, names)}
        # Only a call that comes from the router has `other_fields`.
        new_ids = {call.reach_id for call in calls if call.other_fields is not None and call.attempt == 1}
        joinable = [request for request in requests if request.call.joinable]
        join_keys = [key for request in joinable if (key := _compute_request_join_key(request))]
        join_cutoff = min((joins.get_join_cutoff(request.call) for request in joinable), default=0)
        connect = self.database.verified_connection if is_optimistic else self.database.transaction
        unit: LedgerUnitOfWork | None = None
        while True:
            try:
                async with connect() as connection:
                    if unit is None or not await unit.transaction.relock(connection):
                        max_revision = self._follower.catalog.revision if is_optimistic else None
                        transaction = LedgerTransaction(connection, self._cache, max_revision)
                        await transaction.load(load_ids, join_keys, join_cutoff, new_ids)
                        transaction.now = time.time()  # After any wait for the locks.
                        unit = self._create_unit(transaction, external)
                        result = await operation(unit)
                        await run_sagas(unit)
                    if not unit.pending_rate_checks:
                        await transaction.save(unit.budgets.save if unit.budgets.deltas else None)
                        break
            except StaleBudgetUseError:
                unit = None
                continue
            except StaleCatalogError:
                await self._follower.catch_up()
                external.has_caught_up, unit = True, None
                continue
            checks, unit.pending_rate_checks = unit.pending_rate_checks, {}
            refusals = await self._rate_limiter.acquire_permits(list(checks.values()))
            external.rate_refusals.update(zip(checks, refusals, strict=True))
            if any(refusals):  # `operation` assumed that every check would pass.
                unit = None
        unit.budgets.record_metrics()
        return result, transaction

    async def _publish(self, transaction: LedgerTransaction) -> None:
        self.job_notifier.notify_releases(transaction.releases_with_jobs)
        if transaction.uses_outbox:
            self.outbox.publish_row(transaction.outbox_id, transaction.messages)
        elif transaction.messages:
            await asyncio.wait([self.outbox.send_messages(None, transaction.messages)])


def _compute_request_join_key(request: Command | Invocation) -> str | None:
    if isinstance(request, Command):
        return compute_join_key(request.call, request.target, request.plan, request.not_before)
    return compute_join_key(request.call, request.target, None, None)
