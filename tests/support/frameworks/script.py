"""The script that each framework's test model follows. It keeps no state, so that any process can continue it."""

import json
from typing import NamedTuple


class Run(NamedTuple):
    pauses: list  # The open calls, if the run paused.
    outputs: list  # Otherwise every tool output that the model saw, as text.

    @property
    def results(self):
        return [json.loads(output) for output in self.outputs]


def build_call(tool_call_id, tool, params):
    """Return a call of `call_business_tool`. `params` is a dict, or JSON text that is included as it is."""
    params = params if isinstance(params, str) else json.dumps(params)
    return [tool_call_id, "call_business_tool", f'{{"tool": "{tool}", "params": {params}}}']


def get_next_turn(script, outputs):
    """Return the tool calls of the first turn in `script` that has no `outputs` yet, or None after the last."""
    call_count = 0
    for turn in script:
        if (call_count := call_count + len(turn)) > len(outputs):
            return turn
    return None
