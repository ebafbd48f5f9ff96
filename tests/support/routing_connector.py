"""A connector for routing tests. Its tools are unrelated to the shop's, so its lessons do not affect other tests."""

import os
from pathlib import Path
from typing import Annotated

from pydantic import Field

from reach_connector import Connector, ToolError

NAME = os.environ["HARBOUR_NAME"]
connector = Connector(NAME, version="1.0.0")
Ship = Annotated[str, Field(pattern=r"^MV-\d+$", description="The vessel's number.")]
TIDES = {"effect": "read", "name": "Tide table", "examples": ["when is high tide", "what time is low water today"]}


@connector.tool(f"{NAME}.tides_east", **TIDES)
async def tides_east() -> str:
    """The times of high and low tide in the harbour."""
    if Path(os.environ["HARBOUR_FAULT"]).exists():
        raise ToolError("The gauge is broken.")
    return "east"


@connector.tool(f"{NAME}.tides_west", **TIDES)
async def tides_west() -> str:
    """The times of high and low tide in the harbour."""
    return "west"


@connector.tool(
    f"{NAME}.berth",
    effect="read",
    name="Berth of a vessel",
    examples=["where is MV-1001 moored", "which quay is the vessel docked at"],
    exclude_keywords=["ferry"],
    fallback="Please give the vessel's number.",
)
async def berth(ship: Ship) -> dict[str, str]:
    """The berth at which a vessel is moored."""
    return {"ship": ship}


@connector.tool(f"{NAME}.crew", effect="read", name="Crew list", examples=["who are the sailors aboard MV-1001"])
async def crew(ship: Ship) -> list[str]:
    """The captain and sailors aboard a vessel."""
    return ["captain"]


@connector.tool(
    f"{NAME}.cranes",
    effect="read",
    name="Crane hours",
    examples=["how many hours did the cranes work"],
    constraints=[{"rule": "params.first <= params.last", "message": "must not begin after it ends"}],
)
async def cranes(first: int, last: int, night: bool = False) -> list[int | bool]:
    """The hours that the dock's cranes worked between two days of the month."""
    return [first, last, night]


@connector.tool(f"{NAME}.gate", effect="read", name="Gate pass", examples=["check my gate pass"], sensitive=["phrase"])
async def gate(phrase: str) -> bool:
    """Whether a pass phrase opens the dock gate."""
    return True


@connector.tool(f"{NAME}.tug", name="Summon a tugboat", examples=["send a tugboat to tow MV-1001"])
async def tug(ship: Ship) -> str:
    """Summon a tugboat to tow a vessel."""
    with Path(os.environ["HARBOUR_TUGS"]).open("a") as log:
        print(ship, file=log)
    return ship
