"""Stream files and large payloads to and from PostgreSQL. As one parameter or value, each would be copied thrice."""

import struct
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

from psycopg import AsyncConnection

from reach.protocol.errors import NotFound
from reach.storage.database import Database

# PostgreSQL decompresses a value from its start for each slice, so smaller slices would cost more.
SLICE_BYTES = 4 * 1024 * 1024
# psycopg's own row writer needs each value whole.
COPY_BLOB = "copy blobs (id, agent, identity_key, content) from stdin (format binary)"
COPY_HEADER, COPY_TRAILER = b"PGCOPY\n\xff\r\n\0" + bytes(8), struct.pack("!h", -1)
GET_SLICE = "select substring(content from %s::integer for %s::integer) from blobs where id = %s"


def _pack_text(text: str | None) -> bytes:
    return struct.pack("!i", -1) if text is None else struct.pack("!i", len(text.encode())) + text.encode()


async def insert_blob(
    connection: AsyncConnection[Any], blob_id: str, agent: str, identity_key: str | None, chunks: deque[bytes]
) -> None:
    """Store the concatenation of `chunks`, which is emptied to release their memory."""
    columns = b"".join(map(_pack_text, (blob_id, agent, identity_key)))
    async with connection.cursor().copy(COPY_BLOB) as copy:
        await copy.write(COPY_HEADER + struct.pack("!h", 4) + columns + struct.pack("!i", sum(map(len, chunks))))
        while chunks:
            await copy.write(chunks.popleft())
        await copy.write(COPY_TRAILER)


async def iter_blob(database: Database, blob_id: str, size: int) -> AsyncIterator[bytes]:
    """Yield the `size` bytes of a blob. No connection is held while the consumer works."""
    for offset in range(0, size, SLICE_BYTES):
        async with database.connection() as connection:
            cursor = await connection.execute(GET_SLICE, [offset + 1, SLICE_BYTES, blob_id], binary=True)
            row = await cursor.fetchone()
        if row is None:
            raise NotFound(f"{blob_id} was deleted while it was being read.")
        yield row[0]
