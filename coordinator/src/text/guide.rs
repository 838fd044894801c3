//! Steers a reply token by token: closes a thought that has used its budget, keeps the answer to its grammar, and rules
//! out the end of a reply that is still too short.

use std::collections::VecDeque;

use llguidance::Matcher;
use skein_model::Tokenizer;

use super::grammar::cause;
use super::opening::END_OF_THOUGHT;
use crate::control::Permit;

#[derive(Clone)]
pub(crate) struct Rules {
    pub(crate) grammar: Option<Matcher>,
    /// Present if the reply begins with a thought.
    pub(crate) think_budget: Option<usize>,
    /// The tokens with which the model starts the user's turn.
    pub(crate) turn_endings: Vec<u32>,
    /// The tokens that end the reply. The guide is never shown one.
    pub(crate) stop_tokens: Vec<u32>,
    pub(crate) min_tokens: usize,
}

#[derive(Clone)]
pub(crate) struct Guide {
    vocab: usize,
    rules: Rules,
    phase: Phase,
    generated: usize,
}

#[derive(Clone)]
enum Phase {
    /// With the number of bytes of the closing tag that the thought ends in.
    Thinking(usize),
    /// With the tokens that close the thought for the model.
    Closing(VecDeque<u32>),
    Answering,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    GoOn,
    /// The reply is whole with this token.
    Last,
    /// The reply was whole before this token.
    Surplus,
}

impl Guide {
    pub(crate) fn new(vocab: usize, rules: Rules) -> Self {
        let phase = if rules.think_budget.is_some() { Phase::Thinking(0) } else { Phase::Answering };
        Self { vocab, rules, phase, generated: 0 }
    }

    pub(crate) fn turn_endings(tokenizer: &Tokenizer, end_of_turn: &str) -> Vec<u32> {
        let whole = |len| tokenizer.encode(end_of_turn.as_bytes().get(..len)?).ok().filter(|ids| ids.len() == 1);
        [1, 2].into_iter().filter_map(whole).flatten().collect()
    }

    /// A copy for another reply, which shares nothing that is locked.
    pub(crate) fn fork(&self) -> Self {
        let mut fork = self.clone();
        fork.rules.grammar = self.rules.grammar.as_ref().map(Matcher::deep_clone);
        fork
    }

    /// Without one, the guide's work is slight.
    pub(crate) fn has_grammar(&self) -> bool {
        self.rules.grammar.is_some()
    }

    /// What the model may do next.
    pub(crate) fn permit(&mut self) -> Result<Permit, String> {
        let next = self.generated + 1;
        match &self.phase {
            Phase::Closing(tokens) => {
                let mut allowed = TokenSet::none(self.vocab);
                allowed.add(tokens.iter().take(1));
                allowed.permit(next)
            }
            Phase::Thinking(_) if self.has_grammar() => self.free_until(next),
            Phase::Thinking(_) => self.free_until(self.rules.think_budget.unwrap_or(usize::MAX)),
            Phase::Answering => {
                let Some(grammar) = &mut self.rules.grammar else { return self.free_until(usize::MAX) };
                let mask = grammar.compute_mask_or_eos().map_err(|error| cause(&error.to_string()))?;
                let mut allowed = TokenSet::from_words(self.vocab, mask.as_slice());
                // A stop token in the middle of the answer would cut it off.
                allowed.remove(&self.rules.stop_tokens);
                let is_whole = mask.is_allowed(self.vocab as u32);
                if is_whole && (self.generated >= self.rules.min_tokens || allowed.is_empty()) {
                    allowed.add(&self.rules.turn_endings);
                    allowed.add(&self.rules.stop_tokens);
                }
                allowed.permit(next)
            }
        }
    }

    /// Only a thought needs the tokenizer.
    pub(crate) fn advance(&mut self, token: u32, tokenizer: Option<&Tokenizer>) -> Result<Verdict, String> {
        self.generated += 1;
        let tokens = match (&mut self.phase, tokenizer) {
            (Phase::Closing(tokens), _) => {
                tokens.pop_front();
                if tokens.is_empty() {
                    self.phase = Phase::Answering;
                }
                Vec::new()
            }
            (&mut Phase::Thinking(written), Some(tokenizer)) => self.think(written, token, tokenizer)?,
            _ => vec![token],
        };
        let Some(grammar) = self.rules.grammar.as_mut().filter(|_| !tokens.is_empty()) else {
            return Ok(Verdict::GoOn);
        };
        if self.rules.turn_endings.contains(&token) && grammar.validate_tokens(&tokens).is_ok_and(|valid| valid == 0) {
            return Ok(Verdict::Surplus);
        }
        grammar.consume_tokens(&tokens).map_err(|error| cause(&error.to_string()))?;
        Ok(if grammar.is_stopped() { Verdict::Last } else { Verdict::GoOn })
    }

    /// Allows any token, but for the stop tokens while the reply is too short.
    fn free_until(&self, until: usize) -> Result<Permit, String> {
        let Rules { stop_tokens, min_tokens, .. } = &self.rules;
        if self.generated >= *min_tokens || stop_tokens.is_empty() {
            return Ok(Permit { until, mask: None });
        }
        let mut allowed = TokenSet::from_words(self.vocab, &vec![u32::MAX; self.vocab.div_ceil(32)]);
        allowed.remove(stop_tokens);
        allowed.permit(until.min(*min_tokens))
    }

    /// Gives any tokens of the answer that came in one piece with the closing tag.
    fn think(&mut self, written: usize, token: u32, tokenizer: &Tokenizer) -> Result<Vec<u32>, String> {
        let encode = |bytes: &[u8]| tokenizer.encode(bytes).map_err(|error| error.to_string());
        let tail = [&END_OF_THOUGHT[..written], tokenizer.piece(token)].concat();
        if let Some(at) = memchr::memmem::find(&tail, END_OF_THOUGHT) {
            self.phase = Phase::Answering;
            return encode(tail[at + END_OF_THOUGHT.len()..].trim_ascii_start());
        }
        let written = (0..END_OF_THOUGHT.len()).rfind(|&len| tail.ends_with(&END_OF_THOUGHT[..len])).unwrap_or(0);
        let is_out_of_budget = self.rules.think_budget.is_some_and(|budget| self.generated >= budget);
        // A grammar begins after the line break that follows the tag, so that is written for the model.
        let grammar_is_next = self.has_grammar() && written + 1 == END_OF_THOUGHT.len();
        self.phase = if is_out_of_budget || grammar_is_next {
            Phase::Closing(encode(&[&END_OF_THOUGHT[written..], b"\n"].concat())?.into())
        } else {
            Phase::Thinking(written)
        };
        Ok(Vec::new())
    }
}

/// A bit for each token of the vocabulary.
struct TokenSet(Vec<u32>);

impl TokenSet {
    fn none(vocab: usize) -> Self {
        Self(vec![0; vocab.div_ceil(32)])
    }

    /// Bits beyond the vocabulary are left out.
    fn from_words(vocab: usize, words: &[u32]) -> Self {
        let mut words = words[..vocab.div_ceil(32)].to_vec();
        if let Some(partial) = words.get_mut(vocab / 32) {
            *partial &= (1 << (vocab % 32)) - 1;
        }
        Self(words)
    }

    fn add<'a>(&mut self, ids: impl IntoIterator<Item = &'a u32>) {
        for &id in ids {
            self.0[id as usize / 32] |= 1 << (id % 32);
        }
    }

    fn remove(&mut self, ids: &[u32]) {
        for &id in ids {
            self.0[id as usize / 32] &= !(1 << (id % 32));
        }
    }

    fn is_empty(&self) -> bool {
        self.0.iter().all(|&word| word == 0)
    }

    fn permit(self, until: usize) -> Result<Permit, String> {
        if self.is_empty() {
            return Err("the vocabulary has no token that could come next".into());
        }
        Ok(Permit { until, mask: Some(self.0.into()) })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::chat::{END_OF_TURN, Tool};
    use crate::text::{Answer, CallFormat, Cancellation, Compiler};

    /// What a model writes that takes any token which it is allowed.
    fn ramble(mut guide: Guide, world: &Tokenizer, seed: u64) -> String {
        let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), Vec::new());
        loop {
            let mask = guide.permit().unwrap().mask;
            let is_allowed = |id: &u32| mask.as_ref().is_none_or(|mask| mask[*id as usize / 32] >> (id % 32) & 1 == 1);
            let token = rng.choice((0..65_536).filter(is_allowed).collect::<Vec<_>>()).unwrap();
            let verdict = guide.advance(token, Some(world)).unwrap();
            bytes.extend(world.piece(token).iter().filter(|_| verdict != Verdict::Surplus));
            if verdict != Verdict::GoOn {
                return String::from_utf8_lossy(&bytes).into();
            }
        }
    }

    #[test]
    fn whatever_the_model_samples_fits_the_grammar() {
        let world = Tokenizer::open("world").unwrap();
        let compiler = Compiler::new(&world, 65_536, CallFormat::Fence).unwrap();
        let guide = |answer, tools: &[Tool], budget| {
            let grammar = Some(compiler.compile(answer, tools, &Cancellation::default()).unwrap());
            let turn_endings = Guide::turn_endings(&world, END_OF_TURN);
            let rules = Rules { grammar, think_budget: budget, turn_endings, stop_tokens: Vec::new(), min_tokens: 0 };
            Guide::new(65_536, rules)
        };
        let properties = json!({ "a": { "type": "string", "maxLength": 9 }, "b": { "enum": [1, "二"] } });
        let schema = json!({ "type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": false });
        let tool = Tool::named("f", schema.clone());
        for seed in 0..4 {
            let text = ramble(guide(Some(Answer::Json(schema.clone())), &[], Some(3)), &world, seed);
            let object: serde_json::Value = serde_json::from_str(text.split_once("</think>\n").unwrap().1).unwrap();
            assert!(object["a"].as_str().unwrap().chars().count() <= 9 && (object["b"] == 1 || object["b"] == "二"));

            let text = ramble(guide(Some(Answer::Regex("^a/[0-9]+$".into())), &[], None), &world, seed);
            assert!(text.len() > 2 && text.strip_prefix("a/").unwrap().bytes().all(|byte| byte.is_ascii_digit()));
            let choices = ["a", "a\"b\n", "是"].map(String::from);
            assert!(choices.contains(&ramble(guide(Some(Answer::Choice(choices.to_vec())), &[], None), &world, seed)));
            let call = ramble(guide(None, std::slice::from_ref(&tool), None), &world, seed);
            assert!(call.starts_with("```json\n{\"name\":\"f\",\"arguments\":{\"a\":") && call.ends_with("}}\n```"));
        }
    }
}
