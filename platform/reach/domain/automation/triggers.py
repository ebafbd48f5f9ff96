"""Triggers, and the firing that an event causes."""

import hashlib
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from reach.domain.automation import loop_guard
from reach.domain.automation.definitions import Automation, encode_content
from reach.domain.automation.firings import Firing
from reach.protocol import expressions, json_codec, limits
from reach.protocol.errors import InvalidInput, Malformed, TooLarge
from reach.protocol.intent import StrictModel
from reach.protocol.units import Rate, Seconds

# With the trigger's name, this leaves an agent room for a suffix within `limits.ID_CHARS`.
PLAIN_EVENT_ID = re.compile(r"[!-~]{1,100}")
EventExpression = Annotated[str, AfterValidator(partial(expressions.check_variable_names, known_names=["event"]))]


def _check_secret_variable(name: str) -> str:
    # An allowlist: whoever edits triggers must not select the platform's secrets, or a variable with a known value.
    if not re.fullmatch(r"(?!REACH_)[A-Z0-9_]{0,64}HOOK_SECRET[A-Z0-9_]{0,64}", name):
        raise ValueError(
            "name an environment variable that contains HOOK_SECRET and does not begin with REACH_, "
            "such as SHOP_HOOK_SECRET"
        )
    return name


def _check_external_topic(topic: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9._-]{0,248}", topic):
        raise ValueError("a topic begins with a letter or a digit, and has only ASCII letters, digits, ., _ and -")
    if re.match(r"([^.]+\.)?reach\.", topic):
        raise ValueError(f"{topic} is among Reach's own topics, which cannot be a source")
    return topic


class HmacHeader(StrictModel):
    """A header with the HMAC of the body."""

    header: Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,100}$")]
    prefix: Annotated[str, Field(pattern=r"^[ -~]{0,32}$", description="What precedes the digest, as sha256=")] = ""
    encoding: Literal["hex", "base64"] = "hex"
    algorithm: Literal["sha256", "sha512", "sha1"] = "sha256"


class WebhookSource(StrictModel):
    secret_env: Annotated[str, AfterValidator(_check_secret_variable)] = Field(
        description="The hub's environment variable that holds the secret."
    )
    hmac: HmacHeader | None = Field(default=None, description="Without it, the format is Standard Webhooks.")


class EventSource(StrictModel):
    webhook: WebhookSource | None = None
    topic: Annotated[str, AfterValidator(_check_external_topic)] | None = None

    @model_validator(mode="after")
    def _check_single_source(self) -> Self:
        if (self.webhook is None) == (self.topic is None):
            raise ValueError("give exactly one of `webhook` and `topic`")
        return self


class Trigger(Automation):
    kind, variable_name = "trigger", "event"

    source: EventSource
    when: EventExpression | None = Field(default=None, description="CEL; the event is ignored when it is false.")
    event_id: EventExpression | None = Field(default=None, description="CEL; events with equal ids act once.")
    ttl_s: Seconds = Field(default=limits.MAX_TTL_S, le=limits.MAX_TTL_S, description="Time allowed to start.")
    max_rate: Rate = Field(default="1000/h", description="Further events are held, as a loop.")
    max_repeats: Rate = Field(default="60/h", description="The same, for events that give identical parameters.")


class StoredTrigger(Trigger):
    since: float = Field(description="When it got its source. A topic is read from this time.")


def parse_event(body: bytes) -> Any:
    """Return `body` as JSON data with exact numbers. Raise InvalidInput."""
    if len(body) > limits.EVENT_BYTES:
        raise TooLarge(f"The event is over the limit of {limits.EVENT_BYTES} bytes.")
    try:
        event = json_codec.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise Malformed(f"The event is not JSON in UTF-8: {error}", code="bad_event") from None
    if limits.exceeds_depth(event, limits.NESTING):
        raise Malformed(f"The event nests deeper than the limit of {limits.NESTING} levels.", code="bad_event")
    return event


def build_call_id(cause: str, event_id: Any) -> str:
    """Return the id of the firing for `event_id`. Raise InvalidInput unless that is a string or an integer."""
    if type(event_id) not in (str, int) or event_id == "":
        raise InvalidInput("event_id must give a string that is not empty, or an integer.", code="bad_event")
    if PLAIN_EVENT_ID.fullmatch(text := str(event_id)):
        return f"{cause}:{text}"
    return f"{cause}#{hashlib.sha256(text.encode()).hexdigest()}"


def build_event(
    trigger: Trigger, body: bytes, default_id: str, headers: Mapping[str, Any], received_at: float, *, is_read: bool
) -> loop_guard.GuardedFiring | None:
    """Return what the authentic `body` causes, or None if `when` is false. Raise InvalidInput for an unusable body.

    `default_id` applies without `event_id`. Of `headers`, which are not signed, only the trace context is read.
    """
    event = parse_event(body)
    evaluation = expressions.Evaluation({"event": event})  # Shared, because it converts the whole event for CEL.
    if trigger.when and not evaluation.evaluate_condition(trigger.when):
        return None
    event_id = evaluation.evaluate_expression(trigger.event_id) if trigger.event_id else default_id
    call_id, is_call = build_call_id(trigger.cause, event_id), bool(trigger.tool or trigger.steps)
    data = evaluation.render_template(trigger.params) if is_call or trigger.params else event
    firing = Firing(
        id=call_id,
        cause=trigger.cause,
        agent=trigger.agent,
        at=received_at,
        state="pending" if is_call else "waiting",
        is_call=is_call,
        content=trigger.encode_intent(call_id, data, is_read=is_read) if is_call else encode_content(data),
    )
    if is_read:  # It changes nothing, so it causes no event.
        return loop_guard.GuardedFiring(loop_guard.continue_trace(firing, headers), [])
    counters = [
        loop_guard.build_counter("max_rate", trigger.max_rate, firing, None),
        loop_guard.build_counter("max_repeats", trigger.max_repeats, firing, data),
    ]
    return loop_guard.GuardedFiring(loop_guard.continue_trace(firing, headers), counters)
