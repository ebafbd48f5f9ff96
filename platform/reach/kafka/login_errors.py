"""Diagnosis of failed logins. aiokafka reports a wrong password or certificate in the same way as an outage."""

import asyncio
import ssl

from aiokafka import errors as kafka_errors

from reach.kafka.compat import parse_addresses, probe_login
from reach.protocol.errors import InvalidInput, ReachError, Unauthenticated, Unavailable
from reach.runtime.kafka_oauth import TokenRequestError
from reach.runtime.settings import ConnectionSettings

LOGIN_TIMEOUT_S = 2.0
CLIENT_CERTIFICATE_ALERTS = ("ALERT_CERTIFICATE", "ALERT_BAD_CERTIFICATE", "ALERT_UNKNOWN_CA")


async def find_login_error(settings: ConnectionSettings) -> ReachError | None:
    """Return the login or certificate error, or None if any broker accepts the login, none answers, or none is needed.

    All brokers are tried, since one that has just restarted may not know a new user yet.
    """
    if not settings.is_kafka_secured:
        return None
    options = settings.build_kafka_options()
    if token_provider := options.get("sasl_oauth_token_provider"):
        try:
            await token_provider.token()
        except TokenRequestError as error:
            return (Unauthenticated if error.is_refusal else Unavailable)(str(error))
    login_error = None
    for host, port in parse_addresses(options.pop("bootstrap_servers")):
        try:
            async with asyncio.timeout(LOGIN_TIMEOUT_S):
                await probe_login(host, port, options)
        except (kafka_errors.KafkaError, OSError) as error:
            login_error = login_error or _translate_login_error(error, f"Kafka at {host}:{port}", settings)
        else:
            return None
    return login_error


def _translate_login_error(error: Exception, broker_label: str, settings: ConnectionSettings) -> ReachError | None:
    if isinstance(error, kafka_errors.SaslAuthenticationFailed):
        return Unauthenticated(f"{broker_label} refuses {_describe_refused_login(settings)}")
    if isinstance(error, kafka_errors.UnsupportedSaslMechanismError | kafka_errors.IllegalSaslStateError):
        fix = "unset REACH_KAFKA_SCRAM" if settings.kafka_scram else "correct REACH_KAFKA_MECHANISM"
        return InvalidInput(f"{broker_label} takes no {settings.sasl_mechanism} login. Check the port, or {fix}.")
    if isinstance(error, ssl.SSLCertVerificationError):
        return InvalidInput(
            f"The certificate of {broker_label} is not trusted: {error.verify_message.rstrip('.')}. "
            "Set REACH_CA_FILE to its authority, and use a host name that it lists."
        )
    # In TLS 1.3, the broker's alert arrives after the handshake, and fails the first request.
    alert = error if isinstance(error, ssl.SSLError) else error.__cause__
    if isinstance(alert, ssl.SSLError) and any(name in str(alert) for name in CLIENT_CERTIFICATE_ALERTS):
        if not settings.kafka_cert_file:
            return Unauthenticated(
                f"{broker_label} requires a client certificate. Set REACH_KAFKA_CERT_FILE and REACH_KAFKA_KEY_FILE."
            )
        return Unauthenticated(
            f"{broker_label} refuses the client certificate {settings.kafka_cert_file}. "
            "Check that it has not expired, and that the broker trusts its authority."
        )
    return None


def _describe_refused_login(settings: ConnectionSettings) -> str:
    if settings.kafka_oauth:
        return (
            f"the token of the OAuth client {settings.kafka_oauth.client_id}. "
            "Compare its issuer, audience and scope with those that the broker expects."
        )
    fix = "Check REACH_KAFKA_USERNAME, REACH_KAFKA_PASSWORD and REACH_KAFKA_MECHANISM."
    if settings.kafka_scram:
        fix = (
            "The key may be wrong, revoked or of another REACH_ENVIRONMENT, or its user not yet created: "
            "see `reach key kafka-users`."
        )
    return f"the user {settings.kafka_username} or its password. {fix}"


async def diagnose_connection_error(settings: ConnectionSettings, error: BaseException) -> ReachError:
    """Return the error to raise for a client that failed to start with `error`."""
    hint = " If it asks for a login, set REACH_KAFKA_SCRAM=true, REACH_KAFKA_MECHANISM or REACH_KAFKA_CERT_FILE."
    message = f"Cannot reach Kafka at {settings.kafka}: {error}.{'' if settings.sasl_mechanism else hint}"
    return await find_login_error(settings) or Unavailable(message)
