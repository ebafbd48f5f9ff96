import os

import pytest

from reach.dev.services import Services
from reach.kafka.admin import create_topics
from reach.kafka.topic_reader import TopicReader
from reach.runtime.settings import ConnectionSettings
from support.proxy import ProxyNetwork, proxy_kafka

UNUSED_SERVERS = {"REACH_POSTGRES": "postgresql://postgres.invalid/reach", "REACH_REDIS": "redis://redis.invalid"}


@pytest.fixture
def proxied_kafka(tmp_path):
    """The settings of a dedicated broker, and the proxy through which clients reach it."""
    with (
        ProxyNetwork() as network,
        proxy_kafka(network),
        Services(tmp_path, usual_ports=False, environ=UNUSED_SERVERS) as services,
    ):
        yield ConnectionSettings(kafka=services.env["REACH_KAFKA"]), network.proxies["kafka-1"]


async def test_half_open_connection_is_replaced_after_the_callers_timeout(proxied_kafka):
    settings, proxy = proxied_kafka
    await create_topics(settings, ["topic"], partitions=1, retention_s=60)
    reader = TopicReader(settings, "topic", pytest.fail)
    await reader.start()
    await reader.catch_up(8)
    assert proxy.make_half_open(os.getpid())
    with pytest.raises(TimeoutError):
        await reader.catch_up(1)
    await reader.catch_up(8)
    await reader.stop()
