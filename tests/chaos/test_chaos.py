import random
from collections import Counter

import pytest

from chaos.faults import ACTIONS, CONNECTIONS, NETWORK_ACTIONS, RESET, TARGETS, build_schedule
from chaos.mutations import MUTATIONS
from chaos.revocations import REVOCATION_METHODS
from chaos.run import ChaosOptions, run_chaos

SHORT_RUN = ChaosOptions(
    seed=1, intents=1200, faults=16, round_s=1, max_fault_duration_s=3, settle_timeout_s=0, late_commit_s=3
)


def test_full_schedule_is_seeded_and_covers_each_action_for_each_role():
    faults = build_schedule(random.Random(1), ChaosOptions.faults, 18)
    assert (
        faults
        == build_schedule(random.Random(1), ChaosOptions.faults, 18)
        != build_schedule(random.Random(2), ChaosOptions.faults, 18)
    )
    counts = Counter((fault.action, fault.role) for fault in faults)
    assert (len(faults), faults.count(RESET)) == (ChaosOptions.faults, 2)
    assert min(counts[action, role] for action in ACTIONS for role in TARGETS) >= 2
    assert min(counts[method, "backlog"] for method in REVOCATION_METHODS) >= 2
    broken = {(fault.action, (fault.role, fault.server)) for fault in faults if fault.server}
    assert broken == {(action, connection) for action in NETWORK_ACTIONS for connection in CONNECTIONS}


@pytest.mark.parametrize("name", MUTATIONS)
def test_mutation_replaces_attributes_that_exist(name):
    for patcher in MUTATIONS[name]():
        original, _ = patcher.get_original()
        with patcher as replacement:
            assert replacement is not original


@pytest.mark.timeout(900)
def test_a_short_run_has_no_violation(tmp_path):
    report = run_chaos(tmp_path, SHORT_RUN)
    assert not report.violations, "\n".join(report.violations)
    assert {fault.role for fault in report.faults} >= {*TARGETS, RESET.role, "backlog"}
