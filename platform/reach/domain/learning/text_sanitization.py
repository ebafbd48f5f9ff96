"""Removes private values from a lesson's text. Lessons reach every router, outlive the history and train models."""

from collections.abc import Iterable, Sequence
from typing import Any

from reach.domain.catalog.state import Catalog
from reach.domain.history.aggregate import CallAggregate, aggregate_events
from reach.domain.history.mask import PERSONAL_DATA_PATTERN, Mask
from reach.domain.history.masking import mask_events
from reach.domain.routing.parameter_extraction import fill_parameters
from reach.domain.routing.tokenization import normalize_text, split_words, strip_codes
from reach.protocol.errors import InvalidInput
from reach.protocol.tool import MASK

MAX_TEXT_LENGTH = 1000


def get_intent_field(aggregate: CallAggregate, name: str) -> Any:
    return (aggregate.call.other_fields or {}).get(name) if aggregate.call else None


def sanitize_text(text: str) -> str:
    """Return `text` without codes, long numbers and e-mail addresses. Raise InvalidInput if no word is left."""
    text = strip_codes(
        normalize_text(PERSONAL_DATA_PATTERN.sub(" ", normalize_text(text)).replace(MASK, " ").replace("\0", " "))
    )
    if not split_words(text):
        raise InvalidInput("The text holds no words to learn from.", code="no_text")
    return text[:MAX_TEXT_LENGTH]


def extract_lesson_text(aggregates: Sequence[CallAggregate], tool_ids: Iterable[str | None], catalog: Catalog) -> str:
    """Return the first text in `aggregates`, without the values that are sensitive to those calls or to `tool_ids`.

    Raise InvalidInput if there is no text, or if it may contain a sensitive value that cannot be located.
    """
    text_aggregate = next((aggregate for aggregate in aggregates if get_intent_field(aggregate, "text")), None)
    if text_aggregate is None:
        raise InvalidInput(
            "That call has no text, so there is no routing to learn from; give text= beside the tool.", code="no_text"
        )
    masked_aggregates = aggregate_events(
        mask_events([event for aggregate in aggregates for event in aggregate.events], catalog)
    )
    text: str = get_intent_field(masked_aggregates[text_aggregate.events[0].reach_id], "text")
    params: dict[str, Any] = {}
    for aggregate in aggregates:
        params |= (aggregate.target.params if aggregate.target else get_intent_field(aggregate, "params")) or {}
    for spec in (
        tool_version.spec for tool_id in tool_ids for tool_version in catalog.tool_versions.get(tool_id or "", ())
    ):
        known_params = (
            fill_parameters(get_intent_field(text_aggregate, "text"), spec.parameters, params) if spec.sensitive else {}
        )
        if missing := _collect_parameter_names(spec.parameters).intersection(spec.sensitive) - _collect_keys(
            known_params
        ):
            raise InvalidInput(
                f"The text may hold {min(missing)}, which {spec.tool_id} marks sensitive, so it is not kept. "
                "An administrator can reword it: `reach feedback add --text`.",
                code="may_be_sensitive",
            )
        mask = Mask(spec.sensitive)
        mask.add_sensitive_values(known_params)
        text = mask.mask_text(text)
    return sanitize_text(text)


def _iter_objects(value: Any) -> Iterable[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _iter_objects(item)


def _collect_keys(value: Any) -> set[str]:
    return {key for mapping in _iter_objects(value) for key in mapping}


def _collect_parameter_names(schema: dict[str, Any]) -> set[str]:
    return {
        name
        for mapping in _iter_objects(schema)
        if isinstance(mapping.get("properties"), dict)
        for name in mapping["properties"]
    }
