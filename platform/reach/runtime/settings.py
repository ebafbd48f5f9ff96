"""The settings that an agent or a connector needs in order to connect to the hub and Kafka."""

import os
import ssl
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import (
    BaseSettings,
    EnvSettingsSource,
    InitSettingsSource,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    SettingsError,
)

from reach.protocol import kafka_users
from reach.protocol.errors import InvalidInput, Unauthenticated, describe_validation_error
from reach.protocol.topics import Topics
from reach.protocol.yaml_loader import load_yaml
from reach.runtime.env_file import read_env_file
from reach.runtime.kafka_oauth_settings import KafkaOAuthSettings


def get_state_directory() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "reach"


def get_dev_pointer_path() -> Path:
    """Return the file that contains the path of the running `reach dev`'s env file."""
    return get_state_directory() / "dev"


def load_dev_environment(explicit_settings: Mapping[str, Any]) -> dict[str, str]:
    """Return the variables of a local `reach dev`, unless `explicit_settings` points at another installation."""
    pointer = get_dev_pointer_path()
    candidates = [directory / ".reach/env" for directory in (Path.cwd(), *Path.cwd().parents)]
    if os.access(pointer, os.R_OK):
        candidates.append(Path(pointer.read_text().strip()))
    for path in candidates:
        if os.access(path, os.R_OK) and path.stat().st_uid == os.getuid():
            variables = read_env_file(path)
            if all(
                explicit_settings.get(name) in (None, variables.get(f"REACH_{name.upper()}"))
                for name in ("url", "kafka")
            ):
                return variables
    return {}


class _VariablesSource(EnvSettingsSource):
    def __init__(self, settings_cls: type[BaseSettings], variables: Mapping[str, str]) -> None:
        super().__init__(settings_cls)
        self.env_vars = {name.lower(): value for name, value in variables.items() if value}


def _load_settings_file() -> dict[str, Any]:
    path = Path(os.environ.get("REACH_CONFIG") or "reach-hub.yaml")
    if not path.exists():
        if os.environ.get("REACH_CONFIG"):
            raise InvalidInput(f"REACH_CONFIG names {path}, which does not exist.")
        return {}
    content = load_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(content, dict):
        raise InvalidInput(f"{path} must hold keys and values, such as `runtime: {{tool_timeout: 8s}}`.")
    nested: dict[str, Any] = {}
    for key, value in content.items():
        section, dotted, name = key.partition(".")
        value = {name: value} if dotted else value
        if section in nested and not (isinstance(value, dict) and isinstance(nested[section], dict)):
            raise InvalidInput(f"{path} sets {section} in two ways; keep one.")
        if value is not None:
            nested[section] = {**nested.get(section, {}), **value} if isinstance(value, dict) else value
    return nested


class _UnidirectionalShutdown(ssl.SSLObject):
    """Sends TLS close_notify without waiting for the peer's: a broker reads nothing during a long poll."""

    def unwrap(self) -> None:
        with suppress(ssl.SSLWantReadError):
            super().unwrap()


class ConnectionSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="REACH_", env_nested_delimiter="__", extra="ignore")

    url: str = "http://127.0.0.1:9090"
    key: SecretStr | None = None
    kafka: str = "127.0.0.1:9092"
    kafka_scram: bool = Field(default=False, description="Log in as the key's own Kafka user, over TLS.")
    kafka_username: str | None = None
    kafka_password: SecretStr | None = None
    kafka_mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] | None = None
    kafka_oauth: KafkaOAuthSettings | None = None
    kafka_cert_file: FilePath | None = Field(default=None, description="A client certificate chain, in PEM.")
    kafka_key_file: FilePath | None = Field(default=None, description="Its private key, unless in the same file.")
    kafka_key_password: SecretStr | None = None
    kafka_tls: bool = False
    ca_file: FilePath | None = Field(default=None, description="The authorities to trust, instead of the system's.")
    environment: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{0,32}$")] = ""
    health_listen: str | None = None
    log_level: str = "info"

    @classmethod
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], init_settings: PydanticBaseSettingsSource, *_: Any, **__: Any
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        sources = (
            init_settings,
            _VariablesSource(settings_cls, os.environ),
            InitSettingsSource(settings_cls, _load_settings_file()),
        )
        explicit_settings = {name: value for source in reversed(sources) for name, value in source().items()}
        return (*sources, _VariablesSource(settings_cls, load_dev_environment(explicit_settings)))

    @classmethod
    def load(cls, **overrides: Any) -> Self:
        """Load from `overrides`, `REACH_*` variables, reach-hub.yaml and a local `reach dev`, in that precedence.

        Raises InvalidInput for an invalid setting.
        """
        try:
            return cls(**{name: value for name, value in overrides.items() if value is not None})
        except ValidationError as error:
            raise InvalidInput(
                f"Bad setting (in REACH_* or reach-hub.yaml): {describe_validation_error(error)}"
            ) from None
        except SettingsError as error:
            raise InvalidInput(f"Bad setting: {error}. Name a key of a section, as in REACH_HUB__LISTEN.") from None

    @field_validator("kafka_mechanism", mode="before")
    @classmethod
    def _normalize_mechanism(cls, mechanism: object) -> object:
        return mechanism.upper() if isinstance(mechanism, str) else mechanism

    @model_validator(mode="after")
    def _check_kafka_login(self) -> Self:
        mechanism = self.kafka_mechanism
        is_derived = self.kafka_scram and mechanism == kafka_users.MECHANISM
        if self.kafka_oauth:
            if self.kafka_scram or self.kafka_username or mechanism not in (None, "OAUTHBEARER"):
                raise ValueError("kafka_oauth cannot be combined with kafka_scram, kafka_username or another mechanism")
        elif mechanism == "OAUTHBEARER":
            raise ValueError("OAUTHBEARER needs kafka_oauth.token_url, .client_id and .client_secret")
        elif mechanism and not is_derived and not (self.kafka_username and self.kafka_password):
            raise ValueError(f"{mechanism} needs kafka_username and kafka_password")
        if self.kafka_key_file and not self.kafka_cert_file:
            raise ValueError("kafka_key_file needs kafka_cert_file")
        if "kafka_tls" not in self.model_fields_set:
            if self.kafka_scram or mechanism or self.kafka_oauth or self.kafka_cert_file:
                self.kafka_tls = True
        elif self.kafka_cert_file and not self.kafka_tls:
            raise ValueError("kafka_cert_file needs kafka_tls")
        return self

    @model_validator(mode="after")
    def _derive_kafka_login(self) -> Self:
        if not self.kafka_scram:
            return self
        if self.environment == "reach":
            raise ValueError("the environment `reach` lies within the ACLs of the unnamed one; choose another name")
        if not self.kafka_username and (key := self._get_kafka_key()):
            with suppress(Unauthenticated):  # A command that never uses this key must still run.
                self.kafka_username = kafka_users.derive_user_name(self.topics, key)
                self.kafka_password = SecretStr(kafka_users.derive_password(key))
        return self

    def _get_kafka_key(self) -> str | None:
        return self.key.get_secret_value().strip() if self.key else None

    @property
    def topics(self) -> Topics:
        return Topics(self.environment)

    def build_ssl_context(self) -> ssl.SSLContext:
        """Return a context that verifies the certificate and the host name."""
        try:
            context = ssl.create_default_context(cafile=self.ca_file)
        except ssl.SSLError:
            raise InvalidInput(f"REACH_CA_FILE names {self.ca_file}, which holds no certificate in PEM.") from None
        context.sslobject_class = _UnidirectionalShutdown
        return context

    @property
    def sasl_mechanism(self) -> str | None:
        """The SASL mechanism with which Kafka clients log in, or None if they use none."""
        if self.kafka_oauth:
            return "OAUTHBEARER"
        if not self.kafka_username:
            return None
        return kafka_users.MECHANISM if self.kafka_mechanism in (None, "OAUTHBEARER") else self.kafka_mechanism

    @property
    def has_kafka_login(self) -> bool:
        return bool(self.sasl_mechanism or self.kafka_cert_file)

    @property
    def is_kafka_secured(self) -> bool:
        return self.kafka_tls or self.has_kafka_login

    def build_kafka_options(self) -> dict[str, Any]:
        """Return the keyword arguments that every aiokafka client needs."""
        if self.kafka_scram and not self.kafka_username:
            raise Unauthenticated("REACH_KAFKA_SCRAM needs a key to log in with; set REACH_KEY.")
        options: dict[str, Any] = {"bootstrap_servers": self.kafka.split(","), "request_timeout_ms": 10_000}
        if self.kafka_tls:
            options.update(security_protocol="SSL", ssl_context=self._build_kafka_ssl_context())
        if mechanism := self.sasl_mechanism:
            options.update(
                security_protocol="SASL_SSL" if self.kafka_tls else "SASL_PLAINTEXT", sasl_mechanism=mechanism
            )
        if self.kafka_oauth:
            options.update(sasl_oauth_token_provider=self._kafka_token_provider)
        elif mechanism:
            password = self.kafka_password.get_secret_value() if self.kafka_password else ""
            options.update(sasl_plain_username=self.kafka_username, sasl_plain_password=password)
        return options

    def _build_kafka_ssl_context(self) -> ssl.SSLContext:
        context = self.build_ssl_context()
        if self.kafka_cert_file:
            # With no password at all, OpenSSL would prompt on the terminal for that of an encrypted key.
            password = self.kafka_key_password.get_secret_value() if self.kafka_key_password else ""
            try:
                context.load_cert_chain(self.kafka_cert_file, self.kafka_key_file, password)
            except OSError as error:
                raise InvalidInput(
                    f"Cannot load the client certificate {self.kafka_cert_file} ({error.strerror}). "
                    "REACH_KAFKA_CERT_FILE and REACH_KAFKA_KEY_FILE must hold a certificate and its key in PEM, "
                    "and an encrypted key needs REACH_KAFKA_KEY_PASSWORD."
                ) from None
        return context

    @cached_property
    def _kafka_token_provider(self) -> object:
        from reach.runtime.kafka_oauth import KafkaTokenProvider  # Commands that use no Kafka start faster without it.

        assert self.kafka_oauth
        context = self.build_ssl_context()
        context.load_default_certs()  # A public provider often serves a cluster that has a private authority.
        return KafkaTokenProvider(self.kafka_oauth, context)


class CliSettings(ConnectionSettings):
    """The settings of CLI commands, which may act as the administrator."""

    admin_key: SecretStr | None = None


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not port.isdigit():
        raise InvalidInput(f"{address!r} is not an address to listen on; write it like 127.0.0.1:9090.")
    return host.strip("[]") or "127.0.0.1", int(port)
