"""Estimates the steps that a CEL expression takes on given data. Evaluation cannot be interrupted, so this runs first.

The library exposes no syntax tree, so the estimate follows the brackets in the tokens. The library also copies the
accumulated list at each iteration of `map` and `filter`, so their cost is quadratic in the list's length.
"""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

COPIES_PER_STEP = 20
# For each value that a loop's body handles, when its operators run in Python.
EXACT_STEPS_PER_VALUE = 3
CHARS_PER_COPY = 64
COLLECTING_MACROS = ("map", "filter")
LOOP_MACROS = (*COLLECTING_MACROS, "all", "exists", "exists_one", "existsOne")
SCALAR_FUNCTIONS = ("size", "has", "contains", "startsWith", "endsWith", "matches", "int", "uint", "double")
QUOTES = ("'''", '"""', "'", '"')
STRING_LITERALS = [rf"[bB]?[rR]{quote}.*?{quote}" for quote in QUOTES] + [
    rf"{quote}(?:\\.|[^\\])*?{quote}" for quote in QUOTES
]
TOKEN = re.compile("|".join([r"//[^\n]*", *STRING_LITERALS, r"\d[\w.]*", r"\w+", r"\S"]), re.S)


def _measure_size(value: Any) -> float:
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, list):
        return 1 + sum(map(_measure_size, value))
    return 1 + len(value) / CHARS_PER_COPY if isinstance(value, str) else 1


class TermShape:
    """An estimate of a term's value: its size in values, and its length and item shape as a collection."""

    def __init__(self, size: float = 1, length: float = 0, item_shape: TermShape | None = None) -> None:
        self.size, self.length, self._item_shape = size, length, item_shape

    def get_item_shape(self) -> TermShape:
        return self._item_shape or self

    def get_member_shape(self, key: str | None) -> TermShape:
        """Return the shape of the field `key`, or of an arbitrary element if `key` is None."""
        return self.get_item_shape()


class DataShape(TermShape):
    """The shape of a term that takes each of `values` in turn."""

    def __init__(self, values: Sequence[Any]) -> None:
        self._values = values
        self._member_shapes: dict[str | None, TermShape] = {}

    @cached_property
    def size(self) -> float:  # type: ignore[override]
        return sum(map(_measure_size, self._values)) / (len(self._values) or 1)

    @cached_property
    def length(self) -> float:  # type: ignore[override]
        return math.sqrt(sum(len(collection) ** 2 for collection in self._collections) / (len(self._values) or 1))

    @cached_property
    def _collections(self) -> list[Any]:
        return [value for value in self._values if isinstance(value, dict | list)]

    def get_item_shape(self) -> TermShape:
        return DataShape([item for collection in self._collections for item in collection])

    def get_member_shape(self, key: str | None) -> TermShape:
        if key not in self._member_shapes:
            if key is None:
                member_lists = (
                    collection.values() if isinstance(collection, dict) else collection
                    for collection in self._collections
                )
                members = [max(collection, key=_measure_size, default=None) for collection in member_lists]
            else:
                members = [collection.get(key) for collection in self._collections if isinstance(collection, dict)]
            self._member_shapes[key] = DataShape(members)
        return self._member_shapes[key]


def _combine_shapes(terms: list[TermShape]) -> TermShape:
    """Return the shape of `terms` combined by arbitrary operators."""
    if len(terms) == 1:
        return terms[0]
    items = [term.get_item_shape() for term in terms if term.length]
    item = max(items, key=lambda shape: shape.size, default=TermShape())
    return TermShape(sum(term.size for term in terms), sum(term.length for term in terms), item)


class _StepEstimator:
    def __init__(self, tokens: Sequence[str], steps_per_value: float) -> None:
        self._steps_per_value = steps_per_value
        self._tokens = list(reversed(tokens))
        self.steps = 0.0

    def _accept_token(self, token: str) -> bool:
        return self._tokens[-1:] == [token] and bool(self._tokens.pop())

    def read_terms(self, scope: Mapping[str, TermShape], evaluation_count: float) -> list[TermShape]:
        """Read tokens up to the closing bracket, in a position that is evaluated `evaluation_count` times."""
        terms: list[TermShape] = []
        follows_term = False
        while self._tokens and (token := self._tokens.pop()) not in (")", "]", "}"):
            count = len(terms)
            if follows_term and token in (".", "["):
                count -= 1
                terms.append(self._read_selection(terms.pop(), token, scope, evaluation_count))
            elif token in ("(", "[", "{"):
                elements = self.read_terms(scope, evaluation_count)
                combined, largest = _combine_shapes(elements), max(elements, key=lambda shape: shape.size, default=None)
                terms.append(combined if token == "(" else TermShape(1 + combined.size, len(elements), largest))
            elif token != "in" and (token[0].isalnum() or token[0] in "_'\""):
                is_call = self._accept_token("(")
                terms.append(
                    self._read_call(token, [], scope, evaluation_count) if is_call else scope.get(token) or TermShape()
                )
            follows_term = len(terms) > count
        return terms

    def _read_selection(
        self, receiver: TermShape, token: str, scope: Mapping[str, TermShape], evaluation_count: float
    ) -> TermShape:
        self._accept_token("?")
        if token == "[":
            key = self._tokens[-1]
            is_field_name = self._tokens[-2] == "]" and re.fullmatch(r"""['"][\w -]+['"]""", key)
            self.read_terms(scope, evaluation_count)
            return receiver.get_member_shape(key[1:-1] if is_field_name else None)
        name = self._tokens.pop()
        if not self._accept_token("("):
            return receiver.get_member_shape(name)
        if name not in LOOP_MACROS or self._tokens[-2:-1] != [","]:
            return self._read_call(name, [receiver], scope, evaluation_count)
        length, item = receiver.length, receiver.get_item_shape()
        iteration_count = evaluation_count * length
        body = _combine_shapes(self.read_terms({**scope, self._tokens.pop(): item}, iteration_count))
        self.steps += iteration_count * max(1, body.size * self._steps_per_value)
        if name not in COLLECTING_MACROS:
            return TermShape()
        result_item = body if name == "map" else item
        self.steps += iteration_count * length / 2 * result_item.size / COPIES_PER_STEP
        return TermShape(length * result_item.size, length, result_item)

    def _read_call(
        self, name: str, receivers: list[TermShape], scope: Mapping[str, TermShape], evaluation_count: float
    ) -> TermShape:
        arguments = receivers + self.read_terms(scope, evaluation_count)
        return TermShape() if name in SCALAR_FUNCTIONS else _combine_shapes(arguments)


@lru_cache(maxsize=16_384)
def _tokenize_if_looping(source: str) -> tuple[str, ...]:
    tokens = tuple(token for token in TOKEN.findall(source) if not token.startswith("//"))
    return tokens if any(token in LOOP_MACROS for token in tokens) else ()


def estimate_steps(source: str, variables: Mapping[str, Any], *, is_exact: bool = False) -> float:
    """Return the estimated step count of `source`, which must compile, on `variables`."""
    if not (tokens := _tokenize_if_looping(source)):
        return 0
    estimator = _StepEstimator(tokens, EXACT_STEPS_PER_VALUE if is_exact else 1 / COPIES_PER_STEP)
    estimator.read_terms({name: DataShape([value]) for name, value in variables.items()}, 1)
    return estimator.steps
