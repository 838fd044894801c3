//! Turns the files of `ops/` into plain WGSL. They use three things that WGSL lacks:
//!
//! - `#include name` stands for that file.
//! - `#if NAME`, `#elif NAME`, `#else` and `#end` keep lines by whether a constant is there and not zero.
//! - `each i in COUNT { ... }` repeats its block, with `i` a constant. An array stays in registers only if its indices
//!   are constants, and no driver promises to unroll a loop.

use crate::ops::SOURCES;

/// A file, and the constants that it is compiled with.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Shader {
    pub(crate) name: &'static str,
    constants: Vec<(&'static str, usize)>,
}

impl Shader {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, constants: Vec::with_capacity(24) }
    }

    pub(crate) fn with(mut self, constants: impl IntoIterator<Item = (&'static str, usize)>) -> Self {
        self.constants.extend(constants);
        self
    }

    /// The files are part of the program, so a mistake in one is a panic.
    pub(crate) fn source(&self) -> String {
        let source = self.unroll(&(self.select("common") + &self.select(self.name)));
        let constants = self.constants.iter().map(|(name, value)| format!("const {name} = {value}u;\n"));
        source + &constants.collect::<String>()
    }

    fn constant(&self, name: &str) -> Option<usize> {
        self.constants.iter().find(|(known, _)| *known == name).map(|&(_, value)| value)
    }

    /// A file's lines that count, without their comments.
    fn select(&self, file: &str) -> String {
        let (_, source) = SOURCES.iter().find(|(name, _)| *name == file).expect("the file is among the sources");
        // For each open `#if`, whether its present branch is kept, and whether any was.
        let (mut selected, mut open) = (String::new(), Vec::<(bool, bool)>::new());
        for line in source.lines() {
            let (directive, name) = line.split_once(' ').unwrap_or((line, ""));
            let holds = directive == "#else" || self.constant(name).is_some_and(|value| value > 0);
            match directive {
                "#if" => open.push((holds, holds)),
                "#elif" | "#else" => {
                    let (_, was_kept) = open.pop().expect("an #if is open");
                    open.push((holds && !was_kept, holds || was_kept));
                }
                "#end" => drop(open.pop()),
                _ if open.iter().any(|(is_kept, _)| !is_kept) => {}
                "#include" => selected += &self.select(name),
                _ => selected.extend([line.split_once("//").map_or(line, |(code, _)| code), "\n"]),
            }
        }
        selected
    }

    fn unroll(&self, mut source: &str) -> String {
        let mut unrolled = String::new();
        while let Some((before, rest)) = source.split_once(" each ") {
            let (head, rest) = rest.split_once(" {").expect("`each` has a block");
            let (index, count) = head.split_once(" in ").expect("`each` has a count");
            let count = count.parse().ok().or_else(|| self.constant(count)).expect("the count is a constant");
            let mut depth = 1;
            let end = rest.find(|letter| {
                depth += i32::from(letter == '{') - i32::from(letter == '}');
                depth == 0
            });
            let (block, after) = rest.split_at(end.expect("the block ends") + 1);
            let block = self.unroll(block);
            unrolled += before;
            unrolled.extend((0..count).map(|value| format!(" {{ const {index} = {value}u;{block}")));
            source = after;
        }
        unrolled + source
    }
}
