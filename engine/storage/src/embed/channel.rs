//! The request channel from other threads to a reactor.
//!
//! A [`RequestSender`] queues requests within a byte budget, and notifies the reactor only if it is
//! sleeping. The reactor's [`RequestReceiver`] passes the requests to its shard in order, and
//! returns the responses.

use std::convert::identity;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering, fence};
use std::thread::ThreadId;

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use foldhash::HashMap;
use uringlog_io::Notifier;

use super::{Log, Pending};
use crate::batch::{CheckedBatch, KEYLESS_RECORD_MESSAGE};
use crate::config::LogConfig;
use crate::error::Error;
use crate::ids::{Offset, PartitionId, Watermarks};
use crate::request::{
    AbortedTransaction, Ack, ReadRecords, ReadRequest, RequestId, SegmentPosition, ShardRequest,
    ShardResponse,
};
use crate::shard::ShardState;

/// The approximate memory that a request uses in addition to its batch.
pub(super) const REQUEST_OVERHEAD_BYTES: usize = 256;
/// The maximum number of channel messages that a reactor receives in one event loop iteration.
const MESSAGES_PER_ITERATION_MAX: usize = 1024;

/// A shard's response, with the read position and truncation metadata that a `Reader` needs.
pub(super) struct ResponseEnvelope {
    pub(super) response: ShardResponse,
    /// For [`ShardResponse::SliceLoaded`], the position at which the loaded bytes start.
    pub(super) start_position: Option<SegmentPosition>,
    /// For a `read_committed` read, the aborted transactions that overlap the loaded bytes.
    pub(super) aborted_transactions: Vec<AbortedTransaction>,
    /// The channel's `truncation_count` when the shard produced the response.
    pub(super) truncation_count: u64,
}

struct InFlightRequest {
    partition: PartitionId,
    reserved_bytes: usize,
    kind: RequestKind,
    /// The aborted transactions of a read, retained while its slice is loaded.
    aborted_transactions: Vec<AbortedTransaction>,
    sender: oneshot::Sender<Result<ResponseEnvelope, Error>>,
}

#[derive(Clone, Copy)]
enum RequestKind {
    /// An append. A `Log` validates records against the `LogConfig` from its creation, so the
    /// reactor rejects a batch with `has_keyless_record` if `cleanup.policy` has since changed to
    /// include `compact`.
    Append {
        ack: Ack,
        has_keyless_record: bool,
    },
    Sync,
    Truncate(Offset),
    /// A request that modifies the partition, other than an append, a sync or a truncation.
    Mutation,
    Lookup,
    /// A read from `offset`, which fails if a truncation after `validated_truncation_count` has
    /// removed `offset`.
    Read {
        offset: Offset,
        validated_truncation_count: Option<u64>,
    },
    /// A read whose file slice is being loaded. `start_position` and `truncation_count` are copied
    /// to its `ResponseEnvelope`.
    Load {
        start_position: Option<SegmentPosition>,
        truncation_count: u64,
    },
}

impl RequestKind {
    fn is_durable(self) -> bool {
        matches!(self, Self::Append { ack: Ack::Durable, .. } | Self::Sync)
    }
}

#[allow(clippy::large_enum_variant, reason = "boxing would add an allocation to each request")]
enum ChannelMessage {
    Request { id: u64, in_flight_request: InFlightRequest, request: ShardRequest },
    Cancel(u64),
}

struct Truncation {
    /// The channel's `truncation_count` after this truncation.
    sequence_number: u64,
    offset: Offset,
}

struct ChannelState {
    notifier: Notifier,
    is_sleeping: AtomicBool,
    budget_bytes: usize,
    queued_bytes: AtomicUsize,
    next_request_id: AtomicU64,
    truncation_count: AtomicU64,
}

/// The sending half of a reactor's request channel.
#[derive(Clone)]
pub struct RequestSender {
    sender: Sender<ChannelMessage>,
    channel_state: Arc<ChannelState>,
    /// The id of the thread that drives the reactor, if the reactor belongs to a `Shard`. Blocking
    /// on a response on `owner_thread` would deadlock.
    pub(super) owner_thread: Option<ThreadId>,
}

impl RequestSender {
    /// Creates a channel to the reactor that waits on `notifier`. Queued and in-flight requests may
    /// reserve up to `budget_bytes` in total.
    pub fn new(notifier: Notifier, budget_bytes: usize) -> (Self, RequestReceiver) {
        let channel_state = Arc::new(ChannelState {
            notifier,
            is_sleeping: AtomicBool::new(false),
            budget_bytes,
            queued_bytes: AtomicUsize::new(0),
            next_request_id: AtomicU64::new(0),
            truncation_count: AtomicU64::new(0),
        });
        // The channel needs no capacity limit, because `budget_bytes` bounds the queued requests.
        let (sender, receiver) = crossbeam_channel::unbounded();
        let request_receiver = RequestReceiver {
            receiver,
            channel_state: channel_state.clone(),
            in_flight_requests: HashMap::default(),
            truncations: HashMap::default(),
            durable_response_count: 0,
            consecutive_durable_request_count: 0,
        };
        (Self { sender, channel_state, owner_thread: None }, request_receiver)
    }

    /// Creates a handle to `partition`, which the reactor must own.
    pub fn create_log(&self, partition: PartitionId, config: Arc<LogConfig>) -> Log {
        Log::new(self.clone(), partition, config)
    }

    /// Queues `request`, which must be neither an append nor a read. See `enqueue_request`.
    pub(super) fn send<T>(
        &self,
        partition: PartitionId,
        request: ShardRequest,
        reserved_bytes: usize,
        map_response: fn(ResponseEnvelope) -> T,
    ) -> Result<Pending<T>, Error> {
        let kind = match &request {
            ShardRequest::Sync => RequestKind::Sync,
            ShardRequest::Truncate(offset) => RequestKind::Truncate(*offset),
            ShardRequest::FindOffset(_) => RequestKind::Lookup,
            _ => RequestKind::Mutation,
        };
        self.enqueue_request(partition, request, kind, reserved_bytes, map_response)
    }

    /// Queues an append of `batch`. See [`RequestKind::Append`] for `has_keyless_record`.
    pub(super) fn send_append(
        &self,
        partition: PartitionId,
        batch: CheckedBatch,
        ack: Ack,
        has_keyless_record: bool,
        reserved_bytes: usize,
    ) -> Result<Pending<Offset>, Error> {
        let kind = RequestKind::Append { ack, has_keyless_record };
        let request = ShardRequest::Append { batch, ack };
        self.enqueue_request(
            partition,
            request,
            kind,
            reserved_bytes,
            ResponseEnvelope::into_offset,
        )
    }

    /// Queues `read_request`. See [`RequestKind::Read`] for `validated_truncation_count`.
    pub(super) fn send_read(
        &self,
        partition: PartitionId,
        read_request: ReadRequest,
        validated_truncation_count: Option<u64>,
    ) -> Result<Pending<ResponseEnvelope>, Error> {
        let kind = RequestKind::Read { offset: read_request.offset, validated_truncation_count };
        self.enqueue_request(partition, ShardRequest::Read(read_request), kind, 0, identity)
    }

    /// Queues `request`, and adds `reserved_bytes` to `queued_bytes` until the request completes.
    /// Fails with `QueueFull` if both are non-zero and their sum exceeds `budget_bytes`.
    fn enqueue_request<T>(
        &self,
        partition: PartitionId,
        request: ShardRequest,
        kind: RequestKind,
        reserved_bytes: usize,
        map_response: fn(ResponseEnvelope) -> T,
    ) -> Result<Pending<T>, Error> {
        let queued_bytes =
            self.channel_state.queued_bytes.fetch_add(reserved_bytes, Ordering::Relaxed);
        if reserved_bytes > 0
            && queued_bytes > 0
            && queued_bytes + reserved_bytes > self.channel_state.budget_bytes
        {
            self.channel_state.queued_bytes.fetch_sub(reserved_bytes, Ordering::Relaxed);
            return Err(Error::QueueFull);
        }
        let id = self.channel_state.next_request_id.fetch_add(1, Ordering::Relaxed);
        let (sender, receiver) = oneshot::async_channel();
        let in_flight_request = InFlightRequest {
            partition,
            reserved_bytes,
            kind,
            aborted_transactions: Vec::new(),
            sender,
        };
        if !self.send_message(ChannelMessage::Request { id, in_flight_request, request }) {
            self.channel_state.queued_bytes.fetch_sub(reserved_bytes, Ordering::Relaxed);
            return Err(Error::Closed);
        }
        let is_mutation = !matches!(kind, RequestKind::Lookup | RequestKind::Read { .. });
        Ok(Pending {
            request_id: id,
            receiver,
            map_response,
            is_mutation,
            owner_thread: self.owner_thread,
        })
    }

    /// Cancels the read request `id`, which may be waiting for an append.
    pub(super) fn cancel(&self, id: u64) {
        self.send_message(ChannelMessage::Cancel(id));
    }

    fn send_message(&self, message: ChannelMessage) -> bool {
        let is_sent = self.sender.send(message).is_ok();
        // Pairs with the fence in `try_sleep`: either the reactor sees the message, or the sender
        // sees `is_sleeping`.
        fence(Ordering::SeqCst);
        let is_sleeping = &self.channel_state.is_sleeping;
        if is_sleeping.load(Ordering::Relaxed) && is_sleeping.swap(false, Ordering::Relaxed) {
            self.channel_state.notifier.notify();
        }
        is_sent
    }

    pub(super) fn notify(&self) {
        self.channel_state.notifier.notify();
    }

    /// Returns the number of truncations that the reactor has completed, in all of its partitions.
    pub(super) fn get_truncation_count(&self) -> u64 {
        self.channel_state.truncation_count.load(Ordering::Acquire)
    }
}

/// The receiving half of a reactor's request channel. It identifies each request by a `u64`, which
/// the reactor wraps in its own request id type. Dropping it fails all outstanding requests.
pub struct RequestReceiver {
    receiver: Receiver<ChannelMessage>,
    channel_state: Arc<ChannelState>,
    in_flight_requests: HashMap<u64, InFlightRequest>,
    /// Each partition's truncations, ascending by `sequence_number` and by `offset`. A truncation
    /// replaces the earlier entries with an equal or higher offset.
    truncations: HashMap<PartitionId, Vec<Truncation>>,
    /// The number of durable appends and syncs completed since the last `wait_for_writers` call.
    pub(super) durable_response_count: usize,
    /// The number of durable appends and syncs received since the last request of another kind.
    pub(super) consecutive_durable_request_count: usize,
}

impl RequestReceiver {
    /// Passes up to 1,024 queued requests to `shard`. `to_request_id` maps each channel request id
    /// to the shard's id type.
    pub fn receive_requests<T: RequestId>(
        &mut self,
        shard: &mut ShardState<T>,
        to_request_id: impl Fn(u64) -> T,
    ) {
        self.receive_messages(MESSAGES_PER_ITERATION_MAX, shard, to_request_id);
    }

    /// Passes all currently queued requests to `shard`, for example before it is closed.
    pub fn receive_all_requests<T: RequestId>(
        &mut self,
        shard: &mut ShardState<T>,
        to_request_id: impl Fn(u64) -> T,
    ) {
        self.receive_messages(self.queued_message_count(), shard, to_request_id);
    }

    fn receive_messages<T: RequestId>(
        &mut self,
        max_message_count: usize,
        shard: &mut ShardState<T>,
        to_request_id: impl Fn(u64) -> T,
    ) {
        for message in self.receiver.try_iter().take(max_message_count) {
            match message {
                ChannelMessage::Request { in_flight_request, .. }
                    if matches!(
                        in_flight_request.kind,
                        RequestKind::Append { has_keyless_record: true, .. }
                    ) && shard.is_compacted(in_flight_request.partition) =>
                {
                    self.channel_state
                        .queued_bytes
                        .fetch_sub(in_flight_request.reserved_bytes, Ordering::Relaxed);
                    let _ =
                        in_flight_request.sender.send(Err(Error::invalid(KEYLESS_RECORD_MESSAGE)));
                }
                ChannelMessage::Request { id, in_flight_request, request } => {
                    let is_durable = in_flight_request.kind.is_durable();
                    self.consecutive_durable_request_count =
                        if is_durable { self.consecutive_durable_request_count + 1 } else { 0 };
                    shard.handle_request(to_request_id(id), in_flight_request.partition, request);
                    self.in_flight_requests.insert(id, in_flight_request);
                }
                ChannelMessage::Cancel(id) => {
                    if let Some(in_flight_request) = self.in_flight_requests.remove(&id) {
                        shard.handle_request(
                            to_request_id(id),
                            in_flight_request.partition,
                            ShardRequest::CancelRead,
                        );
                    }
                }
            }
        }
    }

    /// Delivers the shard's `response` to the sender of channel request `id`, whose id in the shard
    /// is `request_id`.
    pub fn handle_response<T: RequestId>(
        &mut self,
        shard: &mut ShardState<T>,
        id: u64,
        request_id: T,
        mut response: Result<ShardResponse, Error>,
    ) {
        let Some(mut in_flight_request) = self.in_flight_requests.remove(&id) else { return };
        let mut start_position = None;
        let mut truncation_count = self.channel_state.truncation_count.load(Ordering::Relaxed);
        match in_flight_request.kind {
            RequestKind::Truncate(offset) if response.is_ok() => {
                let truncations = self.truncations.entry(in_flight_request.partition).or_default();
                truncations.truncate(
                    truncations
                        .partition_point(|earlier_truncation| earlier_truncation.offset < offset),
                );
                truncations.push(Truncation { sequence_number: truncation_count + 1, offset });
                self.channel_state.truncation_count.store(truncation_count + 1, Ordering::Release);
            }
            RequestKind::Read { offset, validated_truncation_count } => {
                if let Some(validated_count) = validated_truncation_count
                    && let Some(truncation_offset) = self
                        .find_lowest_truncation(in_flight_request.partition, validated_count)
                        .filter(|truncation_offset| *truncation_offset < offset)
                {
                    response = Err(Error::Cut(Some(truncation_offset)));
                }
                if let Err(Error::CorruptRange(message)) = response {
                    response = Err(Error::Corrupt(message));
                }
                if let Ok(ShardResponse::Read(read_result)) = &mut response
                    && let ReadRecords::Slice { slice, .. } = &read_result.records
                {
                    start_position = read_result.start_position;
                    in_flight_request.aborted_transactions =
                        std::mem::take(&mut read_result.aborted_transactions);
                    let Some(bytes) = read_result.verified_bytes.take() else {
                        shard.handle_request(
                            request_id,
                            in_flight_request.partition,
                            ShardRequest::LoadSlice(slice.clone()),
                        );
                        in_flight_request.kind =
                            RequestKind::Load { start_position, truncation_count };
                        self.in_flight_requests.insert(id, in_flight_request);
                        return;
                    };
                    response = Ok(ShardResponse::SliceLoaded(bytes));
                }
            }
            RequestKind::Load {
                start_position: read_position,
                truncation_count: read_truncation_count,
            } => {
                start_position = read_position;
                truncation_count = read_truncation_count;
            }
            kind if kind.is_durable() => self.durable_response_count += 1,
            _ => {}
        }
        self.channel_state
            .queued_bytes
            .fetch_sub(in_flight_request.reserved_bytes, Ordering::Relaxed);
        // The caller may have dropped its `Pending`.
        let _ = in_flight_request.sender.send(response.map(|response| ResponseEnvelope {
            response,
            start_position,
            aborted_transactions: in_flight_request.aborted_transactions,
            truncation_count,
        }));
    }

    fn find_lowest_truncation(
        &self,
        partition: PartitionId,
        validated_truncation_count: u64,
    ) -> Option<Offset> {
        let truncations = self.truncations.get(&partition)?;
        let index = truncations
            .partition_point(|truncation| truncation.sequence_number <= validated_truncation_count);
        truncations.get(index).map(|entry| entry.offset)
    }

    pub(super) fn queued_message_count(&self) -> usize {
        self.receiver.len()
    }

    #[inline]
    pub(super) fn has_queued_requests(&self) -> bool {
        !self.receiver.is_empty()
    }

    /// Sets `is_sleeping`, so that senders notify the reactor. Returns false if requests are
    /// queued, in which case the reactor must not sleep.
    pub fn try_sleep(&self) -> bool {
        self.channel_state.is_sleeping.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.receiver.is_empty()
    }

    /// Clears `is_sleeping`, so that senders skip the notification.
    pub fn mark_running(&self) {
        self.channel_state.is_sleeping.store(false, Ordering::Relaxed);
    }
}

impl Drop for RequestReceiver {
    fn drop(&mut self) {
        for message in self.receiver.try_iter().take(self.receiver.len()) {
            if let ChannelMessage::Request { in_flight_request, .. } = message {
                let _ = in_flight_request.sender.send(Err(Error::Closed));
            }
        }
    }
}

impl ResponseEnvelope {
    /// Returns the bytes that a read loaded, or the log's watermarks if it found no records.
    pub(super) fn into_bytes(self) -> Result<Bytes, Watermarks> {
        match self.response {
            ShardResponse::SliceLoaded(bytes) => Ok(bytes),
            ShardResponse::Read(read_result) => Err(read_result.watermarks),
            response => unreachable!("unexpected response to a read: {response:?}"),
        }
    }

    /// Returns the offset in the response to an append, a sync, a trim or a watermark lookup.
    pub(super) fn into_offset(self) -> Offset {
        self.get_offset().expect("the response to this request contains an offset")
    }

    /// Returns the base offset of an append, or the result of an offset lookup.
    pub(super) fn get_offset(&self) -> Option<Offset> {
        match self.response {
            ShardResponse::Appended(append_result) => Some(append_result.base_offset),
            ShardResponse::OffsetLookup(lookup_result) => {
                lookup_result.map(|lookup_result| lookup_result.offset)
            }
            _ => None,
        }
    }
}
