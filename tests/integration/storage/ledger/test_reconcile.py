"""A lookup that finds nothing settles a write as failed only when that is proof."""

import threading

import pytest

from support.concurrent_scenarios import run_concurrently
from support.teams import create_connector_team
from support.waiting import wait_until

pytestmark = pytest.mark.exclusive

TIMEOUT_S = 1
# The first lookups come before the timeout and the processing time have passed.
LOOKUP_COUNT = 4
LARGE_CODE = "A" * 1_000_000
HOOKS = {
    "correct": {"endpoint": "/effects/{idempotency_key}"},
    "mistyped": {"endpoint": "/efects/{idempotency_key}"},
    "paged": {"tool": "search", "params": {"key": "idempotency_key"}, "select": "0"},
}


class PaymentService:
    """A service with one write for each hook. Its backend has a mode for each write, given as a parameter."""

    def __init__(self, team, **hook_options):
        self.team, self.commits, self.may_commit = team, {}, threading.Event()
        search = team.build_tool("search", parameters=["key"], paging={"style": "link"}, returns=None)
        tools = [search]
        for name, hook in HOOKS.items():
            hook = {**hook, **hook_options, **({"tool": search["tool_id"]} if "tool" in hook else {})}
            options = {"effect": "write", "method": "POST", "timeout_s": TIMEOUT_S, "parameters": ["mode"]}
            tools.append(team.build_tool(name, endpoint="/pay/{mode}", reconcile=hook, **options))
        team.backend.respond = self.answer_request
        team.run_workers(team.register("1.0.0", *tools))

    def answer_request(self, request):
        route, _, argument = request.action.partition("/")
        if route == "pay":
            if argument == "late":
                self.may_commit.wait(60)
            if argument != "drop_request":
                self.commits[request.headers["Idempotency-Key"]] = argument
            return (200, {"code": "A-1"}) if argument in ("commit", "late") else (500, {})
        if route == "search" and "page" not in request.query:
            return 200, [], ("Link", f'<?key={request.query["key"]}&page=2>; rel="next"')
        if route == "search" and self.commits[request.query["key"]] == "commit":
            return 200, [{"code": "A-1"}]
        if route == "effects" and argument in self.commits:
            return 200, {"code": LARGE_CODE if self.commits[argument] == "large" else "A-1"}
        return 404, {}

    def send_payment(self, hook, mode, **options):
        return self.team.call(hook, {"mode": mode}, **options)

    def wait_for_lookups(self, result):
        """Return the call's status once it has been looked up LOOKUP_COUNT times, or is settled."""

        requests = self.team.backend.requests

        def get_status():
            names = (request.query["key"] if "page" in request.query else request.action for request in requests)
            count = sum(name.endswith(result.reach_id) for name in names)
            status = self.team.client.result(result.id).status
            return (count > LOOKUP_COUNT or status != "unknown") and status

        assert result.status == "unknown"
        return wait_until(get_status, 60, interval_s=0.5)

    def wait_for_status(self, result, status):
        wait_until(lambda: self.team.client.result(result.id).status == status, 60, interval_s=0.5)
        return self.team.client.result(result.id)


@pytest.fixture(scope="module")
def unbounded(platform, tmp_path_factory):
    with create_connector_team(platform, tmp_path_factory.mktemp("unbounded")) as team:
        yield PaymentService(team)


@pytest.fixture(scope="module")
def bounded(platform, tmp_path_factory):
    with create_connector_team(platform, tmp_path_factory.mktemp("bounded")) as team:
        yield PaymentService(team, max_processing_s=1)


@run_concurrently
def test_without_max_processing_s_a_late_commit_stays_unknown_until_it_is_found(unbounded):
    assert unbounded.send_payment("correct", "commit").ok
    result = unbounded.send_payment("correct", "late")
    try:
        assert unbounded.wait_for_lookups(result) == "unknown"
    finally:
        unbounded.may_commit.set()
    assert unbounded.wait_for_status(result, "ok").payload == {"code": "A-1"}


@run_concurrently
def test_a_large_finding_is_stored_by_reference(unbounded):
    result = unbounded.wait_for_status(unbounded.send_payment("correct", "large"), "ok")
    assert result.payload_url
    assert result.payload == {"code": LARGE_CODE}


def check_broken_lookup(payments, hook):
    assert payments.send_payment(hook, "commit").ok
    assert payments.wait_for_lookups(payments.send_payment(hook, "drop_reply")) == "unknown"


@run_concurrently
def test_a_mistyped_path_proves_nothing(unbounded):
    check_broken_lookup(unbounded, "mistyped")


@run_concurrently
def test_a_missing_later_page_proves_nothing(unbounded):
    check_broken_lookup(unbounded, "paged")


@run_concurrently
def test_with_max_processing_s_a_mistyped_path_proves_nothing(bounded):
    check_broken_lookup(bounded, "mistyped")


@run_concurrently
def test_with_max_processing_s_a_missing_later_page_proves_nothing(bounded):
    check_broken_lookup(bounded, "paged")


@run_concurrently
def test_with_max_processing_s_absence_settles_once_a_control_write_is_found(bounded):
    result = bounded.send_payment("correct", "drop_request")
    assert bounded.wait_for_lookups(result) == "unknown"
    assert bounded.send_payment("correct", "commit").ok
    settled = bounded.wait_for_status(result, "failed")
    assert (settled.error.code, settled.started) == ("did_not_happen", False)
