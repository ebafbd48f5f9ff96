"""The meta-tools of the MCP server and the intents they send. Each model's docstring is its tool description."""

from typing import Annotated, Any, Self

from mcp import types
from pydantic import BeforeValidator, Field, model_validator

from reach.protocol import json_codec
from reach.protocol.intent import Mode, Step, StrictModel
from reach.protocol.result import ToolCard
from reach.protocol.tool import ToolSpec
from reach.protocol.tool_export import CURSOR_HELP, build_portable_schema, export_name, export_schema
from reach.services.hub.mcp.output_schemas import build_output_schema

TTL_S = 120.0
ID_DESCRIPTION = (
    "Optional business key. The same id never makes a second write; give a new one to repeat an identical write."
)


def _parse_json_text(value: Any) -> Any:
    """Parse `value` if it is text: some hosts send a nested argument as a JSON string."""
    if not isinstance(value, str):
        return value
    try:
        return json_codec.decode(value.strip() or "{}")
    except ValueError as error:
        raise ValueError(f"is text that is not JSON ({error})") from None


def _parse_steps(value: Any) -> Any:
    steps = _parse_json_text(value)
    if not isinstance(steps, list):
        return steps
    return [
        step | {"params": _parse_json_text(step["params"])} if isinstance(step, dict) and "params" in step else step
        for step in steps
    ]


class SearchToolsArguments(StrictModel, title="Search"):
    """Find the business tools that fit a task, with their parameters. Do this before call_tool."""

    query: str = Field(description="What you want to do, in English or Chinese.")
    limit: int = Field(default=8, ge=1, le=20)

    def build_intent(self) -> dict[str, Any]:
        return {"find": {"text": self.query, "limit": self.limit}}


class _InvocationArguments(StrictModel):
    id: str | None = Field(default=None, description=ID_DESCRIPTION)
    purpose: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _reject_identity(cls, arguments: Any) -> Any:
        for name in ("user", "session"):
            if isinstance(arguments, dict) and name in arguments:
                raise ValueError(f"omit {name}; only the host sets it, with the header Reach-{name.title()}")
        return arguments

    def build_intent(self) -> dict[str, Any]:
        # A client re-issues a request whose response was lost, and MCP has no idempotency key.
        return {**self.model_dump(exclude_none=True), "ttl_s": TTL_S, "join_succeeded": True}


class CallToolArguments(_InvocationArguments, title="Call"):
    """Call a tool that search_tools found. If `final` is false, ask get_call for its id later; never call again."""

    tool: str | None = None
    text: str | None = Field(
        default=None, description="In place of tool: the user's request, for Reach to match. It never runs a write."
    )
    params: Annotated[dict[str, Any], BeforeValidator(_parse_json_text)] = {}
    cursor: str | None = Field(default=None, description=CURSOR_HELP)

    @model_validator(mode="after")
    def _require_tool_or_text(self) -> Self:
        # Models fill the optional arguments that they do not need with empty strings.
        self.tool, self.text, self.cursor = self.tool or None, self.text or None, self.cursor or None
        if not (self.tool or self.text):
            raise ValueError("give tool, or else text")
        return self


class RunPlanArguments(_InvocationArguments, title="RunPlan"):
    """Run several calls as one. If one fails, the writes before it are undone.

    A parameter may use an earlier step's result, as "${steps.STEP_ID.field}".
    """

    steps: Annotated[list[Step], BeforeValidator(_parse_steps)]
    mode: Mode | None = None


class GetCallArguments(StrictModel, title="Get"):
    """How an earlier call stands: a job, a call that awaits approval, or a write whose outcome was `unknown`."""

    id: str
    wait_s: float = Field(default=10, ge=0, le=30, description="How long to wait for it to be final.")


class CancelCallArguments(StrictModel, title="Cancel"):
    """Cancel a call that has not started, a running job, or a plan."""

    id: str

    def build_intent(self) -> dict[str, Any]:
        return {"cancel": self.id}


META_TOOLS: dict[str, type[StrictModel]] = {
    "search_tools": SearchToolsArguments,
    "call_tool": CallToolArguments,
    "run_plan": RunPlanArguments,
    "get_call": GetCallArguments,
    "cancel_call": CancelCallArguments,
}
# Listed on `/mcp/direct` with the caller's tools. No exported tool name starts with an underscore.
DIRECT_META_TOOLS = {"_get_call": "get_call", "_cancel_call": "cancel_call"}


def get_id_argument(schema: dict[str, Any]) -> str:
    """Return the call id's argument name on `/mcp/direct`: `_id`, with more underscores if `schema` uses that name."""
    name, properties = "_id", build_portable_schema(schema)["properties"]
    while name in properties:
        name = f"_{name}"
    return name


def _build_annotations(*, is_read: bool, is_destructive: bool, is_idempotent: bool) -> types.ToolAnnotations:
    return types.ToolAnnotations(
        read_only_hint=is_read,
        destructive_hint=is_destructive and not is_read,
        idempotent_hint=is_idempotent or is_read,
    )


def build_direct_tool(card: ToolCard, spec: ToolSpec | None) -> types.Tool:
    """Return the MCP tool for `card`. `spec` is None if this hub's catalog does not have that version yet."""
    schema = export_schema(card)
    if card.effect == "write":
        schema["properties"][get_id_argument(card.parameters)] = {"type": "string", "description": ID_DESCRIPTION}
    fields = "".join(f"\n- {name}: {meaning}" for name, meaning in (card.returns or {}).items())
    return types.Tool(
        name=export_name(card.tool),
        title=card.name,
        description=card.description + (fields and f"\nIts payload has:{fields}"),
        input_schema=schema,
        output_schema=build_output_schema(spec.returns if spec else None),
        annotations=_build_annotations(
            is_read=card.effect == "read",
            # Any write may overwrite data, so only one that can be undone counts as non-destructive.
            is_destructive=spec is None or spec.compensate is None or "deletes" in spec.dangers,
            is_idempotent=spec is not None and spec.idempotent,
        ),
    )


def build_meta_tool(name: str) -> types.Tool:
    model = META_TOOLS[DIRECT_META_TOOLS.get(name, name)]
    schema = model.model_json_schema()
    return types.Tool(
        name=name,
        description=schema.pop("description"),
        input_schema=schema,
        output_schema=build_output_schema(),
        annotations=_build_annotations(
            is_read=model in (SearchToolsArguments, GetCallArguments),
            is_destructive=True,
            is_idempotent=model is CancelCallArguments,
        ),
    )
