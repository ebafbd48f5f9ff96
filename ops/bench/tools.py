"""No-op tools, so that only the platform is measured."""

from reach_connector import Connector

connector = Connector("bench", version="1.0.0", concurrency_limit=64)


@connector.tool("bench.read", effect="read")
async def read(n: int) -> int:
    """Give the number back."""
    return n


@connector.tool("bench.write", effect="write")
async def write(n: int) -> int:
    """Give the number back, through the ledger."""
    return n


@connector.tool("bench.spend", effect="write")
async def spend(n: int) -> int:
    """Give the number back, through the ledger and a budget."""
    return n


@connector.tool("bench.reserve", effect="write", compensate={"tool": "bench.write", "params": {"n": "params.n"}})
async def reserve(n: int) -> int:
    """Give the number back, as a write that can be undone."""
    return n


@connector.tool("bench.count", effect="read")
async def count(items: list[dict[str, int]]) -> int:
    """Give the number of items."""
    return len(items)


@connector.tool("bench.read_text", effect="read")
async def read_text(text: str) -> str:
    """Give the text back."""
    return text


@connector.tool("bench.write_text", effect="write")
async def write_text(text: str) -> str:
    """Give the text back, through the ledger."""
    return text
