"""Text normalization and tokenization, for scripts with and without word spacing."""

import re
import unicodedata

UNSPACED_SCRIPT_RANGES = "\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff"  # Kana and Chinese characters.
_RUNS = re.compile(f"([{UNSPACED_SCRIPT_RANGES}]+)|([^\\W_{UNSPACED_SCRIPT_RANGES}]+)")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_CODE = re.compile(r"(?<![A-Za-z0-9])#?(?:[A-Za-z]{1,5}[-_]?[0-9]{3,}|[0-9]{5,})(?:[-_]?[A-Za-z0-9])*")
_IS_UNSPACED = re.compile(f"[{UNSPACED_SCRIPT_RANGES}]")

# fmt: off
FUNCTION_WORDS = frozenset({
    "a", "about", "am", "an", "and", "any", "are", "as", "at", "be", "but", "by", "can", "could", "do", "does", "for",
    "from", "has", "have", "i", "if", "in", "into", "is", "it", "its", "me", "my", "no", "not", "of", "on", "or", "our",
    "please", "s", "so", "some", "that", "the", "their", "then", "there", "these", "they", "this", "to", "us", "was",
    "we", "will", "with", "would", "you", "your",
})
# fmt: on


def normalize_text(text: str) -> str:
    """Apply NFKC normalization, collapse whitespace and replace unpaired surrogates."""
    return " ".join(unicodedata.normalize("NFKC", text.encode(errors="replace").decode()).split())


def strip_codes(text: str) -> str:
    """Remove codes such as P-1000, which carry no intent but would dominate a short text's vector."""
    return " ".join(_CODE.sub("", text).split()) or text


def split_identifier(identifier: str) -> str:
    """Split an identifier into words: `inventory.stockLevel_query` becomes `inventory stock level query`."""
    return " ".join(re.split(r"[\W_]+", _CAMEL_CASE_BOUNDARY.sub(" ", identifier))).lower().strip()


def split_words(text: str) -> list[str]:
    """Return the case-folded words of `text`. Each character of an unspaced script is one word."""
    return [word for run, other in _RUNS.findall(text.casefold()) for word in (run or [other])]


def is_unspaced(word: str) -> bool:
    return _IS_UNSPACED.match(word) is not None
