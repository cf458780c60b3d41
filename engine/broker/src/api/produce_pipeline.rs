//! A connection's Produce requests in flight.
//!
//! Each response is encoded when its request starts, with a reserved slot for each partition. Append results fill the
//! slots in any order. Responses are sent in request order, each when all its slots are filled or it times out.

mod rejections;
mod stalls;

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use uringlog_io::SendQueue;
use uringlog_storage::raw::{PartitionId, ShardResponse};
use uringlog_wire::messages::ApiKey;
use uringlog_wire::produce::{AppendInfo, fill_slot};
use uringlog_wire::{ProtocolError, ResponseError};

use self::rejections::RejectedBatches;
use self::stalls::TimedOutAppend;
use super::errors;
use crate::context::{AdmissionControl, InternalResponse, ReactorContext, RequestId};

/// The approximate metadata size of one request or one append, in bytes. It is added to
/// `charged_bytes` with the frame length and the response length.
const OVERHEAD_BYTES: usize = 128;
/// The maximum capacity that `response_buffer` retains while no request is in flight.
const RETAINED_BUFFER_BYTES_MAX: usize = 64 << 10;
/// The first Produce versions that support KAFKA_STORAGE_ERROR and TRANSACTION_ABORTABLE,
/// respectively.
const STORAGE_ERROR_VERSION_MIN: i16 = 4;
const TRANSACTION_ABORTABLE_VERSION_MIN: i16 = 11;

struct InFlightProduceRequest {
    version: i16,
    /// The byte position of this request's response, counted from the connection's first Produce
    /// response.
    response_start_position: usize,
    response_length: usize,
    /// Whether the request has acks=0, in which case its response is encoded but not sent.
    is_acks_zero: bool,
    error: Option<ResponseError>,
    /// The index of this request's first append, counted from the connection's first append.
    first_append_index: usize,
    append_count: usize,
    pending_append_count: usize,
    charged_bytes: usize,
    start_time: Duration,
    timeout: Option<Duration>,
}

/// One partition of a request in flight. Its index among the request's appends is the `part_index` of its
/// `RequestId`.
pub(crate) struct PendingAppend {
    partition: PartitionId,
    /// The byte position of this partition's result within the response.
    slot_position: u32,
    is_complete: bool,
}

impl PendingAppend {
    #[inline]
    pub(crate) fn new(partition: PartitionId, slot_position: usize) -> Self {
        Self { partition, slot_position: slot_position as u32, is_complete: false }
    }
}

#[derive(Default)]
pub(crate) struct ProducePipeline {
    in_flight_requests: VecDeque<InFlightProduceRequest>,
    front_sequence_number: u32,
    /// The encoded responses, starting at byte position `response_buffer_start`. `handle_produce`
    /// appends each new response.
    pub(crate) response_buffer: Vec<u8>,
    response_buffer_start: usize,
    /// The appends of the requests in `in_flight_requests`, starting at index `appends_start_index`. `handle_produce`
    /// pushes each new append.
    pub(crate) appends: VecDeque<PendingAppend>,
    appends_start_index: usize,
    charged_bytes: usize,
    /// The number of requests at the front of `in_flight_requests` that are stalled.
    stalled_request_count: usize,
    /// The deadline that `update_stalled_requests` last inserted into `ReactorContext::deadlines`.
    timer_deadline: Duration,
    /// The incomplete appends of timed-out requests, keyed by `(sequence_number, part_index)`.
    timed_out_appends: BTreeMap<(u32, u32), TimedOutAppend>,
    /// The keys in `timed_out_appends` whose results have arrived since the last `flush_produce_responses`.
    late_completions: Vec<(u32, u32)>,
    /// The partitions of the stalled appends that have completed since the last `flush_produce_responses`.
    completed_stalled_partitions: Vec<PartitionId>,
    /// The bytes charged by `charge_blocked_frame`.
    blocked_frame_bytes: usize,
    pub(crate) rejected_batches: RejectedBatches,
}

/// Describes a request for which `handle_produce` has sent the appends and encoded the response.
pub(crate) struct StartedProduceRequest {
    pub(crate) version: i16,
    pub(crate) frame_length: usize,
    pub(crate) response_length: usize,
    pub(crate) is_acks_zero: bool,
    /// The last error among the partitions that were rejected without an append.
    pub(crate) error: Option<ResponseError>,
    pub(crate) append_count: usize,
    pub(crate) timeout: Option<Duration>,
}

impl ProducePipeline {
    pub(crate) fn is_empty(&self) -> bool {
        self.in_flight_requests.is_empty()
    }

    pub(crate) fn has_timed_out_appends(&self) -> bool {
        !self.timed_out_appends.is_empty()
    }

    pub(crate) fn is_full(&self, admission: &AdmissionControl) -> bool {
        self.charged_bytes >= admission.get_connection_limit(self.stalled_request_count > 0)
    }

    /// Returns the `sequence_number` for the next request's `RequestId`s.
    pub(crate) fn next_sequence_number(&self) -> u32 {
        self.front_sequence_number.wrapping_add(self.in_flight_requests.len() as u32)
    }

    /// Adds `request`, whose response is at the end of `response_buffer`, and charges its memory.
    pub(crate) fn enqueue_produce_request(
        &mut self,
        context: &mut ReactorContext,
        request: StartedProduceRequest,
    ) {
        let StartedProduceRequest {
            version,
            frame_length,
            response_length,
            is_acks_zero,
            error,
            append_count,
            timeout,
        } = request;
        let retained_frame_bytes = if append_count > 0 { frame_length } else { 0 };
        let charged_bytes =
            retained_frame_bytes + response_length + OVERHEAD_BYTES * (1 + append_count);
        context.admission.add_active_bytes(charged_bytes);
        self.charged_bytes += charged_bytes;
        self.in_flight_requests.push_back(InFlightProduceRequest {
            version,
            response_start_position: self.response_buffer_start + self.response_buffer.len()
                - response_length,
            response_length,
            is_acks_zero,
            error,
            first_append_index: self.appends_start_index + self.appends.len() - append_count,
            append_count,
            pending_append_count: append_count,
            charged_bytes,
            start_time: context.now.monotonic,
            timeout,
        });
    }

    /// Writes the append result `response` into the slot that `request_id` identifies. If the
    /// append has timed out, adds its key to `late_completions` instead.
    pub(crate) fn complete_append(&mut self, request_id: RequestId, response: InternalResponse) {
        let queue_index =
            request_id.sequence_number.wrapping_sub(self.front_sequence_number) as usize;
        let Some(request) = self.in_flight_requests.get_mut(queue_index) else {
            return self.late_completions.push((request_id.sequence_number, request_id.part_index));
        };
        let result = match response {
            InternalResponse::Shard(Ok(ShardResponse::Appended(append_result))) => Ok(AppendInfo {
                base_offset: append_result.base_offset.0,
                append_time_ms: append_result.append_time_ms.unwrap_or(-1),
                log_start_offset: append_result.log_start_offset.0,
            }),
            InternalResponse::Shard(Err(error)) => {
                Err(errors::map_storage_error(&error, request.version >= STORAGE_ERROR_VERSION_MIN))
            }
            InternalResponse::Coordinator(uringlog_cluster::CoordinatorResponse::Rejected(
                code,
            )) => Err(errors::map_verification_error(
                code,
                request.version >= TRANSACTION_ABORTABLE_VERSION_MIN,
                ResponseError::NotEnoughReplicas,
            )),
            unexpected_response => Err(errors::report_unexpected_response(
                "ShardResponse::Appended",
                &unexpected_response,
            )),
        };
        let pending_append = &mut self.appends[request.first_append_index
            - self.appends_start_index
            + request_id.part_index as usize];
        pending_append.is_complete = true;
        if queue_index < self.stalled_request_count {
            self.completed_stalled_partitions.push(pending_append.partition);
        }
        let slot_position = request.response_start_position - self.response_buffer_start
            + pending_append.slot_position as usize;
        fill_slot(&mut self.response_buffer[slot_position..], request.version, result);
        request.error = request.error.or(result.err());
        request.pending_append_count -= 1;
    }

    /// Moves the complete or timed-out responses at the front of `in_flight_requests` to
    /// `send_queue`.
    ///
    /// Returns an error if an acks=0 request failed, because closing the connection is the only way to notify its
    /// producer.
    pub(crate) fn flush_produce_responses(
        &mut self,
        context: &mut ReactorContext,
        connection_key: u32,
        send_queue: &mut SendQueue,
    ) -> Result<(), ProtocolError> {
        let mut flushed_bytes = 0;
        let mut acks_zero_error = None;
        let mut same_start_time_count = 0;
        if !self.late_completions.is_empty() {
            self.release_late_completions(&mut context.admission);
        }
        while let Some(partition) = self.completed_stalled_partitions.pop() {
            context.admission.stalled_appends.remove_append(partition);
        }
        let now = context.now.monotonic;
        while let Some(mut request) = self.in_flight_requests.pop_front_if(|request| {
            request.pending_append_count == 0 || now >= request.get_deadline()
        }) {
            if request.pending_append_count > 0 {
                self.time_out_request(&mut context.admission, &mut request);
            } else if self.stalled_request_count > 0 {
                context.admission.remove_stalled_bytes(request.charged_bytes);
            } else {
                context.admission.remove_active_bytes(request.charged_bytes);
            }
            self.stalled_request_count = self.stalled_request_count.saturating_sub(1);
            let response_position = request.response_start_position - self.response_buffer_start;
            flushed_bytes = response_position + request.response_length;
            match request.is_acks_zero {
                true => acks_zero_error = acks_zero_error.or(request.error),
                false => send_queue
                    .extend_from_slice(&self.response_buffer[response_position..flushed_bytes]),
            }
            self.front_sequence_number = self.front_sequence_number.wrapping_add(1);
            self.charged_bytes -= request.charged_bytes;
            for _ in 0..request.append_count {
                self.appends.pop_front();
            }
            self.appends_start_index += request.append_count;
            // Requests that started in the same event loop iteration have equal latency, and share one histogram
            // update.
            same_start_time_count += 1;
            if self.in_flight_requests.front().is_none_or(|next_request| {
                next_request.pending_append_count > 0
                    || next_request.start_time != request.start_time
            }) {
                context.metrics.record_requests(
                    ApiKey::Produce,
                    context.now.monotonic - request.start_time,
                    std::mem::take(&mut same_start_time_count),
                );
            }
            context.metrics.failed_produce_count += u64::from(request.error.is_some());
        }
        self.update_stalled_requests(context, connection_key);
        // Compacting `response_buffer` only when at least half of it is flushed keeps the total
        // copy cost linear.
        if flushed_bytes > 0 && flushed_bytes >= self.response_buffer.len() / 2 {
            self.response_buffer.drain(..flushed_bytes);
            self.response_buffer_start += flushed_bytes;
        }
        if self.in_flight_requests.is_empty()
            && self.response_buffer.capacity() > RETAINED_BUFFER_BYTES_MAX
        {
            self.response_buffer = Vec::new();
            self.in_flight_requests = VecDeque::new();
            self.appends = VecDeque::new();
        }
        match acks_zero_error {
            Some(error) => {
                Err(ProtocolError(format!("a Produce request with acks=0 failed: {error}").into()))
            }
            None => Ok(()),
        }
    }
}
