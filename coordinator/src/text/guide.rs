//! Steers a reply token by token: closes a thought that has used its budget, and keeps the answer to its grammar.

use std::collections::VecDeque;

use llguidance::Matcher;
use skein_model::Tokenizer;
use skein_model::engine::Mask;

use super::chat::END_OF_TURN;
use super::grammar::cause;
use super::opening::END_OF_THOUGHT;
use crate::control::Permit;

#[derive(Clone)]
pub(crate) struct Guide {
    vocab: usize,
    grammar: Option<Matcher>,
    /// The tokens with which the model says that it is done.
    endings: Vec<u32>,
    /// The last bytes of the thought, while it lasts.
    thought: Option<Vec<u8>>,
    budget: usize,
    /// The tokens that close the thought.
    forced: VecDeque<u32>,
    drawn: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    GoOn,
    /// The reply is whole with this token, or was whole before it.
    Last,
    Surplus,
}

impl Guide {
    /// `budget` is present if the reply begins with a thought.
    pub(crate) fn new(vocab: usize, grammar: Option<Matcher>, endings: Vec<u32>, budget: Option<usize>) -> Self {
        let (thought, forced) = (budget.map(|_| Vec::new()), VecDeque::new());
        Self { vocab, grammar, endings, thought, budget: budget.unwrap_or(0), forced, drawn: 0 }
    }

    /// The tokens with which a model starts the user's turn.
    pub(crate) fn chat_endings(tokenizer: &Tokenizer) -> Vec<u32> {
        let whole = |len| tokenizer.encode(&END_OF_TURN.as_bytes()[..len]).ok().filter(|ids| ids.len() == 1);
        [1, 2].into_iter().filter_map(whole).flatten().collect()
    }

    /// A copy for another reply, which shares nothing that is locked.
    pub(crate) fn fork(&self) -> Self {
        Self { grammar: self.grammar.as_ref().map(Matcher::deep_clone), ..self.clone() }
    }

    /// What the model may do next.
    pub(crate) fn permit(&mut self) -> Result<Permit, String> {
        let until = self.drawn + 1;
        let mut words = vec![0u32; self.vocab.div_ceil(32)];
        let extra = match (&mut self.grammar, self.forced.front()) {
            (_, Some(forced)) => std::slice::from_ref(forced),
            (None, _) if self.thought.is_some() => return Ok(Permit { until: self.budget, mask: None }),
            (None, _) => return Ok(Permit::FREE),
            (Some(_), _) if self.thought.is_some() => return Ok(Permit { until, mask: None }),
            (Some(grammar), _) => {
                let allowed = grammar.compute_mask_or_eos().map_err(|error| cause(&error.to_string()))?;
                words.iter_mut().zip(allowed.as_slice()).for_each(|(word, allowed)| *word = *allowed);
                words.get_mut(self.vocab / 32).into_iter().for_each(|word| *word &= (1 << (self.vocab % 32)) - 1);
                if allowed.is_allowed(self.vocab as u32) { &self.endings[..] } else { &[] }
            }
        };
        extra.iter().for_each(|&id| words[id as usize / 32] |= 1 << (id % 32));
        if words.iter().all(|&word| word == 0) {
            return Err("the vocabulary has no token that could come next".into());
        }
        Ok(Permit { until, mask: Some(Mask::from(words)) })
    }

    pub(crate) fn advance(&mut self, token: u32, tokenizer: &Tokenizer) -> Result<Verdict, String> {
        self.drawn += 1;
        if self.forced.pop_front().is_some() {
            return Ok(Verdict::GoOn);
        }
        let tokens = if self.thought.is_some() { self.think(tokenizer.piece(token), tokenizer)? } else { vec![token] };
        let Some(grammar) = self.grammar.as_mut().filter(|_| !tokens.is_empty()) else { return Ok(Verdict::GoOn) };
        if self.endings.contains(&token) && grammar.validate_tokens(&tokens).is_ok_and(|valid| valid == 0) {
            return Ok(Verdict::Surplus);
        }
        grammar.consume_tokens(&tokens).map_err(|error| cause(&error.to_string()))?;
        Ok(if grammar.is_stopped() { Verdict::Last } else { Verdict::GoOn })
    }

    /// Gives any tokens of the answer that came in one piece with the closing tag.
    fn think(&mut self, piece: &[u8], tokenizer: &Tokenizer) -> Result<Vec<u32>, String> {
        let encode = |bytes: &[u8]| tokenizer.encode(bytes).map_err(|error| error.to_string());
        let tail = [&self.thought.take().unwrap_or_default(), piece].concat();
        if let Some(at) = memchr::memmem::find(&tail, END_OF_THOUGHT) {
            return encode(tail[at + END_OF_THOUGHT.len()..].trim_ascii_start());
        }
        let written = (0..END_OF_THOUGHT.len()).rfind(|&len| tail.ends_with(&END_OF_THOUGHT[..len])).unwrap_or(0);
        // A grammar begins after the line break that follows the tag, so that is written for the model.
        if self.drawn >= self.budget || (self.grammar.is_some() && written + 1 == END_OF_THOUGHT.len()) {
            self.forced = encode(&[&END_OF_THOUGHT[written..], b"\n"].concat())?.into();
        } else {
            self.thought = Some(END_OF_THOUGHT[..written].into());
        }
        Ok(Vec::new())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::chat::Tool;
    use crate::text::{Answer, Compiler};

    /// What a model writes that takes any token which it is allowed.
    fn ramble(mut guide: Guide, world: &Tokenizer, seed: u64) -> String {
        let (mut rng, mut bytes) = (fastrand::Rng::with_seed(seed), Vec::new());
        loop {
            let mask = guide.permit().unwrap().mask;
            let is_allowed = |id: &u32| mask.as_ref().is_none_or(|mask| mask[*id as usize / 32] >> (id % 32) & 1 == 1);
            let token = rng.choice((0..65_536).filter(is_allowed).collect::<Vec<_>>()).unwrap();
            let verdict = guide.advance(token, world).unwrap();
            bytes.extend(world.piece(token).iter().filter(|_| verdict != Verdict::Surplus));
            if verdict != Verdict::GoOn {
                return String::from_utf8_lossy(&bytes).into();
            }
        }
    }

    #[test]
    fn whatever_the_model_draws_fits_the_grammar() {
        let world = Tokenizer::open("world").unwrap();
        let compiler = Compiler::new(&world, 65_536).unwrap();
        let guide = |answer, tools: &[Tool], budget| {
            Guide::new(65_536, Some(compiler.compile(answer, tools).unwrap()), Guide::chat_endings(&world), budget)
        };
        let properties = json!({ "a": { "type": "string", "maxLength": 9 }, "b": { "enum": [1, "二"] } });
        let schema = json!({ "type": "object", "properties": properties, "required": ["a", "b"], "additionalProperties": false });
        let tool = Tool { name: "f".into(), description: String::new(), parameters: schema.clone() };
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
