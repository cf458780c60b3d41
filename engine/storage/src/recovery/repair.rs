//! The second phase of recovery, which durably applies a [`RecoveryPlan`] to the files. After a
//! crash at any point, the next scan finds the same log, or a prefix of it that has every durable
//! batch.
//!
//! The last changes of a killed process may be only in the page cache, where they cannot be
//! distinguished from durable ones. So recovery always syncs the directory and the segments from
//! the recovery point on, even if it changes nothing.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use uringlog_io::{Disk, File, OpenMode};

use super::scan::{RecoveryError, RecoveryPlan, SegmentSizes, TornTail};
use super::{RecoveredLog, RecoveryOptions, RecoveryOutcome};
use crate::batch::{self, BatchHeader, HEADER_BYTES};
use crate::ids::{LogOffsetMetadata, Offset};
use crate::layout::{self, SegmentFileKind};
use crate::log::log_start::reset_log_start_offset;
use crate::log::scan::SEQUENTIAL_READ_BYTES;
use crate::log::swap::SegmentSwap;
use crate::log::{LogState, Segment, boot_marker, files};
use crate::topic::PartitionSpec;

pub(super) async fn apply_recovery_plan(
    disk: &Disk,
    spec: &PartitionSpec,
    plan: RecoveryPlan,
    options: RecoveryOptions,
) -> Result<RecoveredLog, RecoveryError> {
    let RecoveryPlan {
        mut log,
        recovery_point,
        has_checkpoint,
        segment_sizes,
        torn_tail,
        are_writes_intact,
    } = plan;
    let directory = &*spec.path;
    let has_tail = log.get_end_boundary() != recovery_point || torn_tail.is_some();
    let had_corruption_marker =
        disk.get_file_size(&directory.join(layout::CORRUPTION_MARKER)).await?.is_some();
    if are_writes_intact && (has_tail || had_corruption_marker) {
        boot_marker::remove_markers(disk, directory).await?;
    }
    let mut outcome = None;
    if let Some(tail) = torn_tail {
        outcome = Some(truncate_tail(disk, spec, &mut log, &segment_sizes, tail, options).await?);
    }
    if !has_checkpoint {
        tracing::warn!(
            "{} had no readable checkpoint, so all its segments were scanned",
            directory.display()
        );
        outcome = Some(RecoveryOutcome::CheckpointRebuilt);
    }
    reset_log_start_offset(disk, directory, log.start_offset).await?;
    disk.sync_directory(directory).await?;
    for segment in &log.segments {
        if segment.base_offset >= recovery_point.segment {
            let start_position = if segment.base_offset == recovery_point.segment {
                recovery_point.position
            } else {
                0
            };
            rewrite_tail(disk, directory, segment, start_position).await?;
        }
        if !truncate_indexes(disk, directory, segment).await? || !has_checkpoint {
            let rebuild_result =
                files::rebuild_indexes(disk, directory, segment, segment.size_bytes).await;
            rebuild_result.map_err(|error| {
                RecoveryError::from_scan_error(directory, segment.base_offset, error)
            })?;
        }
    }
    if log.get_end_boundary() != recovery_point || !has_checkpoint {
        files::write_checkpoint(disk, directory, &mut log).await?;
    }
    let first_base_offset = log.segments[0].base_offset;
    let file_names = disk.list_directory(directory).await?;
    SegmentSwap::remove_uncommitted_files(disk, directory, &file_names).await?;
    log.transactions.abort_index.remove_stale_pages(disk, directory, &file_names).await?;
    let base_offsets = file_names.iter().filter_map(|file_name| {
        SegmentFileKind::ALL
            .into_iter()
            .find_map(|file_kind| file_kind.parse_base_offset(file_name))
    });
    let stale_base_offsets: Vec<_> =
        base_offsets.filter(|base_offset| *base_offset < first_base_offset).collect();
    files::remove_segments(disk, directory, &stale_base_offsets).await;
    boot_marker::create_marker(disk, directory, &file_names).await;
    Ok(RecoveredLog { log, outcome })
}

/// Moves the bytes after the end of `log` into `.cut` files. The caller syncs the last segment.
///
/// With `skips_torn_offsets`, a standalone log gets an empty batch over the offsets that
/// `torn_tail` used, since corruption of acknowledged records is indistinguishable from a torn
/// write. A replica copies those offsets from its leader instead.
async fn truncate_tail(
    disk: &Disk,
    spec: &PartitionSpec,
    log: &mut LogState,
    segment_sizes: &SegmentSizes,
    torn_tail: TornTail,
    options: RecoveryOptions,
) -> io::Result<RecoveryOutcome> {
    let directory = &*spec.path;
    let log_end = log.get_end_boundary();
    let size_bytes = segment_sizes.get(&log_end.segment).copied().unwrap_or(log_end.position);
    if size_bytes > log_end.position {
        quarantine_range(disk, directory, log_end.segment, log_end.position..size_bytes).await?;
    }
    let file = disk
        .open(&SegmentFileKind::Log.build_path(directory, log_end.segment), OpenMode::ReadWrite)
        .await?;
    let next_offset = torn_tail.end_offset.min(log_end.segment.plus(i32::MAX));
    let fits_in_segment = log_end.position + HEADER_BYTES as u64 <= i32::MAX as u64;
    if options.skips_torn_offsets
        && !options.is_replica
        && next_offset > log_end.offset
        && fits_in_segment
    {
        // Write `filler_batch` before any batch header is removed, so that a repeated recovery after a
        // crash skips the same offsets.
        let filler_batch = batch::build_empty_batch(log_end.offset..next_offset, spec.leader_epoch);
        log.apply_batch(
            &BatchHeader::parse(&filler_batch).expect("a filler is one header"),
            None,
            options.now_ms,
        );
        disk.write(&file, log_end.position, filler_batch.into()).await?;
        disk.sync(&file).await?;
    }
    let removed_bytes = size_bytes - log_end.position
        + quarantine_segments(disk, directory, segment_sizes, log_end).await?;
    disk.truncate(&file, log.get_end_boundary().position).await?;
    let removed_offsets = log_end.offset..next_offset.max(log_end.offset);
    tracing::warn!(
        "moved a torn tail of {removed_bytes} bytes from offset {} on to .cut files; the next append \
         gets offset {}: {}",
        log_end.offset,
        log.get_end_boundary().offset,
        torn_tail.error,
    );
    Ok(RecoveryOutcome::Truncated {
        removed_offsets,
        removed_bytes,
        cause: torn_tail.error.to_string(),
    })
}

/// Durably renames the segments after `end.segment` to `.cut` files, and returns their total size
/// in bytes.
async fn quarantine_segments(
    disk: &Disk,
    directory: &Path,
    segment_sizes: &SegmentSizes,
    log_end: LogOffsetMetadata,
) -> io::Result<u64> {
    let mut quarantined_bytes = 0;
    for (&base_offset, &size_bytes) in segment_sizes.range(log_end.segment.plus(1)..).rev() {
        let segment_path = SegmentFileKind::Log.build_path(directory, base_offset);
        disk.remove_file(&SegmentFileKind::OffsetIndex.build_path(directory, base_offset)).await?;
        disk.remove_file(&SegmentFileKind::TimeIndex.build_path(directory, base_offset)).await?;
        disk.sync(&disk.open(&segment_path, OpenMode::Read).await?).await?;
        disk.rename(
            &segment_path,
            &allocate_quarantine_path(disk, directory, base_offset, 0).await?,
        )
        .await?;
        quarantined_bytes += size_bytes;
    }
    disk.sync_directory(directory).await?;
    Ok(quarantined_bytes)
}

/// Durably copies `byte_range` of the segment at `base_offset` to a `.cut` file.
pub(crate) async fn quarantine_range(
    disk: &Disk,
    directory: &Path,
    base_offset: Offset,
    byte_range: Range<u64>,
) -> io::Result<()> {
    let file =
        disk.open(&SegmentFileKind::Log.build_path(directory, base_offset), OpenMode::Read).await?;
    let quarantine_path =
        allocate_quarantine_path(disk, directory, base_offset, byte_range.start).await?;
    copy_range_to_file(disk, &file, byte_range, &quarantine_path).await?;
    disk.sync_directory(directory).await
}

/// Copies `byte_range` of `file` to `path`, and syncs the new file but not its directory. Deletes
/// `path` if the copy fails.
pub(crate) async fn copy_range_to_file(
    disk: &Disk,
    file: &File,
    byte_range: Range<u64>,
    path: &Path,
) -> io::Result<()> {
    let output_file = disk.open(path, OpenMode::Overwrite).await?;
    let copy_result = copy_range(
        disk,
        file,
        byte_range.start,
        &output_file,
        0,
        byte_range.end - byte_range.start,
    )
    .await;
    if copy_result.is_err() {
        disk.remove_file(path).await?;
    }
    copy_result
}

/// Returns an unused `.cut` path for the bytes from `position` of the segment at `base_offset`.
async fn allocate_quarantine_path(
    disk: &Disk,
    directory: &Path,
    base_offset: Offset,
    position: u64,
) -> io::Result<PathBuf> {
    let mut attempt_number = 0;
    loop {
        let path = directory.join(format!("{:020}-{position}-{attempt_number}.cut", base_offset.0));
        if disk.get_file_size(&path).await?.is_none() {
            return Ok(path);
        }
        attempt_number += 1;
    }
}

/// Rewrites `segment` from `start_position` with the same bytes, and syncs it. After a failed sync,
/// the segment's pages are marked clean although they are not on the disk.
pub(crate) async fn rewrite_tail(
    disk: &Disk,
    directory: &Path,
    segment: &Segment,
    start_position: u64,
) -> io::Result<()> {
    let file = disk
        .open(&SegmentFileKind::Log.build_path(directory, segment.base_offset), OpenMode::ReadWrite)
        .await?;
    copy_range(
        disk,
        &file,
        start_position,
        &file,
        start_position,
        segment.size_bytes - start_position,
    )
    .await
}

/// Copies `length` bytes from `source_file` to `destination_file`, and syncs `destination_file`.
async fn copy_range(
    disk: &Disk,
    source_file: &File,
    source_position: u64,
    destination_file: &File,
    destination_position: u64,
    length: u64,
) -> io::Result<()> {
    for copied_bytes in (0..length).step_by(SEQUENTIAL_READ_BYTES) {
        let chunk_bytes = SEQUENTIAL_READ_BYTES.min((length - copied_bytes) as usize);
        let bytes = disk.read(source_file, source_position + copied_bytes, chunk_bytes).await?;
        if bytes.len() < chunk_bytes {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        disk.write(destination_file, destination_position + copied_bytes, bytes).await?;
    }
    disk.sync(destination_file).await
}

/// Truncates the index files of `segment` to their recorded sizes. Returns `false` if an index file
/// is shorter than its recorded size.
async fn truncate_indexes(disk: &Disk, directory: &Path, segment: &Segment) -> io::Result<bool> {
    let mut are_indexes_complete = true;
    for (file_kind, expected_bytes) in [
        (SegmentFileKind::OffsetIndex, segment.offset_index.get_written_bytes()),
        (SegmentFileKind::TimeIndex, segment.time_index.get_written_bytes()),
    ] {
        let index_path = file_kind.build_path(directory, segment.base_offset);
        let size_bytes = disk.get_file_size(&index_path).await?.unwrap_or(0);
        if size_bytes > expected_bytes {
            disk.truncate(&disk.open(&index_path, OpenMode::ReadWrite).await?, expected_bytes)
                .await?;
        }
        are_indexes_complete &= size_bytes >= expected_bytes;
    }
    Ok(are_indexes_complete)
}
