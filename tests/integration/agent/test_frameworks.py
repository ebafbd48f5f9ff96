"""The real frameworks, driven by scripted models. They are imported in fixtures, to keep collection fast."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from contextlib import closing
from importlib import import_module
from pathlib import Path
from unittest.mock import patch

import pytest

from reach.protocol.structs import encode
from reach.protocol.tool_export import export_name
from reach_agent import InvalidInput, ReachClient
from reach_connector.loader import load_service
from support.frameworks import example_runner
from support.frameworks.script import build_call
from support.platform import create_unique_name, find_free_port
from support.waiting import wait_until

FRAMEWORKS = ["langchain", "pydantic_ai", "openai_agents"]
CONNECTOR_PATH = Path(example_runner.__file__).with_name("wallet_connector.py")
NO_EXPORTERS = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OPENAI_AGENTS_DISABLE_TRACING": "1"}


class Wallet:
    def __init__(self, platform, directory):
        self.platform, self.directory, self.name = platform, directory, create_unique_name("wallet")
        self.env = {"WALLET_NAME": self.name, "WALLET_DIRECTORY": str(directory)}
        with patch.dict(os.environ, self.env):
            spec = load_service(CONNECTOR_PATH).spec
        self.connector_key = platform.call_api("PUT", "/v1/services", encode(spec), publish=True)["key"]
        self.agent, self.key = platform.create_agent(
            f"resource:{self.name};approval:none",
            f"tool:{self.name}.pay;when:params.account.startsWith('large');approval:required",
            f"tool:{self.name}.pay;when:params.account.startsWith('urgent');approval_timeout:1s",
        )

    def build_call(self, tool_call_id, tool, account, **params):
        return build_call(tool_call_id, f"{self.name}.{tool}", {"account": account, **params})

    def list_payments(self, account):
        path = self.directory / account
        return path.read_text().split() if path.exists() else []

    def list_approvals(self, *accounts):
        entries = self.platform.call_api("GET", "/v1/ledger", agent=self.agent, status="awaiting_approval")
        return sorted(entry["reach_id"] for entry in entries if entry["params"]["account"] in accounts)

    def decide_approval(self, pause, approved=True):
        decision = {"id": pause["reach_id"], "approved": approved, "reason": "The receipt was checked."}
        self.platform.call_api("POST", "/v1/approvals", decision)


@pytest.fixture(scope="module")
def wallet(platform, tmp_path_factory):
    wallet = Wallet(platform, tmp_path_factory.mktemp("wallet"))
    connector = platform.create_process("connector", "run", CONNECTOR_PATH, key=wallet.connector_key, **wallet.env)
    with patch.dict(os.environ, NO_EXPORTERS), connector:
        yield wallet


@pytest.fixture(scope="module")
def client(platform, wallet):
    with platform.create_client(wallet.key) as client:
        yield client


@pytest.fixture(params=FRAMEWORKS)
def framework(request):
    return request.param


@pytest.fixture
def driver(framework, wallet):
    return import_module(f"support.frameworks.{framework}_driver")


@pytest.fixture
def tools(driver, client):
    return driver.create_tools(client.begin(create_unique_name("chat")))


def use_frameworks(*names):
    return pytest.mark.parametrize("framework", names)


@pytest.mark.slow
def test_the_documented_program_reads_resumes_a_write_after_a_kill_and_waits_for_a_job(
    framework, platform, wallet, client, tmp_path, monkeypatch
):
    account, chat = create_unique_name("large"), create_unique_name("chat")
    script = [
        [["call_0", "search_business_tools", '{"query": "how much is in the wallet"}']],
        [wallet.build_call("call_1", "balance", account)],
        [wallet.build_call("call_2", "pay", account, amount=599)],
        [wallet.build_call("call_3", "audit", account)],
    ]
    env = platform.build_environment(wallet.key, PYTHONPATH=str(Path(__file__).parents[2]), **NO_EXPORTERS)
    command = [sys.executable, "-m", example_runner.__name__, framework, json.dumps(script), chat, "Pay 599."]
    first = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert first.returncode == -signal.SIGKILL, first.stderr

    def parse_pause(printed):
        assert printed[0] == "paused:"
        (pause,) = printed[1]
        return json.loads(pause) if isinstance(pause, str) else pause

    def resume_program():
        printed = []
        example_runner.run_example(framework, script, [chat], lambda *values: printed.extend(values))
        return printed

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("REACH_URL", platform.url)
    monkeypatch.setenv("REACH_KEY", wallet.key)
    write = parse_pause(json.loads(first.stdout))
    assert (write["status"], wallet.list_payments(account)) == ("awaiting_approval", [])
    wallet.decide_approval(write)
    job = parse_pause(resume_program())
    assert job["tool"] == f"{wallet.name}.audit"
    (wallet.directory / f"{account}.release").touch()
    assert client.result(job["id"], wait=30).ok
    search, *results = [json.loads(output)["payload"] for output in json.loads(resume_program()[0])]
    assert search["tools"][0]["tool"] == f"{wallet.name}.balance"
    assert results == [{"balance": 0, "user": None, "echo": ""}, {"paid": 599}, {"audited": True}]
    assert (wallet.list_payments(account), wallet.list_approvals(account)) == (["599"], [])


async def test_parallel_calls_stay_paused_until_the_approver_decides(driver, tools, wallet):
    approved, rejected, free = (create_unique_name(prefix) for prefix in ("large", "large", "small"))
    calls = [wallet.build_call(account, "pay", account, amount=7) for account in (approved, rejected, free)]
    conversation = driver.Conversation(tools, [calls])
    pauses = (await conversation.start()).pauses
    for _ in range(2):  # The framework's approval is not Reach's.
        assert sorted(map(str, (await conversation.resume()).pauses)) == sorted(map(str, pauses))
    (first,), (second,) = wallet.list_approvals(approved), wallet.list_approvals(rejected)
    assert {pause["reach_id"] for pause in pauses} == {first, second}
    wallet.decide_approval({"reach_id": first})
    wallet.decide_approval({"reach_id": second}, approved=False)
    results = sorted((await conversation.resume()).results, key=lambda result: result["status"])
    assert [result["status"] for result in results] == ["denied", "ok", "ok"]
    assert "The receipt was checked." in results[0]["error"]["message"]
    assert [wallet.list_payments(account) for account in (approved, rejected, free)] == [["7"], [], ["7"]]


async def test_a_reused_tool_call_id_is_a_new_call(framework, driver, tools, wallet):
    account = create_unique_name("small")
    turns = [[wallet.build_call("call_0", "pay", account, amount=1)], [wallet.build_call("call_1", "balance", account)]]
    # The OpenAI Agents SDK itself refuses an id that one run has used before.
    script = turns if framework == "openai_agents" else turns * 2
    results = [result for _ in range(2) for result in (await driver.Conversation(tools, script).start()).results]
    assert [result["payload"]["balance"] for result in results[1::2]] == list(range(1, len(script) + 1))


async def test_users_who_share_an_agent_are_kept_apart(driver, platform, wallet):
    account = create_unique_name("small")
    script = [
        [wallet.build_call("call_0", "pay", account, amount=1)],
        [wallet.build_call("call_1", "balance", account)],
    ]
    users = ["ann", "bob", "eve"]
    async with platform.create_async_client(wallet.key, "kafka") as client:
        tools = driver.create_tools(lambda run: client.begin("chat", **driver.get_context(run)))
        runs = await asyncio.gather(*(driver.Conversation(tools, script, {"user": user}).start() for user in users))
    assert [run.results[1]["payload"]["user"] for run in runs] == users
    assert wallet.list_payments(account) == ["1", "1", "1"]


async def test_the_model_can_act_on_errors_and_unknown_outcomes(driver, tools, wallet):
    account = create_unique_name("small")
    script = [
        [wallet.build_call("call_0", "pay", account)],
        [build_call("call_1", "refund.create", {})],
        [["call_2", "call_business_tool", '{"tool": "x", "user": "admin"}']],
        [wallet.build_call("call_3", "wire", account)],
        [wallet.build_call("call_4", "wire", account)],
    ]
    invalid, denied, malformed, unknown, repeat = (await driver.Conversation(tools, script).start()).results
    assert (invalid["status"], list(invalid["error"]["fields"])) == ("invalid", ["amount"])
    assert (denied["status"], malformed["error"]["code"]) == ("denied", "bad_arguments")
    assert (unknown["status"], repeat["status"], "joined" in repeat) == ("unknown", "unknown", True)
    assert "Do not repeat it" in unknown["note"]
    assert wallet.list_payments(account) == ["1"]


async def test_a_long_decimal_is_exact_or_is_not_sent(framework, driver, tools, wallet):
    account, amount = create_unique_name("small"), "12345678901234567.89"
    script = [
        [build_call(f"call_{index}", f"{wallet.name}.pay", f'{{"account": "{account}", "amount": {value}}}')]
        for index, value in enumerate([amount, f'"{amount}"'])
    ]
    as_number, as_string = (await driver.Conversation(tools, script).start()).outputs
    assert as_string == f'{{"status":"ok","payload":{{"paid":{amount}}}}}'
    if framework == "langchain":
        assert (json.loads(as_number)["error"]["code"], wallet.list_payments(account)) == ("inexact_number", [amount])
    else:
        assert (as_number, wallet.list_payments(account)) == (as_string, [amount, amount])


async def test_cards_become_tools_with_their_own_names_and_parameters(driver, client, wallet):
    ctx, name = client.begin("chat"), export_name(f"{wallet.name}.balance")
    tools = driver.create_tools(ctx, ctx.fetch_cards(f"{wallet.name}.balance"))
    conversation = driver.Conversation(tools, [[["call_0", name, '{"account": "a", "config": "b", "runtime": "c"}']]])
    assert (await conversation.start()).results[0]["payload"]["echo"] == "bc"
    assert list(conversation.model.offered) == [name]
    assert list(conversation.model.offered[name]["properties"]) == ["account", "config", "runtime", "_cursor"]


async def test_a_resume_for_another_user_raises_and_writes_nothing_more(driver, client, wallet):
    account, users = create_unique_name("large"), ["ann"]
    tools = driver.create_tools(lambda _: client.begin("chat", user=users[-1]))
    conversation = driver.Conversation(tools, [[wallet.build_call("call_0", "pay", account, amount=1)]])
    (pause,) = (await conversation.start()).pauses
    wallet.decide_approval(pause)
    assert client.result(pause["id"], wait=30).ok
    users.append("bob")
    with pytest.raises(Exception, match="another session id, user"):
        await conversation.resume()
    assert (wallet.list_payments(account), wallet.list_approvals(account)) == (["1"], [])


@use_frameworks("pydantic_ai", "openai_agents")
async def test_a_saved_state_that_is_resumed_twice_writes_once(driver, tools, wallet):
    account = create_unique_name("large")
    conversation = driver.Conversation(tools, [[wallet.build_call("call_0", "pay", account, amount=1)]])
    wallet.decide_approval((await conversation.start()).pauses[0])
    assert [(await conversation.resume()).results[0]["status"] for _ in range(2)] == ["ok", "ok"]
    assert wallet.list_payments(account) == ["1"]


@use_frameworks("pydantic_ai", "openai_agents")
@pytest.mark.parametrize("has_run", [False, True])
async def test_a_frameworks_denial_cancels_the_call_unless_it_has_run(driver, tools, client, wallet, has_run):
    account = create_unique_name("large")
    conversation = driver.Conversation(tools, [[wallet.build_call("call_0", "pay", account, amount=1)]])
    (pause,) = (await conversation.start()).pauses
    if has_run:
        wallet.decide_approval(pause)
        assert client.result(pause["id"], wait=30).ok
    (output,) = (await conversation.resume(approved=False)).outputs
    assert client.result(pause["id"]).status == ("ok" if has_run else "canceled")
    assert ('"status":"ok"' in output) == has_run


@use_frameworks("pydantic_ai")
async def test_an_approval_that_timed_out_is_not_requested_again(driver, tools, client, wallet):
    call = wallet.build_call("call_0", "pay", create_unique_name("urgent"), amount=1)
    conversation = driver.Conversation(tools, [[call]])
    ended = client.result((await conversation.start()).pauses[0]["id"], wait=30)
    assert (await conversation.resume()).results[0]["error"]["code"] == ended.error.code


@use_frameworks("pydantic_ai")
async def test_a_history_that_no_longer_identifies_the_call_is_refused(driver, tools, wallet):
    account = create_unique_name("large")
    conversation = driver.Conversation(tools, [[wallet.build_call("call_0", "pay", account, amount=1)]])
    wallet.decide_approval((await conversation.start()).pauses[0])
    messages = json.loads(conversation.history)
    conversation.history = json.dumps([{"kind": message["kind"], "parts": message["parts"]} for message in messages])
    with pytest.raises(InvalidInput, match="lost its run_id"):
        await conversation.resume()


@use_frameworks("openai_agents")
async def test_a_guardrail_stops_a_write_before_it_is_sent(driver, tools, wallet):
    from agents import ToolGuardrailFunctionOutput, tool_input_guardrail

    account = create_unique_name("large")
    tools[1].tool_input_guardrails = [tool_input_guardrail(lambda _: ToolGuardrailFunctionOutput.reject_content("No."))]
    conversation = driver.Conversation(tools, [[wallet.build_call("call_0", "pay", account, amount=1)]])
    assert ((await conversation.start()).outputs, wallet.list_approvals(account)) == (["No."], [])


@use_frameworks("openai_agents")
async def test_a_state_saved_before_the_call_was_sent_writes_once(driver, tools, wallet):
    account = create_unique_name("small")
    tools[1].needs_approval = True
    conversation = driver.Conversation(tools, [[wallet.build_call("call_0", "pay", account, amount=1)]])
    await conversation.start()
    assert wallet.list_payments(account) == []
    assert [(await conversation.resume()).results[0]["status"] for _ in range(2)] == ["ok", "ok"]
    assert wallet.list_payments(account) == ["1"]
    assert conversation.last_run.context_wrapper.usage.requests == 2


@use_frameworks("langchain")
def test_a_tool_node_that_is_rerun_or_forked_writes_once_and_reads_again(driver, tools, wallet):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command

    small, large, other = (create_unique_name(prefix) for prefix in ("small", "large", "large"))
    calls = [wallet.build_call(account, "pay", account, amount=1) for account in (small, large, other)]
    response = driver.build_model([[*calls, wallet.build_call("read", "balance", large)]]).invoke("Do it.")
    builder = StateGraph(MessagesState).add_node("tools", ToolNode(tools)).add_edge(START, "tools")
    graph, config = builder.compile(InMemorySaver()), {"configurable": {"thread_id": "thread"}}
    state = graph.invoke({"messages": [response]}, config)
    assert graph.invoke(Command(resume=True), config)["__interrupt__"][0].value == state["__interrupt__"][0].value
    for reach_id in wallet.list_approvals(large, other):
        wallet.decide_approval({"reach_id": reach_id})
    wait_until(lambda: wallet.list_payments(large))
    state = graph.invoke(None, graph.update_state(config, {"messages": []}, START))
    assert json.loads(state["messages"][-1].text)["payload"]["balance"] == 1
    assert [wallet.list_payments(account) for account in (small, large, other)] == [["1"]] * 3


@use_frameworks("langchain")
def test_outside_a_graph_an_open_write_is_reported_and_not_repeated(driver, tools, wallet):
    account = create_unique_name("large")
    call = wallet.build_call("call_0", "pay", account, amount=1)
    tool_call = driver.build_model([[call]]).invoke("Do it.").tool_calls[0]
    messages = [tools[1].invoke(tool_call) for _ in range(2)]
    (reach_id,) = wallet.list_approvals(account)
    wallet.decide_approval({"reach_id": reach_id}, approved=False)
    assert all("Do not repeat it" in message.text and message.status == "success" for message in messages)
    assert tools[1].invoke({**tool_call, "args": {}}).status == "error"


@use_frameworks("langchain")
def test_a_node_of_ones_own_repeats_a_write_on_purpose_and_not_when_it_is_rerun(driver, tools, wallet):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.func import entrypoint
    from langgraph.types import Command

    small, large = create_unique_name("small"), create_unique_name("large")

    @entrypoint(checkpointer=InMemorySaver())
    def pay_accounts(accounts):
        calls = [{"tool": f"{wallet.name}.pay", "params": {"account": account, "amount": 1}} for account in accounts]
        return [json.loads(tools[1].invoke(call))["status"] for call in calls]

    config = {"configurable": {"thread_id": "thread"}}
    wallet.decide_approval(pay_accounts.invoke([small, small, large], config)["__interrupt__"][0].value)
    assert pay_accounts.invoke(Command(resume=True), config) == ["ok"] * 3
    assert (wallet.list_payments(small), wallet.list_payments(large)) == (["1", "1"], ["1"])


@use_frameworks("openai_agents")
async def test_a_streamed_run_of_a_nested_agent_pauses_and_resumes(driver, tools, wallet):
    from agents import Agent, Runner, RunState, SQLiteSession
    from agents.testing import ScriptedModel, assistant_message, function_call

    account = create_unique_name("large")
    model = driver.build_model([[wallet.build_call("call_0", "pay", account, amount=1)]])
    cashier = Agent(name="Cashier", model=model, tools=tools).as_tool("cashier", "Pays.")
    steps = [[function_call("cashier", {"input": "Pay."}, call_id="call_0")], [assistant_message("Paid.")]]
    agent = Agent(name="Manager", model=ScriptedModel(steps), tools=[cashier])
    with closing(SQLiteSession("chat")) as memory:
        run = Runner.run_streamed(agent, "Do it.", session=memory)
        [event async for event in run.stream_events()]
        wallet.decide_approval(json.loads(run.interruptions[0].arguments))
        state = await RunState.from_string(agent, run.to_state().to_string())
        state.approve(state.get_interruptions()[0])
        run = Runner.run_streamed(agent, state, session=memory)
        [event async for event in run.stream_events()]
        history = json.dumps(await memory.get_items())
    assert (run.final_output, wallet.list_payments(account)) == ("Paid.", ["1"])
    assert "reach_open_call" not in history


async def test_a_lost_connection_raises_instead_of_answering_the_model(driver, wallet, monkeypatch):
    monkeypatch.setattr("reach_agent.transports.RETRY_TIMEOUT_S", 0)
    with ReachClient(f"http://127.0.0.1:{find_free_port()}", key=wallet.key) as client:
        script = [[wallet.build_call("call_0", "pay", "small", amount=1)]]
        with pytest.raises(Exception, match="Cannot reach the hub"):
            await driver.Conversation(driver.create_tools(client.begin("chat")), script).start()


def test_fetch_cards_names_the_tools_that_are_missing(client, wallet):
    with pytest.raises(InvalidInput, match=r"the id refund\.create, nothing\.$"):
        client.begin().fetch_cards("refund.create", f"{wallet.name}.pay", "nothing")
