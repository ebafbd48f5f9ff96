import asyncio

import pytest
from structlog.testing import capture_logs

from reach.runtime import tasks


@pytest.mark.parametrize(("warning_interval_s", "expected_errors"), [(60, "ac"), (0, "abc")])
async def test_a_periodic_task_survives_failures_and_limits_its_warnings(
    monkeypatch, warning_interval_s, expected_errors
):
    monkeypatch.setattr(tasks, "WARNING_INTERVAL_S", warning_interval_s)
    errors = [OSError("a"), OSError("b"), None, OSError("c"), asyncio.CancelledError()]

    async def run_operation():
        if error := errors.pop(0):
            raise error

    with capture_logs() as logs, pytest.raises(asyncio.CancelledError):
        await tasks.run_periodically(0, "purge", run_operation)
    assert [entry["error"] for entry in logs] == [f"OSError('{name}')" for name in expected_errors]
