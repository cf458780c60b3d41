//! The numbers of sent, received, lost and invalid records of a run.

use serde::{Deserialize, Serialize};

use crate::stats::WorkerStats;

/// Record counts for a whole run, including the warm-up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecordCounts {
    /// The number of records passed to a producer.
    pub sent: u64,
    /// The number of records that were passed to a producer but not delivered.
    pub failed: u64,
    /// The number of distinct valid records consumed, summed over all subscriptions.
    pub received: u64,
    /// The number of sent records that were not consumed, summed over all subscriptions. Without
    /// consumers, the shortfall of the end offsets.
    pub lost: u64,
    /// The number of duplicate records that consumers received.
    pub duplicated: u64,
    /// The number of records consumed after a later record from the same producer and partition.
    pub reordered: u64,
    /// The number of records with an invalid checksum or value.
    pub corrupt: u64,
    /// The number of records from aborted transactions that read_committed consumers received.
    #[serde(default)]
    pub aborted_read: u64,
}

impl RecordCounts {
    pub(crate) fn from_stats(stats: &WorkerStats, fan_out: u64) -> Self {
        let lost = match fan_out {
            0 => stats.sent_record_count.saturating_sub(stats.stored_record_count),
            _ => (stats.sent_record_count * fan_out).saturating_sub(stats.received_record_count),
        };
        Self {
            sent: stats.sent_record_count,
            failed: stats.sent_record_count - stats.delivered_record_count,
            received: stats.received_record_count,
            lost,
            duplicated: stats.duplicate_record_count,
            reordered: stats.reordered_record_count,
            corrupt: stats.corrupt_record_count,
            aborted_read: stats.aborted_record_count,
        }
    }

    /// Returns the field-wise sum of `self` and `other`.
    pub fn merge(self, other: Self) -> Self {
        Self {
            sent: self.sent + other.sent,
            failed: self.failed + other.failed,
            received: self.received + other.received,
            lost: self.lost + other.lost,
            duplicated: self.duplicated + other.duplicated,
            reordered: self.reordered + other.reordered,
            corrupt: self.corrupt + other.corrupt,
            aborted_read: self.aborted_read + other.aborted_read,
        }
    }

    /// Returns whether `failed`, `lost`, `duplicated`, `reordered`, `corrupt` and `aborted_read`
    /// are all 0.
    pub fn is_error_free(&self) -> bool {
        [self.failed, self.lost, self.duplicated, self.reordered, self.corrupt, self.aborted_read]
            == [0; 6]
    }
}
