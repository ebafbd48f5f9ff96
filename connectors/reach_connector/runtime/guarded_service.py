"""The state that all the calls of one worker share."""

from collections import defaultdict

from reach_connector.files import FileStore
from reach_connector.runtime.circuit_breaker import CircuitBreaker
from reach_connector.runtime.limits import ErrorRateWindow, FairSemaphore, RateLimiter
from reach_connector.runtime.payload_store import PayloadStore
from reach_connector.runtime.result_cache import ResultCache
from reach_connector.runtime.user_tokens import UserTokenService
from reach_connector.service.service import Service


def estimate_busy_s(timeout_s: float) -> float:
    """Return how long a backend may keep processing a request after `timeout_s`. Few abort on a disconnect."""
    return max(min(4 * timeout_s, 30), timeout_s, 5)


class GuardedService:
    """A service, and the limits, circuit breakers and cache that all its calls share."""

    def __init__(
        self, service: Service, key: str, files: FileStore, payloads: PayloadStore, user_tokens: UserTokenService
    ) -> None:
        self.service = service
        self.key = key
        self.files = files
        self.payloads = payloads
        self.user_tokens = user_tokens
        self.specs = {tool.tool_id: tool for tool in service.spec.tools}
        self.slots = FairSemaphore()
        self.rate_limiter = RateLimiter()
        self.breakers: defaultdict[str, CircuitBreaker] = defaultdict(CircuitBreaker)
        self.cache = ResultCache()
        self.error_window = ErrorRateWindow()

    def reserve_slot(self, timeout_s: float) -> None:
        """Count a request that timed out after `timeout_s` against the limit while the backend may still process it."""
        self.slots.reserve_slot(estimate_busy_s(timeout_s))
