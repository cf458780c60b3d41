//! A distribution of sizes or counts, as weighted ranges.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use uringlog_config::{format_exact_size, parse_number, parse_size_as};

const RANGES_MAX: usize = 1000;
const WEIGHT_MAX: f64 = 1e12;

#[derive(Clone, Debug, PartialEq)]
struct WeightedRange {
    min: u32,
    max: u32,
    weight: f64,
}

/// Inclusive ranges with relative weights, written as `100`, `64-256` or `64-256:3+1KiB:1`. Values
/// are uniform within a range.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct SizeDistribution {
    ranges: Vec<WeightedRange>,
    total_weight: f64,
}

fn parse_range(text: &str) -> Result<WeightedRange, String> {
    let (range_text, weight_text) = text.split_once(':').unwrap_or((text, "1"));
    let (min_text, max_text) = range_text.split_once('-').unwrap_or((range_text, range_text));
    let [Ok(min), Ok(max)] = [min_text, max_text].map(parse_size_as::<u32>) else {
        return Err(
            "expected a size below 4GiB, a range or weighted ranges, such as 1KiB, 64-256 \
                    or 64-256:3+1KiB:1"
                .into(),
        );
    };
    if min > max {
        return Err(format!("the range {min}-{max} ends below its start"));
    }
    let weight = parse_number(weight_text.trim().trim_end_matches('%'), 0.0..=WEIGHT_MAX)
        .map_err(|error| format!("the weight of {min}-{max} is invalid: {error}"))?;
    Ok(WeightedRange { min, max, weight })
}

impl FromStr for SizeDistribution {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut ranges =
            text.split('+').take(RANGES_MAX + 1).map(parse_range).collect::<Result<Vec<_>, _>>()?;
        if ranges.len() > RANGES_MAX {
            return Err(format!("a distribution has at most {RANGES_MAX} ranges"));
        }
        ranges.retain(|range| range.weight > 0.0);
        if ranges.is_empty() {
            return Err("at least one weight must be above 0".into());
        }
        Ok(Self { total_weight: ranges.iter().map(|range| range.weight).sum(), ranges })
    }
}

impl fmt::Display for SizeDistribution {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let format_bound = |bound: u32| {
            if bound < 1024 { bound.to_string() } else { format_exact_size(bound.into()) }
        };
        for (index, WeightedRange { min, max, weight }) in self.ranges.iter().enumerate() {
            write!(formatter, "{}{}", if index > 0 { "+" } else { "" }, format_bound(*min))?;
            if max > min {
                write!(formatter, "-{}", format_bound(*max))?;
            }
            if self.ranges.len() > 1 {
                write!(formatter, ":{weight}")?;
            }
        }
        Ok(())
    }
}

impl SizeDistribution {
    /// Returns the lowest possible value.
    pub fn min(&self) -> usize {
        self.ranges.iter().map(|range| range.min as usize).min().unwrap_or(0)
    }

    /// Returns the highest possible value.
    pub fn max(&self) -> usize {
        self.ranges.iter().map(|range| range.max as usize).max().unwrap_or(0)
    }

    /// Returns the expected value, rounded to the nearest integer.
    pub fn mean(&self) -> usize {
        let weighted_midpoints = self
            .ranges
            .iter()
            .map(|range| f64::midpoint(range.min.into(), range.max.into()) * range.weight);
        (weighted_midpoints.sum::<f64>() / self.total_weight).round() as usize
    }

    /// Maps the uniformly distributed `hash` to a value of the distribution.
    pub(crate) fn select_value(&self, hash: u64) -> usize {
        let mut remaining_weight = (hash >> 32) as f64 / 2_f64.powi(32) * self.total_weight;
        let selected_range = self.ranges.iter().find(|range| {
            remaining_weight -= range.weight;
            remaining_weight < 0.0
        });
        let WeightedRange { min, max, .. } = *selected_range.unwrap_or(&self.ranges[0]);
        min as usize + ((u64::from(hash as u32) * (u64::from(max - min) + 1)) >> 32) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selected_values_follow_the_ranges_and_weights() {
        let distribution: SizeDistribution = "64 - 256 : 75% + 1 KiB:25%".parse().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let values = Vec::from_iter((0..40_000).map(|_| distribution.select_value(rng.u64(..))));
        let large_count = values.iter().filter(|value| **value == 1024).count();
        assert!((9700..10_300).contains(&large_count), "{large_count}");
        assert!(values.iter().all(|value| matches!(value, 64..=256 | 1024)));
        assert!(values.contains(&64) && values.contains(&256));
        assert_eq!([distribution.min(), distribution.mean(), distribution.max()], [64, 376, 1024]);
        assert_eq!(distribution.to_string(), "64-256:75+1KiB:25");
    }

    #[test]
    fn invalid_distribution_is_rejected_with_its_cause() {
        for (input, expected_error) in [
            ("256-64", "ends below its start"),
            ("64:0", "above 0"),
            ("64:-1", "the weight of 64-64"),
            ("64+", "expected a size"),
            ("5GiB", "below 4GiB"),
            (&["1"; 1001].join("+"), "at most 1000"),
        ] {
            let error = input.parse::<SizeDistribution>().unwrap_err();
            assert!(error.contains(expected_error), "{input:.20}: {error}");
        }
    }
}
