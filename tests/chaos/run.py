"""One chaos run: the workload under faults, recovery, and the invariant checks.

A reset or a restart would unblock a stuck worker and redeliver a lost record, and so hide both defects. Faults
therefore run at most MAX_ROUNDS_AHEAD rounds ahead of the outcomes, and a reset waits for all outcomes.
"""

import json
import random
import time
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psycopg
from confluent_kafka import KafkaException

from chaos import invariants, workload
from chaos.clients import ApproverThread, WorkloadAgent
from chaos.cluster import HOOK_SECRET, REPLICAS, start_cluster
from chaos.faults import RESET, FaultInjector, build_schedule
from chaos.feature_invariants import exclude_pool_holds, is_feature_effect
from chaos.features import FeatureWorkload
from chaos.kafka import wait_for_kafka
from chaos.leaks import LeakDetector, WebhookReceiver
from chaos.retrying_clients import RetryingClients
from reach.dev.process import StartFailed
from reach_connector import load_service
from reach_shop.erp.api import READS, WRITES
from support.platform import send_http_request
from support.service_fixtures import ERP_TOKEN

BURSTS = 8
MAX_ROUNDS_AHEAD = 3
MAX_EXTRA_ROUNDS = 4  # After the faults, for the cases that they have prevented.
PROGRESS_CHECK_INTERVAL_S = 5
MAX_WAIT_S = 600  # The HTTP and MCP clients keep offsets moving even while a worker is stuck.
# The ERP is slow enough for a burst to fill its limit, and for a kill to interrupt writes.
LATENCY_S = dict.fromkeys(READS, 0.003) | dict.fromkeys(WRITES, 0.015)
IN_PROGRESS_QUERY = """
    select (select count(*) from outbox) + count(*) from ledger
    where closed_at = 1e18 and status not in ('unknown', 'needs_attention')
"""
UNSETTLED_QUERY = "select count(*) from ledger where closed_at = 1e18"
RECORDED_QUERY = "select count(*) from calls where id like 'call-%' and result_at is not null and overdue_at is null"


@dataclass(frozen=True)
class ChaosOptions:
    seed: int = 1
    intents: int = 100_000
    faults: int = 122  # Eight cycles and two resets.
    round_s: float = 4  # From one fault to the next, while the platform keeps up.
    max_fault_duration_s: float = 18  # Longer than leases, group sessions and the idle transaction timeout.
    stall_timeout_s: float = 90
    settle_timeout_s: float = 90  # For the reconcile hooks, at the end of the run.
    late_commit_s: float = 20  # From the ERP's 504 until its commit.
    mutation: str | None = None

    @property
    def max_processing_s(self):
        """The ERP's worst case: a partition can delay a request before its late commit begins."""
        return self.max_fault_duration_s + self.late_commit_s + 3


@dataclass
class ChaosReport:
    violations: list
    outcomes: dict  # By kind: how many ended in each way.
    faults: list
    metrics: dict


class StallError(Exception):
    pass


class ChaosRun:
    def __init__(self, cluster, agent, clients, features, injector, options, log):
        self._features = features
        self._clients = clients
        self._cluster = cluster
        self._kafka = cluster.kafka
        self._agent = agent
        self._injector = injector
        self._options = options
        self._log = log

    def send_under_faults(self):
        agent, options = self._agent, self._options
        faults = build_schedule(random.Random(options.seed), options.faults, options.max_fault_duration_s)
        round_ends = [0] * MAX_ROUNDS_AHEAD
        for index, fault in enumerate(faults):
            required_count = round_ends[-1 if fault == RESET else -MAX_ROUNDS_AHEAD]
            self._wait_until("an outcome for each intent", partial(agent.is_answered_up_to, required_count))
            self._wait_until("recovery from a fault", partial(self._injector.can_inject, fault))
            for burst in range(BURSTS):
                due_count = options.intents * (index * BURSTS + burst + 1) // (len(faults) * BURSTS)
                agent.send_workload(due_count - len(agent.history.sent))
                self._features.send_workload(due_count)
                agent.poll_results()
                if burst == 1:  # Inject while the burst is in flight.
                    self._log(f"{index + 1}/{len(faults)} {fault}; {due_count} sent, {len(agent.open_calls)} open")
                    self._injector.inject_fault(fault)
                self._poll_results_for(options.round_s / BURSTS)
            round_ends.append(len(agent.history.sent))
        self._wait_until("recovery from a fault", lambda: not self._injector.get_active_faults())
        self._clients.is_sending = False
        self._features.mark_last_tick()
        self._log("recovered")

    def verify_workers_resume(self):
        cluster, agent = self._cluster, self._agent
        self._wait_until("an outcome for each intent", lambda: not agent.open_calls and not self._clients.open_count)
        self._wait_for_features()
        self._wait_for_zero_lag()
        for process in cluster.get_workers():
            self._wait_until(f"{process.name} to be ready", process.is_ready)
        for url in cluster.hub_urls:
            # These probe calls would count as progress.
            self._wait_until(f"the hub at {url} to serve", partial(self._is_hub_serving, url), extend_on_progress=False)
        for group, topics in cluster.groups.items():
            self._wait_until(f"both members of {group}", partial(self._are_members_assigned, group, topics))
        # Enough to reach every partition, and so every member.
        for kind in [name for name, kind in workload.KINDS.items() if not kind.erp_fault] * 8:
            agent.send_new_call(kind)
        self._wait_until("an outcome for each intent", lambda: not agent.open_calls)
        # One at a time, since a run of errors opens the circuit breaker.
        for kind in invariants.find_unexercised_kinds(agent.history) * 3:
            if kind in invariants.find_unexercised_kinds(agent.history):
                agent.send_new_call(kind)
                self._wait_until("an outcome for each intent", lambda: not agent.open_calls)
        self._wait_for_zero_lag()
        self._wait_until_zero(
            "calls that the history lacks", lambda: len(agent.history.sent) - self._query_count(RECORDED_QUERY)
        )

    def _are_members_assigned(self, group, topics):
        return self._kafka.count_assigned_members(group) == min(len(REPLICAS), len(self._kafka.list_partitions(topics)))

    def _wait_for_features(self):
        features = self._features
        wait_for_outcomes = partial(self._wait_until_zero, "pools, ticks and events", features.count_unfinished)
        wait_for_outcomes()
        for _ in range(MAX_EXTRA_ROUNDS):
            if features.send_unexercised_cases():
                wait_for_outcomes()
        self._wait_until("the schedule's pause", features.try_pause_schedule, extend_on_progress=False)

    def _wait_for_zero_lag(self):
        for group, topics in self._cluster.groups.items():
            self._wait_until_zero(f"records that {group} has not finished", partial(self._kafka.get_lag, group, topics))

    def _is_hub_serving(self, url):
        """Return True if the hub at `url` serves a rate-limited read and reports slots for both connector replicas."""
        shop = self._cluster.shop
        read = workload.build_intent_fields("rated read", shop, random.Random(0))
        _, result = send_http_request("POST", f"{url}/v1/intents", shop.agent_key, read, wait=5)
        status, workers = send_http_request("GET", f"{url}/v1/workers", self._cluster.platform.env["REACH_ADMIN_KEY"])
        serving = [worker for worker in json.loads(workers) if worker["slots"]] if status == 200 else []
        return json.loads(result).get("status") == "ok" and len(serving) == len(REPLICAS)

    def wait_for_quiescence(self):
        """Wait until the agent has received the result of every effect, and return the ERP's effects and totals."""
        deadline, erp = time.monotonic() + self._options.settle_timeout_s, self._cluster.shop.erp
        while self._query_count(UNSETTLED_QUERY) and time.monotonic() < deadline:
            self._agent.poll_results()
        self._wait_until("the ERP's late commits", lambda: not erp.late_commits)
        effects = None
        while effects != (effects := erp.get_effects()):
            self._wait_until_zero("ledger entries in progress", partial(self._query_count, IN_PROGRESS_QUERY))
            self._drain_results()
            totals = erp.send_request("GET", "/totals")
        return effects, totals

    def _drain_results(self):
        agent, topics = self._agent, self._cluster.platform.topics
        [end] = wait_for_kafka(lambda: self._kafka.get_end_offsets([topics.get_results_topic(agent.name)])).values()
        self._wait_until("the last results", lambda: agent.results_read >= end)
        agent.history.dead_letters += [letter for letter, _ in agent.dead_letters.poll_records(100)]

    def _query_count(self, query):
        return self._cluster.fetch_rows(query)[0][0]

    def _wait_until_zero(self, description, get_count):
        self._wait_until(f"the end of {description}", lambda: get_count() <= 0, interval_s=0.5)

    def _wait_until(self, description, condition, *, extend_on_progress=True, interval_s=0.1):
        """Poll `condition` until it holds. Raise `StallError` after `stall_timeout_s`, or after MAX_WAIT_S in total.

        With `extend_on_progress`, the stall timeout restarts whenever a group's offsets advance, as they do after a
        reset.
        """
        offsets, progressed_at = None, time.monotonic()
        started_at = checked_at = progressed_at
        while True:
            if died := [process for process in self._cluster.get_workers() if process.died]:
                raise died[0].build_error(f"exited unexpectedly with status {died[0].returncode}")
            with suppress(KafkaException):
                if condition():
                    return
                if extend_on_progress and time.monotonic() - checked_at > PROGRESS_CHECK_INTERVAL_S:
                    checked_at = time.monotonic()
                    if offsets != (offsets := self._get_all_committed_offsets()):
                        progressed_at = checked_at
            if time.monotonic() - progressed_at > self._options.stall_timeout_s:
                raise StallError(f"waited for {description}, with no progress for {self._options.stall_timeout_s:g} s")
            if time.monotonic() - started_at > MAX_WAIT_S:
                raise StallError(f"waited {MAX_WAIT_S} s for {description}")
            self._poll_results_for(interval_s)

    def _get_all_committed_offsets(self):
        return [self._kafka.get_committed_offsets(group, topics) for group, topics in self._cluster.groups.items()]

    def _poll_results_for(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self._agent.poll_results()


def run_chaos(directory, options, log=print):
    started_at = time.monotonic()

    def log_with_time(message):
        log(f"{time.monotonic() - started_at:6.1f} s  {message}")

    detector = LeakDetector()
    with WebhookReceiver(detector) as webhook, start_cluster(directory, options, webhook.url) as cluster:
        shop, erp = cluster.shop, cluster.shop.erp
        detector.credentials |= {
            "the ERP's token": ERP_TOKEN,
            "the triggers' secret": HOOK_SECRET,
            "the agent's key": shop.agent_key,
            "the connector's key": shop.key,
            **{
                name: cluster.platform.env[name]
                for name in ("REACH_SECRET", "REACH_ADMIN_KEY", "REACH_WEBHOOK__SECRET")
            },
        }
        for rule in workload.build_rules(shop):
            cluster.platform.call_api("POST", "/v1/policy", {"rule": f"agent:{shop.agent};{rule}"})
        features = FeatureWorkload(cluster, options.seed, detector)
        violations = [
            f"{topic} has {replicas} replicas, and needs {in_sync} of them for a write"
            for topic, (replicas, in_sync) in wait_for_kafka(cluster.kafka.get_replication).items()
            if (replicas, in_sync) != (3, 2)
        ]
        erp.latency_s = LATENCY_S
        before, initial_effect_count = erp.send_request("GET", "/totals"), len(erp.get_effects())
        with (
            WorkloadAgent(shop, random.Random(options.seed)) as agent,
            ApproverThread(cluster, agent.history, detector),
            RetryingClients(cluster, options.seed) as clients,
            features.run_clients(),
            FaultInjector(cluster, agent.history) as injector,
        ):
            agent.history.payments = clients.payments
            run = ChaosRun(cluster, agent, clients, features, injector, options, log_with_time)
            try:
                run.send_under_faults()
                run.verify_workers_resume()
                effects, after = run.wait_for_quiescence()
                features.read_final_state()
                detector.search_platform(cluster, agent.history)
            except (StallError, StartFailed) as error:
                violations.append(str(error))
                with suppress(psycopg.Error):  # Otherwise every tick and event would be reported as lost.
                    features.count_unfinished()
                effects, after = erp.get_effects(), erp.send_request("GET", "/totals")
        history = agent.history
        limit = load_service(shop.path).spec.concurrency_limit
    before, after = map(exclude_pool_holds, (before, after))
    workload_effects = [effect for effect in effects[initial_effect_count:] if not is_feature_effect(effect)]
    violations += invariants.check_invariants(history, workload_effects, before, after, limit)
    violations += [*features.find_violations(effects), *clients.errors]
    violations += detector.leaks.values()
    violations += [
        f"{location} was empty" for location in ("the webhook", "the export") if not detector.searched_bytes[location]
    ]
    outcomes = defaultdict(Counter)
    for call_id, call_outcomes in invariants.get_outcomes_by_call(history).items():
        kind = history.sent[call_id][0]
        expected = workload.KINDS[kind].expected_outcome
        outcomes[kind][expected if expected in call_outcomes else min(call_outcomes)] += 1
    # Without this check, a platform that refused every call would pass.
    violations += [
        f"no '{name}' ended as {workload.KINDS[name].expected_outcome}"
        for name in invariants.find_unexercised_kinds(history)
    ]
    for protocol in ("http", "mcp"):
        results = [payment.result for payment in history.payments if payment.protocol == protocol and payment.result]
        outcomes[f"{protocol} payment, sent again"] = counts = Counter(result["status"] for result in results)
        if not counts["ok"]:
            violations.append(f"no payment over {protocol} ended as ok")
    outcomes["revoked write"] = Counter(status for _, status in history.revoked_writes.values())
    outcomes |= features.count_outcomes()
    metrics = {
        "intents": len(history.sent),
        "sent again": history.duplicates,
        "faults": len(injector.injected),
        "connections left half-open": injector.dead_connection_count,
        "MB searched for secrets": sum(detector.searched_bytes.values()) // 10**6,
        **features.count_repeats(),
        "results": agent.results_read,
        "unknown, then settled": len({result["id"] for result in history.results if result.get("revision")}),
        "effects in the ERP": len(effects) - initial_effect_count,
        **{account: round(change) for account, change in invariants.compute_total_changes(before, after).items()},
        f"most calls at once, of {limit}": after["peak_concurrency"],
        "seconds": round(time.monotonic() - started_at),
    }
    return ChaosReport(violations, dict(sorted(outcomes.items())), injector.injected, metrics)
