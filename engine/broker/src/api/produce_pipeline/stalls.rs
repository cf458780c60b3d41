//! Timeouts and memory accounting for Produce requests whose appends are slow to complete.
//!
//! A request is *stalled* once it has waited for `STALL_THRESHOLD` or has timed out. Its memory then counts against the
//! reactor's budget for stalled requests until all its appends complete. Responses are sent in order, so only the
//! request at the front of the queue can time out, and a connection needs one timer.

use std::time::Duration;

use uringlog_storage::raw::PartitionId;
use uringlog_wire::ResponseError;
use uringlog_wire::produce::fill_slot;

use super::{InFlightProduceRequest, OVERHEAD_BYTES, ProducePipeline};
use crate::context::{AdmissionControl, ReactorContext};

const STALL_THRESHOLD: Duration = Duration::from_millis(250);

/// An append whose response reported REQUEST_TIMED_OUT. Its batch may still be stored.
pub(super) struct TimedOutAppend {
    partition: PartitionId,
    /// The request's `charged_bytes` in one `TimedOutAppend` of the request, and 0 in every other,
    /// because the appends share one frame.
    charged_bytes: usize,
}

impl InFlightProduceRequest {
    #[inline]
    pub(super) fn get_deadline(&self) -> Duration {
        self.timeout.map_or(Duration::MAX, |timeout| self.start_time + timeout)
    }
}

impl ProducePipeline {
    /// Moves the `charged_bytes` of each request that has waited for `STALL_THRESHOLD` from
    /// `active_bytes` to `stalled_bytes`, and schedules a timer for the next stall or timeout.
    #[inline]
    pub(super) fn update_stalled_requests(
        &mut self,
        context: &mut ReactorContext,
        connection_key: u32,
    ) {
        let Some(oldest_request) = self.in_flight_requests.front() else { return };
        let now = context.now.monotonic;
        let mut next_deadline = oldest_request.get_deadline().min(now + STALL_THRESHOLD);
        while let Some(request) = self.in_flight_requests.get_mut(self.stalled_request_count) {
            let stall_time = request.start_time + STALL_THRESHOLD;
            if now < stall_time {
                next_deadline = next_deadline.min(stall_time);
                break;
            }
            if request.pending_append_count == 0 {
                // All appends of `request` are complete, so its frame is freed. Only its response
                // remains, queued behind a stalled request.
                let freed_bytes = request.charged_bytes - request.response_length - OVERHEAD_BYTES;
                context.admission.remove_active_bytes(freed_bytes);
                request.charged_bytes -= freed_bytes;
                self.charged_bytes -= freed_bytes;
            }
            context.admission.move_active_bytes_to_stalled(request.charged_bytes);
            let first_queue_index = request.first_append_index - self.appends_start_index;
            let appends =
                self.appends.range(first_queue_index..first_queue_index + request.append_count);
            for append in appends.filter(|append| !append.is_complete) {
                context.admission.stalled_appends.add_append(append.partition);
            }
            self.stalled_request_count += 1;
        }
        if next_deadline < self.timer_deadline || self.timer_deadline <= now {
            self.timer_deadline = next_deadline;
            context.deadlines.insert((next_deadline, connection_key));
        }
    }

    /// Writes REQUEST_TIMED_OUT for each incomplete append of `request`, which was just popped from
    /// `in_flight_requests`.
    #[cold]
    pub(super) fn time_out_request(
        &mut self,
        admission: &mut AdmissionControl,
        request: &mut InFlightProduceRequest,
    ) {
        if self.stalled_request_count == 0 {
            admission.move_active_bytes_to_stalled(request.charged_bytes);
        }
        let mut charged_bytes = request.charged_bytes;
        let appends = (0..).zip(self.appends.range(..request.append_count));
        for (index, append) in appends.filter(|(_, append)| !append.is_complete) {
            let slot_position = request.response_start_position - self.response_buffer_start
                + append.slot_position as usize;
            fill_slot(
                &mut self.response_buffer[slot_position..],
                request.version,
                Err(ResponseError::RequestTimedOut),
            );
            if self.stalled_request_count > 0 {
                admission.stalled_appends.remove_append(append.partition);
            }
            admission.timed_out_appends.add_append(append.partition);
            let timed_out_append = TimedOutAppend {
                partition: append.partition,
                charged_bytes: std::mem::take(&mut charged_bytes),
            };
            self.timed_out_appends.insert((self.front_sequence_number, index), timed_out_append);
        }
        request.error = Some(ResponseError::RequestTimedOut);
    }

    /// Releases the memory of the timed-out appends listed in `late_completions`.
    #[cold]
    pub(super) fn release_late_completions(&mut self, admission: &mut AdmissionControl) {
        for key @ (sequence_number, _) in std::mem::take(&mut self.late_completions) {
            let append = self
                .timed_out_appends
                .remove(&key)
                .expect("a timed-out append completes exactly once");
            admission.timed_out_appends.remove_append(append.partition);
            match self
                .timed_out_appends
                .range_mut((sequence_number, 0)..=(sequence_number, u32::MAX))
                .next()
            {
                Some((_, sibling_append)) => sibling_append.charged_bytes += append.charged_bytes,
                None => admission.remove_stalled_bytes(append.charged_bytes),
            }
        }
    }

    /// Adds `frame_bytes` to `stalled_bytes` if `stalled_request_count` is nonzero, so that a
    /// blocked frame does not exhaust its `MemoryPool` for other connections. `frame_bytes` is the
    /// length of the complete frame, or 0 if there is none. Returns whether the frame is charged.
    #[inline]
    pub(crate) fn charge_blocked_frame(
        &mut self,
        admission: &mut AdmissionControl,
        frame_bytes: usize,
    ) -> bool {
        let blocked_bytes = if self.stalled_request_count > 0 { frame_bytes } else { 0 };
        if blocked_bytes != self.blocked_frame_bytes {
            admission.remove_stalled_bytes(std::mem::take(&mut self.blocked_frame_bytes));
            if admission.is_below_stalled_limit() {
                admission.add_stalled_bytes(blocked_bytes);
                self.blocked_frame_bytes = blocked_bytes;
            }
        }
        self.blocked_frame_bytes > 0
    }
}
