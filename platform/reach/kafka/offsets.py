"""Tracks which offsets are safe to commit while records finish in any order."""

from typing import Any, Self


class PartitionProgress:
    """The offsets of one partition during one assignment. Once it is revoked, finishing a record commits nothing."""

    def __init__(self) -> None:
        self.unfinished: dict[int, int] = {}  # offset -> bytes, in offset order
        self.unfinished_bytes = 0
        self.unloaded: set[int] = set()  # Unfinished, and not in memory.
        self.next_offset: int | None = None
        self.committed: int | None = None
        self.revoked = False

    def track_offset(self, offset: int, size: int) -> None:
        self.unfinished[offset] = size
        self.unfinished_bytes += size
        self.next_offset = offset + 1

    def finish_offset(self, offset: int) -> None:
        self.unfinished_bytes -= self.unfinished.pop(offset, 0)
        self.unloaded.discard(offset)

    def resize_record(self, offset: int, size: int) -> None:
        self.unfinished_bytes += size - self.unfinished[offset]
        self.unfinished[offset] = size
        (self.unloaded.discard if size else self.unloaded.add)(offset)

    @property
    def safe_offset(self) -> int | None:
        """The offset to commit: that of the first unfinished record. None until a record has been fetched."""
        return next(iter(self.unfinished), self.next_offset)


class ConsumedRecord:
    """A consumed record. Until `mark_done()`, a crash or a rebalance delivers it again."""

    __slots__ = ("_progress", "appended_at", "headers", "offset", "partition", "topic", "value")

    def __init__(self, raw: Any, progress: PartitionProgress) -> None:
        self.topic: str = raw.topic
        self.partition: int = raw.partition
        self.offset: int = raw.offset
        self.value: bytes = raw.value or b""
        self.headers: dict[str, bytes | None] = dict(raw.headers)
        self.appended_at: float = raw.timestamp / 1000
        self._progress = progress
        progress.track_offset(raw.offset, len(self.value))

    def mark_done(self) -> None:
        self._progress.finish_offset(self.offset)

    def unload(self) -> None:
        """Free the value and headers. The record stays unfinished."""
        self.value, self.headers = b"", {}
        self._progress.resize_record(self.offset, 0)

    def reload(self, raw: Any) -> Self:
        self.value, self.headers = raw.value, dict(raw.headers)
        self._progress.resize_record(self.offset, len(self.value))
        return self

    def is_assigned(self) -> bool:
        return not self._progress.revoked

    @property
    def revoked(self) -> bool:
        """True if its partition has since been revoked, so that it will be delivered again."""
        return self._progress.revoked
