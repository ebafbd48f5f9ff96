import pytest

from reach.dev import toolchain


@pytest.fixture(scope="package")
def fetched_servers():
    """Download the servers outside any test's timeout."""
    toolchain.get_kafka_classpath()
    toolchain.postgres()
    toolchain.redis()
