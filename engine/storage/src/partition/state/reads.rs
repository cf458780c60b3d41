//! The state of a partition's readers: cached positions, recently written ranges and delayed reads.
//!
//! A cached or returned position is valid only for the `segment_generation` in which it was found.

use std::collections::VecDeque;
use std::time::Duration;

use crate::error::Error;
use crate::ids::{LogOffsetMetadata, Offset};
use crate::partition::context::ShardContext;
use crate::request::{ReadRequest, RequestId, SegmentPosition};

const POSITION_CACHE_CAPACITY: usize = 32;
/// The length of a `WriteWindow`. Bytes are assumed to be in the page cache for two to three
/// windows after their write.
const RECENT_WRITE_WINDOW: Duration = Duration::from_secs(2);

pub(crate) enum DelayedRequest {
    Read(ReadRequest),
    /// A lookup of the first record at or after `timestamp_ms`, once the high watermark exceeds
    /// `wait_past_offset`.
    TimestampLookup {
        timestamp_ms: i64,
        wait_past_offset: Option<Offset>,
    },
}

/// A request that waits for its condition, or for the end of a segment swap.
pub(crate) struct DelayedRead<T> {
    pub(crate) request_id: T,
    pub(crate) request: DelayedRequest,
}

/// The first write of one [`RECENT_WRITE_WINDOW`].
#[derive(Clone, Copy)]
struct WriteWindow {
    start_boundary: LogOffsetMetadata,
    start_time: Duration,
}

pub(crate) struct ReadState<T> {
    /// The end boundaries of the last `POSITION_CACHE_CAPACITY` reads, newest first.
    position_cache: VecDeque<LogOffsetMetadata>,
    delayed_reads: Vec<DelayedRead<T>>,
    /// The log start offset at the last call of `record_log_start`.
    log_start_offset: Offset,
    /// A counter that is incremented whenever compaction or truncation replaces segments.
    segment_generation: u32,
    /// The previous and the current `WriteWindow`. `None` before the first write.
    write_windows: Option<[WriteWindow; 2]>,
}

impl<T: RequestId> ReadState<T> {
    /// Creates an empty read state. `log_generation` seeds `segment_generation`, so that the
    /// positions of an earlier replica of the same partition are invalid.
    pub(crate) fn new(log_generation: u32) -> Self {
        Self {
            position_cache: VecDeque::new(),
            delayed_reads: Vec::new(),
            log_start_offset: Offset(0),
            segment_generation: log_generation << 20,
            write_windows: None,
        }
    }

    pub(crate) fn get_segment_generation(&self) -> u32 {
        self.segment_generation
    }

    pub(crate) fn record_write(&mut self, start_boundary: LogOffsetMetadata, now: Duration) {
        let new_window = WriteWindow { start_boundary, start_time: now };
        self.write_windows = Some(match self.write_windows {
            Some(windows @ [_, current_window])
                if now < current_window.start_time + RECENT_WRITE_WINDOW =>
            {
                windows
            }
            Some([_, current_window])
                if now < current_window.start_time + 2 * RECENT_WRITE_WINDOW =>
            {
                [current_window, new_window]
            }
            _ => [new_window; 2],
        });
    }

    /// Returns the position of the first byte of the segment at `base_offset` that is in a
    /// `WriteWindow` younger than `3 * RECENT_WRITE_WINDOW`.
    pub(crate) fn get_recent_write_position(
        &self,
        base_offset: Offset,
        now: Duration,
    ) -> Option<u64> {
        let WriteWindow { start_boundary, .. } = self
            .write_windows?
            .into_iter()
            .find(|window| now < window.start_time + 3 * RECENT_WRITE_WINDOW)?;
        let position =
            if base_offset == start_boundary.segment { start_boundary.position } else { 0 };
        (base_offset >= start_boundary.segment).then_some(position)
    }

    pub(crate) fn is_recently_written(
        &self,
        base_offset: Offset,
        position: u64,
        now: Duration,
    ) -> bool {
        self.get_recent_write_position(base_offset, now)
            .is_some_and(|recent_write_position| position >= recent_write_position)
    }

    /// Invalidates every segment position that is cached, was returned to a reader, or is the
    /// result of a running seek job.
    pub(crate) fn invalidate_positions(&mut self) {
        self.segment_generation = self.segment_generation.wrapping_add(1);
        self.position_cache.clear();
    }

    pub(crate) fn cache_position(&mut self, position: LogOffsetMetadata) {
        if self.get_cached_position(position.offset, position.segment).is_none() {
            self.position_cache.truncate(POSITION_CACHE_CAPACITY - 1);
            self.position_cache.push_front(position);
        }
    }

    fn get_cached_position(
        &self,
        offset: Offset,
        segment_base_offset: Offset,
    ) -> Option<LogOffsetMetadata> {
        if offset <= segment_base_offset {
            return Some(LogOffsetMetadata {
                offset: segment_base_offset,
                segment: segment_base_offset,
                position: 0,
            });
        }
        self.position_cache
            .iter()
            .find(|position| position.offset == offset && position.segment == segment_base_offset)
            .copied()
    }

    /// Returns the start of the batch that contains `offset` in the segment at `base_offset`. Uses
    /// `position_hint` if its segment and generation match, and otherwise `position_cache`.
    pub(crate) fn find_batch_start(
        &self,
        offset: Offset,
        base_offset: Offset,
        position_hint: Option<SegmentPosition>,
    ) -> Option<LogOffsetMetadata> {
        match position_hint {
            Some(SegmentPosition { offset, segment_base_offset, position, segment_generation })
                if segment_base_offset == base_offset
                    && segment_generation == self.segment_generation =>
            {
                Some(LogOffsetMetadata { offset, segment: base_offset, position })
            }
            _ => self.get_cached_position(offset, base_offset),
        }
    }

    /// Converts `boundary` to a position that a caller can pass to a later read.
    pub(crate) fn build_segment_position(&self, boundary: LogOffsetMetadata) -> SegmentPosition {
        SegmentPosition {
            offset: boundary.offset,
            segment_base_offset: boundary.segment,
            position: boundary.position,
            segment_generation: self.segment_generation,
        }
    }

    pub(crate) fn delay_read(&mut self, request_id: T, request: DelayedRequest) {
        self.delayed_reads.push(DelayedRead { request_id, request });
    }

    /// Returns whether `log_start_offset` differs from its value in the previous call.
    #[inline]
    pub(crate) fn record_log_start(&mut self, log_start_offset: Offset) -> bool {
        std::mem::replace(&mut self.log_start_offset, log_start_offset) != log_start_offset
    }

    pub(crate) fn cancel_read(&mut self, request_id: T) {
        self.delayed_reads.retain(|delayed_read| delayed_read.request_id != request_id);
    }

    pub(crate) fn take_delayed_reads(&mut self) -> Vec<DelayedRead<T>> {
        std::mem::take(&mut self.delayed_reads)
    }

    /// Reuses the allocation of `drained_reads`, the emptied result of `take_delayed_reads`.
    pub(crate) fn recycle_delayed_reads(&mut self, drained_reads: Vec<DelayedRead<T>>) {
        if self.delayed_reads.is_empty() {
            self.delayed_reads = drained_reads;
        }
    }

    pub(crate) fn fail_delayed_reads(&mut self, context: &mut ShardContext<T>, error: &Error) {
        for read in self.delayed_reads.drain(..) {
            context.send_response(read.request_id, Err(error.clone()));
        }
    }

    /// Clears `write_windows`, and clears the condition of every delayed read so that it is
    /// retried.
    pub(crate) fn handle_truncation(&mut self) {
        self.write_windows = None;
        for read in &mut self.delayed_reads {
            match &mut read.request {
                DelayedRequest::Read(request) => request.wait_condition = None,
                DelayedRequest::TimestampLookup { wait_past_offset, .. } => {
                    *wait_past_offset = None
                }
            }
        }
    }
}
