import time

import pytest

from reach.operations.hub_requests import choose_key
from reach.operations.login_store import get_login_path, save_login
from reach.protocol.errors import Unauthenticated
from reach.runtime.settings import CliSettings

URL = "https://hub.example"


@pytest.fixture(autouse=True)
def stored_login(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in ("REACH_ADMIN_KEY", "REACH_KEY"):
        monkeypatch.delenv(name, raising=False)
    save_login(f"{URL}/", "login", time.time() + 600)


def test_a_login_is_for_its_hub_alone_and_yields_only_to_an_explicit_key(monkeypatch):
    assert choose_key(CliSettings(url=URL, admin_key="root")) == "login"
    assert choose_key(CliSettings(url=f"{URL}:8443", admin_key="root")) == "root"
    assert choose_key(CliSettings(url=URL, key="reach.agent.a"), "agent") == "reach.agent.a"
    assert choose_key(CliSettings(url=URL, key="reach.admin.a", admin_key="root")) == "reach.admin.a"
    monkeypatch.setenv("REACH_ADMIN_KEY", "explicit")
    assert choose_key(CliSettings(url=URL)) == "explicit"


@pytest.mark.parametrize("content", ['{"credential": "login", "expires_at": 1}', "", "[]"])
def test_an_expired_or_damaged_login_does_not_fall_back_to_the_root_key(content):
    get_login_path(URL).write_text(content)
    with pytest.raises(Unauthenticated, match="reach login"):
        choose_key(CliSettings(url=URL, admin_key="root"))
