//! Mutual exclusion between checkpoints, compaction swaps and truncations.
//!
//! Each of the three operations replaces the partition's checkpoint file, so at most one is in
//! progress:
//!
//! ```text
//! Idle -> CheckpointCaptured -> Checkpointing -> Idle
//! Idle -> CheckpointCaptured -> Idle            the partition stalled or failed
//! Idle -> Checkpointing -> Idle                 index entries, or only the log start offset
//! Idle -> Swapping -> Idle
//! Idle -> Truncating -> Idle
//! ```
//!
//! A pending truncation, and a compaction pass that only writes new files, need no mutual
//! exclusion, so their state is in `PendingTruncation` and `Compactor`. The following combinations
//! are reachable:
//!
//! | Operation | Truncation request | Compaction pass | Writes and syncs |
//! |---|---|---|---|
//! | `Idle`, `CheckpointCaptured`, `Checkpointing` | None, or waiting | None, running, or awaiting its swap | Any |
//! | `Swapping` | None, or waiting if it arrived during the swap | Running the swap | Any |
//! | `Truncating` | Running | None | None; the log is fully synced |

use super::checkpointer::CapturedCheckpoint;
use crate::ids::{LogOffsetMetadata, Offset};

enum ExclusiveOperation<T> {
    Idle,
    /// A checkpoint is encoded, and waits until its recovery point is synced.
    CheckpointCaptured(CapturedCheckpoint),
    /// A job is writing the checkpoint or the indexes.
    Checkpointing,
    /// A job is replacing the segments below `end_offset` with a compacted segment.
    Swapping {
        end_offset: Offset,
        /// The request id and offset of each trim that arrived during the swap.
        deferred_trims: Vec<(T, Option<Offset>)>,
    },
    /// A job is replacing the last segments with a truncated segment.
    Truncating,
}

pub(crate) struct ExclusiveState<T>(ExclusiveOperation<T>);

impl<T> ExclusiveState<T> {
    pub(crate) fn new() -> Self {
        Self(ExclusiveOperation::Idle)
    }

    pub(crate) fn is_idle(&self) -> bool {
        matches!(self.0, ExclusiveOperation::Idle)
    }

    pub(crate) fn is_job_running(&self) -> bool {
        !matches!(self.0, ExclusiveOperation::Idle | ExclusiveOperation::CheckpointCaptured(_))
    }

    /// Returns whether a checkpoint is captured or a checkpointer job is running.
    pub(crate) fn is_checkpointing(&self) -> bool {
        matches!(
            self.0,
            ExclusiveOperation::CheckpointCaptured(_) | ExclusiveOperation::Checkpointing
        )
    }

    pub(crate) fn is_swapping(&self) -> bool {
        matches!(self.0, ExclusiveOperation::Swapping { .. })
    }

    /// Returns whether a compaction swap is replacing the segment that contains `offset`, or a
    /// later segment.
    pub(crate) fn is_swapping_offset(&self, offset: Offset) -> bool {
        matches!(self.0, ExclusiveOperation::Swapping { end_offset, .. } if offset < end_offset)
    }

    pub(crate) fn is_truncating(&self) -> bool {
        matches!(self.0, ExclusiveOperation::Truncating)
    }

    pub(crate) fn get_captured_recovery_point(&self) -> Option<LogOffsetMetadata> {
        match &self.0 {
            ExclusiveOperation::CheckpointCaptured(checkpoint) => {
                Some(checkpoint.get_recovery_point())
            }
            _ => None,
        }
    }

    fn begin_operation(&mut self, operation: ExclusiveOperation<T>) {
        debug_assert!(self.is_idle(), "a checkpoint, swap or truncation is already in progress");
        self.0 = operation;
    }

    fn end_operation(&mut self) -> ExclusiveOperation<T> {
        std::mem::replace(&mut self.0, ExclusiveOperation::Idle)
    }

    pub(crate) fn capture_checkpoint(&mut self, checkpoint: CapturedCheckpoint) {
        self.begin_operation(ExclusiveOperation::CheckpointCaptured(checkpoint));
    }

    /// Changes the state from `CheckpointCaptured` to `Idle`, and returns the checkpoint. Returns
    /// `None` in any other state.
    pub(crate) fn take_captured_checkpoint(&mut self) -> Option<CapturedCheckpoint> {
        match self.end_operation() {
            ExclusiveOperation::CheckpointCaptured(checkpoint) => Some(checkpoint),
            operation => {
                self.0 = operation;
                None
            }
        }
    }

    pub(crate) fn begin_checkpointer_job(&mut self) {
        self.begin_operation(ExclusiveOperation::Checkpointing);
    }

    pub(crate) fn end_checkpointer_job(&mut self) {
        let operation = self.end_operation();
        debug_assert!(matches!(operation, ExclusiveOperation::Checkpointing));
    }

    pub(crate) fn begin_swap(&mut self, end_offset: Offset) {
        self.begin_operation(ExclusiveOperation::Swapping {
            end_offset,
            deferred_trims: Vec::new(),
        });
    }

    /// If the state is `Swapping`, adds `request_id` and `offset` to `deferred_trims`. Returns
    /// whether the trim was deferred.
    pub(crate) fn defer_trim(&mut self, request_id: T, offset: Option<Offset>) -> bool {
        let ExclusiveOperation::Swapping { deferred_trims, .. } = &mut self.0 else { return false };
        deferred_trims.push((request_id, offset));
        true
    }

    /// Changes the state from `Swapping` to `Idle`, and returns the request id and offset of each
    /// deferred trim.
    pub(crate) fn end_swap(&mut self) -> Vec<(T, Option<Offset>)> {
        match self.end_operation() {
            ExclusiveOperation::Swapping { deferred_trims, .. } => deferred_trims,
            _ => unreachable!("a swap job ended outside the Swapping state"),
        }
    }

    pub(crate) fn begin_truncation(&mut self) {
        self.begin_operation(ExclusiveOperation::Truncating);
    }

    pub(crate) fn end_truncation(&mut self) {
        let operation = self.end_operation();
        debug_assert!(matches!(operation, ExclusiveOperation::Truncating));
    }
}
