//! Detects reordered and duplicated records in the sequence of one producer and partition.

use std::collections::BTreeMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ArrivalOrder {
    /// The sequence number is higher than all previously received sequence numbers.
    InOrder,
    /// The sequence number is in `SequenceTracker::sequence_gaps`, so a higher number was received first.
    Reordered,
    Duplicate,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct SequenceTracker {
    next_sequence_number: u64,
    /// The ranges of skipped sequence numbers, as a map from start to exclusive end.
    sequence_gaps: BTreeMap<u64, u64>,
}

impl SequenceTracker {
    #[inline]
    pub(crate) fn record_arrival(&mut self, sequence_number: u64) -> ArrivalOrder {
        if sequence_number >= self.next_sequence_number {
            if sequence_number > self.next_sequence_number {
                self.sequence_gaps.insert(self.next_sequence_number, sequence_number);
            }
            self.next_sequence_number = sequence_number + 1;
            return ArrivalOrder::InOrder;
        }
        match self.sequence_gaps.range(..=sequence_number).next_back() {
            Some((&start, &end)) if sequence_number < end => {
                self.sequence_gaps.remove(&start);
                self.sequence_gaps.extend(
                    [(start, sequence_number), (sequence_number + 1, end)]
                        .into_iter()
                        .filter(|(gap_start, gap_end)| gap_start < gap_end),
                );
                ArrivalOrder::Reordered
            }
            _ => ArrivalOrder::Duplicate,
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn arrival_order_matches_reference_set_model() {
        for seed in 0..200 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut tracker = SequenceTracker::default();
            let mut observed_sequence_numbers = BTreeSet::new();
            for step_index in 0..100 {
                let sequence_number = rng.u64(..step_index + 5);
                let expected_order = match observed_sequence_numbers.last() {
                    _ if observed_sequence_numbers.contains(&sequence_number) => {
                        ArrivalOrder::Duplicate
                    }
                    Some(max_observed_number) if *max_observed_number > sequence_number => {
                        ArrivalOrder::Reordered
                    }
                    _ => ArrivalOrder::InOrder,
                };
                assert_eq!(tracker.record_arrival(sequence_number), expected_order, "seed {seed}");
                observed_sequence_numbers.insert(sequence_number);
            }
        }
    }
}
