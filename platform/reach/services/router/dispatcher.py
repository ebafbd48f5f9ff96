"""Publishes the router's output for each intent, and acknowledges the intent's record once Kafka has that output.

The router sends a rejection directly only for reads and text. Other rejections go to the coordinator, because a
redelivery may be decided differently and only the ledger can make the first outcome final.
"""

import time
from typing import Any

from reach.domain.catalog.principal_keys import PrincipalKeys
from reach.domain.catalog.state import Catalog
from reach.domain.decision.intent_verification import UnverifiableRecordError, VerifiedIntent
from reach.domain.decision.verdict import Verdict
from reach.kafka.consumer import ConsumeLoop
from reach.kafka.offsets import ConsumedRecord
from reach.protocol import limits
from reach.protocol.call import Call, Command
from reach.protocol.intent import Intent
from reach.protocol.messages import Message, MessageSigner
from reach.protocol.result import Outcome, build_expired_outcome, build_rejected_outcome
from reach.runtime.tracing import is_tracing, start_span
from reach.storage.rate_limiter import RateLimiter

RECORD_HEADER_BYTES = 8192

ConsumedIntent = VerifiedIntent[ConsumedRecord]
DecidedIntent = tuple[ConsumedIntent, Verdict]


class Dispatcher:
    def __init__(
        self,
        loop: ConsumeLoop,
        catalog: Catalog,
        signer: MessageSigner,
        principal_keys: PrincipalKeys,
        rate_limiter: RateLimiter,
    ) -> None:
        self._loop = loop
        self._catalog = catalog
        self._signer = signer
        self._principal_keys = principal_keys
        self._rate_limiter = rate_limiter

    def send_dead_letter(self, record: ConsumedRecord, error: UnverifiableRecordError) -> None:
        self._loop.publish_dead_letter(record, error.code, error.message)

    def forward_undecided(self, verified: ConsumedIntent) -> None:
        """Send the coordinator the rejection of a malformed intent, or a `get`, `cancel` or `feedback` command."""
        if intent := verified.intent:
            kind: Any = "get" if intent.get else "cancel" if intent.cancel else "feedback"
            command = Command(kind=kind, call=verified.call)
        else:
            command = Command(kind="refuse", call=verified.call, outcome=verified.rejection)
        self._send_command(verified, self._signer.sign_command(command))

    async def dispatch_verdicts(self, decided: list[DecidedIntent], now: float) -> None:
        """Apply deadlines and rate limits, then publish an invocation, a command or a rejection for each intent."""
        for verified, verdict in decided:
            if now > verified.call.deadline and not verdict.rejection:
                verdict.rejection = build_expired_outcome()
        rate_rejections = await self._rate_limiter.acquire_permits(
            [(verified.call.agent, () if verdict.rejection else verdict.rate_rules) for verified, verdict in decided]
        )
        for (verified, verdict), rate_rejection in zip(decided, rate_rejections, strict=True):
            verdict.rejection = verdict.rejection or rate_rejection
            self._record_decision(verified, verdict)
            if verdict.rejection:
                self._send_rejection(verified, verdict)
            else:
                self._send_command(verified, self._build_dispatch_message(verified, verdict, now))

    def _record_decision(self, verified: ConsumedIntent, verdict: Verdict) -> None:
        """Copy the decision and the sensitive field names to the call, for the ledger and the trace."""
        call, intent, tool_version = verified.call, verified.intent, verdict.tool_version
        assert intent
        call.decision = verdict.decision
        call.tool = tool_version.spec.tool_id if tool_version else intent.tool
        if tool_version and not (verdict.rejection and verdict.rejection.status == "denied"):
            call.version = tool_version.spec.version
        if sensitive_names := self._collect_sensitive_names(intent, verdict):
            call.sensitive = sorted(sensitive_names)
        if is_tracing():
            status = verdict.rejection.status if verdict.rejection else "allowed"
            attributes = {"reach.id": call.reach_id, "reach.tool": call.tool or "", "reach.verdict": status}
            with start_span(
                "route", call.traceparent, attributes, call.routed_at, tracestate=call.tracestate
            ) as traceparent:
                call.traceparent = traceparent

    def _collect_sensitive_names(self, intent: Intent, verdict: Verdict) -> set[str]:
        """Return the sensitive field names of every tool for which the parameters of `intent` may have been meant."""
        chosen = verdict.tool_version
        names = set(chosen.spec.sensitive if chosen else ())
        tool_ids = []
        if intent.tool and not (chosen and chosen.spec.tool_id == intent.tool):
            tool_ids.append(intent.tool)  # A purpose may delegate to a tool with fewer sensitive fields.
        if not verdict.target:
            tool_ids += [step.tool for step in (verdict.plan.steps if verdict.plan else intent.steps or ())]
            tool_ids += [candidate["tool_id"] for candidate in verdict.decision.candidates or ()]
        for tool_id in tool_ids:
            for tool_version in self._catalog.tool_versions.get(tool_id, ()):
                names.update(tool_version.spec.sensitive)
        return names

    def _build_dispatch_message(self, verified: ConsumedIntent, verdict: Verdict, now: float) -> Message:
        call, target = verified.call, verdict.target
        assert verified.intent and call.other_fields is not None
        if target and target.params is verified.intent.params:
            call.other_fields.pop("params", None)
        elif target and target.params:
            call.other_fields.setdefault("params", {})
        if target and not (target.job or verdict.approval):
            return self._principal_keys.sign_invocation(call, target, now, claim=target.effect == "write")
        not_before = verified.intent.not_before
        return self._signer.sign_command(
            Command(
                kind="admit",
                call=call,
                target=target,
                plan=verdict.plan,
                approval=verdict.approval,
                not_before=not_before.timestamp() if not_before else None,
            )
        )

    def _send_rejection(self, verified: ConsumedIntent, verdict: Verdict) -> None:
        intent, outcome = verified.intent, verdict.rejection
        assert intent and outcome
        spec = verdict.tool_version and verdict.tool_version.spec
        is_read_or_text = spec.effect == "read" and not (spec.job or spec.plan) if spec else not intent.tool
        if is_read_or_text and not (intent.steps or intent.background or intent.not_before):
            self.send_result(verified, outcome)
        else:
            command = Command(kind="refuse", call=verified.call, outcome=outcome)
            self._send_command(verified, self._signer.sign_command(command))

    def _send_command(self, verified: ConsumedIntent, message: Message) -> None:
        """Publish a command or an invocation; or, if Kafka would reject it as too large, a rejection."""
        if _is_oversized(message):
            outcome = _reject_oversized(verified.call)
            message = self._signer.sign_command(Command(kind="refuse", call=verified.call, outcome=outcome))
        self._loop.publish_and_acknowledge(verified.record, [message])

    def send_result(self, verified: ConsumedIntent, outcome: Outcome) -> None:
        """Publish `outcome` to the agent, and an `answered` command for the history."""
        call, signer = verified.call, self._signer
        result = call.build_result(outcome, timings=call.compute_timings(time.time()))
        answered_command = signer.sign_command(Command(kind="answered", call=call))
        messages = [signer.sign_result(call, result), answered_command]
        if any(map(_is_oversized, messages)):
            self.send_result(verified, _reject_oversized(call))
        else:
            self._loop.publish_and_acknowledge(verified.record, messages)


def _reject_oversized(call: Call) -> Outcome:
    """Drop the content of `call` so that its rejection fits. Re-encoding can enlarge it: `1e15` becomes 18 bytes."""
    call.other_fields = call.user = call.sensitive = None
    message = f"The intent or its answer, as Reach encodes it, is over the limit of {limits.RECORD_BYTES} bytes."
    return build_rejected_outcome("invalid", "too_large", message)


def _is_oversized(message: Message) -> bool:
    return len(message.value) > limits.RECORD_BYTES - RECORD_HEADER_BYTES
