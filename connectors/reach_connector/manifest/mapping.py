"""Map an agent's parameters to a backend's."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from reach.protocol.expression_identity import find_required_identities, get_identity_hint
from reach.protocol.expressions import ExpressionError, evaluate
from reach_connector.context import CallContext
from reach_connector.errors import ToolError
from reach_connector.service.reply import MISSING

Functions = Mapping[str, Callable[..., Any]]
USER_PATH = r"""(?<![\w.])(?:user|identity)(?:\.\w+|\[['"][^'"]*['"]\])*"""


def format_as_of(ctx: CallContext) -> str | None:
    return ctx.as_of.isoformat().replace("+00:00", "Z") if ctx.as_of else None


def _reads_field(source: str, variable: str, field: str) -> bool:
    paths = (re.findall(r"[\w-]+", path) for path in re.findall(USER_PATH, source))
    return any(name == variable and field in fields for name, *fields in paths)


def _build_identity_error(name: str, source: str) -> ToolError:
    message = f"This tool sends {source!r}, which the call's {name} does not provide, so nothing was sent."
    return ToolError(f"{message} {get_identity_hint(name)}", code=f"{name}_required")


def evaluate_mapping(
    template: Any, params: dict[str, Any], ctx: CallContext, optional_parameters: set[str], functions: Functions
) -> Any:
    """Evaluate each string in `template` as CEL. A string that needs an absent one of `optional_parameters` is omitted.

    Raises ToolError if an expression fails, or needs a user, identity or session that the call lacks: the backend would
    otherwise fall back to its shared account.
    """
    variables: dict[str, Any] = {
        "params": params,
        "agent": ctx.agent,
        "user": ctx.user,
        "identity": ctx.identity.to_dict() if ctx.identity else None,
        "purpose": ctx.purpose,
        "idempotency_key": ctx.reach_id,
        "as_of": format_as_of(ctx),
    }

    def evaluate_node(node: Any) -> Any:
        if isinstance(node, dict):
            record = {key: value for key, item in node.items() if (value := evaluate_node(item)) is not MISSING}
            return record if record or not node or node is template else MISSING
        if isinstance(node, list):
            return [value for item in node if (value := evaluate_node(item)) is not MISSING]
        if not isinstance(node, str):
            return node
        if "session" in node:  # Reading `ctx.session` makes a cached reply private to the session.
            variables["session"] = ctx.session
        identities = () if ctx.is_probe else find_required_identities(node)
        for name in identities:
            if not variables[name]:
                raise _build_identity_error(name, node)
        try:
            value = evaluate(node, variables, functions)
        except ExpressionError as error:
            for name in identities:
                if error.missing_key and _reads_field(node, name, error.missing_key):
                    raise _build_identity_error(name, node) from None
            if error.missing_key in optional_parameters:
                return MISSING
            raise ToolError(f"The request cannot be built: {error.message}", code="bad_mapping") from None
        if value in (None, "") and "user" in identities and re.fullmatch(USER_PATH, node.strip()):
            raise _build_identity_error("user", node)
        return value

    return evaluate_node(template)


def find_optional_names(schema: Any) -> set[str]:
    """Return the names of the optional properties in `schema`, at any depth."""
    properties = schema.get("properties") if isinstance(schema, dict) else None
    if not isinstance(properties, dict):
        return set()
    return set(properties).difference(schema.get("required", ())).union(*map(find_optional_names, properties.values()))
