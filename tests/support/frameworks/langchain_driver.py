import json

from langchain.agents import create_agent
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command

from reach_agent.frameworks.langchain import create_tools
from support.frameworks.script import Run, get_next_turn


class ScriptedModel(BaseChatModel):
    script: list
    offered: dict = {}

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **_):
        functions = [convert_to_openai_tool(tool)["function"] for tool in tools]
        self.offered = {function["name"]: function["parameters"] for function in functions}
        return self

    def _generate(self, messages, *_, **__):
        outputs = [message.text for message in messages if isinstance(message, ToolMessage)]
        turn = get_next_turn(self.script, outputs) or ()
        calls = [{"id": call_id, "name": name, "args": json.loads(arguments)} for call_id, name, arguments in turn]
        message = AIMessage("" if calls else json.dumps(outputs), tool_calls=calls)
        return ChatResult(generations=[ChatGeneration(message=message)])


def build_model(script):
    return ScriptedModel(script=script)


class Conversation:
    def __init__(self, tools, script, context=None):
        self.model = build_model(script)
        self.agent = create_agent(self.model, tools, checkpointer=InMemorySaver())
        self.config = {"configurable": {"thread_id": "thread"}}
        self.context = context

    async def start(self):
        return await self._run({"messages": ["Do it."]})

    async def resume(self):
        interrupts = self.agent.get_state(self.config).interrupts
        return await self._run(Command(resume={pause.id: {"status": "ok", "approved": True} for pause in interrupts}))

    async def _run(self, graph_input):
        state = await self.agent.ainvoke(graph_input, self.config, context=self.context)
        pauses = [pause.value for pause in state.get("__interrupt__", ())]
        return Run(pauses, [] if pauses else json.loads(state["messages"][-1].text))


def get_context(runtime):
    return runtime.context


__all__ = ["Conversation", "build_model", "create_tools", "get_context"]
