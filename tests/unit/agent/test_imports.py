import subprocess
import sys

PROGRAM = """
import sys

def print_packages():
    print(*{name.partition(".")[0] for name in sys.modules})

from reach_agent import ReachClient, Unavailable
print_packages()

import socket
from reach.protocol.keys import Keyring

with socket.socket() as closed_port:
    closed_port.bind(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
    keyring = Keyring("secret")
    with ReachClient(url, key=keyring.get_key("agent", "bot", keyring.generate_key_id())) as client:
        try:
            client.begin().invoke("order.get", wait=0)
        except Unavailable:
            print_packages()
"""
UNUSED_PACKAGES = {
    "aiokafka",
    "faststream",
    "structlog",
    "rich",
    "referencing",
    "langchain_core",
    "pydantic_ai",
    "agents",
    "openai",
}
NETWORK_PACKAGES = {"aiohttp", "opentelemetry", "pydantic_settings", "tenacity", "yaml"}


def test_the_import_loads_no_network_library_and_an_http_call_loads_no_kafka_client():
    output = subprocess.run([sys.executable, "-c", PROGRAM], stdout=subprocess.PIPE, text=True, check=True).stdout
    after_import, after_call = (set(line.split()) for line in output.splitlines())
    assert not after_import & (UNUSED_PACKAGES | NETWORK_PACKAGES)
    assert after_call & (UNUSED_PACKAGES | NETWORK_PACKAGES) == NETWORK_PACKAGES
