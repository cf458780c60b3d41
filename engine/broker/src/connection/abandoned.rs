//! A connection's non-Produce requests that timed out while the controller or a shard is still
//! executing their internal requests. Each request's `charged_bytes` count toward `stalled_bytes`
//! until its `pending_response_count` is 0.

use crate::context::AdmissionControl;

/// The number of abandoned requests at which a connection starts only Produce requests, so that a
/// client cannot queue unbounded internal requests with a `timeout_ms` such as 1.
const ABANDONED_REQUEST_COUNT_MAX: usize = 16;
/// The estimated memory usage of one pending internal request, in bytes.
const INTERNAL_REQUEST_BYTES: usize = 256;

struct AbandonedRequest {
    sequence_number: u32,
    pending_response_count: usize,
    charged_bytes: usize,
}

#[derive(Default)]
pub(super) struct AbandonedRequests(Vec<AbandonedRequest>);

impl AbandonedRequests {
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn is_full(&self) -> bool {
        self.0.len() >= ABANDONED_REQUEST_COUNT_MAX
    }

    pub(super) fn add_request(
        &mut self,
        admission: &mut AdmissionControl,
        sequence_number: u32,
        pending_response_count: usize,
        request_bytes: usize,
    ) {
        let charged_bytes = request_bytes.max(pending_response_count * INTERNAL_REQUEST_BYTES);
        admission.add_stalled_bytes(charged_bytes);
        self.0.push(AbandonedRequest { sequence_number, pending_response_count, charged_bytes });
    }

    pub(super) fn record_completion(&mut self, sequence_number: u32) {
        if let Some(request) =
            self.0.iter_mut().find(|request| request.sequence_number == sequence_number)
        {
            request.pending_response_count -= 1;
        }
    }

    /// Removes the requests whose `pending_response_count` is 0, and releases their `charged_bytes`.
    #[inline]
    pub(super) fn release_completed_requests(&mut self, admission: &mut AdmissionControl) {
        for request in self.0.extract_if(.., |request| request.pending_response_count == 0) {
            admission.remove_stalled_bytes(request.charged_bytes);
        }
    }
}
