"""Convert OpenAPI security schemes to `auth` blocks that read credentials from environment variables."""

from urllib.parse import urljoin, urlsplit

from reach_connector.tooling.importers.formats.openapi import swagger
from reach_connector.tooling.importers.models import JsonObject, ManifestDraft
from reach_connector.tooling.importers.naming import split_words
from reach_connector.tooling.importers.schema.references import ReferenceResolver

# These schemes answer a challenge or sign each request, so a fixed header cannot implement them.
CHALLENGE_SCHEMES = ("digest", "negotiate", "ntlm", "hoba", "mutual", "oauth", "aws4-hmac-sha256")


class SecuritySchemeConverter:
    def __init__(
        self, document: JsonObject, references: ReferenceResolver, draft: ManifestDraft, servers: list[str]
    ) -> None:
        components = document.get("components") or {}
        self._schemes: JsonObject = document.get("securityDefinitions") or components.get("securitySchemes") or {}
        self._default_requirements = document.get("security")
        self._references = references
        self._draft = draft
        self._api_hosts = {urlsplit(server).netloc for server in servers}

    def build_auth_blocks(self, operation: JsonObject) -> list[JsonObject]:
        """Return the `auth` blocks for the first security requirement of `operation` that Reach supports."""
        requirements = self._default_requirements if operation.get("security") is None else operation["security"]
        alternatives = [requirement for requirement in requirements or () if requirement]
        for alternative in alternatives:
            blocks = [self._build_auth_block(name, scopes or []) for name, scopes in alternative.items()]
            if all(blocks):
                return blocks
        if alternatives:
            names = " and ".join(alternatives[0])
            self._draft.notes.append(f"No auth was written for the scheme {names}; add one, such as `type: custom`.")
        return []

    def _build_variable_name(self, scheme: str, suffix: str) -> str:
        has_suffix = split_words(scheme)[-len(split_words(suffix)) :] == split_words(suffix)
        return (
            self._draft.build_variable_name(scheme) if has_suffix else self._draft.build_variable_name(scheme, suffix)
        )

    def _build_auth_block(self, name: str, scopes: list[str]) -> JsonObject:
        if self._draft.options.token_env:
            return {"type": "bearer", "token_env": self._draft.options.token_env}
        scheme = swagger.convert_security_scheme(self._references.resolve_object(self._schemes.get(name)))
        bearer = {"type": "bearer", "token_env": self._build_variable_name(name, "token")}
        match str(scheme.get("type")).lower(), str(scheme.get("scheme", "bearer")).lower():
            case "apikey", _ if scheme.get("name") and scheme.get("x-amazon-apigateway-authtype") != "awsSigv4":
                return self.build_api_key_block(name, scheme)
            case "http", "basic":
                login = {
                    f"{suffix}_env": self._build_variable_name(name, suffix) for suffix in ("username", "password")
                }
                return {"type": "basic", **login}
            case "http", "bearer":
                return bearer
            case "http", http_scheme if http_scheme not in CHALLENGE_SCHEMES:
                return bearer | {"prefix": scheme["scheme"]}
            case "mutualtls", _:
                self._draft.notes.append("Put the client certificate beside the manifest: client.pem and client.key.")
                return {"type": "mtls", "cert_file": "client.pem", "key_file": "client.key"}
            case ("oauth2" | "openidconnect", _):
                flow = (scheme.get("flows") or {}).get("clientCredentials") or {}
                if not flow.get("tokenUrl") or "{" in flow["tokenUrl"]:
                    return bearer  # The other flows are interactive, so the user supplies the token.
                client = {
                    f"{suffix}_env": self._build_variable_name(name, suffix)
                    for suffix in ("client_id", "client_secret")
                }
                block = {"type": "oauth2", "token_url": self._resolve_token_url(flow["tokenUrl"]), **client}
                return block | ({"scope": sorted(map(str, scopes))} if scopes else {})
        return {}

    def build_api_key_block(self, name: str, parameter: JsonObject) -> JsonObject:
        variable = self._build_variable_name(name, "key")
        return {"type": "api_key", "key_env": variable, "name": parameter["name"], "in": parameter.get("in", "header")}

    def _resolve_token_url(self, declared_url: str) -> str:
        """Return the token URL for `declared_url`.

        One on the API's host follows --endpoint, so that a sandbox's client secret is not sent to production.
        """
        parts = urlsplit(declared_url)
        if not parts.netloc or (self._draft.options.endpoint and parts.netloc in self._api_hosts):
            return urljoin(f"{str(self._draft.base_url).rstrip('/')}/", parts.path)
        url = parts._replace(query="", fragment="").geturl()
        self._draft.notes.append(f"The client secret will be sent to {url}; change token_url if that is wrong.")
        return url
