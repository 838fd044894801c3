//! Times one sequence, in the driver. A token costs a few additions, and a step costs nothing unless it is traced.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use opentelemetry::trace::{SpanBuilder, TraceContextExt};
use opentelemetry::{Context, KeyValue};
use skein_monitor::trace;

use super::{Metrics, Request};
use crate::control::{PipelineId, Update};

/// A sequence's first steps in a pipeline are all traced, and after them only the 16th, the 32nd and so on.
const FIRST_STEPS: u64 = 8;

pub(crate) struct Sequence {
    pub(crate) request: Arc<Request>,
    last_token: Option<Instant>,
    generated: i64,
    trace: Option<Box<Trace>>,
}

struct Trace {
    span: Context,
    traceparent: String,
    /// The pipeline that it is in, and its steps there.
    pipeline: Option<PipelineId>,
    steps: u64,
}

impl Sequence {
    pub(crate) fn start(request: Arc<Request>, prompt_tokens: usize, metrics: &Metrics) -> Self {
        metrics.prompt_tokens.inc_by(prompt_tokens as u64);
        request.prompt_tokens.fetch_add(prompt_tokens as u64, Relaxed);
        let trace = request.trace.span().is_recording().then(|| {
            let tokens = KeyValue::new("skein.prompt_tokens", prompt_tokens as i64);
            let span = trace::start(SpanBuilder::from_name("sequence").with_attributes([tokens]), &request.trace);
            Some(Box::new(Trace { traceparent: trace::traceparent(&span)?, span, pipeline: None, steps: 0 }))
        });
        Self { request, last_token: None, generated: 0, trace: trace.flatten() }
    }

    pub(crate) fn is_traced(&self) -> bool {
        self.trace.is_some()
    }

    pub(crate) fn note(&mut self, update: &Update, now: Instant, metrics: &Metrics) {
        match *update {
            Update::Token(..) => {
                metrics.generated_tokens.inc();
                self.request.generated_tokens.fetch_add(1, Relaxed);
                self.generated += 1;
                if let Some(last) = self.last_token.replace(now) {
                    return metrics.between_tokens_seconds.observe((now - last).as_secs_f64());
                }
                metrics.first_token_seconds.observe((now - self.request.arrived).as_secs_f64());
                self.trace.iter().for_each(|trace| trace.span.span().add_event("first token", Vec::new()));
            }
            Update::Cached(tokens @ 1..) => {
                metrics.cache_hits.inc();
                metrics.cached_tokens.inc_by(tokens as u64);
                self.request.cached_tokens.fetch_add(tokens as u64, Relaxed);
            }
            _ => {}
        }
    }

    /// Counts a step that has a row of this sequence. Gives the parent of its spans, if the stages are to make any.
    pub(crate) fn note_step(&mut self, pipeline: PipelineId) -> Option<String> {
        let trace = self.trace.as_mut()?;
        let before = trace.pipeline.replace(pipeline);
        if before != Some(pipeline) {
            trace.steps = 0;
            trace.span.span().add_event(if before.is_some() { "changed pipeline" } else { "first step" }, Vec::new());
        }
        trace.steps += 1;
        (trace.steps <= FIRST_STEPS || trace.steps.is_power_of_two()).then(|| trace.traceparent.clone())
    }
}

impl Drop for Sequence {
    fn drop(&mut self) {
        if let Some(trace) = &self.trace {
            trace.span.span().set_attribute(KeyValue::new("skein.generated_tokens", self.generated));
        }
    }
}
