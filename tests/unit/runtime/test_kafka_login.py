import pytest
import trustme
from aiohttp import web
from aiohttp.test_utils import TestServer

from reach.protocol.errors import InvalidInput
from reach.runtime import kafka_oauth
from reach.settings import Settings

PASSWORD_LOGIN = {"kafka_username": "user", "kafka_password": "password"}
OAUTH = {"token_url": "https://id.example.com/token", "client_id": "reach", "client_secret": "hunter2"}


def load_settings(**settings):
    return Settings.load(url="http://127.0.0.1:1", **settings)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (None, None)),
        (PASSWORD_LOGIN, ("SASL_PLAINTEXT", "SCRAM-SHA-512")),
        ({**PASSWORD_LOGIN, "kafka_mechanism": "plain"}, ("SASL_SSL", "PLAIN")),
        (
            {**PASSWORD_LOGIN, "kafka_mechanism": "SCRAM-SHA-256", "kafka_tls": False},
            ("SASL_PLAINTEXT", "SCRAM-SHA-256"),
        ),
        ({"kafka_oauth": OAUTH}, ("SASL_SSL", "OAUTHBEARER")),
    ],
)
def test_settings_select_the_protocol_and_mechanism(settings, expected):
    options = load_settings(**settings).build_kafka_options()
    assert (options.get("security_protocol"), options.get("sasl_mechanism")) == expected


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kafka_mechanism": "GSSAPI"}, "kafka_mechanism"),
        ({"kafka_mechanism": "PLAIN", "kafka_username": "user"}, "needs kafka_username and kafka_password"),
        ({"kafka_mechanism": "SCRAM-SHA-512"}, "needs kafka_username and kafka_password"),
        ({"kafka_mechanism": "OAUTHBEARER"}, "needs kafka_oauth.token_url"),
        ({"kafka_oauth": OAUTH, "kafka_scram": True}, "cannot be combined"),
        ({"kafka_oauth": OAUTH | {"token_url": "http://id.example.com"}}, "must begin with https"),
        ({"kafka_oauth": OAUTH | {"extensions": "cluster"}}, "kafka_oauth.extensions"),
        ({"kafka_key_file": __file__}, "needs kafka_cert_file"),
        ({"kafka_cert_file": __file__, "kafka_tls": False}, "needs kafka_tls"),
        ({"kafka_cert_file": __file__}, "Cannot load the client certificate"),
    ],
)
def test_incomplete_login_is_refused(settings, cause):
    with pytest.raises(InvalidInput, match=cause) as raised:
        load_settings(**settings).build_kafka_options()
    assert "hunter2" not in str(raised.value)


def test_one_file_may_hold_the_certificate_and_its_key(tmp_path):
    trustme.CA().issue_cert("client").private_key_and_cert_chain_pem.write_to_path(tmp_path / "client.pem")
    assert load_settings(kafka_cert_file=tmp_path / "client.pem").build_kafka_options()["security_protocol"] == "SSL"


def test_kafka_admin_logs_in_with_its_password_when_the_platform_uses_oauth():
    settings = load_settings(kafka_oauth=OAUTH, kafka_admin={"username": "admin", "password": "password"})
    options = settings.as_kafka_admin().build_kafka_options()
    assert (options["sasl_mechanism"], options["sasl_plain_username"]) == ("SCRAM-SHA-512", "admin")


async def test_token_is_cached_refreshed_and_kept_through_an_outage(monkeypatch):
    replies = [web.json_response({"access_token": token, "expires_in": "100"}) for token in ("first", "second")]

    async def issue_token(_):
        return replies.pop(0) if replies else web.Response(status=503)

    async def get_token_at(now):
        monkeypatch.setattr(kafka_oauth, "time", type("Clock", (), {"time": lambda: now}))
        return await settings.build_kafka_options()["sasl_oauth_token_provider"].token()

    app = web.Application()
    app.router.add_post("/token", issue_token)
    async with TestServer(app) as server:
        oauth = OAUTH | {"token_url": str(server.make_url("/token")), "extensions": "cluster=a, pool=b"}
        settings = load_settings(kafka_oauth=oauth)
        assert [await get_token_at(now) for now in (0, 20, 30, 129)] == ["first", "first", "second", "second"]
        with pytest.raises(kafka_oauth.TokenRequestError, match="HTTP 503") as raised:
            await get_token_at(131)
    assert not raised.value.is_refusal
    assert settings.kafka_oauth.get_extensions() == {"cluster": "a", "pool": "b"}
