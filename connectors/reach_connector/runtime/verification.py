"""Verify and parse a signed invocation, whether it arrives from Kafka or from the hub."""

import structlog

from reach.protocol import keys
from reach.protocol.call import Invocation
from reach.protocol.errors import Malformed
from reach.protocol.worker import SignedInvocation

log = structlog.get_logger()


class InvocationVerifier:
    def __init__(self, key: str, topic: str) -> None:
        self._key = key
        self._topic = topic

    def verify_invocation(self, value: bytes, signature: bytes) -> Invocation:
        """Return the invocation in `value`.

        Raises Malformed with the code `bad_signature` unless `signature` is valid for this worker's key and topic, and
        with the code `bad_invocation` if `value` is not an invocation.
        """
        if not keys.verify_signature(keys.sign(self._key, self._topic, value), signature):
            raise Malformed("The invocation is not signed for this worker's key.", code="bad_signature")
        try:
            return Invocation.from_json(value)
        except Malformed:
            raise Malformed("The record is signed, but is not an invocation.", code="bad_invocation") from None

    def verify_ticket(self, ticket: SignedInvocation) -> Invocation | None:
        """Return the invocation in `ticket`, which the hub sent. Log the error and return None if it is invalid."""
        try:
            return self.verify_invocation(ticket.invocation.encode(), ticket.signature.encode())
        except Malformed as error:
            log.error("the hub sent an invalid invocation", error=error.message)
            return None
