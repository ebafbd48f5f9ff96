"""Rewrite a CEL expression so that its operators call expression_numbers.py.

The CEL library computes in 64 bits, and offers neither a syntax tree nor a way to replace an operator.
"""

import re
from collections.abc import Callable
from functools import partial

from reach.protocol import json_codec
from reach.protocol.expression_cost import STRING_LITERALS
from reach.protocol.expression_numbers import CONVERSIONS, CONVERT, OPERATE, box_number

NUMBER = r"(?:\d*\.\d+|\d+)(?:[eE][-+]?\d+)?"
STRING = rf"(?:[rR]?[bB])?(?:{'|'.join(STRING_LITERALS)})"
TOKEN = re.compile(rf"//[^\n]*|{STRING}|(?P<number>{NUMBER})(?![\w.])|\w+|[<>=!]=|&&|\|\||\S", re.S)
# From the loosest binding to the tightest. Each level associates to the left.
PRECEDENCE = (("<", "<=", ">", ">=", "==", "!=", "in"), ("+", "-"), ("*", "/", "%"))
SEPARATORS = (",", ":", "?", "&&", "||")
CLOSERS = (")", "]", "}", "")
OPERAND_ENDS = frozenset((*CLOSERS, *SEPARATORS, *(operator for level in PRECEDENCE for operator in level)))
ROUNDING_TOKENS = frozenset((*PRECEDENCE[1], *PRECEDENCE[2], *CONVERSIONS, "round"))


def may_round(source: str) -> bool:
    """Return False if the library alone evaluates `source` exactly, on data that has no long number."""
    # Any number literal of 15 characters with no exponent, also in hexadecimal, is exact as a double.
    tokens = [token[0] for token in TOKEN.finditer(source)]
    literals = (token for token in tokens if token.lstrip(".")[:1].isdigit())
    return not ROUNDING_TOKENS.isdisjoint(tokens) or any(len(text) > 15 or "e" in text.lower() for text in literals)


def box_literals(source: str) -> str:
    """Replace each number literal that CEL would refuse or round with its box. Raises ValueError on a huge one."""

    def replace_literal(token: re.Match[str]) -> str:
        boxed = token["number"] and box_number(json_codec.parse_number(token[0]))
        return repr(boxed) if isinstance(boxed, bytes) else token[0]

    return TOKEN.sub(replace_literal, source)


def rewrite_operators(source: str) -> str:
    """Turn `a + b - c` into `OPERATE(a, "+", b, "-", c)`, and likewise the conversions. `source` must compile."""
    return _Rewriter([token[0] for token in TOKEN.finditer(source) if not token[0].startswith("//")]).read_sequence()


class _Rewriter:
    def __init__(self, tokens: list[str]) -> None:
        self._tokens = ["", *reversed(tokens)]

    def read_sequence(self) -> str:
        """Read up to a closing bracket. The separators bind less tightly than any operator that is rewritten."""
        parts = []
        while self._tokens[-1] not in CLOSERS:
            parts.append(self._tokens.pop() if self._tokens[-1] in SEPARATORS else self._read_operation(0))
        return " ".join(parts)

    def _read_operation(self, level: int) -> str:
        is_last = level + 1 == len(PRECEDENCE)
        read_operand: Callable[[], str] = self._read_operand if is_last else partial(self._read_operation, level + 1)
        parts = [read_operand()]
        while self._tokens[-1] in PRECEDENCE[level]:
            parts += [f'"{self._tokens.pop()}"', read_operand()]
        return f"{OPERATE}({', '.join(parts)})" if len(parts) > 1 else parts[0]

    def _read_operand(self) -> str:
        prefixes = []
        while self._tokens[-1] in ("-", "!"):
            prefixes.append(self._tokens.pop())
        parts: list[str] = []
        while self._tokens[-1] not in OPERAND_ENDS:
            token = self._tokens.pop()
            if token not in ("(", "[", "{"):
                parts.append(token)
                continue
            content, closer = self.read_sequence(), self._tokens.pop()
            if token == "(" and parts == ["type"]:
                content = f'{CONVERT}("type", {content})'
            elif token == "(" and len(parts) == 1 and parts[0] in CONVERSIONS:
                parts, content = [CONVERT], f'"{parts[0]}", {content}'
            parts.append(f"{token}{content}{closer}")
        operand = "".join(parts)
        # A run of one prefix needs no nesting, which the parser limits.
        if prefixes.count("-") % 2:
            operand = f'{CONVERT}("-", {operand})'
        return "!" * prefixes.count("!") + operand
