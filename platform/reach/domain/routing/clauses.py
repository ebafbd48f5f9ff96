"""Splits a request into clauses, each of which may need a tool of its own."""

import re

from reach.domain.routing.tokenization import FUNCTION_WORDS, split_words

MAX_CLAUSES = 5  # Each clause costs one embedding and one search.

_QUOTATION = r"""\"[^"]*"|“[^”]*”|「[^」]*」|《[^》]*》|(?<!\w)['‘][^'‘’]*['’](?!\w)"""
_ENGLISH_BOUNDARY = r"[.,;?!](?=\s|$)|\b(?:and|then|also|afterwards|after that|as well as)\b"
_CHINESE_BOUNDARY = (
    r"[。、]|(?<=[^\x00-\x7f])[,;?!]|[,;?!](?=[^\x00-\x7f])|然后|接着|同时|顺便|以及|并且|(?<!合)并(?![不没非])"
)
_QUOTATION_OR_BOUNDARY = re.compile(f"{_QUOTATION}|(?P<boundary>{_ENGLISH_BOUNDARY}|{_CHINESE_BOUNDARY})", re.I)
_NAME = re.compile(f"(?<=[a-z,] )[A-Z][a-z]+(?: [A-Z0-9][a-z]*)*\\b|{_QUOTATION}")


def build_clause_queries(text: str) -> list[str]:
    """Return the texts to search for in addition to the normalized `text`: its clauses, without names and quotations.

    Like a code, a name identifies an object and says nothing about the operation.
    """
    clauses = split_clauses(text)
    queries = [" ".join(_NAME.sub("", clause).split()) for clause in clauses]
    if len(clauses) == 1 and queries == clauses:
        return []
    return [query for query in dict.fromkeys(queries) if split_words(query)]


def split_clauses(text: str) -> list[str]:
    """Return at most MAX_CLAUSES clauses of the normalized `text`, in order. A quotation is never split.

    Beyond that limit, adjacent clauses are joined, so that the end of a long request is still read.
    """
    boundaries = [match.span() for match in _QUOTATION_OR_BOUNDARY.finditer(text) if match["boundary"]]
    starts, ends = [0, *(end for _, end in boundaries)], [*(start for start, _ in boundaries), len(text)]
    parts = (text[start:end].strip() for start, end in zip(starts, ends, strict=True))
    clauses = [part for part in parts if not FUNCTION_WORDS.issuperset(split_words(part))]
    count = min(len(clauses), MAX_CLAUSES)
    return [
        ", ".join(clauses[index * len(clauses) // count : (index + 1) * len(clauses) // count])
        for index in range(count)
    ]
