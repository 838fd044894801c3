//! The task that stands between a steered sequence and its reader. It works out what may follow each token, so that
//! neither the driver nor a slow client is in that loop.

use tokio::sync::mpsc;
use tokio::sync::mpsc::error::SendTimeoutError;
use tonic::Status;

use super::Api;
use super::prompt::tokenizer;
use super::validate::unusable;
use crate::control::{Finish, Permit, Update};
use crate::driver::{Delivery, Updates, off_thread, slow_reader, stopping};
use crate::text::{Guide, Verdict};

/// Tokens that are kept for a reader, before the sequence waits for it.
const BACKLOG: usize = 1024;

pub(super) fn steer(api: Api, guide: Guide, upstream: Updates) -> Updates {
    let (reader, updates) = mpsc::channel(BACKLOG);
    let id = upstream.id;
    tokio::spawn(async move {
        let Ok(last_word) = reader.reserve().await else { return };
        tokio::select! {
            last = relay(&api, guide, upstream, &reader) => last_word.send(last.map_err(Box::new)),
            () = reader.closed() => {}
        }
    });
    Updates { id, deliveries: updates }
}

/// Passes on all updates but the last, which it gives.
async fn relay(
    api: &Api,
    mut guide: Guide,
    mut upstream: Updates,
    reader: &mpsc::Sender<Delivery>,
) -> Result<Update, Status> {
    let (timeout, mut is_free) = (api.config.limits.reader_timeout, false);
    loop {
        let (update, mut verdict) = (upstream.recv().await?, Verdict::GoOn);
        match update {
            Update::Token(token, _) if !is_free => {
                let config = api.config.clone();
                let permit;
                (guide, verdict, permit) = off_thread(move || {
                    let verdict = guide.advance(token, tokenizer(&config)?).map_err(unusable)?;
                    let permit = (verdict == Verdict::GoOn).then(|| guide.permit()).transpose().map_err(unusable)?;
                    Ok((guide, verdict, permit))
                })
                .await?;
                if let Some(permit) = permit {
                    is_free = permit.until == Permit::FREE.until;
                    api.driver.permit(upstream.id, permit).await?;
                }
            }
            Update::Token(..) | Update::Cached(_) => {}
            last => return Ok(last),
        }
        if verdict != Verdict::Surplus {
            reader.send_timeout(Ok(update), timeout).await.map_err(|error| match error {
                SendTimeoutError::Timeout(_) => slow_reader(timeout),
                SendTimeoutError::Closed(_) => stopping(),
            })?;
        }
        if verdict != Verdict::GoOn {
            return Ok(Update::Finished(Finish::Stop));
        }
    }
}
