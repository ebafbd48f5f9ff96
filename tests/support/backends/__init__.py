"""Local backend servers, one for each protocol, that implement the same stock service."""

from collections import Counter
from dataclasses import dataclass, field

SLOW_RESPONSE_S = 0.6


class RejectedError(Exception):
    pass


class CrashError(Exception):
    pass


class FailedAfterCommitError(Exception):
    """The handler failed after its commit. The argument names the protocol's error to send."""


class StockService:
    """The SKU prefix selects the behavior: `refuse`, `slow`, or (first call only) `crash` and `commit:SIGNAL:`."""

    def __init__(self):
        self.call_counts = Counter()

    def lookup(self, sku, headers):
        headers = {name.lower(): value for name, value in headers.items()}
        self.call_counts[sku] += 1
        if sku.startswith("refuse"):
            raise RejectedError("No such product")
        if sku.startswith("crash") and self.call_counts[sku] == 1:
            raise CrashError("Disk on fire")
        if sku.startswith("commit:") and self.call_counts[sku] == 1:
            raise FailedAfterCommitError(sku.split(":")[1])
        reply = {"sku": sku, "available": 0, "cost": 7, "seen": self.call_counts[sku]}
        names = {"key": "idempotency-key", "trace": "traceparent", "login": "authorization"}
        return reply | {key: headers.get(name) or "" for key, name in names.items()}


@dataclass
class BackendConfig:
    address: str
    keys: dict
    """The manifest keys of a tool that calls `lookup`."""
    unreachable_keys: dict = field(default_factory=dict)
    accepts_token: bool = True
    ambiguous_signals: tuple = ()
    """The errors that this protocol can return after a commit, which prove neither success nor rejection."""
