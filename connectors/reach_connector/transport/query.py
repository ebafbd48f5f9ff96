"""Percent-encode query strings."""

from collections.abc import Callable
from typing import Self
from urllib.parse import quote

QueryPairs = list[tuple[str, str]]


class PreEncodedText(str):
    """A query value with a fixed percent-encoding, such as a list whose separating commas must stay unescaped."""

    encoded: str

    def __new__(cls, text: str, encoded: str) -> Self:
        instance = super().__new__(cls, text)
        instance.encoded = encoded
        return instance


NO_VALUE = PreEncodedText("", "")
"""The value of a query key that has no equals sign, as in `?acl`."""


def percent_encode(text: str) -> str:
    return quote(text, safe="")


def encode_query(pairs: QueryPairs, escape: Callable[[str], str] = percent_encode) -> str:
    return "&".join(
        escape(name)
        if value is NO_VALUE
        else f"{escape(name)}={value.encoded if isinstance(value, PreEncodedText) else escape(value)}"
        for name, value in pairs
    )
