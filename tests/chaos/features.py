"""The part of a chaos run that covers budgets, undo, schedules and triggers."""

import json
from collections import Counter, defaultdict
from contextlib import contextmanager, suppress

from chaos import feature_invariants as checks
from chaos.automations import TRIGGER_NAMES, Automations
from chaos.budget_pools import MAX_OPEN_POOLS, BudgetPools
from reach.protocol.errors import Unavailable

# The features grow with the workload and not with time, so that a slow machine gets no more of them.
INTENTS_PER_POOL = 400
INTENTS_PER_EVENT = 50


class FeatureWorkload:
    def __init__(self, cluster, seed, detector):
        self._cluster = cluster
        self._pools = BudgetPools(cluster, seed, detector)
        self._automations = Automations(cluster, seed)

    @contextmanager
    def run_clients(self):
        configuration = self._pools.build_configuration() | self._automations.build_configuration()
        self._cluster.platform.call_api("POST", "/v1/configuration", {"files": {"a.json": json.dumps(configuration)}})
        self._cluster.groups |= self._automations.list_consumer_groups()
        with self._pools, self._automations:
            yield

    def send_workload(self, intent_count):
        """Start the pools and events that are due once the workload has sent `intent_count` intents."""
        self._pools.due_count = -(-intent_count // INTENTS_PER_POOL)
        self._automations.due_count = intent_count // INTENTS_PER_EVENT

    def mark_last_tick(self):
        self._automations.mark_last_tick()

    def count_unfinished(self):
        return self._pools.due_count - self._pools.finished_count + self._automations.count_unfinished()

    def send_unexercised_cases(self):
        """Start more pools or events if a case has not occurred yet, and return True if so."""
        effects = list(filter(checks.is_pool_effect, self._cluster.shop.erp.get_effects()))
        has_pool_cases = bool(checks.find_unexercised_pool_cases(self._pools.history, effects))
        has_event_cases = bool(checks.find_unexercised_automation_cases(self._automations.history))
        self._pools.due_count += MAX_OPEN_POOLS * has_pool_cases
        self._automations.due_count += len(TRIGGER_NAMES) * 3 * has_event_cases
        return has_pool_cases or has_event_cases

    def try_pause_schedule(self):
        with suppress(Unavailable):
            return self._cluster.platform.call_api("POST", "/v1/schedules/ticks/pause", {})

    def read_final_state(self):
        self._pools.read_final_state()
        self._automations.count_unfinished()

    def find_violations(self, effects):
        pools, automations = self._pools.history, self._automations.history
        pool_effects = list(filter(checks.is_pool_effect, effects))
        unexercised_cases = checks.find_unexercised_pool_cases(pools, pool_effects)
        unexercised_cases += checks.find_unexercised_automation_cases(automations)
        return [
            *self._pools.errors,
            *self._automations.errors,
            *checks.check_compensation_requests(self._cluster.shop.erp.compensation_requests),
            *checks.check_budgets(pools, pool_effects),
            *checks.check_undos(pools, pool_effects),
            *checks.check_automations(automations, list(filter(checks.is_automation_effect, effects))),
            *(f"the run never had {case}" for case in unexercised_cases),
        ]

    def count_outcomes(self):
        outcomes = defaultdict(Counter)
        for call in self._pools.history.calls.values():
            if result := call.result:
                outcomes[f"{'plan' if result.get('saga') else 'write'} under a budget"][result["status"]] += 1
        outcomes["write in an undone session"] = Counter(self._pools.history.undo_states.values())
        for call_id, status in self._automations.history.statuses.items():
            kind, name, _ = call_id.split(":", 2)
            outcomes["tick" if kind == "schedule" else f"{name} event"][status] += 1
        return outcomes

    def count_repeats(self):
        events = self._automations.history.acknowledged_events
        return {
            "undos confirmed": self._pools.history.confirmations["accepted"],
            "undos repeated": self._pools.history.confirmations["repeated"],
            "events sent again": events.total() - len(events),
            "subscriptions resumed": len(self._automations.history.resumed_events),
        }
