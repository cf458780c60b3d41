//! Admits and starts a connection's requests, and queues their responses.
//!
//! Produce requests are pipelined: the connection keeps reading while earlier ones are in flight, so that they can
//! share a write and a sync. Any other request is *exclusive*: it starts after all earlier responses are sent, and no
//! later request starts until it completes.

use std::time::Duration;

use bytes::BytesMut;
use uringlog_cluster::access::QuotaType;
use uringlog_wire::messages::ApiKey;
use uringlog_wire::{Header, ProtocolError};

use super::login::LoginAction;
use super::{Connection, ConnectionState};
use crate::api;
use crate::context::{
    MemoryPool, REQUEST_COST_BYTES, ReactorContext, RequestId, RequestValidation, Requester,
    TargetCores, ValidationPool,
};

/// The length of `send_queue`, in bytes, at which a connection stops starting Produce requests.
const UNSENT_BYTES_MAX: usize = 64 << 10;
/// An exclusive request whose frame has at least `CHARGED_FRAME_BYTES_MIN` bytes is charged `DECODED_SIZE_FACTOR`
/// times its frame length.
const CHARGED_FRAME_BYTES_MIN: usize = 8 << 10;
const DECODED_SIZE_FACTOR: usize = 8;

/// A Produce request whose batches a worker thread validates. No later request starts until then,
/// which preserves the order of appends.
pub(super) struct DeferredProduce {
    header: Header,
    throttle_time: Duration,
    pub(super) frame_length: usize,
    /// The worker's result, once it has arrived.
    pub(super) validation: Option<Box<RequestValidation>>,
}

impl Connection {
    /// Queues the responses that are ready and starts requests, until no further request can start.
    pub(super) fn process_requests(
        &mut self,
        context: &mut ReactorContext,
    ) -> Result<(), ProtocolError> {
        self.resume_deferred_produce(context)?;
        loop {
            self.produce_pipeline.flush_produce_responses(
                context,
                self.key,
                &mut self.send_queue,
            )?;
            self.abandoned_requests.release_completed_requests(&mut context.admission);
            self.poll_exclusive_request(context)?;
            if self.pending_request.is_none() {
                context
                    .admission
                    .remove_active_bytes(std::mem::take(&mut self.pending_request_bytes));
                if self.state == ConnectionState::Closed
                    || (self.send_start_time.is_none() && self.send_queue.is_empty())
                {
                    self.slow_client_monitor.release_open_files(&mut context.admission, self.key);
                }
            }
            let mut has_started_request = false;
            while self.state < ConnectionState::DrainingResponses
                && self.pending_request.is_none()
                && self.deferred_produce.is_none()
                && self.start_next_request(context)?
            {
                has_started_request = true;
            }
            if !has_started_request {
                return Ok(());
            }
        }
    }

    /// Polls `pending_request`, and clears it once its response is in `send_queue`.
    #[inline]
    fn poll_exclusive_request(
        &mut self,
        context: &mut ReactorContext,
    ) -> Result<(), ProtocolError> {
        let Some((request_id, mut pending_request)) = self.pending_request.take() else {
            return Ok(());
        };
        if let pending_response_count @ 1.. = pending_request.apply_timeout(context.now.monotonic) {
            self.abandoned_requests.add_request(
                &mut context.admission,
                request_id.sequence_number,
                pending_response_count,
                self.pending_request_bytes,
            );
        }
        let should_skip_wait = self.state != ConnectionState::Open
            || self.slow_client_monitor.holds_contended_memory(&context.admission);
        let incomplete_request = pending_request.poll_pending_request(
            context,
            &mut self.fetch_session,
            should_skip_wait,
            &mut self.send_queue,
        )?;
        let opened_file_count = std::mem::take(&mut context.opened_file_count);
        self.slow_client_monitor.add_open_files(
            &mut context.admission,
            self.key,
            opened_file_count,
        );
        if let Some(pending_request) = incomplete_request {
            if let Some(deadline) = pending_request.get_deadline() {
                self.schedule_wakeup(context, deadline);
            }
            self.pending_request = Some((request_id, pending_request));
            return Ok(());
        }
        context.router.add_slot_cost(self.placement.slot, self.send_queue.len());
        let latency = context.now.monotonic - self.pending_request_start_time;
        context.metrics.record_requests(self.pending_request_api, latency, 1);
        if self.pending_request_api == ApiKey::Fetch {
            // `PendingFetch` has already recorded the fetched bytes, so recording 0 bytes only
            // updates `throttle_deadline`.
            self.apply_quota(context, QuotaType::Fetch, 0);
            self.receive_deferral.record_fetch_response(context, self.key, &self.fetch_session);
        }
        Ok(())
    }

    /// Advances `login`, or starts the next request if its frame is complete and admitted. Returns
    /// whether `login` advanced or a request started.
    fn start_next_request(&mut self, context: &mut ReactorContext) -> Result<bool, ProtocolError> {
        if let Some(login) = &mut self.login {
            match login.poll_login(
                context,
                &self.stream,
                &mut self.frame_buffer,
                &mut self.send_queue,
            )? {
                LoginAction::Wait(retry_time) => {
                    if let Some(deadline) = retry_time {
                        self.schedule_wakeup(context, deadline);
                    }
                    return Ok(false);
                }
                LoginAction::Continue => return Ok(true),
                LoginAction::HandleApiVersions => {}
                LoginAction::Authenticated(user) => {
                    let is_stored_user = login.uses_stored_credential(context, &user);
                    self.session.set_authenticated_user(context, user, is_stored_user);
                    self.login = None;
                    if self.session.is_user_deleted {
                        return Err(ProtocolError("the user was deleted during the login".into()));
                    }
                }
            }
        }
        let Some((frame_length, received_bytes)) = self.frame_buffer.peek_frame() else {
            return Ok(false);
        };
        let Some(header) =
            api::validate_frame_header(&context.shared.settings, frame_length, received_bytes)?
        else {
            return Ok(false);
        };
        if received_bytes.len() < frame_length
            || !self.try_admit_request(context, &header, frame_length)
        {
            return Ok(false);
        }
        let Some(frame) = self.frame_buffer.take_frame() else { return Ok(false) };
        self.slow_client_monitor.release_frame(
            &mut context.admission,
            self.key,
            context.now.monotonic,
        );
        self.update_frame_reservation(context);
        context.router.target_cores = TargetCores::None;
        self.session.update_client_quotas(context, &frame);
        self.receive_deferral.record_request(header.api);
        if header.api == ApiKey::Produce {
            self.start_produce_request(context, header, frame)?;
        } else {
            self.start_exclusive_request(context, header, frame)?;
        }
        context.router.add_slot_cost(self.placement.slot, REQUEST_COST_BYTES + frame_length);
        self.placement.record_request(context, frame_length);
        Ok(true)
    }

    #[inline(always)]
    fn start_produce_request(
        &mut self,
        context: &mut ReactorContext,
        header: Header,
        frame: BytesMut,
    ) -> Result<(), ProtocolError> {
        let throttle_time = self.apply_quota(context, QuotaType::Produce, frame.len());
        context.metrics.produced_bytes += frame.len() as u64;
        api::decode_produce_request(context, &header, &frame)?;
        match api::validate_compressed_batches(context, &self.session.authorizer, frame) {
            Ok(validation) => self.append_batches(context, header, throttle_time, validation),
            Err(validation) => {
                let frame_length = validation.frame.len();
                context.admission.add_deferred_frame(frame_length);
                self.deferred_produce =
                    Some(DeferredProduce { header, throttle_time, frame_length, validation: None });
                ValidationPool::submit_validation(
                    &context.shared,
                    self.build_produce_id(context),
                    validation,
                );
            }
        }
        Ok(())
    }

    fn build_produce_id(&self, context: &ReactorContext) -> RequestId {
        RequestId::new(context.router.core, Requester::Produce, self.key)
    }

    #[inline(always)]
    fn append_batches(
        &mut self,
        context: &mut ReactorContext,
        header: Header,
        throttle_time: Duration,
        validation: RequestValidation,
    ) {
        let request_id = self.build_produce_id(context);
        api::handle_produce(
            context,
            &mut self.produce_pipeline,
            request_id,
            header,
            &self.session.authorizer,
            throttle_time,
            validation,
        );
    }

    /// Continues `deferred_produce` if its validation is complete. An aborted connection discards it.
    #[inline]
    fn resume_deferred_produce(
        &mut self,
        context: &mut ReactorContext,
    ) -> Result<(), ProtocolError> {
        let validated_request =
            self.deferred_produce.take_if(|request| request.validation.is_some());
        if let Some(request) = &validated_request {
            context.admission.remove_deferred_frame(request.frame_length);
        }
        if let Some(DeferredProduce { header, throttle_time, validation: Some(validation), .. }) =
            validated_request
            && self.state != ConnectionState::Closed
        {
            api::decode_produce_request(context, &header, &validation.frame)?;
            self.append_batches(context, header, throttle_time, *validation);
        }
        Ok(())
    }

    fn start_exclusive_request(
        &mut self,
        context: &mut ReactorContext,
        header: Header,
        frame: BytesMut,
    ) -> Result<(), ProtocolError> {
        // Fetch, JoinGroup and SyncGroup are long polls, so they are not charged to `active_bytes`.
        // `max.waiting.fetch.partitions` and the maximum member count of a group bound their memory
        // instead.
        let is_long_poll =
            matches!(header.api, ApiKey::Fetch | ApiKey::JoinGroup | ApiKey::SyncGroup);
        if frame.len() >= CHARGED_FRAME_BYTES_MIN && !is_long_poll {
            self.pending_request_bytes = DECODED_SIZE_FACTOR * frame.len();
            context.admission.add_active_bytes(self.pending_request_bytes);
        }
        let request_id = RequestId {
            sequence_number: context.next_sequence_number(),
            ..RequestId::new(context.router.core, Requester::PendingRequest, self.key)
        };
        let pending_request = api::dispatch_api_request(
            context,
            self.stream.socket(),
            &self.session,
            &mut self.fetch_session,
            request_id,
            header,
            frame.freeze(),
        )?;
        self.pending_request_api = header.api;
        self.pending_request_start_time = context.now.monotonic;
        self.pending_request = Some((request_id, pending_request));
        Ok(())
    }

    /// Returns whether the request with `header` and `frame_length` may start now, given
    /// `throttle_deadline`, the requests in flight and `context.admission`.
    fn try_admit_request(
        &mut self,
        context: &mut ReactorContext,
        header: &Header,
        frame_length: usize,
    ) -> bool {
        if context.now.monotonic < self.throttle_deadline && self.state == ConnectionState::Open {
            self.schedule_wakeup(context, self.throttle_deadline);
            return false;
        }
        if self.placement.is_draining {
            return false;
        }
        if header.api != ApiKey::Produce {
            if !self.produce_pipeline.is_empty()
                || self.abandoned_requests.is_full()
                || self.send_start_time.is_some()
                || !self.send_queue.is_empty()
            {
                return false;
            }
            let is_small_frame = frame_length < CHARGED_FRAME_BYTES_MIN;
            let has_capacity = (is_small_frame || context.admission.can_start_request())
                && ((is_small_frame && header.api == ApiKey::Fetch)
                    || !context.admission.is_exhausted(MemoryPool::Responses));
            return self.admit_or_enqueue_memory_waiter(context, has_capacity);
        }
        if self.produce_pipeline.is_full(&context.admission)
            || self.send_queue.len() >= UNSENT_BYTES_MAX
        {
            return false;
        }
        let has_capacity = context.admission.can_start_request();
        self.admit_or_enqueue_memory_waiter(context, has_capacity)
    }

    /// Records `byte_count` against the client's quota of `quota_type`, if any. Sets `throttle_deadline`
    /// and returns the throttle time.
    #[inline(always)]
    fn apply_quota(
        &mut self,
        context: &mut ReactorContext,
        quota_type: QuotaType,
        byte_count: usize,
    ) -> Duration {
        let Some(rate_limiter) = self.session.get_rate_limiter(quota_type) else {
            return Duration::ZERO;
        };
        let throttle_time = rate_limiter.record_bytes(byte_count);
        self.throttle_deadline = context.now.monotonic + throttle_time;
        context.metrics.throttle_time += throttle_time;
        throttle_time
    }

    /// Schedules a timer for `deadline`, capped at the next whole second so that a closed connection leaves no
    /// long-lived timer.
    pub(super) fn schedule_wakeup(&self, context: &mut ReactorContext, deadline: Duration) {
        context.deadlines.insert((
            deadline.min(Duration::from_secs(context.now.monotonic.as_secs() + 1)),
            self.key,
        ));
    }
}
