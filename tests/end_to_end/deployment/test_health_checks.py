import subprocess
import sys

from reach.dev.process import Process
from support.compose import REPOSITORY_ROOT
from support.platform import find_free_port, send_http_request
from support.waiting import wait_until


def test_a_worker_that_waits_for_kafka_is_alive_but_not_ready(tmp_path):
    closed_address, health = f"127.0.0.1:{find_free_port()}", f"127.0.0.1:{find_free_port()}"
    settings = {
        "KAFKA": closed_address,
        "REDIS": f"redis://{closed_address}",
        "SECRET": "s" * 32,
        "HEALTH_LISTEN": health,
    }
    environment = {f"REACH_{name}": value for name, value in settings.items()}
    with Process("router", [sys.executable, "-m", "reach", "router"], tmp_path, env=environment) as router:
        wait_until(lambda: "still trying" in router.log.read_text(), 90)
        assert [send_http_request("GET", f"http://{health}/{path}")[0] for path in ("healthz", "readyz")] == [200, 503]
        assert b'reach_ready{process="router"} 0.0' in send_http_request("GET", f"http://{health}/metrics")[1]
        assert subprocess.run(
            [sys.executable, REPOSITORY_ROOT / "ops/compose/ready.py", health], capture_output=True
        ).returncode
