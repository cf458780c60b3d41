//! The state shared by one core's replicas, and the context in which one replica is polled.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use slab::Slab;
use uringlog_io::FileSlice;
use uringlog_storage::raw::{PartitionId, RequestId, ShardRequest, ShardState};

use super::ReplicaManagerConfig;
use super::messages::{
    FrameBody, PeerConnectionId, ReplicationFrame, ReplicationOutput, SessionKey,
};
use crate::controller::PartitionReport;
use crate::image::MetadataImage;

/// The maximum number of bytes per connection that the leader has sent and the follower has not yet
/// written. Bounds the memory use of both nodes.
const SEND_WINDOW_BYTES: usize = 16 << 20;
/// The interval at which a `PartitionReport` is resent until the metadata image reflects the
/// report.
const REPORT_RESEND_INTERVAL: Duration = Duration::from_millis(250);

/// The purpose of an in-flight storage request.
#[derive(Clone, Copy)]
pub(super) enum StorageOperation {
    CreateLog,
    RemoveLog,
    TruncateLog,
    /// A log read for the replication session with the contained key.
    ReadRecords(SessionKey),
    Untracked,
}

#[derive(Default)]
pub(super) struct SendWindow {
    in_flight_bytes: usize,
    blocked_partitions: VecDeque<PartitionId>,
}

pub(super) struct SharedReplicaState<T> {
    pub(super) config: ReplicaManagerConfig,
    pub(super) image: Arc<MetadataImage>,
    pub(super) create_request_id: Box<dyn Fn(u32) -> T>,
    pub(super) pending_operations: Slab<(PartitionId, StorageOperation)>,
    pub(super) outputs: Vec<ReplicationOutput>,
    pub(super) send_windows: BTreeMap<PeerConnectionId, SendWindow>,
    /// The replicas that the current `poll` must process.
    pub(super) ready_queue: VecDeque<PartitionId>,
    pub(super) last_session_id: u32,
}

pub(super) struct ReplicaContext<'a, T> {
    pub(super) partition_id: PartitionId,
    pub(super) now: Duration,
    pub(super) shard: &'a mut ShardState<T>,
    pub(super) shared_state: &'a mut SharedReplicaState<T>,
    /// The time at which the replica must next be polled.
    pub(super) next_deadline: Option<Duration>,
}

impl<T: RequestId> ReplicaContext<'_, T> {
    pub(super) fn send_storage_request(
        &mut self,
        operation: StorageOperation,
        request: ShardRequest,
    ) {
        let request_id = (self.shared_state.create_request_id)(
            self.shared_state.pending_operations.insert((self.partition_id, operation)) as u32,
        );
        self.shard.handle_request(request_id, self.partition_id, request);
    }

    pub(super) fn send_frame(
        &mut self,
        SessionKey { connection, session_id }: SessionKey,
        body: FrameBody,
        batches: Option<FileSlice>,
    ) {
        self.shared_state.outputs.push(ReplicationOutput::SendFrame(
            connection,
            ReplicationFrame { partition: self.partition_id, session_id, body },
            batches,
        ));
    }

    /// Returns whether `deadline` has passed. If not, schedules a poll of the replica at
    /// `deadline`.
    pub(super) fn is_due_or_schedule(&mut self, deadline: Duration) -> bool {
        if deadline > self.now {
            self.next_deadline = Some(
                self.next_deadline
                    .map_or(deadline, |current_deadline| current_deadline.min(deadline)),
            );
        }
        deadline <= self.now
    }

    /// Sends `report` to the controller, unless `last_report` holds an equal report that was sent
    /// within `REPORT_RESEND_INTERVAL`.
    pub(super) fn send_report(
        &mut self,
        last_report: &mut Option<(PartitionReport, Duration)>,
        report: PartitionReport,
    ) {
        if last_report.as_ref().is_none_or(|(sent_report, sent_at)| {
            *sent_report != report || self.is_due_or_schedule(*sent_at + REPORT_RESEND_INTERVAL)
        }) {
            self.shared_state
                .outputs
                .push(ReplicationOutput::SendReport(self.partition_id, report.clone()));
            *last_report = Some((report, self.now));
            self.is_due_or_schedule(self.now + REPORT_RESEND_INTERVAL);
        }
    }

    /// Reserves `byte_count` bytes of the send window of `connection`.
    pub(super) fn reserve_window(&mut self, connection: PeerConnectionId, byte_count: usize) {
        self.shared_state.send_windows.entry(connection).or_default().in_flight_bytes += byte_count;
    }

    /// Returns whether `connection` has fewer than `SEND_WINDOW_BYTES` in flight. If not, queues the
    /// replica to be polled when less than half of `SEND_WINDOW_BYTES` is in flight.
    pub(super) fn has_window_capacity(
        &mut self,
        connection: PeerConnectionId,
        queue_index: &mut Option<usize>,
    ) -> bool {
        let window = self.shared_state.send_windows.entry(connection).or_default();
        let has_capacity = window.in_flight_bytes < SEND_WINDOW_BYTES;
        if !has_capacity
            && queue_index.is_none_or(|index| {
                window.blocked_partitions.get(index) != Some(&self.partition_id)
            })
        {
            *queue_index = Some(window.blocked_partitions.len());
            window.blocked_partitions.push_back(self.partition_id);
        }
        has_capacity
    }

    pub(super) fn release_window(&mut self, connection: PeerConnectionId, byte_count: usize) {
        let window = self.shared_state.send_windows.entry(connection).or_default();
        window.in_flight_bytes -= byte_count;
        if window.in_flight_bytes < SEND_WINDOW_BYTES / 2 {
            self.shared_state.ready_queue.append(&mut window.blocked_partitions);
        }
    }
}
