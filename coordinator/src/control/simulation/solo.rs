//! The arithmetic of the simulated model, and what a request gets from it with no coordinator in the way.

use skein_model::Tensor;
use skein_model::sampling::mix;

use crate::control::*;

pub(super) fn solo(Work { prompt, goal, origin, .. }: &Work) -> Vec<Update> {
    let start = origin.as_ref().map_or(0, |origin| value_of(&origin.tensors));
    let after = |count: usize| prompt[..count].iter().copied().fold(start, advance);
    let score = |state: u32, token: u32, ranks: Option<usize>| Score {
        logprob: (state ^ token) as f32,
        ranks: vec![(state, 0.); ranks.unwrap_or(0)],
    };
    let (mut state, mut updates) = (after(prompt.len()), Vec::new());
    let drawing = match *goal {
        Goal::Generate(ref drawing) => drawing,
        Goal::Score { from, ranks } => {
            return vec![Update::Scored((from..prompt.len()).map(|at| score(after(at), prompt[at], ranks)).collect())];
        }
        Goal::Embed { layer } => return vec![Update::Embedded(vec![(state ^ layer) as f32])],
        Goal::Save => return vec![Update::Saved(state_of(state))],
    };
    for draws in 0..drawing.max_tokens {
        let token = draw(state, draws, drawing.permit.mask.as_ref().and_then(|_| permit(draws).mask).as_deref());
        if Some(token) == drawing.end_of_text {
            return [updates, vec![Update::Finished(Finish::Stop)]].concat();
        }
        updates.push(Update::Token(token, drawing.ranks.map(|_| score(state, token, drawing.ranks).into())));
        state = advance(state, token);
    }
    [updates, vec![Update::Finished(Finish::Length)]].concat()
}

/// What a steered request may do after that many draws.
pub(super) fn permit(draws: usize) -> Permit {
    Permit { until: draws + 1, mask: Some([mix(draws as u32 + 1); 4].into()) }
}

pub(super) fn advance(state: u32, token: u32) -> u32 {
    mix(state.wrapping_add(token + 1)) >> 8
}

pub(super) fn draw(state: u32, draws: usize, mask: Option<&[u32]>) -> u32 {
    mix(state ^ draws as u32 ^ mask.map_or(0, |mask| mask[0])) % 90
}

pub(super) fn state_of(value: u32) -> State {
    [Tensor::from_f32("", &[1], vec![value as f32]).unwrap()].into()
}

pub(super) fn value_of(state: &State) -> u32 {
    state[0].to_f32()[0] as u32
}
