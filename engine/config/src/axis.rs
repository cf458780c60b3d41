//! The comma-separated values of a benchmark axis.

/// Returns the leading decimal digits of `text`.
fn get_leading_digits(text: &str) -> &str {
    &text[..text.find(|character: char| !character.is_ascii_digit()).unwrap_or(text.len())]
}

fn is_digits(text: &str) -> bool {
    !text.is_empty() && get_leading_digits(text) == text
}

/// Returns whether the comma between `item` and `next_item` can be a thousands separator, as in
/// `1,200`, or a decimal comma in a rate, as in `1,5MB/s`.
fn is_numeric_comma(item: &str, next_item: &str) -> bool {
    let digit_count = get_leading_digits(next_item).len();
    let is_byte_rate = next_item.to_ascii_lowercase().ends_with("b/s");
    is_digits(item) && item.len() <= 3 && (digit_count == 3 || (digit_count > 0 && is_byte_rate))
}

/// Splits `list_text` at commas, and returns the trimmed values.
///
/// Rejects a list that can also be read as having one number with a comma inside it. A space after
/// the comma makes it a list separator.
pub fn split_axis(list_text: &str) -> Result<Vec<&str>, String> {
    let items = Vec::from_iter(list_text.trim().split(','));
    let is_one_number = items.len() > 1
        && items.array_windows().all(|[item, next_item]| is_numeric_comma(item, next_item));
    let has_zero_padded_group = items
        .array_windows()
        .any(|[item, next_item]| is_numeric_comma(item, next_item) && next_item.starts_with('0'));
    let values = Vec::from_iter(items.iter().map(|item| item.trim()));
    if is_one_number || has_zero_padded_group {
        return Err(format!(
            "a comma between digits is ambiguous; write one number without commas, or several \
             values with a space after each comma, as in '{:.60}'",
            values.join(", ")
        ));
    }
    Ok(values)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comma_that_can_be_part_of_a_number_is_rejected() {
        for input in
            ["1,200", " 1,000,000 ", "1,024KiB", "1,5MB/s", "10,1,000", "1,024,2,048", "100,200"]
        {
            assert!(split_axis(input).is_err_and(|error| error.contains("ambiguous")), "{input}");
        }
    }

    #[test]
    fn unambiguous_list_is_split() {
        for (input, expected) in [
            ("1200", &["1200"][..]),
            ("1, 200", &["1", "200"]),
            ("1,10,100", &["1", "10", "100"]),
            ("1000,200", &["1000", "200"]),
            ("100,1KiB", &["100", "1KiB"]),
            ("1MB/s,5MB/s", &["1MB/s", "5MB/s"]),
            ("0,1,all", &["0", "1", "all"]),
        ] {
            assert_eq!(split_axis(input).as_deref(), Ok(expected), "{input}");
        }
    }
}
