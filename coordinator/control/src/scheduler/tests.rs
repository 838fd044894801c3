//! What a step holds. The simulation checks that every job gets the right tokens.

use std::collections::VecDeque;

use skein_model::engine::{OutputKind, Row, Step};

use super::*;
use crate::simulation::{generate, model, plain, settings};
use crate::{Action, Job};

const CAPACITY: Capacity = Capacity { slots: 64, tokens: 256, logit_rows: 64 };

/// One pipeline, whose every sample is 7. Sequences count from 1.
struct Rig {
    scheduler: Scheduler,
    out: Outbox,
    last_id: SequenceId,
    in_flight: VecDeque<(u64, Step)>,
    updates: BTreeMap<SequenceId, Vec<Update>>,
}

impl Rig {
    fn new(stages: usize, (settings, model): (Settings, ModelSettings)) -> Self {
        let capacity = Capacity { slots: model.slots, ..CAPACITY };
        let mut scheduler = Scheduler::new(settings, model, Instant::now());
        scheduler.add_replica(0, vec![(0, 0..1); stages].into(), capacity, StepTime::new(0., 0.), Instant::now());
        Self { scheduler, out: Outbox::new(0), last_id: 0, in_flight: VecDeque::new(), updates: BTreeMap::new() }
    }

    fn submit(&mut self, owner: u128, job: Job) -> SequenceId {
        self.last_id += 1;
        let submission = Submission { owner: Owner(owner), job, may_be_refused: false, has_started: false, unread: 0 };
        self.scheduler.submit(self.last_id, submission, Instant::now(), &mut self.out);
        self.last_id
    }

    fn stream(&mut self, prompt_len: usize, max_tokens: usize) -> SequenceId {
        self.submit(0, plain(vec![1; prompt_len], generate(max_tokens)))
    }

    fn collect(&mut self) {
        self.scheduler.schedule(Instant::now(), &mut self.out);
        while let Some(action) = self.out.pop() {
            match action {
                Action::Step { number, step, .. } => self.in_flight.push_back((number, step)),
                Action::Deliver(id, update) => self.updates.entry(id).or_default().push(update),
                other => panic!("{other:?}"),
            }
        }
    }

    fn answer(&mut self, number: u64, outputs: Vec<RowOutput>) -> Result<(), Mismatch> {
        self.scheduler.handle_result(0, number, outputs, Instant::now(), &mut self.out)
    }

    /// Finishes the oldest step, and gives it.
    fn tick(&mut self) -> Option<Step> {
        self.collect();
        let (number, step) = self.in_flight.pop_front()?;
        let outputs = step
            .rows
            .iter()
            .map(|row| if row.output.samples() { RowOutput::Sampled(7, None) } else { RowOutput::Nothing });
        self.answer(number, outputs.collect()).unwrap();
        self.collect();
        Some(step)
    }

    fn rows_in_flight(&self) -> Vec<usize> {
        self.in_flight.iter().map(|(_, step)| step.rows.len()).collect()
    }

    fn is_done(&self, id: SequenceId) -> bool {
        matches!(self.updates.get(&id).and_then(|updates| updates.last()), Some(Update::Finished))
    }
}

fn roomy(prefill_chunk: usize) -> (Settings, ModelSettings) {
    (Settings { prefill_chunk, ..settings() }, ModelSettings { slots: 64, ..model() })
}

fn with_slots(slots: usize, cache_slots: usize) -> (Settings, ModelSettings) {
    (Settings { prefill_chunk: 256, ..settings() }, ModelSettings { slots, cache_slots, ..model() })
}

#[test]
fn prompts_that_wait_together_prefill_what_they_share_once() {
    let mut rig = Rig::new(1, with_slots(64, 8));
    for own in 2..10 {
        let job = plain([vec![1; 1000], vec![own; 10]].concat(), generate(1));
        rig.submit(0, Job { checkpoint: Some(1009), ..job });
    }
    assert_eq!(std::iter::from_fn(|| rig.tick()).map(|step| step.tokens.len()).sum::<usize>(), 1000 + 8 * 10);
    assert!((1..=8).all(|id| rig.is_done(id)) && rig.updates[&8][0] == Update::Cached(1000));
}

#[test]
fn a_job_goes_to_the_replica_that_has_its_prefix_and_a_bad_one_leaves_none() {
    let mut rig = Rig::new(1, with_slots(64, 8));
    let job = Job { checkpoint: Some(999), ..plain(vec![1; 1000], generate(500)) };
    rig.submit(0, job.clone());
    (0..9).for_each(|_| drop(rig.tick()));
    rig.scheduler.add_replica(1, vec![(1, 0..1)].into(), CAPACITY, StepTime::new(0., 0.), Instant::now());
    let second = rig.submit(0, job.clone());
    assert_eq!(rig.scheduler.replicas[&0].sequences().count(), 2);

    rig.answer(9, vec![RowOutput::NotFinite]).unwrap();
    rig.scheduler.replicas.remove(&1);
    let third = rig.submit(0, job);
    rig.collect();
    assert_eq!((&rig.updates[&second][..], rig.updates.get(&third)), (&[Update::Cached(999)][..], None));
}

#[test]
fn a_short_job_passes_a_long_prompt_while_a_stream_keeps_its_pace() {
    let mut rig = Rig::new(1, roomy(32));
    let [stream, long, short] = [(1, 1000), (32_000, 1), (10, 5)].map(|(prompt, reply)| rig.stream(prompt, reply));
    rig.tick();
    (0..7).for_each(|_| assert!(rig.tick().unwrap().tokens.len() <= 32 + 2));
    assert!(rig.is_done(short) && !rig.is_done(long));
    assert_eq!(rig.updates[&stream].len(), 8);
}

#[test]
fn a_few_prompts_take_half_steps_only_beside_a_small_batch() {
    for (streams, prompt_len, step_len) in [(4, 255, 32), (4, 256, 64), (16, 255, 64), (0, 255, 255)] {
        let mut rig = Rig::new(1, roomy(64));
        (0..streams).for_each(|_| _ = rig.stream(1, 100));
        (0..4).for_each(|_| drop(rig.tick()));
        rig.stream(prompt_len, 1);
        let longest = (0..4).filter_map(|_| rig.tick()).map(|step| step.tokens.len()).max();
        assert_eq!(longest, Some(step_len), "{streams} streams and a prompt of {prompt_len}");
    }
}

#[test]
fn short_prompts_do_not_starve_a_long_one() {
    let mut rig = Rig::new(2, roomy(32));
    let long = rig.stream(160, 1);
    (0..200).for_each(|_| _ = rig.stream(8, 1));
    (0..10).for_each(|_| drop(rig.tick()));
    assert!(rig.is_done(long));
}

#[test]
fn the_oldest_prompt_gets_its_output_however_many_others_want_the_same() {
    let mut rig = Rig::new(1, roomy(256));
    for len in [5].into_iter().chain([1; 50]) {
        rig.submit(0, plain(vec![1; len], crate::Task::Embed { layer: 0 }));
    }
    rig.collect();
    assert_eq!(rig.in_flight[0].1.rows[0], Row { slot: 0, len: 5, output: OutputKind::Hidden });
}

#[test]
fn every_stage_has_a_share_of_the_streams() {
    let mut rig = Rig::new(3, roomy(256));
    (0..12).for_each(|_| _ = rig.stream(1, 100));
    (0..9).for_each(|_| drop(rig.tick()));
    assert_eq!(rig.rows_in_flight(), [4, 4, 4, 4]);
}

#[test]
fn streams_that_do_not_fit_one_step_take_turns() {
    let mut rig = Rig::new(1, with_slots(96, 0));
    (0..96).for_each(|_| _ = rig.stream(1, 100));
    let mut counts_after = |steps| {
        (0..steps).for_each(|_| drop(rig.tick()));
        rig.updates.values().map(Vec::len).collect::<Vec<_>>()
    };
    let before = counts_after(10);
    let gained: Vec<_> = counts_after(30).iter().zip(before).map(|(after, before)| after - before).collect();
    assert_eq!(gained, [20; 96]);
}

#[test]
fn a_stream_runs_ahead_over_any_split_but_not_past_its_budget() {
    for stages in 1..=4 {
        let mut rig = Rig::new(stages, roomy(256));
        rig.stream(2, 3);
        let steps: Vec<_> = std::iter::from_fn(|| rig.tick()).map(|step| step.tokens).collect();
        assert_eq!(steps, [vec![1, 1], vec![Step::LAST_SAMPLED], vec![Step::LAST_SAMPLED]]);
    }
}

#[test]
fn a_stream_that_runs_ahead_does_not_make_a_prompts_steps_wait_for_each_other() {
    let mut rig = Rig::new(3, roomy(32));
    rig.stream(1, 1000);
    (0..5).for_each(|_| drop(rig.tick()));
    rig.stream(3200, 1);
    let steps: Vec<_> = (0..32).map(|_| rig.tick().unwrap()).collect();
    let decodes: Vec<_> = (2..32).filter(|&index| steps[index].rows.iter().any(|row| row.slot == 0)).collect();
    assert!(decodes.len() == 10 && decodes.windows(2).all(|pair| pair[1] - pair[0] == 3), "{decodes:?}");
}

#[test]
fn steered_streams_run_their_layers_before_their_permits_come_and_a_late_one_holds_up_only_one() {
    let mut rig = Rig::new(1, roomy(256));
    let permit = |rig: &mut Rig, id, until| {
        rig.scheduler.handle_permit(id, Permit { until, mask: None });
        rig.collect();
        rig.in_flight.iter().map(|(_, step)| (step.rows.len(), step.rows[0].output)).collect::<Vec<_>>()
    };
    let (hold, sample) = (OutputKind::Hold, OutputKind::Sample);
    for _ in 0..4 {
        let id = rig.stream(2, 9);
        rig.scheduler.handle_permit(id, Permit { until: 1, mask: None });
    }
    rig.tick();
    assert_eq!([1, 2, 3].map(|id| permit(&mut rig, id, 2)), [[(4, hold)]; 3]);
    assert_eq!(permit(&mut rig, 4, 2), [(4, hold), (4, sample), (4, hold)]);
    assert!(rig.in_flight[1].1.only_samples());

    (0..2).for_each(|_| drop(rig.tick()));
    assert_eq!([1, 2, 3].map(|id| permit(&mut rig, id, 3)), [[(4, hold)]; 3]);
    rig.tick();
    assert_eq!(permit(&mut rig, 3, 3), [(3, sample), (3, hold)]);
}

#[test]
fn steered_streams_that_do_not_fit_one_step_take_turns() {
    let mut rig = Rig::new(1, with_slots(96, 0));
    let permit_next = |rig: &mut Rig| {
        for id in 1..=96 {
            let until = rig.updates.get(&id).map_or(0, Vec::len) + 1;
            rig.scheduler.handle_permit(id, Permit { until, mask: None });
        }
    };
    (0..96).for_each(|_| _ = rig.stream(1, 100));
    permit_next(&mut rig);
    while rig.tick().is_some() {}
    for _ in 0..60 {
        permit_next(&mut rig);
        rig.tick();
    }
    let counts: BTreeSet<_> = rig.updates.values().map(Vec::len).collect();
    assert!(counts.last().unwrap() - counts.first().unwrap() <= 1, "{counts:?}");
}

#[test]
fn a_held_output_whose_permit_never_comes_keeps_no_pipeline_from_retiring() {
    let mut rig = Rig::new(1, roomy(256));
    let id = rig.stream(2, 9);
    rig.scheduler.handle_permit(id, Permit { until: 1, mask: None });
    while rig.tick().is_some() {}
    let now = Instant::now();
    let retired = [0, 500, 1500].map(|millis| {
        rig.scheduler.set_duty(0, Duty::Vacate, &mut rig.out);
        rig.scheduler.handle_tick("", 0, now + Duration::from_millis(millis), &mut rig.out);
        rig.scheduler.has_retired(0)
    });
    assert_eq!((retired, rig.scheduler.loads()[&None].waiting), ([false, false, true], 1));
}

#[test]
fn steered_streams_of_a_split_pipeline_wait_for_their_permits() {
    let mut rig = Rig::new(2, roomy(256));
    let id = rig.stream(2, 9);
    rig.scheduler.handle_permit(id, Permit { until: 1, mask: None });
    rig.tick();
    assert_eq!(rig.rows_in_flight(), [0; 0]);
    rig.scheduler.handle_permit(id, Permit { until: 2, mask: None });
    assert_eq!(rig.tick().unwrap().rows, [Row { slot: 0, len: 1, output: OutputKind::Sample }]);
}

#[test]
fn steps_with_prompts_have_one_size_however_many_streams_ride_along() {
    for streams in [1, 5, 16] {
        let mut rig = Rig::new(1, roomy(32));
        (0..streams).for_each(|_| _ = rig.stream(1, 100));
        rig.tick();
        rig.stream(1000, 1);
        let sizes: Vec<_> = (0..8).map(|_| rig.tick().unwrap().tokens.len()).collect();
        assert_eq!(sizes[2..], [32; 6], "{streams}");
    }
}

#[test]
fn a_prompt_too_short_to_fill_a_split_pipeline_goes_in_half_chunks() {
    for (stages, prompt_len, chunk) in [(2, 128, 32), (2, 127, 16), (4, 128, 16)] {
        let mut rig = Rig::new(stages, roomy(32));
        rig.stream(prompt_len, 1);
        assert_eq!(rig.tick().unwrap().tokens.len(), chunk);
    }
}

#[test]
fn a_key_with_few_jobs_does_not_wait_behind_a_key_with_many() {
    let mut rig = Rig::new(1, with_slots(4, 0));
    (0..100).for_each(|_| _ = rig.stream(1, 3));
    let others = [(); 2].map(|()| rig.submit(1, plain(vec![1], generate(3))));
    (0..8).for_each(|_| drop(rig.tick()));
    assert!(others.iter().all(|&id| rig.is_done(id)) && !rig.is_done(13));
}

#[test]
fn a_bad_row_fails_alone() {
    let mut rig = Rig::new(1, roomy(256));
    (0..2).for_each(|_| _ = rig.stream(1, 9));
    rig.collect();
    rig.answer(0, vec![RowOutput::NotFinite, RowOutput::Sampled(5, None)]).unwrap();
    rig.collect();
    assert_eq!(rig.updates, [(1, vec![Update::Failed(Failure::NotFinite)]), (2, vec![Update::Token(5, None)])].into());
}

#[test]
fn a_result_that_does_not_fit_its_step_is_refused() {
    let mut rig = Rig::new(1, roomy(256));
    rig.stream(1, 9);
    rig.collect();
    let token = |id| vec![RowOutput::Sampled(id, None)];
    for (number, outputs) in [(1, token(5)), (0, token(100)), (0, vec![]), (0, vec![RowOutput::Nothing])] {
        assert!(rig.answer(number, outputs).is_err());
    }
    rig.answer(0, token(5)).unwrap();
}
