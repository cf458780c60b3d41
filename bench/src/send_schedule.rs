//! The intended send times of a producer's records at a fixed rate.
//!
//! A send time depends only on the settings and the record's index, and never on the broker's
//! responses, which avoids coordinated omission.

use crate::hash::compute_hash;
use crate::{Arrivals, CellConfig, RateShape};

/// Returns the time by which the shaped rate has sent as many records as the base rate has by
/// `base_time_s`.
fn convert_base_time(rate_shape: RateShape, base_time_s: f64, cell: &CellConfig) -> f64 {
    match rate_shape {
        RateShape::Burst { factor, duration, period } => {
            let base_period_s = period.as_secs_f64() * rate_shape.compute_mean_factor();
            let period_count = (base_time_s / base_period_s).floor();
            let remainder_s = base_time_s - period_count * base_period_s;
            let base_rate_duration_s = remainder_s.min((period - duration).as_secs_f64());
            period_count * period.as_secs_f64()
                + base_rate_duration_s
                + (remainder_s - base_rate_duration_s) / factor
        }
        RateShape::Ramp { factor } => {
            let window_s = cell.duration.as_secs_f64();
            let warmup_s = base_time_s.min(cell.warmup.as_secs_f64());
            let base_ramp_s =
                (base_time_s - warmup_s).min(window_s * rate_shape.compute_mean_factor());
            // The root of ramp_s + (factor - 1) * ramp_s² / (2 * window_s) = base_ramp_s.
            let ramp_s = 2.0 * base_ramp_s
                / (1.0 + (1.0 + 2.0 * (factor - 1.0) * base_ramp_s / window_s).sqrt());
            warmup_s + ramp_s + (base_time_s - warmup_s - base_ramp_s) / factor
        }
    }
}

/// One producer's position in the schedule that all producers of a cell share.
#[derive(Clone)]
pub(crate) struct SendSchedule {
    seed: u64,
    /// The number of records that the producer has sent.
    record_index: u64,
    /// The expected number of records that all producers send before the producer's next record.
    position: f64,
}

impl SendSchedule {
    pub(crate) fn new(cell: &CellConfig, producer_index: usize) -> Self {
        let seed = compute_hash(cell.seed, producer_index as u64);
        let mut schedule = Self { seed, record_index: 0, position: producer_index as f64 };
        if cell.shape.arrivals == Arrivals::Poisson {
            schedule.position = schedule.compute_interarrival_interval(cell);
        }
        schedule
    }

    /// Returns the increase in `position` from the previous record to the one at `record_index`.
    #[inline]
    fn compute_interarrival_interval(&self, cell: &CellConfig) -> f64 {
        let mean_interval = cell.producer_count() as f64;
        match cell.shape.arrivals {
            Arrivals::Even => mean_interval,
            Arrivals::Poisson => {
                let hash = compute_hash(self.seed, self.record_index);
                -mean_interval * (((hash >> 11) + 1) as f64 / 2_f64.powi(53)).ln()
            }
        }
    }

    /// Returns the next record's intended send time, at a base rate of `records_per_s`.
    #[inline]
    pub(crate) fn get_send_time_ns(&self, cell: &CellConfig, records_per_s: f64) -> u64 {
        let base_time_ns = self.position * 1e9 / records_per_s;
        let convert_time =
            |rate_shape: RateShape| convert_base_time(rate_shape, base_time_ns / 1e9, cell) * 1e9;
        cell.shape.rate_shape.map_or(base_time_ns, convert_time) as u64
    }

    #[inline]
    pub(crate) fn advance(&mut self, cell: &CellConfig) {
        self.record_index += 1;
        self.position += self.compute_interarrival_interval(cell);
    }

    /// Moves back by `record_count` records, so that an aborted transaction's records are scheduled
    /// again.
    pub(crate) fn rewind(&mut self, cell: &CellConfig, record_count: u64) {
        for _ in 0..record_count.min(self.record_index) {
            self.position -= self.compute_interarrival_interval(cell);
            self.record_index -= 1;
        }
    }
}
