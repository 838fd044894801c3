//! The task that stands between a steered sequence and its reader. It works out what may follow each token, so that
//! neither the driver nor a slow client is in that loop.

use tonic::Status;

use super::Api;
use super::prompt::tokenizer;
use super::relay::{self, Outlet};
use super::validate::unusable;
use crate::control::{Finish, Permit, Update};
use crate::driver::{Delivery, Updates, off_thread};
use crate::text::{Guide, Verdict};

/// Tokens that are kept for a reader, before the sequence waits for it.
const BACKLOG: usize = 1024;

pub(super) fn steer(api: Api, guide: Guide, upstream: Updates) -> Updates {
    let (id, timeout) = (upstream.id, api.config.limits.reader_timeout);
    let feed = async move |reader| Some(follow(&api, guide, upstream, reader).await.map_err(Box::new));
    Updates { id, deliveries: relay::spawn(BACKLOG, timeout, feed) }
}

/// Passes on all updates but the last, which it gives.
async fn follow(
    api: &Api,
    mut guide: Guide,
    mut upstream: Updates,
    reader: Outlet<Delivery>,
) -> Result<Update, Status> {
    let mut is_free = false;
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
            reader.send(Ok(update)).await?;
        }
        if verdict != Verdict::GoOn {
            return Ok(Update::Finished(Finish::Stop));
        }
    }
}
