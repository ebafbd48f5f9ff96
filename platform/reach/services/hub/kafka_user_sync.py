"""Keeps exactly one Kafka user for each valid key, or describes the commands for an externally managed cluster."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.kafka.user_provisioning import provision_users
from reach.protocol.errors import Unavailable
from reach.protocol.kafka_users import KafkaUser
from reach.settings import Settings
from reach.storage.catalog.follower import CatalogFollower

KINDS_WITH_KAFKA_USER = ("agent", "connector")
# A periodic full sync repairs manual changes, and changes that a crashed hub left incomplete.
RECHECK_INTERVAL_S = 60.0


class KafkaUserSync:
    def __init__(self, settings: Settings, follower: CatalogFollower, principal_keys: PrincipalKeys) -> None:
        self._settings = settings
        self._follower = follower
        self._principal_keys = principal_keys
        self._lock = asyncio.Lock()
        self._provisioned_keys: list[str] = []
        self._recheck_at = 0.0

    def list_keys(self, kind: str | None = None, name: str | None = None) -> list[str]:
        """Return the valid keys that need a Kafka user, filtered by `kind` and `name` if given."""
        now = time.time()
        return [
            key
            for holder_kind, holder_name in self._follower.catalog.principals
            if holder_kind in KINDS_WITH_KAFKA_USER and kind in (None, holder_kind) and name in (None, holder_name)
            for key in self._principal_keys.get_valid_keys(holder_kind, holder_name, now).values()
        ]

    async def sync_users(self) -> None:
        """Provision the Kafka users if the set of valid keys has changed or RECHECK_INTERVAL_S has passed."""
        if self._settings.kafka_admin and (
            self.list_keys() != self._provisioned_keys or time.monotonic() > self._recheck_at
        ):
            await self._provision_users()

    async def handle_issued_key(self, key: str, replaces: Sequence[str] = ()) -> dict[str, Any]:
        """Provision the user of the new `key`, and return extra fields for the response.

        Does not raise when Kafka is unavailable, because the response is the only copy of the key.
        """
        if key not in self.list_keys():
            return {}
        if self._settings.kafka_admin:
            try:
                await self._provision_users()
            except Unavailable as error:
                return {"notes": [f"The key has no Kafka user yet, and the hub keeps trying. {error.message}"]}
        elif self._settings.kafka_scram:
            removals = {"kafka_remove_after_grace": self._describe_removals(replaces)} if replaces else {}
            return {"kafka_create": self._settings.build_kafka_user(key).describe_creation(), **removals}
        return {}

    async def handle_revoked_keys(self, keys: list[str]) -> dict[str, Any]:
        """Remove the users of `keys`, and return extra fields for the response. Raise Unavailable on failure."""
        if self._settings.kafka_admin:
            try:
                await self._provision_users()
            except Unavailable as error:
                raise Unavailable(
                    f"The key is revoked, but its Kafka user remains, and the hub keeps trying. {error.message}"
                ) from error
        elif self._settings.kafka_scram and keys:
            return {"kafka_remove": self._describe_removals(keys)}
        return {}

    def _describe_removals(self, keys: Sequence[str]) -> list[dict[str, Any]]:
        return [self._settings.build_kafka_user(key).describe_removal() for key in keys]

    async def _provision_users(self) -> None:
        keys: list[str] = []

        async def list_expected_users() -> list[KafkaUser]:
            await self._follower.catch_up()
            keys[:] = self.list_keys()
            return [*self._settings.build_platform_kafka_users(), *map(self._settings.build_kafka_user, keys)]

        async with self._lock:
            self._recheck_at = 0.0
            await provision_users(self._settings.as_kafka_admin(), list_expected_users, remove_others=True)
            self._provisioned_keys, self._recheck_at = keys, time.monotonic() + RECHECK_INTERVAL_S
