import os

import pytest

from reach.protocol.errors import InvalidInput
from reach.settings import Settings


@pytest.fixture(autouse=True)
def isolated_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    for name in [name for name in os.environ if name.startswith("REACH_")]:
        monkeypatch.delenv(name)


def test_the_file_takes_nested_and_dotted_keys_and_variables_win(tmp_path, monkeypatch):
    saved = "\ufeff# 设置\r\nhub.listen: 127.0.0.1:9191\r\nruntime:\r\n  tool_timeout: 500ms\r\n  max_retries: 1\r\n"
    (tmp_path / "reach-hub.yaml").write_bytes(saved.encode())
    monkeypatch.setenv("REACH_RUNTIME__MAX_RETRIES", "0")
    settings = Settings.load()
    assert (settings.hub.listen, settings.runtime.tool_timeout, settings.runtime.max_retries) == (
        "127.0.0.1:9191",
        0.5,
        0,
    )
    assert (settings.policy.default_allow, settings.policy.approval_required) == (False, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("policy: {default_alow: true}", "policy.default_alow"),
        ("runtime.tool_timeout: soon", "not a duration"),
        ("retention: {ledger: 3d}", "outlast"),
        ("webhook.url: http://127.0.0.1:1/", "webhook.secret"),
        ("hub: [1\n", "line 2"),
        ("hub: 5\nhub.listen: x", "hub"),
    ],
)
def test_a_bad_setting_names_its_cause(tmp_path, content, cause):
    (tmp_path / "reach-hub.yaml").write_text(content)
    with pytest.raises(InvalidInput, match=cause):
        Settings.load()


def test_dev_stack_keys_are_not_used_for_another_hub(tmp_path, monkeypatch):
    (tmp_path / ".reach").mkdir()
    (tmp_path / ".reach/env").write_text("REACH_URL=http://127.0.0.1:1\nREACH_ADMIN_KEY=k\n")
    assert Settings.load().admin_key.get_secret_value() == "k"
    assert Settings.load(url="http://127.0.0.1:2").admin_key is None
    monkeypatch.setenv("REACH_URL", "http://127.0.0.1:2")
    assert Settings.load().admin_key is None
