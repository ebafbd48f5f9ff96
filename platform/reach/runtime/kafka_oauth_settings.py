"""The settings of Kafka's OAUTHBEARER login."""

from urllib.parse import urlsplit

from pydantic import BaseModel, ConfigDict, Field, SecretStr, field_validator

PLAIN_HTTP_ORIGINS = {("http", host) for host in ("127.0.0.1", "::1", "localhost")}


class KafkaOAuthSettings(BaseModel):
    """An OAuth client that logs in to Kafka with the client credentials grant."""

    model_config = ConfigDict(extra="forbid")

    token_url: str
    client_id: str = Field(min_length=1)
    client_secret: SecretStr
    scope: str | None = None
    audience: str | None = None
    extensions: str = Field(default="", pattern=r"^([A-Za-z]+=[^,\x00-\x1f]+(, ?|$))*$", description="a=1,b=2")

    @field_validator("token_url")
    @classmethod
    def _require_https(cls, url: str) -> str:
        parts = urlsplit(url)
        if parts.scheme != "https" and (parts.scheme, parts.hostname) not in PLAIN_HTTP_ORIGINS:
            raise ValueError("must begin with https://, because the client secret is sent to it")
        return url

    def get_extensions(self) -> dict[str, str]:
        pairs = (pair.strip().partition("=") for pair in self.extensions.split(",") if pair.strip())
        return {name: value for name, _, value in pairs}
