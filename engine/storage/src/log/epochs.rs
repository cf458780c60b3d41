//! The start offset of each leader epoch, in increasing order. An epoch without batches has no
//! entry.

use std::ops::{Range, RangeInclusive};

use serde::{Deserialize, Serialize};

use crate::batch::BatchHeader;
use crate::ids::{LeaderEpoch, Offset};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct LeaderEpochCache(Vec<(LeaderEpoch, Offset)>);

impl LeaderEpochCache {
    pub(crate) fn get_latest_epoch(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|(epoch, _)| *epoch)
    }

    pub(super) fn apply_batch(&mut self, header: &BatchHeader) {
        if self.get_latest_epoch() < Some(header.leader_epoch) {
            self.0.push((header.leader_epoch, header.base_offset));
        }
    }

    pub(crate) fn truncate(&mut self, end_offset: Offset) {
        self.0.retain(|(_, start_offset)| *start_offset < end_offset);
    }

    /// Returns the epoch of the batch that contains `offset`.
    pub(crate) fn get_epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.0
            .iter()
            .rev()
            .find(|(_, start_offset)| *start_offset <= offset)
            .map(|(epoch, _)| *epoch)
    }

    /// Returns the entry of the batch that contains `offset`, and all later entries.
    pub(crate) fn list_entries_from(&self, offset: Offset) -> &[(LeaderEpoch, Offset)] {
        &self.0[self
            .0
            .partition_point(|(_, start_offset)| *start_offset <= offset)
            .saturating_sub(1)..]
    }

    /// Returns a copy of the entries whose leader epochs overlap `offsets`.
    pub(crate) fn select_entries(&self, offsets: Range<Offset>) -> Self {
        let entries = self.list_entries_from(offsets.start).iter().copied();
        Self(entries.take_while(|(_, start_offset)| *start_offset < offsets.end).collect())
    }

    /// Returns the valid leader epochs for the batch at `offset`: the result of `get_epoch_at`, or
    /// the full `i32` range if that result is `None`.
    pub(crate) fn get_valid_epoch_range(&self, offset: Offset) -> RangeInclusive<LeaderEpoch> {
        self.get_epoch_at(offset)
            .map_or(LeaderEpoch(i32::MIN)..=LeaderEpoch(i32::MAX), |epoch| epoch..=epoch)
    }

    /// Returns the highest recorded leader epoch that is at most `epoch`, and the start offset of
    /// the lowest recorded leader epoch above `epoch`.
    pub(crate) fn find_epoch_end(
        &self,
        epoch: LeaderEpoch,
    ) -> (Option<LeaderEpoch>, Option<Offset>) {
        let (floor_entries, higher_entries) =
            self.0.split_at(self.0.partition_point(|(entry_epoch, _)| *entry_epoch <= epoch));
        (
            floor_entries.last().map(|(epoch, _)| *epoch),
            higher_entries.first().map(|(_, start_offset)| *start_offset),
        )
    }
}
