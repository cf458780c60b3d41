//! Values without units: numbers, booleans, choices, lists and `KEY=VALUE` pairs.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

/// Parses `text` as a number within `range`.
pub fn parse_number<N>(text: &str, range: RangeInclusive<N>) -> Result<N, String>
where
    N: FromStr + PartialOrd + Display,
{
    let parsed_number =
        text.trim().parse().ok().filter(|parsed_number| range.contains(parsed_number));
    parsed_number
        .ok_or_else(|| format!("expected a number from {} to {}", range.start(), range.end()))
}

/// Parses `text` as an integer of type `N`.
pub fn parse_integer<N: FromStr>(text: &str) -> Result<N, String> {
    text.trim().parse().map_err(|_| "expected a whole number".into())
}

/// Parses `text` as `true` or `false`, case-insensitively.
pub fn parse_bool(text: &str) -> Result<bool, String> {
    Ok(parse_choice(text, &["false", "true"])? == 1)
}

/// Returns the index of `text` in `choices`, compared case-insensitively.
pub fn parse_choice(text: &str, choices: &[&str]) -> Result<usize, String> {
    let index = choices.iter().position(|choice| choice.eq_ignore_ascii_case(text.trim()));
    index.ok_or_else(|| format!("expected one of {}", choices.join(", ")))
}

/// Splits `list_text` at commas, and returns the trimmed, non-empty items.
pub fn split_list(list_text: &str) -> impl Iterator<Item = &str> {
    list_text.split(',').map(str::trim).filter(|item| !item.is_empty())
}

/// Parses `text` as `KEY=VALUE`, and trims the key and the value. The value may contain `=`.
pub fn parse_key_value(text: &str) -> Result<(String, String), String> {
    parse_key_value_untrimmed(text).map(|(key, value)| (key, value.trim().into()))
}

/// Parses `KEY=VALUE`, and preserves the whitespace around the value, which is significant in a separator or a header.
pub fn parse_key_value_untrimmed(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().into(), value.into()))
}

/// Parses comma-separated pairs in the syntax of `kafka-configs.sh --add-config`.
///
/// An item without `=` continues the previous value, so brackets around a list value are optional.
pub fn parse_key_value_list(text: &str) -> Result<Vec<(String, String)>, String> {
    let mut pairs = Vec::<(String, String)>::new();
    for item in text.split(',') {
        match pairs.last_mut() {
            Some((_, value)) if !item.contains('=') => *value = format!("{value},{}", item.trim()),
            _ => pairs.push(parse_key_value(item)?),
        }
    }
    for (_, value) in &mut pairs {
        *value = value.trim_matches(['[', ']', ',']).into();
    }
    Ok(pairs)
}

/// Replaces control characters, and the noncharacters that XML forbids, with spaces.
///
/// The result is a single line that is safe to print to a terminal.
pub fn sanitize_text(text: &str) -> String {
    text.replace(
        |character: char| character.is_control() || matches!(character, '\u{fffe}' | '\u{ffff}'),
        " ",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn negative_number_is_accepted_only_within_the_range() {
        assert_eq!(parse_number(" -1 ", -1..=9), Ok(-1));
        assert_eq!(parse_number("-2", -1..=9), Err("expected a number from -1 to 9".into()));
        assert!(parse_number("NaN", 0.0..=1.0).is_err());
        assert_eq!(parse_integer::<i32>("-1"), Ok(-1));
        assert!(parse_integer::<u32>("-1").is_err());
    }

    #[test]
    fn boolean_is_true_or_false_in_any_case() {
        assert_eq!([" TRUE ", "False"].map(parse_bool), [Ok(true), Ok(false)]);
        assert!(["", "1", "yes"].map(parse_bool).iter().all(Result::is_err));
    }

    #[test]
    fn only_the_untrimmed_parser_keeps_whitespace_in_the_value() {
        assert_eq!(parse_key_value(" a = b=c "), Ok(("a".into(), "b=c".into())));
        assert_eq!(parse_key_value_untrimmed(" a = b=c "), Ok(("a".into(), " b=c ".into())));
        assert!(parse_key_value("a").is_err());
    }

    #[test]
    fn list_value_needs_no_brackets() {
        let expected = vec![("a".into(), "x,y".into()), ("b".into(), "1".into())];
        for input in ["a=[x,y],b=1", "a=x, y,b=1,"] {
            assert_eq!(parse_key_value_list(input).as_ref(), Ok(&expected), "{input}");
        }
        assert!(parse_key_value_list("x,a=1").is_err());
    }

    #[test]
    fn sanitized_text_has_no_escape_sequence_or_newline() {
        assert_eq!(sanitize_text("é\x1b[2J\n\u{ffff}"), "é [2J  ");
    }
}
