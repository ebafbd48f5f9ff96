"""The real Ledger and decision function over rows in memory, with a clock that a test advances."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from reach.domain.access.actor import ROOT_ADMIN, build_key_actor
from reach.domain.catalog.items import DisabledTool, Principal, build_principal_key, build_rule_key
from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.decision.intents import decide_intent
from reach.domain.policy.rule import parse_rule
from reach.protocol.call import Call, Command
from reach.protocol.intent import Intent, compute_digest, compute_reach_id
from reach.protocol.messages import SIGNATURE, VERSION
from reach.protocol.result import decode_result
from reach.protocol.worker import SignedInvocation, SyncRequest
from reach.settings import Settings
from reach.storage.ledger import hub_liveness, queries, transaction
from reach.storage.ledger.ledger import Ledger
from support.catalogs import MONDAY_NOON_UTC, build_catalog, build_tool

RELEASED_RECORDS = Path(__file__).parents[1] / "unit/protocol/records-0.1.0.txt"
# A ledger row as version 0.1.0 stored it.
RELEASED_ROW = RELEASED_RECORDS.read_text("utf-8").splitlines()[-1].partition(" ")[2]
MAX_PROCESSING_S = 30
ADMIN = build_key_actor(ROOT_ADMIN, "key")
SETTINGS = Settings(secret="s" * 32)
DEFAULTS = SETTINGS.build_decision_defaults()
ALLOW_RULE = "agent:bot;resource:shop;approval:none"
WRITE = {"properties": {"amount": {"type": "number"}}, "reconcile": True, "max_processing_s": MAX_PROCESSING_S}
TOOLS = [
    build_tool("pay", "write", compensate={"tool": "refund", "params": {"amount": "params.amount"}}, **WRITE),
    build_tool("refund", "write", **WRITE),
    build_tool("upsert", "write", idempotent=True, **WRITE),
    build_tool("import", "write", job=True, **WRITE),
    build_tool("sync", "write", job=True, idempotent=True, **WRITE),
]


class MemoryDatabase:
    """Answers the ledger's statements. The tests on real PostgreSQL cover the SQL itself."""

    def __init__(self, catalog):
        self.rows, self.entries, self.parts = {}, {}, {}
        self.catalog_revision = catalog.revision
        self.is_in_transaction = False
        self.transaction_count = 0  # Optimistic ones too.

    @asynccontextmanager
    async def transaction(self):
        self.is_in_transaction = True
        self.transaction_count += 1
        try:
            yield self
        finally:
            self.is_in_transaction = False

    verified_connection = transaction

    def _find_writes(self, join_keys, closed_after):
        return [row for row in self.rows.values() if row["join_key"] in join_keys and row["closed_at"] > closed_after]

    def _verify_rows(self, arguments):
        versions = json.loads(arguments["versions"])
        return arguments["max_revision"] is None or (
            self.catalog_revision <= arguments["max_revision"]
            and versions == {reach_id: self.rows.get(reach_id, {}).get("version", 0) for reach_id in versions}
            and not self._find_writes(json.loads(arguments["join_keys"]), arguments["closed_after"])
        )

    def _save_rows(self, arguments):
        version = arguments["version"]
        for (reach_id, name), body in zip(
            json.loads(arguments["part_keys"]), arguments["part_bodies"].split("\n"), strict=False
        ):
            self.parts.setdefault(reach_id, {})[name] = (version, body)
        for row, body in zip(json.loads(arguments["rows"]), arguments["bodies"].split("\n"), strict=False):
            self.rows[row["reach_id"]] = {**row, "version": version, "body": body}
            parts = [(name, part) for name, (_, part) in self.parts.get(row["reach_id"], {}).items()]
            [self.entries[row["reach_id"]]] = queries.parse_entries([{"body": body, "parts": parts}])

    async def execute(self, query, arguments=None):
        rows = []
        if query == transaction.LOCK_AND_READ:
            reach_ids, join_keys = map(json.loads, arguments[1:3])
            matches = [self.rows[reach_id] for reach_id in reach_ids if reach_id in self.rows]
            matches += self._find_writes(join_keys, arguments[3])
            rows = [(self.catalog_revision, None), *((row["version"], row["body"]) for row in matches)]
        elif query == transaction.READ_PARTS:
            rows = [(name, *part) for name, part in self.parts[arguments[1]].items()]
        elif query.startswith(transaction.SAVE) and self._verify_rows(arguments):
            self._save_rows(arguments)
            rows = [()]
        elif query == hub_liveness.SELECT_UPTIME:
            rows = [(1e9,)]

        async def fetchall():
            return rows

        return SimpleNamespace(fetchall=fetchall, rowcount=len(rows))


class LedgerSimulation:
    def __init__(self, rule=ALLOW_RULE):
        self.now = MONDAY_NOON_UTC
        self.signer = SETTINGS.build_signer()
        self.key_id = self.signer.keyring.root_ids[0][:6] + "00000001"
        self.catalog = build_catalog(TOOLS, rule)
        self.database = MemoryDatabase(self.catalog)
        self.entries = self.database.entries
        self.results, self.tickets = [], []
        self.follower = SimpleNamespace(catalog=self.catalog, check_readable=lambda: None)
        self.rate_limiter = SimpleNamespace(redis=None, acquire_reserved_permit=lambda *_: False)
        self.principal_keys = PrincipalKeys(self.catalog, self.signer)
        self.ledger = self.create_ledger(self.database)
        self._runner = asyncio.Runner()
        self.set_keys(self.key_id)

    def create_ledger(self, database):
        """Return the ledger of another process, which has its own cache."""
        publisher = SimpleNamespace(publish_messages=self._record_messages)
        ledger = Ledger(SETTINGS, database, self.signer, self.follower, publisher, self.rate_limiter)
        ledger.job_notifier.notify_releases = lambda _: None
        return ledger

    def close(self):
        self._runner.close()

    def run(self, coroutine):
        with patch("reach.storage.ledger.ledger.time", SimpleNamespace(time=lambda: self.now)):
            return self._runner.run(coroutine)

    def _record_messages(self, messages):
        for message in messages:
            headers = dict(message.headers)
            if headers["ce_type"] == b"reach.result":
                self.results.append(decode_result(message.value))
            elif headers["ce_type"] == b"reach.invocation" and headers[VERSION] != b"claimed":
                self.tickets.append(SignedInvocation.from_record(message.value, headers[SIGNATURE]))
        sent = asyncio.get_running_loop().create_future()
        sent.set_result(None)
        return sent

    def change_catalog(self, changes):
        self.catalog.apply_changes(changes, self.catalog.revision + 1)
        self.database.catalog_revision = self.catalog.revision

    def set_keys(self, *key_ids, revoked=()):
        agent = Principal(kind="agent", name="bot", keys=dict.fromkeys(key_ids), revoked_key_ids=list(revoked))
        self.change_catalog({build_principal_key("agent", "bot"): agent})

    def set_rule(self, text):
        rule = parse_rule(text)
        self.change_catalog(
            {**dict.fromkeys(map(build_rule_key, self.catalog.rules.values())), build_rule_key(rule): rule}
        )

    def set_disabled(self, tool_id, is_disabled):
        self.change_catalog({f"disabled/{tool_id}": DisabledTool(by="admin") if is_disabled else None})

    def send_intent(self, call_id, **fields):
        """Route an intent as the router does, and return its reach_id."""
        intent = Intent(id=call_id, agent="bot", time=datetime.fromtimestamp(self.now, UTC), **fields)
        verdict = decide_intent(intent, self.catalog, DEFAULTS, self.now)
        call = Call(
            reach_id=compute_reach_id("bot", call_id),
            id=call_id,
            agent="bot",
            key_id=self.key_id,
            digest=compute_digest(fields),
            received_at=self.now,
            routed_at=self.now,
            deadline=self.now + intent.ttl_s,
            traceparent="",
            other_fields={},
            attempt=intent.attempt,
            tool=intent.tool,
            **{name: fields.get(name) for name in ("session", "user", "joinable", "join_succeeded")},
        )
        target = verdict.target
        if verdict.rejection:
            self.run(self.ledger.apply_records([Command(kind="refuse", call=call, outcome=verdict.rejection)]))
        elif target and not (target.job or verdict.approval):
            message = self.principal_keys.sign_invocation(call, target, self.now, claim=True)
            self.tickets.append(SignedInvocation.from_record(message.value, dict(message.headers)[SIGNATURE]))
        else:
            not_before = intent.not_before and intent.not_before.timestamp()
            command = Command("admit", call, target, verdict.plan, verdict.approval, not_before)
            self.run(self.ledger.apply_records([command]))
        return call.reach_id

    def sync_worker(self, **items):
        return self.run(self.ledger.sync_worker("erp", SyncRequest(worker="worker", **items)))

    def advance_clock(self, seconds):
        self.now += seconds
        if due := [reach_id for reach_id, row in self.database.rows.items() if (row["due_at"] or 1e18) <= self.now]:
            self.run(self.ledger.fire_timers(due))

    def cancel_call(self, reach_id):
        return self.run(self.ledger.cancel_call(reach_id, None))

    def build_audit_record(self):
        return transaction.AuditRecord(ADMIN, "test", {})

    def decide_approval(self, reach_id, approved=True):
        return self.run(
            self.ledger.decide_approval(reach_id, self.build_audit_record(), lambda: ADMIN, approved, None)
        ).entry

    def settle_write(self, reach_id, happened):
        return self.run(self.ledger.settle_write(reach_id, self.build_audit_record(), happened, None)).entry
