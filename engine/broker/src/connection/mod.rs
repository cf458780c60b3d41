//! A client connection: receives request frames, and sends the responses in request order.
//!
//! I/O completions and internal responses only update a connection's state.
//! [`Connection::serve_connection`] then starts requests and submits I/O. At most one receive and
//! one send are in flight. A connection is removed only when no operation or request in flight
//! refers to its key, so that a reused key never gets another connection's completion.

mod abandoned;
mod login;
mod migration;
mod receive_deferral;
mod requests;
mod slow_client;

use std::fmt::Display;
use std::io;
use std::time::Duration;

use uringlog_io::{Op, OpOutput, SendQueue};
use uringlog_wire::messages::ApiKey;
use uringlog_wire::{FrameBuffer, Stream};

use self::abandoned::AbandonedRequests;
use self::login::LoginStateMachine;
use self::migration::ConnectionPlacement;
use self::receive_deferral::ReceiveDeferral;
use self::requests::DeferredProduce;
pub(crate) use self::slow_client::STALL_TIMEOUT;
use self::slow_client::{ClientWaitState, SlowClientMonitor};
use crate::api::{FetchSession, PendingRequest, ProducePipeline};
use crate::context::{
    ClientSession, CompletionSource, ConnectionHandoff, InternalResponse, ReactorContext,
    RequestId, Requester,
};
use crate::log_throttle::{self, LogCategory};

/// The polling interval in `ConnectionState::Lingering`, which lasts at most `LINGER_TIMEOUT`.
const LINGER_INTERVAL: Duration = Duration::from_millis(10);
const LINGER_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum ConnectionState {
    Open,
    /// The connection serves the complete frames that it has already received, then closes.
    DrainingRequests,
    /// The connection sends the responses to the requests that have already started, then closes.
    DrainingResponses,
    /// All responses are sent, and input is discarded until the contained deadline. Closing a
    /// socket with unread bytes would reset the connection and discard unacknowledged response
    /// bytes.
    Lingering(Duration),
    /// The socket is shut down. The connection is removed once `is_quiescent` returns true.
    Closed,
}

pub(crate) struct Connection {
    key: u32,
    stream: Stream,
    session: ClientSession,
    /// The TLS and SASL login state. `None` once the client is authenticated.
    login: Option<Box<LoginStateMachine>>,
    /// The time at which quota throttling ends. In `ConnectionState::Open`, no request starts
    /// before `throttle_deadline`.
    throttle_deadline: Duration,
    state: ConnectionState,
    frame_buffer: FrameBuffer,
    slow_client_monitor: SlowClientMonitor,
    placement: ConnectionPlacement,
    fetch_session: Box<FetchSession>,
    receive_deferral: ReceiveDeferral,
    produce_pipeline: ProducePipeline,
    /// The in-flight request of an API other than Produce. No other request starts until it
    /// completes.
    pending_request: Option<(RequestId, PendingRequest)>,
    pending_request_api: ApiKey,
    pending_request_start_time: Duration,
    /// The number of bytes added to `AdmissionControl::active_bytes` for `pending_request`.
    pending_request_bytes: usize,
    abandoned_requests: AbandonedRequests,
    deferred_produce: Option<DeferredProduce>,
    send_queue: SendQueue,
    is_receiving: bool,
    /// The submission time of the in-flight send. `None` if no send is in flight.
    send_start_time: Option<Duration>,
    /// The time at which a receive or send was last submitted or completed.
    last_activity_time: Duration,
    /// Whether `key` is in `ClientConnections::scheduled_keys`.
    pub(crate) is_scheduled: bool,
    /// Whether `key` is in `AdmissionControl::memory_waiters`.
    is_waiting_for_memory: bool,
}

impl Connection {
    pub(crate) fn new(context: &mut ReactorContext, key: u32, handoff: ConnectionHandoff) -> Self {
        let ConnectionHandoff {
            stream,
            frame_buffer,
            session,
            slot,
            fetch_session,
            is_newly_accepted,
        } = handoff;
        let fetch_session = fetch_session
            .map(|session| session.downcast().expect("`into_handoff` passes a FetchSession"));
        let login = is_newly_accepted
            .then(|| LoginStateMachine::new(context, session.listener_index))
            .flatten();
        context.deadlines.extend(login.iter().map(|login| (login.deadline, key)));
        Self {
            key,
            stream,
            session,
            login,
            throttle_deadline: Duration::ZERO,
            pending_request_api: ApiKey::ApiVersions,
            pending_request_start_time: Duration::ZERO,
            state: ConnectionState::Open,
            frame_buffer,
            slow_client_monitor: SlowClientMonitor::default(),
            placement: ConnectionPlacement::new(slot),
            fetch_session: fetch_session.unwrap_or_default(),
            receive_deferral: ReceiveDeferral::default(),
            pending_request_bytes: 0,
            abandoned_requests: AbandonedRequests::default(),
            deferred_produce: None,
            produce_pipeline: ProducePipeline::default(),
            pending_request: None,
            send_queue: SendQueue::default(),
            is_receiving: false,
            send_start_time: None,
            last_activity_time: context.now.monotonic,
            is_scheduled: false,
            is_waiting_for_memory: false,
        }
    }

    pub(crate) fn handle_receive_completion(
        &mut self,
        context: &mut ReactorContext,
        result: io::Result<OpOutput>,
    ) {
        self.is_receiving = false;
        self.last_activity_time = context.now.monotonic;
        match result {
            Ok(OpOutput::Bytes(bytes)) => {
                if let Err(error) = self.stream.complete_receive(&mut self.frame_buffer, bytes) {
                    self.close_with_error(context, &format_args!("TLS failed: {error}"));
                } else if self.stream.has_peer_closed() {
                    self.stop_reading();
                }
            }
            Err(error)
                if error.kind() == io::ErrorKind::UnexpectedEof
                    && self.state <= ConnectionState::DrainingResponses =>
            {
                self.stop_reading()
            }
            _ => self.abort(),
        }
    }

    pub(crate) fn handle_send_completion(
        &mut self,
        context: &mut ReactorContext,
        result: io::Result<OpOutput>,
    ) {
        self.send_start_time = None;
        self.last_activity_time = context.now.monotonic;
        let is_open = self.state != ConnectionState::Closed;
        match result
            .and_then(|output| if is_open { self.stream.continue_send(output) } else { Ok(None) })
            .transpose()
        {
            Some(next_op) => self.submit_send(context, next_op),
            None => {
                self.slow_client_monitor.update_response_bytes(&mut context.admission, self.key, 0)
            }
        }
    }

    fn submit_send(&mut self, context: &mut ReactorContext, send_op: io::Result<Op>) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        match send_op {
            Ok(op) => {
                self.send_start_time = Some(context.now.monotonic);
                self.last_activity_time = context.now.monotonic;
                context.io.submit(CompletionSource::Send.encode_token(self.key), op);
            }
            Err(error) => {
                if self.state != ConnectionState::Closed
                    && !matches!(error.kind(), BrokenPipe | ConnectionReset)
                {
                    self.log_close_reason(&error);
                }
                self.slow_client_monitor.update_response_bytes(&mut context.admission, self.key, 0);
                self.abort();
            }
        }
    }

    /// Passes `response` to the produce pipeline, the fetch session or the pending request that `request_id` identifies.
    pub(crate) fn route_internal_response(
        &mut self,
        request_id: RequestId,
        response: InternalResponse,
    ) {
        match (&mut self.pending_request, response) {
            (_, InternalResponse::Validation(validation)) => {
                let request = self
                    .deferred_produce
                    .as_mut()
                    .expect("a validation belongs to `deferred_produce`");
                request.validation = Some(validation);
            }
            (_, response) if request_id.requester == Requester::Produce => {
                self.produce_pipeline.complete_append(request_id, response)
            }
            (_, response) if request_id.requester == Requester::Fetch => {
                self.fetch_session.handle_read_response(request_id, response)
            }
            (Some((pending_request_id, pending_request)), response)
                if pending_request_id.sequence_number == request_id.sequence_number =>
            {
                pending_request.record_internal_response(request_id.part_index as usize, response);
            }
            // `response` belongs to a timed-out request.
            _ => self.abandoned_requests.record_completion(request_id.sequence_number),
        }
    }

    /// Enters `ConnectionState::DrainingRequests`, which responds to the requests already received
    /// and then closes.
    pub(crate) fn stop_reading(&mut self) {
        self.state = self.state.max(ConnectionState::DrainingRequests);
    }

    /// Enters `ConnectionState::Closed`, and shuts down the socket without sending pending
    /// responses.
    pub(crate) fn abort(&mut self) {
        if std::mem::replace(&mut self.state, ConnectionState::Closed) != ConnectionState::Closed {
            self.stream.socket().shutdown();
        }
    }

    fn log_close_reason(&self, reason: &dyn Display) {
        if log_throttle::try_acquire_log_permit(LogCategory::ConnectionClosed) {
            let peer = self
                .stream
                .socket()
                .peer_address()
                .map_or(self.session.client_ip.to_string(), |peer| {
                    uringlog_wire::Address::from(peer).to_string()
                });
            tracing::warn!(%peer, "closing a connection: {reason}");
        }
    }

    /// Logs the client error `reason`, and closes after responding to the requests that have already started.
    fn close_with_error(&mut self, context: &mut ReactorContext, reason: &dyn Display) {
        if self.state < ConnectionState::DrainingResponses {
            context.metrics.failed_login_count += u64::from(self.login.is_some());
            self.log_close_reason(reason);
            self.state = ConnectionState::DrainingResponses;
        }
    }

    #[cold]
    fn close_for_deleted_user(&mut self, context: &mut ReactorContext) {
        self.close_with_error(context, &"the authenticated user has been deleted");
        // An AlterUserScramCredentials request that deletes its own user still gets a response.
        if self.pending_request.is_none()
            || self.pending_request_api != ApiKey::AlterUserScramCredentials
        {
            self.abort();
        }
    }

    /// Closes the connection if it has been idle for `connections.max.idle.ms`, or if
    /// `slow_client_monitor` reports an eviction reason.
    pub(crate) fn close_idle_or_slow_connection(&mut self, context: &ReactorContext) {
        let now = context.now.monotonic;
        // `refresh_authorization` drops the reference of an idle connection to a superseded
        // `AclIndex`.
        self.session.refresh_authorization(context);
        let has_pending_work = self.has_pending_requests() || self.is_waiting_for_memory;
        if (!has_pending_work || self.send_start_time.is_some())
            && now - self.last_activity_time >= context.shared.settings.idle_timeout
        {
            self.abort();
        } else if self.state != ConnectionState::Closed
            && let Some(reason) = self.slow_client_monitor.get_eviction_reason(
                context,
                ClientWaitState {
                    is_awaiting_request: self.is_receiving || now < self.throttle_deadline,
                    send_start_time: self.send_start_time,
                },
            )
        {
            self.log_close_reason(&reason);
            self.abort();
        }
    }

    /// Clears `is_waiting_for_memory` after the connection is removed from
    /// `AdmissionControl::memory_waiters`, and restarts the frame's progress timer at `now`.
    pub(crate) fn end_memory_wait(&mut self, now: Duration) {
        self.is_waiting_for_memory = false;
        self.slow_client_monitor.reset_progress_timer(now);
    }

    fn has_pending_requests(&self) -> bool {
        self.pending_request.is_some()
            || self.deferred_produce.is_some()
            || !self.produce_pipeline.is_empty()
    }

    /// Returns whether no I/O operation or internal request in flight refers to `key`.
    fn is_quiescent(&self) -> bool {
        !self.is_receiving
            && self.send_start_time.is_none()
            && !self.has_pending_requests()
            && !self.produce_pipeline.has_timed_out_appends()
            && self.abandoned_requests.is_empty()
    }

    pub(crate) fn can_be_removed(&self) -> bool {
        self.state == ConnectionState::Closed && self.is_quiescent()
    }

    /// Cancels the waiting reads of a connection that is being removed.
    pub(crate) fn close_fetch_session(&mut self, context: &mut ReactorContext) {
        self.fetch_session.close_session(context);
    }

    pub(crate) fn evict_idle_fetch_session(&mut self, context: &mut ReactorContext) {
        self.fetch_session.evict_if_idle(context);
    }

    /// Starts the admitted requests, sends the completed responses, submits the next receive, and
    /// advances `state` toward `ConnectionState::Closed` if the connection is closing.
    pub(crate) fn serve_connection(&mut self, context: &mut ReactorContext) {
        if !self.is_receiving {
            self.update_frame_reservation(context);
        }
        if self.login.as_ref().is_some_and(|login| context.now.monotonic >= login.deadline) {
            let timeout_ms = context.shared.settings.login_timeout.as_millis();
            self.close_with_error(
                context,
                &format_args!("client did not authenticate within connection.authentication.timeout.ms={timeout_ms}"),
            );
            self.abort();
        }
        self.update_drain_state(context);
        self.session.refresh_authorization(context);
        if self.session.is_user_deleted && self.state < ConnectionState::DrainingResponses {
            self.close_for_deleted_user(context);
        }
        while let Err(error) = self.process_requests(context) {
            self.close_with_error(context, &error);
        }
        if self.state >= ConnectionState::DrainingResponses {
            self.frame_buffer = FrameBuffer::default();
        }
        if !self.is_receiving || self.state >= ConnectionState::DrainingResponses {
            self.update_frame_reservation(context);
        }
        let has_complete_frame = self
            .frame_buffer
            .peek_frame()
            .is_some_and(|(frame_length, received_bytes)| received_bytes.len() == frame_length);
        match self.state {
            ConnectionState::Closed => self.send_queue = SendQueue::default(),
            ConnectionState::Open => {
                self.flush_send_queue(context);
                if !has_complete_frame
                    && !self.placement.is_draining
                    && self.deferred_produce.is_none()
                    && !self.receive_deferral.poll_deferral(context, self.key, &self.fetch_session)
                {
                    self.submit_receive(context);
                }
            }
            ConnectionState::Lingering(deadline) => self.poll_lingering_close(context, deadline),
            _ if !self.has_pending_requests()
                && !has_complete_frame
                && self.send_start_time.is_none()
                && self.send_queue.is_empty() =>
            {
                self.stream.send_close_notify();
                if self.stream.has_pending_tls_output() {
                    return self.flush_send_queue(context);
                }
                self.stream.socket().shutdown_write();
                self.state = ConnectionState::Lingering(context.now.monotonic + LINGER_TIMEOUT);
                self.serve_connection(context);
            }
            _ => self.flush_send_queue(context),
        }
    }

    fn poll_lingering_close(&mut self, context: &mut ReactorContext, deadline: Duration) {
        let now = context.now.monotonic;
        if now >= deadline
            || (now >= self.last_activity_time + LINGER_INTERVAL
                && self.stream.socket().is_send_queue_empty())
        {
            return self.abort();
        }
        self.submit_receive(context);
        // Rounds up to a multiple of `LINGER_INTERVAL`, so that repeated calls schedule a single timer.
        let tick_count = now.as_millis() / LINGER_INTERVAL.as_millis() + 1;
        let next_check_time =
            Duration::from_millis((tick_count * LINGER_INTERVAL.as_millis()) as u64);
        context.deadlines.insert((next_check_time, self.key));
    }

    fn update_frame_reservation(&mut self, context: &mut ReactorContext) {
        let (received_bytes, frame_length) =
            self.frame_buffer.get_large_frame_progress().unwrap_or_default();
        let complete_frame_bytes = if received_bytes == frame_length { frame_length } else { 0 };
        let is_frame_blocked = self
            .produce_pipeline
            .charge_blocked_frame(&mut context.admission, complete_frame_bytes);
        // If `is_frame_blocked`, the frame counts toward `stalled_bytes` instead of a `MemoryPool`.
        let deferred_bytes =
            self.deferred_produce.as_ref().map_or(0, |request| request.frame_length);
        let reserved_bytes = deferred_bytes + if is_frame_blocked { 0 } else { received_bytes };
        self.slow_client_monitor.update_frame_bytes(
            &mut context.admission,
            self.key,
            context.now.monotonic,
            reserved_bytes,
            frame_length.max(deferred_bytes),
        );
    }

    /// Returns `has_capacity`. If `has_capacity` is false, adds the connection to
    /// `AdmissionControl::memory_waiters`.
    fn admit_or_enqueue_memory_waiter(
        &mut self,
        context: &mut ReactorContext,
        has_capacity: bool,
    ) -> bool {
        if !has_capacity && !std::mem::replace(&mut self.is_waiting_for_memory, true) {
            context.admission.enqueue_memory_waiter(self.key);
        }
        has_capacity
    }

    fn flush_send_queue(&mut self, context: &mut ReactorContext) {
        if self.send_start_time.is_none()
            && (!self.send_queue.is_empty() || self.stream.has_pending_tls_output())
        {
            self.slow_client_monitor.update_response_bytes(
                &mut context.admission,
                self.key,
                self.stream.estimate_memory_bytes(&self.send_queue),
            );
            let send_op = self.stream.prepare_send(std::mem::take(&mut self.send_queue));
            self.submit_send(context, send_op);
            if self.state == ConnectionState::Closed {
                // Schedules an immediate timer to remove the closed connection, which may have no
                // I/O completion pending.
                context.deadlines.insert((context.now.monotonic, self.key));
            }
        }
    }

    fn submit_receive(&mut self, context: &mut ReactorContext) {
        if self.is_receiving {
            return;
        } else if context.now.monotonic < self.throttle_deadline
            && self.state == ConnectionState::Open
        {
            // Until `throttle_deadline`, the client's requests remain in the socket receive buffer,
            // which does not count toward `budget_bytes`.
            return self.schedule_wakeup(context, self.throttle_deadline);
        }
        let has_capacity = context
            .admission
            .try_admit_receive(self.key, self.slow_client_monitor.frame_reservation);
        if self.admit_or_enqueue_memory_waiter(context, has_capacity) {
            self.is_receiving = true;
            self.last_activity_time = context.now.monotonic;
            let read_limit_bytes = if self.login.is_some() {
                login::FRAME_BYTES_MAX
            } else {
                context.admission.get_read_limit()
            };
            let receive_op = self.stream.prepare_receive(&mut self.frame_buffer, read_limit_bytes);
            context.io.submit(CompletionSource::Receive.encode_token(self.key), receive_op);
        }
    }
}
