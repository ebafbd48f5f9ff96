"""pydantic aliases in the parameters and results of Python tools."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from reach_connector import Connector
from support.connector_manifests import call_once


class Route(BaseModel):
    origin: str = Field(alias="from")


class PlainRoute(Route):
    model_config = ConfigDict(serialize_by_alias=False)


async def test_a_python_tool_uses_aliases_as_its_models_say():
    def route(origin: Annotated[str, Field(alias="from")], to: str = Field("B", alias="dest")) -> Route:
        """Find a route.

        Args:
            origin: Where it starts.
        """
        return Route(**{"from": origin + to})

    def plain_routes() -> list[PlainRoute]:
        return [PlainRoute(**{"from": "A"})]

    for function, params, expected in (
        (route, {"from": "A", "dest": "C"}, {"from": "AC"}),
        (plain_routes, {}, [{"origin": "A"}]),
        (lambda: PlainRoute(**{"from": "A"}), {}, {"origin": "A"}),
    ):
        connector = Connector("shop")
        connector.tool("t", effect="read")(function)
        assert list(connector.service().spec.tools[0].parameters["properties"]) == list(params)
        assert (await call_once(connector.service(), params)).payload == expected
