//! The values of one partition that are exported as metrics.

use crate::ids::{Offset, PartitionId};

/// A snapshot of one partition's metrics.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct PartitionGauges {
    pub id: PartitionId,
    pub log_start_offset: Offset,
    pub high_watermark: Offset,
    pub size_bytes: u64,
    /// `false` if the partition is stalled, failed, offline or has a corrupt range.
    pub is_healthy: bool,
    /// On a leader, the number of offsets that the slowest in-sync follower has yet to write.
    pub follower_lag: Option<i64>,
}
