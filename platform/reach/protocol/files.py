"""A file as a parameter or a payload: its content in base64, or a reference to the hub's copy."""

from typing import Any

FILE_ID = r"^file_[0-9a-f]{32}$"
FILE_SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "base64": {"type": "string", "description": "The file's content, in base64."},
        "file_id": {"type": "string", "pattern": FILE_ID, "description": "An uploaded file, in place of base64."},
        "filename": {"type": "string"},
        "content_type": {"type": "string"},
    },
    "anyOf": [{"required": ["base64"]}, {"required": ["file_id"]}],
    "additionalProperties": False,
}
