import pytest
from hypothesis import settings

from reach.dev.services import Services
from support.platform import start_platform

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the modules that use the session's platform, so that `make test` starts it in only one parallel run."""
    # `scenarios` requests the platform only when it runs.
    paths = {item.path for item in items if {"platform", "scenarios"} & set(item.fixturenames)}
    for item in items:
        if item.path in paths:
            item.add_marker("shared_platform")


@pytest.fixture(scope="session")
def services(tmp_path_factory):
    """One Kafka, PostgreSQL and Redis for the whole run."""
    from reach.embedding.encoder import load_encoder  # Slow to import, and unit tests do not need it.

    load_encoder()  # On a new machine, a router would still be exporting the model when the first text arrives.
    with Services(tmp_path_factory.mktemp("services"), usual_ports=False) as running:
        yield running


@pytest.fixture(scope="session")
def platform(services, tmp_path_factory):
    """The four workers and the shop example. A test that stops one of them starts it again."""
    with start_platform(services, tmp_path_factory.mktemp("platform")) as running:
        yield running


@pytest.fixture(scope="session")
def sso_platform(services, tmp_path_factory):
    """A platform as `reach dev --sso` runs it, with a real Keycloak."""
    with start_platform(services, tmp_path_factory.mktemp("sso_platform"), sso=True) as running:
        yield running
