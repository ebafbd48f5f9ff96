"""Derive identifiers and descriptions that are valid in a manifest and in the model APIs."""

import hashlib
import re
import unicodedata
from collections import Counter
from collections.abc import Container, Sequence

MAX_NAME_CHARS = 64
MAX_SERVICE_NAME_CHARS = 32
WORD = re.compile(r"[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+")
TITLE_STOP_WORDS = re.compile(r"\b(swagger|open ?api|rest|apis?|v?\d+(\.\d+)*)\b", re.I)
MARKUP = re.compile(r"</?(a|b|blockquote|br|code|div|em|h\d|i|li|ol|p|pre|span|strong|table|t[dhr]|ul)\b[^<>]*>", re.I)


def _strip_accents(text: str) -> str:
    return "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))


def split_words(text: str) -> list[str]:
    return [word.lower() for word in WORD.findall(_strip_accents(text))]


def format_identifier(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", _strip_accents(text)).strip("_.-")


def derive_service_name(*titles: str) -> str:
    for title in titles:
        title = _strip_accents(title) if " " in title else " ".join(split_words(title))
        name = re.sub(r"[^a-z0-9]+", "_", TITLE_STOP_WORDS.sub("", title).lower()).strip("_").lstrip("_0123456789")
        if (
            name := (name + "_")[: MAX_SERVICE_NAME_CHARS + 1].rpartition("_")[0].strip("_")
            or name[:MAX_SERVICE_NAME_CHARS]
        ):
            return name
    return "imported"


def format_group_name(tag: str) -> str:
    """Return `tag` as the name of a subgroup, such as `custom_fields`."""
    return re.sub(r"[^\w.-]+", "_", tag.casefold()).strip("_")[:MAX_NAME_CHARS]


def format_variable_name(*parts: str) -> str:
    return "_".join(word for part in parts for word in split_words(part) or [_compute_digest(part)]).upper()


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:6]


def assign_tool_ids(service: str, operations: Sequence[tuple[str, str]]) -> list[str]:
    """Return a tool id for each (label, name) in `operations`.

    Every colliding name gets a digest of its label as a suffix. With a counter, reordering the description would assign
    one operation's id, and its policy rules, to another.
    """
    preferred_ids = [
        f"{service[:MAX_SERVICE_NAME_CHARS]}.{format_identifier(name) or 'operation'}" for _, name in operations
    ]
    normalized_ids = [re.sub(r"[_.-]+", "_", tool_id.lower()) for tool_id in preferred_ids]
    counts = Counter(normalized_ids)
    return [
        tool_id
        if len(tool_id) <= MAX_NAME_CHARS and counts[key] == 1
        else f"{tool_id[: MAX_NAME_CHARS - 7]}_{_compute_digest(label)}"
        for tool_id, key, (label, _) in zip(preferred_ids, normalized_ids, operations, strict=True)
    ]


def choose_parameter_name(wire_name: str, location: str, used_names: Container[str]) -> str:
    """Return `wire_name` if it is valid for a model and not in `used_names`, otherwise a name such as `body_id`."""
    name = wire_name if re.fullmatch(r"[\w.-]+", wire_name) else format_identifier(wire_name) or "value"
    if name in used_names:
        name = f"{location}_{name}"
    if len(name) > MAX_NAME_CHARS or name in used_names:
        name = f"{name[: MAX_NAME_CHARS - 7]}_{_compute_digest(location + wire_name)}"
    return name


def format_description(text: object, max_chars: int) -> str:
    """Return `text` as one line without HTML, truncated to `max_chars` at the end of a sentence if possible."""
    if not isinstance(text, str):
        return ""
    line = " ".join(MARKUP.sub(" ", text[: max_chars * 4]).split()).encode(errors="replace").decode()
    if len(line) <= max_chars:
        return line
    end = line.rfind(". ", max_chars // 3, max_chars)
    return line[: end + 1] if end > 0 else line[: max_chars - 1] + "…"


def build_name_and_description(name: str, summary: object, description: object = None) -> dict[str, str]:
    """Return a tool's `name` and `description`. Without `summary` and `description`, both are the words of `name`."""
    summary_text, description_text = format_description(summary, 300), format_description(description, 2000)
    name_as_text = " ".join(split_words(name)).capitalize() if name.isascii() else format_description(name, 300)
    if summary_text and not description_text.lower().startswith(summary_text.lower().rstrip(".")):
        description_text = f"{summary_text.rstrip('.')}. {description_text}" if description_text else summary_text
    return {
        "name": summary_text.rstrip(".") if 0 < len(summary_text) <= 80 else name_as_text,
        "description": description_text or name_as_text,
    }
