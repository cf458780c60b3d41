//! Read-only analysis of the bytes that follow a partition's last valid batch.

use std::io;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use uringlog_io::{Disk, File, OpenMode};

use super::scan::SegmentSizes;
use crate::batch::{BatchHeader, CHECKSUM_COVERAGE_START, HEADER_BYTES};
use crate::checksum;
use crate::ids::{LeaderEpoch, LogOffsetMetadata, Offset};
use crate::layout::SegmentFileKind;
use crate::log::scan::SEQUENTIAL_READ_BYTES;

/// The bytes from `start_boundary` to the end of the last segment.
pub(crate) struct InvalidTail<'a> {
    pub(crate) disk: &'a Disk,
    pub(crate) directory: &'a Path,
    pub(crate) segment_sizes: &'a SegmentSizes,
    /// The end of the last valid batch.
    pub(crate) start_boundary: LogOffsetMetadata,
    /// The leader epochs that a batch in the tail can have.
    pub(crate) valid_epochs: RangeInclusive<LeaderEpoch>,
}

impl InvalidTail<'_> {
    /// Returns whether the invalid tail is a proper prefix of the next batch, which is the only
    /// invalid state that a killed process or a failed write leaves in the page cache.
    pub(crate) async fn is_incomplete_write(&self) -> io::Result<bool> {
        let LogOffsetMetadata { offset, segment, position } = self.start_boundary;
        let Some((_, &size_bytes)) =
            self.segment_sizes.last_key_value().filter(|(base_offset, _)| **base_offset == segment)
        else {
            return Ok(false);
        };
        let file = self.open_segment(segment).await?;
        let header_prefix = self.disk.read(&file, position, HEADER_BYTES).await?;
        if !header_prefix
            .iter()
            .zip(offset.0.to_be_bytes())
            .all(|(actual_byte, expected_byte)| *actual_byte == expected_byte)
        {
            return Ok(false);
        }
        let Some(header) = BatchHeader::parse(&header_prefix) else { return Ok(true) };
        Ok(self.is_consistent_header(&header, segment)
            && position + header.size() as u64 > size_bytes
            && !self.contains_complete_batch(&file, position..size_bytes, &header).await?)
    }

    /// Returns the highest end offset of any batch header in the tail, or `start_boundary.offset`
    /// if the tail has no header.
    ///
    /// Checksums are not verified, because a corrupt batch was also assigned offsets. A record
    /// value that parses as a header can only increase the result, which skips more offsets than
    /// necessary. A torn base offset is ignored if it implies more than one missing record for each
    /// preceding byte of the tail.
    pub(crate) async fn find_end_offset(&self) -> io::Result<Offset> {
        let mut end_offset = self.start_boundary.offset;
        for (&base_offset, &size_bytes) in self.segment_sizes.range(self.start_boundary.segment..) {
            let file = self.open_segment(base_offset).await?;
            let first_position = if base_offset == self.start_boundary.segment {
                self.start_boundary.position
            } else {
                0
            };
            for position in (first_position..size_bytes).step_by(SEQUENTIAL_READ_BYTES) {
                let bytes =
                    self.disk.read(&file, position, SEQUENTIAL_READ_BYTES + HEADER_BYTES).await?;
                for (header_position, window) in (position..).zip(bytes.windows(HEADER_BYTES)) {
                    let gap_offset_count_max = (header_position - first_position) as i64;
                    if let Some(header) = BatchHeader::parse(window)
                        && self.is_consistent_header(&header, base_offset)
                        && header.record_count == header.offset_count()
                        && header.base_offset.0
                            <= end_offset.max(base_offset).0 + gap_offset_count_max
                    {
                        end_offset = end_offset.max(header.end_offset());
                    }
                }
            }
        }
        Ok(end_offset)
    }

    async fn open_segment(&self, base_offset: Offset) -> io::Result<File> {
        self.disk
            .open(&SegmentFileKind::Log.build_path(self.directory, base_offset), OpenMode::Read)
            .await
    }

    /// Returns whether `header` is well formed, has one of `valid_epochs`, and has offsets that are
    /// possible after `start_boundary` in the segment at `base_offset`.
    fn is_consistent_header(&self, header: &BatchHeader, base_offset: Offset) -> bool {
        header.is_well_formed()
            && self.valid_epochs.contains(&header.leader_epoch)
            && header.base_offset >= self.start_boundary.offset.max(base_offset)
            && header.end_offset() <= base_offset.plus(i32::MAX)
    }

    /// Returns whether the checksum in `header` matches a prefix of `byte_range` that is followed by the
    /// next base offset or the end of the file. If so, the batch is complete, and its length field
    /// is corrupt.
    async fn contains_complete_batch(
        &self,
        file: &File,
        byte_range: Range<u64>,
        header: &BatchHeader,
    ) -> io::Result<bool> {
        let next_offset_bytes = header.end_offset().0.to_be_bytes();
        let mut running_checksum = 0;
        for position in (byte_range.start + CHECKSUM_COVERAGE_START as u64..byte_range.end)
            .step_by(SEQUENTIAL_READ_BYTES)
        {
            let bytes = self
                .disk
                .read(file, position, SEQUENTIAL_READ_BYTES + next_offset_bytes.len())
                .await?;
            let chunk_length = bytes.len().min(SEQUENTIAL_READ_BYTES);
            let mut checksummed_length = 0;
            for candidate_end in 1..=chunk_length {
                if next_offset_bytes.starts_with(
                    &bytes[candidate_end..bytes.len().min(candidate_end + next_offset_bytes.len())],
                ) {
                    running_checksum = checksum::extend_crc32c(
                        running_checksum,
                        &bytes[checksummed_length..candidate_end],
                    );
                    checksummed_length = candidate_end;
                    if running_checksum == header.checksum {
                        return Ok(true);
                    }
                }
            }
            running_checksum =
                checksum::extend_crc32c(running_checksum, &bytes[checksummed_length..chunk_length]);
        }
        Ok(false)
    }
}
