"""Derives the valid keys of the principals in a catalog."""

from reach.domain.catalog.items import Principal
from reach.domain.catalog.state import Catalog
from reach.protocol.call import Call, Target
from reach.protocol.messages import Message, MessageSigner


class PrincipalKeys:
    def __init__(self, catalog: Catalog, signer: MessageSigner) -> None:
        self._catalog = catalog
        self._signer = signer
        self._cache: dict[tuple[str, str], tuple[Principal, dict[str, str]]] = {}

    def get_valid_keys(self, kind: str, name: str, now: float) -> dict[str, str]:
        """Return the keys of the principal that are valid at `now`, by key id and newest last."""
        principal = self._catalog.principals.get((kind, name))
        if principal is None:
            return {}
        # A catalog change replaces the Principal object, which invalidates its cache entry.
        cached = self._cache.get((kind, name))
        if cached and cached[0] is principal:
            return cached[1]
        keys = self._signer.keyring.get_keys(principal.kind, name, principal.get_valid_key_ids(now))
        if all(expires_at is None for expires_at in principal.keys.values()):
            self._cache[kind, name] = principal, keys
        return keys

    def sign_invocation(self, call: Call, target: Target, now: float, *, claim: bool) -> Message:
        """Return the invocation of `target`, signed for each key of its connector that is valid at `now`."""
        connector_keys = self.get_valid_keys("connector", target.service, now)
        return self._signer.sign_invocation(call, target, connector_keys, claim=claim)
