"""SIGKILL on each side of each commit point, under a stream of writes and plans that are also sent twice."""

import itertools
import random
import time
from contextlib import ExitStack

import pytest

from support.concurrent_scenarios import run_concurrently
from support.consistency_checker import find_violations, get_latest_results, is_unsettled
from support.platform import find_free_port
from support.service_fixtures import build_crashing_command, publish_shop_service

pytestmark = pytest.mark.exclusive

ITEM = {"sku": "P-1013", "quantity": 1}
PHASES = ("before_commit", "after_commit", "after_publish")
MAX_OPEN_CALLS = 40


def list_crash_points(actions, subjects, phases):
    return [":".join(point) for point in itertools.product(actions, subjects, phases)]


def build_checkout_steps(shop, sku):
    charge = {"customer_id": "C-1", "amount": 5, "hold_id": "${steps.hold.hold_id}"}
    order = {**ITEM, "customer_id": "C-1", "sku": sku}
    return [
        {"id": "who", "tool": shop("customer.get"), "params": {"customer_id": "C-1"}},
        {"id": "hold", "tool": shop("stock.reserve"), "params": ITEM, "after": ["who"]},
        {"id": "pay", "tool": shop("payment.charge"), "params": charge},
        {"id": "order", "tool": shop("order.create"), "params": order, "after": ["pay"]},
    ]


def stream_through_crashes(shop, crash_targets):
    """Send calls until each process has been killed at each of its crash points. Check and return all results."""
    write = {"tool": shop("stock.reserve"), "params": ITEM}
    plans = [{"steps": build_checkout_steps(shop, sku)} for sku in ("P-1013", "P-1007")]  # The second is sold out.
    kinds = [write, {**write, "background": True}, *plans]
    # Partitioning is round-robin, so a fixed cycle would give each worker only some kinds.
    generator = random.Random(0)
    sent, deadline = {}, time.monotonic() + 150

    def list_unreached_points():
        return [
            point
            for process, crash_points in crash_targets
            for point in crash_points
            if f"killed at {point}" not in process.log.read_text()
        ]

    with shop.create_raw_agent() as agent:

        def list_unsettled():
            last = get_latest_results(agent.poll_results())
            assert time.monotonic() < deadline, (
                list_unreached_points(),
                [last.get(call_id, call_id) for call_id in sent][-3:],
            )
            return [call_id for call_id in sent if call_id not in last or is_unsettled(last[call_id])]

        while list_unreached_points():
            if len(list_unsettled()) < MAX_OPEN_CALLS:
                call_id, fields = f"call-{len(sent)}", generator.choice(kinds)
                sent[call_id] = ["hold", "pay", "order"] if "steps" in fields else None
                for _ in range(1 + (generator.random() < 0.3)):
                    agent.send_intent(call_id, **fields)
            time.sleep(0.05)
        while list_unsettled():
            time.sleep(0.2)
        results = agent.poll_results()
    assert find_violations(shop.agent, sent, results, shop.erp.get_effects()) == []
    last = get_latest_results(results).values()
    assert {"completed", "compensated"} == {result["saga"]["state"] for result in last if "saga" in result}
    return results


@run_concurrently
def test_writes_and_plans_survive_a_connector_killed_around_its_claim_its_call_and_its_report(platform):
    with publish_shop_service(platform, timeout_s=3) as shop:
        replicas = [list_crash_points(("claim", "report"), [subject], PHASES[:2]) for subject in ("write", "step")]
        results = stream_through_crashes(
            shop, [(shop.start_worker(crash_points), crash_points) for crash_points in replicas]
        )
    settled = {result["status"] for result in results if result.get("revision") and "saga" not in result}
    assert settled == {"ok", "failed"}  # Some were lost after the ERP's commit, and some before.


@run_concurrently
def test_writes_and_plans_survive_a_hub_killed_around_each_commit(platform):
    crash_points = list_crash_points(("claim", "report"), ("write", "step"), PHASES)
    address = f"127.0.0.1:{find_free_port()}"
    hub = platform.create_process("hub", command=build_crashing_command(crash_points), REACH_HUB__LISTEN=address)
    with hub, publish_shop_service(platform, timeout_s=3) as shop:
        shop.start_worker(REACH_URL=f"http://{address}")
        stream_through_crashes(shop, [(hub, crash_points)])


@run_concurrently
def test_writes_and_plans_survive_coordinators_killed_around_each_commit(platform):
    """Three crashing coordinators run in addition to the platform's own."""
    with ExitStack() as stack:
        shop = stack.enter_context(publish_shop_service(platform, timeout_s=3))
        shop.start_worker()
        crash_targets = []
        for phase in PHASES:
            crash_points = [f"admit:write:{phase}", f"admit:step:{phase}", f"apply_step_reply:step:{phase}"]
            coordinator = platform.create_process("coordinator", command=build_crashing_command(crash_points))
            crash_targets.append((stack.enter_context(coordinator), crash_points))
        stream_through_crashes(shop, crash_targets)
