"""Prepares a consumer group for a topic that belongs to another system."""

from contextlib import suppress

from aiokafka.errors import CommitFailedError, KafkaError, TopicAuthorizationFailedError

from reach.kafka.offset_ranges import fetch_offset_ranges
from reach.kafka.topic_reader import build_consumer, open_topic_consumer
from reach.protocol.errors import Forbidden, NotFound, Unavailable
from reach.runtime.settings import ConnectionSettings
from reach.runtime.tasks import close_quietly


async def initialize_group(settings: ConnectionSettings, group: str, topic: str, since: float) -> None:
    """Make `group` start at the time `since`, in each partition of `topic` for which it has no offset.

    Raises NotFound, Forbidden or Unavailable.
    """
    try:
        async with open_topic_consumer(settings, topic) as reader:
            offset_ranges = await fetch_offset_ranges(reader, reader.assignment(), since)
        member = build_consumer(settings, group_id=group)
        try:
            await member.start()
            member.assign(list(offset_ranges))
            offsets = {
                partition: offset_range.start
                for partition, offset_range in offset_ranges.items()
                if await member.committed(partition) is None
            }
            # Kafka refuses this once the group has a member, which has then set the offsets itself.
            with suppress(CommitFailedError):
                if offsets:  # aiokafka raises ValueError for none.
                    await member.commit(offsets)
        finally:
            await close_quietly(member.stop())
    except NotFound:
        raise NotFound(f"Kafka has no topic {topic}.") from None
    except Forbidden, TopicAuthorizationFailedError:
        raise Forbidden(f"Grant the platform's Kafka user Read on the topic {topic}.") from None
    except (KafkaError, OSError) as error:
        raise Unavailable(f"Cannot read {topic}: {error!r}") from error
