"""A PostgreSQL connection pool that sets a deadline on every use and raises Unavailable for an outage.

It also works behind a pooler in transaction mode, such as PgBouncer, where each transaction may run in another server
session. Queries must therefore leave no session state: no SET without LOCAL, session lock, LISTEN or held cursor.
"""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any, LiteralString, Self
from weakref import WeakKeyDictionary, WeakSet

import psycopg
from psycopg.rows import dict_row
from psycopg_pool import AsyncConnectionPool, PoolTimeout

from reach.protocol.errors import Unavailable
from reach.runtime.tasks import close_quietly

Connection = psycopg.AsyncConnection[Any]
Parameters = Sequence[Any] | dict[str, Any] | None

# Longer than a frozen process can hold its row locks.
TIMEOUT_S = 20.0
# For queries whose duration grows with the stored history.
BULK_TIMEOUT_S = 600.0
STALL_AFTER_S = 5.0
# The timeout releases the locks of a frozen process. A pooler gives its clients process ids of its own, so the row is
# returned only on a direct connection.
CONFIGURE_DIRECT_SESSION = """
    select set_config('idle_in_transaction_session_timeout', '15s', false) where pg_backend_pid() = %s::int8
"""
CONFIGURE_POOLED_TRANSACTION = """
    select set_config('idle_in_transaction_session_timeout', '15s', true), pg_postmaster_start_time()::text, oid
    from pg_database where datname = current_database()
"""


class Database:
    """Opens without waiting for the server, so that a process can start and serve reads while PostgreSQL is down."""

    def __init__(
        self,
        url: str,
        *,
        pool_size: int = 8,
        validate: Callable[[Connection], Awaitable[None]] | None = None,
        timeout_s: float = TIMEOUT_S,
    ) -> None:
        """`validate` is called with each connection before its first use, and may raise Unavailable.

        `timeout_s` is the default deadline for each use of a connection.
        """
        self.url = url
        self._validate = validate
        self._timeout_s = timeout_s
        self._validated: WeakSet[Connection] = WeakSet()
        # For each connection to a pooler, the server and database that its last transaction reached.
        self._pooled_targets: WeakKeyDictionary[Connection, object] = WeakKeyDictionary()
        self._in_use_since: dict[Connection, float] = {}
        self._has_timed_out = False
        self._pool: AsyncConnectionPool[Connection] = AsyncConnectionPool(
            url,
            min_size=1,
            max_size=pool_size,
            open=False,
            timeout=2,
            reconnect_timeout=2,  # Short, so that the next use reconnects without a backoff.
            configure=self._configure_connection,
            kwargs={"autocommit": True, "connect_timeout": 3, "keepalives_idle": 10, "tcp_user_timeout": 15_000},
        )

    async def __aenter__(self) -> Self:
        await self._pool.open()
        return self

    async def __aexit__(self, *_: object) -> None:
        await close_quietly(self._pool.close(timeout=1))

    @property
    def is_stalled(self) -> bool:
        """True while a use with the default deadline exceeds STALL_AFTER_S, and from a timeout to the next success."""
        oldest = next(iter(self._in_use_since.values()), None)
        return self._has_timed_out or (oldest is not None and time.monotonic() - oldest > STALL_AFTER_S)

    def reset_validation(self) -> None:
        """Make each connection pass `validate` again before its next use."""
        self._validated.clear()

    @asynccontextmanager
    async def connection(self, timeout_s: float | None = None) -> AsyncIterator[Connection]:
        """Yield an autocommit connection. Raise Unavailable for any transient error, also a deadlock or timeout."""
        try:
            async with self._pool.connection() as connection:
                with self._enforce_deadline(connection, timeout_s):
                    await self._ensure_validated(connection)
                    yield connection
            self._has_timed_out = False
        except psycopg.errors.UndefinedTable as error:
            self.reset_validation()  # The tables may come back from a backup.
            raise Unavailable("PostgreSQL lacks Reach's tables; run `reach migrate`.") from error
        except (psycopg.OperationalError, psycopg.errors.IdleInTransactionSessionTimeout) as error:
            is_connection_lost = not error.sqlstate or error.sqlstate.startswith(("57P", "08"))
            if is_connection_lost and not isinstance(error, PoolTimeout):
                # After a restart or a network fault the idle connections are dead too: replace them all at once.
                await close_quietly(asyncio.shield(self._pool.drain()), 0.5)
            cause = "it did not answer in time" if self._has_timed_out else str(error).splitlines()[0]
            raise Unavailable(f"PostgreSQL cannot be reached: {cause}") from error

    @asynccontextmanager
    async def transaction(self, timeout_s: float | None = None) -> AsyncIterator[Connection]:
        async with self.connection(timeout_s) as connection, connection.transaction():
            if connection in self._pooled_targets:
                await self._configure_pooled_transaction(connection)
            yield connection

    @asynccontextmanager
    async def verified_connection(self) -> AsyncIterator[Connection]:
        """Like `connection`, for a statement that needs the validation of a transaction, but not its round trips.

        Behind a pooler it is a transaction nonetheless, since only a transaction stays on the validated server.
        """
        async with self.connection() as connection:
            if connection in self._pooled_targets:
                async with connection.transaction():
                    await self._configure_pooled_transaction(connection)
                    yield connection
            else:
                yield connection

    async def execute(self, query: LiteralString, parameters: Parameters = None, timeout_s: float | None = None) -> int:
        """Run `query` and return the number of affected rows."""
        async with self.connection(timeout_s) as connection:
            return (await connection.execute(query, parameters)).rowcount

    async def fetch_rows(self, query: LiteralString, parameters: Parameters = None) -> list[dict[str, Any]]:
        async with self.connection() as connection, connection.cursor(row_factory=dict_row) as cursor:
            return await (await cursor.execute(query, parameters)).fetchall()

    async def _configure_connection(self, connection: Connection) -> None:
        with self._enforce_deadline(connection, None):
            cursor = await connection.execute(CONFIGURE_DIRECT_SESSION, [connection.info.backend_pid])
        if not cursor.rowcount:
            connection.prepare_threshold = None  # Only some poolers carry prepared statements between sessions.
            self._pooled_targets[connection] = None

    async def _configure_pooled_transaction(self, connection: Connection) -> None:
        # A pooler keeps `connection` open through a failover or a restore, so a new target needs a new validation.
        target = await (await connection.execute(CONFIGURE_POOLED_TRANSACTION)).fetchone()
        if target != self._pooled_targets[connection]:
            self._validated.discard(connection)
            await self._ensure_validated(connection)
            self._pooled_targets[connection] = target

    async def _ensure_validated(self, connection: Connection) -> None:
        if self._validate and connection not in self._validated:
            await self._validate(connection)
            self._validated.add(connection)

    @contextmanager
    def _enforce_deadline(self, connection: Connection, timeout_s: float | None) -> Iterator[None]:
        timer = asyncio.get_running_loop().call_later(timeout_s or self._timeout_s, self._disconnect, connection)
        if timeout_s is None:
            self._in_use_since[connection] = time.monotonic()
        try:
            yield
        finally:
            timer.cancel()
            self._in_use_since.pop(connection, None)

    def _disconnect(self, connection: Connection) -> None:
        """Shut down the socket of `connection`, which fails the pending query.

        TCP timeouts do not detect a peer that still acknowledges packets, and canceling a query waits for the server.
        """
        self._has_timed_out = True
        with suppress(OSError, psycopg.OperationalError), socket.socket(fileno=os.dup(connection.fileno())) as copy:
            copy.shutdown(socket.SHUT_RDWR)
