"""One broker with a TLS listener for each way to log in, and the client settings for each."""

import secrets

import trustme
from confluent_kafka.admin import AdminClient, ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

from reach.dev import kafka, sso_realm
from reach.dev.certificates import Certificates
from support.platform import create_unique_name
from support.ports import reserve_free_port

USERNAME, PASSWORD = "service", "service-password"
TOKEN_LIFETIME_S = 5
LOGINS = ("plain", "scram", "oauth", "certificate")
MODULES = "org.apache.kafka.common.security"


def create_oauth_client(sso_env, audience="kafka"):
    """Add a client with short-lived tokens to Keycloak, and return its `kafka_oauth` settings."""
    issuer, client_id, secret = sso_env["REACH_OIDC__ISSUER"], create_unique_name("kafka"), "a secret: 100% +/="
    config = {"included.custom.audience": audience, "access.token.claim": "true"}
    mapper = {"name": "audience", "protocol": "openid-connect", "protocolMapper": "oidc-audience-mapper"}
    client = {
        "clientId": client_id,
        "secret": secret,
        "serviceAccountsEnabled": True,
        "attributes": {"access.token.lifespan": TOKEN_LIFETIME_S},
        "protocolMappers": [{**mapper, "config": config}],
    }
    with sso_realm.open_admin_client(issuer.partition("/realms/")[0], sso_env["SSO_ADMIN_PASSWORD"]) as admin:
        admin.post(f"/{sso_realm.REALM}/clients", json=client).raise_for_status()
    return {"token_url": f"{issuer}/protocol/openid-connect/token", "client_id": client_id, "client_secret": secret}


def write_client_certificate(directory, authority):
    """Return the settings for a new certificate from `authority`."""
    issued, name = authority.issue_cert("client.example.com"), create_unique_name("client")
    paths = {"kafka_cert_file": directory / f"{name}.pem", "kafka_key_file": directory / f"{name}.key"}
    issued.cert_chain_pems[0].write_to_path(paths["kafka_cert_file"])
    issued.private_key_pem.write_to_path(paths["kafka_key_file"])
    return paths


def format_variables(settings):
    """Return `settings` as environment variables."""
    sections = {f"kafka_oauth__{name}": value for name, value in settings.get("kafka_oauth", {}).items()}
    flat = {name: value for name, value in settings.items() if name != "kafka_oauth"} | sections
    return {f"REACH_{name.upper()}": str(value) for name, value in flat.items()}


def _build_listener_settings(base, ports, issuer, jwks_url):
    listeners = "".join(f",{name.upper()}://127.0.0.1:{port}" for name, port in ports.items())
    protocols = "".join(f",{name.upper()}:{'SSL' if name == 'certificate' else 'SASL_SSL'}" for name in ports)
    by_listener = {
        "plain.sasl.enabled.mechanisms": "PLAIN",
        "plain.plain.sasl.jaas.config": f'{MODULES}.plain.PlainLoginModule required user_{USERNAME}="{PASSWORD}";',
        "scram.sasl.enabled.mechanisms": "SCRAM-SHA-256",
        "scram.scram-sha-256.sasl.jaas.config": f"{MODULES}.scram.ScramLoginModule required;",
        "oauth.sasl.enabled.mechanisms": "OAUTHBEARER",
        "oauth.oauthbearer.sasl.jaas.config": f"{MODULES}.oauthbearer.OAuthBearerLoginModule required;",
        "oauth.oauthbearer.sasl.server.callback.handler.class": (
            f"{MODULES}.oauthbearer.OAuthBearerValidatorCallbackHandler"
        ),
        # Makes the broker close each connection when its token expires.
        "oauth.oauthbearer.connections.max.reauth.ms": 3_600_000,
        "certificate.ssl.client.auth": "required",
    }
    return {
        "listeners": base["listeners"] + listeners,
        "advertised.listeners": base["advertised.listeners"] + listeners,
        "listener.security.protocol.map": base["listener.security.protocol.map"] + protocols,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": f"../{Certificates.SERVER}",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": "../client-ca.pem",
        "sasl.oauthbearer.jwks.endpoint.url": jwks_url,
        "sasl.oauthbearer.expected.issuer": issuer,
        "sasl.oauthbearer.expected.audience": "kafka",
        "sasl.oauthbearer.clock.skew.seconds": 0,
        "num.network.threads": 1,
        **{f"listener.name.{name}": value for name, value in by_listener.items()},
    }


def start_login_broker(stack, directory, sso_env):
    """Run a broker until the ExitStack `stack` closes, and return the client settings by login name.

    The broker verifies tokens with the Keycloak of `sso_env`.
    """
    server_certificates, client_authority = Certificates.load_or_create(directory), trustme.CA()
    client_authority.cert_pem.write_to_path(directory / "client-ca.pem")
    node = kafka.KafkaNode(1, reserve_free_port(stack), reserve_free_port(stack))
    ports = {name: reserve_free_port(stack) for name in LOGINS}
    issuer, config = sso_env["REACH_OIDC__ISSUER"], kafka.build_settings(node, [node])
    jwks_url = f"{issuer}/protocol/openid-connect/certs"
    config |= _build_listener_settings(config, ports, issuer, jwks_url)
    broker = kafka.create_server(directory, node, config, secrets.token_hex(16), secrets.token_hex(16))
    broker.command.insert(1, f"-Dorg.apache.kafka.sasl.oauthbearer.allowed.urls={jwks_url}")
    password_login = {"kafka_username": USERNAME, "kafka_password": PASSWORD}
    logins = {
        "plain": {"kafka_mechanism": "PLAIN", **password_login},
        "scram": {"kafka_mechanism": "SCRAM-SHA-256", **password_login},
        "oauth": {"kafka_oauth": create_oauth_client(sso_env)},
        "certificate": write_client_certificate(directory, client_authority),
    }
    stack.callback(broker.kill)
    broker.start()
    credential = ScramCredentialInfo(ScramMechanism.SCRAM_SHA_256, 4096)
    user = UserScramCredentialUpsertion(USERNAME, credential, PASSWORD.encode())
    admin = AdminClient({"bootstrap.servers": node.address})
    admin.alter_user_scram_credentials([user])[USERNAME].result(60)
    return {
        name: {"kafka": f"127.0.0.1:{ports[name]}", "ca_file": server_certificates.authority, **login}
        for name, login in logins.items()
    }
