"""Field types that normalize the scalars of a manifest."""

import re
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from reach.protocol import json_codec
from reach.protocol.errors import InvalidInput
from reach.protocol.intent import StrictModel
from reach.protocol.yaml_loader import YamlFloat

CREDENTIAL_IN_QUERY = re.compile(r"(password|secret|token|(^|[&_-]|api)key)=", re.IGNORECASE)


def get_source_text(value: Any) -> Any:
    """Return an unquoted number as its source text, and any other `value` unchanged."""
    if isinstance(value, YamlFloat):
        return value.text
    return str(value) if type(value) is int else value


def convert_yaml_numbers(value: Any) -> Any:
    """Return `value` with each YamlFloat replaced by its exact JSON number."""
    if isinstance(value, dict):
        return {key: convert_yaml_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [convert_yaml_numbers(item) for item in value]
    return json_codec.parse_decimal(value.text) if isinstance(value, YamlFloat) else value


def wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def normalize_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def validate_address(url: str) -> str:
    parts = urlsplit(url.strip())
    if not parts.scheme or not parts.netloc:
        raise ValueError("this is not a full address; write it like http://erp.internal:8100")
    if "@" in parts.netloc or CREDENTIAL_IN_QUERY.search(parts.query):
        raise ValueError(
            "an address may not hold credentials; use auth: {type: basic, username: NAME, password_env: VARIABLE}"
        )
    if parts.fragment:
        raise ValueError("an address may not hold #")
    if "{" in url:
        raise ValueError("an address is fixed, and may not hold {parameters}; give another one with --endpoint")
    for host in parts.netloc.split(","):  # Kafka and PostgreSQL take several.
        try:
            _ = urlsplit(f"//{host}").port
        except ValueError:
            raise ValueError("the address's port must be a number up to 65535") from None
    return parts.geturl()


def validate_endpoint(url: str | None) -> str | None:
    try:
        return validate_address(url) if url else None
    except ValueError as error:
        raise InvalidInput(f"The endpoint: {error}") from None


Text = Annotated[str, BeforeValidator(get_source_text)]
Texts = Annotated[list[Text], BeforeValidator(wrap_in_list)]
Json = Annotated[Any, BeforeValidator(convert_yaml_numbers)]
Address = Annotated[str, AfterValidator(validate_address)]
EnvName = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
HEADER_NAME = r"^[A-Za-z0-9!#$%&'*+.^_`|~-]+$"
HeaderName = Annotated[str, Field(pattern=HEADER_NAME)]
Lower = BeforeValidator(normalize_case)


class FromEnv(StrictModel):
    """A secret, which the connector reads when it starts."""

    env: EnvName


class OptionalFromEnv(FromEnv):
    optional: bool = Field(default=False, description="Leave it out when the variable is not set.")


def _parse_setting(value: Any, reference_type: type[FromEnv] = FromEnv) -> Any:
    if isinstance(value, dict):
        return reference_type.model_validate(value)
    return str(value).lower() if isinstance(value, bool) else get_source_text(value)


Setting = Annotated[str | FromEnv, BeforeValidator(lambda value: _parse_setting(value))]
OptionalSetting = Annotated[
    str | OptionalFromEnv, BeforeValidator(lambda value: _parse_setting(value, OptionalFromEnv))
]
