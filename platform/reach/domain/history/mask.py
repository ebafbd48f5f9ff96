"""Replaces sensitive field values in JSON data and in free text."""

import json
import re
from collections.abc import Collection
from typing import Any
from urllib.parse import quote, quote_plus

from reach.protocol.json_codec import ExactDecimal
from reach.protocol.sensitive import is_credential_field, iter_sensitive_values
from reach.protocol.tool import MASK

# A shorter value is masked only as a whole word, so that a PIN of 100 leaves P-1000 readable.
MIN_SUBSTRING_MATCH_LENGTH = 6
# Card, account and phone numbers and e-mail addresses, which intent text may contain outside any parameter.
PERSONAL_DATA_PATTERN = re.compile(r"\d(?:[ -]?\d){8,}|[A-Za-z0-9._%+-]{1,64}@[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+")


class Mask:
    """Masks the fields in `names`, credential fields, and every other occurrence of their collected values."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = frozenset(names)
        self._values: set[str] = set()
        self._lengths: dict[str, set[int]] = {}  # By first character.

    @property
    def is_empty(self) -> bool:
        return not (self._names or self._values)

    def is_sensitive(self, name: str, value: Any = "") -> bool:
        return name in self._names or is_credential_field(name, value)

    def add_sensitive_values(self, data: Any, is_sensitive: bool = False) -> None:
        """Collect the values of the sensitive fields in `data`; with `is_sensitive`, collect all of its values."""
        for value in iter_sensitive_values(data, self._names, is_sensitive):
            if (text := value.strip()) in ("", MASK):
                continue
            # An error message may quote it as JSON, or as part of a URL.
            for form in {text, json.dumps(text)[1:-1], repr(text)[1:-1], quote(text, safe=""), quote_plus(text)}:
                self._values.add(folded := _fold_case(form))
                self._lengths.setdefault(folded[0], set()).add(len(folded))

    def mask_data(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {
                self.mask_text(name): MASK if self.is_sensitive(name, item) else self.mask_data(item)
                for name, item in data.items()
            }
        if isinstance(data, list):
            return [self.mask_data(item) for item in data]
        if isinstance(data, str):
            return self.mask_text(data)
        return MASK if type(data) in (int, float, ExactDecimal) and str(data) in self._values else data

    def mask_sentence(self, text: str) -> str:
        """Mask intent text: the collected values and, if any field is sensitive, PERSONAL_DATA_PATTERN."""
        return self.mask_text(PERSONAL_DATA_PATTERN.sub(MASK, text) if self._names else text)

    def mask_text(self, text: str) -> str:
        """Return `text` with each collected value replaced by MASK, ignoring case."""
        # A scan, not a regular expression: one payload can hold ten thousand sensitive values.
        folded, segments, masked_until = _fold_case(text), [], 0
        for start, character in enumerate(folded if self._values else ""):
            for length in self._lengths.get(character, ()):
                end = start + length
                if end > masked_until and end <= len(text) and folded[start:end] in self._values:
                    if length < MIN_SUBSTRING_MATCH_LENGTH and (
                        _is_inside_word(text, start) or _is_inside_word(text, end)
                    ):
                        continue
                    if start >= masked_until:
                        segments += [text[masked_until:start], MASK]
                    masked_until = end
        return "".join(segments) + text[masked_until:]


def _fold_case(text: str) -> str:
    lower = text.lower()
    return lower if len(lower) == len(text) else "".join(character.lower()[0] for character in text)


def _is_inside_word(text: str, position: int) -> bool:
    neighbors = text[max(position - 1, 0) : position + 1]
    return len(neighbors) == 2 and neighbors.isascii() and neighbors.isalnum()
