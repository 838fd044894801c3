//! The first stage's end of the ring. The last stage sends it each token that it samples, so a step can arrive before its
//! input token exists, and start as soon as it does. A token then crosses each link once, and never the coordinator's.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use skein_model::engine::Step;
use skein_proto::cluster::ReturnTokensRequest;
use tokio::sync::watch;
use tonic::Status;

pub(crate) struct Ring {
    /// For each slot, the last step whose token has come back, and that token.
    returned: watch::Sender<Vec<Option<(u64, u32)>>>,
    is_waiting: AtomicBool,
}

/// For each slot, the last step that samples for it. The one stream of steps keeps this.
pub(crate) struct Sampled(Vec<Option<u64>>);

impl Ring {
    pub(crate) fn new(slots: usize) -> Self {
        Self { returned: watch::Sender::new(vec![None; slots]), is_waiting: AtomicBool::new(false) }
    }

    pub(crate) fn nothing_sampled(&self) -> Sampled {
        Sampled(vec![None; self.returned.borrow().len()])
    }

    /// The engine checks a token when a step uses it.
    pub(crate) fn accept(&self, message: &ReturnTokensRequest) -> Result<(), Status> {
        let slots = self.returned.borrow().len();
        if message.slots.len() != message.tokens.len() || message.slots.iter().any(|&slot| slot as usize >= slots) {
            return Err(Status::invalid_argument("each returned token needs a slot that the stage has"));
        }
        self.returned.send_modify(|returned| {
            for (&slot, &token) in message.slots.iter().zip(&message.tokens) {
                returned[slot as usize] = Some((message.number, token));
            }
        });
        Ok(())
    }

    /// Puts the real token in the place of each [`Step::LAST_SAMPLED`], and waits for those that have not come back yet.
    pub(crate) async fn fill_in(&self, step: &mut Step, number: u64, sampled: &mut Sampled) -> Result<(), Status> {
        let mut first_token = 0;
        for row in &step.rows {
            let no_slot = || Status::invalid_argument(format!("there is no slot {}", row.slot));
            let last_sampled_in = sampled.0.get_mut(row.slot as usize).ok_or_else(no_slot)?;
            if let Some(token @ &mut Step::LAST_SAMPLED) = step.tokens.get_mut(first_token) {
                let never = || Status::invalid_argument(format!("slot {} has not sampled a token yet", row.slot));
                *token = self.token(row.slot as usize, last_sampled_in.ok_or_else(never)?).await;
            }
            if row.output.samples() {
                *last_sampled_in = Some(number);
            }
            first_token = first_token.saturating_add(row.len as usize);
        }
        Ok(())
    }

    /// Whether a step is held up for a token. If that lasts, the link from the last stage has gone dark.
    pub(crate) fn is_waiting(&self) -> bool {
        self.is_waiting.load(Relaxed)
    }

    async fn token(&self, slot: usize, step: u64) -> u32 {
        let mut returned = self.returned.subscribe();
        loop {
            let latest = returned.borrow_and_update()[slot];
            if let Some((number, token)) = latest
                && number == step
            {
                self.is_waiting.store(false, Relaxed);
                return token;
            }
            self.is_waiting.store(true, Relaxed);
            // The sender lives as long as this does.
            let _ = returned.changed().await;
        }
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;
    use std::task::{Context, Waker};

    use skein_model::engine::{OutputKind, Row};

    use super::*;

    fn step(slot: u32, token: u32) -> Step {
        Step { rows: vec![Row { slot, len: 1, output: OutputKind::Sample }], tokens: vec![token], ..Step::default() }
    }

    fn returned(number: u64, slot: u32, token: u32) -> ReturnTokensRequest {
        ReturnTokensRequest { assignment: 0, number, slots: vec![slot], tokens: vec![token] }
    }

    #[tokio::test]
    async fn a_step_waits_for_its_own_token_and_not_one_of_the_slots_last_owner() {
        let ring = Ring::new(2);
        let mut sampled = ring.nothing_sampled();
        for number in 0..2 {
            ring.fill_in(&mut step(1, 5), number, &mut sampled).await.unwrap();
        }
        let mut ahead = step(1, Step::LAST_SAMPLED);
        {
            let mut filling = pin!(ring.fill_in(&mut ahead, 2, &mut sampled));
            ring.accept(&returned(0, 1, 70)).unwrap();
            assert!(filling.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() && ring.is_waiting());
            ring.accept(&returned(1, 1, 71)).unwrap();
            filling.await.unwrap();
        }
        assert_eq!((ahead.tokens, ring.is_waiting()), (vec![71], false));
    }

    #[tokio::test]
    async fn a_token_that_can_never_come_is_refused() {
        let ring = Ring::new(2);
        for slot in [0, 2] {
            assert!(ring.fill_in(&mut step(slot, Step::LAST_SAMPLED), 0, &mut ring.nothing_sampled()).await.is_err());
        }
        assert!(ring.accept(&returned(0, 2, 7)).is_err());
    }
}
