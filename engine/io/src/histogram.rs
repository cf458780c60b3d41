//! A fixed-size latency histogram with constant-time, allocation-free updates.

use std::ops::AddAssign;
use std::time::Duration;

const BUCKET_COUNT: usize = 20;
const FIRST_BOUND_NS: u64 = 62_500;

/// A histogram of durations. The first bucket's upper bound is 62.5 µs, and each later bound is
/// twice the previous one.
#[derive(Clone, Copy, Debug, Default)]
pub struct DurationHistogram {
    bucket_counts: [u64; BUCKET_COUNT + 1],
    total_ns: u64,
}

impl DurationHistogram {
    /// Records `sample_count` samples of `duration`.
    #[inline]
    pub fn record(&mut self, duration: Duration, sample_count: u64) {
        let duration_ns = duration.as_nanos() as u64;
        let bucket_index =
            u64::BITS - (duration_ns.saturating_sub(1) / FIRST_BOUND_NS).leading_zeros();
        self.bucket_counts[BUCKET_COUNT.min(bucket_index as usize)] += sample_count;
        self.total_ns = self.total_ns.wrapping_add(duration_ns.wrapping_mul(sample_count));
    }

    /// Returns the number of samples.
    pub fn get_sample_count(&self) -> u64 {
        self.bucket_counts.iter().sum()
    }

    /// Returns the sum of all samples.
    pub fn get_total_duration(&self) -> Duration {
        Duration::from_nanos(self.total_ns)
    }

    /// Iterates over `(upper_bound, sample_count)` pairs, where `sample_count` is the number of
    /// samples at or below `upper_bound`.
    pub fn iter_cumulative_buckets(&self) -> impl Iterator<Item = (Duration, u64)> {
        (0..BUCKET_COUNT).map(|bucket_index| {
            let upper_bound = Duration::from_nanos(FIRST_BOUND_NS << bucket_index);
            (upper_bound, self.bucket_counts[..=bucket_index].iter().sum())
        })
    }
}

impl AddAssign for DurationHistogram {
    fn add_assign(&mut self, other: Self) {
        self.bucket_counts
            .iter_mut()
            .zip(other.bucket_counts)
            .for_each(|(sample_count, added_count)| *sample_count += added_count);
        self.total_ns = self.total_ns.wrapping_add(other.total_ns);
    }
}

#[test]
fn cumulative_bucket_counts_samples_up_to_its_bound() {
    let samples = [0, 62_500, 62_501, 125_000, 125_001, 1_000_000, 1_000_001, 40_000_000_000]
        .map(Duration::from_nanos);
    let mut histogram = DurationHistogram::default();
    samples.into_iter().for_each(|duration| histogram.record(duration, 1));
    for (upper_bound, sample_count) in histogram.iter_cumulative_buckets() {
        assert_eq!(
            sample_count,
            samples.iter().filter(|duration| **duration <= upper_bound).count() as u64,
            "{upper_bound:?}"
        );
    }
    assert_eq!(histogram.get_sample_count(), 8);
    assert_eq!(histogram.get_total_duration(), samples.iter().sum());
}
