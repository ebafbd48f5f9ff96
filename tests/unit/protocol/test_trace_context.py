import pytest

from reach.protocol.trace_context import build_trace_context

TRACEPARENT = f"00-{'1' * 32}-{'2' * 16}-01"


@pytest.mark.parametrize(
    ("tracestate", "expected"),
    [
        ("a=1,b=2", "a=1,b=2"),
        ("a=1,b=" + "x" * 600, "a=1"),
        ("a=" + "x" * 600, None),
        ("a=1\r\nX-Run-As: root", None),
        ("a=é", None),
        (7, None),
    ],
)
def test_only_a_tracestate_that_is_safe_in_a_header_is_passed_on(tracestate, expected):
    context = build_trace_context(TRACEPARENT, tracestate)
    assert (context["traceparent"], context.get("tracestate")) == (TRACEPARENT, expected)


def test_a_tracestate_is_dropped_with_an_invalid_traceparent():
    assert build_trace_context(TRACEPARENT + "\n", "a=1") == {}
