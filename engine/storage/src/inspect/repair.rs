//! Repairs one partition: each range of valid batches becomes a segment, all other bytes move to
//! `.cut` files, and the indexes and the checkpoint are rebuilt.
//!
//! The old checkpoint is replaced last, so an interrupted repair can be rerun. While the repair is
//! incomplete, a repair marker file keeps the partition offline, because the partition's files may
//! be consistent only in the page cache.

use std::io;
use std::path::Path;

use uringlog_io::{Disk, OpenMode};

use super::lost_markers::RestoredMarker;
use super::verify::{PartitionInspection, ValidRange, verify_partition};
use crate::directory::create_directories;
use crate::envelope;
use crate::ids::{LogOffsetMetadata, Offset};
use crate::journal::PartitionJournal;
use crate::layout::{self, SegmentFileKind};
use crate::log::log_start::read_log_start_offset;
use crate::log::scan::{BatchScanner, SEQUENTIAL_READ_BYTES, ScanError};
use crate::log::swap::SegmentSwap;
use crate::log::{LogState, ProducerStateMap, boot_marker, files};
use crate::recovery::repair;
use crate::recovery::scan::{self, RecoveryError};
use crate::topic::PartitionSpec;

pub(super) async fn repair_partition(
    disk: &Disk,
    spec: &PartitionSpec,
    journal: &PartitionJournal,
    now_ms: i64,
) -> Result<(), RecoveryError> {
    create_directories(disk, &spec.path).await?;
    SegmentSwap::complete_pending_swap(disk, &spec.path).await?;
    let old_checkpoint = scan::read_checkpoint(disk, spec).await?;
    let generation = old_checkpoint
        .as_ref()
        .map_or(journal.get_latest_generation(), |checkpoint| checkpoint.generation);
    let recovery_point =
        old_checkpoint.as_ref().map_or(LogOffsetMetadata::default(), LogState::get_end_boundary);
    journal.replay_entries(disk, &spec.path, generation, recovery_point).await?;

    let PartitionInspection { mut valid_ranges, markers, findings, segment_sizes, .. } =
        verify_partition(disk, spec, journal).await?;
    let lost_ranges = findings.iter().filter_map(|finding| finding.lost_range.as_ref());
    let lost_end_offsets = lost_ranges.map(|(_, offsets)| offsets.end);
    let valid_end_offsets = [
        valid_ranges.last().map(|valid_range| valid_range.offsets.end),
        segment_sizes.keys().last().copied(),
    ];
    let valid_end_offset = valid_end_offsets.into_iter().flatten().fold(Offset(0), Offset::max);
    let log_start_offset = match &old_checkpoint {
        Some(old_checkpoint) => old_checkpoint.start_offset,
        None => read_log_start_offset(disk, &spec.path).await?,
    };
    let end_offset = lost_end_offsets
        .chain([valid_end_offset, log_start_offset])
        .fold(recovery_point.offset, Offset::max);
    for (&base_offset, &size) in &segment_sizes {
        let is_last_segment = segment_sizes.keys().last() == Some(&base_offset);
        let next_base_offset =
            (is_last_segment && end_offset > valid_end_offset).then_some(end_offset);
        split_segment(disk, spec, base_offset, size, &valid_ranges, next_base_offset).await?;
    }
    create_repair_marker(disk, &spec.path).await?;
    for RestoredMarker { offset, bytes } in markers {
        let size_bytes = bytes.len() as u64;
        envelope::replace_file(disk, &SegmentFileKind::Log.build_path(&spec.path, offset), bytes)
            .await?;
        valid_ranges.push(ValidRange {
            segment_base_offset: offset,
            byte_range: 0..size_bytes,
            offsets: offset..offset.plus(1),
        });
    }
    valid_ranges.sort_by_key(|valid_range| valid_range.offsets.start);
    let mut log = LogState::new(
        spec.id,
        valid_ranges.first().map_or(end_offset, |valid_range| valid_range.offsets.start),
        &spec.config,
    );
    for valid_range in &valid_ranges {
        let result = rebuild_segment(disk, spec, &mut log, valid_range, now_ms).await;
        result.map_err(|error| {
            RecoveryError::from_scan_error(&spec.path, valid_range.offsets.start, error)
        })?;
        if valid_range.offsets.end > recovery_point.offset {
            repair::rewrite_tail(disk, &spec.path, log.get_active_segment(), 0).await?;
        }
    }
    // Advance the log to `end_offset`, so that previously assigned offsets are not reused.
    if log.get_end_boundary().offset < end_offset {
        log.roll_segment(end_offset, &spec.config);
    }
    disk.open(
        &SegmentFileKind::Log.build_path(&spec.path, log.get_active_segment().base_offset),
        OpenMode::Create,
    )
    .await?;
    disk.sync_directory(&spec.path).await?;
    if findings.iter().any(|finding| finding.lost_range.is_some()) {
        // Clear the producer state, because a producer whose last batches are lost would otherwise
        // fail every sequence check.
        log.producers = ProducerStateMap::default();
    } else if let Some(old_checkpoint) = old_checkpoint
        .as_ref()
        .filter(|old_checkpoint| old_checkpoint.get_end_boundary() == log.get_end_boundary())
    {
        // Keep the producer state of `old_checkpoint`, which an interrupted repair may already have
        // cleared.
        log.producers = old_checkpoint.producers.clone();
    }
    log.generation = generation.saturating_add(1);
    log.start_offset = log_start_offset.max(log.start_offset);
    files::write_checkpoint(disk, &spec.path, &mut log).await?;
    boot_marker::remove_markers(disk, &spec.path).await?;
    disk.remove_file(&spec.path.join(layout::REPAIR_MARKER)).await?;
    Ok(disk.sync_directory(&spec.path).await?)
}

/// Syncs all segments in `directory`, and the directory itself.
pub(super) async fn sync_segments(disk: &Disk, directory: &Path) -> io::Result<()> {
    for base_offset in scan::read_segment_sizes(disk, directory).await?.into_keys() {
        disk.sync(
            &disk
                .open(&SegmentFileKind::Log.build_path(directory, base_offset), OpenMode::Read)
                .await?,
        )
        .await?;
    }
    disk.sync_directory(directory).await
}

/// Creates the repair marker file that keeps the partition offline, and syncs `directory`. Callers
/// create the marker after copying data, so that a repair that fails with ENOSPC while copying
/// leaves the partition online.
async fn create_repair_marker(disk: &Disk, directory: &Path) -> io::Result<()> {
    disk.open(&directory.join(layout::REPAIR_MARKER), OpenMode::Create).await?;
    disk.sync_directory(directory).await
}

/// Moves each of `valid_ranges` of the segment at `base_offset` to its own segment, except a range
/// that starts at byte 0.
///
/// Before any segment file is changed, an empty segment is created at `next_base_offset`, to
/// preserve the end offset of the dropped batches if the repair is interrupted.
async fn split_segment(
    disk: &Disk,
    spec: &PartitionSpec,
    base_offset: Offset,
    size: u64,
    valid_ranges: &[ValidRange],
    next_base_offset: Option<Offset>,
) -> io::Result<()> {
    let directory = &*spec.path;
    let segment_path = SegmentFileKind::Log.build_path(&spec.path, base_offset);
    let file = disk.open(&segment_path, OpenMode::ReadWrite).await?;
    let mut position = 0;
    let mut retained_bytes = 0;
    let iter_ranges =
        || valid_ranges.iter().filter(|valid_range| valid_range.segment_base_offset == base_offset);
    for ValidRange { byte_range, .. } in iter_ranges() {
        if byte_range.start == 0 {
            retained_bytes = byte_range.end;
        } else {
            repair::quarantine_range(disk, directory, base_offset, position..byte_range.start)
                .await?;
        }
        position = byte_range.end;
    }
    if position < size {
        repair::quarantine_range(disk, directory, base_offset, position..size).await?;
    }
    let prepare_segment_changes = async || {
        create_repair_marker(disk, directory).await?;
        let Some(next_base_offset) = next_base_offset else { return Ok(()) };
        disk.open(&SegmentFileKind::Log.build_path(directory, next_base_offset), OpenMode::Create)
            .await?;
        disk.sync_directory(directory).await
    };
    // Copy the last range first: a rerun ignores the batches in `segment_path` at or after the next
    // segment's base offset.
    for ValidRange { byte_range, offsets, .. } in
        iter_ranges().filter(|valid_range| valid_range.byte_range.start > 0).rev()
    {
        let temporary_path = directory.join("segment.tmp");
        repair::copy_range_to_file(disk, &file, byte_range.clone(), &temporary_path).await?;
        prepare_segment_changes().await?;
        disk.rename(&temporary_path, &SegmentFileKind::Log.build_path(directory, offsets.start))
            .await?;
    }
    if retained_bytes < size {
        prepare_segment_changes().await?;
    }
    if retained_bytes == 0 {
        for file_kind in SegmentFileKind::ALL {
            disk.remove_file(&file_kind.build_path(directory, base_offset)).await?;
        }
    } else {
        // Sync even if the length is unchanged, because an interrupted repair may have truncated
        // the file.
        disk.truncate(&file, retained_bytes).await?;
        disk.sync(&file).await?;
    }
    Ok(())
}

/// Adds the segment created from `valid_range` to `log`, and writes its indexes.
async fn rebuild_segment(
    disk: &Disk,
    spec: &PartitionSpec,
    log: &mut LogState,
    valid_range: &ValidRange,
    now_ms: i64,
) -> Result<(), ScanError> {
    let directory = &*spec.path;
    let base_offset = valid_range.offsets.start;
    if log.get_active_segment().size_bytes > 0 {
        log.roll_segment(base_offset, &spec.config);
    }
    disk.remove_file(&SegmentFileKind::OffsetIndex.build_path(directory, base_offset)).await?;
    disk.remove_file(&SegmentFileKind::TimeIndex.build_path(directory, base_offset)).await?;
    let file =
        disk.open(&SegmentFileKind::Log.build_path(directory, base_offset), OpenMode::Read).await?;
    let mut scanner = BatchScanner::new(
        disk,
        file,
        base_offset,
        valid_range.byte_range.end - valid_range.byte_range.start,
        SEQUENTIAL_READ_BYTES,
    );
    while let Some(header) = scanner.read_header().await? {
        log.apply_batch(&header, scanner.read_marker(&header).await?, now_ms);
        log.transactions.remove_stable_transactions(header.end_offset());
        scanner.skip_batch(&header);
    }
    let index_writes = log.build_index_writes(false);
    files::write_indexes_and_checkpoint(disk, directory, &index_writes, None).await?;
    log.mark_indexes_written(&index_writes, false);
    Ok(())
}
