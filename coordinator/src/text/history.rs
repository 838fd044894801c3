//! Tidies a chat's history. Clients and other models leave empty turns, split turns, old thoughts and broken calls in
//! it, and the model has been trained on none of those.

use serde_json::Value;

use super::call_shapes;
use super::chat::Turn;

const THOUGHT_TAGS: [(&str, &str); 2] = [("<think>", "</think>"), ("<thinking>", "</thinking>")];

#[derive(Debug, PartialEq)]
pub(crate) struct History {
    pub(crate) turns: Vec<Turn>,
    /// The assistant's words, if the chat ends with them. The reply continues them.
    pub(crate) unfinished: Option<String>,
}

impl History {
    pub(crate) fn tidy(given: Vec<Turn>) -> Self {
        Self::tidy_where(given, |_| true)
    }

    /// For a template, which has its own rules for the other roles.
    pub(crate) fn tidy_answers(given: Vec<Turn>) -> Self {
        Self::tidy_where(given, |turn| matches!(turn, Turn::Assistant(..)))
    }

    fn tidy_where(given: Vec<Turn>, is_tidied: fn(&Turn) -> bool) -> Self {
        let count = given.len();
        let mut turns = Vec::new();
        for (index, mut turn) in given.into_iter().enumerate() {
            if !is_tidied(&turn) {
                turns.push(turn);
                continue;
            }
            if let Turn::Assistant(text, _) = &mut turn {
                *text = without_thought(text).to_owned();
            }
            // An empty last message from the user still asks for a new answer.
            let follows_answer = matches!(turns.last(), Some(Turn::Assistant(..)));
            let ends_answer = index + 1 == count && follows_answer && matches!(turn, Turn::User(_));
            if !is_empty(&turn) || ends_answer {
                append(&mut turns, turn);
            }
        }

        let mut unfinished = None;
        if let Some(Turn::Assistant(text, calls)) = turns.last_mut()
            && calls.is_empty()
        {
            unfinished = Some(std::mem::take(text));
            turns.pop();
        }
        Self { turns, unfinished }
    }
}

/// The arguments of an earlier call. Those that were cut off, or are no object, count as none.
pub(crate) fn arguments(text: String) -> Value {
    call_shapes::arguments(text.into()).unwrap_or_default().into()
}

/// Joins neighbours that have the same speaker. Each result of a tool has a turn of its own.
fn append(turns: &mut Vec<Turn>, turn: Turn) {
    match (turns.last_mut(), turn) {
        (Some(Turn::System(text)), Turn::System(more)) | (Some(Turn::User(text)), Turn::User(more)) => {
            join(text, &more);
        }
        (Some(Turn::Assistant(text, calls)), Turn::Assistant(more, more_calls)) => {
            join(text, &more);
            calls.extend(more_calls);
        }
        (_, turn) => turns.push(turn),
    }
}

fn join(text: &mut String, more: &str) {
    text.truncate(text.trim_end().len());
    text.push('\n');
    *text += more.trim_start();
}

fn is_empty(turn: &Turn) -> bool {
    match turn {
        Turn::System(text) | Turn::User(text) => text.trim().is_empty(),
        Turn::Assistant(text, calls) => text.trim().is_empty() && calls.is_empty(),
        Turn::Output(_) => false,
    }
}

/// The format leaves earlier thoughts out. One may have lost its opening tag, or have been cut off before its end.
fn without_thought(answer: &str) -> &str {
    for (opening, closing) in THOUGHT_TAGS {
        let is_opened = answer.trim_start().starts_with(opening);
        match answer.split_once(closing) {
            Some((thought, rest)) if is_opened || !thought.contains(opening) => return rest.trim_start(),
            None if is_opened => return "",
            _ => {}
        }
    }
    answer
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::{Call, chat};

    fn user(text: &str) -> Turn {
        Turn::User(text.into())
    }

    fn answer(text: &str) -> Turn {
        Turn::Assistant(text.into(), Vec::new())
    }

    #[test]
    fn an_untidy_history_is_rendered_as_a_clean_one() {
        let calls = vec![Call { name: "f".into(), arguments: json!({}) }];
        let clean = [
            Turn::System("s\nt".into()),
            user("a\nb"),
            Turn::Assistant("c".into(), calls.clone()),
            Turn::Output(String::new()),
            answer("Write <think> and </think>."),
            user("e"),
        ];
        let untidy = History::tidy(vec![
            Turn::System("s".into()),
            Turn::System(" t".into()),
            user("a "),
            answer("<think>cut off"),
            user("b"),
            answer("<think>x</think>\n\nc"),
            Turn::Assistant("no opening tag</think>".into(), calls),
            Turn::Output(String::new()),
            user(" "),
            answer("<thinking>y</thinking>Write <think> and </think>."),
            user("e"),
            answer(""),
        ]);
        assert_eq!(chat::render(&untidy.turns, ""), chat::render(&clean, ""));
        assert_eq!(untidy.unfinished, None);
    }

    #[test]
    fn only_an_answer_that_comes_last_is_continued() {
        let continued = History::tidy(vec![user("a"), answer("1, ")]);
        assert_eq!(continued, History { turns: vec![user("a")], unfinished: Some("1, ".into()) });
        assert_eq!(History::tidy(vec![user("a"), answer("1, "), user("")]).unfinished, None);
    }

    #[test]
    fn arguments_are_an_object_whatever_was_sent() {
        for text in ["", "null", "[1]", "{\"city\": \"Os"] {
            assert_eq!(arguments(text.into()), json!({}));
        }
        assert_eq!(arguments(json!("{\"a\": 1}").to_string()), json!({ "a": 1 }));
    }
}
