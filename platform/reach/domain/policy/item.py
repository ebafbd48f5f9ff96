"""The base of the named items that a policy file carries beside its rules."""

from typing import Annotated, Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from pydantic import AfterValidator, model_validator

from reach.domain.policy.rule import reject_blank_fields
from reach.protocol.intent import StrictModel
from reach.protocol.units import Name


def _validate_time_zone(name: str) -> str:
    try:
        ZoneInfo(name)
    except ValueError, ZoneInfoNotFoundError, OSError:
        raise ValueError(f"{name!r} is not a time zone; write it like UTC or Asia/Shanghai") from None
    return name


TimeZone = Annotated[str, AfterValidator(_validate_time_zone)]


class PolicyItem(StrictModel):
    """One model serves as a file's entry and as the catalog's item, so its JSON dump must parse to an equal item."""

    name: Name

    @model_validator(mode="before")
    @classmethod
    def _reject_blank_fields(cls, fields: Any) -> Any:
        return reject_blank_fields(fields)
