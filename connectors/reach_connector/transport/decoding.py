"""Decode a reply body into JSON data. The declared media type decides how, and the content is never inspected."""

import base64
import codecs
import re
from typing import Any
from xml.parsers.expat import ExpatError

import webencodings
import xmltodict

from reach.protocol import json_codec, limits
from reach_connector.service.reply import Reply, UnreadableReplyError, split_large_reply
from reach_connector.transport.http_client import HttpResponse

HTML_TYPES = ("text/html", "application/xhtml+xml")
FORMAT_PATTERNS = {
    "json": re.compile(r"(application|text)/(.+\+|x-)?json|application/x-amz-json-1\.\d"),
    "ndjson": re.compile(r"application/(x-)?(ndjson|jsonl|jsonlines)"),
    "xml": re.compile(r"(application|text)/(?!xhtml\+)(.+\+)?xml"),
    "text": re.compile(
        r"text/.+|application/(x-)?((.+\+)?yaml|xhtml\+xml|javascript|toml|sql|graphql|jwt|www-form-urlencoded)"
    ),
}
XML_DECLARATION = re.compile(rb"<\?xml[^>]*?\sencoding\s*=\s*[\"']([\w.:-]+)")
# WHATWG decodes GBK with the gb18030 decoder, and Python's gbk codec is narrower.
GB18030 = webencodings.lookup("gb18030")


def get_body_format(content_type: str, reply_format: str = "auto") -> str:
    """Return json, ndjson, xml, text or binary. A `reply_format` other than auto overrides `content_type`."""
    if reply_format != "auto":
        return reply_format
    if content_type == "application/json":
        return "json"
    return next((name for name, pattern in FORMAT_PATTERNS.items() if pattern.fullmatch(content_type)), "binary")


def decode_response(
    response: HttpResponse, reply_format: str = "auto", encoding: str | None = None, *, may_split: bool = False
) -> Reply:
    """Decode the body of `response`. Raise an error if the body does not conform to its format.

    `reply_format` and `encoding` override the media type and charset that `response` declares. With `may_split`, a
    large JSON reply may have encoded items.
    """
    body, body_format = get_complete_body(response), get_body_format(response.content_type, reply_format)
    is_empty_document = response.status == 200 and (body_format == "text" or reply_format == "binary")
    if not body and not is_empty_document:
        return Reply(None)
    match body_format:
        case "binary":
            file = {"content_type": response.content_type, "base64": base64.b64encode(body).decode()}
            return Reply(file, is_file=True)
        case "text":
            return Reply(decode_text(body, encoding or response.charset))
        case "xml":
            return Reply(_parse_xml(decode_xml_text(body, encoding or response.charset)), is_untyped=True)
    content = _get_json_content(body, response.charset, encoding)
    if body_format == "ndjson":
        return Reply([parse_json(line) for line in content.split(b"\n") if line.strip()])
    return (may_split and split_large_reply(content)) or Reply(parse_json(content))


def get_complete_body(response: HttpResponse) -> bytes:
    if response.is_truncated:
        raise UnreadableReplyError(f"the reply is over the limit of {limits.PAYLOAD_BYTES} bytes")
    return response.body


def decode_text(content: bytes, label: str | None) -> str:
    """Decode `content` strictly, by its byte order mark or else the WHATWG encoding `label` (default UTF-8)."""
    encoding = webencodings.lookup(label or "utf-8")
    if encoding is None:
        raise UnreadableReplyError(f"the reply declares the unknown encoding {label!r}; set `reply_encoding`")
    try:
        text: str = webencodings.decode(content, GB18030 if encoding.name == "gbk" else encoding, "strict")[0]
    except UnicodeError as error:
        position = f" at byte {error.start}" if isinstance(error, UnicodeDecodeError) else ""
        raise UnreadableReplyError(
            f"the reply is not valid {label or 'utf-8'}{position}; set `reply_encoding` to its real encoding"
        ) from None
    return text


def decode_xml_text(content: bytes, charset: str | None) -> str:
    """Decode `content` by its byte order mark, else `charset`, else its XML declaration (RFC 7303)."""
    declaration = None if charset else XML_DECLARATION.match(content)
    return decode_text(content, declaration[1].decode() if declaration else charset)


def _get_json_content(body: bytes, charset: str | None, encoding: str | None) -> bytes:
    """Return `body` in UTF-8. JSON has no charset parameter, and servlet containers add ISO-8859-1 on their own."""
    declared = webencodings.lookup(charset) if charset and not encoding else None
    if declared and declared.name not in ("utf-8", "windows-1252"):
        encoding = charset
    return decode_text(body, encoding).encode() if encoding else body


def parse_json(content: bytes | str, encoding: str | None = None) -> Any:
    if isinstance(content, bytes):
        content = decode_text(content, encoding) if encoding else content.removeprefix(codecs.BOM_UTF8)
    try:
        return json_codec.decode(content)
    except ValueError as error:
        if isinstance(content, bytes):
            decode_text(content, None)  # Raises a more specific error if the encoding is the cause.
        raise UnreadableReplyError(f"the reply is not JSON ({error})") from None


def _parse_xml(text: str) -> Any:
    """Return the root element's content, without namespace prefixes."""

    def convert_member(_: Any, key: str, value: Any) -> tuple[str, Any] | None:
        if key.startswith("@xmlns") or (key.startswith("@") and key.endswith(":nil")):
            return None
        is_parent = isinstance(value, dict) and any(name[0] not in "@#" for name in value)
        if is_parent and value.get("#text", "").isspace():
            del value["#text"]  # Indentation. The whitespace in a leaf's text is data.
        return "@" * (key.startswith("@") and ":" in key) + key.rpartition(":")[2], value

    try:
        document = xmltodict.parse(text, postprocessor=convert_member, disable_entities=True, strip_whitespace=False)
    except (ExpatError, ValueError) as error:
        raise UnreadableReplyError(f"the reply is not XML ({error})") from None
    return next(iter(document.values()))
