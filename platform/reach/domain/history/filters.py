"""Filters that select calls and audit records."""

import math
import time
from datetime import UTC, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, ValidationInfo

from reach.protocol.errors import InvalidInput, describe_validation_error
from reach.protocol.intent import CallId, StrictModel
from reach.protocol.result import Status
from reach.protocol.units import parse_seconds

YEAR_3000 = 32_503_680_000


def _parse_timestamp(value: Any, info: ValidationInfo) -> Any:
    if not isinstance(value, str):
        return value
    try:
        if value[-1:].lower() in ("s", "m", "h", "d"):
            return max(time.time() - parse_seconds(value), 0)
        at = datetime.fromisoformat(value)
        return (at if at.tzinfo or info.context == "local" else at.replace(tzinfo=UTC)).timestamp()
    except ValueError, OverflowError:
        raise ValueError(f"{value!r} is not a time; write it like 15m, 2h, 7d or 2027-01-02T10:00:00Z") from None


Timestamp = Annotated[float, BeforeValidator(_parse_timestamp), Field(ge=0, le=YEAR_3000)]
AuditText = Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=1000)]

UserName = Annotated[str, Field(pattern=r"^[^\x00-\x1f]{1,300}$")]


def format_time(at: float) -> str:
    return datetime.fromtimestamp(at, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class PeriodFilters(StrictModel):
    """A row matches the period if its time is at or after `since`, and before `until`."""

    since: Timestamp | None = None
    until: Timestamp | None = None

    @classmethod
    def parse(cls, time_zone: Literal["utc", "local"] = "utc", /, **fields: Any) -> Self:
        """Validate `fields`, or raise InvalidInput.

        A time is ISO 8601, or a duration before now. One without a zone is in `time_zone`.
        """
        try:
            return cls.model_validate(fields, context=time_zone)
        except ValidationError as error:
            raise InvalidInput(f"Bad filter: {describe_validation_error(error)}") from None

    @cached_property
    def exact_matches(self) -> dict[str, str]:
        """The required value of each column that has an equality filter."""
        return {name: value for name, value in self.model_dump().items() if isinstance(value, str)}

    @cached_property
    def period(self) -> tuple[float, float]:
        return self.since or 0.0, math.inf if self.until is None else self.until

    def to_query_parameters(self) -> dict[str, str]:
        times = {name: format_time(at) for name in ("since", "until") if (at := getattr(self, name)) is not None}
        return self.exact_matches | times


class Filters(PeriodFilters):
    """Selects calls. The time of a call is when it was first received."""

    agent: CallId | None = None
    session: CallId | None = None
    tool: CallId | None = None
    status: Status | None = None
    subject: UserName | None = None
    email: Annotated[UserName, AfterValidator(str.lower)] | None = None


class AuditFilters(PeriodFilters):
    actor: AuditText | None = None
    action: AuditText | None = None
    subject: AuditText | None = None
    outcome: Literal["done", "refused"] | None = None
    service: AuditText | None = None
    reach_id: AuditText | None = None
