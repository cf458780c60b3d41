//! Finds batches and records in one segment, by searching its indexes and then its batch headers.
//!
//! A [`SegmentSeeker`] borrows nothing from the partition, so it can run as an asynchronous job
//! while the log changes. It verifies every batch that it returns, except the batches at or after
//! `recent_write_position`.

use std::io;
use std::ops::RangeInclusive;
use std::path::Path;
use std::sync::Arc;

use bytes::Bytes;
use uringlog_io::{Disk, File, OpenMode};

use super::corruption::{CorruptRange, CorruptRanges};
use super::decompression::BatchDecompressor;
use super::index::{EntryNotInMemory, IndexEntry, OffsetEntry, SparseIndex, TimeEntry};
use super::scan::{
    BatchScanner, HEADER_READ_BYTES, SEQUENTIAL_READ_BYTES, ScanError, UNREADABLE_RECORDS_REASON,
};
use super::verify::{VerifyResult, ignore_corruption};
use super::{LeaderEpochCache, Segment};
use crate::batch::{BatchHeader, HEADER_BYTES, RecordIter};
use crate::ids::{LogOffsetMetadata, Offset};
use crate::layout::SegmentFileKind;
use crate::request::OffsetLookupResult;

/// The read size of an offset lookup by timestamp, which usually scans only the batches after one
/// time index entry.
const TIME_LOOKUP_READ_BYTES: usize = 32 << 10;

/// The open files of a segment, indexed by [`SegmentFileKind`].
pub(crate) type OpenFiles = [Option<File>; 3];

pub(crate) struct SegmentSeeker {
    pub(crate) directory: Arc<Path>,
    pub(crate) segment: Segment,
    /// The end of the readable part of the segment.
    pub(crate) readable_end: LogOffsetMetadata,
    pub(crate) open_files: OpenFiles,
    /// Whether a search has ignored a missing or invalid index of `segment`.
    pub(crate) has_invalid_index: bool,
    /// The leader epochs of the segment's batches.
    pub(crate) epochs: LeaderEpochCache,
    /// The segment's corrupt ranges, including any that the seeker has detected.
    pub(crate) corrupt_ranges: CorruptRanges,
    /// The byte position from which `segment` is assumed to be in the page cache (see
    /// `RECENT_WRITE_WINDOW`). Reads from this position on skip verification.
    pub(crate) recent_write_position: Option<u64>,
}

/// The complete batches from `start` to `end` in the segment file `file`.
pub(crate) struct BatchRange {
    pub(crate) file: File,
    pub(crate) start: LogOffsetMetadata,
    pub(crate) end: LogOffsetMetadata,
    /// The bytes from `start` to `end`, if they are all in the scanner's buffer after verification.
    pub(crate) bytes: Option<Bytes>,
}

/// The result of `SegmentSeeker::locate_offset`.
pub(super) struct BatchLocation {
    /// A batch boundary at or before the requested offset.
    pub(super) boundary: LogOffsetMetadata,
    /// The header at `boundary`, if that batch contains the requested offset. `None` if a corrupt
    /// header stopped the search.
    header: Option<BatchHeader>,
}

struct SegmentLocation {
    directory: Arc<Path>,
    base_offset: Offset,
}

impl SegmentSeeker {
    /// Returns valid batches of up to `max_bytes`, and at least one batch, starting with the batch
    /// that contains `offset`. If `offset` is in a corrupt range, returns that `CorruptRange`.
    /// `start` is the boundary of the first batch, if known.
    pub(crate) async fn find_batches(
        &mut self,
        disk: &Disk,
        offset: Offset,
        start: Option<LogOffsetMetadata>,
        max_bytes: usize,
    ) -> io::Result<Result<BatchRange, CorruptRange>> {
        let file = self.open_file(disk, SegmentFileKind::Log).await?;
        let (mut start, is_exact_start) = match start {
            Some(start) => (start, true),
            None => {
                let location = self.locate_offset(disk, offset).await?;
                (location.boundary, location.header.is_some())
            }
        };
        let is_recently_written = self
            .recent_write_position
            .is_some_and(|recent_write_position| start.position >= recent_write_position);
        if is_exact_start
            && is_recently_written
            && !self.corrupt_ranges.overlaps(start.offset..self.readable_end.offset)
            && let Some(end) =
                ignore_corruption(self.find_range_end(disk, start, max_bytes).await.map(Some))?
        {
            return Ok(Ok(BatchRange { file, start, end, bytes: None }));
        }
        let read_size_bytes = max_bytes.clamp(HEADER_READ_BYTES, SEQUENTIAL_READ_BYTES);
        let mut scanner = self.create_scanner(disk, start, read_size_bytes).await?;
        loop {
            let has_batches = scanner.position > start.position;
            let position_max = start.position.saturating_add(max_bytes as u64);
            if has_batches && !is_next_batch_within(&mut scanner, position_max).await? {
                break;
            }
            match self.verify_next_batch(disk, &mut scanner).await? {
                VerifyResult::ValidBatch(header) => scanner.skip_batch(&header),
                VerifyResult::Corrupt(range) if range.end.offset <= offset => {
                    scanner.seek_to(range.end)
                }
                VerifyResult::Corrupt(range) if !has_batches => return Ok(Err(range)),
                VerifyResult::Corrupt(_) | VerifyResult::EndOfSegment => break,
            }
            if scanner.offset <= offset {
                start = self.get_scanner_boundary(&scanner);
            }
        }
        let end = self.get_scanner_boundary(&scanner);
        let bytes = scanner.get_buffered_bytes(start.position..end.position);
        Ok(Ok(BatchRange { file, start, end, bytes }))
    }

    /// Returns the end of the batches from `start` that fit in `max_bytes`, or the end of the first
    /// batch if it exceeds `max_bytes`. Reads only batch headers.
    async fn find_range_end(
        &mut self,
        disk: &Disk,
        start: LogOffsetMetadata,
        max_bytes: usize,
    ) -> Result<LogOffsetMetadata, ScanError> {
        let position_max = start.position.saturating_add(max_bytes as u64);
        if position_max >= self.readable_end.position {
            return Ok(self.readable_end);
        }
        let mut scanner = self.create_scanner(disk, start, HEADER_READ_BYTES).await?;
        let key_range = 0..=self.segment.size_bytes as i64;
        self.seek_by_index(
            disk,
            &mut scanner,
            |entry| entry.position as i64,
            position_max as i64,
            key_range,
        )
        .await?;
        while let Some(header) = scanner.read_header().await?
            && (scanner.position == start.position
                || scanner.position + header.size() as u64 <= position_max)
        {
            scanner.skip_batch(&header);
        }
        Ok(self.get_scanner_boundary(&scanner))
    }

    /// Returns the first record whose offset is at least `min_offset` and whose timestamp is at
    /// least `timestamp_ms`. If a corrupt range may contain that record, returns the range's first
    /// offset, so that a read from the result fails instead of skipping records.
    pub(crate) async fn find_record_by_timestamp(
        &mut self,
        disk: &Disk,
        timestamp_ms: i64,
        min_offset: Offset,
    ) -> Result<Option<OffsetLookupResult>, ScanError> {
        let mut start = self.get_segment_start();
        if let Some(entry) = self.find_time_entry_before(disk, timestamp_ms).await {
            let location = self.locate_offset(disk, entry.last_offset).await?;
            let matches_entry = |header: BatchHeader| {
                (header.last_offset(), header.max_timestamp_ms)
                    == (entry.last_offset, entry.timestamp_ms)
            };
            match location.header.is_some_and(matches_entry) {
                true => start = location.boundary,
                false => self.has_invalid_index = true,
            }
        }
        let mut scanner = self.create_scanner(disk, start, TIME_LOOKUP_READ_BYTES).await?;
        let mut decompressor = BatchDecompressor::new(false);
        loop {
            let header = match self.verify_next_batch(disk, &mut scanner).await? {
                VerifyResult::ValidBatch(header) => header,
                VerifyResult::Corrupt(range) if range.end.offset <= min_offset => {
                    scanner.seek_to(range.end);
                    continue;
                }
                VerifyResult::Corrupt(range) => {
                    let offset = range.start.offset.max(min_offset);
                    let leader_epoch = self.epochs.get_epoch_at(offset).unwrap_or_default();
                    return Ok(Some(OffsetLookupResult {
                        offset,
                        timestamp_ms: Some(timestamp_ms),
                        leader_epoch,
                    }));
                }
                VerifyResult::EndOfSegment => return Ok(None),
            };
            if header.max_timestamp_ms >= timestamp_ms && header.end_offset() > min_offset {
                let batch = scanner.read_batch(&header).await?;
                let find_record = move |body: &[u8]| {
                    find_record_in_batch(&header, body, timestamp_ms, min_offset)
                };
                let lookup_result =
                    decompressor.process_batch(disk, &header, batch, find_record).await;
                match lookup_result
                    .ok_or_else(|| scanner.build_corruption_error(UNREADABLE_RECORDS_REASON))?
                {
                    None => {}
                    lookup_result => return Ok(lookup_result),
                }
            }
            scanner.skip_batch(&header);
        }
    }

    fn get_segment_location(&self) -> SegmentLocation {
        SegmentLocation { directory: self.directory.clone(), base_offset: self.segment.base_offset }
    }

    pub(super) async fn open_file(
        &mut self,
        disk: &Disk,
        file_kind: SegmentFileKind,
    ) -> io::Result<File> {
        open_cached_file(disk, self.get_segment_location(), &mut self.open_files, file_kind).await
    }

    /// Creates a scanner at `start` that reads `read_size_bytes` at a time.
    pub(super) async fn create_scanner<'a>(
        &mut self,
        disk: &'a Disk,
        start: LogOffsetMetadata,
        read_size_bytes: usize,
    ) -> io::Result<BatchScanner<'a>> {
        let file = self.open_file(disk, SegmentFileKind::Log).await?;
        let mut scanner = BatchScanner::new(
            disk,
            file,
            start.offset,
            self.readable_end.position,
            read_size_bytes,
        );
        scanner.seek_to(start);
        Ok(scanner)
    }

    pub(super) fn get_scanner_boundary(&self, scanner: &BatchScanner<'_>) -> LogOffsetMetadata {
        LogOffsetMetadata {
            offset: scanner.offset,
            segment: self.segment.base_offset,
            position: scanner.position,
        }
    }

    fn get_segment_start(&self) -> LogOffsetMetadata {
        LogOffsetMetadata {
            offset: self.segment.base_offset,
            segment: self.segment.base_offset,
            position: 0,
        }
    }

    /// Searches the offset index and then the batch headers for the batch that contains `offset`.
    pub(super) async fn locate_offset(
        &mut self,
        disk: &Disk,
        offset: Offset,
    ) -> io::Result<BatchLocation> {
        let start = match self.corrupt_ranges.find_floor_range(offset) {
            Some(range) if offset < range.end.offset => {
                return Ok(BatchLocation { boundary: range.start, header: None });
            }
            Some(range) => range.end,
            None => self.get_segment_start(),
        };
        let mut scanner = self.create_scanner(disk, start, HEADER_READ_BYTES).await?;
        let key_range = self.segment.base_offset.0..=self.segment.end_offset.0;
        self.seek_by_index(disk, &mut scanner, |entry| entry.last_offset.0, offset.0, key_range)
            .await?;
        // A corrupt length or last offset is detected only at the next header, so after a failure
        // `boundary` is the start of the previous batch.
        let mut boundary = self.get_scanner_boundary(&scanner);
        while let Some(header) = ignore_corruption(scanner.read_header().await)?
            && header.base_offset == scanner.offset
        {
            boundary = self.get_scanner_boundary(&scanner);
            if header.last_offset() >= offset {
                return Ok(BatchLocation { boundary, header: Some(header) });
            }
            scanner.skip_batch(&header);
        }
        Ok(BatchLocation { boundary, header: None })
    }

    /// Advances `scanner` to the last indexed batch for which `get_key` is at most `target_key`, if
    /// that batch's header matches its index entry.
    async fn seek_by_index(
        &mut self,
        disk: &Disk,
        scanner: &mut BatchScanner<'_>,
        get_key: impl Fn(OffsetEntry) -> i64,
        target_key: i64,
        key_range: RangeInclusive<i64>,
    ) -> io::Result<()> {
        let offset_index = &self.segment.offset_index;
        let segment_location = self.get_segment_location();
        let search_result = search_index(
            disk,
            segment_location,
            &mut self.open_files,
            offset_index,
            get_key,
            target_key,
            key_range,
        )
        .await;
        self.has_invalid_index |= search_result.is_err();
        let Ok(Some(entry)) = search_result else { return Ok(()) };
        // `entry.position == 0` indicates a zeroed entry, because the first batch of a segment is
        // never indexed.
        self.has_invalid_index |= entry.position == 0;
        if entry.position <= scanner.position {
            return Ok(());
        }
        let previous_position = std::mem::replace(&mut scanner.position, entry.position);
        match ignore_corruption(scanner.read_header().await)? {
            Some(header) if header.last_offset() == entry.last_offset => {
                scanner.offset = header.base_offset;
            }
            _ => {
                scanner.position = previous_position;
                self.has_invalid_index = true;
            }
        }
        Ok(())
    }

    async fn find_time_entry_before(
        &mut self,
        disk: &Disk,
        timestamp_ms: i64,
    ) -> Option<TimeEntry> {
        let end_offset = self.readable_end.offset;
        let get_key = |entry: TimeEntry| {
            if entry.last_offset < end_offset { entry.timestamp_ms } else { i64::MAX }
        };
        let index = &self.segment.time_index;
        let segment_location = self.get_segment_location();
        let target_key = timestamp_ms.saturating_sub(1);
        let key_range = self.segment.first_timestamp_ms..=self.segment.max_timestamp_ms;
        let search_result = search_index(
            disk,
            segment_location,
            &mut self.open_files,
            index,
            get_key,
            target_key,
            key_range,
        )
        .await;
        self.has_invalid_index |= search_result.is_err();
        search_result.ok().flatten()
    }
}

/// Returns whether the next batch of `scanner`, by its unverified length, ends at or before
/// `position_max`.
async fn is_next_batch_within(
    scanner: &mut BatchScanner<'_>,
    position_max: u64,
) -> io::Result<bool> {
    if scanner.position + HEADER_BYTES as u64 > position_max {
        return Ok(false);
    }
    let header = ignore_corruption(scanner.read_unchecked_header().await)?;
    Ok(header.is_some_and(|header| scanner.position + header.size() as u64 <= position_max))
}

async fn open_cached_file(
    disk: &Disk,
    location: SegmentLocation,
    files: &mut OpenFiles,
    file_kind: SegmentFileKind,
) -> io::Result<File> {
    if let Some(file) = &files[file_kind as usize] {
        return Ok(file.clone());
    }
    let file = disk
        .open(&file_kind.build_path(&location.directory, location.base_offset), OpenMode::Read)
        .await?;
    Ok(files[file_kind as usize].insert(file).clone())
}

async fn search_index<E: IndexEntry>(
    disk: &Disk,
    segment_location: SegmentLocation,
    files: &mut OpenFiles,
    index: &SparseIndex<E>,
    get_key: impl Fn(E) -> i64,
    target_key: i64,
    key_range: RangeInclusive<i64>,
) -> io::Result<Option<E>> {
    let base_offset = segment_location.base_offset;
    match index.search_memory(base_offset, &get_key, target_key) {
        Ok(entry) => Ok(entry),
        Err(EntryNotInMemory) => {
            let file = open_cached_file(disk, segment_location, files, E::FILE_KIND).await?;
            index.search_file(disk, &file, base_offset, get_key, target_key, key_range).await
        }
    }
}

/// Returns the first record in `body` whose timestamp is at least `timestamp_ms` and whose offset
/// is at least `min_offset`. The outer `None` means that the records cannot be decoded.
fn find_record_in_batch(
    header: &BatchHeader,
    body: &[u8],
    timestamp_ms: i64,
    min_offset: Offset,
) -> Option<Option<OffsetLookupResult>> {
    for record in RecordIter::new(body) {
        let record = record.ok()?;
        let offset = header.base_offset.plus(record.offset_delta);
        let record_timestamp_ms = header.get_record_timestamp_ms(record.timestamp_delta_ms);
        if record_timestamp_ms >= timestamp_ms && offset >= min_offset {
            let leader_epoch = header.leader_epoch;
            return Some(Some(OffsetLookupResult {
                offset,
                timestamp_ms: Some(record_timestamp_ms),
                leader_epoch,
            }));
        }
    }
    Some(None)
}
