//! Asks a worker what it is, and what a model would cost on it.

use std::time::Duration;

use skein_model::Weights;
use skein_model::engine::Capacity;
use skein_proto::cluster::worker_service_client::WorkerServiceClient;
use skein_proto::cluster::{DType, DescribeRequest, DescribeResponse, Quant};
use skein_proto::transport::Connection;
use tonic::Status;

use crate::Config;
use crate::control::Fit;
use crate::models::ServedModel;

/// A worker times a layer before it answers.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) async fn describe(
    connection: Connection,
    model: &ServedModel,
    config: &Config,
) -> Result<(DescribeResponse, Fit), Status> {
    let shape = model.checkpoint.shape();
    let request = DescribeRequest {
        shape: Some((*shape).into()),
        matrix_dtype: DType::from(Some(model.checkpoint.matrix_dtype())).into(),
        state_dtype: DType::from(model.state_dtype).into(),
        quant: Quant::from(model.quant).into(),
        fingerprint: model.weights_key.to_vec().into(),
        measure: config.fixed_pool != Some(1),
    };
    let answer = tokio::time::timeout(TIMEOUT, WorkerServiceClient::new(connection).describe(request)).await;
    let description = answer.map_err(|_| Status::unavailable("no answer"))??.into_inner();

    let is_plain = |text: &&String| (1..=128).contains(&text.len()) && !text.contains(char::is_control);
    let is_sound = [&description.worker_id, &description.backend, &description.device].iter().all(is_plain)
        && description.step_tokens.min(description.step_logit_rows) > 0
        && (0.0..1e3).contains(&description.layer_seconds);
    let footprint = description.footprint.filter(|_| is_sound);
    let footprint = footprint.ok_or_else(|| Status::invalid_argument("the worker's description is malformed"))?.into();
    let held = Some(description.held_first_layer as usize..description.held_end_layer as usize);
    let held = held.filter(|held| !held.is_empty() && held.end <= shape.layers);
    let step = Capacity {
        slots: 1,
        tokens: description.step_tokens as usize,
        logit_rows: description.step_logit_rows as usize,
    };
    let fit = Fit { footprint, step, layer_seconds: description.layer_seconds.into(), held };
    Ok((description, fit))
}
