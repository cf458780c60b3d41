//! Leader election by log comparison, when no replica is known to have every committed record.

use serde::{Deserialize, Serialize};
use uringlog_storage::Offset;
use uringlog_storage::raw::LeaderEpoch;

use super::messages::LogEnd;
use crate::image::{ElectionHistory, NodeId};

/// A replica's description of its log, sent while the partition has no leader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogReport {
    /// The log start offset.
    pub start_offset: Offset,
    /// The log end offset.
    pub end_offset: Offset,
    /// The offset below which all records are known to be committed. It may be lower than the high
    /// watermark.
    pub committed_offset: Offset,
    /// The leader epochs with their start offsets, beginning with the epoch of the last committed
    /// batch.
    pub epoch_starts: Vec<(LeaderEpoch, Offset)>,
}

impl LogReport {
    /// Returns the last leader epoch and the end offset of the log prefix that ends at
    /// `end_offset`, which must be at least `committed_offset`.
    fn get_prefix_end(&self, end_offset: Offset) -> LogEnd {
        let last_entry =
            self.epoch_starts.iter().rfind(|(_, start_offset)| *start_offset < end_offset);
        (last_entry.map(|(epoch, _)| *epoch), end_offset)
    }

    pub(super) fn get_log_end(&self) -> LogEnd {
        self.get_prefix_end(self.end_offset)
    }

    fn contains_prefix(&self, prefix @ (last_epoch, end_offset): LogEnd) -> bool {
        // If `last_epoch` is `None`, all batches of `prefix` were deleted, so only offsets are
        // compared.
        let is_same_prefix = last_epoch.is_none() || self.get_prefix_end(end_offset) == prefix;
        end_offset <= self.committed_offset || (end_offset <= self.end_offset && is_same_prefix)
    }

    fn contains_committed_records_of(&self, other_log: &Self) -> bool {
        self.contains_prefix(other_log.get_prefix_end(other_log.committed_offset))
    }
}

/// Selects the log with the greatest [`LogEnd`] among the `logs` that have every record that any of
/// the `candidates` reports as committed. Ties are resolved by the greatest start offset, and then
/// by the order of `logs`.
///
/// The `candidates` were in the ISR at the last commit. Another replica's log may end in a later
/// epoch and still lack committed records, so that log is considered only if it shows that the
/// candidates' logs were rolled back.
pub(super) fn select_most_complete_log(
    logs: &[(NodeId, &LogReport)],
    candidates: &[NodeId],
    history: &ElectionHistory,
) -> Option<NodeId> {
    let is_obsolete = |log: &LogReport| {
        let (last_epoch, _) = log.get_log_end();
        history.has_unclean_election_after(last_epoch)
    };
    let candidate_logs = Vec::from_iter(
        logs.iter().filter(|(node, _)| candidates.contains(node)).map(|(_, log)| *log),
    );
    let supersedes_candidates = |log: &LogReport| {
        !is_obsolete(log)
            && (candidate_logs.iter().all(|candidate| log.contains_prefix(candidate.get_log_end()))
                || candidate_logs
                    .iter()
                    .all(|candidate| !candidate.contains_committed_records_of(log)))
    };
    let eligible_logs = Vec::from_iter(
        logs.iter().filter(|(node, log)| candidates.contains(node) || supersedes_candidates(log)),
    );
    let has_committed_records = |log: &LogReport, other_log: &LogReport| {
        is_obsolete(other_log) || log.contains_committed_records_of(other_log)
    };
    eligible_logs
        .iter()
        .rev()
        .filter(|(_, log)| {
            candidate_logs.iter().all(|candidate| has_committed_records(log, candidate))
        })
        .max_by_key(|(_, log)| {
            (
                eligible_logs.iter().all(|(_, other_log)| has_committed_records(log, other_log)),
                log.get_log_end(),
                log.start_offset,
            )
        })
        .map(|(node, _)| *node)
}
