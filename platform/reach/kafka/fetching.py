"""Polls a consumer so that an undecodable record batch loses no other record.

When one partition fails to decode, aiokafka discards the records that the same poll drew from any partition, but keeps
their positions advanced. So after such an error every partition is rewound, and records are polled one at a time until
the error identifies its offset.
"""

import asyncio
import gzip
import random
import time
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import cramjam
from aiokafka.errors import CorruptRecordException, UnsupportedCodecError

# An offset is skipped after one of these, so no base class belongs here: KafkaError is a RuntimeError.
DECODING_ERRORS = (
    UnicodeDecodeError,  # A header name that is not UTF-8.
    UnsupportedCodecError,
    CorruptRecordException,
    cramjam.DecompressionError,
    gzip.BadGzipFile,
    zlib.error,
    EOFError,  # Truncated gzip data.
)
# How long after a decoding error records are polled one at a time.
ISOLATION_S = 2.0
ISOLATION_POLL_INTERVAL_S = 0.005


class RecordFetcher:
    def __init__(
        self,
        consumer: Any,
        get_positions: Callable[[], Mapping[Any, int | None]],
        on_skip: Callable[[Any, int, Exception], None] = lambda *_: None,
    ) -> None:
        """`get_positions` returns, for each partition being read, the next offset that the caller expects.

        None stands for the group's committed offset. `on_skip` receives the partition, offset and error of each
        skipped record.
        """
        self._consumer = consumer
        self._get_positions = get_positions
        self._on_skip = on_skip
        self._isolating_until = 0.0

    @property
    def is_isolating(self) -> bool:
        return time.monotonic() < self._isolating_until

    async def fetch_records(self, timeout_ms: int, max_records: int | None = None) -> dict[Any, list[Any]]:
        """Return aiokafka's records by partition. After a decoding error, it may return none before `timeout_ms`."""
        if self.is_isolating:
            return await self._fetch_one_record()
        try:
            return await self._consumer.getmany(timeout_ms=timeout_ms, max_records=max_records)  # type: ignore[no-any-return]
        except DECODING_ERRORS:
            await self._rewind_partitions()
            self._isolating_until = time.monotonic() + ISOLATION_S
            return {}

    async def _rewind_partitions(self) -> None:
        for partition, position in dict(self._get_positions()).items():
            offset = await self._consumer.committed(partition) if position is None else position
            if offset is None:
                await self._consumer.seek_to_beginning(partition)
            else:
                self._consumer.seek(partition, offset)

    async def _fetch_one_record(self) -> dict[Any, list[Any]]:
        partitions = list(self._get_positions())
        random.shuffle(partitions)  # A busy partition must not starve the others.
        for partition in partitions:
            try:
                if fetched := await self._consumer.getmany(partition, max_records=1):
                    return dict(fetched)
            except DECODING_ERRORS as error:
                offset = await self._consumer.position(partition)
                self._consumer.seek(partition, offset + 1)
                self._isolating_until = time.monotonic() + ISOLATION_S
                self._on_skip(partition, offset, error)
        await asyncio.sleep(ISOLATION_POLL_INTERVAL_S)
        return {}
