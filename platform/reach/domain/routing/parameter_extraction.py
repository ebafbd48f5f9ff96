"""Extracts parameter values from a text when they are unambiguous."""

import codecs
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from typing import Any

import jsonschema_rs

from reach.domain.routing.tokenization import FUNCTION_WORDS, UNSPACED_SCRIPT_RANGES, normalize_text
from reach.protocol import json_codec
from reach.protocol.schema_references import resolve_local_reference

Schema = Mapping[str, Any]

_LETTER = f"[^\\W_{UNSPACED_SCRIPT_RANGES}]"
# A whole code, number or date: 1000 does not match within P-1000, nor 500 within 1,500.
_VALUE = re.compile(rf"(?:(?<!{_LETTER})[-+#])?{_LETTER}+(?:(?:[-_.@/:+]+|(?<=\d),(?=\d{{3}}\b)){_LETTER}+)*")
_NEGATED = re.compile(
    r"(?:(?:\b(?:not|no|non|never|except|excluding|without|other than)|n['’]t)(?: (?:yet|been|in|the|for))*[ -]"
    r"|(?:(?<![是有在要])[不未没非]|除了)[是有在要]? ?)$",  # 有没有 asks; 没有 denies.
    re.IGNORECASE,
)


def fill_parameters(text: str, schema: Schema, given_params: Mapping[str, Any]) -> dict[str, Any]:
    """Return `given_params` plus each missing parameter that exactly one value in `text` matches.

    A value matches by the parameter's enum, else its pattern, else the shape of its example. Two values for one
    parameter, one value for two parameters, or a negated value ("not shipped") fill nothing.
    """
    text = normalize_text(text)
    fields = {name: _resolve_field_schema(field, schema) for name, field in schema.get("properties", {}).items()}
    mentions = {name: list(_iter_mentions(text, field)) for name, field in fields.items() if name not in given_params}
    field_counts = Counter(
        start for field_mentions in mentions.values() for start in {start for start, _ in field_mentions}
    )
    used_values = {str(value) for value in given_params.values()}
    filled = dict(given_params)
    for name, field_mentions in mentions.items():
        if len({repr(value) for _, value in field_mentions}) != 1:
            continue
        value = field_mentions[0][1]
        is_ambiguous = any(
            field_counts[start] > 1 or _NEGATED.search(text[max(0, start - 30) : start]) for start, _ in field_mentions
        )
        if (
            not is_ambiguous
            and value is not None
            and str(value) not in used_values
            and _is_within_limits(value, fields[name])
        ):
            filled[name] = value
    return filled


def accepts_code_in_text(text: str, schema: Schema) -> bool:
    """Return whether a code in `text`, such as SO-1003, matches a pattern in `schema` that depends on its letters."""
    codes = [word for word in _VALUE.findall(text) if re.search("[0-9]", word) and re.search("[A-Za-z]", word)]
    properties = schema.get("properties", {}) if codes else {}
    fields = (_resolve_field_schema(field, schema) for field in properties.values())
    patterns = [_compile_full_match(field["pattern"]) for field in fields if "pattern" in field]
    variants = [code.removeprefix("#") for code in codes]
    return any(
        pattern.is_valid(code) and not pattern.is_valid(_rotate_letters(code))
        for pattern in patterns
        for code in variants
    )


def _rotate_letters(code: str) -> str:
    """Return `code` with different letters. A pattern that also matches the result is too general to be useful."""
    return codecs.encode(code, "rot13")


def _resolve_field_schema(field: object, root: Schema, depth: int = 0) -> Schema:
    """Return the keywords of `field`, merged with those behind a local `$ref` or a nullable union."""
    if not isinstance(field, Mapping) or depth > 8:
        return {}
    options = [option for key in ("anyOf", "oneOf", "allOf") for option in field.get(key, ())]
    options = [option for option in options if option != {"type": "null"}]
    inner = options[0] if len(options) == 1 else None
    if "$ref" in field:
        inner = resolve_local_reference(dict(field), dict(root))
    return {**_resolve_field_schema(inner, root, depth + 1), **field}


def _iter_mentions(text: str, field: Schema) -> Iterator[tuple[int, Any]]:
    """Yield (offset, value) for each mention of `field` in `text`. The value is None if it only adds ambiguity."""
    if "enum" in field:
        yield from _iter_enum_mentions(text, field["enum"])
        return
    patterns = [field["pattern"]] if "pattern" in field else _derive_example_patterns(field)
    if not patterns:
        return

    def matches_pattern(value: str) -> bool:
        return any(_compile_full_match(pattern).is_valid(value) for pattern in patterns)

    for match in _VALUE.finditer(text):
        word = match[0]
        # "#1001" and "sku:P-1000" label their value.
        variants = (word, word.removeprefix("#"), re.sub(r"^[A-Za-z_]+:", "", word))
        if variant := next(filter(matches_pattern, variants), None):
            # A loose pattern fits any word, and a text of one word is the request, not its value.
            yield match.start(), None if word == text and word.isalpha() else _convert_value(variant, field)
        elif any(
            matches_pattern(part) or matches_pattern(part.upper()) for part in word.split("/") if not part.isalpha()
        ):
            yield match.start(), None


def _iter_enum_mentions(text: str, options: list[Any]) -> Iterator[tuple[int, Any]]:
    spans = []
    for option in options:
        if isinstance(option, bool) or not isinstance(option, str | int | float) or not normalize_text(str(option)):
            continue
        label = normalize_text(str(option))
        body = "[ _-]".join(map(re.escape, re.split("[ _-]", label))) if label[0] != "-" else re.escape(label)
        before = rf"(?<!{_LETTER})(?<!{_LETTER}[-_.])" if re.match(_LETTER, label[0]) else ""
        after = rf"(?![-_.]?{_LETTER})" if re.match(_LETTER, label[-1]) else ""
        is_code = label.isupper() and len(label) <= 3  # US is not "us".
        for match in re.finditer(before + body + after, text, 0 if is_code else re.IGNORECASE):
            is_function_word = match[0].lower() in FUNCTION_WORDS and not (is_code and len(label) > 1)
            spans.append((match.start(), match.end(), None if is_function_word else option))
    for start, end, value in spans:
        if not any(left <= start and end <= right and right - left > end - start for left, right, _ in spans):
            yield start, value


def _derive_example_patterns(field: Schema) -> list[str]:
    """Return a pattern for each example of `field`: B20417 gives a capital and five digits. Plain words give none."""
    declared_examples = field.get("examples")
    examples = [*(declared_examples if isinstance(declared_examples, list) else ()), field.get("example")]
    patterns = []
    for example in (normalize_text(str(example)) for example in examples if isinstance(example, str | int | float)):
        if re.fullmatch(r"[^@ ]+@[^@ ]+", example):
            patterns.append(r"[^@:/]+@[^@]+\.[A-Za-z]+")
        elif re.search("[0-9]", example) and _VALUE.fullmatch(example):
            patterns.append("".join(map(_get_character_class, example)))
    return patterns


def _get_character_class(character: str) -> str:
    return next((kind for kind in ("[0-9]", "[A-Z]", "[a-z]") if re.match(kind, character)), f"[{character}]")


@lru_cache(maxsize=4096)
def _compile_full_match(pattern: str) -> jsonschema_rs.Validator:
    # The engine that validates the call: the same regex dialect, with bounded backtracking.
    try:
        return jsonschema_rs.validator_for({"pattern": f"^(?:{pattern})$"})
    except ValueError:
        return jsonschema_rs.validator_for(False)


def _convert_value(word: str, field: Schema) -> str | json_codec.Number | None:
    kinds = field.get("type", "string")
    if "string" in kinds:
        return word
    if ("integer" in kinds or "number" in kinds) and re.fullmatch(r"-?[0-9]{1,100}", word):
        return int(word)
    is_decimal = "number" in kinds and re.fullmatch(r"-?[0-9]{1,100}\.[0-9]{1,100}", word)
    return json_codec.parse_decimal(word) if is_decimal else None


def _is_within_limits(value: str | json_codec.Number, field: Schema) -> bool:
    limits = {key: field[key] for key in ("minimum", "maximum", "minLength", "maxLength") if key in field}
    return not limits or jsonschema_rs.is_valid(*json_codec.replace_decimals([limits, value], Decimal))
