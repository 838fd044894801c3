//! Tells the special tokens that a template writes from the same letters in a user's text.
//!
//! Before a template is compiled, each special token in it is replaced by a mark: one of Unicode's noncharacters, which
//! exist for such internal use. Users' text is cleared of those. So only the template can write a mark, however it
//! joins, cuts or rewrites that text.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::RangeInclusive;

/// It stands for a message, to show where a template puts that.
pub(super) const PLACEHOLDER: char = '\u{fdd0}';
const MARKS: RangeInclusive<char> = '\u{fdd1}'..='\u{fdef}';
pub(crate) const MARK_BYTES: usize = PLACEHOLDER.len_utf8();

pub(crate) struct Marks {
    /// The longest name comes first, since it may hold a shorter one.
    tokens: Vec<Marked>,
}

struct Marked {
    mark: char,
    name: String,
    id: u32,
}

impl Marks {
    /// Gives a mark to each of the special tokens that occurs in any of the texts.
    pub(super) fn new(special_tokens: &BTreeMap<String, u32>, texts: &[&str]) -> Result<Self, String> {
        let mut used = Vec::from_iter(special_tokens);
        used.retain(|(name, _)| texts.iter().any(|text| text.contains(*name)));
        used.sort_by_key(|(name, _)| Reverse(name.len()));
        if used.len() > MARKS.count() {
            return Err(format!("it writes {} special tokens, and Skein allows {}", used.len(), MARKS.count()));
        }
        let tokens = MARKS.zip(used).map(|(mark, (name, &id))| Marked { mark, name: name.clone(), id });
        Ok(Self { tokens: tokens.collect() })
    }

    /// Only for the template's own text.
    pub(super) fn mark(&self, text: &str) -> String {
        self.tokens.iter().fold(cleared(text), |text, token| text.replace(&token.name, &token.mark.to_string()))
    }

    /// The text with the names of its special tokens.
    pub(crate) fn spell(&self, text: &str) -> String {
        self.tokens.iter().fold(text.to_owned(), |text, token| text.replace(token.mark, &token.name))
    }

    pub(crate) fn id(&self, letter: char) -> Option<u32> {
        self.tokens.iter().find(|token| token.mark == letter).map(|token| token.id)
    }

    pub(super) fn of_id(&self, id: u32) -> Option<char> {
        self.tokens.iter().find(|token| token.id == id).map(|token| token.mark)
    }
}

pub(crate) fn is_mark(letter: char) -> bool {
    MARKS.contains(&letter)
}

/// The text with U+FFFD in the place of anything that could pass for a mark.
pub(super) fn cleared(text: &str) -> String {
    text.replace(|letter| letter == PLACEHOLDER || is_mark(letter), "\u{fffd}")
}
