//! A sequential, read-only scanner of the batches in a segment file.

use std::io;
use std::ops::{Range, RangeInclusive};

use bytes::Bytes;
use uringlog_io::{Disk, File, is_media_error};

use crate::batch::{BatchHeader, HEADER_BYTES, TransactionMarker};
use crate::ids::{LeaderEpoch, LogOffsetMetadata, Offset};

/// The read size of a header-only scan: the default `index.interval.bytes` (4096) plus
/// `HEADER_BYTES`.
pub(crate) const HEADER_READ_BYTES: usize = 4096 + HEADER_BYTES;
/// The read size of a scan that reads complete batches.
pub(crate) const SEQUENTIAL_READ_BYTES: usize = 256 << 10;
/// The maximum number of bytes searched for the end of a batch with a corrupt length.
const CHECKSUM_SEARCH_BYTES_MAX: u64 = 16 << 20;

/// The corruption reason for a batch whose checksum matches but whose records cannot be decoded.
pub(super) const UNREADABLE_RECORDS_REASON: &str = "a batch's records cannot be read";

#[derive(Debug, thiserror::Error)]
pub(crate) enum ScanError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("{reason} at byte {position}")]
    Corruption { position: u64, reason: &'static str },
}

/// The base offset of a segment, and the error from scanning it.
pub(crate) type SegmentError = (Offset, ScanError);

pub(crate) struct BatchScanner<'a> {
    disk: &'a Disk,
    file: File,
    /// The byte position of the next batch.
    pub(crate) position: u64,
    /// The expected base offset of the next batch. After an offset gap, the actual base offset is
    /// higher.
    pub(crate) offset: Offset,
    end_position: u64,
    read_size_bytes: usize,
    buffer: Bytes,
    buffer_position: u64,
}

impl<'a> BatchScanner<'a> {
    /// Creates a scanner of the first `end_position` bytes of the segment at `base_offset`.
    pub(crate) fn new(
        disk: &'a Disk,
        file: File,
        base_offset: Offset,
        end_position: u64,
        read_size_bytes: usize,
    ) -> Self {
        let buffer = Bytes::new();
        Self {
            disk,
            file,
            position: 0,
            offset: base_offset,
            end_position,
            read_size_bytes,
            buffer,
            buffer_position: 0,
        }
    }

    pub(crate) fn build_corruption_error(&self, reason: &'static str) -> ScanError {
        ScanError::Corruption { position: self.position, reason }
    }

    /// Returns the next batch's header, or `None` at `end_position`. Validates the header's fields,
    /// but not the batch's checksum.
    pub(crate) async fn read_header(&mut self) -> Result<Option<BatchHeader>, ScanError> {
        if self.position >= self.end_position {
            return Ok(None);
        }
        let header = BatchHeader::parse(&self.read_slice(HEADER_BYTES).await?)
            .filter(BatchHeader::is_well_formed);
        let header =
            header.ok_or_else(|| self.build_corruption_error("a batch's header is not valid"))?;
        if header.size() as u64 > self.end_position - self.position {
            return Err(self.build_corruption_error("a batch is incomplete"));
        }
        if header.base_offset < self.offset {
            return Err(
                self.build_corruption_error("a batch's base offset is below the expected offset")
            );
        }
        Ok(Some(header))
    }

    /// Reads the batch with `header`, and verifies its checksum.
    pub(crate) async fn read_batch(&mut self, header: &BatchHeader) -> Result<Bytes, ScanError> {
        self.verify_checksum(header).await?;
        self.read_slice(header.size()).await
    }

    /// Returns the transaction marker in the batch with `header`, if it has one.
    pub(crate) async fn read_marker(
        &mut self,
        header: &BatchHeader,
    ) -> Result<Option<TransactionMarker>, ScanError> {
        if !header.is_control() {
            return Ok(None);
        }
        Ok(TransactionMarker::from_batch(header, &self.read_batch(header).await?))
    }

    /// Returns the next batch's header, if the batch has a valid checksum, starts at `self.offset`,
    /// has a leader epoch in `valid_epochs`, and ends at or before `end_offset_max`. The checksum
    /// does not cover the base offset or the leader epoch, so both are checked separately.
    pub(crate) async fn read_verified_header(
        &mut self,
        valid_epochs: RangeInclusive<LeaderEpoch>,
        end_offset_max: Offset,
    ) -> Result<Option<BatchHeader>, ScanError> {
        let Some(header) = self.read_header().await? else { return Ok(None) };
        if header.base_offset != self.offset {
            return Err(
                self.build_corruption_error("a batch does not start where the one before it ends")
            );
        }
        if !valid_epochs.contains(&header.leader_epoch) {
            return Err(self.build_corruption_error("a batch's leader epoch is out of order"));
        }
        self.verify_checksum(&header).await?;
        if header.end_offset() > end_offset_max
            || self.position + header.size() as u64 > i32::MAX as u64
        {
            return Err(self.build_corruption_error("a batch lies beyond the end of its segment"));
        }
        Ok(Some(header))
    }

    /// Parses the bytes at `position` as a batch header without validation. Returns `None` if fewer
    /// than `HEADER_BYTES` remain.
    pub(crate) async fn read_unchecked_header(&mut self) -> Result<Option<BatchHeader>, ScanError> {
        if self.position + HEADER_BYTES as u64 > self.end_position {
            return Ok(None);
        }
        Ok(BatchHeader::parse(&self.read_slice(HEADER_BYTES).await?))
    }

    /// Verifies the checksum of the batch with `header`. Reads the batch in chunks, so that a
    /// corrupt `header.size()` cannot exhaust memory.
    pub(super) async fn verify_checksum(&mut self, header: &BatchHeader) -> Result<(), ScanError> {
        let mut checksummed_bytes = crate::batch::CHECKSUM_COVERAGE_START;
        let mut checksum = 0;
        while checksummed_bytes < header.size() {
            let position = self.position + checksummed_bytes as u64;
            // Buffered bytes are used first, so that no byte is read twice.
            let buffer_end = self.buffer_position + self.buffer.len() as u64;
            let is_buffered = (self.buffer_position..buffer_end).contains(&position);
            let available_bytes =
                if is_buffered { (buffer_end - position) as usize } else { SEQUENTIAL_READ_BYTES };
            let chunk_length = (header.size() - checksummed_bytes).min(available_bytes);
            let bytes = self.read_slice_at(position, chunk_length).await?;
            checksum = match checksummed_bytes {
                crate::batch::CHECKSUM_COVERAGE_START => crate::checksum::compute_crc32c(&bytes),
                _ => crate::checksum::extend_crc32c(checksum, &bytes),
            };
            checksummed_bytes += chunk_length;
        }
        if checksum == header.checksum {
            Ok(())
        } else {
            Err(self.build_corruption_error("a batch's checksum does not match"))
        }
    }

    /// Returns the end position of the batch at `start_position` if only its length field is
    /// corrupt: the position at which the checksum in `header` matches and the next base offset
    /// follows.
    pub(crate) async fn find_end_by_checksum(
        &mut self,
        start_position: u64,
        header: &BatchHeader,
    ) -> Result<Option<u64>, ScanError> {
        let bytes = self
            .read_slice_at(
                start_position,
                (self.end_position - start_position).min(CHECKSUM_SEARCH_BYTES_MAX) as usize,
            )
            .await?;
        let next_offset_bytes = header.end_offset().0.to_be_bytes();
        let mut checksummed_bytes = crate::batch::CHECKSUM_COVERAGE_START;
        let mut checksum = 0;
        let batch_end = (HEADER_BYTES..bytes.len())
            .filter(|batch_end| bytes[*batch_end..].starts_with(&next_offset_bytes))
            .find(|&batch_end| {
                checksum =
                    crate::checksum::extend_crc32c(checksum, &bytes[checksummed_bytes..batch_end]);
                checksummed_bytes = batch_end;
                checksum == header.checksum
            });
        Ok(batch_end.map(|batch_end| start_position + batch_end as u64))
    }

    /// Advances past the batch with `header`.
    pub(crate) fn skip_batch(&mut self, header: &BatchHeader) {
        self.position += header.size() as u64;
        self.offset = header.end_offset();
    }

    pub(crate) fn seek_to(&mut self, boundary: LogOffsetMetadata) {
        self.position = boundary.position;
        self.offset = boundary.offset;
    }

    /// Returns the bytes at `positions`, if the last read covered all of them.
    pub(crate) fn get_buffered_bytes(&self, positions: Range<u64>) -> Option<Bytes> {
        let start_index = positions.start.checked_sub(self.buffer_position)? as usize;
        let end = (positions.end - self.buffer_position) as usize;
        (end <= self.buffer.len()).then(|| self.buffer.slice(start_index..end))
    }

    async fn read_slice(&mut self, length: usize) -> Result<Bytes, ScanError> {
        self.read_slice_at(self.position, length).await
    }

    async fn read_slice_at(&mut self, position: u64, length: usize) -> Result<Bytes, ScanError> {
        let buffered_range = self.buffer_position..=self.buffer_position + self.buffer.len() as u64;
        if !buffered_range.contains(&position)
            || !buffered_range.contains(&(position + length as u64))
        {
            let read_length =
                (length.max(self.read_size_bytes) as u64).min(self.end_position - position);
            self.buffer = match self.disk.read(&self.file, position, read_length as usize).await {
                // The unreadable sector may be in the read-ahead range, so disable read-ahead and
                // retry.
                Err(error) if is_media_error(&error) && read_length > length as u64 => {
                    self.read_size_bytes = 0;
                    self.disk.read(&self.file, position, length).await?
                }
                result => result?,
            };
            self.buffer_position = position;
            if self.buffer.len() < length {
                return Err(self.build_corruption_error("a batch is incomplete"));
            }
        }
        let start = (position - self.buffer_position) as usize;
        Ok(self.buffer.slice(start..start + length))
    }
}
