import pytest

from support.concurrent_scenarios import start_scenarios
from support.service_fixtures import publish_job_service, publish_shop_service


@pytest.fixture(scope="module")
def shop(platform):
    with publish_shop_service(platform, timeout_s=30) as copy:
        copy.start_worker()
        yield copy


@pytest.fixture(scope="module")
def job_service(platform):
    with publish_job_service(platform) as copy:
        copy.start_worker()
        yield copy


@pytest.fixture(scope="module")
def scenarios(request):
    with start_scenarios(request) as running:
        yield running
