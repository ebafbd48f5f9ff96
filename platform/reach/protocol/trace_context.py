"""W3C Trace Context: the `traceparent` and `tracestate` that a caller sends, and Reach passes on."""

import re
from typing import Any

MAX_TRACESTATE_CHARS = 512
_TRACEPARENT = re.compile(r"00-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")


def build_trace_context(traceparent: Any, tracestate: Any) -> dict[str, str]:
    """Return the values that are safe to send as headers, by header name. `tracestate` needs a valid `traceparent`.

    A long `tracestate` loses whole entries from its end, as the specification prescribes.
    """
    if not (isinstance(traceparent, str) and _TRACEPARENT.fullmatch(traceparent)):
        return {}
    if not (isinstance(tracestate, str) and tracestate.isascii() and tracestate.isprintable()):
        return {"traceparent": traceparent}
    if len(tracestate) > MAX_TRACESTATE_CHARS:
        tracestate = tracestate[: MAX_TRACESTATE_CHARS + 1].rpartition(",")[0]
    tracestate = tracestate.strip()
    return {"traceparent": traceparent, "tracestate": tracestate} if tracestate else {"traceparent": traceparent}
