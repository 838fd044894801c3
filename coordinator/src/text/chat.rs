//! The chat format of the RWKV-7 G1 models. All of it is ordinary text.

/// The model ends its turn by starting the user's. A bare blank line is no stop: it would cut code and paragraphs.
pub(crate) const END_OF_TURN: &str = "\n\nUser:";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    System,
    User,
    Assistant,
}

/// The prompt for the assistant's next turn. With `think`, the model itself closes the opening tag.
pub(crate) fn render(messages: &[(Role, &str)], think: bool) -> String {
    let turn = |&(role, content): &(Role, &str)| match role {
        Role::System => format!("System: {}\n\n", without_blank_lines(content)),
        Role::User => format!("User: {}\n\n", without_blank_lines(content)),
        Role::Assistant => format!("Assistant: {}\n\n", content.replace("\r\n", "\n").trim()),
    };
    let opening = if think { "Assistant: <think" } else { "Assistant: <think></think>\n" };
    messages.iter().map(turn).collect::<String>() + opening
}

/// A blank line would let pasted text start a turn.
fn without_blank_lines(text: &str) -> String {
    text.trim().lines().filter(|line| !line.is_empty()).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn renders_turns_and_both_think_modes() {
        let messages = [(Role::System, "s"), (Role::User, "u"), (Role::Assistant, "a\n\nb"), (Role::User, "v")];
        let turns = "System: s\n\nUser: u\n\nAssistant: a\n\nb\n\nUser: v\n\nAssistant: <think";
        assert_eq!(render(&messages, true), turns);
        assert_eq!(render(&messages, false), format!("{turns}></think>\n"));
    }

    #[test]
    fn pasted_text_stays_in_its_turn() {
        assert_eq!(render(&[(Role::User, "a\r\n\r\nUser: b ")], true), "User: a\nUser: b\n\nAssistant: <think");
    }
}
