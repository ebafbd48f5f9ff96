"""BM25 over stems, and over the characters and character pairs of unspaced scripts."""

import math
import sys
from array import array
from collections import Counter, defaultdict
from functools import cache
from itertools import pairwise

import numpy as np
import Stemmer
from numpy.typing import NDArray

from reach.domain.routing.embedding_space import load_background_texts
from reach.domain.routing.tokenization import FUNCTION_WORDS, is_unspaced, split_words

TERM_SATURATION = 1.5  # BM25's k1.
LENGTH_NORMALIZATION = 0.75  # BM25's b.


def stem_words(words: list[str]) -> list[str]:
    # A stemmer is not thread-safe, and one without a cache is cheap to create.
    return list(Stemmer.Stemmer("english", 0).stemWords(words))


def extract_terms(text: str) -> list[str]:
    words = split_words(text)
    unspaced = [word if is_unspaced(word) else "" for word in words]
    pairs = [left + right for left, right in pairwise(unspaced) if left and right]
    return [*map(sys.intern, stem_words([word for word in words if word not in FUNCTION_WORDS]) + pairs)]


@cache
def _get_background_terms() -> list[list[str]]:
    return [extract_terms(text) for text in load_background_texts()]


class KeywordIndex:
    """Lucene's variant of BM25. A change takes time in proportion to its document, and not to the index."""

    def __init__(self) -> None:
        self._postings: dict[str, array[int]] = defaultdict(lambda: array("i"))  # Pairs of document and frequency.
        self._lengths = array("i")  # 0 for a removed document.
        self._document_count = self._total_length = 0
        self._term_scores: dict[str, tuple[NDArray[np.int32], NDArray[np.float32]]] = {}
        # The background texts give meaningful document frequencies even to a catalog of three tools.
        for terms in _get_background_terms():
            self.add_document(terms)
        self._first_row = len(self._lengths)

    def add_document(self, terms: list[str]) -> None:
        """Add a document as the next row."""
        for term, frequency in Counter(terms).items():
            self._postings[term].extend((len(self._lengths), frequency))
        self._lengths.append(len(terms))
        self._document_count += 1
        self._total_length += len(terms)
        self._term_scores.clear()

    def remove_document(self, row: int) -> None:
        """Make the score of `row` 0. The other rows keep their numbers."""
        self._document_count -= 1
        self._total_length -= self._lengths[self._first_row + row]
        self._lengths[self._first_row + row] = 0
        self._term_scores.clear()

    def score_documents(self, text: str) -> NDArray[np.float32]:
        """Return the BM25 score of every row for `text`."""
        scores = np.zeros(len(self._lengths), np.float32)
        for term in sorted({term for term in extract_terms(text) if term in self._postings}):
            if term not in self._term_scores:
                self._term_scores[term] = self._score_term(term)
            np.add.at(scores, *self._term_scores[term])
        return scores[self._first_row :]

    def _score_term(self, term: str) -> tuple[NDArray[np.int32], NDArray[np.float32]]:
        documents, frequencies = np.array(self._postings[term], np.int32).reshape(-1, 2).T
        lengths = np.array(self._lengths, np.int32)[documents]
        documents, frequencies, lengths = (values[lengths > 0] for values in (documents, frequencies, lengths))
        rarity = math.log1p((self._document_count - len(documents) + 0.5) / (len(documents) + 0.5))
        relative_lengths = lengths * (self._document_count / self._total_length)
        saturation = TERM_SATURATION * (1 - LENGTH_NORMALIZATION + LENGTH_NORMALIZATION * relative_lengths)
        return documents, (rarity * frequencies / (frequencies + saturation)).astype(np.float32)
