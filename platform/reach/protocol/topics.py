"""Topic and consumer group names."""

import re

MAX_RESULT_SHARDS = 32
# The hubs' shards carry results for every agent. No agent's name begins with an underscore.
HUB_SHARD_OWNER = "_hub"
_SHARD_SUFFIXES = frozenset(f"shard-{index}" for index in range(MAX_RESULT_SHARDS))


def build_shard_name(owner: str, index: int) -> str:
    return f"{owner}.shard-{index}"


def is_shard_of(name: str, agent: str) -> bool:
    """Return True if `name` is a result shard of `agent` or of the hubs."""
    owner, _, suffix = name.partition(".")
    return suffix in _SHARD_SUFFIXES and owner in (agent, HUB_SHARD_OWNER)


class Topics:
    """The names of one environment. Signatures cover the full topic name, so a record is invalid in any other."""

    def __init__(self, environment: str = "") -> None:
        self.prefix = f"{environment}.reach." if environment else "reach."
        self.intents = self.prefix + "intents"
        self.commands = self.prefix + "commands"
        self.steps = self.prefix + "steps"
        self.catalog = self.prefix + "catalog"
        self.events = self.prefix + "events"
        self.marks = self.prefix + "marks"
        self.dead_letters = self.prefix + "dead-letters"
        self._results_prefix = self.prefix + "results."

    def get_invocations_topic(self, service: str) -> str:
        return f"{self.prefix}invocations.{service}"

    def get_results_topic(self, name: str) -> str:
        """`name` is an agent's, for the topic that all of its processes read, or a shard's."""
        return self._results_prefix + name

    def carries_results_of(self, topic: str, agent: str) -> bool:
        name = topic.removeprefix(self._results_prefix)
        return name != topic and (name == agent or is_shard_of(name, agent))

    def is_results_topic(self, topic: str) -> bool:
        return topic == self.steps or topic.startswith(self._results_prefix)

    def get_verify_topic(self, service: str) -> str:
        """Return the topic that receives the replies for `connector verify`."""
        return f"{self.prefix}verify.{service}"

    def list_service_topics(self, service: str) -> list[str]:
        return [self.get_invocations_topic(service), self.get_verify_topic(service)]

    def get_group_id(self, role: str) -> str:
        return self.prefix + role

    def get_connector_group_id(self, service: str, version: str) -> str:
        return self.get_group_id(f"connector.{service}.{version}")

    @property
    def recorded_pattern(self) -> str:
        """A pattern for the recorder's topics. It gets each intent inside an invocation, a command or a dead letter."""
        names = r"commands|steps|dead-letters|invocations\.[\w-]+|results\.[\w-]+(\.shard-\d+)?"
        return rf"^{re.escape(self.prefix)}({names})$"
