//! A FIFO queue of the appends that await acknowledgement. Responses are sent in request order.

use std::collections::VecDeque;

use crate::error::Error;
use crate::ids::Offset;
use crate::partition::context::ShardContext;
use crate::request::{AppendResult, RequestId, ShardResponse};

/// An append that is acknowledged once the log has reached `end_offset`.
pub(crate) struct AppendWaiter<T> {
    /// The id of the append request. `None` for a waiter that only forces a sync, and gets no
    /// response.
    request_id: Option<T>,
    base_offset: Offset,
    end_offset: Offset,
    append_time_ms: Option<i64>,
}

impl<T: RequestId> AppendWaiter<T> {
    pub(crate) fn for_batch(
        request_id: T,
        base_offset: Offset,
        end_offset: Offset,
        append_time_ms: Option<i64>,
    ) -> Self {
        Self { request_id: Some(request_id), base_offset, end_offset, append_time_ms }
    }

    /// Creates a waiter that is acknowledged like an empty batch at `end_offset`.
    pub(crate) fn for_sync(request_id: Option<T>, end_offset: Offset) -> Self {
        Self { request_id, base_offset: end_offset, end_offset, append_time_ms: None }
    }

    pub(crate) fn get_end_offset(&self) -> Offset {
        self.end_offset
    }

    pub(crate) fn send_acknowledgment(
        self,
        context: &mut ShardContext<T>,
        log_start_offset: Offset,
    ) {
        if let Self { request_id: Some(request_id), base_offset, append_time_ms, .. } = self {
            let result = AppendResult { base_offset, append_time_ms, log_start_offset };
            context.send_response(request_id, Ok(ShardResponse::Appended(result)));
        }
    }

    pub(super) fn send_error(self, context: &mut ShardContext<T>, error: &Error) {
        if let Some(request_id) = self.request_id {
            context.send_response(request_id, Err(error.clone()));
        }
    }
}

pub(super) struct WaiterQueue<T>(VecDeque<AppendWaiter<T>>);

impl<T: RequestId> WaiterQueue<T> {
    pub(super) fn new() -> Self {
        Self(VecDeque::new())
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get_first_end_offset(&self) -> Option<Offset> {
        self.0.front().map(|waiter| waiter.end_offset)
    }

    /// Returns whether the last waiter's end offset is at least `end_offset`.
    pub(super) fn covers_offset(&self, end_offset: Offset) -> bool {
        self.0.back().is_some_and(|waiter| waiter.end_offset >= end_offset)
    }

    #[inline]
    pub(super) fn push(&mut self, waiter: AppendWaiter<T>) {
        self.0.push_back(waiter);
    }

    /// Acknowledges the leading waiters that end at or before `acked_offset`. The waiter of a
    /// duplicate batch can have a lower offset than its predecessor, and still is acknowledged
    /// after that predecessor.
    pub(super) fn complete_waiters_up_to(
        &mut self,
        context: &mut ShardContext<T>,
        acked_offset: Offset,
        log_start_offset: Offset,
    ) {
        while let Some(waiter) = self.0.pop_front_if(|waiter| waiter.end_offset <= acked_offset) {
            waiter.send_acknowledgment(context, log_start_offset);
        }
    }

    pub(super) fn fail_waiters(&mut self, context: &mut ShardContext<T>, error: &Error) {
        self.0.drain(..).for_each(|waiter| waiter.send_error(context, error));
    }
}
