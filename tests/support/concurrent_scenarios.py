"""Run tests that mostly wait for leases and rebalances concurrently."""

import inspect
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


def run_concurrently(scenario):
    """Turn `scenario` into a test that starts on a thread with its module's `scenarios` fixture.

    `scenario` may take only module-scoped and session-scoped fixtures.
    """

    def test(scenarios):
        scenarios[scenario].result()

    test.scenario = scenario
    return test


@contextmanager
def start_scenarios(request):
    """Start the selected scenarios of the module of `request`, and yield their futures by function."""
    tests = [item.function for item in request.session.items if item.module is request.module]
    selected_scenarios = [test.scenario for test in tests if hasattr(test, "scenario")]
    arguments = {
        scenario: [request.getfixturevalue(name) for name in inspect.signature(scenario).parameters]
        for scenario in selected_scenarios
    }
    with ThreadPoolExecutor(len(selected_scenarios)) as pool:
        yield {scenario: pool.submit(scenario, *arguments[scenario]) for scenario in selected_scenarios}
