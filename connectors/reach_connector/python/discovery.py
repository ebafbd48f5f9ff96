"""Find the connector that a Python file defines."""

from pathlib import Path
from typing import Any

from reach.protocol.errors import InvalidInput
from reach_connector.python.class_connector import BaseConnector, build_class_connector
from reach_connector.python.connector import Connector
from reach_connector.service.module_loader import import_file


def find_connector(path: Path, tool_id: str | None = None) -> Connector:
    """Return the single Connector or BaseConnector subclass in the file at `path`. Raises InvalidInput otherwise.

    `tool_id` names a BaseConnector's tool, or must be one of a Connector's tools.
    """
    module = import_file(path)
    values = list(vars(module).values())
    classes = {
        value
        for value in values
        if isinstance(value, type) and issubclass(value, BaseConnector) and value.__module__ == module.__name__
    }
    leaf_classes = [
        connector_class for connector_class in classes if not classes.intersection(connector_class.__subclasses__())
    ]
    candidates: list[Any] = [*{value for value in values if isinstance(value, Connector)}, *leaf_classes]
    if len(candidates) != 1:
        raise InvalidInput(
            f"{path} must hold one Connector or one BaseConnector subclass, and holds {len(candidates)}."
        )
    if not isinstance(candidates[0], Connector):
        return build_class_connector(candidates[0], tool_id)
    if tool_id and tool_id not in candidates[0].runners:
        raise InvalidInput(f"{path} has no tool {tool_id}; it has {', '.join(candidates[0].runners)}.")
    return candidates[0]
