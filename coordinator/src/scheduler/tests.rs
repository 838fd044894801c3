//! The scheduler against a pipeline whose "state" is a hash of the tokens read, so any token that is lost, repeated or
//! sent to the wrong slot changes all that follows.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use skein_model::engine::{Command, Output};
use skein_model::sampling::{Sampling, mix};

use super::*;

const END_OF_TEXT: u32 = 0;

fn advance(state: u32, token: u32) -> u32 {
    mix(state.wrapping_add(token + 1))
}

fn draw(state: u32, draws: usize) -> u32 {
    mix(state ^ draws as u32) % 40
}

fn generate(prompt: Vec<u32>, max_tokens: usize, end_of_text: Option<u32>) -> Work {
    Work { prompt, goal: Goal::Generate { sampling: Sampling::GREEDY, max_tokens, end_of_text } }
}

/// What a request gets with no scheduler in the way.
fn solo(Work { prompt, goal }: &Work) -> Vec<Update> {
    let states: Vec<u32> = (1..=prompt.len()).map(|end| prompt[..end].iter().copied().fold(0, advance)).collect();
    let Goal::Generate { max_tokens, end_of_text, .. } = *goal else {
        return vec![Update::Scored(
            states.iter().zip(&prompt[1..]).map(|(state, target)| (state ^ target) as f32).collect(),
        )];
    };
    let (mut state, mut updates) = (states[states.len() - 1], Vec::new());
    for draws in 0..max_tokens {
        let token = draw(state, draws);
        if Some(token) == end_of_text {
            return [updates, vec![Update::Finished(Finish::Stop)]].concat();
        }
        updates.push(Update::Token(token));
        state = advance(state, token);
    }
    [updates, vec![Update::Finished(Finish::Length)]].concat()
}

#[derive(Clone, Copy)]
struct Slot {
    state: u32,
    draws: usize,
    last: u32,
}

struct World {
    scheduler: Scheduler,
    stages: usize,
    capacity: Capacity,
    slots: Vec<Slot>,
    in_flight: VecDeque<Step>,
    updates: BTreeMap<SequenceId, Vec<Update>>,
}

impl World {
    fn new(stages: usize, capacity: Capacity, prefill_chunk: usize) -> Self {
        let scheduler = Scheduler::new(prefill_chunk);
        let mut world =
            Self { scheduler, stages, capacity, slots: vec![], in_flight: VecDeque::new(), updates: BTreeMap::new() };
        world.replace_pipeline();
        world
    }

    fn replace_pipeline(&mut self) -> Vec<SequenceId> {
        let abandoned = self.scheduler.handle_loss();
        self.in_flight.clear();
        self.slots = vec![Slot { state: 77, draws: 77, last: 77 }; self.capacity.slots];
        self.scheduler.handle_ready(self.stages, self.capacity);
        abandoned
    }

    /// Fills the pipeline and finishes its oldest step, which it returns.
    fn tick(&mut self) -> Option<Step> {
        self.in_flight.extend(std::iter::from_fn(|| self.scheduler.poll_step()));
        assert!(self.in_flight.len() <= self.stages + 1);
        let step = self.in_flight.pop_front()?;
        let output = self.execute(&step);
        for (id, update) in self.scheduler.handle_result(&output.tokens, &output.logprobs).unwrap() {
            self.updates.entry(id).or_default().push(update);
        }
        Some(step)
    }

    fn execute(&mut self, step: &Step) -> Output {
        assert!(step.tokens.len() <= self.capacity.tokens && step.picks().len() <= self.capacity.picks);
        assert!(self.stages == 1 || !step.tokens.contains(&Step::LAST_SAMPLED));
        for command in &step.commands {
            match command {
                Command::Reset { slot } => self.slots[*slot as usize].state = 0,
                Command::SetSampler { slot, history, .. } => self.slots[*slot as usize].draws = history.len(),
            }
        }
        let (mut tokens, mut targets, mut output) = (step.tokens.iter(), step.targets.iter(), Output::default());
        for row in &step.rows {
            assert_eq!(step.rows.iter().filter(|other| other.slot == row.slot).count(), 1);
            let slot = &mut self.slots[row.slot as usize];
            for &token in tokens.by_ref().take(row.len as usize) {
                slot.state = advance(slot.state, if token == Step::LAST_SAMPLED { slot.last } else { token });
                if row.want == Want::Score {
                    output.logprobs.push((slot.state ^ targets.next().unwrap()) as f32);
                }
            }
            if row.want == Want::Sample {
                slot.last = draw(slot.state, slot.draws);
                slot.draws += 1;
                output.tokens.push(slot.last);
            }
        }
        output
    }

    fn is_done(&self, id: SequenceId) -> bool {
        self.updates.get(&id).is_some_and(|updates| !matches!(updates.last(), Some(Update::Token(_))))
    }
}

#[derive(Debug, Clone)]
enum Event {
    Submit(Work),
    Tick,
    Cancel(SequenceId),
    Pause(SequenceId),
    Loss,
}

fn event() -> impl Strategy<Value = Event> {
    let prompt = |least| prop::collection::vec(0..40u32, least..30);
    prop_oneof![
        6 => (prompt(1), 1..20usize).prop_map(|(prompt, max)| Event::Submit(generate(prompt, max, Some(END_OF_TEXT)))),
        2 => prompt(2).prop_map(|prompt| Event::Submit(Work { prompt, goal: Goal::Score })),
        30 => Just(Event::Tick),
        2 => (0..20u64).prop_map(Event::Cancel),
        2 => (0..20u64).prop_map(Event::Pause),
        1 => Just(Event::Loss),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_request_gets_what_it_would_alone(
        (stages, slots, tokens, picks, chunk) in (1..4usize, 1..8usize, 1..24usize, 1..8usize, 1..16usize),
        events in prop::collection::vec(event(), 0..120),
    ) {
        let mut world = World::new(stages, Capacity { slots, tokens, picks }, chunk);
        let (mut submitted, mut dropped) = (Vec::new(), Vec::new());
        for event in events {
            match event {
                Event::Submit(work) => {
                    world.scheduler.handle_submit(submitted.len() as u64, work.clone());
                    submitted.push(work);
                }
                Event::Tick => drop(world.tick()),
                Event::Cancel(id) => {
                    world.scheduler.handle_cancel(id);
                    dropped.extend((id < submitted.len() as u64).then_some(id));
                }
                Event::Pause(id) => world.scheduler.handle_pause(id, true),
                Event::Loss => dropped.extend(world.replace_pipeline()),
            }
        }
        (0..20).for_each(|id| world.scheduler.handle_pause(id, false));
        while world.tick().is_some() {}

        for (work, id) in submitted.iter().zip(0..) {
            let updates = world.updates.remove(&id).unwrap_or_default();
            let mut expected = solo(work);
            if dropped.contains(&id) {
                expected.truncate(updates.len());
            }
            prop_assert_eq!(updates, expected);
        }
        prop_assert_eq!((world.scheduler.running(), world.scheduler.waiting()), (0, (0, 0)));
        prop_assert_eq!(world.scheduler.pipeline.unwrap().free_slots.len(), slots);
    }
}

const ROOMY: Capacity = Capacity { slots: 64, tokens: 256, picks: 64 };

#[test]
fn a_short_request_passes_a_long_prompt_while_a_stream_keeps_its_pace() {
    let mut world = World::new(1, ROOMY, 32);
    world.scheduler.handle_submit(0, generate(vec![1], 1000, None));
    world.scheduler.handle_submit(1, generate(vec![2; 32_000], 1, None));
    world.scheduler.handle_submit(2, generate(vec![3; 10], 5, None));
    world.tick();
    for _ in 0..7 {
        assert!(world.tick().unwrap().tokens.len() <= 32 + 2);
    }
    assert!(world.is_done(2) && !world.is_done(1));
    assert_eq!(world.updates[&0].len(), 8);
}

#[test]
fn short_prompts_do_not_starve_a_long_one() {
    let mut world = World::new(2, ROOMY, 32);
    world.scheduler.handle_submit(0, generate(vec![1; 160], 1, None));
    (1..200).for_each(|id| world.scheduler.handle_submit(id, generate(vec![2; 8], 1, None)));
    (0..10).for_each(|_| drop(world.tick()));
    assert!(world.is_done(0));
}

#[test]
fn every_stage_has_a_share_of_the_streams() {
    let mut world = World::new(3, ROOMY, 256);
    (0..12).for_each(|id| world.scheduler.handle_submit(id, generate(vec![1], 100, None)));
    world.tick();
    assert_eq!(world.tick().unwrap().rows.len(), 4);
    assert_eq!(world.in_flight.iter().map(|step| step.rows.len()).collect::<Vec<_>>(), [4, 4]);
}

#[test]
fn one_stage_runs_ahead_but_not_past_the_budget() {
    let mut world = World::new(1, ROOMY, 256);
    world.scheduler.handle_submit(0, generate(vec![1, 2], 3, None));
    let steps: Vec<_> = std::iter::from_fn(|| world.tick()).map(|step| step.tokens).collect();
    assert_eq!(steps, [vec![1, 2], vec![Step::LAST_SAMPLED], vec![Step::LAST_SAMPLED]]);
}

#[test]
fn a_sequence_is_given_up_after_three_losses() {
    let mut world = World::new(1, ROOMY, 256);
    world.scheduler.handle_submit(0, generate(vec![1], 100, None));
    let losses = [(); 3].map(|()| world.tick().map(|_| world.replace_pipeline()).unwrap());
    assert_eq!(losses, [vec![], vec![], vec![0]]);
}

#[test]
fn a_bad_row_fails_alone_and_a_bad_result_is_refused() {
    let mut scheduler = World::new(1, ROOMY, 256).scheduler;
    (0..2).for_each(|id| scheduler.handle_submit(id, generate(vec![1], 9, None)));
    assert!(scheduler.poll_step().is_some() && scheduler.poll_step().is_some());
    let updates = scheduler.handle_result(&[Output::NOT_FINITE, 5], &[]).unwrap();
    assert_eq!(updates, [(1, Update::NotFinite), (0, Update::Token(5))]);
    assert_eq!(scheduler.handle_result(&[5], &[]), Err(Mismatch));
}
