//! Carries on a stream that broke. Its client says which tokens it has, and all else follows from those.

use std::sync::Arc;

use bytes::Bytes;
use skein_proto::v1::{GenerateRequest, Resume};
use tonic::Status;

use super::generation::Replies;
use super::validate::ValidRequest;
use super::{Caller, ModelApi, require};

/// A ticket is the seed, and then this much of a hash of all that the replies follow.
const HASH_BYTES: usize = 16;

impl ModelApi {
    /// Each reply's first piece has a ticket, with which the stream can be resumed.
    pub(crate) async fn generate_resumable(
        &self,
        caller: Caller,
        mut request: GenerateRequest,
        resume: Option<Resume>,
    ) -> Result<Replies, Status> {
        if let Some(resume) = &resume {
            let seed =
                resume.ticket.first_chunk().ok_or_else(|| Status::invalid_argument("the ticket is malformed"))?;
            request.sampling.get_or_insert_default().seed = Some(u64::from_le_bytes(*seed));
        }
        let (mut request, guides) = self.validate(caller, request).await?;
        request.ticket = self.ticket(&request);
        let Resume { ticket, replies } =
            resume.unwrap_or_else(|| Resume { ticket: request.ticket.clone(), replies: Vec::new() });
        if ticket != request.ticket {
            let message = "the stream cannot be resumed: its model's weights, its state or its prompt have changed";
            return Err(Status::failed_precondition(message));
        }
        require(replies.len() <= request.replies as usize, "the stream is resumed with more replies than it has")?;
        self.start_replies(Arc::new(request), guides, replies).await
    }

    fn ticket(&self, request: &ValidRequest) -> Bytes {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.model.id.to_le_bytes());
        hasher.update(&request.prompt.state.as_ref().map_or(0, |state| state.initial_state.id).to_le_bytes());
        hasher.update(&request.prompt.tokens.iter().flat_map(|id| id.to_le_bytes()).collect::<Vec<_>>());
        [&request.params.sampling.seed.to_le_bytes(), &hasher.finalize().as_bytes()[..HASH_BYTES]].concat().into()
    }
}
