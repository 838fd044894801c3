//! The arithmetic of the simulated model, and what a job gets from it with no coordinator in the way.

use skein_model::Tensor;
use skein_model::sampling::mix;

use crate::{Job, Logprobs, ModelId, Permit, State, Task, Update};

pub(super) fn solo(Job { model, prompt, task, initial_state, .. }: &Job) -> Vec<Update> {
    let start = initial_state.as_ref().map_or(0, |state| value_of(&state.tensors));
    let after =
        |count: usize| prompt[..count].iter().copied().fold(start, |state, token| advance(*model, state, token));
    let mut state = after(prompt.len());
    let params = match *task {
        Task::Generate(ref params) => params,
        Task::Score { from, top_logprobs } => {
            let scores = (from..prompt.len()).map(|at| logprobs(after(at), prompt[at], top_logprobs.unwrap_or(0)));
            return vec![Update::Scored(scores.collect())];
        }
        Task::Embed { layer } => return vec![Update::Embedded(vec![(state ^ layer) as f32])],
        Task::Save => return vec![Update::Saved(state_of(state))],
    };
    let mut updates = Vec::new();
    for samples in 0..params.max_tokens {
        let mask = params.permit.mask.as_ref().and_then(|_| permit(samples).mask);
        let token = sample(state, samples, mask.as_deref());
        updates.push(Update::Token(token, params.top_logprobs.map(|top| logprobs(state, token, top).into())));
        state = advance(*model, state, token);
    }
    [updates, vec![Update::Finished]].concat()
}

/// What a steered job may do after that many samples.
pub(super) fn permit(samples: usize) -> Permit {
    Permit { until: samples + 1, mask: Some([mix(samples as u32 + 1); 4].into()) }
}

pub(super) fn advance(model: ModelId, state: u32, token: u32) -> u32 {
    mix(state.wrapping_add(token + 1 + 1000 * model as u32)) >> 8
}

pub(super) fn sample(state: u32, samples: usize, mask: Option<&[u32]>) -> u32 {
    mix(state ^ samples as u32 ^ mask.map_or(0, |mask| mask[0])) % 90
}

pub(super) fn logprobs(state: u32, token: u32, top: usize) -> Logprobs {
    Logprobs { logprob: (state ^ token) as f32, top: vec![(state, 0.); top] }
}

pub(super) fn state_of(value: u32) -> State {
    [Tensor::from_f32("", &[1], vec![value as f32]).unwrap()].into()
}

pub(super) fn value_of(state: &State) -> u32 {
    state[0].to_f32()[0] as u32
}
