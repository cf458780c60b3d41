//! The Kafka API handlers, with frame validation and dispatch.
//!
//! `supported_apis` maps each API key to its versions, frame limit and handler. Produce and Fetch
//! have dedicated state machines. Every other handler sends typed internal requests through a
//! [`RequestContext`], and builds its response when they have all completed.

mod access;
mod authorization;
mod cluster;
mod configs;
mod coordinator;
mod errors;
mod fetch;
mod groups;
mod internal;
mod metadata;
mod offsets;
mod produce;
mod produce_pipeline;
mod records;
mod replicas;
mod request_context;
mod supported_apis;
mod topics;
mod transactions;
mod versions;

use std::time::Duration;

use bytes::Bytes;
use uringlog_io::{SendQueue, Socket};
use uringlog_wire::messages::ApiKey;
use uringlog_wire::{Header, ProtocolError};

pub(crate) use self::fetch::FetchSession;
use self::fetch::PendingFetch;
pub(crate) use self::produce::{
    decode_produce_request, handle_produce, validate_compressed_batches,
};
pub(crate) use self::produce_pipeline::ProducePipeline;
use self::request_context::{FanOutRequest, RequestContext};
use self::supported_apis::{Handler, PRODUCE_VERSIONS, find_api_spec};
use crate::context::{ClientSession, InternalResponse, ReactorContext, RequestId};
use crate::settings::Settings;

/// Validates a frame of `frame_length` bytes from its prefix `received_bytes`, so that an invalid frame
/// is rejected before it is buffered. Returns `None` until the request header has arrived.
#[inline(always)]
pub(crate) fn validate_frame_header(
    settings: &Settings,
    frame_length: usize,
    received_bytes: &[u8],
) -> Result<Option<Header>, ProtocolError> {
    // Inlined fast path for valid Produce requests, which are the most frequent frames.
    if received_bytes.len() >= Header::BYTES
        && frame_length <= settings.request_bytes_max
        && let Ok(header @ Header { api: ApiKey::Produce, version, .. }) =
            Header::parse(received_bytes)
        && PRODUCE_VERSIONS.contains(&version)
    {
        return Ok(Some(header));
    }
    validate_frame_header_slow_path(settings, frame_length, received_bytes)
}

fn validate_frame_header_slow_path(
    settings: &Settings,
    frame_length: usize,
    received_bytes: &[u8],
) -> Result<Option<Header>, ProtocolError> {
    let reject_frame = |reason: String| Err(ProtocolError(reason.into()));
    if frame_length > settings.request_bytes_max {
        return reject_frame(format!(
            "frame length {frame_length} exceeds socket.request.max.bytes={}; the peer may not be a \
             Kafka client, or may be using TLS on a plaintext listener",
            settings.request_bytes_max
        ));
    }
    if received_bytes.len() < Header::BYTES.min(frame_length) {
        return Ok(None);
    }
    let header @ Header { api: key, version, .. } = Header::parse(received_bytes)?;
    let api_spec = find_api_spec(key).ok_or_else(|| build_unsupported_api_error(key))?;
    // ApiVersions responds to an unsupported version with the list of supported versions.
    if !api_spec.versions.contains(&version) && key != ApiKey::ApiVersions {
        return reject_frame(format!(
            "{key:?} version {version} is not supported; the supported versions are {:?}",
            api_spec.versions
        ));
    }
    if frame_length > api_spec.frame_bytes_max {
        return reject_frame(format!(
            "{key:?} request of {frame_length} bytes exceeds that API's limit of {} bytes",
            api_spec.frame_bytes_max
        ));
    }
    Ok(Some(header))
}

/// An in-flight request of any API except Produce.
pub(crate) enum PendingRequest {
    Fetch(PendingFetch),
    FanOut(FanOutRequest),
}

/// Decodes `frame` and starts its handler. `header` must come from [`validate_frame_header`].
/// Produce requests go to [`handle_produce`] instead.
pub(crate) fn dispatch_api_request(
    context: &mut ReactorContext,
    socket: &Socket,
    session: &ClientSession,
    fetch_session: &mut FetchSession,
    request_id: RequestId,
    header: Header,
    frame: Bytes,
) -> Result<PendingRequest, ProtocolError> {
    let result = match find_api_spec(header.api).map(|api| api.handler) {
        Some(Handler::Fetch) => {
            PendingFetch::handle_fetch(context, session, fetch_session, request_id, header, &frame)
                .map(PendingRequest::Fetch)
        }
        Some(Handler::FanOut(start_request)) => {
            start_request(RequestContext::new(context, socket, session, request_id, header, frame))
                .map(PendingRequest::FanOut)
        }
        Some(Handler::Produce) | None => return Err(build_unsupported_api_error(header.api)),
    };
    result.map_err(|error| build_malformed_request_error(&header, &error))
}

fn build_unsupported_api_error(api_key: ApiKey) -> ProtocolError {
    ProtocolError(format!("API {api_key:?} is not supported").into())
}

fn build_malformed_request_error(header: &Header, error: &ProtocolError) -> ProtocolError {
    let Header { api, version, .. } = header;
    ProtocolError(format!("malformed {api:?} version {version} request: {error}").into())
}

impl PendingRequest {
    pub(crate) fn record_internal_response(
        &mut self,
        part_index: usize,
        response: InternalResponse,
    ) {
        if let Self::FanOut(fan_out_request) = self {
            fan_out_request.record_part_response(part_index, response)
        }
    }

    /// Returns the time at which the request times out. Returns `None` for a fetch, which schedules
    /// its own deadline.
    pub(crate) fn get_deadline(&self) -> Option<Duration> {
        if let Self::FanOut(fan_out_request) = self { fan_out_request.get_deadline() } else { None }
    }

    /// Completes the request if its deadline is at or before `now`. Returns the number of internal
    /// responses that are still outstanding and must be discarded when they arrive.
    pub(crate) fn apply_timeout(&mut self, now: Duration) -> usize {
        if let Self::FanOut(fan_out_request) = self {
            fan_out_request.apply_timeout(now)
        } else {
            0
        }
    }

    /// Writes the response to `send_queue` and returns `None` if the request is complete. Otherwise
    /// returns the request. If `should_skip_wait` is set, a fetch does not wait for `min_bytes`.
    pub(crate) fn poll_pending_request(
        self,
        context: &mut ReactorContext,
        fetch_session: &mut FetchSession,
        should_skip_wait: bool,
        send_queue: &mut SendQueue,
    ) -> Result<Option<Self>, ProtocolError> {
        Ok(match self {
            Self::Fetch(fetch) => fetch
                .poll_fetch(context, fetch_session, should_skip_wait, send_queue)
                .map(Self::Fetch),
            Self::FanOut(fan_out_request) => {
                fan_out_request.poll_fan_out_request(context, send_queue)?.map(Self::FanOut)
            }
        })
    }
}
