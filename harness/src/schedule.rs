//! Selects a cell's next run. The selection depends only on the completed runs, so a suite can be
//! resumed.
//!
//! A rate search first runs at maximum rate, and then at each of `PROBE_RATE_FRACTIONS` of that
//! rate, which yields the curve of latency against load. It then bisects for the highest rate that
//! meets the latency target. That rate must meet the target again in `repeats` runs; otherwise the
//! search multiplies it by `RATE_REDUCTION_FACTOR` and retries.

use std::time::Duration;

use uringlog_bench::{CellConfig, LoadSpec, Rate, ReadMode, RunResult};

use crate::BenchmarkCase;

pub(crate) const MAX_RATE_LOAD: LoadSpec = LoadSpec { rate: Rate::Max, read_mode: ReadMode::Tail };
const PROBE_RATE_FRACTIONS: [f64; 5] = [0.05, 0.25, 0.5, 0.75, 0.95];
/// Bisection ends when the lowest rate that misses the latency target is at most this multiple of
/// the highest rate that meets it.
const CONVERGENCE_FACTOR: f64 = 1.1;
const RATE_REDUCTION_FACTOR: f64 = 0.75;
const RATE_MIN: f64 = 10.0;
const PROBES_MAX: usize = 14;
const FAILED_CONFIRMATIONS_MAX: usize = 8;
/// The typical number of probe runs in a search, used for time estimates.
pub(crate) const TYPICAL_PROBE_COUNT: u32 = 10;
pub(crate) const PROBE_DURATION_MAX: Duration = Duration::from_secs(10);

/// The parameters of a cell's next run.
#[derive(Clone, Copy)]
pub(crate) struct ScheduledRun {
    pub(crate) load: LoadSpec,
    /// Whether the run is a rate-search probe, which is excluded from the cell's metrics.
    pub(crate) is_probe: bool,
}

impl ScheduledRun {
    /// Returns the settings and rate of each concurrent load of this run of `case`.
    pub(crate) fn build_loads(self, case: &BenchmarkCase) -> Vec<(CellConfig, LoadSpec)> {
        let build_load = |cell: &CellConfig| {
            let mut cell = cell.clone();
            if self.is_probe {
                cell.warmup = cell.warmup.min(PROBE_DURATION_MAX);
                cell.duration = cell.duration.min(PROBE_DURATION_MAX);
            }
            let load = if case.topic_loads.is_empty() { self.load } else { cell.loads[0] };
            (cell, load)
        };
        case.iter_cells().map(build_load).collect()
    }
}

/// The outcome of one fixed-rate run in a search.
#[derive(Clone, Copy)]
pub(crate) struct SearchTrial {
    pub(crate) rate: f64,
    pub(crate) is_probe: bool,
    pub(crate) is_target_met: bool,
}

/// Returns the next rate and its `is_probe` flag, or `None` if the rate search is complete.
/// `trials` excludes the initial maximum-rate run.
fn select_next_rate(
    max_rate: f64,
    trials: &[SearchTrial],
    repeat_count: usize,
) -> Option<(f64, bool)> {
    let iter_rates = |is_target_met| {
        trials
            .iter()
            .filter(move |trial| trial.is_target_met == is_target_met)
            .map(|trial| trial.rate)
    };
    let (probes, confirmations) =
        trials.split_at(trials.iter().take_while(|trial| trial.is_probe).count());
    if let Some(last_trial) = confirmations.last() {
        let confirmation_count =
            confirmations.iter().filter(|trial| trial.rate == last_trial.rate).count();
        let can_reduce_rate = confirmations.iter().filter(|trial| !trial.is_target_met).count()
            < FAILED_CONFIRMATIONS_MAX;
        return match last_trial.is_target_met {
            true => (confirmation_count < repeat_count).then_some((last_trial.rate, false)),
            false => Some(((last_trial.rate * RATE_REDUCTION_FACTOR).round(), false))
                .filter(|(rate, _)| can_reduce_rate && *rate >= RATE_MIN),
        };
    }
    if let Some(fraction) = PROBE_RATE_FRACTIONS.get(probes.len()) {
        return Some(((max_rate * fraction).max(RATE_MIN).round(), true));
    }
    let Some(max_passing_rate) = iter_rates(true).max_by(f64::total_cmp) else {
        let lower_rate = (iter_rates(false).fold(f64::MAX, f64::min) / 8.0).round();
        return (lower_rate >= RATE_MIN).then_some((lower_rate, true));
    };
    let upper_bound = iter_rates(false)
        .filter(|rate| *rate > max_passing_rate)
        .fold(max_rate * CONVERGENCE_FACTOR, f64::min);
    Some(if upper_bound > max_passing_rate * CONVERGENCE_FACTOR && probes.len() < PROBES_MAX {
        ((upper_bound * max_passing_rate).sqrt().round(), true)
    } else {
        (max_passing_rate, false)
    })
}

/// Returns the run of `case` that follows `runs`, or `None` if the case is complete.
pub(crate) fn select_next_run(case: &BenchmarkCase, runs: &[RunResult]) -> Option<ScheduledRun> {
    let loads = &case.cell.loads;
    let Some(target) = case.search else {
        let load = match runs.len().checked_sub(case.count_regular_runs()) {
            None => loads[runs.len() % loads.len()],
            Some(run_count) if run_count < case.max_rate_repeats as usize => MAX_RATE_LOAD,
            Some(_) => return None,
        };
        return Some(ScheduledRun { load, is_probe: false });
    };
    let Some((max_rate_run, fixed_rate_runs)) = runs.split_first() else {
        return Some(ScheduledRun { load: MAX_RATE_LOAD, is_probe: true });
    };
    let build_trial = |run: &RunResult| SearchTrial {
        rate: run.target_rate.unwrap_or(0.0),
        is_probe: run.is_probe,
        is_target_met: target.is_met(run),
    };
    let (rate, is_probe) = select_next_rate(
        max_rate_run.records_per_s,
        &fixed_rate_runs.iter().map(build_trial).collect::<Vec<_>>(),
        case.repeats as usize,
    )?;
    Some(ScheduledRun {
        load: LoadSpec { rate: Rate::Fixed(rate), read_mode: ReadMode::Tail },
        is_probe,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Simulates a search and returns the confirmed rate. `meets_target` receives each run's rate
    /// and whether the run is a probe.
    fn run_search(meets_target: impl Fn(f64, bool) -> bool) -> Option<f64> {
        let mut trials = Vec::new();
        while let Some((rate, is_probe)) = select_next_rate(1e6, &trials, 3) {
            trials.push(SearchTrial {
                rate,
                is_probe,
                is_target_met: meets_target(rate, is_probe),
            });
            assert!(trials.len() < 50);
        }
        let last_trial =
            trials.last().filter(|last_trial| last_trial.is_target_met && !last_trial.is_probe)?;
        assert!(
            trials.iter().rev().take(3).all(|trial| trial.is_target_met
                && !trial.is_probe
                && trial.rate == last_trial.rate)
        );
        Some(last_trial.rate)
    }

    #[test]
    fn search_confirms_max_rate_within_ten_percent() {
        for max_passing_rate in [150.0, 9000.0, 60_000.0, 333_333.0, 990_000.0] {
            let rate = run_search(|rate, _| rate <= max_passing_rate).unwrap();
            assert!(
                (max_passing_rate / CONVERGENCE_FACTOR..=max_passing_rate).contains(&rate),
                "{rate} for {max_passing_rate}"
            );
        }
    }

    #[test]
    fn rate_that_passes_only_as_a_probe_is_not_reported() {
        assert!(
            run_search(|rate, is_probe| rate <= if is_probe { 800_000.0 } else { 400_000.0 })
                .is_some_and(|rate| (300_000.0..=400_000.0).contains(&rate))
        );
        assert_eq!((run_search(|_, is_probe| is_probe), run_search(|_, _| false)), (None, None));
    }
}
