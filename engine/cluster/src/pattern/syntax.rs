//! Translates RE2/J's syntax into regex-lite's, in one pass without recursion.
//!
//! The two syntaxes differ in quoting, escapes, bracket expressions, literal braces and group
//! names, so no input is copied verbatim: the translator resolves the flags, and writes each
//! character class as ranges.

use std::collections::HashSet;

use super::Charset;
use super::class::{CharClass, write_escaped_char};

const REPETITION_COUNT_MAX: u32 = 1000;

/// The active regex flags. The `U` flag is accepted but not stored, since greediness does not
/// affect whether a name matches.
#[derive(Clone, Copy, Default)]
struct RegexFlags {
    ignores_case: bool,
    is_multiline: bool,
    dot_matches_newline: bool,
}

struct PatternTranslator<'a> {
    /// The unparsed remainder of the pattern.
    input: &'a str,
    /// The length of the pattern suffix that starts at the last `:]`. Caching the length avoids
    /// rescanning `input` for each `[:`.
    posix_suffix_length: Option<usize>,
    output: String,
    charset: Charset,
    flags: RegexFlags,
    /// For each open group, the flags to restore at its end.
    outer_flags: Vec<RegexFlags>,
    group_names: HashSet<&'a str>,
}

pub(super) fn translate_pattern(pattern: &str, charset: Charset) -> Result<String, String> {
    let mut translator = PatternTranslator {
        input: pattern,
        posix_suffix_length: pattern.rfind(":]").map(|index| pattern.len() - index),
        output: String::new(),
        charset,
        flags: RegexFlags::default(),
        outer_flags: Vec::new(),
        group_names: HashSet::new(),
    };
    while !translator.input.is_empty() {
        let byte_offset = pattern.len() - translator.input.len();
        translator.translate_token().map_err(|reason| format!("{reason} at byte {byte_offset}"))?;
    }
    if !translator.outer_flags.is_empty() {
        return Err("missing ')'".into());
    }
    Ok(translator.output)
}

/// Parses `count_text` as a repetition count, saturating on overflow. Returns `None` for a non-number or
/// a leading zero, in which case the enclosing braces are literals.
fn parse_repetition_count(count_text: &str) -> Option<u32> {
    let is_number = !count_text.is_empty() && count_text.bytes().all(|byte| byte.is_ascii_digit());
    let has_leading_zero = count_text.len() > 1 && count_text.starts_with('0');
    (is_number && !has_leading_zero).then(|| count_text.parse().unwrap_or(u32::MAX))
}

impl<'a> PatternTranslator<'a> {
    fn skip_prefix(&mut self, prefix: &str) -> bool {
        self.input
            .strip_prefix(prefix)
            .map(|remaining_input| self.input = remaining_input)
            .is_some()
    }

    fn take_char(&mut self) -> Result<char, String> {
        let character = self.input.chars().next().ok_or("unexpected end of pattern")?;
        self.input = &self.input[character.len_utf8()..];
        Ok(character)
    }

    /// Consumes `input` through the first `delimiter`, and returns the text before the delimiter.
    /// Returns `None` if `input` does not contain `delimiter`.
    fn take_until_delimiter(&mut self, delimiter: &str) -> Option<&'a str> {
        let (text, remaining_input) = self.input.split_once(delimiter)?;
        self.input = remaining_input;
        Some(text)
    }

    fn translate_token(&mut self) -> Result<(), String> {
        if let Some(repetition) = self.parse_repetition()? {
            self.skip_prefix("?");
            if self.parse_repetition()?.is_some() {
                return Err("nested repetition operator".into());
            }
            self.output.push_str(&repetition);
            return Ok(());
        }
        if let Some(class) = self.parse_class_escape()? {
            class.write_to(&mut self.output);
            return Ok(());
        }
        match self.take_char()? {
            '(' => self.translate_group_start()?,
            ')' => {
                self.flags = self.outer_flags.pop().ok_or("unmatched ')'")?;
                self.output.push(')');
            }
            '|' => self.output.push('|'),
            '^' => self.output.push_str(if self.flags.is_multiline { "(?m:^)" } else { "^" }),
            '$' => self.output.push_str(if self.flags.is_multiline { "(?m:$)" } else { "$" }),
            '.' => {
                self.output.push_str(if self.flags.dot_matches_newline { "(?s:.)" } else { "." })
            }
            '[' => {
                let class = self.parse_bracket_expression()?;
                class.write_to(&mut self.output);
            }
            '\\' => self.translate_escape()?,
            literal => self.write_literal(literal.into()),
        }
        Ok(())
    }

    /// Consumes a repetition operator at the start of `input`, if any. Returns the operator in
    /// brace form, which cannot be parsed as the non-greedy suffix of an earlier operator.
    fn parse_repetition(&mut self) -> Result<Option<String>, String> {
        for (operator, bounds) in [("*", "{0,}"), ("+", "{1,}"), ("?", "{0,1}")] {
            if self.skip_prefix(operator) {
                return Ok(Some(bounds.into()));
            }
        }
        let Some(input_after_brace) = self.input.strip_prefix('{') else { return Ok(None) };
        let input_after_bounds =
            input_after_brace.trim_start_matches(|c: char| c.is_ascii_digit() || c == ',');
        let bounds_text = &input_after_brace[..input_after_brace.len() - input_after_bounds.len()];
        let (min_text, max_text) = bounds_text.split_once(',').unwrap_or((bounds_text, ""));
        let min_count = parse_repetition_count(min_text);
        let max_count =
            if max_text.is_empty() { min_count } else { parse_repetition_count(max_text) };
        let (Some(min_count), Some(max_count), Some(remaining_input)) =
            (min_count, max_count, input_after_bounds.strip_prefix('}'))
        else {
            return Ok(None);
        };
        if min_count > max_count || max_count > REPETITION_COUNT_MAX {
            return Err(format!(
                "repetition counts must ascend and be at most {REPETITION_COUNT_MAX}"
            ));
        }
        self.input = remaining_input;
        Ok(Some(format!("{{{bounds_text}}}")))
    }

    /// Translates the start of the regex group whose opening `(` has just been consumed.
    fn translate_group_start(&mut self) -> Result<(), String> {
        let outer_flags = self.flags;
        if self.skip_prefix("?P<") || self.skip_prefix("?<") {
            let group_name = self.take_until_delimiter(">").unwrap_or_default();
            if group_name.is_empty()
                || !group_name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
            {
                return Err("invalid group name".into());
            } else if !self.group_names.insert(group_name) {
                return Err("duplicate group name".into());
            }
        } else if self.skip_prefix("?") && self.parse_flags()? == ')' {
            return Ok(());
        }
        self.outer_flags.push(outer_flags);
        self.output.push_str("(?:");
        Ok(())
    }

    /// Applies the flags that follow `(?`, and returns their terminator: `:` or `)`.
    fn parse_flags(&mut self) -> Result<char, String> {
        let mut is_enabled = true;
        loop {
            match self.take_char()? {
                'i' => self.flags.ignores_case = is_enabled,
                'm' => self.flags.is_multiline = is_enabled,
                's' => self.flags.dot_matches_newline = is_enabled,
                'U' => {}
                '-' if is_enabled && !self.input.starts_with([':', ')']) => is_enabled = false,
                terminator @ (':' | ')') => return Ok(terminator),
                character => return Err(format!("unsupported group flag {character:?}")),
            }
        }
    }

    /// Translates an escape sequence outside brackets, whose backslash has just been consumed.
    fn translate_escape(&mut self) -> Result<(), String> {
        if self.skip_prefix("Q") {
            let quoted_text =
                self.take_until_delimiter(r"\E").unwrap_or_else(|| std::mem::take(&mut self.input));
            quoted_text.chars().for_each(|literal| self.write_literal(literal.into()));
        } else if self.input.starts_with(['A', 'z', 'b', 'B']) {
            // The non-capturing group prevents regex-lite from parsing `\b{` as a special word
            // boundary.
            let assertion = self.take_char()?;
            self.output.push_str(&format!(r"(?:\{assertion})"));
        } else {
            let code_point = self.parse_escaped_code_point()?;
            self.write_literal(code_point);
        }
        Ok(())
    }

    /// Parses the code point of an escape sequence whose backslash has just been consumed.
    fn parse_escaped_code_point(&mut self) -> Result<u32, String> {
        let octal_length =
            self.input.bytes().take(3).take_while(|byte| matches!(byte, b'0'..=b'7')).count();
        // A single digit other than 0 would be a backreference.
        if octal_length > 1 || self.input.starts_with('0') {
            let (digits, remaining_input) = self.input.split_at(octal_length);
            self.input = remaining_input;
            return Ok(u32::from_str_radix(digits, 8).expect("the digits are octal"));
        }
        Ok(match self.take_char()? {
            'x' => self.parse_hex_code_point().ok_or("invalid hexadecimal escape")?,
            'a' => 0x07,
            'f' => 0x0c,
            'n' => '\n'.into(),
            'r' => '\r'.into(),
            't' => '\t'.into(),
            'v' => 0x0b,
            character if character.is_ascii_alphanumeric() => {
                return Err(format!(r"invalid escape \{character}"));
            }
            character => character.into(),
        })
    }

    fn parse_hex_code_point(&mut self) -> Option<u32> {
        let hex_digits = if self.skip_prefix("{") {
            self.take_until_delimiter("}")?
        } else {
            let (digits, remaining_input) = self.input.split_at_checked(2)?;
            self.input = remaining_input;
            digits
        };
        let code_point = u32::from_str_radix(hex_digits, 16).ok()?;
        (!hex_digits.starts_with('+') && code_point <= char::MAX.into()).then_some(code_point)
    }

    /// Consumes a Perl class such as `\w` or a Unicode class such as `\pL`, if `input` starts with
    /// either.
    fn parse_class_escape(&mut self) -> Result<Option<CharClass>, String> {
        let Some(letter) = self
            .input
            .strip_prefix('\\')
            .and_then(|remaining_input| remaining_input.chars().next())
        else {
            return Ok(None);
        };
        let is_negated = letter.is_ascii_uppercase();
        if let Some(class) = CharClass::from_perl_name(letter.to_ascii_lowercase()) {
            self.input = &self.input[2..];
            return Ok(Some(self.apply_modifiers(class, is_negated)));
        } else if !self.skip_prefix(r"\p") && !self.skip_prefix(r"\P") {
            return Ok(None);
        } else if self.charset == Charset::Unicode {
            return Err("unsupported Unicode class".into());
        }
        let name = match self.take_char()? {
            '{' => self.take_until_delimiter("}").ok_or("missing '}'")?.to_string(),
            category_letter => category_letter.to_string(),
        };
        let class = CharClass::from_unicode_name(name.strip_prefix('^').unwrap_or(&name))
            .ok_or_else(|| format!("unknown Unicode class {name:.40}"))?;
        Ok(Some(self.apply_modifiers(class, is_negated != name.starts_with('^'))))
    }

    /// Parses the bracket expression whose opening `[` has just been consumed. A leading `]` is a
    /// literal member.
    fn parse_bracket_expression(&mut self) -> Result<CharClass, String> {
        let is_negated = self.skip_prefix("^");
        let mut class = self.parse_bracket_item()?;
        while !self.skip_prefix("]") {
            class.add_class(self.parse_bracket_item()?);
        }
        Ok(self.apply_modifiers(class, is_negated))
    }

    fn parse_bracket_item(&mut self) -> Result<CharClass, String> {
        if self.input.starts_with("[:")
            && self
                .posix_suffix_length
                .is_some_and(|suffix_length| suffix_length < self.input.len())
            && let Some(text) = self.take_until_delimiter(":]")
        {
            let name = text.get(2..).unwrap_or_default();
            let class = CharClass::from_posix_name(name.strip_prefix('^').unwrap_or(name))
                .ok_or_else(|| format!("unknown POSIX class {name:.40}"))?;
            return Ok(self.apply_modifiers(class, name.starts_with('^')));
        }
        if let Some(class) = self.parse_class_escape()? {
            return Ok(class);
        }
        let range_start = self.parse_bracket_code_point()?;
        let is_range = !self.input.starts_with("-]") && self.skip_prefix("-");
        let range_end = if is_range { self.parse_bracket_code_point()? } else { range_start };
        if range_end < range_start {
            return Err("descending character range".into());
        }
        Ok(CharClass::from_range(range_start..=range_end))
    }

    fn parse_bracket_code_point(&mut self) -> Result<u32, String> {
        match self.take_char()? {
            '\\' => self.parse_escaped_code_point(),
            literal => Ok(literal.into()),
        }
    }

    /// Applies case folding to `class`, and then negation if `is_negated`, so that `(?i)[^k]` also
    /// excludes `K`.
    fn apply_modifiers(&self, mut class: CharClass, is_negated: bool) -> CharClass {
        if self.flags.ignores_case {
            class.fold_case();
        }
        if is_negated { class.to_complement() } else { class }
    }

    fn write_literal(&mut self, code_point: u32) {
        match char::from_u32(code_point) {
            Some(literal) if !self.flags.ignores_case => {
                write_escaped_char(literal, &mut self.output)
            }
            _ => {
                let class =
                    self.apply_modifiers(CharClass::from_range(code_point..=code_point), false);
                class.write_to(&mut self.output);
            }
        }
    }
}
