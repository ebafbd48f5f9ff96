"""The SOAP adapter. This is also the contract test of what Reach reads from zeep's object model."""

import base64
from decimal import Decimal

import pytest
from aiohttp import web
from lxml import etree

from reach_connector import ToolError
from support.backends import echo, servers
from support.connector_manifests import TOKEN, build_context, build_manifest_service, call_once

ORDER = {"type": "soap", "wsdl": str(echo.WSDL), "operation": "Order", "effect": "read"}
TAGS = "<Tags><Key>a</Key><Key>b</Key><Value>2</Value></Tags>"
ENVELOPE = (
    '<e:Envelope xmlns:e="http://schemas.xmlsoap.org/soap/envelope/" xmlns:v="urn:values"'
    ' xmlns:xsi="http://www.w3.org/2001/XMLSchema-instance"><e:Body>{}</e:Body></e:Envelope>'
)


def build_order(content):
    return ENVELOPE.format(f'<Order xmlns="urn:values">{content}</Order>')


@pytest.fixture
def call_tool(http_server, tmp_path):
    async def call_tool(params=None, reply=None, content_type="text/xml", **keys):
        body = reply or build_order("").encode()
        http_server.respond = lambda _: web.Response(body=body, headers={"Content-Type": content_type})
        return (await call_once(build_manifest_service(tmp_path, http_server.address, ORDER | keys), params)).payload

    return call_tool


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"Fee": 0.00005}, "<Fee>0.00005</Fee>"),
        ({"Fee": "1.10"}, "<Fee>1.10</Fee>"),
        ({"Count": 5.0}, "<Count>5</Count>"),
        ({"Phone": None, "Count": None}, '<Phone xsi:nil="true"/>'),
        ({"Term": "P1M", "Paid": False}, "<Paid>false</Paid><Term>P1M</Term>"),
        ({"Sizes": [1.0, 2], "Iban": "DE", "Card": None}, "<Sizes>1 2</Sizes><Iban>DE</Iban>"),
        ({"Price": {"_value_1": 1e21, "currency": "EUR"}}, '<Price currency="EUR">1000000000000000000000</Price>'),
        ({"Tags": {"_value_1": [{"Key": "a"}, {"Key": "b", "Value": 2}]}}, TAGS),
        ({"Tags": {}}, "<Tags/>"),
    ],
)
async def test_a_request_is_valid_for_an_independent_validator(http_server, call_tool, params, expected):
    def list_children(order):
        return [(child.tag, child.text, dict(child.attrib)) for child in order.iterdescendants()]

    await call_tool(params)
    envelope = etree.fromstring(http_server.bodies[0])
    echo.load_xml_schema().validate(order := envelope.find(".//{*}Order"))
    assert list_children(order) == list_children(etree.fromstring(build_order(expected)).find(".//{*}Order"))
    assert envelope.findtext("{*}Header/{*}Action") == "urn:order"


@pytest.mark.parametrize(
    ("params", "expected_message"),
    [
        ({"Count": 5.5}, "Count must be an integer"),
        ({"Count": 2**31}, "Count must be at most 2147483647"),
        ({"Fee": "a lot"}, "Fee must be a number"),
        ({"Weight": 16_777_217}, "Weight has more digits than an xs:float holds"),
        ({"Paid": "no"}, "Paid must be true or false"),
        ({"Scan": "not base64!"}, "Scan must be base64"),
        ({"Home": {}}, "Home.City is required"),
        ({"Home": {"City": "A", "Zip": "1"}}, "Home.Zip is not an element"),
        ({"Card": "1", "Iban": "2"}, "needs exactly one of Card, Iban"),
    ],
)
async def test_a_value_that_does_not_fit_its_type_is_not_sent(http_server, call_tool, params, expected_message):
    with pytest.raises(ToolError, match=expected_message):
        await call_tool(params)
    assert not http_server.requests


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("<Added>x</Added><Fee>2.5</Fee>", {"Fee": 2.5}),
        ("<Fee>12345678901234567.89</Fee><Count>1</Count>", {"Count": 1, "Fee": Decimal("12345678901234567.89")}),
        ('<Phone></Phone><Home xsi:nil="true"/>', {"Phone": ""}),
        ('<Home xsi:type="v:FullAddress"><City>A</City><Zip>01</Zip></Home>', {"Home": {"City": "A", "Zip": "01"}}),
        ("<Due>2027-01-31+08:00</Due><Term>P1M</Term>", {"Due": "2027-01-31+08:00", "Term": "P1M"}),
        ("<Weight>INF</Weight><Sizes>1 2</Sizes>", {"Weight": "INF", "Sizes": [1, 2]}),
        ('<Price currency="EUR">1.5</Price>', {"Price": {"_value_1": 1.5, "currency": "EUR"}}),
        (TAGS, {"Tags": {"_value_1": [{"Key": "a", "Value": None}, {"Key": "b", "Value": 2}]}}),
    ],
)
async def test_a_reply_keeps_its_values(call_tool, content, expected):
    payload = await call_tool(reply=build_order(content).encode())
    assert {name: value for name, value in payload.items() if value not in (None, [])} == expected


@pytest.mark.parametrize(
    ("reply", "expected_message"),
    [
        (build_order("<Paid>yes</Paid>"), "Paid is not a valid"),
        (build_order("<Fee>1</Fee><Fee>2</Fee>"), "Fee occurs more often"),
        (ENVELOPE.format("<Other/>"), "Other in place of Order"),
        ('<!DOCTYPE e [<!ENTITY x "1">]>' + build_order("<Fee>&x;</Fee>"), "not a SOAP envelope"),
    ],
)
async def test_a_reply_that_would_lose_a_value_is_an_error(call_tool, reply, expected_message):
    with pytest.raises(ToolError, match=expected_message):
        await call_tool(reply=reply.encode())


async def test_gbk_is_read_whether_the_document_or_the_header_declares_it(call_tool):
    reply = build_order("<Phone>陶喆</Phone>").encode("gbk")
    assert (await call_tool(reply=reply, content_type="text/xml; charset=gb2312"))["Phone"] == "陶喆"
    assert (await call_tool(reply=b"<?xml version='1.0' encoding='gb2312'?>" + reply))["Phone"] == "陶喆"


async def test_an_mtom_attachment_keeps_its_bytes(call_tool):
    content = b"\r\n" + bytes(range(256)) + b"\r\r\n\n--x\r\n"
    root = build_order('<Scan><Include xmlns="http://www.w3.org/2004/08/xop/include" href="cid:a%40b"/></Scan>')
    reply = b"--part\r\nContent-Type: application/xop+xml\r\n\r\n" + root.encode()
    reply += b"\r\n--part\r\nContent-ID: <a@b>\r\nContent-Transfer-Encoding: binary\r\n\r\n" + content
    payload = await call_tool(reply=reply + b"\r\n--part--\r\n", content_type="multipart/related; boundary=part")
    assert base64.b64decode(payload["Scan"]) == content


async def test_an_rpc_reply_resolves_its_references(http_server, call_tool):
    reply = ENVELOPE.format('<v:Moved><to href="#1"/></v:Moved><multiRef id="1"><City>B</City></multiRef>')
    assert await call_tool({"to": {"City": "A"}}, reply.encode(), operation="Move") == {"to": {"City": "B"}}
    assert etree.fromstring(http_server.bodies[0]).findtext("{*}Body/{urn:values}Move/to/{*}City") == "A"


async def test_soap_headers_come_from_parameters_and_secrets_and_the_wsdl_from_its_address(tmp_path):
    received = []
    async with servers.serve_soap("Soap11", "text/xml", received) as backend:
        tool = {**backend.keys, "wsdl": f"{backend.address}/soap?wsdl", "soap_headers": {"Token": {"env": "ERP_TOKEN"}}}
        tool["parameters"] = ["sku", {"name": "tenant", "in": "header", "as": "Tenant"}]
        await call_once(build_manifest_service(tmp_path, backend.address, tool), {"sku": "P", "tenant": "<a>"})
    assert [(element.tag, element.text) for element in received[0][0]] == [
        ("{urn:shop}Token", TOKEN),
        ("{urn:shop}Tenant", "<a>"),
    ]


async def test_soap_ignores_an_added_field_and_rejects_a_malformed_field_or_unknown_parameter(tmp_path):
    async with (
        servers.serve_soap("Soap12", "application/soap+xml") as backend,
        build_manifest_service(tmp_path, backend.address, {**backend.keys, "effect": "read"}) as service,
    ):
        payload = (await service.call("t", {"sku": "extended"}, build_context())).payload
        assert (payload["available"], payload["cost"], "added" in payload) == (0, 7, False)
        with pytest.raises(ToolError, match="schema drift"):
            await service.call("t", {"sku": "garbled"}, build_context())
        with pytest.raises(ToolError, match="do not fit the WSDL"):
            await service.call("t", {"sku": "P", "admin": True}, build_context())
