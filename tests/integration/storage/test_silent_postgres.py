"""A proxy stops forwarding on a hub's open PostgreSQL connections, and still acknowledges TCP."""

from urllib.parse import urlsplit

import pytest

from reach.dev.process import is_http_ready
from support.platform import start_platform
from support.proxy import ProxyNetwork
from support.waiting import wait_until

pytestmark = pytest.mark.slow


def test_silent_connections_fail_readiness_and_are_replaced(services, tmp_path):
    address = urlsplit(services.env["REACH_POSTGRES"])
    with ProxyNetwork() as network, start_platform(services, tmp_path) as platform:
        proxy = network.add_proxy("postgres", address.port)
        hub = platform.stack.workers["hub"]
        hub.stop()
        hub.env["REACH_POSTGRES"] = hub.env["REACH_POSTGRES"].replace(f":{address.port}/", f":{proxy.port}/")
        hub.start()
        hub_port = urlsplit(platform.url).port
        _, key = platform.create_agent("resource:checkout;approval:none")

        assert proxy.make_half_open(hub.pid)
        with platform.create_client(key, "kafka") as client:
            write = client.begin().invoke("stock.reserve", {"sku": "P-1001", "quantity": 1}, wait=0)
            wait_until(lambda: not is_http_ready(hub_port), 15)
            assert client.result(write.id, wait=90).status == "ok"
        wait_until(lambda: is_http_ready(hub_port), 60)
        assert len(platform.call_erp("GET", "/effects")) == 1
