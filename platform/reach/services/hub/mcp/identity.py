"""The user and the session of an MCP request. Only the host sets them, in headers that its model cannot write."""

from typing import Any, NamedTuple

from starlette.datastructures import Headers

from reach.protocol import json_codec
from reach.protocol.call import Call
from reach.protocol.errors import InvalidInput
from reach.protocol.intent import compute_reach_id, validate_call_id
from reach.protocol.sensitive import remove_credentials, sanitize_user
from reach.services.hub.user_auth import Caller, UserCaller, get_identity
from reach.storage.database import Database
from reach.storage.history.lookup import find_recorded_call
from reach.storage.ledger import queries

USER_HEADER, SESSION_HEADER = "Reach-User", "Reach-Session"


class McpCaller(NamedTuple):
    agent: Caller  # With its verified user, if any.
    user: str | dict[str, Any] | None
    session: str | None


def _read_header(headers: Headers, name: str) -> str | None:
    values = headers.getlist(name)
    if not values:
        return None
    if len(values) > 1 or not values[0].strip():
        raise InvalidInput(f"Send the header {name} once and with a value, or omit it.")
    try:
        return values[0].encode("latin-1").decode().strip()  # Starlette decodes header bytes as Latin-1.
    except UnicodeDecodeError:
        raise InvalidInput(f"The header {name} must be UTF-8.") from None


def read_caller(agent: Caller, headers: Headers) -> McpCaller:
    """Return the caller that `headers` name, or raise InvalidInput. A user that starts with `{` is a JSON object."""
    user: Any = _read_header(headers, USER_HEADER)
    if user and isinstance(agent, UserCaller) and not agent.has_key:
        raise InvalidInput(f"The header {USER_HEADER} requires the agent's key. A token already names its user.")
    if user and user.startswith("{"):
        try:
            user = json_codec.decode(user)
        except ValueError as error:
            raise InvalidInput(f"The header {USER_HEADER} starts with {{ but is not a JSON object: {error}") from None
    if user == {}:
        raise InvalidInput(f"The header {USER_HEADER} is an empty object; name the user, or omit the header.")
    return McpCaller(agent, sanitize_user(user), _read_header(headers, SESSION_HEADER))


def _get_identity_key(caller: McpCaller) -> str | None:
    identity = get_identity(caller.agent)
    return identity.key if identity else None


def format_principal(caller: McpCaller) -> str:
    """Return text that is equal only for the same agent, verified user, named user and session."""
    return json_codec.encode([caller.agent.name, _get_identity_key(caller), caller.user, caller.session]).decode()


def is_own_call(caller: McpCaller, call: Call) -> bool:
    """Return True if `call` is of the caller's agent and, if the caller has a user, was made for that user."""
    identity_key = _get_identity_key(caller)
    is_same_user = caller.user is None or identity_key is not None or remove_credentials(call.user) == caller.user
    return call.agent == caller.agent.name and call.is_accessible_to(identity_key) and is_same_user


async def is_call_visible(database: Database, caller: McpCaller, call_id: str) -> bool:
    """Return whether `caller` may get or cancel `call_id`. Users who share an agent's key see only their own calls.

    The gateway keeps verified users apart itself, so it answers for them.
    """
    if caller.user is None or get_identity(caller.agent):
        return True
    reach_id = compute_reach_id(caller.agent.name, validate_call_id(call_id))
    entries = await queries.fetch_entries(database, [reach_id])
    call = entries[0].call if entries else await find_recorded_call(database, reach_id)
    return call is not None and is_own_call(caller, call)
