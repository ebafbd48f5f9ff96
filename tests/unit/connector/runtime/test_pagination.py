"""Pagination of a payload by `max_bytes`."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic_core import to_json

from reach.protocol.result import Outcome
from reach_connector import ToolError
from reach_connector.runtime.pagination import paginate_outcome

ORDERS = {"orders": [{"id": number, "note": "货" * 10} for number in range(40)], "total": 40}


def iter_pages(payload, max_bytes):
    outcome = Outcome(status="ok", payload=payload)
    page = paginate_outcome(outcome, max_bytes, None)
    while page.partial:
        yield page.payload
        page = paginate_outcome(outcome, None, page.cursor)
    yield page.payload


def get_leaves(value):
    if isinstance(value, dict | list):
        return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in get_leaves(item)]
    return list(value) if isinstance(value, str) else [repr(value)]


def test_pages_hold_whole_items_in_order_with_the_small_fields_first():
    pages = list(iter_pages(ORDERS, 200))
    assert (pages[0]["total"], len(pages[0]["orders"])) == (40, 3)
    assert [order for page in pages for order in page["orders"]] == ORDERS["orders"]


JSON = st.recursive(
    st.none() | st.integers(-(10**9), 10**9) | st.text(max_size=150),
    lambda inner: st.lists(inner, max_size=8) | st.dictionaries(st.text("abc货", max_size=4), inner, max_size=8),
    max_leaves=20,
)


@settings(derandomize=True, database=None, max_examples=60, deadline=None)
@given(st.lists(JSON, min_size=3, max_size=6))
def test_every_page_fits_and_nothing_is_lost_or_repeated(payload):
    pages = list(iter_pages(payload, 200))
    assert max(len(to_json(page)) for page in pages) <= 200
    assert sorted(get_leaves(pages)) == sorted(get_leaves(payload))


def test_a_cursor_is_refused_when_it_is_bad_or_the_data_has_changed():
    cursor = paginate_outcome(Outcome(status="ok", payload=ORDERS), 200, None).cursor
    for given_cursor, code in (
        (cursor, "stale_cursor"),
        ("货", "bad_cursor"),
        ("e30=", "bad_cursor"),
        (cursor[:9], "bad_cursor"),
    ):
        with pytest.raises(ToolError) as raised:
            paginate_outcome(Outcome(status="ok", payload={**ORDERS, "total": 41}), 200, given_cursor)
        assert raised.value.code == code
