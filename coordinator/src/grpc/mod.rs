//! The gRPC services of `skein.v1`, each behind its key.

mod admin;
mod explain_size;
mod inference;
mod large;
mod states;

use skein_proto::v1::admin_service_server::AdminServiceServer;
use skein_proto::v1::inference_service_server::InferenceServiceServer;
use skein_proto::v1::state_service_server::StateServiceServer;
use tonic::service::Routes;
use tonic::service::interceptor::InterceptedService as Guarded;
use tonic_reflection::server::{Builder, Error};

use crate::api::Api;
use crate::keys::{AdminGuard, ClientGuard};
use explain_size::ExplainSize;
use large::LargeMessages;

pub(crate) fn routes(api: &Api, clients: &ClientGuard, admins: AdminGuard) -> Result<Routes, Error> {
    let reflection = || {
        Builder::configure()
            .register_encoded_file_descriptor_set(skein_proto::v1::DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
    };
    let limit = api.config.limits.max_request_bytes;
    let inference = InferenceServiceServer::new(inference::Inference { api: api.clone() });
    let inference = LargeMessages { service: inference.max_decoding_message_size(limit), api: api.clone() };
    let states = StateServiceServer::new(states::States(api.clone()));
    Ok(Routes::new(Guarded::new(reflection().build_v1()?, clients.clone()))
        .add_service(Guarded::new(reflection().build_v1alpha()?, clients.clone()))
        .add_service(Guarded::new(inference, clients.clone()))
        .add_service(Guarded::new(ExplainSize::new(states.max_decoding_message_size(limit), limit), clients.clone()))
        .add_service(Guarded::new(AdminServiceServer::new(admin::Admin(api.clone())), admins)))
}

pub(crate) fn too_large(limit: usize) -> tonic::Status {
    tonic::Status::out_of_range(format!("the request is larger than {limit} bytes, the limit of --max-request-bytes"))
}
