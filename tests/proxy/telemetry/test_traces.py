"""OpenTelemetry: what a local OTLP receiver gets."""

import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as service

from tests.support.harness import PROMPT, STREAM
from tests.support.streams import dies
from tests.support.traffic import PARENT, sent


@contextmanager
def over_grpc(take):
    class Receiver(service.TraceServiceServicer):
        def Export(self, request, context):
            take(request)
            return messages.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    service.add_TraceServiceServicer_to_server(Receiver(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"grpc://127.0.0.1:{port}"
    server.stop(0).wait()


@contextmanager
def over_http(take):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            take(messages.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"
        server.shutdown()


def tree(spans, parent):
    children = sorted(
        (s for s in spans if s.parent_span_id == parent), key=lambda s: s.start_time_unix_nano
    )
    return [(span.name, *tree(spans, span.span_id)) for span in children]


def attributes(span):
    return {
        each.key: getattr(each.value, each.value.WhichOneof("value")) for each in span.attributes
    }


@pytest.mark.parametrize("receiver", [over_grpc, over_http])
async def test_one_trace_with_a_span_for_each_attempt_and_leg(start, receiver, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    spans = []

    def take(request):
        spans.extend(
            s for r in request.resource_spans for scope in r.scope_spans for s in scope.spans
        )

    with receiver(take) as endpoint:
        fleet = await start(generation=2, otlp_config={"otlp_traces_endpoint": endpoint})
        fleet.check_after = False
        dies(fleet.d, 2)
        headers = {"traceparent": PARENT, "x-request-id": "job-7"}
        (await fleet.post(PROMPT | STREAM, headers=headers)).ok()
        (await fleet.post(PROMPT)).ok()
        await fleet.proxy.close()

    _, trace_id, parent_id, _ = PARENT.split("-")
    attempt = ("attempt", ("context",), ("generation",))
    assert tree(spans, b"") == [("POST /v1/completions", ("queue",), attempt)]
    spans = [span for span in spans if span.trace_id.hex() == trace_id]
    assert tree(spans, bytes.fromhex(parent_id)) == [
        ("POST /v1/completions", ("queue",), attempt, attempt)
    ]

    legs = [span for span in spans if span.name in ("context", "generation")]
    named = {f"00-{trace_id}-{span.span_id.hex()}-01" for span in legs}
    assert {parent for parent in sent(fleet, "traceparent") if trace_id in parent} == named
    [failed] = [span for span in spans if span.status.code == span.status.STATUS_CODE_ERROR]
    assert (
        attributes(failed).items()
        >= {"disagg.worker": fleet.d.url, "disagg.outcome": "lost"}.items()
    )
    [root] = [span for span in spans if span.name.startswith("POST")]
    assert attributes(root)["disagg.request_id"] == "job-7"
    assert [event.name for event in root.events] == ["retry", "resume"]
    for span in spans:
        assert root.start_time_unix_nano <= span.start_time_unix_nano
        assert span.start_time_unix_nano <= span.end_time_unix_nano <= root.end_time_unix_nano
    assert PROMPT["prompt"] not in str(spans)


async def test_without_the_extra_it_says_so_and_serves(start, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "disagg_server.proxy.telemetry.spans", None)
    await start(otlp_config={"otlp_traces_endpoint": "grpc://127.0.0.1:1"})
    assert "pip install '.[otlp]'" in caplog.text


def test_when_off_nothing_of_it_is_imported():
    script = """
import sys
from disagg_server.common.config.load import parse_config
from disagg_server.proxy.run import ProxyApp
urls = {"urls": ["localhost:1"]}
ProxyApp(parse_config({"context_servers": urls, "generation_servers": urls}).config).make_server()
sys.exit(any(name.startswith(("opentelemetry.sdk", "grpc")) for name in sys.modules))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
