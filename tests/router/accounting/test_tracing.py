from aiohttp import web
from aiohttp.test_utils import TestServer
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.mocks import MockWorker, chat, gateway, usage

TRACE, CLIENT_SPAN = "ab" * 16, "cd" * 8


async def test_a_request_is_a_span_between_its_client_and_its_worker():
    async def collect(request):
        exports.append(await request.read())
        return web.Response(content_type="application/x-protobuf")

    exports, app = [], web.Application()
    app.router.add_post("/v1/traces", collect)
    async with TestServer(app) as collector, MockWorker() as worker:
        entry, worker.usage = {"url": worker.url, "labels": {"gpu": "h100"}}, usage(cached=64)
        async with gateway(entry, tracing={"endpoint": str(collector.make_url("/"))}) as front:
            for sampled, trace in ("01", TRACE), ("00", "ef" * 16):
                headers = {"traceparent": f"00-{trace}-{CLIENT_SPAN}-{sampled}"}
                await front.worker_for(chat("planted text"), headers=headers)
    [export] = exports
    [resource] = ExportTraceServiceRequest.FromString(export).resource_spans
    queue, work, whole = resource.scope_spans[0].spans
    assert [span.name for span in (queue, work, whole)] == [
        "queue",
        "worker",
        "POST /v1/chat/completions",
    ]
    assert (whole.trace_id.hex(), whole.parent_span_id.hex()) == (TRACE, CLIENT_SPAN)
    assert queue.parent_span_id == work.parent_span_id == whole.span_id
    assert worker.headers[0]["traceparent"] == f"00-{TRACE}-{whole.span_id.hex()}-01"
    attributes = {attribute.key: attribute.value for attribute in whole.attributes}
    assert attributes["prefixgate.cached_tokens"].int_value == 64
    assert attributes["prefixgate.label.gpu"].string_value == "h100"
    assert b"planted" not in export
