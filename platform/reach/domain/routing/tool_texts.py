"""Builds the texts that represent a tool in the routing index."""

import re
from collections.abc import Iterable, Iterator, Mapping

from reach.domain.routing.tokenization import normalize_text, split_identifier
from reach.domain.routing.types import RoutingEntry, RoutingFeedback

EVIDENCE_WEIGHTS = {"definition": 1.0, "summary": 0.5, "name": 0.4, "route": 0.5, "tag": 0.15}
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|[。！？]")


def build_definition_text(entry: RoutingEntry) -> str:
    """Return the name, description and parameters of `entry` as one text."""
    title = split_identifier(entry.tool_id) if entry.name in ("", entry.tool_id) else entry.name
    return normalize_text(f"{title}: {entry.description} {'; '.join(_describe_fields(entry.parameters, 0))}")


def build_evidence_texts(entry: RoutingEntry) -> dict[str, str]:
    """Return each kind of evidence that `entry` has, as a text. The keys are those of EVIDENCE_WEIGHTS."""
    has_title = entry.name not in ("", entry.tool_id)
    texts = {
        "definition": build_definition_text(entry),
        "summary": entry.name if has_title else _SENTENCE_END.split(entry.description, maxsplit=1)[0],
        "name": split_identifier(entry.tool_id),
        "route": f"{entry.method} {_describe_path(entry.path)}" if entry.path else "",
        "tag": "" if entry.tool_id.startswith(f"{entry.group}.") else split_identifier(entry.group.rpartition("/")[2]),
    }
    return {kind: normalized for kind, text in texts.items() if (normalized := normalize_text(text))}


def build_example_texts(entry: RoutingEntry, trusted_examples: Iterable[RoutingFeedback] = ()) -> dict[str, float]:
    """Return the weight of each example of `entry`, and of each text of `trusted_examples`."""
    texts = {row.text: row.weight for row in trusted_examples}
    return texts | dict.fromkeys(filter(None, map(normalize_text, entry.examples)), 1.0)


def build_keyword_text(entry: RoutingEntry, evidence: Mapping[str, str]) -> str:
    """Return the part of `evidence` that keyword search reads. The definition already has the summary."""
    return " | ".join(
        text for kind, text in evidence.items() if kind == "definition" or (entry.path and kind != "summary")
    )


def _describe_path(path: str) -> str:
    """Describe `/users/{user_id}/apiKeys` as `users / {} / api keys`."""
    return " / ".join("{}" if part.startswith("{") else split_identifier(part) for part in path.split("/") if part)


def _describe_fields(schema: object, depth: int) -> Iterator[str]:
    if not isinstance(schema, Mapping) or depth > 6:
        return
    properties = schema.get("properties")
    # Sorted: PostgreSQL's jsonb reorders keys, and that must not change a route.
    for name, field in sorted(properties.items()) if isinstance(properties, Mapping) else ():
        if isinstance(field, Mapping):
            options = field["enum"][:20] if isinstance(field.get("enum"), list) else ()
            yield " ".join(map(str, [split_identifier(name), field.get("description", ""), *options]))
            yield from _describe_fields(field, depth + 1)
    yield from _describe_fields(schema.get("items"), depth + 1)
