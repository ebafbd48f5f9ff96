import pytest

from reach.protocol.call import Call, Target
from reach.protocol.result import Outcome
from reach.protocol.tool import ToolSpec
from reach_connector.runtime.result_cache import ResultCache, get_cache_ttl_s

SPEC = ToolSpec(tool_id="t", version="1.0.0", name="t", description="", group="g", effect="read", cache_ttl_s=10)
CALL = Call(
    reach_id="r", id="1", agent="a", key_id="k", digest="d", received_at=0, routed_at=0, deadline=1, traceparent=""
)
TARGET = Target(
    tool="t", version="1.0.0", service="s", service_version="1.0.0", effect="read", params={"n": 1}, repeatable=True
)
OK = Outcome(status="ok", payload={"n": 1})


def test_cache_key_covers_the_caller_and_the_target():
    cache = ResultCache()
    cache.put(CALL, TARGET, OK, 10, ())
    assert cache.get(CALL.replace(id="2", session="other"), TARGET) == OK.model_copy(update={"cached": True})
    for change in ({"agent": "b"}, {"user": "ann"}, {"purpose": "quote"}):
        assert cache.get(CALL.replace(**change), TARGET) is None
    for change in ({"version": "1.0.1"}, {"params": {"n": True}}, {"as_of": "2027"}):
        assert cache.get(CALL, TARGET.replace(**change)) is None


@pytest.mark.parametrize(
    ("changes", "expected_ttl_s"),
    [
        ({}, 10),
        ({"cache_ttl_s": 0}, 0),
        ({"purposes": {"quote": {"cache_ttl_s": 60}}}, 60),
        ({"purposes": {"quote": {"cache_ttl_s": 0}}}, 0),
    ],
)
def test_entry_expires_after_the_ttl_of_its_tool_or_purpose(changes, expected_ttl_s):
    now, call = 0, CALL.replace(purpose="quote")
    cache = ResultCache(clock=lambda: now)
    cache.put(call, TARGET, OK, get_cache_ttl_s(ToolSpec.model_validate(SPEC.model_dump() | changes), call, TARGET), ())
    while cache.get(call, TARGET):
        now += 1
    assert now == expected_ttl_s


@pytest.mark.parametrize("bound", [{"max_entries": 10}, {"max_bytes": 470}])
def test_the_cache_is_bounded(bound):
    cache, targets = ResultCache(**bound), [TARGET.replace(params={"n": number}) for number in range(30)]
    for target in targets:
        cache.put(CALL, target, OK, 10, ())
    assert [cache.get(CALL, target) is not None for target in targets] == [False] * 20 + [True] * 10
