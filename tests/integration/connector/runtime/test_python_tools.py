from support.platform import create_unique_name

TOOLS = '''
import asyncio, time
from reach_connector import Connector

connector = Connector("SERVICE", version="1.0.0", concurrency_limit=3)

@connector.tool("SERVICE.add", effect="read")
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b

@connector.tool("SERVICE.broken", effect="read")
async def broken() -> int:
    """Always raises."""
    return 1 // 0

@connector.tool("SERVICE.hang", effect="read", timeout_s=0.2, retries=0)
def hang() -> int:
    """Outlasts its timeout, in a thread."""
    time.sleep(3)
    return 1

@connector.tool("SERVICE.slow", effect="read")
async def slow() -> str:
    """Ends after a short deadline."""
    await asyncio.sleep(4)
    return "late but sound"
'''


def test_python_tools_answer_fail_and_time_out(platform, tmp_path):
    service = create_unique_name("tools")
    path = tmp_path / "tools.py"
    path.write_text(TOOLS.replace("SERVICE", service))
    key = platform.call_api("POST", "/v1/principals", {"kind": "connector", "name": service})["key"]
    platform.run_cli("register", path, "--publish", key=key)
    with platform.create_client(platform.create_agent(f"resource:{service}")[1], "kafka") as client:
        ctx = client.begin()
        assert ctx.invoke(f"{service}.add", {"a": 1, "b": 2}, ttl_s=0.5).error.code == "deadline_passed"
        with platform.create_process("connector", "run", path, key=key):
            assert ctx.invoke(f"{service}.add", {"a": 10**20, "b": "2"}).payload == 10**20 + 2
            broken = ctx.invoke(f"{service}.broken")
            assert (broken.status, "ZeroDivisionError" in broken.error.message) == ("failed", True)
            assert ctx.invoke(f"{service}.hang").status == "timeout"
            assert ctx.invoke(f"{service}.slow", ttl_s=1.5).payload == "late but sound"
