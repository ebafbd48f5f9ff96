"""Correction of rejected parameters by the caller's model or function."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, Field

from reach.protocol.errors import InvalidInput, Unavailable
from reach.protocol.result import Result

MAX_REPAIR_ROUNDS = 2


class RepairRequest(BaseModel):
    """What a model needs to correct a call."""

    tool: str
    text: str | None
    params: dict[str, Any] = Field(description="As last sent.")
    fields: dict[str, str] = Field(description="The error of each invalid parameter.")
    parameters: dict[str, Any] = Field(description="The JSON Schema to meet.")
    message: str
    round: int


CorrectedParams = dict[str, Any] | BaseModel | None
RepairFunction = Callable[[RepairRequest], Awaitable[CorrectedParams] | CorrectedParams]


def is_repairable(result: Result) -> bool:
    return bool(result.error and result.error.code == "bad_parameters" and result.tool and not result.error.step)


async def request_corrected_params(
    intent: dict[str, Any], result: Result, repair: RepairFunction, round_number: int
) -> CorrectedParams:
    """Return the parameters from `repair`, or None. If it raises Unavailable, add a warning to `result`."""
    assert result.error and result.tool
    request = RepairRequest(
        tool=result.tool,
        text=intent.get("text"),
        params=intent.get("params", {}),
        fields=result.error.fields or {},
        parameters=result.error.parameters or {},
        message=result.error.message,
        round=round_number,
    )
    try:
        params: Any = repair(request)
        while inspect.isawaitable(params):  # Twice, when the blocking client was given an async function.
            params = await params
    except Unavailable as error:
        result.warnings = [*(result.warnings or ()), f"The call was not repaired: {error.message}"]
        return None
    if not isinstance(params, dict | BaseModel | None):
        raise InvalidInput(f"repair= must return the parameters as a dict, or None; it gave a {type(params).__name__}.")
    return params
