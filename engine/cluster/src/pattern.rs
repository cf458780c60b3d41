//! Compiles the regular expressions that clients send, in time and memory linear in their length.
//!
//! As in Kafka, the syntax is RE2/J's and the whole name must match.

mod class;
mod syntax;
#[cfg(test)]
mod tests;

use regex_lite::{Regex, RegexBuilder};

const PATTERN_BYTES_MAX: usize = 32 << 10;
const COMPILED_BYTES_MAX: usize = 1 << 20;
/// The maximum nesting depth of a pattern, which bounds the recursion of regex-lite's parser and
/// compiler.
const NESTING_DEPTH_MAX: u32 = 250;

/// The character set of the names that a pattern is matched against.
#[derive(Clone, Copy, PartialEq)]
enum Charset {
    Ascii,
    Unicode,
}

/// Compiles `pattern` for matching topic names, which are ASCII.
pub(crate) fn compile_topic_pattern(pattern: &str) -> Result<Regex, String> {
    compile_pattern(pattern, Charset::Ascii)
}

/// Compiles `pattern` for matching transactional ids. Unicode classes are rejected, since
/// `CharClass` has only their ASCII members and an id may contain any character.
pub(crate) fn compile_transactional_id_pattern(pattern: &str) -> Result<Regex, String> {
    compile_pattern(pattern, Charset::Unicode)
}

fn compile_pattern(pattern: &str, charset: Charset) -> Result<Regex, String> {
    if pattern.len() > PATTERN_BYTES_MAX {
        return Err(format!("pattern of {} bytes is longer than 32 KiB", pattern.len()));
    }
    let translated_pattern = syntax::translate_pattern(pattern, charset)?;
    RegexBuilder::new(&format!(r"\A(?:{translated_pattern})\z"))
        .size_limit(COMPILED_BYTES_MAX)
        .nest_limit(NESTING_DEPTH_MAX)
        .build()
        .map_err(|error| error.to_string())
}
