"""Execute one invocation: its attempts, its timeout, and the outcome of each kind of failure for a read or a write."""

import asyncio
import math
import time
import traceback
from collections.abc import Callable
from datetime import datetime
from functools import partial

import structlog

from reach.protocol.call import RETRY_DELAY_S, Invocation
from reach.protocol.result import (
    Outcome,
    SnapshotReport,
    build_expired_outcome,
    build_failed_outcome,
    build_rejected_outcome,
)
from reach_connector.auth.plugin import SIGN_DEADLINE
from reach_connector.context import CallContext
from reach_connector.errors import BackendTimeout, NotSent, OutcomeUnknown, Throttled, ToolError, UserNotAuthorized
from reach_connector.runtime import cursors
from reach_connector.runtime.guarded_service import GuardedService, estimate_busy_s
from reach_connector.runtime.outcomes import escape_surrogates
from reach_connector.runtime.result_cache import RecordingContext, get_cache_ttl_s

log = structlog.get_logger()
# Lets the adapter's own timeout expire first, since only the adapter knows whether the request was sent.
TIMEOUT_MARGIN_S = 0.1
STUCK_AFTER_S = 0.1
SIGN_TIMEOUT_FRACTION = 0.75
MAX_PAUSE_S = 30.0


def build_context(invocation: Invocation, context_class: type[CallContext] = CallContext) -> CallContext:
    call, target = invocation.call, invocation.target
    return context_class(
        reach_id=call.reach_id,
        id=call.id,
        agent=call.agent,
        session=call.session,
        user=call.user,
        identity=call.identity,
        purpose=call.purpose,
        as_of=datetime.fromisoformat(target.as_of) if target.as_of else None,
        timeout_s=target.timeout_s,
        traceparent=call.traceparent,
        tracestate=call.tracestate,
        is_probe=bool(call.debug) and call.sent_by is None,  # Only `connector verify` signs such a call.
    )


class InvocationExecutor:
    """Executes one invocation.

    `on_stuck` receives the outcome early if a timeout cannot stop the tool's thread, which keeps its slot.
    """

    def __init__(
        self, guarded_service: GuardedService, invocation: Invocation, on_stuck: Callable[[Outcome], None]
    ) -> None:
        self.invocation = invocation
        target = invocation.target
        self._spec = spec = guarded_service.specs.get(target.tool)
        # An invocation can predate a change to the tool, so this worker's own file must agree.
        self.is_repeatable = target.repeatable and (spec is None or spec.repeatable)
        self._cache_ttl_s = get_cache_ttl_s(spec, invocation.call, target) if spec else 0
        self.ctx = build_context(invocation, RecordingContext if self._cache_ttl_s else CallContext)
        self.ctx.files = guarded_service.files
        # Caching and paging need the payload's values.
        self.ctx.accepts_sliced_payload = not (self._cache_ttl_s or target.max_bytes or target.cursor)
        self.interruption: str | None = None
        self._guarded_service = guarded_service
        self._on_stuck = on_stuck
        self._target = target
        self._task: asyncio.Task[object] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._has_timed_out = False
        self._is_stuck = False
        self._may_have_applied = False
        self._started_at: float | None = None

    def interrupt(self, reason: str) -> None:
        """Cancel the execution. `reason` is "cancel", "drain" or "lost"; only the first interruption counts."""
        is_short_write = self._target.effect == "write" and not (self._spec and self._spec.job)
        if reason == "cancel" and is_short_write and self._started_at:
            return  # It was only submitted as a job, and interrupting it would leave its outcome unknown.
        if self.interruption is None:
            self.interruption = reason
            self.ctx.canceled = True
            if self._task:
                self._task.cancel()

    async def execute(self) -> Outcome:
        """Return the call's outcome once the tool's code has stopped. The caller must hold a slot."""
        structlog.contextvars.bind_contextvars(reach_id=self.invocation.call.reach_id)
        try:
            return await self._execute_with_cache()
        except Exception as error:  # Otherwise the call would hold its lease, or its offset, with no outcome.
            trace = self._guarded_service.service.secrets.mask_text("".join(traceback.format_tb(error.__traceback__)))
            log.error("unhandled error in a call", error=type(error).__name__, traceback=trace)
            message = f"The worker raised {type(error).__name__} while it handled the tool's result or error."
            return self._build_unanswered_outcome(OutcomeUnknown(message, code="worker_error"))

    async def _execute_with_cache(self) -> Outcome:
        guarded_service, call, target = self._guarded_service, self.invocation.call, self._target
        try:
            self.ctx.position = cursors.read_position(guarded_service.key, call, target)
        except ToolError as error:
            return self._finalize_outcome(build_rejected_outcome("invalid", error.code, error.message))
        uses_cache = self._cache_ttl_s and not self.ctx.position
        # A cached result must not outlast the grant with which it was read.
        may_reuse = uses_cache and not guarded_service.user_tokens.lacks_token(target.tool, call.agent, call.identity)
        execute = guarded_service.cache.get(call, target) if may_reuse else None
        if execute is None:
            self._task = task = asyncio.current_task()
            assert task
            try:
                execute = await self._run_attempts()
            except asyncio.CancelledError:
                if self.interruption is None:
                    raise
            finally:
                self._task = None
            if self.interruption:
                task.uncancel()
            if execute is None or (self.interruption and execute.status != "ok"):
                execute = self._build_interrupted_outcome()
            if not call.debug and execute.status != "denied":
                guarded_service.error_window.record_call(ok=execute.status in ("ok", "canceled"))
            if uses_cache and isinstance(self.ctx, RecordingContext):
                guarded_service.cache.put(call, target, execute, self._cache_ttl_s, self.ctx.accessed_names)
        return self._finalize_outcome(execute)

    def _finalize_outcome(self, execute: Outcome) -> Outcome:
        """Apply pagination to `outcome`, and add its timings and snapshot report."""
        target, now = self._target, time.time()
        if execute.status == "ok" and (target.max_bytes or target.cursor or execute.cursor):
            try:
                execute = cursors.select_page(execute, self._guarded_service.key, self.invocation.call, target)
            except ToolError as error:
                execute = build_failed_outcome("invalid", error.code, error.message)
        started_at = self._started_at or now
        execute.__dict__["timings"] = self.invocation.call.compute_timings(started_at, now - started_at)
        if target.as_of or target.recheck or target.unchecked:
            unchecked = [target.tool] if target.unchecked else None
            execute.snapshot = SnapshotReport(time=target.as_of, recheck=target.recheck, unchecked=unchecked)
        return execute

    def _build_interrupted_outcome(self) -> Outcome:
        if self._started_at is None:
            return build_rejected_outcome(
                "canceled" if self.interruption == "cancel" else "unavailable",
                "stopped",
                "The call was stopped before it started.",
            )
        if self.interruption == "cancel":
            return build_failed_outcome("canceled", "canceled", "The job was canceled while it ran.")
        return self._build_unanswered_outcome(
            OutcomeUnknown("The worker was stopped while the call ran.", code="worker_stopped")
        )

    def _build_unanswered_outcome(self, error: OutcomeUnknown) -> Outcome:
        if self._target.effect == "write":
            advice = "The write may have happened. Do not repeat it; ask for this id again later."
            return build_failed_outcome("unknown", error.code, f"{error.message.removesuffix('.')}. {advice}")
        status = "timeout" if isinstance(error, BackendTimeout) else "failed"
        return build_failed_outcome(status, error.code, error.message, retryable=error.retryable)  # type: ignore[arg-type]

    async def _run_attempts(self) -> Outcome | None:
        """Attempt the call until it succeeds or may not be retried. Return None if interrupted between attempts."""
        guarded_service, target = self._guarded_service, self._target
        breaker = guarded_service.breakers[target.tool]
        if not (target.job or breaker.admit_call()):  # A job passed the breaker before its claim.
            message = f"The backend of {target.tool} is not answering. Try again shortly."
            return build_rejected_outcome(
                "unavailable", "circuit_open", message, retry_after_s=math.ceil(breaker.retry_after_s)
            )
        last_error: Exception | None = None
        busy_s = 0.0
        for _ in range(target.retries + 1 if self.is_repeatable else 1):
            if self.interruption:
                return None
            if (paused_s := guarded_service.rate_limiter.paused_s) and not self._can_wait(paused_s):
                last_error = Throttled("The backend is rate-limiting requests.", paused_s)
                break
            if last_error and not paused_s:
                await asyncio.sleep(RETRY_DELAY_S)
            if isinstance(last_error, BackendTimeout) and not await self._acquire_retry_slot():
                break
            await guarded_service.rate_limiter.acquire()
            if self._started_at is None and not target.job and time.time() > self.invocation.call.deadline:
                return build_expired_outcome()  # A low rate limit can delay a call that holds a slot past its deadline.
            sent_at = time.monotonic()
            try:
                execute = await self._run_attempt()
            except Throttled as error:
                guarded_service.rate_limiter.pause(error.retry_after_s)
                last_error = error
            except (NotSent, OutcomeUnknown) as error:
                last_error = error
                self._may_have_applied |= isinstance(error, OutcomeUnknown)
                if self._is_stuck or not error.retryable:
                    break
                if isinstance(error, BackendTimeout):
                    # A gateway's timeout can be shorter than the tool's.
                    waited_s = min(time.monotonic() - sent_at, target.timeout_s or 0)
                    busy_s = estimate_busy_s(waited_s)
                    guarded_service.reserve_slot(waited_s)
            except ToolError as error:
                last_error = error
                break
            else:
                breaker.record_success()
                return execute
        assert isinstance(last_error, ToolError | OutcomeUnknown)
        if isinstance(last_error, NotSent | OutcomeUnknown) and not isinstance(last_error, Throttled):
            breaker.record_failure(busy_s, was_answered=not last_error.retryable)
        elif not isinstance(last_error, UserNotAuthorized):
            breaker.record_success()
        last_error.message = escape_surrogates(last_error.message)
        return self._build_failed_outcome(last_error)

    async def _acquire_retry_slot(self) -> bool:
        """Acquire a slot for a retry, since the timed-out attempt still occupies one.

        Return False if a read gets none within the retry pause.
        """
        slots, target = self._guarded_service.slots, self._target
        if slots.in_use <= slots.limit:
            return True
        try:
            async with asyncio.timeout(None if target.job or target.effect == "write" else RETRY_DELAY_S):
                await slots.reacquire()
        except TimeoutError:
            return False
        return True

    def _can_wait(self, duration_s: float) -> bool:
        return bool(self._target.job) or duration_s < min(self.invocation.call.deadline - time.time(), MAX_PAUSE_S)

    def _build_failed_outcome(self, error: ToolError | OutcomeUnknown) -> Outcome:
        if isinstance(error, OutcomeUnknown):
            return self._build_unanswered_outcome(error)
        if self._may_have_applied and self._target.effect == "write":
            return self._build_unanswered_outcome(
                OutcomeUnknown(f"An earlier attempt got no reply, and a later one failed: {error.message}")
            )
        if isinstance(error, UserNotAuthorized):
            return build_rejected_outcome("denied", error.code, error.message, url=error.url)
        if isinstance(error, Throttled):
            return build_rejected_outcome("rate_limited", error.code, error.message, retry_after_s=error.retry_after_s)
        execute = build_failed_outcome("failed", error.code, error.message, retryable=error.retryable)
        if execute.error and error.fields:
            execute.error.fields = error.fields
        if isinstance(error, NotSent) and not self._may_have_applied:
            execute.started = False
        return execute

    async def _run_attempt(self) -> Outcome:
        target = self._target
        self._started_at = self._started_at or time.time()
        self._has_timed_out = self.ctx.canceled = False
        SIGN_DEADLINE.set(target.timeout_s and time.monotonic() + SIGN_TIMEOUT_FRACTION * target.timeout_s)
        if target.timeout_s:
            self._timer = asyncio.get_running_loop().call_later(
                target.timeout_s + TIMEOUT_MARGIN_S, self._handle_timeout
            )
        service, user_tokens = self._guarded_service.service, self._guarded_service.user_tokens
        try:
            if not user_tokens.is_per_user(target.tool):
                return await service.call(target.tool, target.params, self.ctx)
            call_tool = partial(service.call, target.tool, target.params, self.ctx)
            return await user_tokens.run_as_user(target.tool, self.ctx, SIGN_DEADLINE.get(), call_tool)
        except (asyncio.CancelledError, ToolError) as error:
            # A sync tool that notices its timeout raises an error of its own, which says nothing of the backend.
            if self._has_timed_out:
                raise self._build_timeout_error() from None
            if isinstance(error, asyncio.CancelledError) and self._task and not self._task.cancelling():
                raise OutcomeUnknown("The tool cancelled itself.") from None
            raise
        finally:
            if self._timer:
                self._timer.cancel()
            if self._has_timed_out and self._task:
                self._task.uncancel()

    def _build_timeout_error(self) -> BackendTimeout:
        return BackendTimeout(f"{self._target.tool} gave no answer within {self._target.timeout_s:g} s.")

    def _handle_timeout(self) -> None:
        assert self._task
        self._has_timed_out = True
        self._task.cancel()
        self._timer = asyncio.get_running_loop().call_later(STUCK_AFTER_S, self._report_stuck)

    def _report_stuck(self) -> None:
        self._is_stuck = True
        self._on_stuck(self._finalize_outcome(self._build_unanswered_outcome(self._build_timeout_error())))
