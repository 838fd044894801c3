//! Answers a steered sequence's tokens with permits: how far it may sample next, and within which mask.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use rayon::{ThreadPool, ThreadPoolBuilder};
use skein_model::engine::Mask;
use tokio::sync::oneshot;
use tonic::Status;

use super::constraint::unusable;
use super::{ModelApi, half_the_cores};
use crate::blocking::off_thread;
use crate::control::{Event, Permit, SequenceId};
use crate::errors::panicked;
use crate::models::ServedModel;
use crate::text::{Guide, Verdict};

/// Most masks take less time than waking a thread for each would, so a few threads take them in turn.
static SHARED_THREADS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let threads = ThreadPoolBuilder::new().num_threads(half_the_cores()).thread_name(|_| "steering".into());
    threads.panic_handler(drop).build().ok()
});

/// After a mask that took this long, the next gets a thread of its own, so that others do not queue behind it.
const SLOW_MASK: Duration = Duration::from_millis(3);

pub(super) struct Steering {
    guide: Guide,
    /// How far the sequence's last permit lets it sample.
    permitted: usize,
    mask: Option<Mask>,
    last_mask_took: Duration,
}

/// What follows some tokens.
pub(super) enum Course {
    Steered(Box<Steering>),
    /// The sequence needs no more permits.
    Free,
    /// The reply is whole with this many of the tokens.
    Whole(usize),
}

enum Decision {
    GoOn(Permit),
    Whole(usize),
}

impl Steering {
    /// The sequence was submitted with the guide's first permit.
    pub(super) fn new(guide: Guide, first: &Permit) -> Box<Self> {
        Box::new(Self { guide, permitted: first.until, mask: first.mask.clone(), last_mask_took: Duration::ZERO })
    }

    /// Whether the last permit leaves only one token to sample.
    pub(super) fn is_forcing(&self) -> bool {
        self.mask.as_ref().is_some_and(|mask| mask.iter().map(|word| word.count_ones()).sum::<u32>() == 1)
    }

    pub(super) async fn follow(
        mut self: Box<Self>,
        api: &ModelApi,
        sequence: SequenceId,
        tokens: Vec<u32>,
    ) -> Result<Course, Status> {
        let decision;
        if self.guide.has_grammar() {
            let model = api.model.clone();
            let is_slow = self.last_mask_took > SLOW_MASK;
            let decide = move || self.decide(&model, &tokens).map(|decision| (self, decision));
            (self, decision) = if is_slow { off_thread(decide).await? } else { on_shared_thread(decide).await? };
        } else {
            decision = self.decide(&api.model, &tokens)?;
        }

        let permit = match decision {
            Decision::GoOn(permit) => permit,
            Decision::Whole(count) => return Ok(Course::Whole(count)),
        };
        if permit.until != self.permitted {
            self.permitted = permit.until;
            self.mask.clone_from(&permit.mask);
            api.server.driver.tell(Event::Permit(sequence, permit)).await;
        }
        Ok(if self.permitted == Permit::FREE.until { Course::Free } else { Course::Steered(self) })
    }

    fn decide(&mut self, model: &ServedModel, tokens: &[u32]) -> Result<Decision, Status> {
        let started = Instant::now();
        for (index, &token) in tokens.iter().enumerate() {
            match self.guide.advance(token, model.tokenizer.as_deref()).map_err(unusable)? {
                Verdict::GoOn => {}
                Verdict::Last => return Ok(Decision::Whole(index + 1)),
                Verdict::Surplus => return Ok(Decision::Whole(index)),
            }
        }
        let permit = self.guide.permit().map_err(unusable)?;
        self.last_mask_took = started.elapsed();
        Ok(Decision::GoOn(permit))
    }
}

async fn on_shared_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Status> + Send + 'static,
) -> Result<T, Status> {
    let Some(threads) = SHARED_THREADS.as_ref() else { return off_thread(work).await };
    let (sender, result) = oneshot::channel();
    threads.spawn(move || {
        if !sender.is_closed() {
            let _ = sender.send(work());
        }
    });
    result.await.map_err(|_| panicked())?
}
