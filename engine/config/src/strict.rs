//! Parsers that reject every ambiguous unit, for capacity planning and for all rates with a unit.
//!
//! A misinterpreted unit would produce an incorrect hardware estimate or load, so sizes and rates need an explicit unit
//! that distinguishes bits from bytes.

use std::time::Duration;

use crate::units;

/// The exclusive upper bound of a size in bytes or a rate in bytes per second.
const QUANTITY_MAX: f64 = 1e18;

/// Splits `text` into its leading number and its unit, without whitespace.
fn split_quantity(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let (number, unit) = text.split_at(
        text.find(|character: char| !character.is_ascii_digit() && !"._".contains(character))
            .unwrap_or(text.len()),
    );
    Some((number.replace('_', "").parse().ok()?, unit.split_whitespace().collect()))
}

/// Returns the number of bytes in `unit`, such as `MB`, `GiB` or `Gbit`. Rejects `Mb`, which could be bits or bytes.
fn parse_unit_bytes(unit: &str) -> Option<f64> {
    match unit.to_ascii_lowercase().trim_end_matches('s').strip_suffix("bit") {
        Some(prefix) => {
            units::parse_size(&format!("1{prefix}B")).ok().map(|size_bytes| size_bytes as f64 / 8.0)
        }
        None => units::parse_size(&format!("1{unit}"))
            .ok()
            .filter(|_| unit.ends_with('B'))
            .map(|bytes| bytes as f64),
    }
}

fn validate_quantity(value: f64) -> Option<f64> {
    (value > 0.0 && value < QUANTITY_MAX).then_some(value)
}

/// Parses `text` as a positive rate such as `200MB/s`, `5TB/day` or `10Gbps`, and returns bytes per
/// second.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let parse_bytes_per_second = || {
        let (number, unit) = split_quantity(text)?;
        let normalized_unit = unit
            .strip_suffix("bps")
            .map_or(unit.replace("Bps", "B/s"), |prefix| format!("{prefix}bit/s"));
        let (size_unit, period) = normalized_unit.split_once('/')?;
        let periods = [
            ("s", 1.0),
            ("sec", 1.0),
            ("min", 60.0),
            ("h", 3600.0),
            ("hour", 3600.0),
            ("d", 86400.0),
            ("day", 86400.0),
        ];
        let (_, seconds) =
            periods.into_iter().find(|(name, _)| name.eq_ignore_ascii_case(period))?;
        validate_quantity(number * parse_unit_bytes(size_unit)? / seconds)
    };
    parse_bytes_per_second().ok_or("expected a rate above 0 in bytes (200MB/s, 1.5GiB/s, 5TB/day) or in bits (10Gbit/s, 10Gbps); Mb/s is ambiguous".into())
}

/// Parses `text` as a positive size with an explicit unit, such as `64GiB`, and returns bytes.
pub fn parse_size(text: &str) -> Result<f64, String> {
    split_quantity(text)
        .and_then(|(number, unit)| validate_quantity(number * parse_unit_bytes(&unit)?))
        .ok_or("expected a size above 0, such as 64GiB or 4TB".into())
}

/// Parses `text` as a duration. Rejects the unit `m`, which could mean minutes or months.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let is_ambiguous = text
        .split(|character: char| !character.is_alphabetic())
        .any(|unit| unit.eq_ignore_ascii_case("m"));
    units::parse_duration(text)
        .ok()
        .filter(|_| !is_ambiguous)
        .ok_or("expected a duration such as 5ms, 30s, 10min, 72h, 7d or 6months".into())
}

/// Parses `text` as a percentage such as `30%`, or as a fraction below 1 such as `0.3`.
pub fn parse_fraction(text: &str) -> Result<f64, String> {
    match split_quantity(text) {
        Some((percent, unit)) if unit == "%" && percent <= 1e6 => Ok(percent / 100.0),
        Some((fraction, unit)) if unit.is_empty() && fraction < 1.0 => Ok(fraction),
        _ => Err("expected a percentage or a fraction, such as 30% or 0.3".into()),
    }
}

/// Parses `text` as a compression ratio from 1 to 1000: `3`, `3x` or `3:1`.
pub fn parse_ratio(text: &str) -> Result<f64, String> {
    let quantity = split_quantity(text).filter(|(number, unit)| {
        (1.0..=1000.0).contains(number) && ["", "x", "X", ":1"].contains(&&**unit)
    });
    quantity.map(|(number, _)| number).ok_or(
        "expected the ratio of uncompressed to compressed size, from 1 to 1000, such as 3 or 3:1"
            .into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_rates_parse_and_ambiguous_rates_are_rejected() {
        for input in [
            "125MB/s",
            " 125 MB / S ",
            "125MBps",
            "0.125GB/sec",
            "1Gbit/s",
            "1 gbps",
            "1_000 Mbits/s",
            "10.8TB/day",
        ] {
            assert_eq!(parse_rate(input).map(f64::round), Ok(125e6), "{input}");
        }
        for input in [
            "125", "125MB", "125M/s", "125Mb/s", "125mb/s", "1,5GB/s", "0MB/s", "-1MB/s",
            "1e99MB/s", "MB/s", "1MB/m", "",
        ] {
            assert!(parse_rate(input).is_err(), "{input}");
        }
    }

    #[test]
    fn durations_fractions_and_sizes_require_unambiguous_units() {
        assert_eq!(
            ["72h", "3 Days", "4320min"].map(parse_duration),
            [const { Ok(Duration::from_secs(259_200)) }; 3]
        );
        assert!(["72", "6m", "6M"].map(parse_duration).iter().all(Result::is_err));
        assert_eq!(
            ["0", "30 %", "0.3", "150%"].map(parse_fraction),
            [Ok(0.0), Ok(0.3), Ok(0.3), Ok(1.5)]
        );
        assert!(["30", "1", "1.5"].map(parse_fraction).iter().all(Result::is_err));
        assert!(
            ["64", "64G", "64Gb"].map(parse_size).iter().all(Result::is_err)
                && parse_ratio("0.3").is_err()
        );
    }
}
