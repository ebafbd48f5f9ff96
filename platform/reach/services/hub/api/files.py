"""Files passed by reference. Each belongs to one agent and perhaps one user, and is stored for 7 days."""

import asyncio
import hashlib
from collections.abc import Iterable
from typing import Annotated, LiteralString, NamedTuple, Self

from fastapi import APIRouter, Path, Query, Request
from fastapi.responses import Response, StreamingResponse

from reach.protocol import keys, limits
from reach.protocol.errors import Forbidden, NotFound, TooLarge
from reach.protocol.files import FILE_ID
from reach.protocol.units import Name
from reach.services.hub.auth import Connector
from reach.services.hub.request_bodies import read_chunks
from reach.services.hub.responses import build_json_response
from reach.services.hub.state import Hub, HubState
from reach.services.hub.user_auth import AdminOrAgentCaller, AgentCaller, Caller, UserCaller
from reach.storage.blobs import insert_blob, iter_blob

router = APIRouter(tags=["files"])
FileId = Annotated[str, Path(pattern=FILE_ID)]
IdentityKey = Annotated[str | None, Query(pattern=r"^[0-9a-f]{32}$", description="Of the call's verified user.")]
LOCK_AGENT_FILES = "select pg_advisory_xact_lock(hashtextextended('files/' || %s, 0))"
# The range selects the ids that start with `file_`, through the primary key.
SUM_OTHER_FILES = """
    select coalesce(sum(octet_length(content)), 0) from blobs
    where id between 'file_' and 'filf' and agent = %s and id != %s
"""
DELETE_OLD_FILES = """
    delete from blobs where id between 'file_' and 'filf' and agent = %s and created_at < now() - interval '7 days'
"""
RENEW_FILE = "update blobs set created_at = now() where id = %s"
IN_SCOPE = "agent = coalesce(%s, agent) and identity_key is not distinct from coalesce(%s, identity_key)"
GET_BLOB_SIZE = f"select octet_length(content) from blobs where id = %s and {IN_SCOPE}"
DELETE_BLOB = f"delete from blobs where id = %s and {IN_SCOPE}"
# A user's call may name a file that the agent uploaded for no user. Its id cannot be guessed.
GET_CALL_FILE_SIZE = """
    select octet_length(content) from blobs
    where id = %s and agent = %s and (identity_key is null or identity_key = coalesce(%s, identity_key))
"""


class BlobScope(NamedTuple):
    """The stored files and payloads that a caller may reach. Its fields are the parameters of IN_SCOPE."""

    agent: str | None  # None is every agent.
    identity_key: str | None  # None is every user of the agent.

    @classmethod
    def from_caller(cls, caller: Caller) -> Self:
        if isinstance(caller, UserCaller):
            return cls(caller.name, caller.identity.key)
        return cls(None if caller.is_platform_admin else caller.name, None)


async def _find_blob_size(hub: HubState, blob_id: str, scope: BlobScope, query: LiteralString) -> int | None:
    async with hub.database.connection() as connection:
        row = await (await connection.execute(query, [blob_id, *scope])).fetchone()
    return row[0] if row else None


async def load_blob(hub: HubState, blob_id: str, scope: BlobScope) -> bytes | None:
    size = await _find_blob_size(hub, blob_id, scope, GET_BLOB_SIZE)
    return None if size is None else b"".join([chunk async for chunk in iter_blob(hub.database, blob_id, size)])


async def stream_blob(
    hub: HubState, blob_id: str, scope: BlobScope, media_type: str, query: LiteralString = GET_BLOB_SIZE
) -> Response | None:
    """Return a response with the blob's content, or None if it is not in `scope`."""
    if (size := await _find_blob_size(hub, blob_id, scope, query)) is None:
        return None
    # With the length, a client notices a download that breaks off.
    headers = {"Content-Length": str(size), "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(iter_blob(hub.database, blob_id, size), headers=headers, media_type=media_type)


def _compute_digest(chunks: Iterable[bytes]) -> bytes:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.digest()


async def _store_file(hub: HubState, agent: str, identity_key: str | None, request: Request) -> str:
    chunks = await read_chunks(request, limits.PAYLOAD_BYTES)
    # The id derives from the content, so a write repeated after a second upload has the same parameters. It is an HMAC,
    # so guessing a file's content does not reveal its id.
    digest = await asyncio.to_thread(_compute_digest, chunks)
    owner = f"{agent}/{identity_key}" if identity_key else agent
    file_id = "file_" + keys.sign(hub.signer.keyring.platform_key, f"files/{owner}", digest)[:32]
    async with hub.database.transaction() as connection:
        await connection.execute(LOCK_AGENT_FILES, [agent])
        await connection.execute(DELETE_OLD_FILES, [agent])
        [(stored_bytes,)] = await (await connection.execute(SUM_OTHER_FILES, [agent, file_id])).fetchall()
        if stored_bytes + sum(map(len, chunks)) > limits.AGENT_FILE_BYTES:
            raise TooLarge(
                f"The files of {agent} would be over the limit of {limits.AGENT_FILE_BYTES} bytes; "
                "remove some with DELETE /v1/files/FILE_ID."
            )
        if not (await connection.execute(RENEW_FILE, [file_id])).rowcount:
            await insert_blob(connection, file_id, agent, identity_key, chunks)
    return file_id


def _build_not_found(file_id: str) -> NotFound:
    return NotFound(f"This agent has no file {file_id}; it may have passed its retention.")


async def _stream_file(hub: HubState, file_id: str, scope: BlobScope, query: LiteralString) -> Response:
    if response := await stream_blob(hub, file_id, scope, "application/octet-stream", query):
        return response
    raise _build_not_found(file_id)


@router.post("/v1/files")
async def upload_file(hub: Hub, caller: AgentCaller, request: Request) -> Response:
    """Store the request's body. The agent passes the `file_id` of the reply in place of a file's `base64`."""
    identity_key = BlobScope.from_caller(caller).identity_key
    return build_json_response({"file_id": await _store_file(hub, caller.name, identity_key, request)})


@router.get("/v1/files/{file_id}")
async def download_file(hub: Hub, caller: AdminOrAgentCaller, file_id: FileId) -> Response:
    """Return the content of a file that this agent uploaded, or that a tool returned to it."""
    return await _stream_file(hub, file_id, BlobScope.from_caller(caller), GET_BLOB_SIZE)


@router.delete("/v1/files/{file_id}")
async def delete_file(hub: Hub, caller: AdminOrAgentCaller, file_id: FileId) -> Response:
    """Remove a file before its retention ends."""
    if not await hub.database.execute(DELETE_BLOB, [file_id, *BlobScope.from_caller(caller)]):
        raise _build_not_found(file_id)
    return build_json_response({"deleted": file_id})


@router.get("/connector/files/{file_id}")
async def read_agent_file(
    hub: Hub, _: Connector, file_id: FileId, agent: Name, identity_key: IdentityKey = None
) -> Response:
    """Return the content of a file in a call's parameters. `agent` is the caller, and must own the file."""
    return await _stream_file(hub, file_id, BlobScope(agent, identity_key), GET_CALL_FILE_SIZE)


@router.post("/connector/files")
async def write_agent_file(
    hub: Hub, _: Connector, request: Request, agent: Name, identity_key: IdentityKey = None
) -> Response:
    """Store a backend's file for `agent`, the caller of the tool."""
    if ("agent", agent) not in hub.catalog.principals:
        raise Forbidden(f"There is no agent {agent}.")
    return build_json_response({"file_id": await _store_file(hub, agent, identity_key, request)})
