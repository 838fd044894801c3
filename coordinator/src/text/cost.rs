//! Bounds what a request's grammar costs to compile. llguidance cannot be interrupted while it builds one, and that takes
//! time and memory in the square of an expression's operators, or of a schema's lists: `a?` written 32,000 times needs
//! gigabytes. So they are counted first.

use regex_syntax::ast::parse::Parser;
use regex_syntax::ast::{Ast, ErrorKind};
use serde_json::Value;

/// What one expression may have, if it is the only one. Short ones count for much less than their sum.
const MAX_OPERATORS: usize = 512;
const MAX_BYTES: usize = 64 << 10;
/// A schema's size is counted in the items of its lists, such as `enum`. These are what other things count as.
const ITEMS_PER_OPERATOR: usize = 32;
const ITEMS_PER_PROPERTY: usize = 8;
const ITEMS_PER_PATTERN_PROPERTY: usize = 128;

/// What is left for the expressions and schemas of one grammar.
pub(super) struct Budget {
    squares: usize,
}

impl Budget {
    pub(super) fn new() -> Self {
        Self { squares: MAX_OPERATORS.pow(2) }
    }

    /// An expression that is not valid is free, since the compiler refuses it at once.
    pub(super) fn spend(&mut self, regex: &str) -> Result<(), String> {
        if regex.len() > MAX_BYTES {
            return Err(format!("a regular expression may have {MAX_BYTES} bytes, and one has {}", regex.len()));
        }
        let operators = parse(regex).map_or(0, |tree| operators(&tree));
        self.spend_square(operators).ok_or_else(|| {
            format!(
                "its regular expressions are too complex: one has {operators} repetitions, alternations and classes, \
                 and the limit for one alone is {MAX_OPERATORS}"
            )
        })
    }

    pub(super) fn spend_on_schema(&mut self, schema: &Value) -> Result<(), String> {
        let items = self.spend_on_patterns(schema)?;
        self.spend_square(items / ITEMS_PER_OPERATOR).ok_or_else(|| {
            "it is too complex: its `enum`, `required`, `properties` or `patternProperties` are too long".into()
        })
    }

    /// Looks in every part of the schema, since a `$ref` can point at any. Gives the schema's size in items.
    fn spend_on_patterns(&mut self, schema: &Value) -> Result<usize, String> {
        let mut items = 0;
        match schema {
            Value::Array(parts) => {
                for part in parts {
                    items += 1 + self.spend_on_patterns(part)?;
                }
            }
            Value::Object(fields) => {
                for (keyword, part) in fields {
                    match (keyword.as_str(), part) {
                        ("pattern", Value::String(regex)) => {
                            self.spend(regex).map_err(|cause| format!("`pattern`: {cause}"))?;
                        }
                        ("patternProperties", Value::Object(patterns)) => {
                            items += patterns.len() * ITEMS_PER_PATTERN_PROPERTY;
                            for regex in patterns.keys() {
                                self.spend(regex).map_err(|cause| format!("`patternProperties`: {cause}"))?;
                            }
                        }
                        ("properties", Value::Object(properties)) => items += properties.len() * ITEMS_PER_PROPERTY,
                        _ => {}
                    }
                    items += self.spend_on_patterns(part)?;
                }
            }
            _ => {}
        }
        Ok(items)
    }

    /// Spends nothing if there is not enough left.
    fn spend_square(&mut self, size: usize) -> Option<()> {
        self.squares = self.squares.checked_sub(size.checked_pow(2)?)?;
        Some(())
    }
}

/// The tree of the expression as llguidance will read it.
pub(super) fn parse(regex: &str) -> Result<Ast, ErrorKind> {
    Parser::new().parse(&llguidance::regex_to_lark(regex, "")).map_err(|error| error.kind().clone())
}

/// The parser bounds the tree's depth.
fn operators(tree: &Ast) -> usize {
    match tree {
        Ast::Repetition(repetition) => 1 + operators(&repetition.ast),
        Ast::Alternation(alternation) => 1 + alternation.asts.iter().map(operators).sum::<usize>(),
        Ast::Concat(concat) => concat.asts.iter().map(operators).sum(),
        Ast::Group(group) => operators(&group.ast),
        Ast::Dot(_) | Ast::ClassUnicode(_) | Ast::ClassPerl(_) | Ast::ClassBracketed(_) => 1,
        Ast::Empty(_) | Ast::Flags(_) | Ast::Literal(_) | Ast::Assertion(_) => 0,
    }
}
