//! Formats numbers, times and estimates for display.

use indicatif::HumanCount;

use crate::{Estimate, Metric, Spread};

/// Formats `value` with no decimal places if its magnitude is 0 or at least 99.5, with one if it is
/// at least 9.95, and with two otherwise. Returns `-` if `value` is not finite.
pub fn format_number(value: f64) -> String {
    match value.abs() {
        _ if !value.is_finite() => "-".into(),
        99.5.. | 0.0 => HumanCount(value.round() as u64).to_string(),
        9.95.. => format!("{value:.1}"),
        _ => format!("{value:.2}"),
    }
}

pub(super) fn format_optional_number(value: Option<f64>) -> String {
    value.map_or("-".into(), format_number)
}

/// Formats `time_us` in µs, ms or s, whichever gives a number below 1,000.
pub fn format_time(time_us: f64) -> String {
    match time_us {
        ..999.5 => format!("{time_us:.0} µs"),
        ..999_500.0 => format!("{} ms", format_number(time_us / 1e3)),
        _ => format!("{} s", format_number(time_us / 1e6)),
    }
}

/// Formats `value` of `metric`. A latency includes its unit.
pub fn format_metric_value(metric: Metric, value: f64) -> String {
    if metric.is_latency() { format_time(value) } else { format_number(value) }
}

/// Formats the spread of `estimate` in parentheses, after a space. Returns an empty string for a
/// single run.
pub fn format_spread(estimate: Estimate, format_bounds: impl Fn([f64; 2]) -> String) -> String {
    match estimate.compute_spread() {
        None => String::new(),
        Some(Spread::ConfidenceInterval(bounds)) => format!(" ({})", format_bounds(bounds)),
        Some(Spread::Range(bounds)) => format!(" (range {})", format_bounds(bounds)),
    }
}

/// Formats `estimate` followed by `unit` and its spread.
pub fn format_estimate(estimate: Option<Estimate>, unit: &str) -> String {
    estimate.map_or("-".into(), |estimate| {
        let spread_text = format_spread(estimate, |bounds| bounds.map(format_number).join("–"));
        format!("{}{unit}{spread_text}", format_number(estimate.value))
    })
}

/// Formats `estimate` of `metric`, followed by its spread.
pub(super) fn format_metric_estimate(metric: Metric, estimate: Option<Estimate>) -> String {
    let format_value = |value| format_metric_value(metric, value);
    estimate.map_or("-".into(), |estimate| {
        format_value(estimate.value)
            + &format_spread(estimate, |bounds| bounds.map(format_value).join("–"))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_uses_the_unit_that_gives_a_number_below_1000() {
        let times_us = [87.4, 999.6, 12_340.0, 999_600.0, 8.7e6];
        assert_eq!(times_us.map(format_time), ["87 µs", "1.00 ms", "12.3 ms", "1.00 s", "8.70 s"]);
    }

    #[test]
    fn two_repeats_are_formatted_as_a_range() {
        let estimate = Estimate::from_mean(&[200.0, 90_000.0]);
        assert_eq!(
            format_metric_estimate(Metric::AckP99, estimate),
            "45.1 ms (range 200 µs–90.0 ms)"
        );
    }
}
