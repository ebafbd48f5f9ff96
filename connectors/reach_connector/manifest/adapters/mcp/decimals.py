"""Carry exact decimals through the MCP SDK, which would round them as it reads and quote them as it writes.

Inside the SDK such a number is a marked string. The marker is random and never reaches the server.
"""

import re

from reach.protocol import json_codec

LONG_NUMBER = re.compile(rb"[\d.]{16}|\d[eE][-+]?\d{3}")
STRING_OR_DECIMAL = re.compile(rb'"(?:[^"\\\r\n]++|\\.)*+"|(-?\d++[.eE][-+.\deE]++)')


def mark_result_decimals(content: bytes) -> bytes:
    """Mark the exact decimals in `content`, whole lines of JSON or SSE, if it contains a structured tool result."""
    if b'"structuredContent"' not in content or not LONG_NUMBER.search(content):
        return content
    return STRING_OR_DECIMAL.sub(_mark_token, content)


def _mark_token(token: re.Match[bytes]) -> bytes:
    return json_codec.mark_json(token[1]) if token[1] else token[0]
