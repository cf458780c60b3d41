//! Offsets, epochs and identifiers, as distinct types.

use std::fmt;

use serde::{Deserialize, Serialize};

macro_rules! define_newtype {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

define_newtype! {
    /// The sequential number of a record in its partition.
    Offset(i64)
}
define_newtype! {
    /// A partition's leader epoch, which increases whenever the log's last records may have been
    /// lost, so that readers can detect truncation.
    LeaderEpoch(i32)
}
define_newtype! {
    /// The id of an idempotent producer. No id is allocated twice.
    ProducerId(i64)
}
define_newtype! {
    /// A topic's unique id, which distinguishes it from a deleted topic with the same name.
    TopicId(uuid::Uuid)
}

impl Offset {
    /// Returns the offset `record_count` records later.
    pub fn plus(self, record_count: i32) -> Self {
        Self(self.0.saturating_add(record_count.into()))
    }
}

/// The id of a partition: its topic id and its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PartitionId {
    /// The id of the partition's topic.
    pub topic: TopicId,
    /// The partition index, from 0.
    pub index: u32,
}

/// The offset and file position of a boundary between two batches. Values are ordered by log
/// position.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct LogOffsetMetadata {
    /// The end offset of the preceding batch.
    pub(crate) offset: Offset,
    /// The base offset of the segment that contains the boundary.
    pub(crate) segment: Offset,
    /// The byte position of the boundary in `segment`.
    pub(crate) position: u64,
}

/// The range of offsets that a reader can read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Watermarks {
    /// The first readable offset.
    pub log_start: Offset,
    /// The offset after the last readable record.
    pub high_watermark: Offset,
    /// The last stable offset: the first offset of the earliest transaction whose marker is not yet
    /// readable, or else `high_watermark`.
    pub last_stable: Offset,
}

impl Watermarks {
    /// Returns the last stable offset if `is_read_committed`, or else the high watermark.
    pub fn end(&self, is_read_committed: bool) -> Offset {
        if is_read_committed { self.last_stable } else { self.high_watermark }
    }
}

/// The maximum valid offset. No log reaches `OFFSET_MAX`, and the sum of two valid offsets cannot
/// overflow `i64`.
pub(crate) const OFFSET_MAX: i64 = i64::MAX / 2;
