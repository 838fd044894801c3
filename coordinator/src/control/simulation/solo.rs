//! The arithmetic of the simulated model, and what a request gets from it with no coordinator in the way.

use skein_model::Tensor;
use skein_model::sampling::mix;

use crate::control::*;

pub(super) fn solo(Job { prompt, task, initial_state, .. }: &Job) -> Vec<Update> {
    let start = initial_state.as_ref().map_or(0, |initial_state| value_of(&initial_state.tensors));
    let after = |count: usize| prompt[..count].iter().copied().fold(start, advance);
    let score = |state: u32, token: u32, ranks: Option<usize>| Score {
        logprob: (state ^ token) as f32,
        ranks: vec![(state, 0.); ranks.unwrap_or(0)],
    };
    let (mut state, mut updates) = (after(prompt.len()), Vec::new());
    let params = match *task {
        Task::Generate(ref params) => params,
        Task::Score { from, ranks } => {
            return vec![Update::Scored((from..prompt.len()).map(|at| score(after(at), prompt[at], ranks)).collect())];
        }
        Task::Embed { layer } => return vec![Update::Embedded(vec![(state ^ layer) as f32])],
        Task::Save => return vec![Update::Saved(state_of(state))],
    };
    for samples in 0..params.max_tokens {
        let token = draw(state, samples, params.permit.mask.as_ref().and_then(|_| permit(samples).mask).as_deref());
        if Some(token) == params.end_of_text {
            return [updates, vec![Update::Finished(Finish::Stop)]].concat();
        }
        updates.push(Update::Token(token, params.ranks.map(|_| score(state, token, params.ranks).into())));
        state = advance(state, token);
    }
    [updates, vec![Update::Finished(Finish::Length)]].concat()
}

/// What a steered request may do after that many samples.
pub(super) fn permit(samples: usize) -> Permit {
    Permit { until: samples + 1, mask: Some([mix(samples as u32 + 1); 4].into()) }
}

pub(super) fn advance(state: u32, token: u32) -> u32 {
    mix(state.wrapping_add(token + 1)) >> 8
}

pub(super) fn draw(state: u32, samples: usize, mask: Option<&[u32]>) -> u32 {
    mix(state ^ samples as u32 ^ mask.map_or(0, |mask| mask[0])) % 90
}

pub(super) fn state_of(value: u32) -> State {
    [Tensor::from_f32("", &[1], vec![value as f32]).unwrap()].into()
}

pub(super) fn value_of(state: &State) -> u32 {
    state[0].to_f32()[0] as u32
}
