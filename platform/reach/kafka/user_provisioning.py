"""Synchronizes Kafka's users, quotas and ACLs with the keys.

Each pass reads Kafka's state and changes only what differs, so any number of hubs may run it concurrently.
"""

import asyncio
import hashlib
import secrets
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from reach.kafka import admin_requests as requests
from reach.kafka.admin import open_admin
from reach.kafka.admin_requests import send_request
from reach.protocol.errors import Unavailable
from reach.protocol.kafka_users import Acl, KafkaUser, is_managed_user
from reach.protocol.topics import Topics
from reach.runtime.settings import ConnectionSettings

# Enumeration values of the Kafka protocol.
ANY, ALLOW, SHA_512, ANY_NAME = 1, 3, 2, 2
RESOURCES = {"topic": 2, "group": 3}
PATTERNS = {"literal": 3, "prefixed": 4}
OPERATIONS = {"Read": 3, "Write": 4, "Create": 5, "Describe": 8, "DescribeConfigs": 10}

ITERATIONS = 4096  # Kafka's minimum. A password is 256 random bits, which stretching does not improve.
MAX_USERS_PER_REQUEST = 200  # Kafka limits the records of one request.
PROPAGATION_TIMEOUT_S = 10.0
Binding = tuple[int, str, int, str, str, int, int]


@dataclass
class _ClusterUsers:
    """The users, quotas and ACLs that Kafka stores for one environment."""

    passwords: set[str]
    quotas: dict[str, dict[str, float]]
    acls: dict[str, set[Binding]]

    @property
    def names(self) -> set[str]:
        return {*self.passwords, *self.quotas, *self.acls}

    def find_missing_acls(self, user: KafkaUser) -> set[Binding]:
        return {_build_binding(user.name, acl) for acl in user.acls} - self.acls.get(user.name, set())

    def has_quota(self, user: KafkaUser) -> bool:
        return user.quota.items() <= self.quotas.get(user.name, {}).items()

    def has_user(self, user: KafkaUser) -> bool:
        return user.name in self.passwords and self.has_quota(user) and not self.find_missing_acls(user)


def _build_binding(user: str, acl: Acl) -> Binding:
    resource = RESOURCES[acl.resource], acl.name, PATTERNS[acl.pattern]
    return *resource, f"User:{user}", "*", OPERATIONS[acl.operation], ALLOW


async def _describe_users(admin: Any, topics: Topics) -> _ClusterUsers:
    # ACLs first: a broker applies them last, so one that shows them also knows the password.
    acls: dict[str, set[Binding]] = defaultdict(set)
    acl_response = await send_request(admin, requests.DescribeAcls(ANY, None, ANY, None, None, ANY, ANY))
    for *resource, entries in acl_response.resources:
        for entry in entries:
            if is_managed_user(topics, name := entry[0].removeprefix("User:")):
                acls[name].add((*resource, *entry))
    users = await send_request(admin, requests.DescribeUsers(None))
    quotas = await send_request(admin, requests.DescribeQuotas([("user", ANY_NAME, None)], True))
    return _ClusterUsers(
        {name for name, *_ in users.results if is_managed_user(topics, name)},
        {name: dict(values) for [(_, name)], values in quotas.entries if name and is_managed_user(topics, name)},
        acls,
    )


async def _create_users(admin: Any, existing: _ClusterUsers, users: Sequence[KafkaUser]) -> None:
    """Create `users`. ACLs come last, so that no user is authorized before it has its quota."""
    quotas = [
        ([("user", user.name)], [(name, float(value), False) for name, value in user.quota.items()])
        for user in users
        if not existing.has_quota(user)
    ]
    if quotas:
        await send_request(admin, requests.AlterQuotas(quotas, False))
    if new_users := [user for user in users if user.name not in existing.passwords]:
        await send_request(
            admin, requests.AlterUsers([], await asyncio.to_thread(lambda: list(map(_build_credential, new_users))))
        )
    if acls := [binding for user in users for binding in existing.find_missing_acls(user)]:
        await send_request(admin, requests.CreateAcls(acls))


def _build_credential(user: KafkaUser) -> tuple[object, ...]:
    salt = secrets.token_bytes(24)
    salted = hashlib.pbkdf2_hmac("sha512", user.password.encode(), salt, ITERATIONS)
    return user.name, SHA_512, ITERATIONS, salt, salted


async def _remove_users(admin: Any, existing: _ClusterUsers, names: Sequence[str]) -> None:
    """Remove `names`. ACLs go first: Kafka checks them at each request, but a password only on connection."""
    if acls := [(ANY, None, ANY, f"User:{name}", None, ANY, ANY) for name in names if name in existing.acls]:
        await send_request(admin, requests.DeleteAcls(acls))
    if passwords := [name for name in names if name in existing.passwords]:
        await send_request(admin, requests.AlterUsers([(name, SHA_512) for name in passwords], []))
    quotas = [
        ([("user", name)], [(quota, 0.0, True) for quota in existing.quotas[name]])
        for name in names
        if name in existing.quotas
    ]
    if quotas:
        await send_request(admin, requests.AlterQuotas(quotas, False))


async def provision_users(
    admin_settings: ConnectionSettings,
    list_expected_users: Callable[[], Awaitable[Sequence[KafkaUser]]],
    *,
    remove_others: bool,
) -> None:
    """Create the expected users, and wait until a broker lists them. Raises Unavailable.

    `list_expected_users` is called after each read of Kafka's state, so that with `remove_others` a user that another
    hub has just created is not removed.
    """
    clock = asyncio.get_running_loop().time
    async with open_admin(admin_settings) as admin:
        last_change: object = None
        deadline = 0.0
        while True:
            existing = await _describe_users(admin, admin_settings.topics)
            users = await list_expected_users()
            missing = [user for user in users if not existing.has_user(user)][:MAX_USERS_PER_REQUEST]
            stale = (
                sorted(existing.names - {user.name for user in users})[:MAX_USERS_PER_REQUEST] if remove_others else []
            )
            if not missing and not stale:
                return
            if (missing, stale) != last_change:
                await _remove_users(admin, existing, stale)
                await _create_users(admin, existing, missing)
                last_change, deadline = (missing, stale), clock() + PROPAGATION_TIMEOUT_S
            elif clock() > deadline:
                raise Unavailable("Kafka accepted a change of users, but its brokers do not show it yet.")
            await asyncio.sleep(0.02)
