//! tonic decodes and encodes a message in one go, on a thread that other streams need. This goes around a service whose
//! requests are single messages. It has a large request decoded aside, and sends a response that is already encoded.

use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_util::{FutureExt, StreamExt, stream};
use http_body::Frame;
use http_body_util::{Full, StreamBody};
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::http::{HeaderMap, Request, Response};
use tonic::codegen::{BoxFuture, Service};
use tonic::server::NamedService;

use crate::api::{Api, Buffer, Lease, WholeReply};

/// A message comes after a byte that says whether it is compressed, and four with its length.
const PREFIX_BYTES: usize = 5;

/// What a handler returns in place of its response: an empty message, with the encoded one as an extension.
pub(super) fn respond<T: Default>(lease: Lease, message: Buffer) -> Result<tonic::Response<T>, Status> {
    let len = u32::try_from(message.len()).map_err(|_| Status::invalid_argument("the reply is too large for gRPC"))?;
    let mut body = Buffer::default();
    body.put(&[0]);
    body.put(&len.to_be_bytes());
    body.append(message);
    let mut response = tonic::Response::new(T::default());
    response.extensions_mut().insert(Encoded(Arc::new(Mutex::new(Some(lease.send(body)?)))));
    Ok(response)
}

/// An extension must be `Clone` and `Sync`.
#[derive(Clone)]
struct Encoded(Arc<Mutex<Option<WholeReply>>>);

#[derive(Clone)]
pub(super) struct LargeMessages<S> {
    pub(super) service: S,
    pub(super) api: Api,
}

impl<S: NamedService> NamedService for LargeMessages<S> {
    const NAME: &'static str = S::NAME;
}

impl<S> Service<Request<Body>> for LargeMessages<S>
where
    S: Service<Request<Body>, Response = Response<Body>, Error = Infallible, Future: Send + Unpin>,
    S: Clone + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Infallible;
    type Future = BoxFuture<Response<Body>, Infallible>;

    fn poll_ready(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        self.service.poll_ready(context)
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let Self { mut service, api } = self.clone();
        Box::pin(async move {
            let (head, body) = request.into_parts();
            let bytes = match api.read_request(body, PREFIX_BYTES).await {
                Ok(bytes) => bytes,
                Err(status) => return Ok(status.into_http()),
            };
            let len = bytes.len();
            let mut answer = service.call(Request::from_parts(head, Body::new(Full::new(bytes))));
            // With the whole body at hand, the first poll decodes it.
            let mut response = match api.parse(len, || (&mut answer).now_or_never()).await {
                Some(response) => response?,
                None => answer.await?,
            };
            let encoded = response.extensions_mut().remove::<Encoded>();
            if let Some(reply) = encoded.and_then(|encoded| encoded.0.lock().ok()?.take()) {
                *response.body_mut() = with_trailers(reply);
            }
            Ok(response)
        })
    }
}

/// The call's status follows the last chunk, or takes the place of one that cannot be sent.
fn with_trailers(reply: WholeReply) -> Body {
    let frames = stream::unfold(Some(reply.chunks), async |chunks| {
        let mut chunks = chunks?;
        let status = match chunks.next().await {
            Some(Ok(chunk)) => return Some((Ok(Frame::data(chunk)), Some(chunks))),
            Some(Err(status)) => status,
            None => Status::ok(""),
        };
        let mut trailers = HeaderMap::new();
        let written = status.add_header(&mut trailers);
        Some((written.map(|()| Frame::trailers(trailers)), None))
    });
    Body::new(StreamBody::new(frames))
}
