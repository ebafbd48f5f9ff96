"""The adapter for read-only PostgreSQL queries. Values are bound by the server and never interpolated into SQL."""

import asyncio
import contextlib
import os
import re
import socket
from collections import Counter
from decimal import Decimal
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import dict_row
from psycopg.types.json import Jsonb, set_json_loads
from psycopg.types.string import TextLoader

from reach.manifest.entry import EntryError
from reach.manifest.tool_types import SQL_TOKEN, SqlEntry
from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput
from reach_connector.auth.static import Basic, MutualTls
from reach_connector.context import CallContext
from reach_connector.errors import BackendTimeout, NotSent, ToolError
from reach_connector.manifest.adapters.base import Adapter
from reach_connector.service.classification import Evidence, Observation
from reach_connector.service.reply import Reply, to_json_data

Connection = psycopg.AsyncConnection[dict[str, Any]]
# The time that a server gets to report an expired statement timeout.
TIMEOUT_GRACE_S = 1.0
CONFIGURE_TRANSACTION = (
    "SELECT set_config('statement_timeout', %s, true), set_config('intervalstyle', 'iso_8601', true)"
)


class SqlAdapter(Adapter[SqlEntry]):
    def prepare(self) -> None:
        if not all(isinstance(plugin, Basic | MutualTls) for plugin in self.credentials.plugins):
            raise EntryError("PostgreSQL takes basic or mtls", "auth")
        self._parameter_names: list[str] = []

        def convert_placeholder(token: re.Match[str]) -> str:
            if token["name"]:
                self._parameter_names.append(token["name"])
            return f"%({token['name']})s" if token["name"] else token[0]

        self._query = SQL_TOKEN.sub(convert_placeholder, self.tool.query.replace("%", "%%"))

    async def open(self) -> None:
        secrets, tool = self.resources.secrets, self.tool
        try:
            settings = conninfo_to_dict(secrets.from_env(tool.dsn_env) if tool.dsn_env else self.address)
        except psycopg.Error:
            raise InvalidInput(f"{tool.dsn_env or 'base_url'} must be like postgresql://host:5432/database.") from None
        if basic := self.credentials.find_by_type(Basic):
            settings["user"], settings["password"] = basic.login
        if certificate := self.credentials.find_by_type(MutualTls):
            settings["sslcert"], settings["sslkey"] = map(str, certificate.files)
        if tool.ca_file:
            settings |= {"sslrootcert": str(self.resources.resolve_path(tool.ca_file)), "sslmode": "verify-full"}
        secrets.add(str(settings.get("password") or ""))
        self._settings: dict[str, Any] = {"application_name": "reach-connector", "client_encoding": "utf8", **settings}
        # The worker's concurrency limit bounds this list. psycopg_pool would report every connection error as a
        # timeout.
        self._idle_connections: list[Connection] = self.resources.get_or_create(("sql", *settings.items()), list)
        self.resources.stack.push_async_callback(self._close_idle_connections)

    async def _close_idle_connections(self) -> None:
        while self._idle_connections:
            await self._idle_connections.pop().close()

    async def _open_connection(self, ctx: CallContext) -> Connection:
        try:
            async with asyncio.timeout(self.get_connect_timeout_s(ctx)):
                connection = await Connection.connect(**self._settings, row_factory=dict_row, prepare_threshold=None)
        except (psycopg.OperationalError, TimeoutError) as error:
            reason = " ".join(str(error).split()) or "no answer in time"
            raise NotSent(f"Cannot connect to PostgreSQL: {reason}") from error
        await connection.set_read_only(True)
        set_json_loads(json_codec.decode, connection)
        connection.adapters.register_loader("interval", TextLoader)  # A timedelta would make a month 30 days.
        return connection

    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        named_values = self.split_values(values)[0] | values
        bound_values = {name: _adapt_value(named_values.get(name)) for name in self._parameter_names}
        connection = self._idle_connections.pop() if self._idle_connections else await self._open_connection(ctx)
        timeout_s, offset = self.get_read_timeout_s(ctx), int(ctx.position or 0)
        loop = asyncio.get_running_loop()
        watchdog = loop.call_later(timeout_s + TIMEOUT_GRACE_S, _shut_down_socket, connection)
        try:
            rows = await self._fetch_rows(connection, bound_values, offset, timeout_s)
            observation = Observation(Evidence.SUCCESS, self._build_reply(rows, offset))
        except psycopg.OperationalError as error:
            if isinstance(error, psycopg.errors.QueryCanceled):
                raise BackendTimeout(f"The query did not finish within {timeout_s:g} s.") from error
            # After a server restart or a network partition, all idle connections are broken too.
            await self._close_idle_connections()
            if loop.time() >= watchdog.when():
                raise BackendTimeout(f"PostgreSQL did not respond within {timeout_s:g} s.") from error
            observation = _observe_error(Evidence.TRANSIENT_ERROR, "The query failed", error)
        except psycopg.Error as error:
            observation = _observe_error(Evidence.REJECTION, "PostgreSQL refused the query", error)
        finally:
            watchdog.cancel()
            if connection.info.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                self._idle_connections.append(connection)
            else:
                await connection.close()
        return self.classify_observation(observation)

    async def _fetch_rows(
        self, connection: Connection, bound_values: dict[str, Any], offset: int, timeout_s: float
    ) -> list[dict[str, Any]]:
        # A server-side cursor accepts only one SELECT, and transfers only the rows that are fetched.
        async with connection.transaction(force_rollback=True), connection.cursor("rows") as cursor:
            await connection.execute(CONFIGURE_TRANSACTION, [str(max(round(timeout_s * 1000), 1))])
            await cursor.execute(self._query.encode(), bound_values)
            column_counts = Counter(column.name for column in cursor.description or ())
            if duplicates := [name for name, count in column_counts.items() if count > 1]:
                message = f"The query has more than one column named {', '.join(duplicates)}; rename them with AS."
                raise ToolError(message, code="duplicate_column")
            if offset:
                await cursor.scroll(offset)
            return await cursor.fetchmany(2 if self.tool.rows == "one" else self.tool.max_rows + 1)

    def _build_reply(self, rows: list[dict[str, Any]], offset: int) -> Reply:
        max_rows = self.tool.max_rows
        if self.tool.rows == "many":
            reply = Reply(to_json_data(rows[:max_rows]))
            if len(rows) > max_rows:
                reply.incomplete_reason = (
                    f"There are more rows after these {max_rows}; send the cursor, or narrow the request."
                )
                reply.next_position = str(offset + max_rows)
            return reply
        if not rows:
            raise ToolError("Nothing matches these parameters.", code="not_found")
        if len(rows) > 1:
            raise ToolError("More than one row matches these parameters.", code="ambiguous")
        return Reply(to_json_data(rows[0]))


def _adapt_value(value: Any) -> Any:
    """Return what psycopg binds for the JSON `value`. A fraction is a numeric: casting a float8 would round it."""
    if isinstance(value, dict):
        return Jsonb(value, json_codec.encode)
    if isinstance(value, list):
        items = [_adapt_value(item) for item in value]
        has_fraction = any(isinstance(item, Decimal) for item in items)
        return [Decimal(item) if has_fraction and type(item) is int else item for item in items]
    return json_codec.to_decimal(value) if isinstance(value, float | Decimal) else value


def _observe_error(evidence: Evidence, summary: str, error: psycopg.Error) -> Observation:
    data = {"code": error.sqlstate, "message": error.diag.message_primary or str(error)}
    return Observation(evidence, Reply(data), summary)


def _shut_down_socket(connection: Connection) -> None:
    """Unblock every wait on `connection`. After a cancellation, psycopg would wait for the server again."""
    with contextlib.suppress(OSError, psycopg.Error), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:
        duplicate.shutdown(socket.SHUT_RDWR)
