"""Finds literal matches in a text: tool ids, tool names and exclusion keywords."""

import re
from collections import defaultdict
from enum import IntEnum

from reach.domain.routing.keywords import stem_words
from reach.domain.routing.tokenization import is_unspaced, normalize_text, split_words
from reach.domain.routing.types import RoutingEntry

_IDENTIFIER = re.compile(r"[a-z0-9_]+(?:[.-][a-z0-9_]+)*")
_QUOTED = re.compile(r"""(?<![a-z0-9])["'`“‘「]([^"'`“”‘’「」]{1,80})["'`”’」]""")


class Mention(IntEnum):
    NONE = 0
    NAME = 1
    ID = 2


class NameMatcher:
    """Finds the tools that a text names.

    An id or name that is one plain word, such as `time`, is also ordinary language. It counts only
    as the whole text, or between quotes.
    """

    def __init__(self) -> None:
        self._by_id: dict[str, list[int]] = defaultdict(list)
        self._by_name: dict[str, list[int]] = defaultdict(list)
        self._lengths: dict[str, list[int]] = defaultdict(list)  # First word -> word counts of its names.

    def add_tool(self, row: int, entry: RoutingEntry) -> None:
        self._by_id[entry.tool_id.casefold()].append(row)
        for name in _list_names(entry):
            self._by_name[name].append(row)
            if _is_phrase(parts := name.split()) and len(parts) not in self._lengths[parts[0]]:
                self._lengths[parts[0]].append(len(parts))

    def remove_tool(self, row: int, entry: RoutingEntry) -> None:
        self._by_id[entry.tool_id.casefold()].remove(row)
        for name in _list_names(entry):
            self._by_name[name].remove(row)

    def find_mentions(self, text: str) -> dict[int, Mention]:
        """Return how `text` mentions each tool, by the tool's row."""
        text = text.casefold()
        words = split_words(text)
        names = [" ".join(words), *(" ".join(split_words(quoted)) for quoted in _QUOTED.findall(text))]
        phrases = (
            words[index : index + length] for index, word in enumerate(words) for length in self._lengths.get(word, ())
        )
        names += map(" ".join, filter(_is_phrase, phrases))
        known = {name for name in names if self._by_name.get(name)}
        longest = [name for name in known if not any(f" {name} " in f" {other} " for other in known - {name})]
        mentions = {row: Mention.NAME for name in longest for row in self._by_name[name]}
        for identifier in _IDENTIFIER.findall(text):
            if identifier == text or not identifier.isalnum():
                # A hyphenated id, such as check-in, may be meant as a plain word.
                kind = Mention.ID if identifier == text or re.search("[._]", identifier) else Mention.NAME
                mentions |= dict.fromkeys(self._by_id.get(identifier, ()), kind)
        return mentions


def _list_names(entry: RoutingEntry) -> set[str]:
    names = set()
    if entry.name != entry.tool_id or entry.name.isalnum():
        names.add(" ".join(split_words(normalize_text(entry.name))))
    if entry.tool_id.isalnum():
        names.add(entry.tool_id.casefold())
    return names - {""}


def _is_phrase(words: list[str]) -> bool:
    return len(words) >= (4 if all(map(is_unspaced, words)) else 2)


class ExclusionMatcher:
    """Matches `exclude_keywords` against one text: whole words in any inflection, also inside unspaced text."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._stems = _stem_text(text)

    def find_excluding_keyword(self, entry: RoutingEntry) -> str | None:
        return next(
            (keyword for keyword in entry.exclude_keywords if self._contains_keyword(normalize_text(keyword))), None
        )

    def _contains_keyword(self, keyword: str) -> bool:
        return _stem_text(keyword) in self._stems if split_words(keyword) else bool(keyword) and keyword in self._text


def _stem_text(text: str) -> str:
    return f" {' '.join(stem_words(split_words(text)))} "
