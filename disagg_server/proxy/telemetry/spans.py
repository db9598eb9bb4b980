"""A request as OpenTelemetry spans: its queue, and each attempt with its legs."""

import asyncio
import os
import time
from typing import Any

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from disagg_server import __version__
from disagg_server.common.core.errors import Headers
from disagg_server.proxy.telemetry.record import CANCELLED, OK, LegRecord, RequestRecord

_W3C = TraceContextTextMapPropagator()
_FLUSH_SECONDS = 3


class Tracer:
    """Starts a trace for each request, and exports the spans over OTLP."""

    def __init__(self, endpoint: str) -> None:
        name = os.environ.get("OTEL_SERVICE_NAME", "disagg-server")
        resource = Resource.create({"service.name": name, "service.version": __version__})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("disagg_server")

    def start(self, path: str, record: RequestRecord) -> "_Trace":
        return _Trace(self._tracer, path, record)

    async def close(self) -> None:
        await asyncio.to_thread(self._provider.shutdown)


def _exporter(endpoint: str) -> SpanExporter:
    """The exporter for this endpoint. As in TensorRT-LLM, gRPC is the default."""
    guess = "http/protobuf" if endpoint.rstrip("/").endswith("/v1/traces") else "grpc"
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", guess)
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        secure = endpoint.startswith("https://")
        bare = endpoint.removeprefix("grpc://")
        return over_grpc.OTLPSpanExporter(bare, insecure=not secure, timeout=_FLUSH_SECONDS)
    from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

    return over_http.OTLPSpanExporter(endpoint, timeout=_FLUSH_SECONDS)


class _Trace:
    """One request's spans. A leg's span opens early, since its worker needs the span id."""

    def __init__(self, tracer: trace.Tracer, path: str, record: RequestRecord) -> None:
        self._tracer = tracer
        self._epoch = time.time() - time.monotonic()
        parent = _W3C.extract({name.decode(): text.decode() for name, text in record.passed_on})
        started = self._stamp(record.arrived_at)
        self._root = tracer.start_span(f"POST {path}", parent, SpanKind.SERVER, start_time=started)
        self._attempts: dict[int, Span] = {}
        self._legs: list[tuple[LegRecord, Span]] = []

    def leg(self, leg: LegRecord) -> Headers:
        if leg.attempt not in self._attempts:
            self._attempts[leg.attempt] = self._child(self._root, "attempt", leg.waited_at)
        span = self._child(self._attempts[leg.attempt], leg.role, leg.started_at, SpanKind.CLIENT)
        self._legs.append((leg, span))
        headers: dict[str, str] = {}
        _W3C.inject(headers, trace.set_span_in_context(span))
        return tuple((name.encode(), text.encode()) for name, text in headers.items())

    def close(self, record: RequestRecord) -> None:
        root, ends = self._root, dict[int, float]()
        if record.legs:
            self._child(root, "queue", record.arrived_at).end(
                self._stamp(record.legs[0].started_at)
            )
        for leg, span in self._legs:
            ended_at = leg.ended_at or record.ended_at
            ends[leg.attempt] = max(ends.get(leg.attempt, 0), ended_at)
            self._end_leg(leg, span, ended_at)
        for number, span in self._attempts.items():
            span.set_attribute("disagg.attempt", number)
            span.end(self._stamp(ends[number]))
        for note in record.notes:
            root.add_event(note.kind, {"disagg.role": note.role, "disagg.reason": str(note.reason)})
        _describe(
            root,
            {
                "disagg.request_id": record.id.decode(),
                "disagg.stream": record.stream,
                "http.response.status_code": record.status,
                "error.type": record.code,
                "gen_ai.usage.output_tokens": record.output_tokens,
            },
        )
        if record.status >= 500:
            root.set_status(StatusCode.ERROR)
        root.end(self._stamp(record.ended_at))

    def _end_leg(self, leg: LegRecord, span: Span, ended_at: float) -> None:
        _describe(
            span,
            {
                "disagg.worker": leg.worker,
                "disagg.outcome": str(leg.outcome),
                "disagg.worker_load": leg.load,
                "disagg.predicted_cached_tokens": leg.predicted,
                "disagg.cached_tokens": leg.cached_tokens,
                "gen_ai.usage.input_tokens": leg.prompt_tokens,
            },
        )
        if leg.first_output_at:
            span.add_event("first_token", timestamp=self._stamp(leg.first_output_at))
        if leg.outcome not in (OK, CANCELLED):
            span.set_status(StatusCode.ERROR, str(leg.outcome))
        span.end(self._stamp(ended_at))

    def _child(
        self, parent: Span, name: str, at: float, kind: SpanKind = SpanKind.INTERNAL
    ) -> Span:
        context = trace.set_span_in_context(parent)
        return self._tracer.start_span(name, context, kind, start_time=self._stamp(at))

    def _stamp(self, monotonic: float) -> int:
        return int((self._epoch + monotonic) * 1e9)


def _describe(span: Span, attributes: dict[str, Any]) -> None:
    span.set_attributes({name: item for name, item in attributes.items() if item is not None})
