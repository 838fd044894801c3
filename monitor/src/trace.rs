//! Spans, and the W3C `traceparent` that carries a trace from process to process. Without an exporter, they do nothing.

use std::collections::HashMap;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanBuilder, TraceContextExt};
use opentelemetry::{Context, global};
use opentelemetry_sdk::propagation::TraceContextPropagator;

/// The span ends when the last clone of its context is dropped.
pub fn start(span: SpanBuilder, parent: &Context) -> Context {
    parent.with_span(span.start_with_context(&global::tracer("skein"), parent))
}

/// The caller's span. A header that is missing or malformed gives none, so a new trace begins.
pub fn remote<'a>(header: impl Fn(&str) -> Option<&'a str>) -> Context {
    let present = |name: &str| Some((name.to_owned(), header(name)?.to_owned()));
    let headers: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(present).collect();
    TraceContextPropagator::new().extract_with_context(&Context::new(), &headers)
}

/// What makes another process's spans children of this one, if it is being recorded.
pub fn traceparent(context: &Context) -> Option<String> {
    let mut headers = HashMap::new();
    context.span().is_recording().then(|| TraceContextPropagator::new().inject_context(context, &mut headers))?;
    headers.remove("traceparent")
}
