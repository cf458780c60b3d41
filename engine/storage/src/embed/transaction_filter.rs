//! Filters batches by transaction outcome, for `read_committed` readers and followers.

use std::collections::{BTreeMap, VecDeque};

use crate::batch::{BatchHeader, TransactionMarker};
use crate::ids::{Offset, ProducerId};
use crate::log::abort_index::AbortList;

#[derive(Default)]
pub(super) enum TransactionFilter {
    /// Every record is visible.
    #[default]
    ReadUncommitted,
    /// The filter of a `Reader`: the aborted transactions in the read response, which contains no
    /// batch of an open transaction.
    AbortedTransactions(AbortList),
    /// The filter of a `Follower`: the offset and `is_commit` flag of each marker that the
    /// lookahead cursor has found, by producer id.
    Markers(BTreeMap<ProducerId, VecDeque<(Offset, bool)>>),
}

impl TransactionFilter {
    pub(super) fn record_marker(&mut self, offset: Offset, marker: TransactionMarker) {
        if let Self::Markers(markers) = self {
            let pending_markers = markers.entry(marker.producer_id).or_default();
            if pending_markers.back().is_none_or(|(last_offset, _)| *last_offset < offset) {
                pending_markers.push_back((offset, marker.is_commit));
            }
        }
    }

    /// Whether the records of the batch with `header` are visible, or `None` if the outcome of its
    /// transaction is unknown. Batches must be passed in offset order.
    #[inline]
    pub(super) fn is_visible(&mut self, header: &BatchHeader) -> Option<bool> {
        match (self, header.producer().filter(|_| header.is_transactional())) {
            (Self::AbortedTransactions(aborted_transactions), Some(_)) => {
                Some(!aborted_transactions.contains_batch(header))
            }
            (Self::Markers(markers), Some(producer)) => {
                let mut pending_markers = markers.remove(&producer.id).unwrap_or_default();
                pending_markers.drain(
                    ..pending_markers.partition_point(|(offset, _)| *offset <= header.base_offset),
                );
                let is_next_marker_commit =
                    pending_markers.front().map(|(_, is_commit)| *is_commit);
                markers.extend(is_next_marker_commit.map(|_| (producer.id, pending_markers)));
                is_next_marker_commit.or(header.is_control().then_some(true))
            }
            _ => Some(true),
        }
    }
}
