//! A latency target: its text format, and whether a run meets it.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use uringlog_bench::{Bottleneck, RunResult};
use uringlog_config::parse_duration;

/// An upper bound on a latency percentile, such as `p99 < 5ms` or `e2e p99.9 < 20ms`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct LatencyTarget {
    /// Whether the target applies to end-to-end latency instead of ack latency.
    pub is_end_to_end: bool,
    /// The percentile, above 0 and at most 100.
    pub percentile: f64,
    /// The exclusive upper bound on the latency at `percentile`.
    pub max_latency: Duration,
}

impl FromStr for LatencyTarget {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.to_ascii_lowercase();
        let parsed_target = text.split_once('<').and_then(|(percentile_text, max_latency)| {
            let (latency_kind, percentile_digits) = percentile_text.rsplit_once('p')?;
            let is_end_to_end = ["", "ack", "e2e"]
                .iter()
                .position(|kind_name| *kind_name == latency_kind.trim())?
                == 2;
            // As in result.json, p999 means p99.9.
            let percentile_digits = match percentile_digits.trim() {
                nine_digits
                    if nine_digits.len() > 2 && nine_digits.bytes().all(|digit| digit == b'9') =>
                {
                    format!("99.{}", &nine_digits[2..])
                }
                percentile_digits => percentile_digits.into(),
            };
            let percentile = percentile_digits
                .parse()
                .ok()
                .filter(|percentile| *percentile > 0.0 && *percentile <= 100.0)?;
            Some(Self {
                is_end_to_end,
                percentile,
                max_latency: parse_duration(max_latency.trim_start_matches('=')).ok()?,
            })
        });
        parsed_target
            .ok_or("expected a latency target such as 'p99 < 5ms' or 'e2e p99.9 < 20ms'".into())
    }
}

impl TryFrom<String> for LatencyTarget {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for LatencyTarget {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind_prefix = if self.is_end_to_end { "e2e " } else { "" };
        write!(
            formatter,
            "{kind_prefix}p{} < {}",
            self.percentile,
            humantime::format_duration(self.max_latency)
        )
    }
}

impl From<LatencyTarget> for String {
    fn from(target: LatencyTarget) -> Self {
        target.to_string()
    }
}

impl LatencyTarget {
    /// Returns the latency of `run` at `percentile`, in microseconds. Falls back to end-to-end
    /// latency if `run` has no ack latency.
    pub fn get_run_latency_us(&self, run: &RunResult) -> Option<f64> {
        let histograms = &run.histograms[usize::from(self.is_end_to_end)..2];
        histograms.iter().find_map(|histogram| histogram.get_quantile_us(self.percentile / 100.0))
    }

    pub(crate) fn is_met(&self, run: &RunResult) -> bool {
        run.limited_by == Bottleneck::Rate
            && self
                .get_run_latency_us(run)
                .is_some_and(|latency_us| latency_us < self.max_latency.as_secs_f64() * 1e6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn latency_target_parses_case_and_whitespace_variants() {
        for (input, expected) in [
            ("p99<5ms", "p99 < 5ms"),
            (" E2E P999 <= 1 S", "e2e p99.9 < 1s"),
            ("ack p50 < 250us", "p50 < 250us"),
        ] {
            assert_eq!(input.parse::<LatencyTarget>().unwrap().to_string(), expected);
        }
        assert!(
            ["p99 < 5", "p101 < 5ms", "99 < 5ms", "p99 > 5ms"]
                .iter()
                .all(|input| input.parse::<LatencyTarget>().is_err())
        );
    }
}
