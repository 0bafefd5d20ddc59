"""Prometheus metrics and OpenTelemetry spans."""

import http.server
import threading

import openai
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.server import (
    CHAT,
    chat,
    events,
    metric,
    serving,
    step,
)


def test_metrics_count_steps_first_tokens_and_restarts(talking):
    names = (
        "stage_batch_size_count",
        "stage_step_seconds_count",
        "stage_restarts_total",
        "stage_time_to_first_token_seconds_count",
    )
    before = [metric(talking, name, stage="f") for name in names]
    list(chat(talking, "one two three", stream=True))
    with pytest.raises(openai.APIStatusError):
        chat(talking, "die")
    after = [metric(talking, name, stage="f") for name in names]
    assert [b - a for a, b in zip(before, after, strict=True)] == [4, 4, 1, 1]
    assert metric(talking, "requests_total", route=CHAT, outcome="StageDied") >= 1
    assert metric(talking, "http_responses_total", route=CHAT, status="503") >= 1


def test_spans_of_the_request_and_each_stage_join_the_callers_trace():
    spans = []

    class Collector(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            data = self.rfile.read(int(self.headers["content-length"]))
            for resource in ExportTraceServiceRequest.FromString(data).resource_spans:
                spans.extend(span for scope in resource.scope_spans for span in scope.spans)
            self.send_response(200)
            self.end_headers()

    stages = {"a": step("rewrite"), "b": step("talk", inputs={"prompt": "a.value"})}
    stages = {name: stage | {"inline": True} for name, stage in stages.items()}
    with http.server.HTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=[0.01], daemon=True).start()
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{collector.server_port}"}
        with serving({"stages": stages}, "--otel", env=env) as server:
            for trace, idea in (("1", "sea"), ("2", "raise")):
                parent = {"traceparent": f"00-{trace * 32}-{'3' * 16}-01", "x-request-id": idea}
                body = {"inputs": {"idea": idea}, "stream": True}
                with server.http.stream(
                    "POST", "/v1/generate", json=body, headers=parent
                ) as answer:
                    list(events(answer))
        collector.shutdown()
    good, bad = ({s.name: s for s in spans if s.trace_id.hex() == n * 32} for n in "12")
    request = good["POST /v1/generate"]
    assert request.parent_span_id.hex() == "3" * 16
    attributes = {each.key: each.value for each in request.attributes}
    assert (
        attributes["http.request.header.x-request-id"].array_value.values[0].string_value == "sea"
    )
    assert good["a"].parent_span_id == good["b"].parent_span_id == request.span_id
    times = [getattr(good[s], f"{edge}_time_unix_nano") for s in "ab" for edge in ("start", "end")]
    times = [request.start_time_unix_nano, *times, request.end_time_unix_nano]
    assert times == sorted(times)
    assert [each.name for each in good["b"].events] == ["first token"]
    failed = {name for name, span in (*good.items(), *bad.items()) if span.status.code == 2}
    assert failed == {"POST /v1/generate", "b"} and not request.status.code
