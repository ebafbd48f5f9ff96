import time
from types import SimpleNamespace
from unittest.mock import AsyncMock

import pytest

from reach.domain.access.actor import Person
from reach.domain.catalog.items import GroupMapping
from reach.domain.catalog.state import Catalog
from reach.protocol.errors import Unauthenticated
from reach.protocol.keys import Keyring
from reach.services.hub.auth import Authenticator
from reach.services.hub.console.sessions import SessionManager


def create_sessions(secret):
    keyring, catalog = Keyring(secret), Catalog()
    catalog.apply_changes({"group/staff": GroupMapping(group="staff", admin_role="viewer")}, 1)
    authenticator = Authenticator(keyring, SimpleNamespace(catalog=catalog))
    actor = authenticator.authenticate_person(Person("subject", None, ("staff",), int(time.time()) + 600))
    return SessionManager(keyring, authenticator, SimpleNamespace(exists=AsyncMock(return_value=0)), "test."), actor


async def test_a_cookie_made_later_ends_with_the_sign_in(monkeypatch):
    sessions, actor = create_sessions("a" * 32)
    cookie = sessions.issue_cookie(actor)
    assert (await sessions.authenticate_cookie(cookie)).identity == actor
    monkeypatch.setattr(time, "time", lambda: actor.person.expires_at)
    with pytest.raises(Unauthenticated, match="expired"):
        await sessions.authenticate_cookie(cookie)


async def test_a_token_is_valid_for_one_installation_and_one_purpose():
    (sessions, actor), (other_sessions, _) = create_sessions("a" * 32), create_sessions("b" * 32)
    cookie = sessions.issue_cookie(actor)
    unsigned = f"eyJhbGciOiJub25lIn0.{cookie.split('.')[1]}."
    for token in (
        other_sessions.issue_cookie(actor),
        unsigned,
        "",
        "..",
        "é.é.é",
        "W10.W10.W10",
        "MQ.MQ.",
        "a" * 10**6,
    ):
        with pytest.raises(Unauthenticated, match="not valid here"):
            await sessions.authenticate_cookie(token)
    with pytest.raises(Unauthenticated, match="not valid here"):
        await sessions.authenticate_login(cookie)
