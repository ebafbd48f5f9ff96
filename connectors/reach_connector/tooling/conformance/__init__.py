"""`reach connector verify`: check that a running connector, in any language, conforms to the worker protocol."""

from reach_connector.tooling.conformance.suite import ConformanceResult, verify_connector

__all__ = ["ConformanceResult", "verify_connector"]
