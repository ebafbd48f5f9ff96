"""A write takes effect at most once, and its result agrees with the backend."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Consumer, KafkaException, TopicPartition

from reach.protocol.errors import Conflict
from support.concurrent_scenarios import run_concurrently
from support.consistency_checker import find_violations
from support.service_fixtures import PartitionedRawAgent, publish_shop_service
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive

ITEM = {"sku": "P-1013", "quantity": 1}


def reserve_stock(shop, session=None, params=ITEM, **options):
    return shop.client.begin(session).invoke(shop("stock.reserve"), params, **options)


@run_concurrently
def test_the_same_id_gives_the_stored_outcome_and_other_content_is_invalid(shop):
    call_id, key = shop.create_call_id()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda _: reserve_stock(shop, id=call_id), range(6)))
    other = reserve_stock(shop, params={**ITEM, "quantity": 2}, id=call_id)
    assert (other.status, other.error.code) == ("invalid", "id_reused")
    results += [reserve_stock(shop, id=call_id, attempt=5), shop.client.result(call_id)]
    [effect] = shop.erp.get_effects(key)
    assert [item.payload for item in results] == [{"hold_id": effect["result"]["hold_id"]}] * 8


@run_concurrently
def test_a_write_that_the_backend_refused_is_not_tried_again(shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[key] = "refuse"
    assert reserve_stock(shop, id=call_id).status == "failed"
    del shop.erp.faults[key]
    assert reserve_stock(shop, id=call_id, attempt=2).status == "failed"
    assert not shop.erp.get_effects(key)


@run_concurrently
def test_a_numbered_write_joins_an_identical_open_one_of_its_session(platform, shop):
    call_id, key = shop.create_call_id()
    session, shop.erp.faults[key] = call_id, (gate := threading.Event())
    reserve_stock(shop, session, id=call_id, wait=0)
    wait_until(lambda: key in shop.erp.received_keys)
    retry = reserve_stock(shop, session, wait=0)
    assert shop.wait_for_result(retry.id, "running").joined == call_id
    others = [reserve_stock(shop, session, id=shop.create_call_id()[0]), reserve_stock(shop, f"another-{session}")]
    gate.set()
    assert shop.wait_for_result(retry.id, "ok").payload == shop.wait_for_result(call_id, "ok").payload
    assert not shop.erp.get_effects(retry.reach_id)
    for item in [*others, reserve_stock(shop, session)]:
        assert item.ok and not item.joined and len(shop.erp.get_effects(item.reach_id)) == 1


@run_concurrently
def test_a_dropped_reply_is_one_write_that_is_unknown_until_reconciled(shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[key] = "drop_reply"
    shop.erp.hidden_keys.add(key)
    first = reserve_stock(shop, call_id, id=call_id)
    retry = reserve_stock(shop, call_id)
    assert (first.status, first.error.retryable, retry.status, retry.joined) == ("unknown", False, "unknown", call_id)
    assert reserve_stock(shop, call_id, id=call_id, attempt=2).status == "unknown"
    shop.erp.hidden_keys.remove(key)
    settled, [effect] = shop.wait_for_result(call_id, "ok"), shop.erp.get_effects(key)
    assert (settled.revision, settled.payload) == (1, {"hold_id": effect["result"]["hold_id"]})
    assert shop.wait_for_result(retry.id, "ok").payload == settled.payload
    assert not shop.erp.get_effects(retry.reach_id)


@run_concurrently
def test_operator_settles_a_write_that_no_hook_can_find(platform, shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[key] = "drop_reply"
    shop.erp.hidden_keys.add(key)
    assert reserve_stock(shop, call_id, id=call_id).status == "unknown"
    retry = reserve_stock(shop, call_id)
    assert key in [item["reach_id"] for item in json.loads(platform.run_cli("unknown", "--json").stdout)]
    platform.run_cli("settle", retry.id, "--happened", "--payload", '{"hold_id": "H-7"}')
    assert (
        shop.wait_for_result(call_id, "ok").payload
        == shop.wait_for_result(retry.id, "ok").payload
        == {"hold_id": "H-7"}
    )
    with pytest.raises(Conflict, match="Only an unknown write"):
        platform.call_api("POST", "/v1/ledger/settle", {"id": call_id, "happened": False})


@run_concurrently
def test_write_absent_from_the_backend_is_settled_as_failed_and_can_be_resent(platform):
    with publish_shop_service(platform, timeout_s=3) as shop:
        shop.start_worker()
        call_id, key = shop.create_call_id()
        shop.erp.faults[key] = "drop_request"
        assert reserve_stock(shop, id=call_id).status == "unknown"
        assert reserve_stock(shop).ok  # The lookup finds this one, which shows that it works.
        assert shop.wait_for_result(call_id, "failed").error.code == "did_not_happen"
        del shop.erp.faults[key]
        second_attempt = reserve_stock(shop, id=call_id)
        assert (second_attempt.status, second_attempt.attempt, len(shop.erp.get_effects(key))) == ("ok", 2, 1)


@run_concurrently
def test_an_off_schema_reply_to_a_write_is_ok_with_a_warning(shop):
    call_id, key = shop.create_call_id()
    shop.erp.faults[key] = "garble"
    result = reserve_stock(shop, id=call_id)
    assert result.ok and "hold_id" in result.warnings[0] and len(shop.erp.get_effects(key)) == 1


@run_concurrently
def test_a_timed_out_write_never_starts_and_a_refused_connection_is_safe_to_retry(platform):
    with publish_shop_service(platform, start_erp=False) as shop, shop.create_raw_agent() as agent:
        write = {"tool": shop("stock.reserve"), "params": ITEM}
        agent.send_intent("late", **write, ttl_s=1)
        assert agent.wait_for_status("late", "timeout")["started"] is False
        agent.send_intent("late", **write)  # A copy whose own deadline is an hour off.
        shop.start_worker()
        refused = reserve_stock(shop, id="refused")
        assert (refused.status, refused.started, refused.error.retryable) == ("failed", False, True)
        agent.wait_for_status("late", "timeout", times=2)
        with shop.erp:
            assert reserve_stock(shop, id="refused").ok
            agent.send_intent("late", **write)
            agent.wait_for_status("late", "timeout", times=3)
            agent.wait_for_status("refused", "ok")
            assert not find_violations(
                shop.agent, {"late": None, "refused": None}, agent.poll_results(), shop.erp.get_effects()
            )


def test_a_denied_write_stays_denied_after_a_rule_is_added_and_offsets_are_reset(platform, shop):
    name, key = platform.create_agent(f"tool:{shop('payment.charge')};approval:none")
    topic, router = platform.topics.intents, platform.stack.workers["router"]
    group = Consumer(
        {"bootstrap.servers": platform.env["REACH_KAFKA"], "group.id": platform.topics.get_group_id("router")}
    )
    partitions = [TopicPartition(topic, item) for item in group.list_topics(topic, 20).topics[topic].partitions]
    before = [TopicPartition(topic, item.partition, group.get_watermark_offsets(item, 20)[1]) for item in partitions]
    write = {"tool": shop("stock.reserve"), "params": ITEM}

    def reset_offsets():
        try:
            return group.commit(offsets=before, asynchronous=False)
        except KafkaException:
            return None  # The group is not empty yet.

    with PartitionedRawAgent(platform, name, key) as agent:
        agent.send_intent("denied", **write)
        agent.send_intent("done", tool=shop("payment.charge"), params={"customer_id": "C-1", "amount": 1})
        denied, done = agent.wait_for_status("denied", "denied"), agent.wait_for_status("done", "ok")
        platform.call_api("POST", "/v1/policy", {"rule": f"agent:{name};{shop.rule}"})
        router.stop()
        try:
            wait_until(reset_offsets)
        finally:
            group.close()
            router.start()
        assert (agent.wait_for_status("denied", "denied", times=2), agent.wait_for_status("done", "ok", times=2)) == (
            denied,
            done,
        )
        assert [len(shop.erp.get_effects(item["reach_id"])) for item in (denied, done)] == [0, 1]
        agent.send_intent("denied", **write, attempt=2)  # Only its sender can reopen it.
        agent.wait_for_status("denied", "ok")
        assert len(shop.erp.get_effects(denied["reach_id"])) == 1
