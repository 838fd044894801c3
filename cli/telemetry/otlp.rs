//! Sends spans to an OpenTelemetry collector, from a thread of its own. If that falls behind, spans are dropped.

use std::env;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result};
use opentelemetry::{KeyValue, global};
use opentelemetry_otlp::{SpanExporter, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::resource::EnvResourceDetector;
use opentelemetry_sdk::trace::{self, SdkTracerProvider, SpanData};
use tonic::transport::{ClientTlsConfig, Endpoint};

const EXPORT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the last spans may hold up an exit.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(2);

/// Dropping it sends the spans that are left.
pub(crate) struct Exporter(SdkTracerProvider);

impl Exporter {
    /// The standard `OTEL_*` variables choose the sampler, the headers and the resource's attributes.
    pub(super) fn start(url: Option<&str>, service: &str) -> Result<Option<Self>> {
        let variable = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let standard = ["OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"];
        let Some(url) = url.map(str::to_owned).or_else(|| standard.into_iter().find_map(variable)) else {
            return Ok(None);
        };
        let spans = SpanExporter::builder().with_tonic().with_channel(endpoint(&url)?.connect_lazy()).build()?;
        let resource = Resource::builder_empty()
            .with_attributes([
                KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
                KeyValue::new("process.pid", i64::from(std::process::id())),
            ])
            .with_service_name(variable("OTEL_SERVICE_NAME").unwrap_or_else(|| service.to_owned()))
            .with_detector(Box::new(EnvResourceDetector::new()));
        let provider = SdkTracerProvider::builder()
            .with_resource(resource.build())
            .with_batch_exporter(Reporting { spans, is_failing: AtomicBool::new(false) })
            .build();
        global::set_tracer_provider(provider.clone());
        Ok(Some(Self(provider)))
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.0.shutdown_with_timeout(FLUSH_TIMEOUT);
    }
}

fn endpoint(url: &str) -> Result<Endpoint> {
    let endpoint = Endpoint::from_shared(url.to_owned())
        .ok()
        .filter(|endpoint| matches!(endpoint.uri().scheme_str(), Some("http" | "https")))
        .with_context(|| format!("--otlp-endpoint takes a URL such as http://collector:4317, not {url:?}"))?
        .connect_timeout(EXPORT_TIMEOUT)
        .timeout(EXPORT_TIMEOUT);
    if endpoint.uri().scheme_str() == Some("http") {
        return Ok(endpoint);
    }
    let mut trusted = rustls::RootCertStore::empty();
    trusted.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Ok(endpoint.tls_config(ClientTlsConfig::new().trust_anchors(trusted.roots))?)
}

/// Logs one warning for each spell in which the collector takes nothing.
#[derive(Debug)]
struct Reporting {
    spans: SpanExporter,
    is_failing: AtomicBool,
}

impl trace::SpanExporter for Reporting {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        let sent = self.spans.export(batch).await;
        if let (false, Err(error)) = (self.is_failing.swap(sent.is_err(), Relaxed), &sent) {
            tracing::warn!("traces are being lost; --otlp-endpoint must be a collector's gRPC port: {error}");
        }
        sent
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.spans.set_resource(resource);
    }
}
