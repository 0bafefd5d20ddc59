"""OpenTelemetry spans, made from a request's timings. Needs the `otel` extra."""

import time
from collections.abc import Mapping

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context

from ..orchestrator.observe.timings import ObservedRequest
from ..orchestrator.results import Outcome
from ..transport.errors import OmniError


class Tracing:
    """Exports spans by OTLP. The usual OTEL_* variables say where they go, and how many do.

    The provider sends the remaining spans when the process exits.
    """

    def __init__(self) -> None:
        named = Resource.create({SERVICE_NAME: "omnistage"})
        provider = TracerProvider(resource=named.merge(OTELResourceDetector().detect()))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._tracer = provider.get_tracer("omnistage")

    def begin(self, route: str, headers: Mapping[str, str], user: str | None, id: str) -> Span:
        """Start a request's span, under the caller's `traceparent` if it sent one."""
        request = self._tracer.start_span(f"POST {route}", extract(headers), SpanKind.SERVER)
        request.set_attribute("http.route", route)
        request.set_attribute("http.request.header.x-request-id", [id])
        if user:
            request.set_attribute("user.id", user[:256])
        return request

    def end(self, request: Span, run: ObservedRequest, outcome: Outcome) -> None:
        """End a request's span, and add a child for each stage."""
        seconds, now = run.seconds, time.time_ns()
        began = now - int(seconds * 1e9)
        failure = outcome if isinstance(outcome, OmniError) else None
        request.set_attribute("omnistage.request_id", run.id)
        for stage, timing in run.stats.items():
            start = began + int(timing.began_s * 1e9)
            span = self._tracer.start_span(stage, set_span_in_context(request), start_time=start)
            if run.has_run(stage):
                for name in ("queue_s", "run_s", "largest_batch"):
                    span.set_attribute(f"omnistage.{name}", getattr(timing, name))
            if usage := run.usage.get(stage):
                span.set_attribute("gen_ai.usage.input_tokens", usage.prompt_tokens)
                span.set_attribute("gen_ai.usage.output_tokens", usage.completion_tokens)
            if timing.first_s is not None:
                span.add_event("first token", timestamp=began + int(timing.first_s * 1e9))
            ended = now if timing.ended_s is None else began + int(timing.ended_s * 1e9)
            ending = run.ends.get(stage)
            _end(span, ended, ending.error if ending else None if timing.calls else failure)
        _end(request, now, failure)


def _end(span: Span, at: int, error: OmniError | None) -> None:
    """End a span. An error's message may quote a prompt, so only its type is exported."""
    if error:
        span.set_status(StatusCode.ERROR)
        span.set_attribute("error.type", type(error).__name__)
    span.end(at)
