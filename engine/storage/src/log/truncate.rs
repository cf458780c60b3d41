//! Truncates a log that is fully synced and checkpointed.
//!
//! The retained part of the last segment is copied, and a [`SegmentSwap`] replaces the segment with
//! the copy. No existing file is modified, so a read in flight is unaffected.

use std::io;
use std::path::Path;
use std::sync::Arc;

use uringlog_io::{Disk, OpenMode};

use super::abort_index::AbortSearch;
use super::scan::{
    BatchScanner, SEQUENTIAL_READ_BYTES, ScanError, SegmentError, UNREADABLE_RECORDS_REASON,
};
use super::swap::{SegmentSwap, SegmentWriter, SwapError};
use super::truncations::TruncationHistory;
use super::{LogState, transactions};
use crate::batch;
use crate::ids::Offset;
use crate::layout::SegmentFileKind;

pub(crate) enum TruncationResult {
    Completed(Box<LogState>),
    /// A segment could not be read or copied. The log is unchanged.
    NotStarted(SegmentError),
    /// The `SegmentSwap` failed at or after its commit point. Only recovery can determine whether
    /// the log is truncated.
    Indeterminate(io::Error),
}

/// Returns the index in `log.segments` of the segment that is active after a truncation to
/// `offset`.
pub(crate) fn find_truncated_segment_index(log: &LogState, offset: Offset) -> usize {
    log.segments.partition_point(|segment| segment.base_offset <= offset).saturating_sub(1)
}

/// Durably truncates `log`, whose files are in `directory`, so that it ends at `offset`.
pub(crate) async fn truncate_log(
    disk: &Disk,
    directory: &Arc<Path>,
    mut log: LogState,
    offset: Offset,
) -> TruncationResult {
    let segment_index = find_truncated_segment_index(&log, offset);
    let base_offset = log.segments[segment_index].base_offset;
    if let Err(error) = truncate_transactions(disk, directory, &mut log, base_offset, offset).await
    {
        return TruncationResult::NotStarted(error);
    }
    let swap = match prepare_swap(disk, directory, &mut log, segment_index, offset).await {
        Ok(swap) => swap,
        Err(error) => {
            SegmentSwap::abort_swap(disk, directory, base_offset).await;
            return TruncationResult::NotStarted((base_offset, error));
        }
    };
    match swap.commit(disk, directory, &log).await {
        Ok(()) => TruncationResult::Completed(Box::new(log)),
        Err(SwapError::NotStarted(error)) => {
            TruncationResult::NotStarted((base_offset, error.into()))
        }
        Err(SwapError::Indeterminate(error)) => TruncationResult::Indeterminate(error),
    }
}

/// Reopens the transactions whose markers are at or after `end_offset`. `base_offset` identifies
/// the segment that contains `end_offset`.
async fn truncate_transactions(
    disk: &Disk,
    directory: &Arc<Path>,
    log: &mut LogState,
    base_offset: Offset,
    end_offset: Offset,
) -> Result<(), SegmentError> {
    let mut rebuilt_state = None;
    if let Some(replay_offset) = log.transactions.get_replay_offset(base_offset, end_offset) {
        let segment_sizes = log.list_segment_sizes_from(replay_offset);
        rebuilt_state = Some(
            transactions::rebuild_state_from_log(disk, directory, &segment_sizes, end_offset)
                .await?,
        );
        let unpaged_offsets =
            log.transactions.abort_index.get_retained_pages_end(end_offset)..end_offset;
        let retained_aborts = AbortSearch::new(directory.clone(), log, unpaged_offsets.clone())
            .find_aborted_transactions(disk, unpaged_offsets)
            .await?;
        log.transactions.abort_index.truncate(end_offset, retained_aborts);
    }
    log.transactions.truncate(end_offset, rebuilt_state);
    Ok(())
}

/// Copies the records before `offset` in the segment at `segment_index` to swap files, and updates
/// `log` to describe the truncated log.
async fn prepare_swap(
    disk: &Disk,
    directory: &Path,
    log: &mut LogState,
    segment_index: usize,
    offset: Offset,
) -> Result<SegmentSwap, ScanError> {
    let removed_base_offsets =
        log.segments.drain(segment_index + 1..).map(|segment| segment.base_offset).collect();
    let old_segment = log.segments.pop_back().expect("the segment at segment_index is retained");
    let base_offset = old_segment.base_offset;
    let append_time_ms = old_segment.get_largest_timestamp_ms();
    let segment_path = SegmentFileKind::Log.build_path(directory, base_offset);
    let file = disk.open(&segment_path, OpenMode::Read).await?;
    let mut scanner =
        BatchScanner::new(disk, file, base_offset, old_segment.size_bytes, SEQUENTIAL_READ_BYTES);
    let mut writer = SegmentWriter::new(disk, directory, &old_segment).await?;
    while scanner.offset < offset
        && let valid_epochs = log.epochs.get_valid_epoch_range(scanner.offset)
        && let Some(header) =
            scanner.read_verified_header(valid_epochs, old_segment.end_offset).await?
    {
        let mut batch_bytes = scanner.read_batch(&header).await?;
        if header.end_offset() > offset {
            batch_bytes = batch::truncate_batch(&header, &batch_bytes, offset)
                .ok_or_else(|| scanner.build_corruption_error(UNREADABLE_RECORDS_REASON))?
                .into();
        }
        writer.push(batch_bytes, append_time_ms).await?;
        scanner.skip_batch(&header);
    }
    let end_offset = writer.segment.end_offset;
    if end_offset < offset {
        // `offset` is in an offset gap. An empty batch fills the gap, so that the log end offset
        // equals `offset`.
        let leader_epoch = log.epochs.get_epoch_at(end_offset).unwrap_or_default();
        let empty_batch = batch::build_empty_batch(end_offset..offset, leader_epoch);
        writer.push(empty_batch.into(), append_time_ms).await?;
    }
    log.segments.push_back(writer.finish_segment().await?);
    log.epochs.truncate(offset);
    log.durable_high_watermark = log.durable_high_watermark.map(|durable_high_watermark| {
        if durable_high_watermark.offset < offset {
            durable_high_watermark
        } else {
            log.get_end_boundary()
        }
    });
    log.producers.truncate(offset);
    log.generation += 1;
    TruncationHistory::record_truncation(disk, directory, log.generation, offset).await?;
    Ok(SegmentSwap { replaced_base_offset: base_offset, removed_base_offsets })
}
