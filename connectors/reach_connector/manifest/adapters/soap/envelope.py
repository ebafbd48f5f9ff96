"""Build and parse SOAP 1.1 and 1.2 envelopes for the operations of a WSDL."""

import base64
import email
import email.policy
from typing import Any
from urllib.parse import unquote

from lxml import etree
from zeep import ns
from zeep.wsa import WsAddressingPlugin

from reach_connector.manifest.adapters.soap.xsd_decoding import decode_element
from reach_connector.manifest.adapters.soap.xsd_encoding import encode_content, encode_element, raise_parameter_error
from reach_connector.manifest.adapters.soap.zeep_compat import RpcMessage, process_multiref
from reach_connector.service.reply import UnreadableReplyError
from reach_connector.transport.decoding import HTML_TYPES, decode_xml_text, get_complete_body
from reach_connector.transport.http_client import HttpResponse

ENVELOPE_TAGS = (f"{{{ns.SOAP_ENV_11}}}Envelope", f"{{{ns.SOAP_ENV_12}}}Envelope")
XOP_INCLUDE = "{http://www.w3.org/2004/08/xop/include}Include"


def build_envelope(
    operation: Any, values: dict[str, Any], header_values: dict[str, Any], address: str
) -> tuple[bytes, dict[str, str]]:
    """Return the envelope and its HTTP headers. Raises ToolError if a value does not fit the WSDL."""
    message, namespace = operation.input, operation.nsmap["soap-env"]
    envelope = etree.Element(f"{{{namespace}}}Envelope", nsmap={"soap-env": namespace, "xsi": ns.XSI})
    declared_headers = dict(message.header.type.elements)
    if header_values := {name: value for name, value in header_values.items() if value is not None}:
        for name in header_values.keys() - declared_headers.keys():
            raise_parameter_error(name, "is not a SOAP header of this operation")
        header = etree.SubElement(envelope, f"{{{namespace}}}Header")
        for name, element in declared_headers.items():
            if name in header_values:
                encode_element(header, element, header_values[name], name)
    body = etree.SubElement(envelope, f"{{{namespace}}}Body")
    if message.body:
        # zeep models a message of several parts as the Body element itself.
        node = body if message.body.qname.text == body.tag else etree.SubElement(body, message.body.qname)
        is_simple = not hasattr(message.body.type, "elements")
        encode_content(node, message.body.type, values.get("value") if is_simple else values, "value" * is_simple)
    elif values:
        raise_parameter_error(next(iter(values)), "is not part of this operation")
    action = operation.soapaction or ""
    headers = {"SOAPAction": f'"{action}"', "Content-Type": "text/xml; charset=utf-8"}
    if namespace == ns.SOAP_ENV_12:
        headers["Content-Type"] = "application/soap+xml; charset=utf-8" + f'; action="{action}"' * bool(action)
    if operation.abstract.wsa_action:
        WsAddressingPlugin(address).egress(envelope, headers, operation, {})  # type: ignore[no-untyped-call]
    return etree.tostring(envelope, xml_declaration=True, encoding="utf-8"), headers


def parse_body(response: HttpResponse, encoding: str | None) -> Any:
    """Return the Body element, with MTOM attachments inlined. Raises Unreadable if there is no envelope."""
    content, charset, attachments = get_complete_body(response), response.charset, dict[str, bytes]()
    if not content.strip():
        raise UnreadableReplyError("the reply is empty")
    if response.content_type == "multipart/related":
        content, charset, attachments = _split_multipart(response)
    parser = etree.XMLParser(
        encoding="utf-8", resolve_entities=False, remove_comments=True, remove_pis=True, huge_tree=True
    )
    try:
        envelope = etree.fromstring(decode_xml_text(content, encoding or charset).lstrip().encode(), parser)
    except etree.XMLSyntaxError as error:
        reason = "an HTML page" if response.content_type in HTML_TYPES else f"not XML ({error.msg})"
        raise UnreadableReplyError(f"the reply is {reason}") from None
    body = envelope.find("{*}Body") if envelope.tag in ENVELOPE_TAGS else None
    if body is None or envelope.getroottree().docinfo.doctype:
        raise UnreadableReplyError("the reply is not a SOAP envelope")
    for include in list(body.iter(XOP_INCLUDE)):
        attachment = attachments.get(f"<{unquote(include.get('href', '').removeprefix('cid:'))}>")
        if attachment is None:
            raise UnreadableReplyError(f"the reply lacks its attachment {include.get('href')}")
        parent = include.getparent()
        parent.remove(include)
        parent.text = base64.b64encode(attachment).decode()
    return body


def _split_multipart(response: HttpResponse) -> tuple[bytes, str | None, dict[str, bytes]]:
    """Return the root part's content and charset, and each part's content by its Content-ID (RFC 2387)."""
    head = f"Content-Type: {response.headers['Content-Type']}\r\n\r\n".encode(errors="surrogateescape")
    message: Any = email.message_from_bytes(head + response.body, policy=email.policy.HTTP)
    parts = list(message.iter_parts())
    if not parts:
        raise UnreadableReplyError("the multipart reply has no parts")
    root = next((part for part in parts if part["Content-ID"] == message.get_param("start")), parts[0])
    contents = {str(part["Content-ID"]): part.get_payload(decode=True) for part in parts}
    return root.get_payload(decode=True), root.get_content_charset(), contents


def find_fault(body: Any) -> dict[str, str] | None:
    """Return the `code`, `message` and `detail` of the Fault in `body`, if it has one."""
    fault = body.find(f"{{{etree.QName(body).namespace}}}Fault")
    if fault is None:
        return None
    code = fault.findtext("{*}faultcode") or fault.findtext("{*}Code/{*}Value") or ""
    message = fault.findtext("{*}faultstring") or fault.findtext("{*}Reason/{*}Text") or ""
    detail_texts = [text for detail in fault.iterchildren("{*}detail", "{*}Detail") for text in detail.itertext()]
    detail = " ".join(" ".join(detail_texts).split())
    return {"code": code.strip().rpartition(":")[2], "message": message, "detail": detail}


def decode_body(body: Any, output: Any, schema: Any) -> Any:
    """Return the response element's content as JSON data. Raises Unreadable if it does not fit the message `output`."""
    expected = output.body.qname
    if isinstance(output, RpcMessage):  # Its wrapper element may have any name.
        process_multiref(body)  # type: ignore[no-untyped-call]
        node = body[0]
    else:
        node = body if expected.text == body.tag else body.find(f"{{*}}{expected.localname}")
    if node is None:
        raise UnreadableReplyError(f"it has {etree.QName(body[0]).localname} in place of {expected.localname}")
    try:
        data = decode_element(node, output.body.type, schema)
    except RecursionError:
        raise UnreadableReplyError("it nests too deeply") from None
    return None if data == {} else data
