"""Decoding of replies by their declared media type."""

import base64
import codecs
from decimal import Decimal

import pytest
from aiohttp import web

from reach_connector import ToolError
from support.connector_manifests import build_manifest_service, call_once

PNG = b"\x89PNG\r\n\x1a\n\xff"
GBK_XML = "<r><name>陶喆</name></r>".encode("gbk")
GBK_DECLARATION = b'<?xml version="1.0" encoding="GB2312"?>'


@pytest.fixture
def read_reply(http_server, tmp_path):
    async def read_reply(body, content_type, **keys):
        http_server.respond = lambda _: web.Response(body=body, headers={"Content-Type": content_type})
        return (
            await call_once(build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x", **keys}))
        ).payload

    return read_reply


def build_file(content, content_type):
    return {"content_type": content_type, "base64": base64.b64encode(content).decode()}


@pytest.mark.parametrize(
    ("body", "content_type", "expected"),
    [
        *[(text.encode(), "text/plain", text) for text in ("1.10", "2024E117", " ", "", '{"a": 1.0}\r\n')],
        *[
            (content, content_type, build_file(content, content_type))
            for content, content_type in [(b"<svg/>", "image/svg+xml"), (b"1234567890.10", "application/octet-stream")]
        ],
        (b'{"a": 1}\r\n\n[2]\n', "application/x-ndjson", [{"a": 1}, [2]]),
        (b"a: 1.10\n", "application/yaml", "a: 1.10\n"),
        ("陶喆".encode("gbk"), "text/plain; charset=gb2312", "陶喆"),
        ("陶喆𠀀".encode("gb18030"), "text/plain; charset=gbk", "陶喆𠀀"),
        ('["陶喆"]'.encode("gbk"), "application/json; charset=gb2312", ["陶喆"]),
        (b"\x80 5", "text/plain; charset=iso-8859-1", "€ 5"),
        (codecs.BOM_UTF8 + b'{"a": 1}', "application/json; charset=utf-8", {"a": 1}),
        ('["Zoë"]'.encode(), "application/json; charset=ISO-8859-1", ["Zoë"]),
        (b"[12345678901234567.89]", "Application/Vnd.Shop+JSON", [Decimal("12345678901234567.89")]),
        (GBK_DECLARATION + GBK_XML, "application/xml", {"name": "陶喆"}),
        (GBK_XML, "text/xml; charset=gbk", {"name": "陶喆"}),
        (b"<r>\n <code> 007 </code>\n <n>1</n>\n</r>", "text/xml", {"code": " 007 ", "n": "1"}),
    ],
)
async def test_reply_is_decoded_by_its_media_type(read_reply, body, content_type, expected):
    assert await read_reply(body, content_type) == expected


async def test_a_reply_with_no_media_type_is_bytes(http_server, tmp_path):
    def answer(request):
        request.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(PNG), PNG))
        request.transport.close()
        return {}

    http_server.respond = answer
    outcome = await call_once(build_manifest_service(tmp_path, http_server.address, {"endpoint": "/x"}))
    assert outcome.payload == build_file(PNG, "application/octet-stream")


async def test_the_manifest_overrides_the_media_type_and_the_encoding(read_reply):
    assert await read_reply(b'{"a":  1}', "application/json", reply="binary") == build_file(
        b'{"a":  1}', "application/json"
    )
    assert await read_reply(b'{"a": 1}', "text/html", reply="json") == {"a": 1}
    assert await read_reply('["陶喆"]'.encode("gbk"), "application/json; charset=utf-8", reply_encoding="gbk") == [
        "陶喆"
    ]
    assert await read_reply(GBK_XML, "text/xml; charset=utf-8", reply_encoding="gbk") == {"name": "陶喆"}


@pytest.mark.parametrize("content_type", ["text/plain", "text/xml", "application/json", "text/plain; charset=utf-9"])
async def test_undecodable_bytes_are_an_error_that_names_the_encoding_and_its_key(read_reply, content_type):
    with pytest.raises(ToolError, match=r"utf-[89].*reply_encoding"):
        await read_reply(b'"' + GBK_XML + b'"', content_type)


async def test_returns_passes_a_file_whole_but_not_an_unlabelled_record(read_reply):
    assert await read_reply(PNG, "image/png", returns=["id"]) == build_file(PNG, "image/png")
    with pytest.raises(ToolError, match="set `reply`"):
        await read_reply(b'{"id": 1, "cost": 2}', "application/octet-stream", returns=["id"])


async def test_an_xml_number_keeps_its_digits(read_reply):
    returns = [{"name": "amount", "type": "number"}]
    payload = await read_reply(b"<r><amount> 12345678901234567.89 </amount></r>", "text/xml", returns=returns)
    assert payload == {"amount": Decimal("12345678901234567.89")}


async def test_an_array_in_place_of_an_object_is_named_with_its_fix(read_reply):
    returns = {"type": "object", "properties": {"id": {"type": "integer"}}}
    body = b'[{"id": 1, "cost": 2}]'
    with pytest.raises(ToolError, match=r"an array arrived.*type: \[object, array\]"):
        await read_reply(body, "application/json", returns=returns)
    assert await read_reply(body, "application/json", returns=returns | {"type": ["object", "array"]}) == [{"id": 1}]
