import pytest

from reach.dev.supervisor import compute_restart_delay_s


@pytest.mark.parametrize(("last", "uptime", "expected"), [(0, 1, 0.5), (0.5, 1, 1), (16, 1, 30), (30, 600, 0.5)])
def test_restart_delay_doubles_only_while_uptime_is_short(last, uptime, expected):
    assert compute_restart_delay_s(last, uptime) == expected
