//! Sizes, durations and percentages in the syntax of settings and most flags.

use std::time::Duration;

use crate::values::parse_number;

/// Parses a size in bytes, such as `100`, `16KiB` or `75 MB`, case-insensitively.
///
/// `M` and `MB` are 10^6 bytes, and `MiB` is 2^20.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let parse_result = text.trim().parse::<bytesize::ByteSize>();
    parse_result
        .map(|size| size.as_u64())
        .map_err(|_| "expected a size, such as 100, 16KiB or 1MB".into())
}

/// Like [`parse_size`], but rejects a size that overflows `N`.
pub fn parse_size_as<N: TryFrom<u64>>(text: &str) -> Result<N, String> {
    let size_bytes = parse_size(text)?;
    size_bytes.try_into().map_err(|_| format!("a size of {size_bytes} bytes is too large"))
}

/// Formats `size_bytes` without rounding, in the largest unit that divides it.
pub fn format_exact_size(size_bytes: u64) -> String {
    let units = [
        (1 << 30, "GiB"),
        (1_000_000_000, "GB"),
        (1 << 20, "MiB"),
        (1_000_000, "MB"),
        (1 << 10, "KiB"),
    ];
    let (unit_bytes, symbol) = units
        .into_iter()
        .find(|(unit_bytes, _)| size_bytes > 0 && size_bytes.is_multiple_of(*unit_bytes))
        .unwrap_or((1, "B"));
    format!("{}{symbol}", size_bytes / unit_bytes)
}

/// Parses `text` as a duration such as `500ms`, `5s`, `10m` or `72h`, case-insensitively.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let parse_result = humantime::parse_duration(&text.trim().to_ascii_lowercase());
    parse_result.map_err(|_| "expected a duration with its unit, such as 500ms, 5s or 72h".into())
}

/// Like [`parse_duration`], but also accepts ISO 8601 (`P3D`, `PT72H`), as Kafka's scripts do.
pub fn parse_duration_or_iso8601(text: &str) -> Result<Duration, String> {
    match text.trim().to_ascii_lowercase().strip_prefix('p') {
        Some(period)
            if period.split('t').next().is_some_and(|date_part| date_part.contains(['m', 'y'])) =>
        {
            Err("months and years have no fixed length".into())
        }
        Some(period) => parse_duration(&period.replace('t', "")),
        None => parse_duration(text),
    }
}

/// Parses `text` as a percentage from 0 to 100, with or without `%`, and returns a fraction from 0
/// to 1.
pub fn parse_percent(text: &str) -> Result<f64, String> {
    parse_number(text.trim().trim_end_matches('%'), 0.0..=100.0).map(|percent: f64| percent / 100.0)
}

/// Converts a `value` with a unit to bytes or milliseconds, if `setting_name` ends in `.bytes` or `.ms`.
///
/// Any other value is returned unchanged, for the setting's own parser to validate.
pub fn normalize_value(setting_name: &str, value: &str) -> String {
    let numeric_value = match setting_name.rsplit('.').next() {
        _ if !value.ends_with(char::is_alphabetic) => None,
        Some("bytes") => parse_size(value).ok().map(u128::from),
        Some("ms") => parse_duration(value).ok().map(|duration| duration.as_millis()),
        _ => None,
    };
    numeric_value.map_or_else(|| value.into(), |number| number.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn size_units_are_decimal_unless_marked_binary() {
        for (input, expected) in [("2", 2), ("2k", 2000), (" 2 kb ", 2000), ("2KiB", 2048)] {
            assert_eq!(parse_size(input), Ok(expected), "{input}");
        }
        assert!(["", "-1", "big"].map(parse_size).iter().all(Result::is_err));
        assert!(parse_size_as::<i32>("2GiB").is_err());
    }

    #[test]
    fn formatted_size_parses_to_the_same_value() {
        for size_bytes in [0, 1000, 1024, 75_000_000, 3 << 30] {
            assert_eq!(parse_size(&format_exact_size(size_bytes)), Ok(size_bytes));
        }
    }

    #[test]
    fn duration_requires_a_unit_and_m_means_minutes() {
        assert_eq!(["6m", "6M"].map(parse_duration), [const { Ok(Duration::from_mins(6)) }; 2]);
        assert!(["5", "-1s", "PT1H"].map(parse_duration).iter().all(Result::is_err));
    }

    #[test]
    fn iso8601_duration_rejects_months_and_years() {
        for input in ["72h", "P3D", "pt72h", "P2DT23H60M"] {
            assert_eq!(parse_duration_or_iso8601(input), Ok(Duration::from_hours(72)), "{input}");
        }
        assert!(["P1M", "P1Y"].map(parse_duration_or_iso8601).iter().all(Result::is_err));
    }

    #[test]
    fn percent_sign_is_optional() {
        assert_eq!(["10", "10 %", "0.5"].map(parse_percent), [0.1, 0.1, 0.005].map(Ok));
        assert!(["101%", "-1"].map(parse_percent).iter().all(Result::is_err));
    }

    #[test]
    fn setting_name_selects_the_unit() {
        for (name, value, expected) in [
            ("segment.bytes", "2MiB", "2097152"),
            ("retention.ms", "2s", "2000"),
            ("retention.ms", "-1", "-1"),
            ("retention.ms", "2MiB", "2MiB"),
            ("log.retention.hours", "2h", "2h"),
        ] {
            assert_eq!(normalize_value(name, value), expected, "{name}={value}");
        }
    }
}
