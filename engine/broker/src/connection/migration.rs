//! Moves a connection to the reactor that owns its hash slot.
//!
//! A connection migrates between requests. If requests are in flight, it first *drains*: it starts
//! no request until they have completed.
//!
//! A connection whose small requests all target one other reactor adopts a slot of that reactor,
//! because each request costs two cross-thread wakeups, which dominate its latency. Large requests
//! do not cause this: they benefit from running validation and storage on separate cores.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::{Connection, ConnectionState};
use crate::context::{ConnectionHandoff, ReactorContext, TargetCores};
use crate::metadata::HashSlot;

const CONSECUTIVE_REQUESTS_MIN: u32 = 32;
const AFFINITY_FRAME_BYTES_MAX: usize = 8 << 10;
/// A connection adopts a slot only if the connection count of the slot's reactor is below the
/// current reactor's count plus `CONNECTION_IMBALANCE_MAX`.
const CONNECTION_IMBALANCE_MAX: usize = 3;
/// The time after which a connection stops draining, because a request in flight is stalled.
const DRAIN_TIMEOUT: Duration = Duration::from_millis(100);
/// The time from the start of a drain that timed out until the next drain.
const DRAIN_RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub(super) struct ConnectionPlacement {
    pub(super) slot: HashSlot,
    /// The only core that the last `consecutive_request_count` requests targeted.
    target_core: usize,
    consecutive_request_count: u32,
    drain_start_time: Option<Duration>,
    /// Whether the connection must start no request and submit no receive.
    pub(super) is_draining: bool,
}

impl ConnectionPlacement {
    pub(super) fn new(slot: HashSlot) -> Self {
        Self {
            slot,
            target_core: 0,
            consecutive_request_count: 0,
            drain_start_time: None,
            is_draining: false,
        }
    }

    /// Records the `target_cores` of the request of `frame_length` bytes that has just started.
    #[inline]
    pub(super) fn record_request(&mut self, context: &ReactorContext, frame_length: usize) {
        match context.router.target_cores {
            TargetCores::None => {}
            TargetCores::Single(core, slot)
                if core != context.router.core && frame_length <= AFFINITY_FRAME_BYTES_MAX =>
            {
                if std::mem::replace(&mut self.target_core, core) != core {
                    self.consecutive_request_count = 0;
                }
                self.consecutive_request_count = self.consecutive_request_count.saturating_add(1);
                let get_connection_count =
                    |core: usize| context.shared.connection_counts[core].load(Ordering::Relaxed);
                if self.consecutive_request_count >= CONSECUTIVE_REQUESTS_MIN
                    && get_connection_count(core)
                        < get_connection_count(context.router.core) + CONNECTION_IMBALANCE_MAX
                {
                    self.slot = slot;
                }
            }
            _ => self.consecutive_request_count = 0,
        }
    }
}

impl Connection {
    /// Returns the owner of the connection's slot, if that is another reactor and no receive is in
    /// flight.
    #[inline]
    fn get_remote_owner(&self, context: &ReactorContext) -> Option<usize> {
        let owner = context.router.get_slot_owner(self.placement.slot);
        let can_migrate = || {
            self.state == ConnectionState::Open
                && !self.is_receiving
                && self.login.is_none()
                && context.now.monotonic >= self.throttle_deadline
        };
        (owner != context.router.core && can_migrate()).then_some(owner)
    }

    /// Starts or ends a drain.
    #[inline]
    pub(super) fn update_drain_state(&mut self, context: &mut ReactorContext) {
        self.placement.is_draining = false;
        if self.get_remote_owner(context).is_some() {
            let now = context.now.monotonic;
            let start_time = &mut self.placement.drain_start_time;
            start_time.take_if(|start_time| now >= *start_time + DRAIN_RETRY_INTERVAL);
            let deadline = *start_time.get_or_insert(now) + DRAIN_TIMEOUT;
            if now < deadline {
                self.placement.is_draining = true;
                self.schedule_wakeup(context, deadline);
            }
        }
    }

    /// Returns the reactor to which the connection must move, if it can move now.
    #[inline]
    pub(crate) fn get_migration_target(&self, context: &ReactorContext) -> Option<usize> {
        self.get_remote_owner(context).filter(|_| {
            self.is_quiescent()
                && self.send_queue.is_empty()
                && !self.is_waiting_for_memory
                && !self.slow_client_monitor.holds_response()
        })
    }

    pub(crate) fn into_handoff(mut self, context: &mut ReactorContext) -> ConnectionHandoff {
        self.slow_client_monitor.release_frame(
            &mut context.admission,
            self.key,
            context.now.monotonic,
        );
        self.fetch_session.detach_from_reactor(context);
        ConnectionHandoff {
            stream: self.stream,
            frame_buffer: self.frame_buffer,
            session: self.session,
            slot: self.placement.slot,
            fetch_session: Some(self.fetch_session),
            is_newly_accepted: false,
        }
    }
}
