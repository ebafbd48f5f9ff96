"""Token verification, against a provider in memory. test_end_users.py has the same against Keycloak."""

import asyncio
import base64
import json
import ssl
import time
from types import SimpleNamespace

import httpx2
import pytest
from joserfc import jwt
from joserfc.jwk import ECKey, KeySet, OctKey
from pydantic import ValidationError

from reach.domain import token_claims
from reach.domain.catalog.items import Principal, build_principal_key
from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.catalog.state import Catalog
from reach.protocol.errors import Forbidden, Unauthenticated, Unavailable
from reach.protocol.identity import Identity
from reach.services.hub import oidc
from reach.services.hub.user_auth import UserAuthenticator
from reach.settings import OidcSettings, Settings

ISSUER = "https://provider.test/"
SIGNER = Settings(secret="s" * 32).build_signer()
CLAIMS = {"iss": ISSUER, "aud": ["other", "reach"], "sub": "u1", "azp": "host", "exp": 2**40}


def generate_key(key_id):
    return ECKey.generate_key("P-256", {"kid": key_id})


class MemoryRedis(dict):
    async def set(self, name, value, ex):
        self[name] = value

    async def get(self, name):
        return super().get(name)


class ProviderStub:
    def __init__(self):
        self.keys, self.redis = [generate_key("first")], MemoryRedis()
        self.metadata = {"issuer": ISSUER, "jwks_uri": f"{ISSUER}keys"}
        self.is_down, self.fetch_count = False, 0

    def handle_request(self, request):
        if request.url.path == "/keys":
            return httpx2.Response(200, json=KeySet(self.keys).as_dict())
        self.fetch_count += 1
        return httpx2.Response(503 if self.is_down else 200, json=self.metadata)

    def create_client(self):
        # The setting lacks the issuer's trailing slash.
        settings = OidcSettings(issuer=ISSUER.rstrip("/"), audience="reach")
        provider = oidc.OidcProvider(settings, ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), SIGNER.keyring, self.redis, "")
        provider.http = httpx2.AsyncClient(transport=httpx2.MockTransport(self.handle_request))
        return provider

    def issue_token(self, key=None, **claims):
        key = key or self.keys[-1]
        claims = {name: value for name, value in (CLAIMS | claims).items() if value is not None}
        return jwt.encode({"alg": "ES256", "kid": key.kid}, claims, key)


@pytest.fixture
def stub(monkeypatch):
    monkeypatch.setattr(oidc, "MIN_FETCH_INTERVAL_S", 0.02)
    return ProviderStub()


async def get_refusal_code(provider, token):
    with pytest.raises(Unauthenticated) as raised:
        await provider.verify_token(token, "reach")
    return raised.value.code


def encode_unsigned(header, claims):
    parts = (base64.urlsafe_b64encode(json.dumps(part).encode()).decode().rstrip("=") for part in (header, claims))
    return ".".join([*parts, ""])


@pytest.mark.parametrize(
    ("claims", "code"),
    [
        ({"iss": "https://other.test/"}, "wrong_issuer"),
        ({"aud": "reach-console"}, "wrong_audience"),
        ({"aud": None}, "wrong_audience"),
        ({"exp": 1}, "token_expired"),
        ({"exp": None}, "malformed_token"),
        ({"exp": "never"}, "malformed_token"),
        ({"nbf": 2**39}, "token_not_yet_valid"),
        ({"padding": "x" * 13_000}, "token_too_large"),
    ],
)
async def test_invalid_claims_are_refused_with_the_reason(stub, claims, code):
    assert await get_refusal_code(stub.create_client(), stub.issue_token(**claims)) == code


async def test_only_a_signature_by_a_published_key_is_accepted(stub):
    provider, secret = stub.create_client(), OctKey.generate_key(256, {"kid": "first"})
    for token, code in [
        (stub.issue_token(generate_key("first")), "bad_signature"),
        (encode_unsigned({"alg": "none"}, CLAIMS), "wrong_algorithm"),
        (encode_unsigned({"alg": "RS256", "kid": "first"}, CLAIMS), "bad_signature"),
        (encode_unsigned({"alg": "ES256"}, CLAIMS), "bad_signature"),
        (jwt.encode({"alg": "HS256", "kid": "first"}, CLAIMS, secret), "wrong_algorithm"),
    ]:
        assert await get_refusal_code(provider, token) == code


@pytest.mark.parametrize(
    "header", [{}, [], "alg", ["alg"], 5, {"alg": ["ES256"]}, {"alg": "ES256", "kid": {}}, {"alg": "ES256", "crit": 1}]
)
async def test_a_malformed_token_is_refused(stub, header):
    for token in (encode_unsigned(header, CLAIMS), encode_unsigned({"alg": "ES256"}, [header]), "..", "é.\udc80.a"):
        assert await get_refusal_code(stub.create_client(), token) == "malformed_token"


async def test_known_keys_need_no_fetch_and_a_rotation_needs_one(stub):
    provider, old_token = stub.create_client(), stub.issue_token()
    for _ in range(3):
        await provider.verify_token(old_token, "reach")
    assert stub.fetch_count == 1
    stub.keys = [generate_key("second")]
    assert (await provider.verify_token(stub.issue_token(), "reach"))["sub"] == "u1"
    assert stub.fetch_count == 2
    assert await get_refusal_code(provider, old_token) == "bad_signature"


async def test_unknown_key_ids_share_one_fetch_in_each_interval(stub):
    provider = stub.create_client()
    await provider.refresh_keys()
    tokens = [stub.issue_token(generate_key(f"unknown-{index}")) for index in range(50)]
    assert set(await asyncio.gather(*(get_refusal_code(provider, token) for token in tokens))) == {"bad_signature"}
    assert stub.fetch_count == 2
    started_at = time.monotonic()
    for token in tokens[:4]:
        await get_refusal_code(provider, token)
    assert time.monotonic() - started_at > 2 * oidc.MIN_FETCH_INTERVAL_S


async def test_verification_survives_an_outage_and_a_restart_during_it(stub):
    provider, token = stub.create_client(), stub.issue_token()
    await provider.refresh_keys()
    stub.is_down = True
    with pytest.raises(Unavailable):
        await provider.verify_token(stub.issue_token(generate_key("second")), "reach")
    for survivor in (provider, stub.create_client()):
        assert (await survivor.verify_token(token, "reach"))["sub"] == "u1"
    [(name, backup)] = stub.redis.items()
    stub.redis[name] = backup.replace(b"first", b"forged")
    with pytest.raises(Unavailable, match="503"):
        await stub.create_client().get_metadata()


@pytest.mark.parametrize("metadata", [{"issuer": "https://other.test"}, {"jwks_uri": "http://provider.test/keys"}])
async def test_a_discovery_document_cannot_change_the_issuer_or_drop_tls(stub, metadata):
    stub.metadata |= metadata
    with pytest.raises(Unavailable, match=next(iter(metadata.values()))):
        await stub.create_client().refresh_keys()


def test_plain_http_is_allowed_only_on_loopback():
    for issuer in ("http://127.0.0.1:8180/realms/a", "http://localhost", "http://[::1]", "https://provider.test"):
        assert OidcSettings(issuer=issuer, audience="a").issuer == issuer
    for issuer in ("http://provider.test", "http://127.0.0.1.provider.test", "provider.test"):
        with pytest.raises(ValidationError, match="only on loopback"):
            OidcSettings(issuer=issuer, audience="a")


@pytest.mark.parametrize(
    "claims", [{"typ": "ID"}, {"typ": "Refresh"}, {"token_use": "id"}, {"nonce": "n"}, {"at_hash": "h"}, {"cnf": {}}]
)
def test_only_a_bearer_access_token_is_accepted(claims):
    token_claims.check_access_token(CLAIMS | {"typ": "Bearer", "nonce": "n", "scope": "openid"})
    with pytest.raises(Unauthenticated, match=r"ID token|bearer"):
        token_claims.check_access_token(CLAIMS | claims)


@pytest.mark.parametrize("name", ["client_id", "azp", "appid", "cid"])
def test_each_providers_client_claim_is_read(name):
    assert token_claims.read_client_id({name: "host"}) == "host"


@pytest.mark.parametrize(
    ("groups_claim", "claims", "email", "groups"),
    [
        ("groups", {"email": "a@b.test", "email_verified": True, "groups": ["b", "a", "b"]}, "a@b.test", ("a", "b")),
        ("groups", {"email": "a@b.test", "email_verified": "true", "groups": "a"}, "a@b.test", ("a",)),
        ("groups", {"email": "a@b.test", "email_verified": "false"}, None, ()),
        ("groups", {"email": "a@b.test"}, None, ()),
        ("realm_access.roles", {"realm_access": {"roles": ["a"]}}, None, ("a",)),
        ("https://b.test/groups", {"https://b.test/groups": ["a"]}, None, ("a",)),
    ],
)
def test_an_identity_has_its_groups_and_only_a_verified_email(groups_claim, claims, email, groups):
    assert token_claims.read_identity(CLAIMS | claims, groups_claim) == Identity(ISSUER, "u1", email, groups)


@pytest.mark.parametrize(
    "claims", [{"sub": ""}, {"sub": "a\nb"}, {"sub": 5}, {"groups": [{}]}, {"_claim_names": {"groups": "src1"}}]
)
def test_a_token_without_a_usable_subject_or_all_of_its_groups_is_refused(claims):
    with pytest.raises(Unauthenticated, match=r"sub claim|groups"):
        token_claims.read_identity(CLAIMS | claims, "groups")


async def test_a_cached_token_stops_working_when_it_expires_or_its_agent_has_no_key(stub, monkeypatch):
    clock, catalog = SimpleNamespace(now=time.time()), Catalog()
    monkeypatch.setattr(time, "time", lambda: clock.now)
    agent = Principal(kind="agent", name="bot", oauth_clients=["host"], keys={SIGNER.keyring.generate_key_id(): None})
    catalog.apply_changes({build_principal_key("agent", "bot"): agent}, 1)
    follower = SimpleNamespace(catalog=catalog)
    users = UserAuthenticator(stub.create_client(), SIGNER.keyring, follower, PrincipalKeys(catalog, SIGNER))
    short_token, long_token = stub.issue_token(exp=int(clock.now) + 10), stub.issue_token()
    first_caller = await users.authenticate_token(long_token)
    await users.authenticate_token(short_token)
    clock.now += 11
    assert await users.authenticate_token(long_token) == first_caller
    with pytest.raises(Unauthenticated, match="expired"):
        await users.authenticate_token(short_token)
    clock.now += 300
    assert (await users.authenticate_token(long_token)).expires_at == clock.now + 300
    catalog.apply_changes({build_principal_key("agent", "bot"): agent.model_copy(update={"keys": {}})}, 2)
    with pytest.raises(Forbidden, match="no valid key"):
        await users.authenticate_token(long_token)
