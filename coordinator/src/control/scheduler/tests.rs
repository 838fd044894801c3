//! What a step holds. The simulation checks that every request gets the right tokens.

use std::collections::VecDeque;

use skein_model::engine::{Output, Step};
use skein_model::sampling::Sampling;

use super::*;
use crate::control::simulation::settings;

struct Rig {
    scheduler: Scheduler,
    out: Outbox,
    in_flight: VecDeque<Step>,
    updates: BTreeMap<SequenceId, Vec<Update>>,
}

impl Rig {
    fn new(stages: usize, slots: usize, prefill_chunk: usize) -> Self {
        let mut scheduler = Scheduler::new(Settings { prefill_chunk, ..settings() }, Instant::now());
        scheduler.add_lane(0, vec![(0, 0..1); stages].into(), Capacity { slots, tokens: 256, picks: 64 }, 0.);
        let out = Outbox { actions: VecDeque::new(), totals: Default::default(), next_id: 0 };
        Self { scheduler, out, in_flight: VecDeque::new(), updates: BTreeMap::new() }
    }

    fn submit(&mut self, id: SequenceId, owner: usize, prompt_len: usize, max_tokens: usize) {
        let goal = Goal::Generate { sampling: Sampling::GREEDY, max_tokens, end_of_text: None };
        let work = Work { prompt: vec![1; prompt_len], goal, owner: Owner(owner) };
        self.scheduler.handle_submit(id, work, Instant::now(), &mut self.out);
    }

    fn collect(&mut self) {
        self.scheduler.poll(&mut self.out);
        for action in self.out.actions.drain(..) {
            match action {
                Action::Step { step, .. } => self.in_flight.push_back(step),
                Action::Deliver(id, update) => self.updates.entry(id).or_default().push(update),
                other => panic!("{other:?}"),
            }
        }
    }

    /// Finishes the oldest step, and returns it.
    fn tick(&mut self) -> Option<Step> {
        self.collect();
        let step = self.in_flight.pop_front()?;
        assert!(self.scheduler.handle_result(0, &vec![7; step.picks().len()], &[], &mut self.out));
        self.collect();
        Some(step)
    }

    fn is_done(&self, id: SequenceId) -> bool {
        matches!(self.updates.get(&id).and_then(|updates| updates.last()), Some(Update::Finished(_)))
    }
}

#[test]
fn a_short_request_passes_a_long_prompt_while_a_stream_keeps_its_pace() {
    let mut rig = Rig::new(1, 64, 32);
    [(0, 1, 1000), (1, 32_000, 1), (2, 10, 5)].into_iter().for_each(|(id, prompt, max)| rig.submit(id, 0, prompt, max));
    rig.tick();
    (0..7).for_each(|_| assert!(rig.tick().unwrap().tokens.len() <= 32 + 2));
    assert!(rig.is_done(2) && !rig.is_done(1));
    assert_eq!(rig.updates[&0].len(), 8);
}

#[test]
fn short_prompts_do_not_starve_a_long_one() {
    let mut rig = Rig::new(2, 64, 32);
    (0..200).for_each(|id| rig.submit(id, 0, if id == 0 { 160 } else { 8 }, 1));
    (0..10).for_each(|_| drop(rig.tick()));
    assert!(rig.is_done(0));
}

#[test]
fn every_stage_has_a_share_of_the_streams() {
    let mut rig = Rig::new(3, 64, 256);
    (0..12).for_each(|id| rig.submit(id, 0, 1, 100));
    rig.tick();
    assert_eq!(rig.in_flight.iter().map(|step| step.rows.len()).collect::<Vec<_>>(), [4, 4, 4]);
}

#[test]
fn one_stage_runs_ahead_but_not_past_the_budget() {
    let mut rig = Rig::new(1, 64, 256);
    rig.submit(0, 0, 2, 3);
    let steps: Vec<_> = std::iter::from_fn(|| rig.tick()).map(|step| step.tokens).collect();
    assert_eq!(steps, [vec![1, 1], vec![Step::LAST_SAMPLED], vec![Step::LAST_SAMPLED]]);
}

#[test]
fn a_key_with_few_requests_does_not_wait_behind_a_key_with_many() {
    let mut rig = Rig::new(1, 4, 256);
    (0..100).for_each(|id| rig.submit(id, 0, 1, 3));
    (100..102).for_each(|id| rig.submit(id, 1, 1, 3));
    (0..8).for_each(|_| drop(rig.tick()));
    assert!(rig.is_done(100) && rig.is_done(101) && !rig.is_done(12));
}

#[test]
fn a_bad_row_fails_alone_and_a_bad_result_is_refused() {
    let mut rig = Rig::new(1, 64, 256);
    (0..2).for_each(|id| rig.submit(id, 0, 1, 9));
    rig.collect();
    assert!(rig.scheduler.handle_result(0, &[Output::NOT_FINITE, 5], &[], &mut rig.out));
    rig.collect();
    assert_eq!(rig.updates, [(0, vec![Update::Token(5)]), (1, vec![Update::NotFinite])].into());
    assert!(!rig.scheduler.handle_result(0, &[5], &[], &mut rig.out));
}
