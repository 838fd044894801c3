//! Work that would hold up every stream on an async thread, such as tokenizing a long text.

use tonic::Status;

use crate::admission::Admitted;
use crate::errors::task_failed;

/// Runs the work on a thread that may block. It cannot be interrupted, so its call counts as admitted until it ends,
/// even if the client has left.
pub(crate) async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let admitted = Admitted::current();
    let task = tokio::task::spawn_blocking(move || {
        let _admitted = admitted;
        work()
    });
    task.await.map_err(task_failed)?
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_panic_is_an_internal_error_that_nobody_retries() {
        let status = off_thread::<()>(|| panic!("planted")).await.unwrap_err();
        assert_eq!(status.code(), tonic::Code::Internal);
        assert!(!skein_proto::transport::is_worth_retrying(&status));
    }
}
