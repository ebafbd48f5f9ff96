"""The Kafka user of each key: its name, password and ACLs, and the commands that create and remove it.

A user belongs to one key, so the old and new users coexist during a rotation, and either can be revoked alone.
"""

import re
import shlex
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any, Literal, NamedTuple

from reach.protocol import keys
from reach.protocol.topics import Topics

MECHANISM = "SCRAM-SHA-512"
CONNECTION_OPTIONS = '--bootstrap-server "$REACH_KAFKA" --command-config "$KAFKA_ADMIN_PROPERTIES"'
Operation = Literal["Read", "Write", "Create", "Describe", "DescribeConfigs"]


class Acl(NamedTuple):
    """An ALLOW entry for any host. In Kafka, Read and Write each imply Describe."""

    resource: Literal["topic", "group"]
    name: str
    pattern: Literal["literal", "prefixed"]
    operation: Operation


def derive_user_name(topics: Topics, key: str) -> str:
    return topics.prefix + ".".join(keys.parse_identity(key))


def derive_password(key: str) -> str:
    # Every other message that a key signs contains a line break or begins with "url ", so no signature equals this.
    return keys.compute_mac(key, b"kafka password")


def is_managed_user(topics: Topics, name: str) -> bool:
    """Return True if the Kafka user `name` belongs to a key of this environment. No other user is ever changed."""
    pattern = rf"{re.escape(topics.prefix)}(agent|connector|platform)\.[\w-]+\.[0-9a-f]{{6}}([0-9a-f]{{8}}|{keys.ROOT})"
    return re.fullmatch(pattern, name) is not None


def build_acls(topics: Topics, kind: str, name: str) -> list[Acl]:
    """Return the ACLs for a key of `kind` and `name`.

    Every prefix ends in a dot, which no name contains, so the prefixes of `shop` do not match `shop_eu`.
    """
    if kind == "agent":
        return [
            Acl("topic", topics.intents, "literal", "Write"),
            Acl("topic", topics.get_results_topic(name), "literal", "Read"),
            Acl("topic", topics.get_results_topic(f"{name}."), "prefixed", "Read"),
        ]
    if kind == "connector":
        service_operations: tuple[Operation, ...] = (
            "Read",
            "Write",
        )  # `connector verify` sends calls and reads their replies.
        return [
            *(
                Acl("topic", topic, "literal", operation)
                for topic in topics.list_service_topics(name)
                for operation in service_operations
            ),
            Acl("group", topics.get_connector_group_id(name, ""), "prefixed", "Read"),
            Acl("topic", topics.get_results_topic(""), "prefixed", "Write"),
            Acl("topic", topics.steps, "literal", "Write"),
            Acl("topic", topics.dead_letters, "literal", "Write"),
        ]
    platform_operations: tuple[Operation, ...] = ("Read", "Write", "Create", "DescribeConfigs")
    return [
        *(Acl("topic", topics.prefix, "prefixed", operation) for operation in platform_operations),
        Acl("group", topics.prefix, "prefixed", "Read"),
    ]


@dataclass(frozen=True)
class KafkaUser:
    name: str
    password: str = field(repr=False)
    acls: tuple[Acl, ...]
    quota: Mapping[str, int]

    @classmethod
    def from_key(cls, topics: Topics, key: str, quota: Mapping[str, int]) -> KafkaUser:
        identity = keys.parse_identity(key)
        return cls(
            derive_user_name(topics, key),
            derive_password(key),
            tuple(build_acls(topics, identity.kind, identity.name)),
            quota,
        )

    def describe_creation(self) -> dict[str, Any]:
        """Return what a cluster's operator needs to create this user, as data and as shell commands."""
        quota = ",".join(f"{name}={value}" for name, value in self.quota.items())
        # kafka-configs.sh refuses to change a password and a quota together.
        configs = [f"{MECHANISM}=[password={self.password}]", *([quota] if quota else [])]
        return {
            "user": self.name,
            "password": self.password,
            "mechanism": MECHANISM,
            "acls": [acl._asdict() for acl in self.acls],
            "quota": dict(self.quota),
            "commands": [
                *(self._format_config_command("--add-config", config) for config in configs),
                *self._format_acl_commands("--add"),
            ],
        }

    def describe_removal(self) -> dict[str, Any]:
        """Return the commands that remove this user. ACLs go first, since deleting a password closes no connection."""
        configs = [MECHANISM, *([",".join(self.quota)] if self.quota else [])]
        commands = [
            *self._format_acl_commands("--remove", "--force"),
            *(self._format_config_command("--delete-config", config) for config in configs),
        ]
        return {"user": self.name, "commands": commands}

    def _format_config_command(self, *change: str) -> str:
        return _format_command(
            "kafka-configs.sh", "--alter", "--entity-type", "users", "--entity-name", self.name, *change
        )

    def _format_acl_commands(self, *change: str) -> list[str]:
        return [
            _format_command(
                "kafka-acls.sh",
                *(*change, "--allow-principal", f"User:{self.name}"),
                *(word for acl in resource_acls for word in ("--operation", acl.operation)),
                *(f"--{resource}", name, "--resource-pattern-type", pattern),
            )
            for (resource, name, pattern), resource_acls in groupby(
                self.acls, lambda acl: (acl.resource, acl.name, acl.pattern)
            )
        ]


def _format_command(program: str, *arguments: str) -> str:
    return f"{program} {CONNECTION_OPTIONS} {shlex.join(arguments)}"
