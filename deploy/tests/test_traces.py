"""A collector, built on OpenTelemetry's own messages, receives the spans of several processes."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from support import Client, counting, free_port, until

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, _):
        def plain(attributes):
            return {pair.key: getattr(pair.value, pair.value.WhichOneof("value")) for pair in attributes}

        for batch in request.resource_spans:
            for span in (span for scope in batch.scope_spans for span in scope.spans):
                ids = {"trace": span.trace_id.hex(), "id": span.span_id.hex(), "parent": span.parent_span_id.hex()}
                attributes = plain([*batch.resource.attributes, *span.attributes])
                self.spans.append(SimpleNamespace(**ids, name=span.name, attributes=attributes, whole=span))
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture
def collector():
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(2))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, server)
    collector.url = f"http://127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    yield collector
    server.stop(0)


def test_a_trace_continues_the_clients_and_follows_the_request_through_every_stage(processes, collector):
    coordinator = processes.skein("serve", "--stages=2", f"--otlp-endpoint={collector.url}")
    join = ["worker", f"--coordinator={coordinator.address}"]
    workers = [processes.skein(*join, OTEL_EXPORTER_OTLP_ENDPOINT=collector.url) for _ in range(2)]
    client, (question, _) = Client(f"http://{coordinator.address}"), counting(20)
    client.ask(question, {"traceparent": f"00-{'1' * 32}-{CALLER}-00"}).read()
    response = client.ask(question, {"traceparent": f"00-{TRACE}-{CALLER}-01"})
    assert response.status == 200 and response.read()

    # Each sends its last spans as it exits.
    for process in [*workers, coordinator]:
        process.terminate()
        assert process.wait() == 0
    spans = {span.id: span for span in collector.spans}
    assert {span.trace for span in spans.values()} == {TRACE}, "a request that its client did not sample was traced"
    assert {span.attributes["process.pid"] for span in spans.values()} == {
        process.pid for process in [coordinator, *workers]
    }

    [call] = [span for span in spans.values() if span.parent == CALLER]
    [sequence] = [span for span in spans.values() if span.parent == call.id]
    steps = [span for span in spans.values() if span.parent == sequence.id]
    assert len(steps) == len(spans) - 2
    assert call.name == "POST /v1/chat/completions"
    assert call.attributes["skein.request.id"] == response.headers["x-request-id"]
    assert sequence.attributes["skein.generated_tokens"] > 64

    first, last = (
        [span for span in steps if span.name.startswith("layers 0..") == is_first] for is_first in [True, False]
    )
    assert 8 < len(first) == len(last) < 20
    for before, after in zip(first, last):
        assert before.attributes["skein.step.number"] == after.attributes["skein.step.number"]
        assert sequence.whole.start_time_unix_nano < before.whole.end_time_unix_nano < after.whole.end_time_unix_nano
    assert not any(question in str(span.whole) for span in spans.values())


def test_a_collector_that_is_down_costs_one_warning_and_no_request(processes):
    nobody = f"--otlp-endpoint=http://127.0.0.1:{free_port()}"
    server = processes.skein("serve", "--workers=1", nobody, OTEL_BSP_SCHEDULE_DELAY="50")
    client, (question, answer) = Client(f"http://{server.address}"), counting(5)
    assert client.chat(question) == answer
    until("it warns", lambda: "traces are being lost" in server.log())
    assert client.chat(question) == answer
    server.terminate()
    assert server.wait() == 0 and server.log().count("traces are being lost") == 1
