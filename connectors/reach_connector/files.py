"""Files that are passed by reference: the hub stores the bytes, and a call carries only a `file_id`."""

import base64
import re
from typing import TYPE_CHECKING, Any, Protocol

from reach.protocol import json_codec
from reach.protocol.errors import NotFound, ReachError
from reach.protocol.files import FILE_ID
from reach.protocol.identity import Identity, get_identity_key
from reach_connector.errors import NotSent, ToolError

if TYPE_CHECKING:
    from reach.runtime.hub_client import HubClient

MAX_TRANSFER_S = 120.0


class TransferContext(Protocol):
    """The attributes of a CallContext that a file transfer reads."""

    agent: str
    identity: Identity | None
    timeout_s: float | None


def _get_transfer_timeout_s(ctx: TransferContext) -> float:
    # It must expire before the call's own timeout, or a write that was never sent would end as unknown.
    return min(MAX_TRANSFER_S, ctx.timeout_s / 2) if ctx.timeout_s else MAX_TRANSFER_S


class FileStore:
    """Reads and writes the calling agent's files at the hub."""

    def __init__(self, hub: HubClient | None) -> None:
        self._hub = hub

    async def _request(self, method: str, path: str, content: bytes | None, ctx: TransferContext) -> bytes:
        if self._hub is None:
            raise NotSent("Files by reference need a worker that is connected to the hub.", code="file_store_down")
        timeout_s = _get_transfer_timeout_s(ctx)
        query = {"agent": ctx.agent, "identity_key": get_identity_key(ctx.identity)}
        try:
            return await self._hub.request(method, path, content, query=query, timeout_s=timeout_s)
        except NotFound as error:
            raise ToolError(f"{error.message} Nothing was sent.", code="invalid_params") from None
        except ReachError as error:
            raise NotSent(f"The file cannot be transferred: {error.message}", code="file_store_down") from None

    async def read(self, file: Any, ctx: TransferContext) -> bytes:
        """Return the content of `file`, a parameter with either `file_id` or `base64`. Raises ToolError."""
        if isinstance(file, dict) and "base64" not in file and re.fullmatch(FILE_ID, str(file.get("file_id"))):
            return await self._request("GET", f"/connector/files/{file['file_id']}", None, ctx)
        return decode_inline_file("The value", file)

    async def write(self, content: bytes, content_type: str, ctx: TransferContext) -> dict[str, Any]:
        """Store `content` for the calling agent, and return its reference. Raises NotSent if the hub refuses."""
        stored = json_codec.decode(await self._request("POST", "/connector/files", content, ctx))
        return {"file_id": stored["file_id"], "content_type": content_type}


def decode_inline_file(name: str, file: Any) -> bytes:
    """Return the content of `file`, which must have `base64` and no `file_id`. `name` is for the error message."""
    try:
        if "file_id" not in file:
            return base64.b64decode("".join(file["base64"].split()), validate=True)
    except AttributeError, KeyError, TypeError, ValueError:
        pass
    raise ToolError(
        f"{name} is a file, so it needs either valid base64, like {{base64: aGk=}}, or the file_id of an upload. "
        "Nothing was sent.",
        code="invalid_params",
    )


NO_FILE_STORE = FileStore(None)
