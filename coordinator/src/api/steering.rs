//! The task that stands between a steered sequence and its reader. It works out what may follow each token, so that
//! neither the driver nor a slow client is in that loop.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::oneshot;
use tonic::Status;

use super::prompt::tokenizer;
use super::relay::{self, Outlet};
use super::validate::unusable;
use super::{Api, half_the_cores};
use crate::blocking::off_thread;
use crate::control::{Finish, Permit, Update};
use crate::driver::{Delivery, Updates};
use crate::errors::panicked;
use crate::text::{Guide, Verdict};

/// Tokens that are kept for a reader, before the sequence waits for it.
const BACKLOG: usize = 1024;

/// Most masks take less time than waking a thread for each would, so a few threads take them in turn.
static SHARED_THREADS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let threads = ThreadPoolBuilder::new().num_threads(half_the_cores()).thread_name(|_| "steering".into());
    threads.panic_handler(drop).build().ok()
});

/// After a mask that took this long, the next gets a thread of its own, so that others do not queue behind it.
const SLOW_MASK: Duration = Duration::from_millis(3);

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
    let (mut is_free, mut is_slow) = (false, false);
    loop {
        let (update, mut verdict) = (upstream.recv().await?, Verdict::GoOn);
        match update {
            Update::Token(token, _) if !is_free => {
                let config = api.config.clone();
                let permit;
                (guide, verdict, permit, is_slow) = work_out(is_slow, move || {
                    let started = Instant::now();
                    let verdict = guide.advance(token, tokenizer(&config)?).map_err(unusable)?;
                    let permit = (verdict == Verdict::GoOn).then(|| guide.permit()).transpose().map_err(unusable)?;
                    Ok((guide, verdict, permit, started.elapsed() > SLOW_MASK))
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

async fn work_out<T: Send + 'static>(
    is_slow: bool,
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let Some(threads) = SHARED_THREADS.as_ref().filter(|_| !is_slow) else { return off_thread(work).await };
    let (sender, result) = oneshot::channel();
    threads.spawn(move || {
        if !sender.is_closed() {
            let _ = sender.send(work());
        }
    });
    result.await.map_err(|_| panicked())?
}
