"""The settings of `on_behalf_of: user`, the encryption of tokens, and the interpretation of the provider's replies."""

import pytest
from joserfc.jwk import OKPKey

from reach.protocol.errors import InvalidInput
from reach.protocol.grants import MAX_TOKEN_LIFETIME_S
from reach.protocol.token_encryption import decrypt_tokens, encrypt_tokens, export_public_key
from reach_connector import Connector
from reach_connector.auth.token_replies import is_grant_rejected, parse_token_reply
from reach_connector.service.secrets import SecretRegistry, list_token_encodings
from support.connector_manifests import BEARER, build_manifest_service

EXCHANGE = {
    "type": "oauth2",
    "on_behalf_of": "user",
    "token_url": "https://login.test/token",
    "client_id": "erp",
    "client_secret_env": "ERP_SECRET",
}
CONSENT = EXCHANGE | {"authorization_url": "https://login.test/auth", "encryption_key_env": "ERP_KEY"}
READ = {"endpoint": "/a", "method": "GET", "auth": EXCHANGE}


@pytest.mark.parametrize(
    ("tool", "expected_message"),
    [
        (READ | {"auth": EXCHANGE | {"on_behalf_of": None}}, "on_behalf_of"),
        (READ | {"auth": EXCHANGE | {"on_behalf_of": "agent"}}, "on_behalf_of"),
        (READ | {"auth": EXCHANGE | {"refresh_token_env": "SHARED"}}, "refresh_token_env"),
        (READ | {"auth": EXCHANGE | {"client_secret_env": None}}, "token exchange needs client_secret_env"),
        (READ | {"auth": CONSENT | {"encryption_key_env": []}}, "give encryption_key_env"),
        (READ | {"auth": CONSENT | {"authorization_url": "javascript://login.test/a"}}, "must start with https://"),
        (READ | {"auth": [EXCHANGE, BEARER]}, "would replace the user's token in Authorization"),
        (READ | {"auth": [{"type": "basic", "username": "erp"}, EXCHANGE]}, "would replace the user's token"),
        (READ | {"auth": [EXCHANGE, CONSENT | {"header": "X-Other"}]}, "would replace the user's token"),
        (READ | {"probe": {"params": {}}}, "a probe has no user"),
        (READ | {"method": "POST", "reconcile": {"tool": "shared"}}, "must have the same `on_behalf_of` auth"),
        ({"type": "mcp", "tool": "a", "command": "server", "auth": EXCHANGE}, "stdio cannot receive a user's token"),
    ],
)
def test_manifest_that_could_use_another_credential_is_refused(tmp_path, tool, expected_message):
    with pytest.raises(InvalidInput, match=expected_message):
        build_manifest_service(tmp_path, "https://erp.test", tool, READ | {"tool_id": "shared", "auth": BEARER})


@pytest.mark.parametrize(
    ("address", "tool"),
    [
        ("kafka://erp.test:9092", {"type": "kafka", "request_topic": "a", "reply_topic": "b"}),
        ("postgresql://erp.test/erp", {"type": "sql", "query": "select 1"}),
    ],
)
def test_protocol_without_a_token_for_each_request_is_refused(tmp_path, address, tool):
    with pytest.raises(InvalidInput, match="auth"):
        build_manifest_service(tmp_path, address, tool | {"auth": EXCHANGE}).backend.prepare()


def test_contract_marks_only_the_per_user_tools(tmp_path):
    tools = READ | {"auth": [{"type": "api_key", "key_env": "KEY"}, CONSENT]}, READ | {"tool_id": "b", "auth": BEARER}
    spec = build_manifest_service(tmp_path, "https://erp.test", *tools).spec
    assert [tool.on_behalf_of for tool in spec.tools] == ["user", None]


def test_python_tool_takes_no_other_kind_of_auth():
    with pytest.raises(InvalidInput, match="takes only `type: oauth2` with `on_behalf_of: user`"):
        Connector("erp").tool("a", auth=BEARER)(lambda: None)


def test_tokens_decrypt_only_with_their_key_and_for_their_grant():
    key, other_key = OKPKey.generate_key("X25519"), OKPKey.generate_key("X25519")
    ciphertext = encrypt_tokens(export_public_key(key), "grant", {"access_token": "a" * 16_000})
    assert decrypt_tokens([other_key, key], "grant", ciphertext) == {"access_token": "a" * 16_000}
    assert decrypt_tokens([other_key], "grant", ciphertext) is None
    assert decrypt_tokens([key], "other grant", ciphertext) is None
    assert decrypt_tokens([key], "grant", ciphertext[:-4]) is None


@pytest.mark.parametrize(
    ("reply", "sent_refresh_token", "expected"),
    [
        ({"expires_in": 300}, None, (270, None, 300)),
        ({"expires_in": "3600", "refresh_token": "new"}, "old", (3540, "new", MAX_TOKEN_LIFETIME_S)),
        ({"expires_in": 300, "refresh_expires_in": 1800}, "old", (270, "old", 1800)),
        (
            {"expires_in": 300, "refresh_token": "new", "refresh_expires_in": 0},
            None,
            (270, "new", MAX_TOKEN_LIFETIME_S),
        ),
        ({"expires_in": "soon"}, None, (MAX_TOKEN_LIFETIME_S - 60, None, MAX_TOKEN_LIFETIME_S)),
    ],
)
def test_token_reply_gives_the_lifetimes(reply, sent_refresh_token, expected):
    tokens = parse_token_reply({"access_token": "a", **reply}, 0, sent_refresh_token)
    assert (tokens.usable_until, tokens.refresh_token, tokens.expires_at) == expected


@pytest.mark.parametrize(
    ("status", "reply", "is_rejected"),
    [
        (400, {"error": "invalid_grant"}, True),
        (200, {"error": "bad_refresh_token"}, True),
        (400, {"error": "invalid_client"}, False),
        (401, {"error": "invalid_grant"}, False),
        (403, "<html>Blocked by the proxy</html>", False),
        (503, {"error": "unavailable"}, False),
    ],
)
def test_only_an_error_about_the_user_discards_their_tokens(status, reply, is_rejected):
    assert is_grant_rejected(status, reply) is is_rejected


def test_tokens_of_any_number_of_calls_are_masked_while_the_calls_last():
    registry, calls = SecretRegistry(), []
    for index in range(200):
        calls.append(registry.create_call_secrets())
        calls[-1].texts |= list_token_encodings(f"user/token+{index:03}")
    assert registry.mask_data({"a": ["x user/token+000", "user%2Ftoken%2B199"]}) == {"a": ["x ***", "***"]}
    assert registry.mask_text("sent user/token+000") == "sent ***"
    calls.clear()
    assert registry.mask_text("sent user/token+000") == "sent user/token+000"
