import json

from pydantic_ai import Agent, DeferredToolRequests, DeferredToolResults, ModelMessagesTypeAdapter
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel

from reach_agent.frameworks.pydantic_ai import ReachTools as create_tools
from support.frameworks.script import Run, get_next_turn


def build_model(script):
    def respond(messages, info):
        model.offered = {tool.name: tool.parameters_json_schema for tool in info.function_tools}
        outputs = [part.content for message in messages for part in message.parts if isinstance(part, ToolReturnPart)]
        turn = get_next_turn(script, outputs) or ()
        calls = [ToolCallPart(name, arguments, call_id) for call_id, name, arguments in turn]
        return ModelResponse(calls or [TextPart(json.dumps(outputs))])

    model = FunctionModel(respond)
    return model


class Conversation:
    def __init__(self, tools, script, context=None):
        self.model = build_model(script)
        self.agent = Agent(self.model, capabilities=[tools], output_type=[str, DeferredToolRequests])
        self.context = context

    async def start(self):
        return await self._run(user_prompt="Do it.")

    async def resume(self, approved=True):
        results = DeferredToolResults(approvals={call.tool_call_id: approved for call in self.requests.approvals})
        history = ModelMessagesTypeAdapter.validate_json(self.history)
        return await self._run(message_history=history, deferred_tool_results=results)

    async def _run(self, **arguments):
        run = await self.agent.run(deps=self.context, **arguments)
        if isinstance(run.output, str):
            return Run([], json.loads(run.output))
        self.history, self.requests = run.all_messages_json(), run.output
        return Run(list(run.output.metadata.values()), [])


def get_context(run_context):
    return run_context.deps


__all__ = ["Conversation", "build_model", "create_tools", "get_context"]
