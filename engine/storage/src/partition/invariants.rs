//! The invariants of a [`Partition`]. Debug builds check them after every request, event and timer,
//! so that a simulation fails at the step that violates one.

use super::Partition;
use crate::request::RequestId;

/// Asserts that the arguments are in non-decreasing order. The panic message names the pair that
/// violates the order.
macro_rules! assert_ordered {
    ($partition:expr; $lower:expr, $upper:expr $(, $remaining:expr)*) => {
        assert!(
            $lower <= $upper,
            "{}: {} ({:?}) exceeds {} ({:?})",
            $partition.spec.path.display(),
            stringify!($lower),
            $lower,
            stringify!($upper),
            $upper,
        );
        assert_ordered!($partition; $upper $(, $remaining)*);
    };
    ($partition:expr; $last:expr) => {};
}

/// Asserts that `$conclusion` holds whenever `$premise` does.
macro_rules! assert_implies {
    ($partition:expr; $premise:expr => $conclusion:expr) => {
        assert!(
            !$premise || $conclusion,
            "{}: `{}` is true but `{}` is false",
            $partition.spec.path.display(),
            stringify!($premise),
            stringify!($conclusion),
        );
    };
}

impl<T: RequestId> Partition<T> {
    /// Panics in a debug build if an invariant is violated. Does nothing in a release build.
    #[inline(always)]
    pub(crate) fn assert_invariants(&self) {
        if cfg!(debug_assertions) {
            self.assert_position_order();
            self.assert_job_exclusion();
        }
    }

    fn assert_position_order(&self) {
        let log_end = self.log.get_end_boundary();
        let written_end = self.appends.get_written_end();
        let synced_end = self.durability.get_synced_end();
        let durable_offset = self.durability.get_durable_offset();
        let high_watermark = self.high_watermark.offset;
        let log_start_offset = self.log.start_offset;
        let checkpoint = self.checkpointer.get_stored_bounds();
        assert_ordered!(self; checkpoint.recovery_point, synced_end, written_end, log_end);
        assert_ordered!(self; synced_end.offset, durable_offset, written_end.offset);
        assert_ordered!(self; high_watermark, written_end.offset);
        assert_ordered!(self; checkpoint.log_start_offset, log_start_offset, written_end.offset);
        assert_eq!(self.replica.is_some(), self.log.durable_high_watermark.is_some());
        match self.log.durable_high_watermark {
            // A follower adopts its leader's log start offset, which may exceed its high watermark.
            Some(durable_high_watermark) => {
                assert_ordered!(self; durable_high_watermark.offset, high_watermark);
                assert_ordered!(self; durable_high_watermark.offset, durable_offset);
            }
            None => {
                assert_ordered!(self; log_start_offset, high_watermark);
            }
        }
    }

    fn assert_job_exclusion(&self) {
        // A checkpoint, a swap and a truncation are mutually exclusive by the type of
        // `ExclusiveState`, so no assertion checks it.
        let is_truncating = self.exclusive.is_truncating();
        assert_implies!(self; is_truncating => self.truncation.is_some());
        assert_implies!(self; is_truncating => self.is_synced());
        assert_implies!(self; is_truncating => !self.appends.is_writing());
        assert_implies!(self; is_truncating => !self.durability.is_syncing());
        assert_implies!(self; is_truncating => !self.durability.is_journaling());
        assert_implies!(self; is_truncating => self.compactor.is_idle());
        assert_implies!(self; self.exclusive.is_swapping() => !self.compactor.is_idle());
        // A checkpoint, compaction or sync permit is held only while its job is in progress.
        assert_eq!(self.checkpointer.has_permit(), self.exclusive.is_checkpointing());
        assert_eq!(self.compactor.has_permit(), !self.compactor.is_idle());
        assert_implies!(self; self.durability.has_permit() => self.durability.is_syncing());
    }
}
