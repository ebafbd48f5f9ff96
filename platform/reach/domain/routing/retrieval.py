"""Retrieves candidate tools by vector and keyword search.

Each version of a tool has a row. A change adds rows and marks others as removed, so the order of rows depends on the
history of the catalog. No result may depend on that order: ties are broken by the tools' keys.
"""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched

import faiss
import numpy as np
from cachetools import LRUCache
from numpy.typing import ArrayLike, NDArray

from reach.domain.routing.embedding_space import EmbeddingSpace, StoredVectors, Vectors, normalize_vectors
from reach.domain.routing.keywords import KeywordIndex, extract_terms
from reach.domain.routing.literal_matching import NameMatcher
from reach.domain.routing.prerequisites import ProviderIndex
from reach.domain.routing.tool_texts import (
    EVIDENCE_WEIGHTS,
    build_evidence_texts,
    build_example_texts,
    build_keyword_text,
)
from reach.domain.routing.types import RoutingEntry, RoutingFeedback

EMBEDDING_BATCH_SIZE = 128  # In tools. It bounds peak memory while a large catalog is embedded.
SEMANTIC_CANDIDATE_COUNT = 32
KEYWORD_CANDIDATE_COUNT = 16
MAX_CACHED_PARTITIONS = 256
MAX_REMOVED_FRACTION = 0.25  # Of the rows. Beyond it, the rows are renumbered.

ExamplesByTool = Mapping[str | None, Sequence[RoutingFeedback]]


@dataclass(frozen=True, slots=True)
class ToolProfile:
    """The terms and vectors of one tool, reused while the tool and its trusted feedback are unchanged."""

    entry: RoutingEntry
    terms: list[str]
    weights: Vectors
    vectors: StoredVectors  # The combined evidence, then each example.
    centroid: StoredVectors


class ToolSubset:
    """A subset of the tools, as a NumPy mask and a FAISS selector."""

    def __init__(self, mask: NDArray[np.bool_]) -> None:
        self.mask = mask
        self.size = int(mask.sum())
        self._bits = np.packbits(mask, bitorder="little")  # FAISS does not own these two objects, so keep them alive.
        self._selector = faiss.IDSelectorBitmap(len(self._bits), faiss.swig_ptr(self._bits))
        self.search_parameters = None if mask.all() else faiss.SearchParameters(sel=self._selector)


class ToolRetriever:
    def __init__(self, space: EmbeddingSpace | None) -> None:
        self._space = space
        self._examples: ExamplesByTool = {}
        self._partitions: LRUCache[frozenset[str] | None, tuple[ToolSubset, ToolSubset]] = LRUCache(
            MAX_CACHED_PARTITIONS
        )
        self._clear_rows()

    def _clear_rows(self) -> None:
        self.profiles: list[ToolProfile] = []  # By row, removed rows included.
        self.rows_by_tool_id: dict[str | None, list[int]] = defaultdict(list)
        self.names, self.keywords, self.providers = NameMatcher(), KeywordIndex(), ProviderIndex()
        self._entries: dict[str, RoutingEntry] = {}  # By key, like `_rows`.
        self._rows: dict[str, int] = {}
        self._key_digests = np.empty(0, np.uint64)
        self._centroid_index = faiss.IndexScalarQuantizer(
            self._space.dimension if self._space else 1, faiss.ScalarQuantizer.QT_fp16, faiss.METRIC_INNER_PRODUCT
        )

    def sync(self, entries: Iterable[RoutingEntry], examples: ExamplesByTool) -> None:
        """Replace the tools, and their trusted `examples`. Only those that differ are embedded and indexed."""
        entries_by_key, old_entries = {entry.key: entry for entry in entries}, self._entries
        changed = {
            key: entry
            for key, entry in entries_by_key.items()
            if (old := old_entries.get(key)) is not entry and old != entry
        }
        for tool_id in examples.keys() | self._examples.keys():
            if examples.get(tool_id) != self._examples.get(tool_id):
                keys = (self.profiles[row].entry.key for row in self.rows_by_tool_id.get(tool_id, ()))
                changed |= {key: entries_by_key[key] for key in keys if key in entries_by_key}
        # Embedding can fail, so it comes before the first change.
        profiles = list(_build_profiles(changed.values(), examples, self._space))
        removed_keys = [key for key in changed if key in old_entries]
        if len(old_entries) + len(changed) - len(removed_keys) > len(entries_by_key):
            removed_keys += [key for key in old_entries if key not in entries_by_key]
        for key in removed_keys:
            self._remove_row(self._rows.pop(key))
        if len(self._rows) < len(self.profiles) * (1 - MAX_REMOVED_FRACTION):
            profiles += (self.profiles[row] for row in self._rows.values())
            self._clear_rows()
        self._add_rows(profiles)
        self._entries, self._examples = entries_by_key, examples
        if profiles or removed_keys:
            self._partitions.clear()

    def _remove_row(self, row: int) -> None:
        entry = self.profiles[row].entry
        self.rows_by_tool_id[entry.tool_id].remove(row)
        self.names.remove_tool(row, entry)
        self.keywords.remove_document(row)
        self.providers.remove_tool(entry)

    def _add_rows(self, profiles: Sequence[ToolProfile]) -> None:
        for row, profile in enumerate(profiles, len(self.profiles)):
            self._rows[profile.entry.key] = row
            self.rows_by_tool_id[profile.entry.tool_id].append(row)
            self.names.add_tool(row, profile.entry)
            self.keywords.add_document(profile.terms)
            self.providers.add_tool(profile.entry)
        self.profiles += profiles
        digests = b"".join(hashlib.blake2b(profile.entry.key.encode(), digest_size=8).digest() for profile in profiles)
        self._key_digests = np.concatenate([self._key_digests, np.frombuffer(digests, np.uint64)])
        for batch in batched(profiles if self._space else (), EMBEDDING_BATCH_SIZE, strict=False):
            self._centroid_index.add(np.array([profile.centroid for profile in batch], np.float32))

    def partition_by_visibility(self, visible_keys: frozenset[str] | None) -> tuple[ToolSubset, ToolSubset]:
        """Return the visible tools, and the live tools of which no version is visible. None makes all visible."""
        if visible_keys not in self._partitions:
            keys = self._rows.keys() if visible_keys is None else visible_keys & self._rows.keys()
            visible_tool_ids = {self._entries[key].tool_id for key in keys}
            hidden_keys = [
                key for key, entry in self._entries.items() if entry.live and entry.tool_id not in visible_tool_ids
            ]
            self._partitions[visible_keys] = self._build_subset(keys), self._build_subset(hidden_keys)
        return self._partitions[visible_keys]

    def _build_subset(self, keys: Iterable[str]) -> ToolSubset:
        mask = np.zeros(len(self.profiles), bool)
        mask[[self._rows[key] for key in keys]] = True
        return ToolSubset(mask)

    def find_nearest_rows(self, query: Vectors | None, keyword_scores: Vectors, subset: ToolSubset) -> list[int]:
        """Return the rows in `subset` that are nearest by vector or by keyword, in approximate score order."""
        if not subset.size:
            return []
        matching = np.flatnonzero((keyword_scores > 0) & subset.mask)
        rows = self._select_best_rows(matching, keyword_scores[matching], KEYWORD_CANDIDATE_COUNT)
        if query is None:
            return list(rows.tolist())
        rows = np.array([*{*rows.tolist(), *self._search_vectors(query, subset).tolist()}], np.int64)
        scores = keyword_scores[rows] + (self.get_centroids(rows) * query).sum(axis=1)
        return list(self._select_best_rows(rows, scores, len(rows)).tolist())

    def _search_vectors(self, query: Vectors, subset: ToolSubset) -> NDArray[np.int64]:
        faiss.omp_set_num_threads(1)  # Thread-local. Additional threads would only busy-wait.
        count = min(2 * SEMANTIC_CANDIDATE_COUNT, subset.size)
        while True:
            (scores,), (rows,) = self._centroid_index.search(query[None], count, params=subset.search_parameters)
            # FAISS breaks ties by row, so the search must include every tool that ties with the last candidate.
            if count == subset.size or scores[-1] != scores[SEMANTIC_CANDIDATE_COUNT - 1]:
                return self._select_best_rows(rows, scores, SEMANTIC_CANDIDATE_COUNT)
            count = min(16 * count, subset.size)

    def _select_best_rows(self, rows: NDArray[np.int64], scores: Vectors, count: int) -> NDArray[np.int64]:
        """Return the `count` rows with the highest `scores`, best first."""
        if len(rows) > 4 * count:
            is_contender = scores >= np.partition(scores, -count)[-count]
            rows, scores = rows[is_contender], scores[is_contender]
        return rows[np.lexsort((self._key_digests[rows], -scores))[:count]]

    def get_row(self, key: str) -> int:
        return self._rows[key]

    def get_centroids(self, rows: ArrayLike) -> Vectors:
        # FAISS converts float16 to float32 much faster than NumPy.
        centroids: Vectors = self._centroid_index.reconstruct_batch(rows)
        return centroids


def _build_profiles(
    entries: Iterable[RoutingEntry], examples: ExamplesByTool, space: EmbeddingSpace | None
) -> Iterator[ToolProfile]:
    for batch in batched(entries, EMBEDDING_BATCH_SIZE, strict=False):
        texts = [
            (build_evidence_texts(entry), build_example_texts(entry, examples.get(entry.tool_id, ())))
            for entry in batch
        ]
        all_texts = [text for evidence, example_texts in texts for text in (*evidence.values(), *example_texts)]
        embedded = space.embed_cached(all_texts) if space else np.empty((len(all_texts), 0), np.float16)
        remaining = embedded.astype(np.float32)
        for entry, (evidence, example_texts) in zip(batch, texts, strict=True):
            end = len(evidence) + len(example_texts)
            evidence_weights = np.array([EVIDENCE_WEIGHTS[kind] for kind in evidence], np.float32)
            combined = normalize_vectors(evidence_weights @ remaining[: len(evidence)])
            vectors, remaining = np.vstack([combined, remaining[len(evidence) : end]]), remaining[end:]
            weights, stored = np.array([1.0, *example_texts.values()], np.float32), vectors.astype(np.float16)
            centroid = normalize_vectors(weights @ vectors).astype(np.float16) if example_texts else stored[0]
            keyword_texts = build_keyword_text(entry, evidence), *example_texts
            terms = [term for text in keyword_texts for term in extract_terms(text)]
            yield ToolProfile(entry, terms, weights, stored, centroid)
