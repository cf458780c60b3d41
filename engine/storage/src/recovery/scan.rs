//! The first phase of recovery, which replays the journal, scans a partition's files and determines
//! where its log ends.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use uringlog_io::{Disk, OpenMode};

use super::tail::InvalidTail;
use crate::envelope::{self, FileError};
use crate::ids::{LogOffsetMetadata, Offset};
use crate::journal::PartitionJournal;
use crate::layout::{self, SegmentFileKind};
use crate::log::log_start::read_log_start_offset;
use crate::log::scan::{BatchScanner, SEQUENTIAL_READ_BYTES, ScanError};
use crate::log::{LogState, boot_marker};
use crate::topic::PartitionSpec;

/// An error that prevents the recovery of a partition, and takes it offline.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RecoveryError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(transparent)]
    Checkpoint(#[from] FileError),
    #[error("{}: {reason} at byte {position}", .path.display())]
    Corruption { path: PathBuf, position: u64, reason: &'static str },
    #[error("{} {reason}", .path.display())]
    InvalidFile { path: PathBuf, reason: &'static str },
}

impl RecoveryError {
    pub(crate) fn from_scan_error(directory: &Path, base_offset: Offset, error: ScanError) -> Self {
        let path = SegmentFileKind::Log.build_path(directory, base_offset);
        match error {
            ScanError::Io(error) => {
                Self::Io(io::Error::new(error.kind(), format!("{}: {error}", path.display())))
            }
            ScanError::Corruption { position, reason } => {
                Self::Corruption { path, position, reason }
            }
        }
    }
}

/// The sizes of a partition's segment files, by base offset.
pub(crate) type SegmentSizes = BTreeMap<Offset, u64>;

pub(super) struct RecoveryPlan {
    /// The log, up to its last valid batch.
    pub(super) log: LogState,
    /// The end of the checkpoint, or the start of the log if there is no checkpoint.
    pub(super) recovery_point: LogOffsetMetadata,
    pub(super) has_checkpoint: bool,
    pub(super) segment_sizes: SegmentSizes,
    /// The invalid bytes after the last valid batch, if any.
    pub(super) torn_tail: Option<TornTail>,
    /// Whether the partition has a valid [boot marker](boot_marker).
    pub(super) are_writes_intact: bool,
}

/// Invalid bytes at or above the recovery point.
pub(super) struct TornTail {
    pub(super) error: RecoveryError,
    /// Whether the invalid bytes are corruption, because no crash can have produced them.
    pub(super) is_corrupt: bool,
    /// The offset after the last batch in the tail that may have been acknowledged.
    pub(super) end_offset: Offset,
}

pub(super) async fn scan_log(
    disk: &Disk,
    spec: &PartitionSpec,
    journal: &PartitionJournal,
    now_ms: i64,
) -> Result<RecoveryPlan, RecoveryError> {
    if is_repair_incomplete(disk, &spec.path).await? {
        return Err(RecoveryError::InvalidFile {
            path: spec.path.to_path_buf(),
            reason: "has an interrupted repair",
        });
    }
    let mut segment_sizes = read_segment_sizes(disk, &spec.path).await?;
    let checkpoint = read_checkpoint(disk, spec).await?;
    let has_checkpoint = checkpoint.is_some();
    let log_start_offset = match &checkpoint {
        Some(log) => log.start_offset,
        None => read_log_start_offset(disk, &spec.path).await?,
    };
    let first_segment =
        segment_sizes.range(..=log_start_offset).next_back().or(segment_sizes.first_key_value());
    let mut log = match (checkpoint, first_segment) {
        (Some(log), _) => {
            check_checkpointed_segments(&spec.path, &log, &segment_sizes).map(|()| log)?
        }
        (None, Some((&first_base_offset, _))) => LogState {
            generation: journal.get_latest_generation(),
            ..LogState::new(spec.id, first_base_offset, &spec.config)
        },
        (None, None) => {
            return Err(RecoveryError::InvalidFile {
                path: spec.path.to_path_buf(),
                reason: "is empty",
            });
        }
    };
    if !has_checkpoint {
        check_last_segment(disk, &spec.path, &segment_sizes).await?;
    }
    let recovery_point = log.get_end_boundary();
    let durable_end =
        journal.replay_entries(disk, &spec.path, log.generation, recovery_point).await?;
    if durable_end.is_some() {
        segment_sizes = read_segment_sizes(disk, &spec.path).await?;
    }
    let torn_tail =
        match replay_segments(disk, spec, &mut log, &segment_sizes, has_checkpoint, now_ms).await {
            Ok(()) => None,
            Err(corruption_error @ RecoveryError::Corruption { .. }) if has_checkpoint => {
                Some(corruption_error)
            }
            Err(error) => return Err(error),
        };
    let log_end = log.get_end_boundary();
    if durable_end > Some((log_end.segment, log_end.position)) {
        let reason = "bytes that the journal shows were durable are missing";
        return Err(torn_tail.unwrap_or(RecoveryError::from_scan_error(
            &spec.path,
            log_end.segment,
            ScanError::Corruption { position: log_end.position, reason },
        )));
    }
    if log_start_offset > log_end.offset {
        let reason = "ends before its recorded log start offset";
        return Err(RecoveryError::InvalidFile { path: spec.path.to_path_buf(), reason });
    } else if log_start_offset > log.start_offset {
        log.advance_start_offset(log_start_offset);
    }
    let are_writes_intact = boot_marker::are_writes_intact(disk, &spec.path).await?;
    let mut plan = RecoveryPlan {
        log,
        recovery_point,
        has_checkpoint,
        segment_sizes,
        torn_tail: None,
        are_writes_intact,
    };
    if let Some(error) = torn_tail {
        plan.torn_tail = Some(classify_tail(disk, spec, &plan, error).await?);
    }
    Ok(plan)
}

async fn classify_tail(
    disk: &Disk,
    spec: &PartitionSpec,
    RecoveryPlan { log, segment_sizes, are_writes_intact, .. }: &RecoveryPlan,
    error: RecoveryError,
) -> io::Result<TornTail> {
    let start_boundary = log.get_end_boundary();
    let valid_epochs = log.epochs.get_latest_epoch().unwrap_or_default()..=spec.leader_epoch;
    let invalid_tail =
        InvalidTail { disk, directory: &spec.path, segment_sizes, start_boundary, valid_epochs };
    if invalid_tail.is_incomplete_write().await? {
        return Ok(TornTail { error, is_corrupt: false, end_offset: start_boundary.offset });
    }
    Ok(TornTail {
        error,
        is_corrupt: *are_writes_intact,
        end_offset: invalid_tail.find_end_offset().await?,
    })
}

/// Returns whether `directory` contains `REPAIR_MARKER`, which indicates an interrupted repair.
pub(crate) async fn is_repair_incomplete(disk: &Disk, directory: &Path) -> io::Result<bool> {
    Ok(disk.get_file_size(&directory.join(layout::REPAIR_MARKER)).await?.is_some())
}

pub(crate) async fn read_segment_sizes(disk: &Disk, directory: &Path) -> io::Result<SegmentSizes> {
    let mut segment_sizes = SegmentSizes::new();
    for file_name in disk.list_directory(directory).await? {
        if let Some(base_offset) = SegmentFileKind::Log.parse_base_offset(&file_name)
            && let Some(size_bytes) = disk.get_file_size(&directory.join(file_name)).await?
        {
            segment_sizes.insert(base_offset, size_bytes);
        }
    }
    Ok(segment_sizes)
}

/// Returns the partition's checkpoint, or `None` if it is missing or corrupt.
pub(crate) async fn read_checkpoint(
    disk: &Disk,
    spec: &PartitionSpec,
) -> Result<Option<LogState>, RecoveryError> {
    let path = spec.path.join(layout::CHECKPOINT_FILE);
    match envelope::read::<LogState>(disk, &path).await {
        Ok(Some(log)) if log.id != spec.id => {
            Err(RecoveryError::InvalidFile { path, reason: "belongs to another partition" })
        }
        Ok(log) => Ok(log.filter(LogState::is_valid)),
        Err(FileError::Corrupt(_)) => Ok(None),
        Err(error) => Err(error.into()),
    }
}

/// Checks that the base offsets and sizes in `segment_sizes` match the segments of the checkpointed
/// `log`.
fn check_checkpointed_segments(
    directory: &Path,
    log: &LogState,
    segment_sizes: &SegmentSizes,
) -> Result<(), RecoveryError> {
    let active_base_offset = log.get_active_segment().base_offset;
    let mut segment_files = segment_sizes.range(log.segments[0].base_offset..=active_base_offset);
    for segment in &log.segments {
        let path = SegmentFileKind::Log.build_path(directory, segment.base_offset);
        let (position, reason) = match segment_files.next() {
            Some((&base_offset, _)) if base_offset < segment.base_offset => {
                let path = SegmentFileKind::Log.build_path(directory, base_offset);
                return Err(RecoveryError::InvalidFile {
                    path,
                    reason: "is not a segment of this log",
                });
            }
            Some((&base_offset, &size_bytes)) if base_offset == segment.base_offset => {
                match size_bytes {
                    _ if size_bytes < segment.size_bytes => {
                        (size_bytes, "the file ends below its recovery point")
                    }
                    _ if size_bytes > segment.size_bytes && base_offset < active_base_offset => (
                        segment.size_bytes,
                        "a closed segment is larger than its checkpointed size",
                    ),
                    _ => continue,
                }
            }
            _ => return Err(RecoveryError::InvalidFile { path, reason: "is missing" }),
        };
        return Err(RecoveryError::Corruption { path, position, reason });
    }
    Ok(())
}

/// Fails if the last offset index in `directory` has no segment file. Without a checkpoint, no
/// other file shows that the last segment is missing.
async fn check_last_segment(
    disk: &Disk,
    directory: &Path,
    segment_sizes: &SegmentSizes,
) -> Result<(), RecoveryError> {
    let file_names = disk.list_directory(directory).await?;
    match file_names
        .iter()
        .filter_map(|file_name| SegmentFileKind::OffsetIndex.parse_base_offset(file_name))
        .max()
    {
        Some(base_offset) if segment_sizes.range(base_offset..).next().is_none() => {
            Err(RecoveryError::InvalidFile {
                path: SegmentFileKind::Log.build_path(directory, base_offset),
                reason: "is missing",
            })
        }
        _ => Ok(()),
    }
}

/// Applies the batches that follow the end of `log`, up to the first batch that is invalid or not
/// contiguous.
async fn replay_segments(
    disk: &Disk,
    spec: &PartitionSpec,
    log: &mut LogState,
    segment_sizes: &SegmentSizes,
    keeps_index_entries: bool,
    now_ms: i64,
) -> Result<(), RecoveryError> {
    for (&base_offset, &size_bytes) in segment_sizes.range(log.get_active_segment().base_offset..) {
        let replay_job = async {
            if base_offset != log.get_active_segment().base_offset {
                if base_offset != log.get_end_boundary().offset
                    || log.get_active_segment().size_bytes == 0
                {
                    let reason = "the segment does not start where the one before it ends";
                    return Err(ScanError::Corruption { position: 0, reason });
                }
                log.roll_segment(base_offset, &spec.config);
            }
            if !keeps_index_entries {
                // The index entries of a whole log may not fit in memory, so they are discarded
                // here and rebuilt later.
                let index_writes = log.build_index_writes(false);
                log.mark_indexes_written(&index_writes, false);
                log.transactions.remove_stable_transactions(base_offset);
            }
            if size_bytes > log.get_end_boundary().position {
                replay_batches(disk, spec, log, size_bytes, now_ms).await?;
            }
            Ok(())
        };
        replay_job
            .await
            .map_err(|error| RecoveryError::from_scan_error(&spec.path, base_offset, error))?;
    }
    Ok(())
}

async fn replay_batches(
    disk: &Disk,
    spec: &PartitionSpec,
    log: &mut LogState,
    size_bytes: u64,
    now_ms: i64,
) -> Result<(), ScanError> {
    let start = log.get_end_boundary();
    let file = disk
        .open(&SegmentFileKind::Log.build_path(&spec.path, start.segment), OpenMode::Read)
        .await?;
    let mut scanner =
        BatchScanner::new(disk, file, start.offset, size_bytes, SEQUENTIAL_READ_BYTES);
    scanner.position = start.position;
    let get_valid_epochs =
        |log: &LogState| log.epochs.get_latest_epoch().unwrap_or_default()..=spec.leader_epoch;
    while let Some(header) =
        scanner.read_verified_header(get_valid_epochs(log), start.segment.plus(i32::MAX)).await?
    {
        log.apply_batch(&header, scanner.read_marker(&header).await?, now_ms);
        scanner.skip_batch(&header);
    }
    Ok(())
}
