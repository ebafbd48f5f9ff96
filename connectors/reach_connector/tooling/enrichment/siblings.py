"""Find the tools that resemble a tool. It compares words, so that it works without the routing model."""

import heapq
import math
from collections import defaultdict
from collections.abc import Sequence

from reach.protocol.tool import ToolSpec
from reach_connector.tooling.authoring.lint import split_terms
from reach_connector.tooling.importers.naming import split_words

SIBLING_COUNT = 8
COMPARED_DESCRIPTION_CHARS = 100
MAX_TOOLS_PER_TERM = 1000  # A more frequent term distinguishes little, and would make the search quadratic.


class SiblingIndex:
    def __init__(self, tools: Sequence[ToolSpec]) -> None:
        self._tools = tools
        terms_by_tool = [_extract_terms(tool) for tool in tools]
        self._indexes_by_term: dict[str, list[int]] = defaultdict(list)
        for index, terms in enumerate(terms_by_tool):
            for term in terms:
                self._indexes_by_term[term].append(index)
        self._weights = {
            term: math.log(1 + len(tools) / len(indexes)) for term, indexes in self._indexes_by_term.items()
        }
        self._norms = [math.hypot(*map(self._weights.__getitem__, terms)) for terms in terms_by_tool]

    def find_siblings(self, tool: ToolSpec) -> list[ToolSpec]:
        """Return the other tools that are most similar to `tool`, by the cosine of their IDF-weighted terms."""
        scores: dict[int, float] = defaultdict(float)
        for term in _extract_terms(tool):
            if len(indexes := self._indexes_by_term[term]) <= MAX_TOOLS_PER_TERM:
                for index in indexes:
                    scores[index] += self._weights[term] ** 2 / self._norms[index]
        best_indexes = heapq.nlargest(SIBLING_COUNT + 1, scores, key=scores.__getitem__)
        return [self._tools[index] for index in best_indexes if self._tools[index] is not tool][:SIBLING_COUNT]


def _extract_terms(tool: ToolSpec) -> list[str]:
    words = split_words(tool.tool_id) + split_terms(f"{tool.name} {tool.description[:COMPARED_DESCRIPTION_CHARS]}")
    return sorted({word.removesuffix("s") for word in words} | {f"group:{tool.group}"})
