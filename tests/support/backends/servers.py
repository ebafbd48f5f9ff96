"""Context managers that run the stock service over each protocol, on loopback only."""

import asyncio
import hashlib
import json
import os
import secrets
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path
from xml.sax.saxutils import escape

import grpc
import uvicorn
from aiohttp import web
from aiohttp.test_utils import TestServer
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from google.protobuf import message_factory
from grpc_reflection.v1alpha import reflection
from lxml import etree

from reach.dev import toolchain
from reach.toolchain.cache import ensure_cached, get_cache_directory
from reach_connector.manifest.adapters.grpc.descriptors import build_descriptor_pool, compile_protos
from support.backends import (
    SLOW_RESPONSE_S,
    BackendConfig,
    CrashError,
    FailedAfterCommitError,
    RejectedError,
    StockService,
)
from support.backends.mcp_server import create_mcp_server

BACKENDS_DIRECTORY = Path(__file__).parent
WSDL, PROTO = str(BACKENDS_DIRECTORY / "stock.wsdl"), str(BACKENDS_DIRECTORY / "stock.proto")
MCP_SIGNALS = ("exception", "mistyped_result", "invalid_params")
ENVELOPES = {
    "text/xml": "http://schemas.xmlsoap.org/soap/envelope/",
    "application/soap+xml": "http://www.w3.org/2003/05/soap-envelope",
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@asynccontextmanager
async def serve_handler(handler, **options):
    """Run an HTTP server that passes every request to `handler`, and yield its URL."""
    app = web.Application(client_max_size=2**22)
    app.router.add_route("*", "/{path:.*}", handler)
    server = TestServer(app)
    await server.start_server(**options)
    try:
        yield str(server.make_url("")).rstrip("/")
    finally:
        await server.close()


def build_http_signal(signal):
    if signal == "html":
        return web.Response(text="<html><body>Please sign in</body></html>", content_type="text/html")
    return web.Response(status=int(signal), headers={"Location": "/login", "Retry-After": "1"})


async def look_up_stock(stock, sku, headers):
    await asyncio.sleep(SLOW_RESPONSE_S * sku.startswith("slow"))
    return stock.lookup(sku, headers)


@asynccontextmanager
async def serve_http():
    stock = StockService()

    async def handle_request(request):
        try:
            return web.json_response(await look_up_stock(stock, (await request.json())["sku"], request.headers))
        except (RejectedError, CrashError) as error:
            return web.json_response({"error": str(error)}, status=422 if isinstance(error, RejectedError) else 500)
        except FailedAfterCommitError as error:
            return build_http_signal(str(error))

    signals = ("html", "302", "303", "406", "408", "424", "499", "502", "503", "504")
    async with serve_handler(handle_request) as address:
        yield BackendConfig(address, {"method": "put", "endpoint": "/stock"}, ambiguous_signals=signals)


@asynccontextmanager
async def serve_soap(port, content_type, received=None):
    stock = StockService()

    async def handle_request(request):
        if request.method == "GET":
            return web.Response(text=Path(WSDL).read_text(), content_type="text/xml")
        envelope, is_soap_11 = etree.fromstring(await request.read()), content_type == "text/xml"
        namespace, status = ENVELOPES[content_type], 200
        assert (request.path, request.content_type) == ("/soap", content_type)
        assert "urn:shop:Lookup" in request.headers["SOAPAction" if is_soap_11 else "Content-Type"]
        [sku] = envelope.find(f"{{{namespace}}}Body/{{urn:shop}}Lookup")
        if received is not None:
            received.append(envelope)
        try:
            level = await look_up_stock(stock, sku.text, request.headers)
            level |= {"garbled": {"available": "many"}, "extended": {"added": "later"}}.get(sku.text, {})
            fields = "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in level.items())
            body = f'<LookupResponse xmlns="urn:shop">{fields}</LookupResponse>'
        except FailedAfterCommitError as error:
            if str(error) != "empty_body":
                return build_http_signal(str(error))
            body = ""
        except (RejectedError, CrashError) as error:
            codes = ("Client", "Server") if is_soap_11 else ("Sender", "Receiver")
            code, status = codes[isinstance(error, CrashError)], 500
            soap_11_fault = f"<faultcode>e:{code}</faultcode><faultstring>{error}</faultstring>"
            soap_12_fault = f"<e:Code><e:Value>e:{code}</e:Value></e:Code><e:Reason><e:Text>{error}</e:Text></e:Reason>"
            body = f"<e:Fault>{soap_11_fault if is_soap_11 else soap_12_fault}</e:Fault>"
        text = f'<e:Envelope xmlns:e="{namespace}"><e:Body>{body}</e:Body></e:Envelope>'
        return web.Response(text=text, status=status, content_type=content_type)

    async with serve_handler(handle_request) as address:
        keys = {"type": "soap", "wsdl": WSDL, "operation": "Lookup", "port": port}
        yield BackendConfig(address, keys, ambiguous_signals=("html", "200", "empty_body", "303", "408", "503"))


@asynccontextmanager
async def serve_grpc(tls=None, **keys):
    stock, pool = StockService(), await asyncio.to_thread(lambda: build_descriptor_pool(compile_protos([Path(PROTO)])))
    query, level = (
        message_factory.GetMessageClass(pool.FindMessageTypeByName(f"shop.{n}")) for n in ("Query", "Level")
    )

    async def lookup(request, context):
        try:
            return level(**await look_up_stock(stock, request.sku, dict(context.invocation_metadata())))
        except (RejectedError, CrashError) as error:
            code = grpc.StatusCode.NOT_FOUND if isinstance(error, RejectedError) else grpc.StatusCode.UNAVAILABLE
            await context.abort(code, str(error))
        except FailedAfterCommitError as error:
            if str(error) != "large_trailers":
                await context.abort(grpc.StatusCode[str(error)], "From a service that the handler called")
            context.set_trailing_metadata((("audit", "x" * 20_000),))
            return level()

    async def watch(request, context):
        for _ in range(3):
            yield await lookup(request, context)

    server, codecs = grpc.aio.server(), (query.FromString, level.SerializeToString)
    handlers = {
        "Lookup": grpc.unary_unary_rpc_method_handler(lookup, *codecs),
        "Watch": grpc.unary_stream_rpc_method_handler(watch, *codecs),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("shop.Stock", handlers)])
    reflection.enable_server_reflection(["shop.Stock"], server, pool)
    port = server.add_secure_port("127.0.0.1:0", tls) if tls else server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        signals = ("large_trailers", "UNAUTHENTICATED", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "UNIMPLEMENTED")
        keys = {"type": "grpc", "method": "shop.Stock/Lookup", **keys}
        yield BackendConfig(f"grpc{'s' * bool(tls)}://127.0.0.1:{port}", keys, ambiguous_signals=signals)
    finally:
        await server.stop(None)


@contextmanager
def serve_dubbo(home):
    project = BACKENDS_DIRECTORY / "dubbo_provider"
    sources = b"".join(path.read_bytes() for path in sorted(project.rglob("*")) if path.suffix in (".java", ".xml"))

    def build_command(output_directory, _):
        settings = [f"-Doutput={output_directory}", f"-DoutputDirectory={output_directory / 'lib'}"]
        return [
            toolchain.maven(),
            "-B",
            "-q",
            "-f",
            project / "pom.xml",
            *settings,
            "compile",
            toolchain.COPY_DEPENDENCIES_GOAL,
        ]

    build = ensure_cached(
        "a Dubbo provider", get_cache_directory() / f"dubbo-{hashlib.sha256(sources).hexdigest()[:12]}", build_command
    )
    port = find_free_port()
    command = [toolchain.java(), "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx128m", f"-Duser.home={home}"]
    command += ["-cp", f"{build / 'classes'}{os.pathsep}{build / 'lib' / '*'}", "shop.Provider", str(port)]
    # Dubbo listens on every interface by default, and takes loopback only in its IPv6 spelling.
    env = {**os.environ, "DUBBO_IP_TO_BIND": "::ffff:127.0.0.1"}
    with (
        (home / "log").open("w") as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=env) as provider,
    ):
        assert b"READY\n" in provider.stdout, (home / "log").read_text()
        keys = {"type": "dubbo", "interface": "shop.Stock", "method": "lookup", "arguments": ["sku"]}
        keys |= {
            "dubbo_version": "1.0.0",
            "dubbo_group": "shop",
            "refusal": {"when": "reply.message.startsWith('No ')"},
        }
        signals = ("FORBIDDEN", "AUTHORIZATION", "LIMIT_EXCEEDED", "TIMEOUT", "METHOD_NOT_FOUND", "SERIALIZATION")
        yield BackendConfig(f"tri://127.0.0.1:{port}", keys, ambiguous_signals=signals)


@asynccontextmanager
async def serve_kafka(servers):
    stock, request_topic, reply_topic = (
        StockService(),
        f"erp.asks.{secrets.token_hex(4)}",
        f"erp.answers.{secrets.token_hex(4)}",
    )
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    await admin.start()
    await admin.create_topics([NewTopic(request_topic, 1, 1), NewTopic(reply_topic, 2, 1)])
    await admin.close()

    async def handle_record(record):
        headers, request = {name: value.decode() for name, value in record.headers}, json.loads(record.value)
        try:
            reply = await look_up_stock(stock, request["sku"], headers)
        except RejectedError as error:
            reply = {"error": str(error)}
        except CrashError:
            return
        except FailedAfterCommitError:
            correlation = [("correlation_id", headers["correlation_id"].encode())]
            await producer.send(headers["reply_to"], b"Internal error", headers=correlation)
            return
        await producer.send(reply_topic, b"someone else's, and not JSON", headers=[("correlation_id", b"\xff")])
        reply = json.dumps(reply | {"ticket": request.get("ticket")}).encode()
        correlation = [] if "ticket" in request else [("correlation_id", headers["correlation_id"].encode())]
        await producer.send(headers["reply_to"], reply, headers=correlation)

    async def consume_requests():
        async with asyncio.TaskGroup() as group:
            async for record in consumer:
                group.create_task(handle_record(record))

    async with (
        AIOKafkaConsumer(bootstrap_servers=servers, auto_offset_reset="earliest") as consumer,
        AIOKafkaProducer(bootstrap_servers=servers) as producer,
    ):
        await producer.partitions_for(reply_topic)
        consumer.assign([TopicPartition(request_topic, 0)])
        task = asyncio.create_task(consume_requests())
        keys = {"type": "kafka", "request_topic": request_topic, "reply_topic": reply_topic, "key": "sku"}
        keys["refusal"] = {"when": "has(reply.error)"}
        yield BackendConfig(f"kafka://{servers}", keys, accepts_token=False, ambiguous_signals=("not_json",))
        task.cancel()
        await asyncio.wait([task])


@asynccontextmanager
async def serve_sql(url):
    query = """
        SELECT :sku::text AS sku, 0 AS available, 7.50 AS cost, '50% :off' AS "a :label" -- :nothing
        FROM pg_sleep(CASE WHEN :sku LIKE 'slow%' THEN 0.6 ELSE 0 END)
        WHERE CASE WHEN :sku LIKE 'refuse%' THEN ('No such product ' || :sku)::int = 1 ELSE true END;
    """
    os.environ["TEST_ERP_DSN"] = url
    try:
        keys = {"type": "sql", "query": query, "rows": "one", "dsn_env": "TEST_ERP_DSN"}
        yield BackendConfig("postgresql://127.0.0.1", keys, {"dsn_env": None}, accepts_token=False)
    finally:
        del os.environ["TEST_ERP_DSN"]


@asynccontextmanager
async def serve_mcp_stdio():
    keys = {"type": "mcp", "tool": "lookup", "command": [sys.executable, "-m", "support.backends.mcp_server"]}
    env = {"PYTHONPATH": str(BACKENDS_DIRECTORY.parent.parent), "LOGIN": {"env": "ERP_TOKEN"}}
    yield BackendConfig("http://127.0.0.1", keys | {"env": env}, {"command": ["./no-such-program"]}, True, MCP_SIGNALS)


@asynccontextmanager
async def serve_mcp_http():
    server = uvicorn.Server(uvicorn.Config(create_mcp_server().streamable_http_app(), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        yield BackendConfig(address, {"type": "mcp", "tool": "lookup"}, ambiguous_signals=MCP_SIGNALS)
        server.should_exit = True
        await task
