//! The leader's side of one replication session: sends written batches, limited by the rate at
//! which the follower writes them.

use std::collections::VecDeque;
use std::time::Duration;

use uringlog_storage::Offset;
use uringlog_storage::raw::{
    FetchIsolation, LeaderOffsets, ReadRecords, ReadRequest, ReadResult, ReplicaPosition,
    RequestId, ShardRequest,
};

use super::context::{ReplicaContext, StorageOperation};
use super::messages::{FollowerProgress, FrameBody, SessionKey};
use crate::image::Incarnation;

const READ_BYTES_MAX: usize = 1 << 20;
/// The maximum number of bytes that one session may reserve in its connection's send window.
const IN_FLIGHT_BYTES_MAX: usize = 4 << 20;
/// The minimum send window reservation for a slice that is not in the page cache, since the slice
/// keeps a file open until it is sent.
const UNCACHED_READ_RESERVATION_BYTES: usize = 128 << 10;
/// The interval to which non-urgent `LeaderOffsets` updates are aligned, so that the updates of
/// multiple partitions share one send call.
const OFFSET_UPDATE_INTERVAL_MS: u64 = 100;

pub(super) struct ReplicationSession {
    pub(super) session_key: SessionKey,
    pub(super) incarnation: Incarnation,
    /// The first offset that has not been sent.
    next_offset: Offset,
    /// The leader's written offset at the start of the in-flight read, and that read's send window
    /// reservation in bytes.
    pending_read: Option<(Offset, usize)>,
    /// Whether the last read returned `SeekRequired`.
    needs_seek: bool,
    /// The end offset and window reservation of each send that the follower has not yet written.
    in_flight_sends: VecDeque<(Offset, usize)>,
    in_flight_bytes: usize,
    /// The partition's index in the send window's `blocked_partitions`.
    window_queue_index: Option<usize>,
    last_sent_offsets: Option<(LeaderOffsets, Duration)>,
}

impl ReplicationSession {
    pub(super) fn new(
        session_key: SessionKey,
        incarnation: Incarnation,
        next_offset: Offset,
    ) -> Self {
        Self {
            session_key,
            incarnation,
            next_offset,
            pending_read: None,
            needs_seek: false,
            in_flight_sends: VecDeque::new(),
            in_flight_bytes: 0,
            window_queue_index: None,
            last_sent_offsets: None,
        }
    }

    pub(super) fn poll_send<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        position: &ReplicaPosition,
        follower_progress: FollowerProgress,
    ) {
        while let Some(&(_, send_bytes)) = self
            .in_flight_sends
            .front()
            .filter(|(end_offset, _)| *end_offset <= follower_progress.written_offset)
        {
            self.in_flight_sends.pop_front();
            self.in_flight_bytes -= send_bytes;
            context.release_window(self.session_key.connection, send_bytes);
        }
        if self.pending_read.is_some() {
            return;
        }
        if self.next_offset < position.written_offset
            && self.in_flight_bytes < IN_FLIGHT_BYTES_MAX
            && context
                .has_window_capacity(self.session_key.connection, &mut self.window_queue_index)
        {
            let needs_seek = self.needs_seek;
            let reserved_bytes = if self.needs_seek { READ_BYTES_MAX } else { 0 };
            self.pending_read = Some((position.written_offset, reserved_bytes));
            context.reserve_window(self.session_key.connection, reserved_bytes);
            let read_request = ReadRequest {
                offset: self.next_offset,
                start_position: None,
                max_bytes: READ_BYTES_MAX,
                allows_seek: needs_seek,
                isolation: FetchIsolation::Written,
                wait_condition: None,
            };
            return context.send_storage_request(
                StorageOperation::ReadRecords(self.session_key),
                ShardRequest::Read(read_request),
            );
        }
        let leader_offsets = position.leader_offsets;
        let is_offset_update_due = self.last_sent_offsets.is_none_or(|(sent_offsets, sent_at)| {
            let next_update_ms = (sent_at.as_millis() as u64 / OFFSET_UPDATE_INTERVAL_MS + 1)
                * OFFSET_UPDATE_INTERVAL_MS;
            sent_offsets.requested_durable_offset
                < leader_offsets.requested_durable_offset.min(self.next_offset)
                || ((sent_offsets.durable_high_watermark < leader_offsets.durable_high_watermark
                    || follower_progress.start_offset < leader_offsets.log_start_offset)
                    && context.is_due_or_schedule(Duration::from_millis(next_update_ms)))
        });
        if is_offset_update_due {
            self.last_sent_offsets = Some((leader_offsets, context.now));
            context.send_frame(
                self.session_key,
                FrameBody::Records(leader_offsets, self.next_offset),
                None,
            );
            if follower_progress.start_offset < leader_offsets.log_start_offset {
                context.is_due_or_schedule(
                    context.now + Duration::from_millis(OFFSET_UPDATE_INTERVAL_MS),
                );
            }
        }
    }

    pub(super) fn send_records<T: RequestId>(
        &mut self,
        context: &mut ReplicaContext<'_, T>,
        leader_offsets: LeaderOffsets,
        read_result: ReadResult,
    ) {
        let Some((written_offset, reserved_bytes)) = self.pending_read.take() else { return };
        context.release_window(self.session_key.connection, reserved_bytes);
        self.needs_seek = matches!(read_result.records, ReadRecords::SeekRequired);
        match read_result.records {
            ReadRecords::SeekRequired => {}
            ReadRecords::None => {
                self.next_offset = written_offset;
                self.last_sent_offsets = None;
            }
            ReadRecords::Slice { slice, end_offset, .. } => {
                let send_bytes = slice.length.max(if slice.is_likely_cached {
                    0
                } else {
                    UNCACHED_READ_RESERVATION_BYTES
                });
                context.reserve_window(self.session_key.connection, send_bytes);
                self.in_flight_sends.push_back((end_offset, send_bytes));
                self.next_offset = end_offset;
                self.in_flight_bytes += send_bytes;
                self.last_sent_offsets = Some((leader_offsets, context.now));
                context.send_frame(
                    self.session_key,
                    FrameBody::Records(leader_offsets, end_offset),
                    Some(slice),
                );
            }
        }
    }

    pub(super) fn close<T: RequestId>(self, context: &mut ReplicaContext<'_, T>) {
        context.release_window(
            self.session_key.connection,
            self.in_flight_bytes
                + self.pending_read.map_or(0, |(_, reserved_bytes)| reserved_bytes),
        );
    }
}
