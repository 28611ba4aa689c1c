"""OpenTelemetry spans for inference calls. Nothing is imported unless an exporter is set."""

import os
import time
from importlib import import_module
from typing import Any

from serving.core.calls import Reply
from serving.errors import unusable
from serving.gateway import timing
from serving.gateway.net.exchange import Headers


def is_wanted() -> bool:
    def given(name: str) -> str:
        return os.environ.get(f"OTEL_{name}", "").strip().lower()

    if given("SDK_DISABLED") == "true" or given("TRACES_EXPORTER") not in ("", "otlp"):
        return False
    return any(
        map(given, ("TRACES_EXPORTER", "EXPORTER_OTLP_ENDPOINT", "EXPORTER_OTLP_TRACES_ENDPOINT"))
    )


class Tracer:
    def __init__(self) -> None:
        protocol = os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or os.environ.get(
            "OTEL_EXPORTER_OTLP_PROTOCOL"
        )
        transport = "grpc" if protocol == "grpc" else "http"
        try:
            otlp = import_module(f"opentelemetry.exporter.otlp.proto.{transport}.trace_exporter")
        except ImportError as error:
            raise unusable("Traces need: pip install 'tenserve[otel]'") from error
        from opentelemetry import trace
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        named = os.environ.get("OTEL_SERVICE_NAME") or "service.name" in os.environ.get(
            "OTEL_RESOURCE_ATTRIBUTES", ""
        )
        self._provider = TracerProvider(
            resource=Resource.create({} if named else {"service.name": "tenserve"})
        )
        self._provider.add_span_processor(BatchSpanProcessor(otlp.OTLPSpanExporter()))
        self._api, self._tracer = trace, self._provider.get_tracer("tenserve")
        self._propagator = TraceContextTextMapPropagator()

    def start(self, headers: Headers, name: str, started: float) -> tuple[Any, str]:
        """The call's span, and the `traceparent` for calls that it leads to."""
        keys = (key for key in (b"traceparent", b"tracestate") if key in headers)
        parent = self._propagator.extract({k.decode(): headers[k].decode("latin-1") for k in keys})
        began = time.time_ns() - round((time.monotonic() - started) * 1e9)
        span = self._tracer.start_span(name, parent, self._api.SpanKind.SERVER, start_time=began)
        carrier: dict[str, str] = {}
        self._propagator.inject(carrier, self._api.set_span_in_context(span))
        return span, carrier.get("traceparent", "")

    def end(self, span: Any, model: str, reply: Reply, total: float) -> None:
        """An error's text may quote a payload, so only its code is kept."""
        if span.is_recording():
            span.update_name(f"{span.name} {model}".strip())
            facts = {
                "model": model,
                "version": reply.version,
                "signature": reply.signature,
                "code": reply.code.name,
                "batch_rows": reply.batch_rows,
            }
            span.set_attributes({f"tenserve.{k}": v for k, v in facts.items() if v is not None})
            if reply.code:
                span.set_status(self._api.StatusCode.ERROR, reply.code.name)
            stages, inside = timing.stages(reply, total), self._api.set_span_in_context(span)
            at = span.start_time + round(stages.pop("transport") / 2 * 1e9)
            for name, seconds in stages.items() if reply.version is not None else ():
                stage = self._tracer.start_span(name, inside, start_time=at)
                stage.end(at := at + round(seconds * 1e9))
        span.end()

    def flush(self) -> None:
        self._provider.force_flush(3000)
