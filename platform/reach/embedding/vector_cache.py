"""An on-disk cache of vectors, keyed by the digest of their text. A failure is logged and treated as a miss."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import structlog


class VectorCache:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._warned = False

    def read_vectors(self, texts: Sequence[str]) -> dict[str, bytes]:
        texts_by_digest = {_hash_text(text): text for text in texts}
        query = f"SELECT digest, vector FROM vectors WHERE digest IN ({','.join('?' * len(texts_by_digest))})"
        try:
            with self._open_transaction() as database:
                return {
                    texts_by_digest[digest]: vector for digest, vector in database.execute(query, list(texts_by_digest))
                }
        except sqlite3.Error as error:
            self._warn_once(error)
            return {}

    def write_vectors(self, vectors: Mapping[str, bytes]) -> None:
        if not vectors:
            return
        rows = [(_hash_text(text), vector) for text, vector in vectors.items()]
        try:
            with self._open_transaction() as database:
                database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", rows)
        except sqlite3.Error as error:
            self._warn_once(error)

    @contextmanager
    def _open_transaction(self) -> Iterator[sqlite3.Connection]:
        with closing(sqlite3.connect(self._path, timeout=10)) as database, database:
            database.execute("CREATE TABLE IF NOT EXISTS vectors (digest BLOB PRIMARY KEY, vector BLOB NOT NULL)")
            yield database

    def _warn_once(self, error: sqlite3.Error) -> None:
        if not self._warned:
            self._warned = True
            structlog.get_logger().warning("vector cache unusable", path=str(self._path), cause=str(error))


def _hash_text(text: str) -> bytes:
    return hashlib.blake2b(text.encode(), digest_size=16).digest()
