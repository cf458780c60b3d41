//! Reads, which select the file slice that contains the requested batches.
//!
//! A tailing reader, which continues at a cached position and reads to the visible end, gets its
//! response without I/O if `ReadState::is_recently_written` is true for its position. Any other read runs a
//! seek job, which verifies older batches. A `read_committed` response also lists the aborted
//! transactions in its slice.

use std::io;
use std::sync::Arc;

use uringlog_io::{Disk, File, FileSlice};

use super::Partition;
use super::context::{JobClass, ShardContext};
use super::state::health::PartitionHealth;
use super::state::reads::{DelayedRead, DelayedRequest};
use crate::error::Error;
use crate::ids::{LogOffsetMetadata, Offset, Watermarks};
use crate::layout::SegmentFileKind;
use crate::log::Segment;
use crate::log::abort_index::{AbortPage, AbortSearch};
use crate::log::corruption::CorruptRange;
use crate::log::scan::{ScanError, SegmentError};
use crate::log::seek::{BatchRange, SegmentSeeker};
use crate::request::{
    FetchIsolation, OffsetLookupResult, OffsetQuery, ReadRecords, ReadRequest, ReadResult,
    RequestId, ShardRequest, ShardResponse,
};

/// The result of a seek job.
pub(crate) struct SeekResult {
    pub(super) output: SeekOutput,
    /// The partition's segment generation when the seek job started.
    pub(super) segment_generation: u32,
}

#[allow(clippy::large_enum_variant, reason = "SeekResult is boxed")]
pub(super) enum SeekOutput {
    Segment(SegmentSeeker, SegmentSeekResult),
    AbortSearch {
        request: ReadRequest,
        result: Result<ReadResult, SegmentError>,
        rebuilt_pages: Vec<Arc<AbortPage>>,
    },
}

pub(super) enum SegmentSeekResult {
    Batches {
        request: ReadRequest,
        /// The partition's watermarks when the seek job started.
        watermarks: Watermarks,
        result: io::Result<Result<BatchRange, CorruptRange>>,
    },
    Record {
        timestamp_ms: i64,
        result: Result<Option<OffsetLookupResult>, ScanError>,
    },
}

impl<T: RequestId> Partition<T> {
    pub(super) fn handle_read(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        request: ReadRequest,
    ) -> Result<(), Error> {
        let watermarks = self.get_watermarks();
        let ReadRequest { offset, max_bytes, isolation, .. } = request;
        let first_readable_offset = match isolation {
            FetchIsolation::Written => self.log.segments[0].base_offset,
            _ => self.log.start_offset,
        };
        if offset < first_readable_offset || offset > self.log.get_end_boundary().offset {
            return Err(Error::OffsetOutOfRange(watermarks));
        }
        if request.must_wait(watermarks) || self.exclusive.is_swapping_offset(offset) {
            self.read_state.delay_read(request_id, DelayedRequest::Read(request));
            return Ok(());
        }
        let visible_end = self.get_visible_end(isolation);
        let segment = self.log.iter_segments_from(offset).next();
        let Some(segment) =
            segment.filter(|segment| segment.base_offset.max(offset) < visible_end.offset)
        else {
            self.read_state.cache_position(visible_end);
            let start_position = (offset == visible_end.offset)
                .then_some(self.read_state.build_segment_position(visible_end));
            let result = ReadResult::new(watermarks, start_position, ReadRecords::None);
            context.send_response(request_id, Ok(ShardResponse::Read(Box::new(result))));
            return Ok(());
        };
        let readable_end = segment.get_end_boundary().min(visible_end);
        let batch_start =
            self.read_state.find_batch_start(offset, segment.base_offset, request.start_position);
        let start_within_limit = batch_start
            .filter(|batch_start| readable_end.position - batch_start.position <= max_bytes as u64);
        let needs_no_verification = |batch_start: &LogOffsetMetadata| {
            self.read_state.is_recently_written(
                segment.base_offset,
                batch_start.position,
                context.now.monotonic,
            ) && !self
                .corruption_state
                .get_ranges()
                .overlaps(batch_start.offset..readable_end.offset)
        };
        if let Some(batch_start) = start_within_limit.filter(needs_no_verification)
            && let Some(file) = self.get_log_file(context, segment.base_offset)
        {
            let batch_range =
                BatchRange { file, start: batch_start, end: readable_end, bytes: None };
            self.respond_with_batches(context, request_id, request, batch_range, watermarks);
        } else if request.allows_seek {
            let mut seeker = self.create_seeker(context, segment, isolation);
            let segment_generation = self.read_state.get_segment_generation();
            let job_class = match isolation {
                FetchIsolation::Written => JobClass::InternalRead,
                _ => JobClass::Seek,
            };
            context.spawn_seek_job(self.spec.id, request_id, job_class, async move |disk: Disk| {
                let result = seeker.find_batches(&disk, offset, batch_start, max_bytes).await;
                let result = SegmentSeekResult::Batches { request, watermarks, result };
                SeekResult { output: SeekOutput::Segment(seeker, result), segment_generation }
            });
        } else {
            let start = batch_start.map(|start| self.read_state.build_segment_position(start));
            let mut result = ReadResult::new(watermarks, start, ReadRecords::SeekRequired);
            result.available_bytes = start_within_limit
                .filter(|_| readable_end.offset == visible_end.offset)
                .map(|batch_start| (readable_end.position - batch_start.position) as usize);
            context.send_response(request_id, Ok(ShardResponse::Read(Box::new(result))));
        }
        Ok(())
    }

    /// Returns the log file of the segment at `base_offset`, if it is open.
    fn get_log_file(&self, context: &mut ShardContext<T>, base_offset: Offset) -> Option<File> {
        if let Some(file) = self.durability.get_open_file(base_offset) {
            return Some(file.clone());
        }
        let mut cached_files = context.file_cache.get(self.spec.id, base_offset);
        cached_files[SegmentFileKind::Log as usize].take()
    }

    pub(super) fn create_seeker(
        &self,
        context: &mut ShardContext<T>,
        segment: &Segment,
        isolation: FetchIsolation,
    ) -> SegmentSeeker {
        let Segment { base_offset, end_offset, .. } = *segment;
        let mut segment_files = context.file_cache.get(self.spec.id, base_offset);
        segment_files[SegmentFileKind::Log as usize] = self.get_log_file(context, base_offset);
        SegmentSeeker {
            directory: self.spec.path.clone(),
            segment: segment.clone(),
            readable_end: segment.get_end_boundary().min(self.get_visible_end(isolation)),
            open_files: segment_files,
            has_invalid_index: false,
            epochs: self.log.epochs.select_entries(base_offset..end_offset),
            corrupt_ranges: self
                .corruption_state
                .get_ranges()
                .select_ranges(base_offset..end_offset),
            recent_write_position: self
                .read_state
                .get_recent_write_position(base_offset, context.now.monotonic),
        }
    }

    fn respond_with_batches(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        request: ReadRequest,
        batch_range: BatchRange,
        watermarks: Watermarks,
    ) {
        let BatchRange { file, start, end, bytes } = batch_range;
        self.read_state.cache_position(end);
        let file_slice = FileSlice {
            file,
            position: start.position,
            length: (end.position - start.position) as usize,
            is_likely_cached: self.read_state.is_recently_written(
                end.segment,
                start.position,
                context.now.monotonic,
            ),
        };
        let is_read_committed = request.isolation == FetchIsolation::LastStable;
        let has_more_batches = end.offset < watermarks.end(is_read_committed);
        let records = ReadRecords::Slice {
            slice: file_slice,
            end_offset: end.offset,
            has_more: has_more_batches,
        };
        let start_position = Some(self.read_state.build_segment_position(start));
        let mut result = ReadResult::new(watermarks, start_position, records);
        result.verified_bytes = bytes;
        if is_read_committed {
            self.attach_aborted_transactions(context, request_id, request, result, end.offset);
        } else {
            context.send_response(request_id, Ok(ShardResponse::Read(Box::new(result))));
        }
    }

    /// Responds with `result`, whose batches end at `end_offset`, after adding the aborted
    /// transactions that overlap those batches.
    fn attach_aborted_transactions(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        request: ReadRequest,
        result: ReadResult,
        end_offset: Offset,
    ) {
        let offsets = request.offset..end_offset;
        let result = match self.log.transactions.abort_index.find_entries_in_memory(offsets.clone())
        {
            Some(aborted_transactions) => ReadResult { aborted_transactions, ..result },
            None if !request.allows_seek => {
                ReadResult::new(result.watermarks, result.start_position, ReadRecords::SeekRequired)
            }
            // A missing abort index page would be rebuilt from the segments that the compaction
            // swap is replacing, so `request` is delayed.
            None if self.exclusive.is_swapping() => {
                return self.read_state.delay_read(request_id, DelayedRequest::Read(request));
            }
            None => {
                let mut abort_search =
                    AbortSearch::new(self.spec.path.clone(), &self.log, offsets.clone());
                let segment_generation = self.read_state.get_segment_generation();
                return context.spawn_seek_job(
                    self.spec.id,
                    request_id,
                    JobClass::Seek,
                    async move |disk: Disk| {
                        let search_result =
                            abort_search.find_aborted_transactions(&disk, offsets).await;
                        let result = search_result.map(|aborted_transactions| ReadResult {
                            aborted_transactions,
                            ..result
                        });
                        let rebuilt_pages = abort_search.rebuilt_pages;
                        let output = SeekOutput::AbortSearch { request, result, rebuilt_pages };
                        SeekResult { output, segment_generation }
                    },
                );
            }
        };
        context.send_response(request_id, Ok(ShardResponse::Read(Box::new(result))));
    }

    /// Responds to `request_id` with `seek_result`. Retries the request instead if
    /// `segment_generation` has changed since the seek job started.
    pub(crate) fn finish_seek(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        seek_result: SeekResult,
    ) {
        if let PartitionHealth::Offline(error) = &self.health {
            return context.send_response(request_id, Err(error.clone()));
        }
        let is_stale = seek_result.segment_generation != self.read_state.get_segment_generation();
        let retry_request = match seek_result.output {
            // The abort index no longer has the transactions that end before the log start offset.
            SeekOutput::Segment(_, SegmentSeekResult::Batches { request, .. })
            | SeekOutput::AbortSearch { request, .. }
                if is_stale
                    || (request.isolation == FetchIsolation::LastStable
                        && request.offset < self.log.start_offset) =>
            {
                ShardRequest::Read(ReadRequest { wait_condition: None, ..request })
            }
            SeekOutput::Segment(_, SegmentSeekResult::Record { timestamp_ms, .. }) if is_stale => {
                ShardRequest::FindOffset(OffsetQuery::Timestamp(timestamp_ms))
            }
            SeekOutput::Segment(seeker, result) => {
                return self.finish_segment_seek(context, request_id, seeker, result);
            }
            SeekOutput::AbortSearch { result, rebuilt_pages, .. } => {
                self.log.transactions.abort_index.add_rebuilt_pages(rebuilt_pages);
                return self.finish_abort_search(context, request_id, result);
            }
        };
        self.handle_request(context, request_id, retry_request);
    }

    fn finish_segment_seek(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        seeker: SegmentSeeker,
        seek_result: SegmentSeekResult,
    ) {
        use SegmentSeekResult::{Batches, Record};
        let base_offset = seeker.segment.base_offset;
        let is_segment_deleted = self.log.get_segment(base_offset).is_none();
        if !is_segment_deleted {
            context.file_cache.insert(self.spec.id, base_offset, seeker.open_files);
            self.record_corruption(context, &seeker.corrupt_ranges);
            if let PartitionHealth::Offline(error) = &self.health {
                return context.send_response(request_id, Err(error.clone()));
            }
            // An index cannot be rebuilt from corrupt batches.
            if seeker.has_invalid_index && seeker.corrupt_ranges.is_empty() {
                self.checkpointer.request_index_rebuild(base_offset);
            }
        }
        let response = match seek_result {
            Batches { result: Ok(Ok(batch_range)), request, watermarks } => {
                return self.respond_with_batches(
                    context,
                    request_id,
                    request,
                    batch_range,
                    watermarks,
                );
            }
            Batches { .. } if is_segment_deleted => {
                Err(Error::OffsetOutOfRange(self.get_watermarks()))
            }
            Batches { result: Ok(Err(range)), .. } => {
                Err(Error::CorruptRange(self.describe_corruption(&range).into()))
            }
            Batches { result: Err(error), .. } => {
                Err(self.handle_scan_error(context, base_offset, error.into()))
            }
            Record { result: Ok(lookup_result @ Some(_)), .. } => {
                Ok(ShardResponse::OffsetLookup(lookup_result))
            }
            Record { result: Err(error), .. } if !is_segment_deleted => {
                Err(self.handle_scan_error(context, base_offset, error))
            }
            Record { timestamp_ms, .. } => {
                let min_offset = seeker.readable_end.offset;
                return self.find_offset_by_timestamp(
                    context,
                    request_id,
                    timestamp_ms,
                    min_offset,
                );
            }
        };
        context.send_response(request_id, response);
    }

    fn finish_abort_search(
        &mut self,
        context: &mut ShardContext<T>,
        request_id: T,
        result: Result<ReadResult, SegmentError>,
    ) {
        let response = match result {
            Ok(read_result) => Ok(ShardResponse::Read(Box::new(read_result))),
            Err((base_offset, error)) => {
                match self.handle_scan_error(context, base_offset, error) {
                    Error::Corrupt(reason) if !self.corruption_state.is_redundant() => {
                        Err(Error::CorruptRange(reason))
                    }
                    error => Err(error),
                }
            }
        };
        context.send_response(request_id, response);
    }

    /// Retries each delayed read. A read that must still wait is delayed again.
    pub(super) fn complete_delayed_reads(&mut self, context: &mut ShardContext<T>) {
        let mut delayed_reads = self.read_state.take_delayed_reads();
        for DelayedRead { request_id, request } in delayed_reads.drain(..) {
            match request {
                DelayedRequest::Read(request) => {
                    if let Err(error) = self.handle_read(context, request_id, request) {
                        context.send_response(request_id, Err(error));
                    }
                }
                DelayedRequest::TimestampLookup { wait_past_offset: Some(offset), .. }
                    if self.get_watermarks().high_watermark <= offset =>
                {
                    self.read_state.delay_read(request_id, request)
                }
                DelayedRequest::TimestampLookup { timestamp_ms, .. } => {
                    let min_offset = self.log.start_offset;
                    self.find_offset_by_timestamp(context, request_id, timestamp_ms, min_offset)
                }
            }
        }
        self.read_state.recycle_delayed_reads(delayed_reads);
    }
}
