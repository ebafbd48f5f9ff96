"""Applies events to the locked entries of one transaction, and executes the resulting commands.

It awaits only PostgreSQL. `Ledger` fetches what it needs from Kafka or Redis with the locks released.
"""

import secrets
from collections import deque
from dataclasses import dataclass, field
from decimal import Decimal

import msgspec
import structlog

from reach.domain.access.actor import Actor
from reach.domain.budgets.budget import Budget
from reach.domain.budgets.usage import Reservation
from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.ledger import events, joins, state_machine
from reach.domain.ledger.authorization import EntryAuthorizer, is_exempt
from reach.domain.ledger.budget_costs import build_counter_labels, compute_entry_costs
from reach.domain.ledger.entry import Entry, create_entry
from reach.domain.ledger.views import describe_entry
from reach.domain.policy.rule import Rule
from reach.domain.saga import model as saga
from reach.protocol import json_codec, limits
from reach.protocol.call import Call
from reach.protocol.intent import get_root_id
from reach.protocol.messages import FROM_LEDGER, Message, MessageSigner
from reach.protocol.result import Outcome, build_rejected_outcome
from reach.protocol.worker import Lease
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower
from reach.storage.ledger.budget_counters import BudgetChanges
from reach.storage.ledger.payloads import build_payload_url
from reach.storage.ledger.transaction import AuditRecord, LedgerTransaction
from reach.storage.rate_limiter import RateLimiter

log = structlog.get_logger()
DROP = Lease(action="drop")
HUB = Actor("platform", "hub", "")
CONTRADICTION = "settlement.contradicted"


class StaleCatalogError(Exception):
    """PostgreSQL has a catalog revision that this process has not read from Kafka."""


@dataclass
class ExternalState:
    """Replies from Kafka, Redis and the budget counters, kept when a transaction is retried."""

    has_caught_up: bool = False
    rate_refusals: dict[str, Outcome | None] = field(default_factory=dict)  # By step. None: within its limits.
    budget_use: dict[str, Decimal] = field(default_factory=dict)  # By counter, as PostgreSQL last returned it.


class LedgerUnitOfWork:
    def __init__(
        self,
        transaction: LedgerTransaction,
        external: ExternalState,
        *,
        settings: Settings,
        signer: MessageSigner,
        principal_keys: PrincipalKeys,
        authorizer: EntryAuthorizer,
        follower: CatalogFollower,
        rate_limiter: RateLimiter,
    ) -> None:
        self.transaction = transaction
        self.signer = signer
        self.principal_keys = principal_keys
        self.authorizer = authorizer
        self.catalog = follower.catalog
        self.now = transaction.now
        self.saga_events: deque[tuple[str, saga.SagaEvent]] = deque()
        self.invocations: dict[str, dict[str, Message]] = {}  # By plan, and then by step.
        self.pending_rate_checks: dict[str, tuple[str, list[Rule]]] = {}
        self.budgets = BudgetChanges(external.budget_use)
        self._external = external
        self._settings = settings
        self._follower = follower
        self._rate_limiter = rate_limiter
        self._lease_settings = state_machine.LeaseSettings(settings.runtime.lease, settings.runtime.max_starts)

    def require_current_catalog(self) -> None:
        """Raise StaleCatalogError unless the catalog has every change that returned before this request arrived.

        One catch-up is enough: a change that Kafka still lacks after it has not returned to its administrator.
        Raises Unavailable while a catalog record is unreadable, so that the entry neither starts nor ends.
        """
        self._follower.check_readable()
        if self.transaction.catalog_revision > self.catalog.revision and not self._external.has_caught_up:
            raise StaleCatalogError

    def authorize_entry(self, entry: Entry) -> events.Authorization:
        if is_exempt(entry):
            return None
        self.require_current_catalog()
        return self.authorizer.authorize_entry(entry, self.now)

    def check_rate_limits(self, reach_id: str, agent: str, rules: list[Rule]) -> Outcome | None:
        """Return a refusal if the step is over a limit. A pending check passes, and `Ledger` verifies it later."""
        refusals = self._external.rate_refusals
        if rules and reach_id not in refusals:
            if self._rate_limiter.acquire_reserved_permit(agent, rules):
                refusals[reach_id] = None
            else:
                self.pending_rate_checks[reach_id] = agent, rules
        return refusals.get(reach_id)

    async def get_plan(self, entry: Entry) -> Entry | None:
        """Return the entry of the plan of `entry`, or None if it is not a step."""
        return await self.transaction.get(get_root_id(entry.call.reach_id)) if entry.call.is_step else None

    async def deduplicate_call(self, call: Call) -> bool:
        """Return True if `call` has no entry or reopens it. Otherwise enqueue the stored result and return False."""
        entry = await self.transaction.get(call.reach_id)
        if entry is None or entry.can_reopen(call):
            return True
        await self.apply_event(entry, events.Resent(call))
        return False

    async def coalesce_write(self, entry: Entry) -> bool:
        """Make the new `entry` a follower of an identical write and return True, if it may join one."""
        call = entry.call
        if not (call.joinable and entry.join_key):
            return False
        for reach_id in await self.transaction.find_writes(entry.join_key, joins.get_join_cutoff(call)):
            leader = await self.transaction.get(reach_id)
            if leader and leader.join_key and reach_id != call.reach_id and joins.can_join(call, leader):
                await self.apply_event(leader, events.FollowerJoined(call.reach_id))
                await self.apply_event(entry, events.LeaderUpdated(leader))
                return True
        return False

    async def apply_event(self, entry: Entry, event: events.EntryEvent) -> Lease:
        """Replace `entry` in the transaction with its successor. Return the lease that this grants, or DROP."""
        if type(event) is events.Claimed and self.catalog.get_policy_items(Budget):
            event = msgspec.structs.replace(event, reservation=await self._decide_budgets(entry, event))
        updated, commands = state_machine.apply_event(entry, event, self.now, self._lease_settings)
        if updated.charges and updated.held_charges != entry.held_charges:
            self.budgets.apply_charges(released=entry.held_charges or (), reserved=updated.held_charges or ())
        if updated != entry:
            self.transaction.put(updated)
        lease = DROP
        for command in commands:
            if isinstance(command, events.GrantLease):
                lease = command.lease
            else:
                await self._execute_command(self.transaction.get_loaded(entry.call.reach_id), command)
        return lease

    async def _decide_budgets(self, entry: Entry, claim: events.Claimed) -> Reservation | None:
        """Return the decision of the budgets of `entry`, or None if `claim` is not its first or it has none."""
        if is_exempt(entry) or not entry.is_claimable or isinstance(claim.authorization, Outcome):
            return None
        costs = compute_entry_costs(entry, self.catalog)
        if isinstance(costs, Outcome):
            return Reservation(costs, [])
        if not costs:
            return None
        reservation = self.budgets.decide_write(costs, entry.approved_budgets, self.now)
        if reservation.refusal is None:
            labels = build_counter_labels(costs, entry, await self.get_plan(entry), self.catalog)
            self.budgets.add_labels(reservation.charges, labels)
        return reservation

    async def _execute_command(self, entry: Entry, command: events.EntryCommand) -> None:
        call, transaction = entry.call, self.transaction
        match command:
            case events.PublishResult(recipient):
                await self._enqueue_result(entry, recipient or entry.result_recipient)
            case events.AdvanceSaga(event):
                if isinstance(event, saga.StepEnded):  # A large payload has been replaced by its URL since.
                    event = saga.StepEnded(event.key, entry.get_outcome())
                self.saga_events.append((get_root_id(call.reach_id), event))
            case events.SendInvocation():
                assert entry.target
                message = self.principal_keys.sign_invocation(call, entry.target, self.now, claim=entry.needs_claim)
                transaction.messages.append(message)
                self.invocations.setdefault(get_root_id(call.reach_id), {})[call.reach_id] = message
            case events.RequestApproval():
                if self._settings.webhook.url:
                    view = describe_entry(entry, await self.get_plan(entry), self.catalog)
                    transaction.webhooks.append({"type": "approval.requested", "data": view})
            case events.RejectReusedId(other):
                reason = f"The id {other.id!r} was already used for another request. Use a new id."
                result = other.build_result(build_rejected_outcome("invalid", "id_reused", reason))
                transaction.messages.append(self.signer.sign_result(other, result))
            case events.MarkCompensated(reach_id):
                if write := await transaction.get(reach_id):
                    await self.apply_event(write, events.Compensated())
            case events.UpdateFollowers():
                await transaction.load(entry.follower_reach_ids)
                for reach_id in entry.follower_reach_ids:
                    if follower := await transaction.get(reach_id):
                        await self.apply_event(follower, events.LeaderUpdated(entry))
            case events.ReadmitFollowers(reach_ids):
                await transaction.load(reach_ids)
                for reach_id in reach_ids:
                    if (follower := await transaction.get(reach_id)) and follower.leader_reach_id == call.reach_id:
                        await self._readmit_follower(follower, entry)
            case events.LeaveLeader(leader_reach_id):
                if leader := await transaction.get(leader_reach_id):
                    await self.apply_event(leader, events.FollowerCanceled(call.reach_id))
            case events.ReportContradiction(late_status):
                log.error("a late outcome contradicts its settlement", reach_id=call.reach_id, late=late_status)
                detail = {"id": call.id, "agent": call.agent, "settled": entry.status, "reported": late_status}
                transaction.audit_records[call.reach_id] = AuditRecord(HUB, CONTRADICTION, detail)
                if self._settings.webhook.url:
                    transaction.webhooks.append({"type": CONTRADICTION, "data": {"reach_id": call.reach_id, **detail}})

    async def _enqueue_result(self, entry: Entry, recipient: Call) -> None:
        message = self.signer.sign_result(recipient, entry.build_result())
        if len(message.value) > limits.INLINE_PAYLOAD_BYTES + 4096 and entry.outcome and entry.outcome.payload:
            blob_id = secrets.token_hex(16)
            content = json_codec.encode(entry.outcome.payload)
            self.transaction.blobs.append((blob_id, recipient.agent, entry.call.identity_key, content))
            url = build_payload_url(self._settings.url, self.signer.keyring, blob_id, recipient.agent, recipient.key_id)
            await self.apply_event(entry, events.PayloadStored(url))
            entry = self.transaction.get_loaded(entry.call.reach_id)
            message = self.signer.sign_result(recipient, entry.build_result())
        if recipient.is_step:
            self.mark_history_only(message)
        self.transaction.messages.append(message)

    def mark_history_only(self, message: Message) -> None:
        message.headers.append((FROM_LEDGER, b"%r" % self.now))

    async def _readmit_follower(self, follower: Entry, canceled_leader: Entry) -> None:
        """Admit `follower` as a call of its own, with its own approval, or join it to an earlier readmitted one."""
        if (write := follower.deferred_write) is None:
            await self.apply_event(follower, events.LeaderUpdated(canceled_leader))
            return
        fields = {name: getattr(follower, name) for name in ("not_before", "ttl_s", "requested_tool")}
        entry = create_entry(follower.call, self.now, write.target, write.plan, **fields)
        if not await self.coalesce_write(entry):
            await self.apply_event(entry, events.Admitted(self.authorize_entry(entry), is_background=True))
