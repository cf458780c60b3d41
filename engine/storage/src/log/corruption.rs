//! The ranges of a log that have failed verification. They are kept in memory only.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use crate::ids::{LogOffsetMetadata, Offset};

/// Consecutive batches of one segment that cannot be served.
#[derive(Clone, Copy, Debug)]
pub(crate) struct CorruptRange {
    /// The start of the first batch that failed verification.
    pub(crate) start: LogOffsetMetadata,
    /// The start of the next valid batch that could be located, or the end of the segment.
    pub(crate) end: LogOffsetMetadata,
    pub(crate) reason: &'static str,
}

impl fmt::Display for CorruptRange {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { start, end, reason } = self;
        write!(
            formatter,
            "{reason} at byte {}; offsets {} to {} cannot be read, and reads can resume at offset {}",
            start.position,
            start.offset,
            end.offset.plus(-1),
            end.offset
        )
    }
}

/// The corrupt ranges of a log, keyed by `start.offset`.
#[derive(Clone, Debug, Default)]
pub(crate) struct CorruptRanges(BTreeMap<Offset, CorruptRange>);

impl CorruptRanges {
    pub(crate) fn iter(&self) -> impl Iterator<Item = &CorruptRange> {
        self.0.values()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the last range that starts at or before `offset`.
    pub(crate) fn find_floor_range(&self, offset: Offset) -> Option<CorruptRange> {
        self.0.range(..=offset).next_back().map(|(_, corrupt_range)| *corrupt_range)
    }

    /// Returns the range that contains `offset`.
    pub(crate) fn find_range(&self, offset: Offset) -> Option<CorruptRange> {
        self.find_floor_range(offset).filter(|corrupt_range| offset < corrupt_range.end.offset)
    }

    /// Returns whether any corrupt range overlaps `offsets`.
    pub(crate) fn overlaps(&self, offsets: Range<Offset>) -> bool {
        self.find_floor_range(offsets.end.plus(-1))
            .is_some_and(|corrupt_range| offsets.start < corrupt_range.end.offset)
    }

    /// Returns a copy of the ranges that start within `offsets`.
    pub(crate) fn select_ranges(&self, offsets: Range<Offset>) -> Self {
        Self(
            self.0
                .range(offsets)
                .map(|(offset, corrupt_range)| (*offset, *corrupt_range))
                .collect(),
        )
    }

    /// Adds `corrupt_range`, unless an existing range contains `corrupt_range.start.offset`.
    /// Returns whether the range was added.
    pub(crate) fn insert(&mut self, corrupt_range: CorruptRange) -> bool {
        let is_new_range = self.find_range(corrupt_range.start.offset).is_none();
        if is_new_range {
            self.0.insert(corrupt_range.start.offset, corrupt_range);
        }
        is_new_range
    }

    /// Removes the ranges that start within `offsets`, whose segments have been deleted or
    /// rewritten.
    pub(crate) fn remove(&mut self, offsets: Range<Offset>) {
        self.0.retain(|offset, _| !offsets.contains(offset));
    }
}
