from contextlib import ExitStack

import pytest

from support.concurrent_scenarios import start_scenarios
from support.teams import create_connector_team


@pytest.fixture
def team(platform, tmp_path):
    with create_connector_team(platform, tmp_path) as connector_team:
        yield connector_team


@pytest.fixture(scope="module")
def scenarios(request):
    with start_scenarios(request) as futures:
        yield futures


@pytest.fixture(scope="module")
def create_team(platform, tmp_path_factory):
    directory = tmp_path_factory.mktemp("teams")
    with ExitStack() as stack:
        yield lambda: stack.enter_context(create_connector_team(platform, directory))
