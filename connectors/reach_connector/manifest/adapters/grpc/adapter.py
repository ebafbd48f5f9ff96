"""The adapter for gRPC. It needs no generated code, and returns a server stream as a list."""

import asyncio
import re
import ssl
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf import message_factory

from reach.manifest.entry import EntryError
from reach.manifest.tool_types import GrpcEntry
from reach.protocol import limits
from reach.protocol.errors import InvalidInput
from reach_connector.auth import Request
from reach_connector.auth.static import MutualTls
from reach_connector.context import CallContext
from reach_connector.errors import BackendTimeout, NotSent, OutcomeUnknown, ToolError
from reach_connector.manifest.adapters.base import Adapter, build_parameter_error
from reach_connector.manifest.adapters.evidence import GRPC_ERROR_CODES, get_grpc_evidence
from reach_connector.manifest.adapters.grpc.descriptors import (
    FileDescriptors,
    build_descriptor_pool,
    compile_protos,
    fetch_descriptors,
    query_reflection,
)
from reach_connector.manifest.adapters.grpc.protobuf_values import decode_error_details, decode_message, encode_message
from reach_connector.service.classification import Evidence, Observation
from reach_connector.service.reply import Reply, UnreadableReplyError

CHANNEL_OPTIONS = (
    ("grpc.enable_retries", 0),  # Otherwise a server's service config could make grpcio retry a write.
    ("grpc.enable_http_proxy", 0),
    ("grpc.max_receive_message_length", limits.PAYLOAD_BYTES),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),
)
BUILT_IN_SERVICE_PREFIXES = ("grpc.reflection.", "grpc.health.", "grpc.channelz.")
# grpcio also reports an oversized response as RESOURCE_EXHAUSTED, which is not throttling.
SIZE_LIMIT_DETAILS = re.compile(r"larger than max|metadata size")
DEFAULT_RETRY_AFTER_S = 1.0


class GrpcAdapter(Adapter[GrpcEntry]):
    _method: Any = None

    def prepare(self) -> None:
        self._service_name, _, self._method_name = self.tool.method.lstrip("/").replace("/", ".").rpartition(".")
        if not self.tool.proto:
            return
        files = [self.resources.resolve_path(name) for name in self.tool.proto]
        includes = [self.resources.resolve_path(name) for name in self.tool.import_paths]
        try:
            pool = self.resources.get_or_create(
                ("proto", *files, *includes), lambda: build_descriptor_pool(compile_protos(files, includes))
            )
        except InvalidInput as error:
            raise EntryError(error.message, "proto") from None
        self._bind_method(pool)

    def _bind_method(self, pool: Any) -> None:
        try:
            method = pool.FindServiceByName(self._service_name).methods_by_name[self._method_name]
        except KeyError:
            raise EntryError(
                f"{self._service_name} has no method {self._method_name}; write package.Service/Method", "method"
            ) from None
        if method.client_streaming:
            raise EntryError("it takes a stream, and a tool sends one request", "method")
        self._pool, self._method = pool, method
        self._request_class = message_factory.GetMessageClass(method.input_type)
        self._response_class = message_factory.GetMessageClass(method.output_type)

    async def open(self) -> None:
        await super().open()
        key = ("grpc", self.address, self.tool.ca_file, id(self.credentials.find_by_type(MutualTls)))
        self._channel = self.resources.get_or_create(key, self._create_channel)

    def _create_channel(self) -> Any:
        url = urlsplit(self.address)
        certificate, ca_file = self.credentials.find_by_type(MutualTls), self.tool.ca_file
        if url.scheme in ("grpcs", "https"):
            roots = self.resources.resolve_path(ca_file) if ca_file else ssl.get_default_verify_paths().cafile
            chain, key = [file.read_bytes() for file in certificate.files] if certificate else (None, None)
            tls = grpc.ssl_channel_credentials(Path(roots).read_bytes() if roots else None, key, chain)
            channel = grpc.aio.secure_channel(url.netloc, tls, CHANNEL_OPTIONS)
        else:
            channel = grpc.aio.insecure_channel(url.netloc, CHANNEL_OPTIONS)
        self.resources.stack.push_async_callback(channel.close, None)
        return channel

    async def _wait_until_connected(self, ctx: CallContext) -> None:
        """Raise NotSent unless the channel connects within the connect timeout.

        This precedes the RPC because gRPC reports "never connected" and "connection lost" with the same status.
        """
        try:
            async with asyncio.timeout(self.get_connect_timeout_s(ctx)):
                while (state := self._channel.get_state(try_to_connect=True)) != grpc.ChannelConnectivity.READY:
                    if state == grpc.ChannelConnectivity.TRANSIENT_FAILURE:
                        raise NotSent(f"Cannot connect to {self.address}: it is down, or the TLS handshake failed.")
                    await self._channel.wait_for_state_change(state)
        except TimeoutError:
            raise NotSent(f"No connection to {self.address} within {self.get_connect_timeout_s(ctx):g} s.") from None

    async def _bind_method_by_reflection(self, ctx: CallContext) -> None:
        request = await self.credentials.sign_request(self.build_base_request("POST", self.address, {}, ctx))
        try:
            files = await fetch_descriptors(
                self._channel,
                self._service_name,
                metadata=_build_metadata(request),
                timeout=self.get_connect_timeout_s(ctx),
            )
            self._bind_method(build_descriptor_pool(files))
        except grpc.aio.AioRpcError as error:
            raise NotSent(f"Reflection failed ({error.code().name}); if the server has none, set `proto`.") from None
        except (InvalidInput, EntryError) as error:
            raise ToolError(f"The manifest does not fit the service: {error}", code="bad_manifest") from None

    async def discover_services(self, ctx: CallContext) -> tuple[list[str], FileDescriptors]:
        """Return the server's service names, without gRPC's built-in ones, and their file descriptors."""
        await self._wait_until_connected(ctx)
        request = await self.credentials.sign_request(self.build_base_request("POST", self.address, {}, ctx))
        options = {"metadata": _build_metadata(request), "timeout": self.get_read_timeout_s(ctx)}
        try:
            listing = (await query_reflection(self._channel, {"list_services": ""}, **options)).list_services_response
            names = sorted(
                service.name for service in listing.service if not service.name.startswith(BUILT_IN_SERVICE_PREFIXES)
            )
            file_sets = [await fetch_descriptors(self._channel, name, **options) for name in names]
        except grpc.aio.AioRpcError as error:
            raise NotSent(f"Reflection failed ({error.code().name}); if the server has none, use its proto.") from None
        return names, {name: file for files in file_sets for name, file in files.items()}

    async def call(self, values: dict[str, Any], params: dict[str, Any], ctx: CallContext) -> Reply:
        await self._wait_until_connected(ctx)
        if self._method is None:
            await self._bind_method_by_reflection(ctx)
        body, headers = self.split_values(values)
        request = self.build_base_request(
            "POST", f"{self.address.rstrip('/')}/{self._service_name}/{self._method_name}", headers, ctx
        )
        request.body = encode_message(body, self._request_class(), self._pool)
        is_renewed = False
        while True:
            signed = await self.credentials.sign_request(request)
            try:
                messages = await self._send_request(signed, ctx)
            except grpc.aio.AioRpcError as error:
                is_renewable = not is_renewed and error.code() == grpc.StatusCode.UNAUTHENTICATED
                is_renewed = is_renewable and await self.credentials.renew(signed)
                # A handler can return this code after it has committed, so only a read is retried with the new token.
                if is_renewed and not self.is_write:
                    continue
                return self.classify_observation(_observe_error(error))
            return self.classify_observation(self._observe_messages(messages))

    async def _send_request(self, request: Request, ctx: CallContext) -> list[bytes]:
        """Return the encoded messages of a call that ended with the status OK."""
        path, metadata, timeout_s = (
            f"/{self._service_name}/{self._method_name}",
            _build_metadata(request),
            self.get_read_timeout_s(ctx),
        )
        if not self._method.server_streaming:
            return [await self._channel.unary_unary(path)(request.body, metadata=metadata, timeout=timeout_s)]
        call = self._channel.unary_stream(path)(request.body, metadata=metadata, timeout=ctx.timeout_s)
        messages: list[bytes] = []
        size = 0
        try:
            while (encoded := await asyncio.wait_for(call.read(), timeout_s)) is not grpc.aio.EOF:
                if (size := size + len(encoded) + 100) > limits.PAYLOAD_BYTES:
                    raise OutcomeUnknown(f"The stream is over the limit of {limits.PAYLOAD_BYTES} bytes.")
                messages.append(encoded)
        except TimeoutError:
            raise BackendTimeout(f"The stream sent no message for {timeout_s:g} s.") from None
        except grpc.aio.AioRpcError as error:
            if messages:  # The handler has run, so no status code proves a rejection.
                raise OutcomeUnknown(f"The stream failed with {error.code().name}: {error.details()}") from None
            raise
        finally:
            call.cancel()
        return messages

    def _observe_messages(self, messages: list[bytes]) -> Observation:
        try:
            items = [decode_message(encoded, self._response_class, self._pool) for encoded in messages]
        except UnreadableReplyError as error:
            return Observation(Evidence.SUCCESS, Reply(None), status="OK", decode_error=str(error))
        return Observation(Evidence.SUCCESS, Reply(items if self._method.server_streaming else items[0]), status="OK")


def _observe_error(error: grpc.aio.AioRpcError) -> Observation:
    code, message = error.code().name, error.details() or ""
    data = {"code": code, "message": message, "details": decode_error_details(error.trailing_metadata())}
    is_throttled = code == "RESOURCE_EXHAUSTED" and not SIZE_LIMIT_DETAILS.search(message)
    return Observation(
        get_grpc_evidence(code),
        Reply(data),
        f"The backend answered {code}",
        status=code,
        error_code=GRPC_ERROR_CODES.get(code),
        retry_after_s=DEFAULT_RETRY_AFTER_S if is_throttled else None,
    )


def _build_metadata(request: Request) -> tuple[tuple[str, str], ...]:
    for name, value in request.headers.items():
        if not (value.isascii() and value.isprintable()):
            raise build_parameter_error(name, "goes in gRPC metadata, so it must be printable ASCII")
    return tuple((name.lower(), value) for name, value in request.headers.items())
