//! The short help of `-h`, which fits a screen of 24 lines by 80 columns. `--help` has every option in full.

use clap::{Arg, Command};

struct Page {
    command: &'static str,
    /// The arguments and options that are shown, by their ids, each with a few words.
    options: &'static [(&'static str, &'static str)],
    examples: &'static str,
}

const TOP_TEMPLATE: &str = "{about}\nUsage: skein COMMAND\n\n{subcommands}{after-help}";
const TOP_EXAMPLE: &str = "Example: skein chat --model 1.5b \"Why is the sky blue?\"\n\
    `skein COMMAND -h` shows the main options, and --help shows all.";
const TEMPLATE: &str = "{about}\n\n{usage-heading} {usage}\n\n{all-args}{after-help}";

const MODEL: (&str, &str) = ("model", "A path, OWNER/REPO, or a size like 1.5b");
const SERVER: (&str, &str) = ("server", "Use a running coordinator");
const COORDINATOR: (&str, &str) = ("server", "The coordinator [default: 127.0.0.1:7450]");
const JSON: (&str, &str) = ("json", "Print JSON");
const TEXT: (&str, &str) = ("text", "The text. Without it, standard input is read");
const TOKENS: (&str, &str) = ("tokens", "Token ids instead of text, such as 1,2,3");
const STATE: (&str, &str) = ("state", "Start from a stored or tuned state");
const MAX_TOKENS: (&str, &str) = ("max_tokens", "The most tokens to generate");
const TEMPERATURE: (&str, &str) = ("temperature", "0 takes the most likely token");
const QUANT: (&str, &str) = ("quant", "Hold the weights in int8, nf4 or fp8");
const BACKEND: (&str, &str) = ("backend", "auto, cuda, wgpu or cpu");

const PAGES: &[Page] = &[
    Page {
        command: "generate",
        options: &[
            TEXT,
            MODEL,
            SERVER,
            MAX_TOKENS,
            TEMPERATURE,
            ("stop", "End the reply before this text"),
            STATE,
            JSON,
        ],
        examples: "skein generate --model 1.5b --max-tokens 50 \"Once upon a time\"",
    },
    Page {
        command: "chat",
        options: &[
            ("message", "Without one, a conversation. A last `-` adds piped text"),
            MODEL,
            SERVER,
            ("system", "Instructions for the model"),
            ("think", "Let the model think first"),
            TEMPERATURE,
            ("verbose", "Show tokens a second after each reply"),
            JSON,
        ],
        examples: "skein chat --model 1.5b\n  cat notes.txt | skein chat --model 1.5b \"Summarise this:\" -",
    },
    Page {
        command: "score",
        options: &[TEXT, TOKENS, ("continuation", "Rank this against the others that are given"), MODEL, SERVER, JSON],
        examples: "skein score \"Review: Dull. Verdict:\" --continuation good --continuation bad",
    },
    Page {
        command: "embed",
        options: &[TEXT, TOKENS, MODEL, SERVER, JSON],
        examples: "skein embed --json \"wild geese\"",
    },
    Page {
        command: "batch",
        options: &[
            ("file", "One request on each line"),
            ("output", "Write the results here, and resume from them"),
            MODEL,
            SERVER,
            MAX_TOKENS,
            TEMPERATURE,
        ],
        examples: "skein batch reviews.jsonl --output results.jsonl --temperature 0",
    },
    Page {
        command: "state",
        options: &[
            ("action", "create, list, show, delete, expire, export, import, owners"),
            ("arguments", "The text, the id or the file"),
            ("name", "The name of a new state"),
            ("ttl", "Delete the state after this long"),
            COORDINATOR,
            ("state_store", "Use this store, with no coordinator"),
            JSON,
        ],
        examples: "skein state create --name novel < novel.txt\n  skein state export novel novel.safetensors",
    },
    Page {
        command: "model",
        options: &[
            ("action", "load, unload, list or pull"),
            ("arguments", "A name; a path, OWNER/REPO, or a size like 1.5b"),
            ("cached", "List this machine's downloads, not a server's models"),
            ("base", "Load a LoRA as an adapter on this model"),
            QUANT,
            COORDINATOR,
            ("admin_key", "The key for load and unload"),
            JSON,
        ],
        examples: "skein model load chat 1.5b\n  skein model pull 1.5b",
    },
    Page {
        command: "tokenize",
        options: &[TEXT, MODEL, ("tokenizer", "A vocabulary file, a tokenizer.json or `world`"), SERVER, JSON],
        examples: "skein tokenize --tokenizer world \"Hello, geese\"",
    },
    Page {
        command: "serve",
        options: &[
            MODEL,
            ("listen", "The address [default: 127.0.0.1:7450]"),
            ("workers", "Start this many workers in this process"),
            ("stages", "How many workers share the model's layers"),
            ("slots", "How many sequences a pipeline runs at once"),
            QUANT,
            ("state_store", "Keep states in this folder or S3 bucket"),
            ("api_key", "A key that clients must send"),
            ("cluster_token", "A key that workers must send"),
        ],
        examples: "skein serve --model 1.5b --workers 1",
    },
    Page {
        command: "worker",
        options: &[
            ("coordinator", "Whom to join [default: 127.0.0.1:7450]"),
            ("listen", "The address for the rest of the pool"),
            ("worker_name", "What to call it in logs and in `status`"),
            BACKEND,
            ("device", "The index of the GPU"),
            ("memory", "The memory that it may fill, such as 20GiB"),
            ("weight_cache", "Keep weights here, so a restart fetches none"),
            ("cluster_token", "The pool's key"),
        ],
        examples: "skein worker --coordinator 10.0.0.1:7450 --listen 0.0.0.0:7451 \\\n    --cluster-token @token",
    },
    Page {
        command: "status",
        options: &[COORDINATOR, ("watch", "Show it again every second"), JSON],
        examples: "skein status --watch",
    },
    Page {
        command: "drain",
        options: &[
            ("worker", "The worker's id, name or address"),
            COORDINATOR,
            ("admin_key", "The key for operations"),
        ],
        examples: "skein drain greylag",
    },
    Page {
        command: "plan",
        options: &[("gpus", "Plan for these cards, such as 2x24GiB"), MODEL, QUANT, COORDINATOR, JSON],
        examples: "skein plan --model random:7.2b --gpus 2x12GiB",
    },
    Page {
        command: "inspect",
        options: &[("file", MODEL.1), ("tensors", "List every tensor"), JSON],
        examples: "skein inspect rwkv7-g1-1.5b.pth",
    },
    Page {
        command: "bench",
        options: &[
            MODEL,
            ("decode", "Time these numbers of streams"),
            ("prefill", "Time prompts of these lengths"),
            ("jobs", "Time jobs, such as chat or score"),
            ("against", "Time a pool that is running"),
            BACKEND,
            QUANT,
            JSON,
        ],
        examples: "skein bench --model random:1.5b --decode 1,32 --prefill 4096",
    },
    Page { command: "doctor", options: &[JSON], examples: "skein doctor" },
    Page {
        command: "completions",
        options: &[("shell", "bash, zsh, fish, elvish or powershell")],
        examples: "skein completions zsh > ~/.zfunc/_skein",
    },
];

/// Adds the examples, and cuts the help short if that is what was asked for. How options are parsed does not change.
pub(crate) fn arrange(mut command: Command) -> Command {
    let is_short = std::env::args_os().len() == 1 || std::env::args_os().any(|argument| argument == "-h");
    for page in PAGES {
        command = command.mut_subcommand(page.command, |subcommand| {
            let examples = format!("Example:\n  {}", page.examples);
            if !is_short {
                return subcommand.after_help(examples);
            }
            let shortened = subcommand.mut_args(|option| shorten(option, page)).help_template(TEMPLATE);
            shortened.after_help(format!("{examples}\n\n`skein {} --help` shows every option.", page.command))
        });
    }
    command = command.after_help(TOP_EXAMPLE);
    if is_short {
        command = command.mut_args(|option| option.hide(true)).help_template(TOP_TEMPLATE);
    }
    command
}

fn shorten(option: Arg, page: &Page) -> Arg {
    let Some(place) = page.options.iter().position(|(id, _)| option.get_id() == id) else {
        return option.hide(true);
    };
    let takes_values = option.get_action().takes_values();
    let option = option.help(page.options[place].1).help_heading(None).hide_short_help(false).display_order(place);
    option.hide_default_value(takes_values).hide_possible_values(takes_values)
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn every_command_has_a_page_that_names_only_its_options() {
        for command in crate::Cli::command().get_subcommands() {
            let name = command.get_name();
            let page = PAGES.iter().find(|page| page.command == name).unwrap_or_else(|| panic!("{name} has no page"));
            for (id, _) in page.options {
                assert!(command.get_arguments().any(|option| option.get_id() == id), "{} has no {id}", page.command);
            }
        }
    }
}
