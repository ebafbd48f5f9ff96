"""OpenTelemetry spans, joined by `traceparent`. Until a tracer provider is set, they cost one check."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from reach.protocol.errors import InvalidInput
from reach.protocol.trace_context import build_trace_context

_PROPAGATOR = TraceContextTextMapPropagator()


def configure_span_export(default_service_name: str) -> None:
    """Export spans over OTLP/HTTP, if the standard OTEL variables name a collector. They can also name the service."""
    if is_tracing() or not {"OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"} & os.environ.keys():
        return
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ModuleNotFoundError:
        raise InvalidInput("OTEL_EXPORTER_OTLP_ENDPOINT is set, which needs the extra reach-bus[otel].") from None
    resource = Resource.create({"service.name": default_service_name}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    trace.set_tracer_provider(provider)


def is_tracing() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def read_trace_context(carrier: Mapping[str, Any]) -> dict[str, str]:
    """Return the valid `traceparent` and `tracestate` in `carrier`, such as a request's headers."""
    return build_trace_context(carrier.get("traceparent"), carrier.get("tracestate"))


def get_current_trace_context() -> dict[str, str]:
    carrier: dict[str, str] = {}
    _PROPAGATOR.inject(carrier)
    return carrier


def describe_tool_span(tool_id: str, call_id: str, reach_id: str) -> tuple[str, dict[str, str]]:
    """Return the name and attributes that OpenTelemetry's conventions give the span of a tool call."""
    return f"execute_tool {tool_id}", {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": tool_id,
        "gen_ai.tool.call.id": call_id,
        "reach.id": reach_id,
    }


def record_span_error(error_type: str) -> None:
    """Mark the current span as failed."""
    current_span = trace.get_current_span()
    current_span.set_attribute("error.type", error_type)
    current_span.set_status(trace.StatusCode.ERROR, error_type)


@contextmanager
def start_span(
    name: str,
    parent: str | None,
    attributes: dict[str, str],
    started_at: float | None = None,
    *,
    tracestate: str | None = None,
) -> Iterator[str]:
    """Start a child of the traceparent `parent`, or of the current span, and yield its traceparent.

    Only the type of an error is recorded, since its message may contain a user's data.
    """
    with trace.get_tracer("reach").start_as_current_span(
        name,
        _PROPAGATOR.extract(build_trace_context(parent, tracestate)) if parent else None,
        attributes=attributes,
        start_time=int(started_at * 1e9) if started_at else None,
        record_exception=False,
        set_status_on_exception=False,
    ):
        try:
            yield get_current_trace_context().get("traceparent", parent or "")
        except Exception as error:
            record_span_error(type(error).__name__)
            raise
