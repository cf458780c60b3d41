//! Recovers a partition at startup. Once the names and sizes of the files below its recovery point
//! are validated, its journal entries are replayed. The rest of the log is then [scanned](scan)
//! read-only, and only a partition without corruption is [repaired](repair).
//!
//! | Finding | Action |
//! |---|---|
//! | An incomplete last write | Quarantine it, truncate, report |
//! | Other invalid bytes at or above the recovery point, with a valid [boot marker](boot_marker) or a later journal entry | Offline |
//! | Such bytes with neither | Quarantine them, truncate, skip their offsets unless it is a replica, report |
//! | Invalid or missing bytes below the recovery point, or a missing segment | Offline, files unchanged |
//! | An interrupted repair | Offline, files unchanged |
//! | A missing or invalid index | Rebuild it |
//! | An unreadable checkpoint | Scan the whole log; any invalid bytes are corruption |

pub(crate) mod repair;
mod report;
pub(crate) mod scan;
pub(crate) mod tail;

use uringlog_io::Disk;

pub use self::report::{PartitionRecovery, RecoveryOutcome, RecoveryReport};
use self::scan::RecoveryError;
use crate::error::Error;
use crate::journal::PartitionJournal;
use crate::log::swap::SegmentSwap;
use crate::log::{LogState, boot_marker};
use crate::topic::PartitionSpec;

#[derive(Clone, Copy)]
pub(crate) struct RecoveryOptions {
    pub(crate) now_ms: i64,
    pub(crate) is_replica: bool,
    pub(crate) skips_torn_offsets: bool,
}

pub(crate) struct RecoveredLog {
    pub(crate) log: LogState,
    /// The change that recovery made to the partition. `None` if all of its files were valid.
    pub(crate) outcome: Option<RecoveryOutcome>,
}

/// Recovers the partition `spec`. After a clean shutdown, reads its checkpoint and no batches.
pub(crate) async fn recover_partition(
    disk: &Disk,
    spec: &PartitionSpec,
    journal: &PartitionJournal,
    options: RecoveryOptions,
) -> Result<RecoveredLog, Error> {
    let recovery_job = async {
        SegmentSwap::complete_pending_swap(disk, &spec.path).await?;
        let mut recovery_plan = scan::scan_log(disk, spec, journal, options.now_ms).await?;
        if let Some(corrupt_tail) = recovery_plan.torn_tail.take_if(|tail| tail.is_corrupt) {
            boot_marker::mark_corrupt(disk, &spec.path).await?;
            return Err(corrupt_tail.error);
        }
        // The checkpoint of a standalone log has no `durable_high_watermark`, so a replica defaults
        // it to `recovery_point`.
        recovery_plan.log.durable_high_watermark = options.is_replica.then_some(
            recovery_plan.log.durable_high_watermark.unwrap_or(recovery_plan.recovery_point),
        );
        repair::apply_recovery_plan(disk, spec, recovery_plan, options).await
    };
    recovery_job.await.map_err(|recovery_error| {
        tracing::error!(
            "a partition is offline until it is repaired (see uringlog verify): {recovery_error}"
        );
        match recovery_error {
            RecoveryError::Io(error) if error.kind() != std::io::ErrorKind::NotFound => {
                Error::Failed(error.to_string().into())
            }
            RecoveryError::Checkpoint(error) => error.into(),
            corruption_error => Error::Corrupt(corruption_error.to_string().into()),
        }
    })
}
