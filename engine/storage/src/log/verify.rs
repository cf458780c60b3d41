//! Verifies the batches of one segment, and finds where a corrupt range ends.
//!
//! A batch is valid if its CRC matches, it starts at the offset where the previous batch ends, and
//! it has the leader epoch that the log records for that offset. A corrupt length fails the CRC
//! check. During verification `BatchScanner::offset` is therefore exact, even when the header at
//! the scanner's position is corrupt.

use std::io;
use std::ops::Range;

use uringlog_io::{Disk, is_media_error};

use super::corruption::CorruptRange;
use super::index::{IndexEntry, OffsetEntry};
use super::scan::{BatchScanner, HEADER_READ_BYTES, SEQUENTIAL_READ_BYTES, ScanError};
use super::seek::SegmentSeeker;
use crate::batch::{BatchHeader, HEADER_BYTES};
use crate::ids::{LogOffsetMetadata, Offset};
use crate::layout::SegmentFileKind;

/// The read size for the offset index, which is a multiple of the entry size.
const INDEX_READ_BYTES: usize = 8192 * OffsetEntry::SIZE_BYTES;

/// The result of verifying the bytes at a scanner's position.
pub(super) enum VerifyResult {
    ValidBatch(BatchHeader),
    Corrupt(CorruptRange),
    EndOfSegment,
}

/// Returns the corruption reason for `error`, or else its I/O error. A media error counts as
/// corruption, because it indicates a bad sector or a btrfs or ZFS checksum failure.
fn classify_error(error: ScanError) -> io::Result<&'static str> {
    match error {
        ScanError::Corruption { reason, .. } => Ok(reason),
        ScanError::Io(error) if is_media_error(&error) => Ok("the device cannot read a batch"),
        ScanError::Io(error) => Err(error),
    }
}

/// Maps a corruption error in `result` to `Ok(None)`, and propagates other I/O errors.
pub(super) fn ignore_corruption<T>(result: Result<Option<T>, ScanError>) -> io::Result<Option<T>> {
    result.or_else(|error| classify_error(error).map(|_| None))
}

impl SegmentSeeker {
    /// Verifies batches, starting with the batch that contains `offset`, until `max_bytes` is
    /// reached. `start_boundary` is the boundary of the first batch, if known. Returns the verified
    /// range, and adds its corrupt parts to `corrupt_ranges`.
    pub(crate) async fn verify_range(
        &mut self,
        disk: &Disk,
        offset: Offset,
        start_boundary: Option<LogOffsetMetadata>,
        max_bytes: u64,
    ) -> io::Result<Range<LogOffsetMetadata>> {
        let start_boundary = match start_boundary {
            Some(start_boundary) => start_boundary,
            None => self.locate_offset(disk, offset).await?.boundary,
        };
        let mut scanner = self.create_scanner(disk, start_boundary, SEQUENTIAL_READ_BYTES).await?;
        while scanner.offset <= offset || scanner.position - start_boundary.position < max_bytes {
            match self.verify_next_batch(disk, &mut scanner).await? {
                VerifyResult::ValidBatch(header) => scanner.skip_batch(&header),
                VerifyResult::Corrupt(range) => scanner.seek_to(range.end),
                VerifyResult::EndOfSegment => break,
            }
        }
        Ok(start_boundary..self.get_scanner_boundary(&scanner))
    }

    /// Verifies the batch at the scanner's position, and does not move the scanner.
    pub(super) async fn verify_next_batch(
        &mut self,
        disk: &Disk,
        scanner: &mut BatchScanner<'_>,
    ) -> io::Result<VerifyResult> {
        if scanner.position >= self.readable_end.position {
            return Ok(VerifyResult::EndOfSegment);
        }
        if let Some(range) = self.corrupt_ranges.find_range(scanner.offset) {
            return Ok(VerifyResult::Corrupt(range));
        }
        match self.check_batch(scanner).await {
            Ok(header) => Ok(header.map_or(VerifyResult::EndOfSegment, VerifyResult::ValidBatch)),
            Err(error) => {
                let reason = classify_error(error)?;
                let start_boundary = self.get_scanner_boundary(scanner);
                // `find_corruption_end` is boxed, so that it does not enlarge the future of every
                // read.
                let end_boundary = Box::pin(self.find_corruption_end(disk, start_boundary)).await?;
                let corrupt_range =
                    CorruptRange { start: start_boundary, end: end_boundary, reason };
                self.corrupt_ranges.insert(corrupt_range);
                Ok(VerifyResult::Corrupt(corrupt_range))
            }
        }
    }

    async fn check_batch(
        &self,
        scanner: &mut BatchScanner<'_>,
    ) -> Result<Option<BatchHeader>, ScanError> {
        scanner
            .read_verified_header(
                self.epochs.get_valid_epoch_range(scanner.offset),
                self.readable_end.offset,
            )
            .await
    }

    async fn is_valid_batch_at(
        &mut self,
        disk: &Disk,
        boundary: LogOffsetMetadata,
    ) -> io::Result<bool> {
        let mut scanner = self.create_scanner(disk, boundary, HEADER_READ_BYTES).await?;
        Ok(ignore_corruption(self.check_batch(&mut scanner).await)?.is_some())
    }

    /// Returns the start of the next valid batch after the corrupt batch at `start_boundary`, or else
    /// `readable_end`.
    ///
    /// Only boundaries from the corrupt header or the offset index are tried. A search for any
    /// plausible header could accept a batch that is embedded in a record's value.
    async fn find_corruption_end(
        &mut self,
        disk: &Disk,
        start_boundary: LogOffsetMetadata,
    ) -> io::Result<LogOffsetMetadata> {
        let indexed_boundary =
            self.find_indexed_batch_after(disk, start_boundary).await?.unwrap_or(self.readable_end);
        let file = self.open_file(disk, SegmentFileKind::Log).await?;
        let mut scanner = BatchScanner::new(
            disk,
            file,
            start_boundary.offset,
            indexed_boundary.position,
            HEADER_READ_BYTES,
        );
        scanner.seek_to(start_boundary);
        let Some(header) = ignore_corruption(scanner.read_unchecked_header().await)? else {
            return Ok(indexed_boundary);
        };
        let declared_end_position =
            start_boundary.position + header.size().max(HEADER_BYTES) as u64;
        let checksum_end_position = ignore_corruption(
            scanner.find_end_by_checksum(start_boundary.position, &header).await,
        )?;
        let position = checksum_end_position.unwrap_or(declared_end_position);
        // `offset_count` equals `record_count`, unless the batch is compacted or one of the two
        // fields is corrupt.
        for offset_count in [header.offset_count(), header.record_count] {
            let candidate_boundary = LogOffsetMetadata {
                offset: start_boundary.offset.plus(offset_count),
                position,
                ..start_boundary
            };
            if offset_count > 0
                && position < indexed_boundary.position
                && self.is_valid_batch_at(disk, candidate_boundary).await?
            {
                return Ok(candidate_boundary);
            }
        }
        Ok(indexed_boundary)
    }

    /// Returns the first valid batch after `start_boundary` that has an entry in the offset index.
    async fn find_indexed_batch_after(
        &mut self,
        disk: &Disk,
        start_boundary: LogOffsetMetadata,
    ) -> io::Result<Option<LogOffsetMetadata>> {
        let pending_write = self.segment.offset_index.build_write(self.segment.base_offset);
        for position in (0..pending_write.position).step_by(INDEX_READ_BYTES) {
            let file = match self.open_file(disk, SegmentFileKind::OffsetIndex).await {
                Err(error) if error.kind() == io::ErrorKind::NotFound => break,
                file => file?,
            };
            let read_length = INDEX_READ_BYTES.min((pending_write.position - position) as usize);
            let entry_bytes = disk.read(&file, position, read_length).await?;
            if let Some(boundary) =
                self.find_valid_entry(disk, &entry_bytes, start_boundary).await?
            {
                return Ok(Some(boundary));
            }
        }
        self.find_valid_entry(disk, &pending_write.bytes, start_boundary).await
    }

    async fn find_valid_entry(
        &mut self,
        disk: &Disk,
        entry_bytes: &[u8],
        start_boundary: LogOffsetMetadata,
    ) -> io::Result<Option<LogOffsetMetadata>> {
        for encoded_entry in entry_bytes.as_chunks::<{ OffsetEntry::SIZE_BYTES }>().0 {
            let OffsetEntry { last_offset, position } =
                OffsetEntry::decode(start_boundary.segment, encoded_entry);
            if position <= start_boundary.position {
                continue;
            }
            let mut scanner = self
                .create_scanner(
                    disk,
                    LogOffsetMetadata { position, ..start_boundary },
                    HEADER_READ_BYTES,
                )
                .await?;
            if let Some(header) = ignore_corruption(scanner.read_header().await)?
                && header.last_offset() == last_offset
                && header.base_offset > start_boundary.offset
            {
                scanner.offset = header.base_offset;
                if ignore_corruption(self.check_batch(&mut scanner).await)?.is_some() {
                    return Ok(Some(self.get_scanner_boundary(&scanner)));
                }
            }
        }
        Ok(None)
    }
}
