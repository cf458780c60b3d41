//! Admission control: limits the memory that requests and responses hold on one reactor. A connection waits while its
//! budget is exhausted.
//!
//! *Active* requests have a budget that is released as their disk I/O completes, independently of
//! clients. Requests that wait `STALL_THRESHOLD` for a partition become *stalled* and move to a
//! separate budget, so that they do not block requests to healthy partitions.
//!
//! Memory that only a client can release is counted in a [`MemoryPool`]. A slow client can
//! therefore delay only other users of the same pool, and only until the client is evicted. A frame
//! pool counts the bytes received, not the declared length. While a frame pool is exhausted, one
//! connection at a time may complete its frame, which prevents deadlock.

mod append_counts;

use std::collections::VecDeque;

use uringlog_storage::raw::PartitionId;

use self::append_counts::AppendCounts;
use crate::settings::Settings;

/// The total size of the read-ahead buffers of one reactor's connections.
const READ_AHEAD_BYTES: usize = 16 << 20;
const READ_BYTES_MIN: usize = 8 << 10;
const READ_BYTES_MAX: usize = 256 << 10;
/// The minimum of each reactor's share of `queued.max.request.bytes`.
const BUDGET_BYTES_MIN: usize = 1 << 20;
/// The lower bound of `files_budget_bytes`: 256 open files per reactor. The total,
/// `queued_bytes_max`, does not scale with `core_count`, because file descriptors are limited per
/// process.
const FILES_BUDGET_BYTES_MIN: usize = 4 << 20;
/// The multiple of `budget_bytes` at which `stalled_bytes` causes batches for a stalled partition
/// to be rejected.
const STALLED_REJECTION_FACTOR: usize = 2;
/// The multiple of `budget_bytes` at which `stalled_bytes` prevents any request from starting. The
/// factor exceeds `STALLED_REJECTION_FACTOR` because active requests can still add `budget_bytes`
/// after rejection begins.
const STALLED_LIMIT_FACTOR: usize = 4;
/// The limit on one connection's in-flight Produce bytes. A single request may exceed
/// `CONNECTION_BYTES_MAX`.
const CONNECTION_BYTES_MAX: usize = 8 << 20;
/// The divisor of `budget_bytes` that gives a connection's Produce limit while `stalled_bytes`
/// exceeds `budget_bytes`.
const REDUCED_SHARE_DIVISOR: usize = 32;
/// An upper bound on the frame length from a Kafka producer with the default `max.request.size` of
/// 1 MiB.
const DEFAULT_FRAME_BYTES_MAX: usize = 2 << 20;

/// A class of memory that only a client can release.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum MemoryPool {
    /// Partially received frames from 64 KiB up to `DEFAULT_FRAME_BYTES_MAX`.
    #[default]
    Frames,
    /// Partially received frames longer than `DEFAULT_FRAME_BYTES_MAX`.
    OversizedFrames,
    /// Responses of at least `CHARGED_RESPONSE_BYTES_MIN` whose send is in flight.
    Responses,
    /// Files that fetches keep open until the client reads the response. Each file is charged
    /// `OPEN_FILE_CHARGE_BYTES`.
    Files,
}

impl MemoryPool {
    const ALL: [Self; 4] = [Self::Frames, Self::OversizedFrames, Self::Responses, Self::Files];

    pub(crate) fn from_frame_length(frame_length: usize) -> Self {
        if frame_length > DEFAULT_FRAME_BYTES_MAX { Self::OversizedFrames } else { Self::Frames }
    }
}

/// The bytes that one connection holds in one pool.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct MemoryReservation {
    pub(crate) pool: MemoryPool,
    pub(crate) bytes: usize,
}

pub(crate) struct AdmissionControl {
    budget_bytes: usize,
    files_budget_bytes: usize,
    active_bytes: usize,
    stalled_bytes: usize,
    /// The pending appends of stalled requests that have not timed out.
    pub(crate) stalled_appends: AppendCounts,
    /// The pending appends of requests that have timed out.
    pub(crate) timed_out_appends: AppendCounts,
    /// The total bytes reserved in each pool, indexed by `MemoryPool`.
    reserved_bytes: [usize; 4],
    /// The part of `reserved_bytes` in complete frames that wait for a validation worker.
    deferred_bytes: [usize; 4],
    /// For each `MemoryPool`, the key of the one connection that may complete its frame while the
    /// pool is exhausted.
    over_budget_connections: [Option<u32>; 4],
    /// The keys of the connections that wait for memory, in FIFO order.
    memory_waiters: VecDeque<u32>,
    has_freed_memory: bool,
    pub(crate) connection_count: usize,
}

impl AdmissionControl {
    pub(crate) fn new(settings: &Settings) -> Self {
        let core_count = settings.cores.len();
        let budget_bytes = (settings.get_queued_bytes_total() / core_count).max(BUDGET_BYTES_MIN);
        let files_total_bytes = settings.queued_bytes_max;
        Self {
            budget_bytes,
            files_budget_bytes: (files_total_bytes / core_count)
                .max(FILES_BUDGET_BYTES_MIN)
                .min(budget_bytes),
            active_bytes: 0,
            stalled_bytes: 0,
            stalled_appends: AppendCounts::default(),
            timed_out_appends: AppendCounts::default(),
            reserved_bytes: [0; 4],
            deferred_bytes: [0; 4],
            over_budget_connections: [None; 4],
            memory_waiters: VecDeque::new(),
            has_freed_memory: false,
            connection_count: 0,
        }
    }

    /// Returns the size limit of one receive: `READ_AHEAD_BYTES / connection_count`, clamped to
    /// `READ_BYTES_MIN..=READ_BYTES_MAX`.
    pub(crate) fn get_read_limit(&self) -> usize {
        (READ_AHEAD_BYTES / self.connection_count.max(1)).clamp(READ_BYTES_MIN, READ_BYTES_MAX)
    }

    pub(crate) fn can_start_request(&self) -> bool {
        self.active_bytes < self.budget_bytes && self.is_below_stalled_limit()
    }

    pub(crate) fn is_below_stalled_limit(&self) -> bool {
        self.stalled_bytes < self.budget_bytes.saturating_mul(STALLED_LIMIT_FACTOR)
    }

    #[inline]
    pub(crate) fn is_stalled_budget_exceeded(&self) -> bool {
        self.stalled_bytes >= self.budget_bytes
    }

    fn rejects_stalled_partitions(&self) -> bool {
        self.stalled_bytes >= self.budget_bytes.saturating_mul(STALLED_REJECTION_FACTOR)
    }

    /// Returns a connection's limit on in-flight Produce bytes: `CONNECTION_BYTES_MAX` while
    /// `stalled_bytes` is below `budget_bytes`, and otherwise a value that depends on
    /// `has_stalled_requests`.
    #[inline]
    pub(crate) fn get_connection_limit(&self, has_stalled_requests: bool) -> usize {
        if !self.is_stalled_budget_exceeded() {
            CONNECTION_BYTES_MAX
        } else if has_stalled_requests && self.rejects_stalled_partitions() {
            // The requests must start so that `should_reject_batch` can reject their batches, which
            // frees their frames.
            CONNECTION_BYTES_MAX
        } else if has_stalled_requests {
            0
        } else {
            CONNECTION_BYTES_MAX.min(self.budget_bytes / REDUCED_SHARE_DIVISOR)
        }
    }

    /// Returns whether an acks=all batch for `partition` must be rejected. Rejection starts for a
    /// partition in `timed_out_appends` once `stalled_bytes` reaches `budget_bytes`, and to a
    /// partition in `stalled_appends` at `STALLED_REJECTION_FACTOR * budget_bytes`.
    #[cold]
    pub(crate) fn should_reject_batch(&self, partition: PartitionId) -> bool {
        (self.is_stalled_budget_exceeded() && self.timed_out_appends.contains(partition))
            || (self.rejects_stalled_partitions() && self.stalled_appends.contains(partition))
    }

    pub(crate) fn move_active_bytes_to_stalled(&mut self, byte_count: usize) {
        self.remove_active_bytes(byte_count);
        self.add_stalled_bytes(byte_count);
    }

    pub(crate) fn add_stalled_bytes(&mut self, byte_count: usize) {
        self.stalled_bytes += byte_count;
    }

    pub(crate) fn remove_stalled_bytes(&mut self, byte_count: usize) {
        self.stalled_bytes -= byte_count;
        self.has_freed_memory |= byte_count > 0;
    }

    pub(crate) fn add_active_bytes(&mut self, byte_count: usize) {
        self.active_bytes += byte_count;
    }

    pub(crate) fn remove_active_bytes(&mut self, byte_count: usize) {
        self.active_bytes -= byte_count;
        self.has_freed_memory |= byte_count > 0;
    }

    /// Returns whether `connection_key` may receive more of the partial frame that `reservation` covers.
    pub(crate) fn try_admit_receive(
        &mut self,
        connection_key: u32,
        reservation: MemoryReservation,
    ) -> bool {
        if reservation.bytes == 0 || !self.is_exhausted(reservation.pool) {
            return true;
        }
        // A deferred frame is released without any client's action, so waiting for it cannot deadlock.
        let owner_key = &mut self.over_budget_connections[reservation.pool as usize];
        if self.deferred_bytes[reservation.pool as usize] < self.budget_bytes {
            owner_key.get_or_insert(connection_key);
        }
        *owner_key == Some(connection_key)
    }

    pub(crate) fn add_deferred_frame(&mut self, frame_length: usize) {
        self.deferred_bytes[MemoryPool::from_frame_length(frame_length) as usize] += frame_length;
    }

    pub(crate) fn remove_deferred_frame(&mut self, frame_length: usize) {
        self.deferred_bytes[MemoryPool::from_frame_length(frame_length) as usize] -= frame_length;
        self.has_freed_memory = true;
    }

    /// Replaces the `reservation` of `connection_key` with `new_reservation`, and updates the pool totals.
    pub(crate) fn update_reservation(
        &mut self,
        connection_key: u32,
        reservation: &mut MemoryReservation,
        new_reservation: MemoryReservation,
    ) {
        let old_reservation = std::mem::replace(reservation, new_reservation);
        if new_reservation.bytes < old_reservation.bytes {
            self.over_budget_connections[old_reservation.pool as usize]
                .take_if(|owner_key| *owner_key == connection_key);
            self.has_freed_memory = true;
        }
        self.reserved_bytes[old_reservation.pool as usize] -= old_reservation.bytes;
        self.reserved_bytes[new_reservation.pool as usize] += new_reservation.bytes;
    }

    pub(crate) fn is_exhausted(&self, pool: MemoryPool) -> bool {
        let budget_bytes =
            if pool == MemoryPool::Files { self.files_budget_bytes } else { self.budget_bytes };
        self.reserved_bytes[pool as usize] >= budget_bytes
    }

    /// Returns the highest fraction of a budget that is in use, excluding that of stalled requests.
    pub(crate) fn get_utilization(&self) -> f32 {
        let [memory_bytes @ .., file_bytes] = self.reserved_bytes;
        let memory_bytes = memory_bytes.into_iter().fold(self.active_bytes, usize::max);
        (memory_bytes as f32 / self.budget_bytes as f32)
            .max(file_bytes as f32 / self.files_budget_bytes as f32)
    }

    pub(crate) fn is_any_pool_exhausted(&self) -> bool {
        MemoryPool::ALL.into_iter().any(|pool| self.is_exhausted(pool))
    }

    /// Appends `connection_key` to `memory_waiters`, to be rescheduled when memory is released.
    pub(crate) fn enqueue_memory_waiter(&mut self, connection_key: u32) {
        self.memory_waiters.push_back(connection_key);
    }

    /// Removes and returns `memory_waiters` if `has_freed_memory` is set, and clears the flag.
    pub(crate) fn take_memory_waiters(&mut self) -> VecDeque<u32> {
        if std::mem::take(&mut self.has_freed_memory) {
            std::mem::take(&mut self.memory_waiters)
        } else {
            VecDeque::new()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_frame_is_received_over_budget_while_deferred_frames_fill_the_pool() {
        let mut settings = Settings::default();
        settings.cores = vec![0];
        let mut admission = AdmissionControl::new(&settings);
        let bytes = admission.budget_bytes;
        let pool = MemoryPool::from_frame_length(bytes);
        let mut deferred_reservation = MemoryReservation::default();
        admission.update_reservation(
            0,
            &mut deferred_reservation,
            MemoryReservation { pool, bytes },
        );
        admission.add_deferred_frame(bytes);
        let partial_frame = MemoryReservation { pool, bytes: 1 };
        assert!(!admission.try_admit_receive(1, partial_frame));
        admission.remove_deferred_frame(bytes);
        assert!(admission.try_admit_receive(1, partial_frame));
        assert!(!admission.try_admit_receive(2, partial_frame));
    }
}
