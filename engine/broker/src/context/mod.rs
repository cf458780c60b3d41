//! The state and message types that API handlers, connections and controllers share with their reactor.
//!
//! A reactor is the event loop thread of one core. Only the reactor's thread uses its
//! [`ReactorContext`], so the context needs no lock. Reactors communicate by [`ReactorMessage`]s,
//! and share only [`SharedState`]. This module does not import `api`, `connection` or `reactor`.

mod admission;
mod messages;
mod peer_connections;
mod quorum_handle;
mod request_metrics;
mod router;
mod session;
mod shared;
mod slot_directory;
mod validation;
mod waiting_fetches;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use uringlog_io::Io;
use uringlog_storage::raw::ClockReading;
use uringlog_wire::{fetch, produce};

pub(crate) use self::admission::{AdmissionControl, MemoryPool, MemoryReservation};
pub(crate) use self::messages::{
    CompletionSource, ConnectionHandoff, EmbedderCommand, InternalResponse, MigrationMessage,
    ReactorMessage, RequestId, Requester, SlotHandoff,
};
pub(crate) use self::peer_connections::{PeerConnections, PeerPacket};
pub(crate) use self::quorum_handle::{QuorumEvent, QuorumHandle};
pub(crate) use self::request_metrics::{MetricsRequest, MetricsSnapshot, RequestMetrics};
pub(crate) use self::router::{CONTROLLER_CORE, REQUEST_COST_BYTES, Router, TargetCores};
pub(crate) use self::session::ClientSession;
pub(crate) use self::shared::{CrashGuard, SharedState};
pub(crate) use self::slot_directory::{SlotDirectory, SlotTable};
pub(crate) use self::validation::{
    CodecBatch, DECOMPRESSED_BYTES_MAX, RequestValidation, ValidationPool,
};
pub(crate) use self::waiting_fetches::WaitingFetchLimiter;
use crate::metadata::Metadata;

/// The reactor state that connections and API handlers can access.
pub(crate) struct ReactorContext {
    pub(crate) shared: Arc<SharedState>,
    /// This reactor's snapshot of `shared.metadata`. `refresh_metadata` runs before the reactor
    /// handles a message that may depend on a newer snapshot.
    pub(crate) metadata: Arc<Metadata>,
    pub(crate) now: ClockReading,
    pub(crate) io: Io,
    pub(crate) router: Router,
    pub(crate) peer_connections: PeerConnections,
    pub(crate) admission: AdmissionControl,
    pub(crate) waiting_fetches: WaitingFetchLimiter,
    /// Timers, as `(deadline, connection key)`. At `deadline` the connection is served even if it has no event.
    pub(crate) deadlines: BTreeSet<(Duration, u32)>,
    /// The number of files newly opened by the fetch being polled. After the poll, the connection
    /// charges the files to [`MemoryPool::Files`] and resets the count to 0.
    pub(crate) opened_file_count: usize,
    /// The last result of `next_sequence_number`.
    pub(crate) last_sequence_number: u32,
    /// The time up to which SASL/PLAIN password checks have consumed this reactor's rate limit.
    /// Each check adds `PLAIN_LOGIN_INTERVAL`.
    pub(crate) plain_login_rate_limit_time: Duration,
    pub(crate) metrics: RequestMetrics,
    /// A reusable buffer into which each Produce request is decoded.
    pub(crate) produce_request: produce::ProduceRequestView,
    /// A reusable buffer into which each Fetch request is decoded.
    pub(crate) fetch_request: fetch::FetchRequestView,
    /// A reusable buffer into which each compressed batch is decompressed for validation.
    pub(crate) decompression_buffer: Vec<u8>,
    /// The number of bytes that this event loop iteration may still decompress.
    pub(crate) validation_budget_bytes: usize,
}

impl ReactorContext {
    /// Returns a `RequestId::sequence_number` that no recent request of this reactor has.
    pub(crate) fn next_sequence_number(&mut self) -> u32 {
        self.last_sequence_number = self.last_sequence_number.wrapping_add(1);
        self.last_sequence_number
    }

    /// Replaces `metadata` with the latest published snapshot.
    pub(crate) fn refresh_metadata(&mut self) {
        let latest_metadata = self.shared.metadata.load();
        if !Arc::ptr_eq(&latest_metadata, &self.metadata) {
            self.metadata = Arc::clone(&latest_metadata);
        }
    }
}
