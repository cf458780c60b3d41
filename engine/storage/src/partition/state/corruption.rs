//! The detected corrupt ranges of a partition, and whether another replica has a copy of the log.

use std::ops::Range;

use crate::ids::Offset;
use crate::log::corruption::{CorruptRange, CorruptRanges};

#[derive(Default)]
pub(crate) struct CorruptionState {
    ranges: CorruptRanges,
    /// Whether other replicas have a copy of the log, in which case corruption takes the local
    /// replica offline.
    is_redundant: bool,
}

impl CorruptionState {
    pub(crate) fn get_ranges(&self) -> &CorruptRanges {
        &self.ranges
    }

    pub(crate) fn is_redundant(&self) -> bool {
        self.is_redundant
    }

    pub(crate) fn set_redundancy(&mut self, is_redundant: bool) {
        self.is_redundant = is_redundant;
    }

    /// Returns the first of `ranges` if `is_redundant` is true, in which case the replica must go
    /// offline.
    pub(crate) fn get_fatal_range(&self) -> Option<CorruptRange> {
        self.ranges.iter().next().copied().filter(|_| self.is_redundant)
    }

    /// Adds `range` to `ranges`. Returns `false` if a recorded range already contains the start of
    /// `range`.
    pub(crate) fn record_range(&mut self, range: CorruptRange) -> bool {
        self.ranges.insert(range)
    }

    /// Removes the ranges that start within `offsets`, whose segments were deleted or rewritten.
    pub(crate) fn remove_ranges(&mut self, offsets: Range<Offset>) {
        self.ranges.remove(offsets);
    }
}
