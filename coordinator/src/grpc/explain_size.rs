//! tonic refuses a message that is too large before any handler runs. This makes that refusal name the setting.

use std::convert::Infallible;
use std::task::{Context, Poll};

use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::codegen::{BoxFuture, Service};
use tonic::server::NamedService;
use tonic::{Code, Status};

#[derive(Clone)]
pub(crate) struct ExplainSize<S> {
    service: S,
    limit: usize,
}

impl<S> ExplainSize<S> {
    pub(crate) fn new(service: S, limit: usize) -> Self {
        Self { service, limit }
    }
}

impl<S: NamedService> NamedService for ExplainSize<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<Request<Body>> for ExplainSize<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send + 'static>,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Response<Body>, Infallible>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.service.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (response, limit) = (self.service.call(request), self.limit);
        Box::pin(async move {
            let response = response.await?;
            if Status::from_header_map(response.headers()).is_some_and(|status| status.code() == Code::OutOfRange) {
                return Ok(super::too_large(limit).into_http());
            }
            Ok(response)
        })
    }
}
