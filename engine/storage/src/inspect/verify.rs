//! Scans one partition for ranges of valid batches and the corrupt ranges between them.
//!
//! After an invalid batch, the scan resumes at the end position implied by the batch's length or
//! checksum, or else at the next index entry that matches the log. The scan never searches for a
//! header, because a record's value can contain an encoded batch.

use std::ops::Range;

use uringlog_io::{Disk, OpenMode};

use super::lost_markers::{self, RestoredMarker};
use super::{Finding, InspectionTotals};
use crate::batch::BatchHeader;
use crate::ids::{LeaderEpoch, LogOffsetMetadata, Offset};
use crate::journal::PartitionJournal;
use crate::layout::{self, SegmentFileKind};
use crate::log::index::{IndexEntry, OffsetEntry};
use crate::log::scan::{BatchScanner, SEQUENTIAL_READ_BYTES, ScanError};
use crate::log::swap::SegmentSwap;
use crate::log::{LogState, Segment, boot_marker, files};
use crate::recovery::scan::{self, RecoveryError, SegmentSizes};
use crate::recovery::tail::InvalidTail;
use crate::topic::PartitionSpec;

/// The maximum index size of a 2 GiB segment.
const INDEX_BYTES_MAX: u64 = 512 << 20;

/// The maximum accepted `record_count` or `offset_count()` of a corrupt header. A value above
/// `RECORD_COUNT_MAX` is assumed to be corrupt, and is ignored.
const RECORD_COUNT_MAX: i32 = 1 << 24;

/// Consecutive valid batches in one segment file.
#[derive(Clone, Debug)]
pub(super) struct ValidRange {
    pub(super) segment_base_offset: Offset,
    pub(super) byte_range: Range<u64>,
    pub(super) offsets: Range<Offset>,
}

#[derive(Default)]
pub(super) struct PartitionInspection {
    pub(super) checkpoint: Option<LogState>,
    /// The sizes of the segment files, except those that retention has removed from the checkpoint.
    pub(super) segment_sizes: SegmentSizes,
    pub(super) valid_ranges: Vec<ValidRange>,
    /// The transaction markers that a repair writes between the valid ranges.
    pub(super) markers: Vec<RestoredMarker>,
    pub(super) findings: Vec<Finding>,
    pub(super) totals: InspectionTotals,
}

struct PartitionVerifier<'a> {
    disk: &'a Disk,
    spec: &'a PartitionSpec,
    journal: &'a PartitionJournal,
    latest_epoch: LeaderEpoch,
    /// Whether the partition has a valid [boot marker](boot_marker).
    are_writes_intact: bool,
    inspection: PartitionInspection,
}

pub(super) async fn verify_partition(
    disk: &Disk,
    spec: &PartitionSpec,
    journal: &PartitionJournal,
) -> Result<PartitionInspection, RecoveryError> {
    let mut inspection = PartitionInspection::default();
    if disk.get_file_size(&spec.path).await?.is_none() {
        inspection.findings.push(Finding::new_corruption(
            &spec.path,
            "the partition directory is missing; repair creates an empty one",
        ));
        return Ok(inspection);
    }
    let swap_path = spec.path.join(layout::SWAP_RECORD_FILE);
    if crate::envelope::read::<SegmentSwap>(disk, &swap_path).await?.is_some() {
        let reason =
            "segments are being replaced; the partition can be checked after the next start";
        inspection
            .findings
            .push(Finding { is_corruption: false, ..Finding::new_corruption(&swap_path, reason) });
        return Ok(inspection);
    }
    if scan::is_repair_incomplete(disk, &spec.path).await? {
        inspection
            .findings
            .push(Finding::new_corruption(&spec.path, "a repair was interrupted; run it again"));
    }
    inspection.checkpoint = scan::read_checkpoint(disk, spec).await?;
    let first_base_offset =
        inspection.checkpoint.as_ref().map_or(Offset(0), |log| log.segments[0].base_offset);
    inspection.segment_sizes =
        scan::read_segment_sizes(disk, &spec.path).await?.split_off(&first_base_offset);
    if inspection.checkpoint.is_none() {
        inspection.findings.push(Finding::new_corruption(
            &spec.path.join(layout::CHECKPOINT_FILE),
            "the checkpoint is missing or corrupt",
        ));
    }
    if let Some(log) = &inspection.checkpoint {
        let corrupt_pages =
            log.transactions.abort_index.list_unreadable_pages(disk, &spec.path, spec.id).await?;
        let reason = "the abort index page is missing or corrupt; no record is lost";
        inspection
            .findings
            .extend(corrupt_pages.iter().map(|path| Finding::new_corruption(path, reason)));
    }
    let mut base_offsets: Vec<_> = inspection.segment_sizes.keys().copied().collect();
    base_offsets.extend(
        inspection
            .checkpoint
            .iter()
            .flat_map(|log| &log.segments)
            .map(|segment| segment.base_offset),
    );
    base_offsets.sort_unstable();
    base_offsets.dedup();
    let are_writes_intact = boot_marker::are_writes_intact(disk, &spec.path).await?;
    let mut verifier = PartitionVerifier {
        disk,
        spec,
        journal,
        latest_epoch: LeaderEpoch(0),
        are_writes_intact,
        inspection,
    };
    for (index, &base_offset) in base_offsets.iter().enumerate() {
        let result =
            verifier.verify_segment(base_offset, base_offsets.get(index + 1).copied()).await;
        result.map_err(|error| RecoveryError::from_scan_error(&spec.path, base_offset, error))?;
    }
    lost_markers::plan_markers(disk, spec, &mut verifier.inspection).await?;
    Ok(verifier.inspection)
}

impl PartitionVerifier<'_> {
    async fn verify_segment(
        &mut self,
        base_offset: Offset,
        next_base_offset: Option<Offset>,
    ) -> Result<(), ScanError> {
        let checkpoint = self.inspection.checkpoint.as_mut();
        let path = SegmentFileKind::Log.build_path(&self.spec.path, base_offset);
        let recovery_point = checkpoint.as_ref().map(|log| log.get_end_boundary());
        let checkpointed_segment =
            checkpoint.and_then(|log| log.get_segment_mut(base_offset).cloned());
        let is_closed_segment =
            recovery_point.is_some_and(|recovery_point| base_offset < recovery_point.segment);
        let expected_end_offset = checkpointed_segment
            .as_ref()
            .filter(|_| is_closed_segment)
            .map(|segment| segment.end_offset)
            .or(next_base_offset);
        let expected_end_offset = expected_end_offset
            .max(checkpointed_segment.as_ref().map(|segment| segment.end_offset));
        let Some(&size) = self.inspection.segment_sizes.get(&base_offset) else {
            let lost_range = Some((0..0, base_offset..expected_end_offset.unwrap_or(base_offset)));
            self.inspection.findings.push(Finding {
                lost_range,
                ..Finding::new_corruption(&path, "the segment is missing")
            });
            return Ok(());
        };
        if checkpointed_segment.is_none() && is_closed_segment {
            self.inspection.findings.push(Finding::new_corruption(
                &path,
                "the segment is not listed in the checkpoint",
            ));
        }
        self.inspection.totals.segment_count += 1;
        let previous_finding_count = self.inspection.findings.len();
        let file = self.disk.open(&path, OpenMode::Read).await?;
        let mut scanner =
            BatchScanner::new(self.disk, file, base_offset, size, SEQUENTIAL_READ_BYTES);
        self.scan_segment(&mut scanner, base_offset, size, next_base_offset, expected_end_offset)
            .await?;
        let new_findings = &self.inspection.findings[previous_finding_count..];
        let has_corruption = new_findings.iter().any(|finding| finding.is_corruption);
        match checkpointed_segment {
            Some(segment) if !has_corruption => self.verify_indexes(&segment).await,
            _ => Ok(()),
        }
    }

    /// Records the valid ranges of a segment of `segment_size` bytes, and a finding for each invalid range.
    /// `expected_end_offset` is the offset that the segment must reach, if known.
    async fn scan_segment(
        &mut self,
        scanner: &mut BatchScanner<'_>,
        base_offset: Offset,
        segment_size: u64,
        next_base_offset: Option<Offset>,
        expected_end_offset: Option<Offset>,
    ) -> Result<(), ScanError> {
        let recovery_point = self.inspection.checkpoint.as_ref().map(LogState::get_end_boundary);
        let offset_limit =
            next_base_offset.unwrap_or(Offset(i64::MAX)).min(base_offset.plus(i32::MAX));
        loop {
            let result = self.scan_valid_range(scanner, base_offset, offset_limit).await;
            let position = scanner.position;
            let offset = scanner.offset;
            let reason = match result {
                Err(ScanError::Corruption { reason, .. }) => reason,
                Ok(()) if expected_end_offset > Some(offset) => "the segment ends too early",
                Ok(())
                    if self.is_journal_ahead(base_offset, position, offset)
                        && next_base_offset.is_none() =>
                {
                    "the segment ends too early"
                }
                result => return result,
            };
            let header = scanner.read_unchecked_header().await?;
            let has_next_valid_batch =
                self.seek_next_valid_batch(scanner, base_offset, offset_limit).await?;
            let mut lost_range = match has_next_valid_batch {
                true => (position..scanner.position, offset..scanner.offset),
                false => (
                    position..segment_size,
                    offset..expected_end_offset.unwrap_or(offset).max(offset),
                ),
            };
            let is_below_recovery_point = recovery_point.is_none_or(|recovery_point| {
                (base_offset, position) < (recovery_point.segment, recovery_point.position)
            });
            // Only the first invalid range above the recovery point can be classified as corruption
            // from the journal, because journal replay may overwrite the later ranges.
            let is_first_invalid_range =
                self.inspection.findings.iter().all(|finding| finding.is_corruption);
            let invalid_tail = InvalidTail {
                disk: self.disk,
                directory: &self.spec.path,
                segment_sizes: &self.inspection.segment_sizes,
                start_boundary: LogOffsetMetadata { offset, segment: base_offset, position },
                valid_epochs: self.latest_epoch..=self.spec.leader_epoch,
            };
            let is_incomplete_write =
                !has_next_valid_batch && invalid_tail.is_incomplete_write().await?;
            let is_corruption = is_below_recovery_point
                || (is_first_invalid_range && self.is_journal_ahead(base_offset, position, offset))
                || (self.are_writes_intact
                    && !is_incomplete_write
                    && !self.is_journaled(invalid_tail.start_boundary));
            if !has_next_valid_batch && !is_incomplete_write && next_base_offset.is_none() {
                let (_, offsets) = &mut lost_range;
                let corrupt_header = header.filter(|_| is_corruption);
                offsets.end = offsets
                    .end
                    .max(self.find_lost_end_offset(&invalid_tail, corrupt_header).await?);
            }
            self.inspection.findings.push(Finding {
                path: SegmentFileKind::Log.build_path(&self.spec.path, base_offset),
                reason: reason.into(),
                is_corruption,
                lost_range: Some(lost_range),
            });
            if !has_next_valid_batch {
                return Ok(());
            }
        }
    }

    /// Returns the offset after the batches in `tail`, so that a repair does not reuse their
    /// offsets. `corrupt_header` is the first header in `tail` if the tail is corrupt, and `None`
    /// if it is a torn write.
    async fn find_lost_end_offset(
        &self,
        tail: &InvalidTail<'_>,
        corrupt_header: Option<BatchHeader>,
    ) -> std::io::Result<Offset> {
        let Some(header) = corrupt_header else {
            // A replica fetches the records of a torn tail again from its leader, so their offsets
            // are not skipped.
            let is_replica = self
                .inspection
                .checkpoint
                .as_ref()
                .is_some_and(|log| log.durable_high_watermark.is_some());
            return if is_replica {
                Ok(tail.start_boundary.offset)
            } else {
                tail.find_end_offset().await
            };
        };
        let record_counts = [header.record_count, header.offset_count()].into_iter();
        let record_count = record_counts
            .filter(|candidate_count| *candidate_count <= RECORD_COUNT_MAX)
            .fold(1, i32::max);
        let is_checkpointed = self
            .inspection
            .checkpoint
            .as_ref()
            .is_some_and(|log| tail.start_boundary < log.get_end_boundary());
        let first_batch_end_offset =
            tail.start_boundary.offset.plus(if is_checkpointed { 0 } else { record_count });
        Ok(tail.find_end_offset().await?.max(first_batch_end_offset))
    }

    /// Returns the segment base offset and byte position of the first journal entry that ends after
    /// `position` in the segment at `base_offset`.
    fn find_journal_entry(&self, base_offset: Offset, position: u64) -> Option<(Offset, u64)> {
        let generation = self
            .inspection
            .checkpoint
            .as_ref()
            .map_or(self.journal.get_latest_generation(), |log| log.generation);
        self.journal.find_next_entry_start(generation, (base_offset, position))
    }

    /// Whether the next recovery restores the batch at `start_boundary` from the journal.
    fn is_journaled(&self, start_boundary: LogOffsetMetadata) -> bool {
        let journal_entry =
            self.find_journal_entry(start_boundary.segment, start_boundary.position);
        journal_entry
            .is_some_and(|entry| entry <= (start_boundary.segment, start_boundary.position))
    }

    /// Whether the journal has entries after `position`, but none that would restore the batch at
    /// `position`.
    fn is_journal_ahead(&self, base_offset: Offset, position: u64, offset: Offset) -> bool {
        let next_entry = self.find_journal_entry(base_offset, position);
        next_entry.is_some_and(|start| start > (base_offset, position) && start != (offset, 0))
    }

    /// Advances `scanner` to the first invalid batch or the end of the file, and records the valid
    /// range.
    async fn scan_valid_range(
        &mut self,
        scanner: &mut BatchScanner<'_>,
        base_offset: Offset,
        offset_limit: Offset,
    ) -> Result<(), ScanError> {
        let position = scanner.position;
        let offset = scanner.offset;
        let result = async {
            while let Some(header) = self.peek_valid_batch(scanner, offset_limit).await? {
                self.latest_epoch = header.leader_epoch;
                self.inspection.totals.record_count += header.record_count.max(0) as u64;
                self.inspection.totals.byte_count += header.size() as u64;
                scanner.skip_batch(&header);
            }
            Ok(())
        };
        let result = result.await;
        if scanner.position > position {
            self.inspection.valid_ranges.push(ValidRange {
                segment_base_offset: base_offset,
                byte_range: position..scanner.position,
                offsets: offset..scanner.offset,
            });
        }
        result
    }

    async fn peek_valid_batch(
        &self,
        scanner: &mut BatchScanner<'_>,
        offset_limit: Offset,
    ) -> Result<Option<BatchHeader>, ScanError> {
        let checkpoint = self
            .inspection
            .checkpoint
            .as_ref()
            .filter(|log| scanner.offset < log.get_end_boundary().offset);
        let valid_epochs = match checkpoint.and_then(|log| log.epochs.get_epoch_at(scanner.offset))
        {
            Some(epoch) => epoch..=epoch,
            None => self.latest_epoch..=self.spec.leader_epoch,
        };
        scanner.read_verified_header(valid_epochs, offset_limit).await
    }

    /// Advances `scanner` from an invalid batch to the next valid batch. Returns false if no valid
    /// batch is found.
    async fn seek_next_valid_batch(
        &self,
        scanner: &mut BatchScanner<'_>,
        base_offset: Offset,
        offset_limit: Offset,
    ) -> Result<bool, ScanError> {
        let position = scanner.position;
        let offset = scanner.offset;
        if let Some(corrupt_header) = scanner.read_unchecked_header().await? {
            // Try both `offset_count` and `record_count`, because either field may be corrupt.
            for count in [corrupt_header.offset_count(), corrupt_header.record_count] {
                scanner.position = position + corrupt_header.size() as u64;
                scanner.offset = offset.plus(count.max(1));
                if is_valid_batch(self.peek_valid_batch(scanner, offset_limit).await)? {
                    return Ok(true);
                }
            }
            if let Some(end_position) =
                scanner.find_end_by_checksum(position, &corrupt_header).await?
            {
                scanner.position = end_position;
                if is_valid_batch(self.peek_valid_batch(scanner, offset_limit).await)? {
                    return Ok(true);
                }
            }
        }
        let index_bytes = self.read_index_file(SegmentFileKind::OffsetIndex, base_offset).await?;
        let index_entries = index_bytes
            .as_chunks::<{ OffsetEntry::SIZE_BYTES }>()
            .0
            .iter()
            .map(|entry_bytes| OffsetEntry::decode(base_offset, entry_bytes));
        for entry in index_entries.filter(|entry| entry.position > position) {
            scanner.position = entry.position;
            let header = scanner.read_unchecked_header().await?;
            if let Some(header) = header.filter(|header| {
                header.last_offset() == entry.last_offset && header.base_offset > offset
            }) {
                scanner.offset = header.base_offset;
                if is_valid_batch(self.peek_valid_batch(scanner, offset_limit).await)? {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }

    async fn read_index_file(
        &self,
        file_kind: SegmentFileKind,
        base_offset: Offset,
    ) -> std::io::Result<bytes::Bytes> {
        let path = file_kind.build_path(&self.spec.path, base_offset);
        let Some(size) = self.disk.get_file_size(&path).await? else {
            return Ok(Default::default());
        };
        self.disk
            .read(
                &self.disk.open(&path, OpenMode::Read).await?,
                0,
                size.min(INDEX_BYTES_MAX) as usize,
            )
            .await
    }

    /// Compares the stored indexes of `segment` with the entries derived from its batches.
    async fn verify_indexes(&mut self, segment: &Segment) -> Result<(), ScanError> {
        for derived_index in
            files::compute_indexes(self.disk, &self.spec.path, segment, segment.size_bytes).await?
        {
            let stored_index =
                self.read_index_file(derived_index.file_kind, segment.base_offset).await?;
            if !stored_index.starts_with(&derived_index.bytes) {
                let position = stored_index
                    .iter()
                    .zip(&derived_index.bytes)
                    .take_while(|(stored_byte, derived_byte)| stored_byte == derived_byte)
                    .count();
                let reason = format_args!(
                    "the index differs from its segment at byte {position}; no record is lost"
                );
                self.inspection.findings.push(Finding::new_corruption(
                    &derived_index.file_kind.build_path(&self.spec.path, segment.base_offset),
                    reason,
                ));
            }
        }
        Ok(())
    }
}

fn is_valid_batch(scan_result: Result<Option<BatchHeader>, ScanError>) -> Result<bool, ScanError> {
    match scan_result {
        Err(ScanError::Corruption { .. }) => Ok(false),
        batch => batch.map(|header| header.is_some()),
    }
}
