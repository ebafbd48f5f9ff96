"""The platform's settings: `REACH_SECTION__KEY` variables, or the same keys in reach-hub.yaml."""

from ipaddress import ip_address
from typing import Annotated, Self
from urllib.parse import parse_qsl, quote, urlencode, urlsplit

from pydantic import AfterValidator, Field, SecretStr, model_validator
from pydantic_settings import SettingsConfigDict

from reach.domain.decision.verdict import DecisionDefaults
from reach.protocol.errors import InvalidInput
from reach.protocol.intent import StrictModel
from reach.protocol.kafka_users import KafkaUser
from reach.protocol.keys import Keyring, parse_identity
from reach.protocol.limits import MAX_TTL_S, SIGNATURE_WINDOW_S
from reach.protocol.messages import MessageSigner
from reach.protocol.standard_webhooks import SECRET_PREFIX, decode_secret
from reach.protocol.units import Seconds
from reach.runtime.settings import CliSettings

DAY_S = 86_400.0
MIB = 2**20
MIN_SECRET_LENGTH = 32


class HubSettings(StrictModel):
    listen: str = "127.0.0.1:9090"
    read_timeout: Seconds = 10.0


class RegistrySettings(StrictModel):
    enable_auto_discovery: bool = False


class RuntimeSettings(StrictModel):
    tool_timeout: Seconds = 8.0
    max_retries: int = Field(default=2, ge=0, le=10)
    concurrency_limit: int = Field(default=12, ge=1)
    lease: Seconds = 15.0
    max_starts: int = Field(default=3, ge=1)
    heartbeat: Seconds = 1.0
    worker_timeout: Seconds = 6.0


class PolicySettings(StrictModel):
    default_allow: bool = False
    approval_required: bool = True


class RoutingSettings(StrictModel):
    model: str | None = None


class WebhookSettings(StrictModel):
    url: str | None = None
    secret: SecretStr | None = None

    @model_validator(mode="after")
    def _require_secret(self) -> Self:
        if self.url and not self.secret:
            raise ValueError("a webhook needs webhook.secret, with which its receiver checks the signature")
        if self.url:
            self.derive_key()
        return self

    def derive_key(self) -> bytes:
        assert self.secret
        secret = self.secret.get_secret_value()
        try:
            return decode_secret(secret) if secret.startswith(SECRET_PREFIX) else secret.encode()
        except ValueError:
            raise ValueError(f"webhook.secret starts with {SECRET_PREFIX}, so the rest must be base64") from None


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def check_provider_url(url: str) -> str:
    """Return `url`. Raise ValueError unless it is HTTPS, or HTTP on loopback."""
    parts = urlsplit(url)
    if not parts.hostname or not (parts.scheme == "https" or (parts.scheme == "http" and _is_loopback(parts.hostname))):
        raise ValueError(f"{url} must be an https:// URL; plain HTTP is allowed only on loopback")
    return url


class OidcSettings(StrictModel):
    issuer: Annotated[str, AfterValidator(check_provider_url)]
    audience: str = Field(min_length=1, description="The audience that access tokens must have.")
    groups_claim: str = Field(default="groups", description="A claim's name, or a path such as realm_access.roles.")
    # Told of none, an MCP client requests every scope that the provider has.
    scope: str = Field(default="openid email", min_length=1, description="What an MCP host requests, between spaces.")
    client_id: str | None = Field(default=None, description="The OAuth client with which the console signs people in.")
    client_secret: SecretStr | None = None
    sign_in_scope: str = Field(default="openid email profile", description="The scopes that a sign-in requests.")
    session_ttl: Seconds = Field(default=3600.0, le=12 * 3600, description="How long a sign-in's groups are trusted.")


class LogSettings(StrictModel):
    partitions: int = Field(default=4, ge=1)


class KafkaAdminSettings(StrictModel):
    """A Kafka user that may manage users, ACLs and quotas. Only the hub and `reach migrate` use it."""

    username: str = Field(min_length=1)
    password: SecretStr


class KafkaQuotaSettings(StrictModel):
    """Bytes per second, for each key on each broker."""

    agent_writes: int = Field(default=4 * MIB, ge=1024)
    connector_writes: int = Field(default=32 * MIB, ge=1024)
    reads: int = Field(default=64 * MIB, ge=1024)


class RetentionSettings(StrictModel):
    topics: Seconds = 7 * DAY_S
    history: Seconds = 30 * DAY_S
    ledger: Seconds = 90 * DAY_S

    @model_validator(mode="after")
    def _check_ledger_retention(self) -> Self:
        # Kafka deletes a segment only once it has rolled, which takes up to a week more.
        min_retention_s = self.topics + 7 * DAY_S + SIGNATURE_WINDOW_S + MAX_TTL_S
        if self.ledger < min_retention_s:
            raise ValueError(
                f"ledger must be at least {min_retention_s / DAY_S:g}d, to outlast all that Kafka can redeliver"
            )
        return self


class Settings(CliSettings):
    model_config = SettingsConfigDict(extra="forbid")

    secret: SecretStr | None = None
    other_secrets: SecretStr | None = Field(default=None, description="Between commas; honoured during a rotation.")
    postgres: SecretStr | None = None
    redis: SecretStr | None = None
    kafka_admin: KafkaAdminSettings | None = None
    kafka_quota: KafkaQuotaSettings = KafkaQuotaSettings()
    oidc: OidcSettings | None = None
    hub: HubSettings = HubSettings()
    registry: RegistrySettings = RegistrySettings()
    runtime: RuntimeSettings = RuntimeSettings()
    policy: PolicySettings = PolicySettings()
    routing: RoutingSettings = RoutingSettings()
    webhook: WebhookSettings = WebhookSettings()
    log: LogSettings = LogSettings()
    retention: RetentionSettings = RetentionSettings()

    def get_required(self, name: str) -> str:
        """Return the secret setting `name` as text. Raise InvalidInput if it is not set."""
        value: SecretStr | None = getattr(self, name)
        if value is None:
            raise InvalidInput(f"Set REACH_{name.upper()}, or run this beside `reach dev`.")
        text = value.get_secret_value()
        return self._add_tls_parameters(text) if name in ("postgres", "redis") else text

    def _add_tls_parameters(self, url: str) -> str:
        """Add `ca_file` to a `url` that requires verified TLS, unless it names its own certificate authorities."""
        query = dict(parse_qsl(url.partition("?")[2]))
        if url.startswith(("rediss://", "rediss+")):
            tls_parameters = {"ssl_check_hostname": "true", "ssl_ca_certs": self.ca_file}
        elif query.get("sslmode", "").startswith("verify-"):
            tls_parameters = {"sslrootcert": self.ca_file}
        else:
            return url
        added = urlencode(
            {name: value for name, value in tls_parameters.items() if value and name not in query}, quote_via=quote
        )
        return url + (added and ("&" if "?" in url else "?") + added)

    def build_signer(self) -> MessageSigner:
        listed = self.other_secrets.get_secret_value().split(",") if self.other_secrets else []
        secret, others = (
            self.get_required("secret"),
            [other_secret.strip() for other_secret in listed if other_secret.strip()],
        )
        for name, values in (("REACH_SECRET", [secret]), ("Each of REACH_OTHER_SECRETS", others)):
            if any(len(value) < MIN_SECRET_LENGTH for value in values):
                raise InvalidInput(
                    f"{name} needs at least {MIN_SECRET_LENGTH} characters; make one with `openssl rand -hex 32`."
                )
        return MessageSigner(Keyring(secret, others), self.topics)

    def _get_kafka_key(self) -> str | None:
        return Keyring(self.get_required("secret")).platform_key if self.secret else super()._get_kafka_key()

    def build_kafka_user(self, key: str) -> KafkaUser:
        limits = self.kafka_quota
        writes = {"agent": limits.agent_writes, "connector": limits.connector_writes}.get(parse_identity(key).kind)
        quota = {"producer_byte_rate": writes, "consumer_byte_rate": limits.reads} if writes else {}
        return KafkaUser.from_key(self.topics, key, quota)

    def build_platform_kafka_users(self) -> list[KafkaUser]:
        """Return one Kafka user for each platform secret."""
        return [self.build_kafka_user(key) for key in self.build_signer().keyring.platform_keys]

    def as_kafka_admin(self) -> Self:
        assert self.kafka_admin
        login = {"kafka_username": self.kafka_admin.username, "kafka_password": self.kafka_admin.password}
        return self.model_copy(update={**login, "kafka_oauth": None})

    def build_decision_defaults(self) -> DecisionDefaults:
        policy, runtime = self.policy, self.runtime
        return DecisionDefaults(
            policy.default_allow, policy.approval_required, runtime.tool_timeout, runtime.max_retries
        )
