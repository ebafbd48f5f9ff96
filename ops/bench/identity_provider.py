"""A minimal OpenID provider on loopback. Gateways verify tokens with its published key, so it is on no call's path."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from joserfc import jwt
from joserfc.jwk import KeySet

from reach.dev.ports import LOOPBACK

AUDIENCE = CLIENT_ID = "bench"
TOKEN_LIFETIME_S = 86_400


class IdentityProvider(NamedTuple):
    issuer: str
    user_token: str


@contextmanager
def run_identity_provider():
    key_set = KeySet.generate_key_set("RSA", 2048, {"use": "sig", "alg": "RS256"}, count=1)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            discovery = {"issuer": issuer, "jwks_uri": f"{issuer}/keys"}
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps(key_set.as_dict(False) if self.path == "/keys" else discovery).encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer((LOOPBACK, 0), Handler) as server:
        issuer = f"http://{LOOPBACK}:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        expires_at = int(time.time()) + TOKEN_LIFETIME_S
        claims = {"iss": issuer, "aud": AUDIENCE, "client_id": CLIENT_ID, "sub": "user", "exp": expires_at}
        try:
            yield IdentityProvider(issuer, jwt.encode({"alg": "RS256"}, claims, key_set))
        finally:
            server.shutdown()
