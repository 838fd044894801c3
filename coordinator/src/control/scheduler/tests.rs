//! What a step holds. The simulation checks that every request gets the right tokens.

use std::collections::VecDeque;

use skein_model::engine::Step;

use super::*;
use crate::control::simulation::{generate, plain, settings};

struct Rig {
    scheduler: Scheduler,
    out: Outbox,
    in_flight: VecDeque<Step>,
    updates: BTreeMap<SequenceId, Vec<Update>>,
}

impl Rig {
    fn new(stages: usize, slots: usize, prefill_chunk: usize) -> Self {
        let mut scheduler = Scheduler::new(Settings { prefill_chunk, ..settings() }, Instant::now());
        scheduler.add_lane(0, vec![(0, 0..1); stages].into(), Capacity { slots, tokens: 256, logit_rows: 64 }, 0.);
        let out = Outbox { actions: VecDeque::new(), totals: Default::default(), next_id: 0 };
        Self { scheduler, out, in_flight: VecDeque::new(), updates: BTreeMap::new() }
    }

    fn submit(&mut self, id: SequenceId, owner: usize, prompt_len: usize, max_tokens: usize) {
        let work = Job { owner: Owner(owner), ..plain(vec![1; prompt_len], generate(max_tokens, None)) };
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
        assert!(self.scheduler.handle_result(0, drawn(&vec![7; step.logit_rows().len()]), &mut self.out));
        self.collect();
        Some(step)
    }

    fn is_done(&self, id: SequenceId) -> bool {
        matches!(self.updates.get(&id).and_then(|updates| updates.last()), Some(Update::Finished(_)))
    }
}

fn drawn(tokens: &[u32]) -> Output {
    Output { tokens: tokens.to_vec(), ..Output::default() }
}

#[test]
fn prompts_that_wait_together_read_what_they_share_once() {
    let mut rig = Rig::new(1, 64, 256);
    rig.scheduler.lanes.get_mut(&0).unwrap().has_cache = true;
    for id in 0..8 {
        let work = plain([vec![1; 1000], vec![2 + id as u32; 10]].concat(), generate(1, None));
        rig.scheduler.handle_submit(id, Job { checkpoint: Some(1009), ..work }, Instant::now(), &mut rig.out);
    }
    assert_eq!(std::iter::from_fn(|| rig.tick()).map(|step| step.tokens.len()).sum::<usize>(), 1000 + 8 * 10);
    assert!((0..8).all(|id| rig.is_done(id)) && rig.updates[&7][0] == Update::Cached(1000));
}

#[test]
fn a_request_goes_to_the_replica_that_has_its_prefix_and_a_bad_one_leaves_none() {
    let mut rig = Rig::new(1, 64, 256);
    rig.scheduler.lanes.get_mut(&0).unwrap().has_cache = true;
    let work = Job { checkpoint: Some(999), ..plain(vec![1; 1000], generate(500, None)) };
    rig.scheduler.handle_submit(0, work.clone(), Instant::now(), &mut rig.out);
    (0..9).for_each(|_| drop(rig.tick()));
    rig.scheduler.add_lane(1, vec![(1, 0..1)].into(), Capacity { slots: 8, tokens: 256, logit_rows: 64 }, 0.);
    rig.scheduler.handle_submit(1, work, Instant::now(), &mut rig.out);
    assert_eq!((rig.scheduler.lanes[&0].members.len(), rig.scheduler.lanes[&0].cache.slots()), (2, 1));
    assert!(rig.scheduler.handle_result(0, drawn(&[Output::NOT_FINITE]), &mut rig.out));
    assert_eq!(rig.scheduler.lanes[&0].cache.slots(), 0);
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
fn steered_streams_share_a_step_and_a_late_permit_holds_up_only_one() {
    let mut rig = Rig::new(1, 64, 256);
    let permit = |rig: &mut Rig, id, until| {
        rig.scheduler.handle_permit(id, Permit { until, mask: None }, &mut rig.out);
        rig.collect();
        rig.in_flight.iter().map(|step| step.rows.len()).collect::<Vec<_>>()
    };
    for id in 0..4 {
        rig.submit(id, 0, 2, 9);
        rig.scheduler.handle_permit(id, Permit { until: 1, mask: None }, &mut rig.out);
    }
    rig.tick();
    assert_eq!([0, 1, 2].map(|id| permit(&mut rig, id, 2)), [[1]; 3]);
    assert_eq!(permit(&mut rig, 3, 2), [1, 3]);

    rig.tick();
    rig.tick();
    assert_eq!(permit(&mut rig, 0, 9), [1]);
    rig.tick();
    assert_eq!(rig.in_flight.len(), 2);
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
    assert!(rig.scheduler.handle_result(0, drawn(&[Output::NOT_FINITE, 5]), &mut rig.out));
    rig.collect();
    assert_eq!(rig.updates, [(0, vec![Update::Token(5, None)]), (1, vec![Update::Failed(Failure::NotFinite)])].into());
    assert!(!rig.scheduler.handle_result(0, drawn(&[5]), &mut rig.out));
}
