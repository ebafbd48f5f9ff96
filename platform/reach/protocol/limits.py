"""Size limits, each set above real use. An error names the limit that was exceeded."""

from typing import Any

INTENT_BYTES = 768 * 1024
# One Kafka record. An invocation can carry parameters twice: as sent and as corrected.
RECORD_BYTES = 2 * 1024 * 1024
# A larger payload travels by reference.
INLINE_PAYLOAD_BYTES = 768 * 1024
PAYLOAD_BYTES = 64 * 1024 * 1024
# A worker trims a payload while it uploads it.
PAYLOAD_UPLOAD_S = 120.0
# All the files that one agent has stored at a time.
AGENT_FILE_BYTES = 4 * 1024 * 1024 * 1024
CATALOG_ITEM_BYTES = RECORD_BYTES - 64 * 1024
# A JSON body at the hub that has no limit of its own.
REQUEST_BYTES = 1024 * 1024
# A webhook's body, or a record of a trigger's topic.
EVENT_BYTES = 512 * 1024
# A worker's sync request as a WebSocket message.
SYNC_MESSAGE_BYTES = 256 * 1024
CHECKPOINT_BYTES = 256 * 1024
MANIFEST_BYTES = 64 * 1024 * 1024
# All the files of one `reach apply`.
CONFIGURATION_BYTES = 16 * 1024 * 1024
TOOL_BYTES = 512 * 1024
NESTING = 32
# A plan's output and the result's envelope add levels, and JSON parsers stop at about 200.
PAYLOAD_NESTING = 160
# Of a number written without an exponent. Python converts no longer integer to text.
NUMBER_DIGITS = 4300
# Of a manifest or a policy file, with its aliases expanded.
DOCUMENT_NESTING = 100
DOCUMENT_VALUES = 5_000_000
RULE_CHARS = 32_000
# On each side of the decimal point.
BUDGET_AMOUNT_DIGITS = 30
TEXT_CHARS = 8000
ID_CHARS = 200
CURSOR_CHARS = 8000
# An identity provider's token. An assertion repeats its groups.
TOKEN_CHARS = 16_384
ASSERTION_CHARS = TOKEN_CHARS + 1024
PLAN_STEPS = 200
TOOLS_PER_SERVICE = 20_000
EXPRESSION_CHARS = 1000
EXPRESSION_STEPS = 1_000_000
DEFAULT_TTL_S = 3600.0
MAX_TTL_S = 86_400.0
# How far an intent's `time` may lie from the broker's append time.
SIGNATURE_WINDOW_S = 86_400.0


def exceeds_depth(value: Any, max_depth: int) -> bool:
    """Return True if the dicts and lists in `value` nest deeper than `max_depth`."""
    level = [value] if isinstance(value, dict | list) else []
    while level and max_depth:
        max_depth -= 1
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, (dict, list))
        ]
    return bool(level)


def is_nested_too_deep(payload: Any, content: bytes) -> bool:
    """Return True if `payload` exceeds the nesting limit. `content`, its JSON, saves most payloads a traversal."""
    bracket_count = content.count(b"[") + content.count(b"{")
    return bracket_count > PAYLOAD_NESTING and exceeds_depth(payload, PAYLOAD_NESTING)
