import pytest
import trustme

from reach.protocol.errors import InvalidInput, Unauthenticated
from reach.protocol.keys import Keyring
from reach.runtime.settings import ConnectionSettings
from reach.settings import Settings

SECRET = "s" * 32
KEY = Keyring(SECRET).get_key("agent", "bot", Keyring(SECRET).root_ids[0][:6] + "0123abcd")
EXPLICIT_URL = {"url": "http://127.0.0.1:1"}  # An explicit URL prevents loading the settings of a running `reach dev`.


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "Set REACH_SECRET"),
        ({"secret": "short"}, "REACH_SECRET needs at least 32"),
        ({"secret": SECRET, "other_secrets": "short"}, "REACH_OTHER_SECRETS needs at least 32"),
        ({"kafka_admin": {"username": "admin"}}, "kafka_admin.password"),
        ({"kafka_scram": True, "environment": "reach"}, "within the ACLs"),
        ({"webhook": {"url": "http://127.0.0.1:1", "secret": "whsec_not base64!"}}, "the rest must be base64"),
        ({"ca_file": "/nowhere/ca.pem"}, "ca_file"),
    ],
)
def test_no_secret_has_a_default_and_an_unsafe_setting_is_refused(settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        Settings.load(**EXPLICIT_URL, **settings).build_signer()


def test_trailing_comma_in_other_secrets_adds_no_empty_secret():
    keyring = Settings.load(**EXPLICIT_URL, secret=SECRET, other_secrets=f" {'o' * 32}, ").build_signer().keyring
    assert keyring.root_ids == Keyring(SECRET, ["o" * 32]).root_ids


def test_login_defaults_to_the_keys_user_over_tls():
    def get_login_options(settings_class=ConnectionSettings, **overrides):
        kafka_options = settings_class.load(**EXPLICIT_URL, kafka_scram=True, **overrides).build_kafka_options()
        return kafka_options["security_protocol"], kafka_options["sasl_plain_username"].rsplit(".", 1)[0]

    assert get_login_options(key=KEY) == ("SASL_SSL", "reach.agent.bot")
    assert get_login_options(key=KEY, kafka_tls=False, environment="eu") == ("SASL_PLAINTEXT", "eu.reach.agent.bot")
    assert get_login_options(key=KEY, kafka_username="given") == ("SASL_SSL", "given")
    assert get_login_options(Settings, key=KEY, secret=SECRET) == ("SASL_SSL", "reach.platform.platform")
    with pytest.raises(Unauthenticated, match="set REACH_KEY"):
        get_login_options()
    with pytest.raises(InvalidInput, match="no certificate"):
        get_login_options(key=KEY, ca_file=__file__)


def test_ca_file_does_not_override_the_ca_in_a_url(tmp_path):
    trustme.CA().cert_pem.write_to_path(tmp_path / "ca.pem")
    urls = {"postgres": "postgresql://db/reach?sslmode=verify-full&sslrootcert=system", "redis": "redis://cache/0"}
    settings = Settings.load(**EXPLICIT_URL, **urls, ca_file=tmp_path / "ca.pem")
    assert {name: settings.get_required(name) for name in urls} == urls
