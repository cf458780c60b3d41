//! Typed requests from a handler to shards, coordinators and the controller.
//!
//! Reactors exchange untyped enums, such as `ShardRequest` and [`InternalResponse`]. Each request kind
//! has one constructor in a submodule, which pairs the request variant with its response variant and
//! returns a [`TypedRequest`]. Sending it returns a [`ResponseHandle`], which yields that request's
//! response exactly once. Only this module can construct either type, so a handler cannot read another
//! request's response or expect the wrong variant. If a constructor's pairing is wrong, the client
//! gets UNKNOWN_SERVER_ERROR.

/// Builds a [`TypedRequest`] for `$message`. `$decode` converts the [`InternalResponse`] to the
/// destination's response enum, which must match `$pattern`.
macro_rules! pair_with_response {
    ($message:expr, $decode:ident, $pattern:pat => $output:expr) => {
        super::TypedRequest {
            message: $message,
            decode: |response| match $decode(response)? {
                $pattern => Ok($output),
                unexpected => Err(super::reject_response(stringify!($pattern), &unexpected)),
            },
        }
    };
}

pub(super) mod commands;
pub(super) mod coordinator;
pub(super) mod shard;

use std::fmt::Debug;
use std::time::Duration;

use uringlog_cluster::admin::ApiError;
use uringlog_wire::ResponseError;

use super::errors::report_unexpected_response;
use crate::context::InternalResponse;

type ResponseDecoder<T> = fn(InternalResponse) -> Result<T, ApiError>;

/// An unsent message of type `M` whose successful response has type `T`.
pub(super) struct TypedRequest<M, T> {
    message: M,
    decode: ResponseDecoder<T>,
}

impl<M, T> TypedRequest<M, T> {
    pub(super) fn message(&self) -> &M {
        &self.message
    }
}

/// The handle with which [`InternalResponses::take`] returns the response to one [`TypedRequest`].
#[must_use = "the result of the request is available only through its handle"]
pub(super) struct ResponseHandle<T>(HandleState<T>);

enum HandleState<T> {
    Sent { part_index: u32, decode: ResponseDecoder<T> },
    Rejected(ApiError),
}

impl<T> ResponseHandle<T> {
    /// Returns a handle that yields `error`, for a request that is rejected without being sent.
    pub(super) fn from_error(error: impl Into<ApiError>) -> Self {
        Self(HandleState::Rejected(error.into()))
    }
}

/// A registered [`TypedRequest`]. The caller must send `message` with `part_index` in its request id.
pub(super) struct RegisteredRequest<M, T> {
    pub(super) part_index: u32,
    pub(super) message: M,
    pub(super) handle: ResponseHandle<T>,
}

/// The responses to the internal requests of one client request.
#[derive(Default)]
pub(super) struct InternalResponses {
    /// The responses, indexed by `RequestId::part_index`. A slot is `None` until its response
    /// arrives.
    response_slots: Vec<Option<InternalResponse>>,
    pending_request_count: usize,
    /// The timeout that was passed to `expire_pending_requests`. `None` if the request has not timed out.
    expired_timeout: Option<Duration>,
}

impl InternalResponses {
    /// Allocates a slot for the response to `request`.
    pub(super) fn register_request<M, T>(
        &mut self,
        request: TypedRequest<M, T>,
    ) -> RegisteredRequest<M, T> {
        let TypedRequest { message, decode } = request;
        let part_index = self.response_slots.len() as u32;
        self.response_slots.push(None);
        self.pending_request_count += 1;
        let handle = ResponseHandle(HandleState::Sent { part_index, decode });
        RegisteredRequest { part_index, message, handle }
    }

    pub(super) fn record_response(&mut self, part_index: usize, response: InternalResponse) {
        self.response_slots[part_index] = Some(response);
        self.pending_request_count -= 1;
    }

    pub(super) fn is_complete(&self) -> bool {
        self.pending_request_count == 0
    }

    /// Fails every pending request with REQUEST_TIMED_OUT, and returns the previous
    /// `pending_request_count`.
    pub(super) fn expire_pending_requests(&mut self, timeout: Duration) -> usize {
        self.expired_timeout = Some(timeout);
        std::mem::take(&mut self.pending_request_count)
    }

    /// Returns the result of the request that `handle` refers to.
    pub(super) fn take<T>(&mut self, handle: ResponseHandle<T>) -> Result<T, ApiError> {
        let (part_index, decode) = match handle.0 {
            HandleState::Sent { part_index, decode } => (part_index, decode),
            HandleState::Rejected(error) => return Err(error),
        };
        let response = self.response_slots.get_mut(part_index as usize).and_then(Option::take);
        match (response, self.expired_timeout) {
            (Some(response), _) => decode(response),
            (None, Some(timeout)) => Err(ApiError::new(
                ResponseError::RequestTimedOut,
                format_args!(
                    "the operation did not complete within timeout_ms={}, and may still complete",
                    timeout.as_millis()
                ),
            )),
            (None, None) => Err(reject_response("a response", &"an empty slot")),
        }
    }

    /// Returns the result of the request that `handle` refers to, with any error reduced to its
    /// code.
    pub(super) fn take_with_error_code<T>(
        &mut self,
        handle: ResponseHandle<T>,
    ) -> Result<T, ResponseError> {
        self.take(handle).map_err(|error| error.code)
    }
}

/// Logs that a request got `actual` instead of `expected`, and returns the error for the client.
#[cold]
fn reject_response(expected: &str, actual: &dyn Debug) -> ApiError {
    ApiError::new(
        report_unexpected_response(expected, actual),
        format_args!("internal error: expected {expected}; see the broker's log"),
    )
}

#[cfg(test)]
mod tests {
    use uringlog_cluster::CoordinatorResponse;
    use uringlog_storage::raw::ShardResponse;

    use super::*;

    fn register_size_request(responses: &mut InternalResponses) -> ResponseHandle<u64> {
        responses.register_request(shard::get_partition_size()).handle
    }

    fn build_size_response(size_bytes: u64) -> InternalResponse {
        InternalResponse::Shard(Ok(ShardResponse::Size(size_bytes)))
    }

    #[test]
    fn handle_yields_its_own_response_in_any_order() {
        let mut responses = InternalResponses::default();
        let first_handle = register_size_request(&mut responses);
        let second_handle = register_size_request(&mut responses);
        responses.record_response(1, build_size_response(20));
        assert!(!responses.is_complete());
        responses.record_response(0, build_size_response(10));
        assert!(responses.is_complete());
        assert_eq!(responses.take_with_error_code(second_handle), Ok(20));
        assert_eq!(responses.take_with_error_code(first_handle), Ok(10));
    }

    #[test]
    fn mismatched_response_becomes_unknown_server_error() {
        for response in [
            InternalResponse::Shard(Ok(ShardResponse::Completed)),
            InternalResponse::Coordinator(CoordinatorResponse::MarkerWritten),
        ] {
            let mut responses = InternalResponses::default();
            let handle = register_size_request(&mut responses);
            responses.record_response(0, response);
            assert_eq!(
                responses.take_with_error_code(handle),
                Err(ResponseError::UnknownServerError)
            );
        }
    }

    #[test]
    fn timeout_fails_only_pending_requests() {
        let mut responses = InternalResponses::default();
        let completed_handle = register_size_request(&mut responses);
        let pending_handle = register_size_request(&mut responses);
        let rejected_handle = ResponseHandle::<u64>::from_error(ResponseError::InvalidRequest);
        responses.record_response(0, build_size_response(10));
        assert_eq!(responses.expire_pending_requests(Duration::from_millis(50)), 1);
        assert!(responses.is_complete());
        assert_eq!(responses.take_with_error_code(completed_handle), Ok(10));
        assert_eq!(
            responses.take_with_error_code(pending_handle),
            Err(ResponseError::RequestTimedOut)
        );
        assert_eq!(
            responses.take_with_error_code(rejected_handle),
            Err(ResponseError::InvalidRequest)
        );
    }
}
