"""Run one tool, and convert its reply or its exception to a projected and masked result."""

import traceback
from typing import Any, Protocol

import structlog

from reach.manifest.entry import ToolEntry
from reach.protocol.errors import ReachError
from reach.protocol.result import Outcome
from reach.protocol.sensitive import iter_sensitive_values
from reach.protocol.tool import ToolSpec
from reach_connector.context import CallContext
from reach_connector.errors import OutcomeUnknown, ToolError
from reach_connector.service.classification import classify_exception
from reach_connector.service.projection import ReturnSchema, select_fields
from reach_connector.service.reply import Reply, UnreadableReplyError
from reach_connector.service.secrets import SecretRegistry
from reach_connector.service.sliced_payload import SlicedPayload, decode_items

log = structlog.get_logger()
MAX_MESSAGE_CHARS = 1000
ACCEPTED_WARNING = "The backend accepted the request (202), but has not confirmed its completion."


class ToolRunner(Protocol):
    """The implementation of one tool."""

    entry: ToolEntry

    async def run(self, params: dict[str, Any], ctx: CallContext) -> Reply: ...

    async def look_up_write(self, params: dict[str, Any], ctx: CallContext) -> Reply | None:
        """Return the result of the write with `params`, or None if the backend has no record of it."""


class BoundTool:
    """A tool's spec, bound to its runner, its compiled `returns` and its service's secrets."""

    def __init__(self, spec: ToolSpec, runner: ToolRunner, secrets: SecretRegistry) -> None:
        self.spec = spec
        self._runner = runner
        self._secrets = secrets
        self._is_write = spec.effect == "write"
        schema = runner.entry.build_return_schema("trimming") if spec.returns else None
        self._returns = ReturnSchema(runner.entry, schema) if schema else None
        self._fields_by_purpose: dict[str | None, list[str] | None] = {
            name: purpose.fields for name, purpose in spec.purposes.items()
        }

    async def run(self, params: dict[str, Any], ctx: CallContext, *, requires_all_fields: bool = False) -> Outcome:
        """Run one attempt and return its `ok` outcome. Raises ToolError or OutcomeUnknown.

        With `requires_all_fields`, a declared field that the reply lacks is schema drift unless it is marked optional.
        """
        try:
            reply = await self._runner.run(params, ctx)
        except UnreadableReplyError as error:
            return self._add_completion(self._handle_drift(None, str(error)), error.reply or Reply(None))
        except (Exception, SystemExit) as error:
            # The cause is dropped, since its text may hold a secret that a traceback would show.
            raise self._sanitize_error(error, params) from None
        if reply.has_encoded_items and ctx.accepts_sliced_payload and (payload := self._slice_payload(reply, ctx)):
            return self._add_completion(Outcome(status="ok", payload=payload), reply)
        return self._build_outcome(reply, ctx, requires_all_fields)

    def _slice_payload(self, reply: Reply, ctx: CallContext) -> SlicedPayload | None:
        if self._returns and not self._returns.is_sliceable:
            return None

        # The slices are masked after the call has ended, so the default argument keeps its tokens registered.
        def convert_slice(data: Any, _: object = self._secrets.list_call_secrets()) -> Outcome:
            return self._build_outcome(Reply(data, has_encoded_items=True), ctx)

        return SlicedPayload.create(reply.data, convert_slice)

    async def reconcile(self, params: dict[str, Any], ctx: CallContext) -> Outcome | None:
        """Return the outcome of the write with `params`, or None if the backend has no record of it."""
        if not self.spec.reconcile:
            raise ToolError(f"{self.spec.tool_id} has no reconcile hook.", code="no_reconcile")
        try:
            reply = await self._runner.look_up_write(params, ctx)
        except UnreadableReplyError as error:
            raise self._sanitize_error(OutcomeUnknown(f"The lookup's reply is unreadable: {error}"), params) from None
        except (Exception, SystemExit) as error:
            raise self._sanitize_error(error, params) from None
        return None if reply is None else self._build_outcome(reply, ctx)

    def _build_outcome(self, reply: Reply, ctx: CallContext, requires_all_fields: bool = False) -> Outcome:
        payload, drift = reply.data, None
        try:
            if reply.has_encoded_items:
                payload = decode_items(payload)
            if self._returns and not reply.is_file:
                payload, drift = self._returns.project_and_validate(payload, reply.is_untyped, requires_all_fields)
            if self._fields_by_purpose and (fields := self._fields_by_purpose.get(ctx.purpose)) is not None:
                payload = select_fields(payload, fields)
            payload = self._secrets.mask_data(payload)
        except (ValueError, RecursionError) as error:
            payload, drift = None, f"the reply is not JSON data ({type(error).__name__})"
        outcome = self._handle_drift(payload, drift) if drift else Outcome(status="ok", payload=payload)
        return self._add_completion(outcome, reply)

    def _add_completion(self, outcome: Outcome, reply: Reply) -> Outcome:
        """Copy the warnings of `reply`, and its partial, accepted and partly-failed flags, to `outcome`."""
        if reply.incomplete_reason or reply.is_accepted_only or reply.warning:
            notes = filter(None, (reply.incomplete_reason, ACCEPTED_WARNING * reply.is_accepted_only, reply.warning))
            outcome.warnings = [*map(self._secrets.mask_text, notes), *(outcome.warnings or ())]
        if reply.incomplete_reason:
            outcome.partial, outcome.cursor = True, reply.next_position
        if reply.is_accepted_only:
            outcome.accepted = True
        if reply.is_partly_failed:
            outcome.partly_failed = True
        return outcome

    def _handle_drift(self, payload: Any, drift: str) -> Outcome:
        """Return an `ok` outcome with a warning for a write. Raise ToolError for a read."""
        message = self._secrets.mask_text(f"schema drift: {drift}")[:MAX_MESSAGE_CHARS]
        if self._is_write:
            return Outcome(status="ok", payload=payload, warnings=[message])
        raise ToolError(message, code="schema_drift") from None

    def _sanitize_error(self, error: BaseException, params: dict[str, Any]) -> ReachError:
        """Return `error` as a ReachError with secrets and the sensitive values of `params` masked."""
        sensitive_values = list(iter_sensitive_values(params, self.spec.sensitive))

        def mask_text(text: object) -> str:
            return self._secrets.mask_text(str(text), sensitive_values)

        if isinstance(error, ToolError | OutcomeUnknown):
            reach_error: ReachError = error
        else:
            # Any parameter may hold a sensitive result of an earlier plan step, and only the platform knows which.
            values = [value for value in iter_sensitive_values(params, (), is_sensitive=True) if len(value) > 3]
            trace = self._secrets.mask_text("".join(traceback.format_exception(error)), [*sensitive_values, *values])
            log.warning("tool raised", tool=self.spec.tool_id, traceback=trace)
            refusals = getattr(self._runner, "refusals", ())
            reach_error = classify_exception(error, is_write=self._is_write, refusals=refusals)
        # Mask before truncating, or a prefix of a secret could remain.
        reach_error.message = mask_text(reach_error.message)[:MAX_MESSAGE_CHARS]
        reach_error.args = (reach_error.message,)
        if isinstance(reach_error, ToolError) and reach_error.fields:
            fields = reach_error.fields.items()
            reach_error.fields = {mask_text(name): mask_text(fault)[:MAX_MESSAGE_CHARS] for name, fault in fields}
        return reach_error
