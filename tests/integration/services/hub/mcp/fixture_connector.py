"""The tools of the MCP tests. Those without a prefix have the names that the conformance suite calls."""

import asyncio
import base64
import os
from pathlib import Path

from reach.protocol import json_codec
from reach_connector import CallContext, Connector, ToolError

NAME, DIRECTORY = os.environ["FIXTURE_NAME"], Path(os.environ["FIXTURE_DIRECTORY"])
connector = Connector(NAME, concurrency_limit=64, group=NAME)


def build_file(content_type, content):
    return {"content_type": content_type, "base64": base64.b64encode(content).decode()}


def record_write(text):
    with (DIRECTORY / "writes").open("a") as writes:
        print(text, file=writes)


async def wait_for_release(name):
    while not (DIRECTORY / name).exists():
        await asyncio.sleep(0.02)


@connector.tool(f"{NAME}.export", effect="read", job=True)
async def export(ctx: CallContext, name: str) -> dict:
    """Export the archive."""
    ctx.progress(1, 2, "Halfway")
    await wait_for_release(name)
    return json_codec.decode('{"total": 0.12345678901234567890123, "missing": null}')


@connector.tool(f"{NAME}.moor", effect="write", examples=["moor the vessel at the quay"])
async def moor(vessel: str) -> dict:
    """Moor a vessel at the quay."""
    record_write(vessel)
    return {"vessel": vessel}


@connector.tool(f"{NAME}.scuttle", effect="write", examples=["scuttle the wreck offshore"])
async def scuttle(vessel: str) -> dict:
    """Scuttle a wreck offshore."""
    record_write(vessel)
    return {"vessel": vessel}


@connector.tool(f"{NAME}.list_quays", effect="read", max_bytes=200)
async def list_quays() -> list[str]:
    """List the names."""
    return [f"quay number {index}" for index in range(30)]


@connector.tool(f"{NAME}.download", effect="read")
async def download(ctx: CallContext, size: int, is_stored: bool) -> dict:
    """Download a document."""
    content = b"\xff" * size
    return await ctx.files.write(content, "application/pdf", ctx) if is_stored else build_file("image/png", content)


@connector.tool("greet", effect="read")
async def greet(name: str = "") -> str:
    """Greet."""
    return f"Hello, {name}!"


@connector.tool("slow_compute", effect="read", job=True)
async def slow_compute(seconds: float, label: str = "") -> str:
    """Sleep. The extra second makes the call a task even on a busy machine."""
    await asyncio.sleep(seconds and seconds + 1)
    return label


@connector.tool("confirm_delete", effect="read", job=True)
async def confirm_delete(filename: str) -> str:
    """Sleep, so that the suite has a task to update."""
    await asyncio.sleep(0.5)
    return filename


@connector.tool("failing_job", effect="read", job=True, retries=0)
async def failing_job() -> str:
    """Fail after two seconds."""
    await asyncio.sleep(2)
    raise ToolError("The job failed.")


@connector.tool("test_error_handling", effect="read")
async def raise_error() -> str:
    """Fail."""
    raise ToolError("The tool failed.")


@connector.tool("test_tool_with_progress", effect="read", job=True)
async def report_progress(ctx: CallContext) -> str:
    """Report progress. A worker sends only the latest report, so each one is held for a moment."""
    for done in range(0, 101, 10):
        ctx.progress(done, 100)
        await asyncio.sleep(0.3)
    return "Done."


def add_constant_tool(tool_id, payload):
    @connector.tool(tool_id, effect="read")
    async def return_payload():
        """Return a constant."""
        return payload


IMAGE, DOCUMENT = build_file("image/png", b"\x89PNG"), build_file("text/plain", b"A document.")
for text_tool_id in ("test_simple_text", "test_streaming_elicitation", "test_logging_tool"):
    add_constant_tool(text_tool_id, "Text.")
add_constant_tool("test_image_content", IMAGE)
add_constant_tool("test_audio_content", build_file("audio/wav", b"RIFF"))
add_constant_tool("test_embedded_resource", DOCUMENT)
add_constant_tool("test_multiple_content_types", {"image": IMAGE, "document": DOCUMENT})
