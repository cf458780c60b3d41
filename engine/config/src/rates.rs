//! The rates of quotas and load generators.

use crate::strict;
use crate::units::parse_size;

/// Parses `text` as a rate in bytes per second: a size without `B` (`100`, `10k`), or a rate that
/// [`strict::parse_rate`] accepts. The period defaults to one second.
pub fn parse_byte_rate(text: &str) -> Result<u64, String> {
    let text = text.trim();
    if !text.contains(['b', 'B']) {
        return parse_size(text.trim_end_matches("/s"));
    }
    let default_period = if text.contains('/') || text.ends_with("ps") { "" } else { "/s" };
    strict::parse_rate(&format!("{text}{default_period}")).map(|rate| rate.round() as u64)
}

/// The target rate of a load generator.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LoadRate {
    /// No rate limit.
    Max,
    /// A rate in records per second, parsed from a number without a size unit.
    RecordsPerSecond(f64),
    /// A rate in bytes per second, parsed from a number with a size unit.
    BytesPerSecond(u64),
}

/// Parses `max`, records per second (`10000`) or bytes per second (`75MB/s`).
///
/// A size unit must name bytes or bits, since `10k` could mean records or bytes.
pub fn parse_load_rate(text: &str) -> Result<LoadRate, String> {
    let lowercase_text = text.trim().to_ascii_lowercase();
    let amount_text = lowercase_text.strip_suffix("/s").unwrap_or(&lowercase_text).trim();
    match amount_text.parse() {
        Ok(records_per_second) => Ok(LoadRate::RecordsPerSecond(records_per_second)),
        Err(_) if amount_text == "max" => Ok(LoadRate::Max),
        Err(_) if amount_text.contains('b') => parse_byte_rate(text).map(LoadRate::BytesPerSecond),
        Err(_) => {
            Err("expected records per second (10000), bytes per second (75MB/s), or max".into())
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unitless_rate_is_bytes_for_a_quota_and_records_for_a_load() {
        assert_eq!(["100", "10k", "1MB/s"].map(parse_byte_rate), [100, 10_000, 1_000_000].map(Ok));
        assert_eq!(parse_load_rate("100/s"), Ok(LoadRate::RecordsPerSecond(100.0)));
        assert_eq!(parse_load_rate("1mB/S"), Ok(LoadRate::BytesPerSecond(1_000_000)));
        assert_eq!(parse_load_rate(" MAX"), Ok(LoadRate::Max));
        assert!(parse_load_rate("10k").is_err());
    }

    #[test]
    fn every_rate_parser_distinguishes_bits_from_bytes() {
        for input in ["100Mb/s", "100mb/s", "100 Mb"] {
            let errors = [
                parse_byte_rate(input).unwrap_err(),
                parse_load_rate(input).unwrap_err(),
                strict::parse_rate(input).unwrap_err(),
            ];
            assert!(errors.iter().all(|error| error.contains("is ambiguous")), "{input}");
        }
        for input in ["100Mbit/s", "100Mbps", "12.5MB/s", "12.5 MB"] {
            assert_eq!(parse_byte_rate(input), Ok(12_500_000), "{input}");
            assert_eq!(parse_load_rate(input), Ok(LoadRate::BytesPerSecond(12_500_000)), "{input}");
        }
    }
}
