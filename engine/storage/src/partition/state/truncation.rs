//! A truncation request, and the requests that are deferred until it has ended.

use crate::error::Error;
use crate::ids::Offset;
use crate::partition::context::ShardContext;
use crate::request::{RequestId, ShardRequest, ShardResponse};

pub(crate) struct PendingTruncation<T> {
    request_id: T,
    /// The first offset to remove.
    offset: Offset,
    deferred_requests: Vec<(T, ShardRequest)>,
}

impl<T: RequestId> PendingTruncation<T> {
    pub(crate) fn new(request_id: T, offset: Offset) -> Self {
        Self { request_id, offset, deferred_requests: Vec::new() }
    }

    pub(crate) fn get_offset(&self) -> Offset {
        self.offset
    }

    pub(crate) fn defer_request(&mut self, request_id: T, request: ShardRequest) {
        self.deferred_requests.push((request_id, request));
    }

    pub(crate) fn cancel_deferred_request(&mut self, request_id: T) {
        self.deferred_requests.retain(|(deferred_id, _)| *deferred_id != request_id);
    }

    /// Responds to the truncation request with `result`, and returns the deferred requests in
    /// order.
    pub(crate) fn send_response(
        self,
        context: &mut ShardContext<T>,
        result: Result<(), Error>,
    ) -> Vec<(T, ShardRequest)> {
        context.send_response(self.request_id, result.map(|()| ShardResponse::Completed));
        self.deferred_requests
    }
}
