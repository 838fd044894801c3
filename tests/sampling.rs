//! Every back end's samples and logprobs, against the plain rule. That rule gets the logits of a twin slot in the same
//! step, so ids must agree exactly.

use skein_model::engine::{Capacity, Command, Engine, Logprobs, Mask, OutputKind, Plan, RowOutput, Step};
use skein_model::reference::{self, relative_error};
use skein_model::sampling::{Biases, Sampler, Sampling, mix, top_logprobs};
use skein_model::{Checkpoint, Shape, Weights};
use skein_worker::Device;

use crate::engines::{fixture, step, tolerance};
use crate::support::is_software;
use crate::support::models::{changed, path};

on_every_backend!(
    samples_and_their_logprobs_follow_the_rule + wgpu,
    top_logprobs_break_ties_by_id + wgpu,
    one_logit_that_is_not_finite_fails_a_row + wgpu,
    a_step_scores_more_rows_than_the_head_holds + wgpu,
    a_held_output_is_sampled_in_any_later_step + wgpu,
);

fn load(device: &Device, model: &Checkpoint, tokens: usize) -> Box<dyn Engine> {
    let capacity = Capacity { slots: 4, tokens, logit_rows: tokens };
    device.load(Plan::new(*model.shape(), 0..model.shape().layers, capacity).unwrap(), None, model).unwrap()
}

/// One small layer, and a vocabulary of any size.
fn model(vocab: usize) -> Checkpoint {
    Checkpoint::random(Shape { layers: 1, vocab, ..*fixture("v7").shape() }).unwrap()
}

/// The larger is shared among several blocks on CUDA, and gives every thread of a GPU many tokens.
fn vocabularies(device: &Device) -> [usize; 2] {
    if is_software(device) { [259, 4301] } else { [259, 40_003] }
}

/// Loads a model after `change` has seen its head, `[vocab, width]`.
fn load_changed(device: &Device, vocab: usize, change: impl Fn(&mut [f32], usize)) -> Box<dyn Engine> {
    let file = changed(&model(vocab), |desc, values| {
        if desc.name == "head.weight" {
            change(values, desc.shape[1]);
        }
    });
    load(device, &Checkpoint::open(path(&file)).unwrap(), 512)
}

fn text(len: usize, seed: u32, vocab: usize) -> Vec<u32> {
    (0..len as u32).map(|index| mix(seed << 16 | index) % vocab as u32).collect()
}

#[track_caller]
fn assert_logprobs(found: &Logprobs, logits: &[f32], token: u32, top: u8) {
    let expected = top_logprobs(logits, token, top.into());
    let ids = |logprobs: &Logprobs| logprobs.top.iter().map(|&(id, _)| id).collect::<Vec<_>>();
    assert_eq!(ids(found), ids(&expected));
    assert!((found.logprob - expected.logprob).abs() < 1e-5, "{found:?} for {expected:?}");
    for (&(id, logprob), &(_, wanted)) in found.top.iter().zip(&expected.top) {
        assert!((logprob - wanted).abs() < 1e-5, "{found:?} for {expected:?}");
        assert!(id != token || logprob == found.logprob, "token {token} has two logprobs in {found:?}");
    }
}

async fn samples_and_their_logprobs_follow_the_rule(device: Device) {
    let base = Sampling { top_p: 0.5, ..Sampling::PRESET };
    let settings = [
        base,
        Sampling::GREEDY,
        Sampling { temperature: 0., ..base },
        Sampling { top_p: 0., ..base },
        Sampling { top_p: 1., temperature: 0.7, ..base },
        Sampling { top_p: 0.05, temperature: 50., ..base },
        Sampling { top_p: 1., top_k: 5, presence_penalty: -1., ..base },
        Sampling { top_p: 0.9, top_k: 40, frequency_penalty: 3., penalty_decay: 0.5, ..base },
        Sampling { top_p: 1., min_p: 0.2, temperature: 3., ..base },
        // These repeat a few tokens, whose counts then decide.
        Sampling { temperature: 0., presence_penalty: -30., frequency_penalty: 2., penalty_decay: 0.8, ..base },
        Sampling { repetition_penalty: 1.3, ..Sampling::GREEDY },
        Sampling { repetition_penalty: 0.5, top_k: 3, ..base },
        // At this temperature, negative logits have a chance too.
        Sampling { repetition_penalty: 20., top_p: 1., temperature: 9., penalty_decay: 0., ..base },
    ];
    for vocab in vocabularies(&device) {
        let mut engine = load(&device, &model(vocab), 2);
        for (sampling, seed) in settings.into_iter().zip(u64::MAX - 99..) {
            let biases = Biases::from(&[(5, 2.5), (7, 1.), (200, -3.)][..3 * (seed % 2) as usize]);
            check_samples(&mut *engine, vocab, Sampling { seed, ..sampling }, biases);
        }
    }
}

fn check_samples(engine: &mut dyn Engine, vocab: usize, sampling: Sampling, biases: Biases) {
    let history = vec![7, 8, 7];
    let prompt_ids = sampling.penalised_ids(&text(vocab / 2, 1, vocab));
    let mut plain = Sampler::new(sampling, &history).with_prompt(&prompt_ids).with_biases(biases.clone());
    let mut commands = vec![
        Command::Reset { slot: 0 },
        Command::Reset { slot: 1 },
        Command::SetSampler { slot: 0, sampling, biases, prompt_ids, history },
    ];
    for position in 0..24 {
        let top = [None, Some(0), Some(1), Some(20)][position as usize % 4];
        let kind = top.map_or(OutputKind::Sample, |top| OutputKind::SampleWithLogprobs { top });
        let rows = [(0, vec![Step::LAST_SAMPLED], kind), (1, vec![plain.last.unwrap()], OutputKind::Logits)];
        let mut next = Step { commands: std::mem::take(&mut commands), ..step(rows) };
        if position % 3 == 1 {
            let mask: Mask = (0..vocab.div_ceil(32) as u32).map(|word| mix(word + position) & mix(word + 99)).collect();
            next.masks.push((0, mask));
        }

        let rows = engine.run(&next, &[]).unwrap().rows;
        let logits = rows[1].values();
        let token = plain.sample(logits, next.masks.first().map(|(_, mask)| &**mask)).unwrap();
        assert_eq!(rows[0].token(), Some(token), "at position {position} of {sampling:?}");
        match top {
            Some(top) => assert_logprobs(&rows[0].logprobs()[0], logits, token, top),
            None => assert_eq!(rows[0].logprobs(), []),
        }
    }
}

async fn top_logprobs_break_ties_by_id(device: Device) {
    // A few rows share the card, and many have a block each.
    let lengths: &[usize] = if is_software(&device) { &[2] } else { &[2, 150] };
    // The first vocabulary has fewer tokens than are asked for.
    for vocab in [11].into_iter().chain(vocabularies(&device)) {
        // Each token ties with its neighbour and with some far away, or else with all.
        for distinct in [vocab / 7, 1] {
            let mut engine = load_changed(&device, vocab, |head, width| {
                for id in (0..vocab).rev() {
                    let source = id / 2 % distinct * width;
                    head.copy_within(source..source + width, id * width);
                }
            });
            for &len in lengths {
                let tokens = text(len, 2, vocab);
                let targets = text(len, 3, vocab);
                let rows = [(0, tokens.clone(), OutputKind::Score { top: 20 }), (1, tokens, OutputKind::Logits)];
                let rows = engine.run(&Step { targets: targets.clone(), ..step(rows) }, &[]).unwrap().rows;
                assert_eq!(rows[0].logprobs().len(), len);
                for ((found, logits), target) in
                    rows[0].logprobs().iter().zip(rows[1].values().chunks(vocab)).zip(targets)
                {
                    assert_eq!(found.top[0].1, found.top[1].1, "the model has no ties");
                    assert_logprobs(found, logits, target, 20);
                }
            }
        }
    }
}

async fn one_logit_that_is_not_finite_fails_a_row(device: Device) {
    for vocab in vocabularies(&device) {
        let last = vocab as u32 - 1;
        let mut engine = load_changed(&device, vocab, |head, width| head[(vocab - 1) * width] = f32::NAN);
        // Neither a penalty, a bias nor a mask hides it.
        let set_sampler = |slot| Command::SetSampler {
            slot,
            sampling: Sampling { repetition_penalty: 2., ..Sampling::PRESET },
            biases: [(last, -100.)].into(),
            prompt_ids: vec![1],
            history: vec![last],
        };
        let kinds = [
            OutputKind::Sample,
            OutputKind::SampleWithLogprobs { top: 5 },
            OutputKind::Score { top: 0 },
            OutputKind::Score { top: 20 },
        ];
        let mut next = step(kinds.into_iter().enumerate().map(|(slot, kind)| (slot, vec![3], kind)));
        next.commands = vec![set_sampler(0), set_sampler(1)];
        next.masks = vec![(1, vec![1; vocab.div_ceil(32)].into())];
        next.targets = vec![4, 4];
        assert_eq!(engine.run(&next, &[]).unwrap().rows, vec![RowOutput::NotFinite; 4]);
    }
}

/// The twin's logits are read in the head's last window, and the scores lie in all three.
async fn a_step_scores_more_rows_than_the_head_holds(device: Device) {
    const VOCAB: usize = 259;
    const LEN: usize = 600;
    let mut engine = load(&device, &model(VOCAB), 4 * LEN);
    let tokens = text(LEN, 4, VOCAB);
    let targets = text(2 * LEN, 5, VOCAB);
    let score = OutputKind::Score { top: 1 };
    let kinds = [score, OutputKind::Logits, score, score];
    let mut next = step(kinds.into_iter().enumerate().map(|(slot, kind)| (slot, tokens.clone(), kind)));
    next.targets = [&targets[..], &targets[..LEN]].concat();
    let rows = engine.run(&next, &[]).unwrap().rows;

    // Windows of other sizes may be multiplied by other kernels, which round differently.
    let found: Vec<_> = rows.iter().flat_map(RowOutput::logprobs).collect();
    assert_eq!(found.len(), 3 * LEN);
    for ((found, logits), target) in found.into_iter().zip(rows[1].values().chunks(VOCAB).cycle()).zip(next.targets) {
        let expected = top_logprobs(logits, target, 1);
        assert!((found.logprob - expected.logprob).abs() < 1e-4, "{found:?} for {expected:?}");
        assert!((found.top[0].1 - expected.top[0].1).abs() < 1e-4, "{found:?} for {expected:?}");
    }
}

/// There are enough slots for deferred writes. In each round, some outputs are from the batch just before, which may
/// still run, and some from an earlier one.
async fn a_held_output_is_sampled_in_any_later_step(device: Device) {
    const SLOTS: usize = 40;
    const PROMPT: usize = 16;
    let model = fixture("v7");
    let Shape { layers, vocab, .. } = *model.shape();
    let plan = Plan::new(*model.shape(), 0..layers, Capacity { slots: SLOTS, tokens: 1024, logit_rows: SLOTS });
    let mut engine = device.load(plan.unwrap(), None, &model).unwrap();
    let sample = |slot| (slot, Vec::new(), OutputKind::SampleWithLogprobs { top: 20 });
    assert!(engine.submit(&step([sample(3)]), &[]).unwrap_err().to_string().contains("slot 3 holds no output"));

    let mut texts: Vec<_> = (0..SLOTS as u32).map(|slot| text(PROMPT, slot, vocab)).collect();
    let greedy = |slot| Command::SetSampler {
        slot,
        sampling: Sampling::GREEDY,
        biases: Biases::default(),
        prompt_ids: vec![],
        history: vec![],
    };
    engine.run(&Step { commands: (0..SLOTS as u32).map(greedy).collect(), ..Step::default() }, &[]).unwrap();
    for round in 0..3 {
        let (early, late): (Vec<_>, Vec<_>) = (0..SLOTS).partition(|slot| slot % 4 < round);
        let hold = |slots: Vec<usize>| {
            let input = |slot: usize| if round == 0 { texts[slot].clone() } else { vec![Step::LAST_SAMPLED] };
            step(slots.into_iter().map(|slot| (slot, input(slot), OutputKind::Hold)))
        };
        let allowed = |slot: usize| 7 * slot + round;
        let only = |id: usize| (0..vocab.div_ceil(32)).map(|word| u32::from(word == id / 32) << (id % 32)).collect();
        let masks = (0..SLOTS).step_by(3).map(|slot| (slot as u32, only(allowed(slot) % vocab))).collect();

        let mut outputs = Vec::new();
        let steps = [hold(early), hold(late), Step { masks, ..step((0..SLOTS).map(sample)) }];
        let steps: Vec<_> = steps.into_iter().filter(|step| !step.rows.is_empty()).collect();
        for step in &steps {
            while !engine.has_room() {
                outputs.extend(engine.poll().unwrap());
            }
            engine.submit(step, &[]).unwrap();
        }
        while outputs.len() < steps.len() {
            outputs.extend(engine.poll().unwrap());
        }

        let expected = reference::forward(&model, &texts, 1).unwrap().logits;
        for (slot, row) in outputs.pop().unwrap().rows.iter().enumerate() {
            let (token, top) = (row.token().unwrap(), &row.logprobs()[0].top);
            assert_eq!(token, if slot % 3 == 0 { (allowed(slot) % vocab) as u32 } else { top[0].0 });
            let found: Vec<_> = top.iter().map(|&(_, logprob)| logprob).collect();
            let wanted: Vec<_> = top.iter().map(|&(id, _)| top_logprobs(&expected[slot][0], id, 0).logprob).collect();
            assert!(relative_error(&found, &wanted) <= tolerance(&device), "slot {slot} in round {round}");
            texts[slot].push(token);
        }
    }
}
