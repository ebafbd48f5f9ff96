"""Amounts, `per` values and periods."""

import random
from datetime import datetime
from decimal import Decimal

import pytest

from reach.domain.budgets.amounts import format_amount, parse_amount
from reach.domain.budgets.costs import normalize_per_value
from reach.domain.budgets.periods import find_period, parse_period_length
from reach.protocol.json_codec import ExactDecimal

LONGEST = "9" * 30 + "." + "9" * 30


@pytest.mark.parametrize(
    ("value", "expected"),
    [(5, "5"), (0.1, "0.1"), ("19.90", "19.9"), ("1e3", "1000"), (-0.0, "0"), (ExactDecimal(LONGEST), LONGEST)],
)
def test_an_amount_keeps_its_decimal_value(value, expected):
    assert format_amount(parse_amount(value)) == expected


@pytest.mark.parametrize(
    ("values", "problem"),
    [
        ([True, None, [1], "", "NaN", "Infinity", float("nan"), "1,000", "1_000", " 5", "٥"], "a decimal number"),
        (["1e99999999999999999999999"], "a decimal number"),
        ([-1, "-0.01"], "not be negative"),
        ([10**30, "1e999999999", "1e-31", "1e-999999999", 1e300], "30 digits"),
    ],
)
def test_any_other_value_is_no_amount(values, problem):
    for value in values:
        with pytest.raises(ValueError, match=problem):
            parse_amount(value)


def test_spellings_of_one_id_share_a_counter_and_other_ids_do_not():
    groups = [
        [1, 1.0, "1", "001", " 1 ", "1.00", "+1", "１", "0.1e1", Decimal("1.0")],
        [10, "1e1"],
        [-1],
        [0, -0.0, "00"],
        ["C-1", "c-1", "C-1\n", "Ｃ-1"],
        [True, "true"],
        [10**40],
        [10**40 + 1, str(10**40 + 1)],
        ["1e999999999"],
        [["a", 1], ["A", "1"]],
        [["a1"]],
        [{"a": 1, "b": 2}, {"b": "2", "a": 1.0}],
    ]
    forms = [{repr(normalize_per_value(value)) for value in group} for group in groups]
    assert [len(group_forms) for group_forms in forms] == [1] * len(groups)
    assert len(set().union(*forms)) == len(groups)


@pytest.mark.parametrize("value", [None, "", "  ", [], {}, ["a", None]])
def test_an_empty_value_has_no_counter(value):
    with pytest.raises(ValueError, match="null or empty"):
        normalize_per_value(value)


@pytest.mark.parametrize(
    ("length", "zone", "now", "start", "end"),
    [
        ("1d", "UTC", "2027-01-08T00:00Z", "2027-01-08T00:00Z", "2027-01-09T00:00Z"),
        ("1d", "Asia/Shanghai", "2027-01-08T17:00Z", "2027-01-09T00:00+08", "2027-01-10T00:00+08"),
        ("24h", "Europe/Berlin", "2027-10-31T22:30Z", "2027-10-31T00:00+02", "2027-11-01T00:00+01"),
        ("1h", "Asia/Kolkata", "2027-01-08T12:00Z", "2027-01-08T11:30Z", "2027-01-08T12:30Z"),
        ("1w", "UTC", "2027-01-10T23:59Z", "2027-01-04T00:00Z", "2027-01-11T00:00Z"),
        ("1mo", "UTC", "2028-02-29T12:00Z", "2028-02-01T00:00Z", "2028-03-01T00:00Z"),
        ("3mo", "UTC", "2027-12-31T12:00Z", "2027-10-01T00:00Z", "2028-01-01T00:00Z"),
        ("1y", "America/New_York", "2027-01-01T04:00Z", "2026-01-01T00:00-05", "2027-01-01T00:00-05"),
        # The clocks go back an hour: the day's last period takes the extra hour, and opens no further allowance.
        ("12h", "Europe/Berlin", "2027-10-31T22:30Z", "2027-10-31T10:00Z", "2027-11-01T00:00+01"),
    ],
)
def test_periods_follow_the_calendar_of_their_time_zone(length, zone, now, start, end):
    now, start, end = (datetime.fromisoformat(text).timestamp() for text in (now, start, end))
    assert find_period(length, zone, now) == (start, end)


@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Havana", "America/Santiago", "Australia/Lord_Howe"])
def test_periods_neither_overlap_nor_leave_gaps_when_clocks_change(zone):
    randomness = random.Random(1)
    for length in ("8h", "1d", "1w"):
        now = datetime.fromisoformat("2027-01-01T00:00Z").timestamp()
        period, year_end = find_period(length, zone, now), now + 366 * 86_400
        while period.end < year_end:
            previous, period = period, find_period(length, zone, period.end)
            assert previous.end == period.start < period.end
            for instant in (period.end - 0.001, randomness.uniform(*period)):
                assert find_period(length, zone, instant) == period


@pytest.mark.parametrize("text", ["", "d", "0d", "1.5d", "7h", "48h", "1 fortnight", "11y", "1M"])
def test_a_period_that_does_not_fit_the_calendar_is_refused(text):
    with pytest.raises(ValueError, match="period"):
        parse_period_length(text)
