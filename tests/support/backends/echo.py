"""An echo server for each protocol. Each parses and serializes values without Reach's code."""

import asyncio
import secrets
import sys
from contextlib import asynccontextmanager
from functools import cache
from pathlib import Path

import grpc
import xmlschema
from aiohttp import web
from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition
from aiokafka.admin import AIOKafkaAdminClient, NewTopic
from google.protobuf import message_factory
from google.rpc import error_details_pb2, status_pb2
from lxml import etree

from reach_connector.manifest.adapters.grpc.descriptors import build_descriptor_pool, compile_protos
from support.backends import BackendConfig, session_server
from support.backends.servers import serve_handler
from support.backends.session_server import McpSessionServer, decode_json, encode_json

WSDL, PROTO = Path(__file__).with_name("values.wsdl"), Path(__file__).with_name("values.proto")


@cache
def load_xml_schema():
    return xmlschema.XMLSchema(etree.tostring(etree.parse(WSDL).find(".//{*}schema")).decode())


@asynccontextmanager
async def serve_http():
    async def handle_request(request):
        return web.Response(body=encode_json(decode_json(await request.read())), content_type="application/json")

    async with serve_handler(handle_request) as address:
        yield BackendConfig(address, {"method": "POST", "endpoint": "/"})


@asynccontextmanager
async def serve_soap():
    async def handle_request(request):
        envelope = await request.read()
        load_xml_schema().validate(etree.fromstring(envelope).find("{*}Body")[0])
        return web.Response(body=envelope, content_type="text/xml")

    async with serve_handler(handle_request) as address:
        yield BackendConfig(address, {"type": "soap", "wsdl": str(WSDL), "operation": "Values"})


@asynccontextmanager
async def serve_grpc():
    pool = await asyncio.to_thread(lambda: build_descriptor_pool(compile_protos([PROTO])))
    message_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("values.Values"))

    async def echo(request, context):
        if request.text == "reject this text":
            status = status_pb2.Status(code=3)
            violation = {"field": "text", "description": "Not allowed"}
            status.details.add().Pack(error_details_pb2.BadRequest(field_violations=[violation]))
            trailers = (("grpc-status-details-bin", status.SerializeToString()),)
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "Not valid", trailers)
        return request

    handler = grpc.unary_unary_rpc_method_handler(echo, message_class.FromString, message_class.SerializeToString)
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("values.Echo", {"Echo": handler})])
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    try:
        yield BackendConfig(
            f"grpc://127.0.0.1:{port}", {"type": "grpc", "method": "values.Echo/Echo", "proto": str(PROTO)}
        )
    finally:
        await server.stop(None)


@asynccontextmanager
async def serve_mcp_http():
    async with serve_handler(McpSessionServer().handle_request) as address:
        yield BackendConfig(address, {"type": "mcp", "tool": "echo"})


@asynccontextmanager
async def serve_mcp_stdio():
    yield BackendConfig(None, {"type": "mcp", "tool": "echo", "command": [sys.executable, session_server.__file__]})


@asynccontextmanager
async def serve_kafka(servers):
    request_topic, reply_topic = (f"echo.{secrets.token_hex(4)}" for _ in range(2))
    admin = AIOKafkaAdminClient(bootstrap_servers=servers)
    await admin.start()
    await admin.create_topics([NewTopic(request_topic, 1, 1), NewTopic(reply_topic, 1, 1)])
    await admin.close()

    async def echo_records():
        async for record in consumer:
            await producer.send(reply_topic, encode_json(decode_json(record.value)), headers=list(record.headers))

    async with (
        AIOKafkaConsumer(bootstrap_servers=servers, auto_offset_reset="earliest") as consumer,
        AIOKafkaProducer(bootstrap_servers=servers) as producer,
    ):
        await producer.partitions_for(reply_topic)
        consumer.assign([TopicPartition(request_topic, 0)])
        task = asyncio.create_task(echo_records())
        try:
            keys = {"type": "kafka", "request_topic": request_topic, "reply_topic": reply_topic}
            yield BackendConfig(f"kafka://{servers}", keys)
        finally:
            task.cancel()
            await asyncio.wait([task])
