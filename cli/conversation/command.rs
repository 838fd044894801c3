//! What a line that was typed into a conversation asks for.

use anyhow::{Result, bail};

/// Opens and closes a message of several lines.
pub(super) const QUOTES: &str = r#"""""#;

pub(super) const HELP: &str = r#"/set NAME VALUE   Change temperature, top-p, max-tokens, seed or the like
/set think on     Let the model think first
/set verbose on   Show tokens a second after each reply
/set              Show the changes; /set NAME default takes one back
/system TEXT      Set the instructions; /system "" removes them
/retry            Ask the last message again
/save NAME        Save the conversation as a state
/load NAME        Go on from a state; /load alone lists them
/clear            Start over
/bye              Leave, as Ctrl-D does

For several lines, paste them, press Alt-Enter, or put """ around them.
Ctrl-C stops a reply, or clears the line."#;

#[derive(Debug, PartialEq)]
pub(super) enum Command<'a> {
    Nothing,
    Say(&'a str),
    Help,
    ShowSettings,
    Set { name: String, value: &'a str },
    ShowSystem,
    SetSystem(&'a str),
    Retry,
    Save(&'a str),
    ListStates,
    Load(&'a str),
    Clear,
    Bye,
}

pub(super) fn parse(line: &str) -> Result<Command<'_>> {
    let line = line.trim();
    if !line.starts_with('/') {
        return Ok(match unquoted(line) {
            "" => Command::Nothing,
            message => Command::Say(message),
        });
    }
    Ok(match first_word(line) {
        ("/help" | "/?", _) => Command::Help,
        ("/set", "") => Command::ShowSettings,
        ("/set", setting) => parse_setting(setting),
        ("/system", "") => Command::ShowSystem,
        ("/system", text) => Command::SetSystem(unquoted(text)),
        ("/retry", "") => Command::Retry,
        ("/save", "") => bail!("/save needs a name for the state"),
        ("/save", name) => Command::Save(name),
        ("/load", "") => Command::ListStates,
        ("/load", name) => Command::Load(name),
        ("/clear" | "/reset", "") => Command::Clear,
        ("/bye" | "/exit" | "/quit", "") => Command::Bye,
        (name @ ("/retry" | "/clear" | "/reset" | "/bye" | "/exit" | "/quit"), _) => {
            bail!("{name} takes nothing after it")
        }
        (name, _) => bail!("there is no command {name}; /help lists them. To send it, put {QUOTES} around it"),
    })
}

/// Ollama's spellings are understood too.
fn parse_setting(setting: &str) -> Command<'_> {
    let (name, value) = match first_word(setting) {
        ("parameter", rest) if !rest.is_empty() => first_word(rest),
        ("system", text) => return Command::SetSystem(unquoted(text)),
        ("quiet", "") => ("verbose", "off"),
        ("nothink", "") => ("think", "off"),
        ("verbose" | "think", "") => (setting, "on"),
        named => named,
    };
    Command::Set { name: name.trim_start_matches('-').replace('_', "-"), value: unquoted(value) }
}

/// Whether the text has opened a message of several lines, and not yet closed it.
pub(super) fn is_unfinished(text: &str) -> bool {
    let text = text.trim();
    let quoted = match text.find(QUOTES) {
        Some(start) if start == 0 || text.starts_with("/s") => &text[start + QUOTES.len()..],
        _ => return false,
    };
    !quoted.ends_with(QUOTES)
}

fn first_word(text: &str) -> (&str, &str) {
    let (word, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
    (word, rest.trim_start())
}

fn unquoted(text: &str) -> &str {
    match text.strip_prefix(QUOTES).and_then(|rest| rest.strip_suffix(QUOTES)) {
        Some(inside) => inside.trim_matches(['\r', '\n']),
        None if text == r#""""# => "",
        None => text,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_quotes_let_a_slash_through() {
        assert!(parse("/etc/hosts is what?").is_err());
        assert!(parse("/clear the table").is_err());
        assert_eq!(parse("\"\"\"/etc/hosts\n  is what?\n\"\"\"").unwrap(), Command::Say("/etc/hosts\n  is what?"));
    }

    #[test]
    fn a_setting_has_several_spellings() {
        let set = |name: &str, value| Command::Set { name: name.into(), value };
        for line in ["/set top-p 0.9", "/set  top_p\t0.9 ", "/set --top-p 0.9", "/set parameter top_p 0.9"] {
            assert_eq!(parse(line).unwrap(), set("top-p", "0.9"));
        }
        assert_eq!(parse("/set verbose").unwrap(), set("verbose", "on"));
        assert_eq!(parse("/set nothink").unwrap(), set("think", "off"));
        assert_eq!(parse("/set system Be brief.").unwrap(), Command::SetSystem("Be brief."));
    }

    #[test]
    fn quotes_keep_the_line_open_only_at_its_start() {
        assert!(["\"\"\"", "\"\"\"a\nb", "/system \"\"\"a"].into_iter().all(is_unfinished));
        assert!(!["\"\"\"a\nb\"\"\" ", "What is \"\"\" in Python?", "/system a"].into_iter().any(is_unfinished));
    }
}
