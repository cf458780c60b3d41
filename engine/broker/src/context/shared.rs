//! The state that all threads of a broker share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};

use arc_swap::ArcSwap;
use uringlog_io::MailboxSender;
use uringlog_storage::raw::{Clock, RequestSender};

use super::{QuorumHandle, ReactorMessage, SlotDirectory, ValidationPool};
use crate::metadata::Metadata;
use crate::quotas::RateLimiterRegistry;
use crate::security::{BrokerSecurity, HostConnectionCounts};
use crate::settings::Settings;

/// The state shared by all broker threads. Produce and Fetch read `settings` and `metadata` without
/// a lock.
pub(crate) struct SharedState {
    pub(crate) settings: Settings,
    pub(crate) security: BrokerSecurity,
    pub(crate) connections_per_ip: HostConnectionCounts,
    pub(crate) rate_limiters: RateLimiterRegistry,
    /// The channel to the quorum thread. `None` in standalone mode.
    pub(crate) quorum: Option<QuorumHandle>,
    pub(crate) metadata: ArcSwap<Metadata>,
    /// The number of client connections of each reactor.
    pub(crate) connection_counts: Vec<AtomicUsize>,
    pub(crate) slot_directory: SlotDirectory,
    /// The clock of every reactor, so that a deadline stays valid when it moves between reactors.
    pub(crate) clock: Clock,
    pub(crate) validation_pool: ValidationPool,
    pub(crate) sync_count: AtomicU64,
    pub(crate) is_stopping: AtomicBool,
    /// During shutdown, the number of reactors that have closed all their client connections.
    pub(crate) drained_core_count: AtomicUsize,
    /// The number of reactors that have recovered their partitions and entered their event loop.
    pub(crate) started_core_count: AtomicUsize,
    /// Whether a broker thread has failed or panicked. The reactors then exit without draining,
    /// since draining would wait for the failed thread.
    pub(crate) has_crashed: AtomicBool,
    pub(crate) mailbox_sender: MailboxSender<ReactorMessage>,
    /// Each reactor's queue for appends and reads of the embedding API.
    pub(crate) request_senders: Vec<RequestSender>,
}

impl SharedState {
    /// Starts a graceful shutdown of every reactor.
    pub(crate) fn stop_reactors(&self) {
        self.is_stopping.store(true, Ordering::SeqCst);
        self.mailbox_sender.notify_all();
    }

    /// Sets `has_crashed` and wakes every reactor, so that the reactors exit without draining.
    pub(crate) fn report_crash(&self) {
        self.has_crashed.store(true, Ordering::SeqCst);
        self.mailbox_sender.notify_all();
    }
}

/// Calls [`SharedState::report_crash`] on drop unless disarmed, so that a thread's error or panic stops the broker.
pub(crate) struct CrashGuard(Option<Arc<SharedState>>);

impl CrashGuard {
    pub(crate) fn new(shared: Arc<SharedState>) -> Self {
        Self(Some(shared))
    }

    pub(crate) fn disarm(&mut self) {
        self.0 = None;
    }
}

impl Drop for CrashGuard {
    fn drop(&mut self) {
        if let Some(shared) = &self.0 {
            shared.report_crash();
        }
    }
}
