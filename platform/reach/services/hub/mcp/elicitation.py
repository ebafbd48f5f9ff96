"""Decides what to ask the user after a result, and which intent each answer sends.

The state of a question fixes the id of that intent, so a request that is replayed with it never writes twice. An answer
only selects an ordinary intent: policy and approvals then apply to it as to any other.
"""

from typing import Any, NamedTuple

from mcp import types

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput
from reach.protocol.result import Result, ToolCard

CHOICE_KEY, CONSENT_KEY = "tool", "consent"
# The user must see all that they confirm. With longer parameters, the model gets the candidates instead.
MAX_MESSAGE_CHARS = 4000


class Question(NamedTuple):
    key: str
    request: types.ElicitRequest
    # For each answer, the intent fields that override those of the request's arguments. Consent has one answer, "".
    overrides: dict[str, dict[str, Any]]

    def build_result(self) -> types.InputRequiredResult:
        state = json_codec.encode([self.key, self.request.model_dump(mode="json", by_alias=True), self.overrides])
        return types.InputRequiredResult(input_requests={self.key: self.request}, request_state=state.decode())


def parse_question(request_state: str) -> Question:
    """Return the question in `request_state`, which the server has already unsealed."""
    key, request, overrides = json_codec.decode(request_state)
    return Question(key, types.ElicitRequest.model_validate(request), overrides)


def _describe_candidate(card: ToolCard, params: dict[str, Any]) -> str:
    effect = "changes data" if card.effect == "write" else "reads only"
    return f"{card.tool} ({effect}) with {json_codec.encode(params).decode()}"


def _build_choice(intent: dict[str, Any], result: Result, new_id: str) -> Question | None:
    fields = {"id": intent["id"]} if "id" in intent else {"id": new_id, "joinable": True, "confirms": result.id}
    overrides, options, lines = {}, [], []
    for card in result.candidates or ():
        params = intent.get("params", {}) if card.params is None else card.params
        overrides[card.tool] = fields | {"tool": card.tool, "params": params}
        options.append({"const": card.tool, "title": f"{card.name} ({card.tool})"})
        lines.append(f"- {_describe_candidate(card, params)}")
    is_write = result.error is not None and result.error.code == "confirm_write"
    prompt = "This request would change data. Confirm the tool to run" if is_write else "Choose the tool to run"
    # JSON quoting keeps the model's text on one line, so that it cannot imitate a candidate.
    message = "\n".join([f"{prompt} for {json_codec.encode(intent.get('text')).decode()}:", *lines])
    if not options or len(message) > MAX_MESSAGE_CHARS:
        return None
    field = {"type": "string", "title": "Tool", "oneOf": options}
    schema = {"type": "object", "properties": {CHOICE_KEY: field}, "required": [CHOICE_KEY]}
    request = types.ElicitRequest(params=types.ElicitRequestFormParams(message=message, requested_schema=schema))
    return Question(CHOICE_KEY, request, overrides)


def _build_consent(intent: dict[str, Any], result: Result, url: str, overrides: dict[str, Any]) -> Question:
    message = f"{result.tool or 'This plan'} needs your consent to use your account. Open the page to give it."
    request = types.ElicitRequest(params=types.ElicitRequestURLParams(message=message, url=url))
    # A higher attempt reopens the ledger's entry, which otherwise repeats the denial.
    retry = {"id": result.id, "attempt": result.attempt + 1, "joinable": intent.get("joinable", "id" not in intent)}
    return Question(CONSENT_KEY, request, {"": overrides | retry})


def build_question(
    intent: dict[str, Any],
    overrides: dict[str, Any],
    result: Result,
    capability: types.ElicitationCapability,
    new_id: str,
) -> Question | None:
    """Return the question that can resolve `result`, if `capability` supports it.

    `intent` was sent with `overrides` from an earlier answer. `new_id` is the id of the call that a choice makes.
    """
    if result.status == "confirm" and (capability.form is not None or capability.url is None):
        return _build_choice(intent, result, new_id)
    error = result.error
    needs_consent = error and error.code == "consent_required" and result.started is False and not result.joined
    if needs_consent and error and error.url and capability.url is not None:
        return _build_consent(intent, result, error.url, overrides)
    return None


def read_answer(question: Question, response: types.ElicitResult) -> dict[str, Any] | None:
    """Return the intent fields that `response` selects, or None if the user refused. Raises InvalidInput."""
    if response.action != "accept":
        return None
    answer = (response.content or {}).get(CHOICE_KEY) if question.key == CHOICE_KEY else ""
    if not (isinstance(answer, str) and answer in question.overrides):
        raise InvalidInput(f"The answer's `{CHOICE_KEY}` must be one of {', '.join(question.overrides)}. Nothing ran.")
    return question.overrides[answer]
