"""Tool definitions for function calling APIs, and their selection within a token budget."""

from collections.abc import Iterator, Sequence
from typing import Any

from reach.protocol import json_codec
from reach.protocol.result import ToolCard
from reach.protocol.schema_references import resolve_local_reference
from reach.protocol.tool_export import build_portable_schema, export_name, export_schema

# Tokenizers differ. Most give about four bytes of English JSON to a token, and one Chinese character, which is three.
BYTES_PER_TOKEN = 3
DEFAULT_MAX_TOKENS = 4000  # Enough for eight tools of an imported API, of which the last are abbreviated.
ABBREVIATION_NOTE = "(Abbreviated: it has more parameters or constraints than shown.)"
# From most to least detailed: levels of nested properties, and characters of each property's description.
ABBREVIATION_LEVELS = ((3, 160), (2, 160), (2, 0), (1, 0))
MAX_ABBREVIATED_DESCRIPTION_CHARS = 400
MAX_ABBREVIATED_ENUM_VALUES = 20


def _build_description(card: ToolCard) -> str:
    fields = [
        f"{name} ({description.rstrip('.')})" if description else name
        for name, description in (card.returns or {}).items()
    ]
    notes = ["Changes data." if card.effect == "write" else "", f"Returns {', '.join(fields)}." if fields else ""]
    return " ".join(filter(None, [card.description, *notes]))


def build_anthropic_tool(card: ToolCard) -> dict[str, Any]:
    # Model SDKs cannot write a Decimal. The router still checks each call against the exact schema.
    schema = json_codec.replace_decimals(export_schema(card), float)
    return {"name": export_name(card.tool), "description": _build_description(card), "input_schema": schema}


def build_openai_tool(card: ToolCard) -> dict[str, Any]:
    function = build_anthropic_tool(card)
    function["parameters"] = function.pop("input_schema")
    return {"type": "function", "function": function}


def estimate_tokens(card: ToolCard) -> int:
    return len(json_codec.encode(build_openai_tool(card))) // BYTES_PER_TOKEN + 1


def _abbreviate_schema(schema: Any, root: dict[str, Any], depth: int, description_chars: int) -> dict[str, Any]:
    """Return a schema that accepts all that `schema` does, with `depth` levels of properties and no references."""
    if not isinstance(schema, dict):
        return {}
    if isinstance(target := resolve_local_reference(schema, root), dict):
        schema = target | schema
    abbreviated = {key: schema[key] for key in ("type", "format") if key in schema}
    if description_chars and schema.get("description"):
        abbreviated["description"] = schema["description"][:description_chars]
    if 0 < len(schema.get("enum", ())) <= MAX_ABBREVIATED_ENUM_VALUES:
        abbreviated["enum"] = schema["enum"]
    if "items" in schema and "prefixItems" not in schema and depth >= 0:
        abbreviated["items"] = _abbreviate_schema(schema["items"], root, depth - 1, description_chars)
    if "properties" in schema and depth > 0:
        abbreviated["properties"] = {
            name: _abbreviate_schema(field, root, depth - 1, description_chars)
            for name, field in schema["properties"].items()
        }
        if "required" in schema:
            abbreviated["required"] = schema["required"]
    return abbreviated


def _abbreviate_card(card: ToolCard, level: tuple[int, int], *, required_only: bool = False) -> ToolCard:
    schema = build_portable_schema(card.parameters)
    if required_only:
        required = {name: field for name, field in schema["properties"].items() if name in schema.get("required", ())}
        schema = schema | {"properties": required}
    description = f"{card.description[:MAX_ABBREVIATED_DESCRIPTION_CHARS]} {ABBREVIATION_NOTE}"
    parameters = _abbreviate_schema(schema, card.parameters, *level)
    return card.model_copy(update={"description": description, "parameters": parameters, "returns": None})


def _iter_forms(card: ToolCard, *, may_drop_parameters: bool) -> Iterator[ToolCard]:
    """Yield `card`, and then ever less detailed forms of it."""
    yield card
    yield card.model_copy(update={"returns": None})
    for required_only in (False, True) if may_drop_parameters else (False,):
        for level in ABBREVIATION_LEVELS:
            yield _abbreviate_card(card, level, required_only=required_only)


def _fit_card(card: ToolCard, max_tokens: int, *, may_drop_parameters: bool) -> ToolCard:
    """Return the most detailed form of `card` that fits in `max_tokens` or, if none does, the shortest."""
    forms = []
    for form in _iter_forms(card, may_drop_parameters=may_drop_parameters):
        if estimate_tokens(form) <= max_tokens:
            return form
        forms.append(form)
    return min(forms, key=estimate_tokens)


def select_within_budget(cards: Sequence[ToolCard], max_tokens: int) -> list[ToolCard]:
    """Return the longest prefix of `cards` that fits in `max_tokens` when abbreviated, and at least the first card.

    The first card has a claim to half of `max_tokens`. Tokens that are left restore the cards' details, in order.
    No card is skipped, since a model without the better tool would call the worse one.
    """
    if sum(map(estimate_tokens, cards)) <= max_tokens:
        return list(cards)
    selected: list[ToolCard] = []
    free_tokens = max_tokens
    for card in cards:
        form = _fit_card(card, 0 if selected else max_tokens // 2, may_drop_parameters=False)
        if estimate_tokens(form) > max_tokens:
            form = _fit_card(card, free_tokens, may_drop_parameters=True)
        if selected and estimate_tokens(form) > free_tokens:
            break
        selected.append(form)
        free_tokens -= estimate_tokens(form)
    for index, form in enumerate(selected):
        available_tokens = free_tokens + estimate_tokens(form)
        detailed_form = _fit_card(cards[index], available_tokens, may_drop_parameters=False)
        if estimate_tokens(detailed_form) <= available_tokens:
            selected[index], free_tokens = detailed_form, available_tokens - estimate_tokens(detailed_form)
    return selected
