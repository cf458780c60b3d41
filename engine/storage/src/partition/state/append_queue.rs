//! The staged batches of a partition, and the writes that move them to the page cache.
//!
//! At most one write is in flight. It contains every batch of one segment that was staged since the
//! previous write. Extents are written in order, so the written bytes have no gaps.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use uringlog_io::{ChunkList, Disk, File, OpenMode};

use super::waiters::{AppendWaiter, WaiterQueue};
use crate::error::Error;
use crate::ids::{LogOffsetMetadata, Offset, PartitionId};
use crate::layout::SegmentFileKind;
use crate::partition::context::{PartitionEvent, PartitionTimer, ShardContext};
use crate::request::RequestId;
use crate::topic::PartitionSpec;

const RETRY_INTERVAL: Duration = Duration::from_millis(250);

/// Consecutive batches of one segment.
pub(crate) struct Extent<B = Arc<[Bytes]>> {
    pub(crate) start_boundary: LogOffsetMetadata,
    pub(crate) end_boundary: LogOffsetMetadata,
    pub(crate) bytes: B,
}

impl<B> Extent<B> {
    pub(crate) fn get_size_bytes(&self) -> u64 {
        self.end_boundary.position - self.start_boundary.position
    }
}

pub(crate) struct WriteResult {
    pub(crate) extent: Extent,
    /// The segment's file. `None` if the file could not be opened.
    pub(crate) file: Option<File>,
    pub(crate) result: io::Result<()>,
}

enum WriteState {
    Idle,
    Writing,
    /// The extent's write failed with a transient error, and the `RetryWrite` timer is pending.
    Stalled(Extent),
    /// The `RetryWrite` timer has fired, so the extent is written next.
    RetryDue(Extent),
}

pub(crate) struct AppendQueue<T> {
    /// The boundary before which every batch is in the page cache.
    written_end: LogOffsetMetadata,
    staged_extents: VecDeque<Extent<ChunkList>>,
    write_state: WriteState,
    /// The appends that are acknowledged once they are written.
    waiters: WaiterQueue<T>,
}

impl<T: RequestId> AppendQueue<T> {
    pub(crate) fn new(written_end: LogOffsetMetadata) -> Self {
        Self {
            written_end,
            staged_extents: VecDeque::new(),
            write_state: WriteState::Idle,
            waiters: WaiterQueue::new(),
        }
    }

    pub(crate) fn get_written_end(&self) -> LogOffsetMetadata {
        self.written_end
    }

    pub(crate) fn is_writing(&self) -> bool {
        matches!(self.write_state, WriteState::Writing)
    }

    /// Stages `bytes`, the batches from `start_boundary` to `end_boundary` in the active segment.
    #[inline]
    pub(crate) fn stage_batches(
        &mut self,
        start_boundary: LogOffsetMetadata,
        end_boundary: LogOffsetMetadata,
        bytes: impl AsRef<[u8]> + Into<Bytes>,
    ) {
        if self.staged_extents.is_empty() {
            self.staged_extents.push_back(Extent {
                start_boundary,
                end_boundary,
                bytes: ChunkList::default(),
            });
        }
        let last_index = self.staged_extents.len() - 1;
        self.staged_extents[last_index].bytes.push(bytes);
        self.staged_extents[last_index].end_boundary = end_boundary;
    }

    /// Stages an empty extent at `start_boundary`, whose write creates the file of a new segment.
    pub(crate) fn stage_new_segment(&mut self, start_boundary: LogOffsetMetadata) {
        self.staged_extents.push_back(Extent {
            start_boundary,
            end_boundary: start_boundary,
            bytes: ChunkList::default(),
        });
    }

    /// Clears `staged_extents` and cancels any pending retry, after a permanent failure. A write in
    /// flight is unaffected.
    pub(crate) fn discard_staged_extents(&mut self) {
        self.staged_extents.clear();
        if !self.is_writing() {
            self.write_state = WriteState::Idle;
        }
    }

    /// Returns whether a write can start now, and is the first attempt to create a segment's file.
    pub(crate) fn needs_new_segment_file(&self) -> bool {
        matches!(self.write_state, WriteState::Idle)
            && self
                .staged_extents
                .front()
                .is_some_and(|extent| extent.start_boundary.segment > self.written_end.segment)
    }

    /// Starts the next write, if one is due. `get_open_file` maps the base offset of a segment to
    /// its file, if that is open.
    pub(crate) fn start_write(
        &mut self,
        context: &mut ShardContext<T>,
        spec: &PartitionSpec,
        get_open_file: impl FnOnce(Offset) -> Option<File>,
    ) {
        let Some(extent) = self.take_next_extent() else { return };
        let base_offset = extent.start_boundary.segment;
        let is_new_segment = base_offset > self.written_end.segment;
        let open_mode = if is_new_segment { OpenMode::Create } else { OpenMode::ReadWrite };
        let file_or_path = get_open_file(base_offset)
            .ok_or_else(|| SegmentFileKind::Log.build_path(&spec.path, base_offset));
        context.spawn_partition_job(spec.id, async move |disk: Disk| {
            let open_result = match file_or_path {
                Ok(file) => Ok(file),
                Err(path) => disk.open(&path, open_mode).await,
            };
            PartitionEvent::WriteFinished(match open_result {
                Ok(file) => {
                    let bytes = extent.bytes.clone();
                    let result =
                        disk.write_chunks(&file, extent.start_boundary.position, bytes).await;
                    WriteResult { extent, file: Some(file), result }
                }
                Err(error) => WriteResult { extent, file: None, result: Err(error) },
            })
        });
    }

    /// Returns the extent to write now, if any, and enters [`WriteState::Writing`].
    fn take_next_extent(&mut self) -> Option<Extent> {
        if let WriteState::Writing | WriteState::Stalled(_) = self.write_state {
            return None;
        }
        let extent = match std::mem::replace(&mut self.write_state, WriteState::Idle) {
            WriteState::RetryDue(extent) => extent,
            _ => {
                let Extent { start_boundary, end_boundary, bytes } =
                    self.staged_extents.pop_front()?;
                Extent { start_boundary, end_boundary, bytes: bytes.freeze() }
            }
        };
        self.write_state = WriteState::Writing;
        Some(extent)
    }

    /// Resets `write_state` to `Idle` after the write job has succeeded or failed.
    pub(crate) fn finish_write(&mut self) {
        self.write_state = WriteState::Idle;
    }

    pub(crate) fn advance_written_end(&mut self, written_end: LogOffsetMetadata) {
        self.written_end = written_end;
    }

    /// Schedules another write of `extent` after `RETRY_INTERVAL`. The batches in `extent` already
    /// have offsets, so they cannot be rejected.
    pub(crate) fn schedule_retry(
        &mut self,
        context: &mut ShardContext<T>,
        partition_id: PartitionId,
        extent: Extent,
    ) {
        self.write_state = WriteState::Stalled(extent);
        context.set_timer(RETRY_INTERVAL, partition_id, PartitionTimer::RetryWrite);
    }

    pub(crate) fn handle_retry_timer(&mut self) {
        self.write_state = match std::mem::replace(&mut self.write_state, WriteState::Idle) {
            WriteState::Stalled(extent) => WriteState::RetryDue(extent),
            write_state => write_state,
        };
    }

    #[inline]
    pub(crate) fn add_waiter(&mut self, waiter: AppendWaiter<T>) {
        self.waiters.push(waiter);
    }

    /// Acknowledges the `waiters` whose batches end at or before `written_end`.
    #[inline]
    pub(crate) fn complete_waiters(
        &mut self,
        context: &mut ShardContext<T>,
        log_start_offset: Offset,
    ) {
        self.waiters.complete_waiters_up_to(context, self.written_end.offset, log_start_offset);
    }

    pub(crate) fn fail_waiters(&mut self, context: &mut ShardContext<T>, error: &Error) {
        self.waiters.fail_waiters(context, error);
    }
}
