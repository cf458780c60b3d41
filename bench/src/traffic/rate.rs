//! The settings that vary the spacing of records at a fixed rate.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use uringlog_config::{parse_duration, parse_number};

/// The spacing of records at a fixed rate.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Arrivals {
    /// Equal intervals
    #[default]
    Even,
    /// Exponentially distributed intervals, as from many independent users
    Poisson,
}

/// The variation of a fixed rate over time, as a multiple of the base rate.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[allow(missing_docs)]
pub enum RateShape {
    /// The rate is `factor` times the base rate for the last `duration` of each `period`.
    Burst { factor: f64, duration: Duration, period: Duration },
    /// The rate changes linearly over the measurement window, from the base rate to `factor` times
    /// the base rate.
    Ramp { factor: f64 },
}

impl FromStr for RateShape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const SYNTAX: &str = "expected 'burst 5x for 200ms every 2s' or 'ramp to 3x'";
        let text = text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let parse_factor = |factor_text: &str| {
            parse_number(factor_text.strip_suffix(['x', '×']).ok_or(SYNTAX)?, 0.001..=1e6)
                .map_err(|error| format!("the factor is invalid: {error}"))
        };
        if let Some(factor_text) = text.strip_prefix("ramp to ") {
            return Ok(Self::Ramp { factor: parse_factor(factor_text)? });
        }
        let burst_text = text.strip_prefix("burst ").ok_or(SYNTAX)?;
        let (factor_text, times_text) = burst_text.split_once(" for ").ok_or(SYNTAX)?;
        let (duration_text, period_text) = times_text.split_once(" every ").ok_or(SYNTAX)?;
        let duration = parse_duration(duration_text)?;
        let period = parse_duration(period_text)?;
        if duration.is_zero() || duration >= period {
            return Err(format!(
                "the burst duration ({duration:?}) must be above 0 and below the period ({period:?})"
            ));
        }
        Ok(Self::Burst { factor: parse_factor(factor_text)?, duration, period })
    }
}

impl fmt::Display for RateShape {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Burst { factor, duration, period } => {
                let [duration, period] = [duration, period].map(humantime::format_duration);
                write!(formatter, "burst {factor}x for {duration} every {period}")
            }
            Self::Ramp { factor } => write!(formatter, "ramp to {factor}x"),
        }
    }
}

impl RateShape {
    /// Returns the mean rate as a multiple of the base rate.
    pub fn compute_mean_factor(self) -> f64 {
        match self {
            Self::Burst { factor, duration, period } => {
                1.0 + (factor - 1.0) * duration.div_duration_f64(period)
            }
            Self::Ramp { factor } => f64::midpoint(1.0, factor),
        }
    }
}
