"""The keys of the tool types other than HTTP, and the table of all types."""

import re
import shlex
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from reach.manifest.backend import BackendEntry
from reach.manifest.entry import EntryError, PlanEntry, ToolEntry
from reach.manifest.http import HttpEntry
from reach.manifest.values import EnvName, HeaderName, Lower, OptionalSetting, Setting, Text, Texts
from reach.protocol.tool import Effect
from reach.protocol.units import Seconds

Topic = Annotated[str, Field(pattern=r"^[A-Za-z0-9._-]{1,249}$")]
# The key of an MCP payload that holds the content blocks which came beside the structured content.
MCP_CONTENT_KEY = "_content"
# Strings, quoted names, comments and casts are matched too, so that a colon inside one is left alone.
SQL_TOKEN = re.compile(
    r"""\b[eE]'(?:[^'\\]|\\.)*'|'[^']*'|"[^"]*"|--[^\n]*|/\*.*?\*/|\$(\w*)\$.*?\$\1\$|::|(?<!\w):(?P<name>[^\W\d]\w*)""",
    re.DOTALL,
)


class SoapEntry(BackendEntry):
    ALLOWS_QUERY: ClassVar[bool] = True

    wsdl: Text = Field(description="A file beside the manifest, or an address.")
    operation: Text
    service: Text | None = None
    port: Text | None = Field(default=None, description="Its binding decides between SOAP 1.1 and 1.2.")
    soap_headers: dict[str, OptionalSetting] = Field(default={}, description="By header, or by Header.Field.")

    @property
    def needs_address(self) -> bool:
        return False  # The WSDL names one.


class GrpcEntry(BackendEntry):
    SCHEMES: ClassVar[tuple[str, ...]] = ("grpc", "grpcs", "http", "https")

    method: Annotated[str, Field(pattern=r"^/?[\w.]+[/.]\w+$")]
    proto: Texts = Field(default=[], description="Files beside the manifest; with none, the server is asked.")
    import_paths: Texts = []

    def check_consistency(self) -> None:
        super().check_consistency()
        if self.reconcile and self.reconcile.endpoint:
            raise EntryError("gRPC has no endpoints; name a read with `tool` and `params`", "reconcile")


class DubboEntry(BackendEntry):
    SCHEMES: ClassVar[tuple[str, ...]] = ("tri", "http", "https")

    interface: Annotated[str, Field(pattern=r"^[\w.$]+$")]
    method: Annotated[str, Field(pattern=r"^[\w$]+$")]
    arguments: Texts | None = Field(default=None, description="In the method's order; else all form one object.")
    dubbo_version: Text | None = None
    dubbo_group: Text | None = None

    def check_consistency(self) -> None:
        super().check_consistency()
        for name in self.arguments or ():
            if not self.can_send(name):
                raise EntryError(f"{name!r} is neither a parameter nor a key of map", "arguments")


class KafkaEntry(BackendEntry):
    SCHEMES: ClassVar[tuple[str, ...]] = ("kafka", "kafkas")

    request_topic: Topic
    reply_topic: Topic
    key: Text | None = Field(default=None, description="The value that keys the request.")
    correlation_header: HeaderName = "correlation_id"
    correlation_field: Text | None = Field(default=None, description="Carry the id in the JSON, not in a header.")
    reply_topic_header: HeaderName = "reply_to"
    sasl_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"

    def check_consistency(self) -> None:
        super().check_consistency()
        if self.request_topic == self.reply_topic:
            raise EntryError("a request would be taken for its own reply; use two topics", "reply_topic")
        if self.key and not self.can_send(self.key):
            raise EntryError(f"{self.key!r} is neither a parameter nor a key of map", "key")


class SqlEntry(BackendEntry):
    ALLOWS_QUERY: ClassVar[bool] = True
    LOCATIONS: ClassVar[tuple[str, ...]] = ("body",)
    SCHEMES: ClassVar[tuple[str, ...]] = ("postgresql", "postgres")

    query: str = Field(description="One statement, with :name for each value.")
    dsn_env: EnvName | None = Field(default=None, description="Holds a connection string, in place of base_url.")
    rows: Annotated[Literal["many", "one"], Lower] = "many"
    max_rows: int = Field(default=1000, ge=1, le=1_000_000)

    @property
    def implied_effect(self) -> Effect:
        return "read"

    @property
    def needs_address(self) -> bool:
        return self.dsn_env is None

    def check_consistency(self) -> None:
        super().check_consistency()
        if self.is_write:
            raise EntryError("SQL tools are read-only; make a write a Python tool, or put it behind an API", "effect")
        if re.search(r";\s*\S", SQL_TOKEN.sub(" ", self.query)):
            raise EntryError("a query is one statement; remove what follows the semicolon", "query")
        for token in SQL_TOKEN.finditer(self.query):
            if token["name"] and not self.can_send(token["name"]):
                raise EntryError(f":{token['name']} is neither a parameter nor a key of map", "query")


class McpEntry(BackendEntry):
    ALLOWS_QUERY: ClassVar[bool] = True
    LOCATIONS: ClassVar[tuple[str, ...]] = ("body",)

    tool: Text = Field(description="The server's own name for it.")
    command: Annotated[
        list[Text], BeforeValidator(lambda line: shlex.split(line) if isinstance(line, str) else line)
    ] = Field(default=[], description="Starts a server on stdio, in place of base_url. No shell is involved.")
    env: dict[EnvName, Setting] = {}
    reply: Annotated[Literal["auto", "json", "text"], Lower] = Field(default="auto", description="How text is read.")
    stateless: bool = Field(default=False, description="The server keeps no state, so all callers share one session.")
    max_sessions: int | None = Field(default=None, ge=1, description="16 with `command`, and otherwise 256.")
    session_idle_timeout_s: Seconds = Field(default=900.0, description="An unused session is closed after this time.")

    @property
    def needs_address(self) -> bool:
        return not self.command

    def check_consistency(self) -> None:
        super().check_consistency()
        if self.command and self.user_auth:
            raise EntryError("a server on stdio cannot receive a user's token; give it a base_url", "auth")


TOOL_TYPES: dict[str, type[ToolEntry]] = {
    "http": HttpEntry,
    "soap": SoapEntry,
    "grpc": GrpcEntry,
    "dubbo": DubboEntry,
    "kafka": KafkaEntry,
    "sql": SqlEntry,
    "mcp": McpEntry,
    "plan": PlanEntry,
}
# Keys that may be set at the top level, for every tool whose type has them.
SHARED_KEYS = (
    *("type", "group", "auth", "ca_file", "headers", "timeout_s", "connect_timeout_s", "retries", "refusal", "select"),
    *("idempotency_header", "as_of_param", "wsdl", "service", "port", "soap_headers", "proto", "import_paths"),
    *("interface", "dubbo_version", "dubbo_group", "request_topic", "reply_topic", "correlation_header"),
    *("correlation_field", "reply_topic_header", "sasl_mechanism", "dsn_env", "command", "env"),
    *("success", "reply_encoding", "idle_timeout_s", "stateless", "max_sessions", "session_idle_timeout_s"),
)
