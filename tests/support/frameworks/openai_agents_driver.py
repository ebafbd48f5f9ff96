import json
import secrets

from agents import Agent, Model, ModelResponse, RunConfig, Runner, RunState, Usage
from agents.testing import assistant_message, function_call

from reach_agent.frameworks.openai_agents import create_tools
from support.frameworks.script import Run, get_next_turn


class ScriptedModel(Model):
    def __init__(self, script):
        self.script = script

    async def get_response(self, system_instructions, input, model_settings, tools, *_, **__):
        self.offered = {tool.name: tool.params_json_schema for tool in tools}
        outputs = [item["output"] for item in input if item.get("type") == "function_call_output"]
        turn = get_next_turn(self.script, outputs) or ()
        calls = [function_call(name, arguments, call_id=call_id) for call_id, name, arguments in turn]
        for call in calls:  # As the SDK's model for Chat Completions does.
            call.provider_data = {"response_id": secrets.token_hex(8)}
        return ModelResponse(calls or [assistant_message(json.dumps(outputs))], Usage(requests=1), None)

    def stream_response(self, *_, **__):
        raise NotImplementedError


build_model = ScriptedModel


class Conversation:
    def __init__(self, tools, script, context=None):
        self.model = build_model(script)
        self.agent = Agent(name="Test", tools=tools)
        self.context = context

    async def start(self):
        return await self._run("Do it.", context=self.context)

    async def resume(self, approved=True):
        state = await RunState.from_string(self.agent, self.state)
        for interruption in state.get_interruptions():
            (state.approve if approved else state.reject)(interruption)
        return await self._run(state)

    async def _run(self, run_input, **options):
        run = self.last_run = await Runner.run(self.agent, run_input, run_config=RunConfig(model=self.model), **options)
        if not run.interruptions:
            return Run([], json.loads(run.final_output))
        self.state = run.to_state().to_string()
        return Run([json.loads(interruption.arguments) for interruption in run.interruptions], [])


def get_context(tool_context):
    return tool_context.context


__all__ = ["Conversation", "build_model", "create_tools", "get_context"]
