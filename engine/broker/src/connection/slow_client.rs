//! Tracks the memory and files that only a connection's client can release, and detects a client
//! that holds them beyond `STALL_TIMEOUT` or `OPEN_FILES_TIMEOUT`. A client is evicted only while a
//! `MemoryPool` that it uses is exhausted.

use std::time::Duration;

use crate::context::{AdmissionControl, MemoryPool, MemoryReservation, ReactorContext};

/// The minimum number of bytes of a partial frame that a client must send per `STALL_TIMEOUT` while
/// the frame's `MemoryPool` is exhausted.
const PROGRESS_BYTES_MIN: usize = 256 << 10;
pub(crate) const STALL_TIMEOUT: Duration = Duration::from_secs(1);
/// The minimum memory size of a response that is charged to `MemoryPool::Responses`.
const CHARGED_RESPONSE_BYTES_MIN: usize = 32 << 10;
/// The bytes charged to `MemoryPool::Files` for one open file, so that the default
/// `queued.max.request.bytes` of 64 MiB allows 4,096 files.
const OPEN_FILE_CHARGE_BYTES: usize = 16 << 10;
/// The time within which a client must read a response that holds open files, while
/// `MemoryPool::Files` is exhausted.
const OPEN_FILES_TIMEOUT: Duration = Duration::from_secs(10);

/// Whether the connection is waiting for its client to send a request or to read a response.
#[derive(Clone, Copy)]
pub(super) struct ClientWaitState {
    pub(super) is_awaiting_request: bool,
    /// The submission time of the in-flight send. `None` if no send is in flight.
    pub(super) send_start_time: Option<Duration>,
}

#[derive(Default)]
pub(super) struct SlowClientMonitor {
    pub(super) frame_reservation: MemoryReservation,
    /// The number of received frame bytes at which `last_progress_time` is next updated.
    progress_target_bytes: usize,
    last_progress_time: Duration,
    response_reservation: MemoryReservation,
    file_reservation: MemoryReservation,
}

impl SlowClientMonitor {
    /// Sets `frame_reservation` to the `received_bytes` of a frame of `frame_length` bytes.
    #[inline]
    pub(super) fn update_frame_bytes(
        &mut self,
        admission: &mut AdmissionControl,
        connection_key: u32,
        now: Duration,
        received_bytes: usize,
        frame_length: usize,
    ) {
        if received_bytes == self.frame_reservation.bytes {
            return;
        }
        if self.frame_reservation.bytes == 0 || received_bytes >= self.progress_target_bytes {
            self.progress_target_bytes = received_bytes + PROGRESS_BYTES_MIN;
            self.last_progress_time = now;
        }
        admission.update_reservation(
            connection_key,
            &mut self.frame_reservation,
            MemoryReservation {
                pool: MemoryPool::from_frame_length(frame_length),
                bytes: received_bytes,
            },
        );
    }

    /// Releases `frame_reservation` when the frame's request starts.
    #[inline]
    pub(super) fn release_frame(
        &mut self,
        admission: &mut AdmissionControl,
        connection_key: u32,
        now: Duration,
    ) {
        self.update_frame_bytes(admission, connection_key, now, 0, 0);
    }

    /// Sets `last_progress_time` to `now`, so that a delay caused by the broker does not count toward
    /// `STALL_TIMEOUT`.
    pub(super) fn reset_progress_timer(&mut self, now: Duration) {
        self.last_progress_time = now;
    }

    /// Sets `response_reservation` to the `response_bytes` of the in-flight send, or to 0 if `response_bytes` is
    /// below `CHARGED_RESPONSE_BYTES_MIN`.
    #[inline]
    pub(super) fn update_response_bytes(
        &mut self,
        admission: &mut AdmissionControl,
        connection_key: u32,
        response_bytes: usize,
    ) {
        let bytes = if response_bytes < CHARGED_RESPONSE_BYTES_MIN { 0 } else { response_bytes };
        if bytes != self.response_reservation.bytes {
            admission.update_reservation(
                connection_key,
                &mut self.response_reservation,
                MemoryReservation { pool: MemoryPool::Responses, bytes },
            );
        }
    }

    /// Adds `OPEN_FILE_CHARGE_BYTES` to `file_reservation` for each of the `file_count` files that a fetch has
    /// opened.
    #[inline]
    pub(super) fn add_open_files(
        &mut self,
        admission: &mut AdmissionControl,
        connection_key: u32,
        file_count: usize,
    ) {
        if file_count > 0 {
            let bytes = self.file_reservation.bytes + file_count * OPEN_FILE_CHARGE_BYTES;
            let reservation = MemoryReservation { pool: MemoryPool::Files, bytes };
            admission.update_reservation(connection_key, &mut self.file_reservation, reservation);
        }
    }

    /// Releases all of `file_reservation`.
    #[inline]
    pub(super) fn release_open_files(
        &mut self,
        admission: &mut AdmissionControl,
        connection_key: u32,
    ) {
        if self.file_reservation.bytes > 0 {
            let reservation = MemoryReservation { pool: MemoryPool::Files, bytes: 0 };
            admission.update_reservation(connection_key, &mut self.file_reservation, reservation);
        }
    }

    /// Returns whether a response holds memory or open files.
    pub(super) fn holds_response(&self) -> bool {
        self.response_reservation.bytes + self.file_reservation.bytes > 0
    }

    /// Returns whether the connection holds a `frame_reservation`, or a `file_reservation` while
    /// `MemoryPool::Files` is exhausted. Such a connection's fetch must not long-poll.
    pub(super) fn holds_contended_memory(&self, admission: &AdmissionControl) -> bool {
        self.frame_reservation.bytes > 0
            || (self.file_reservation.bytes > 0 && admission.is_exhausted(MemoryPool::Files))
    }

    /// Returns the reason to close the connection, if its client has exceeded `STALL_TIMEOUT` or
    /// `OPEN_FILES_TIMEOUT` while holding memory in an exhausted pool.
    pub(super) fn get_eviction_reason(
        &self,
        context: &ReactorContext,
        wait_state: ClientWaitState,
    ) -> Option<String> {
        let now = context.now.monotonic;
        let settings = &context.shared.settings;
        let is_contended = |reservation: MemoryReservation| {
            reservation.bytes > 0 && context.admission.is_exhausted(reservation.pool)
        };
        let has_send_exceeded_timeout = |timeout| {
            wait_state.send_start_time.is_some_and(|start_time| now >= start_time + timeout)
        };
        if wait_state.is_awaiting_request
            && is_contended(self.frame_reservation)
            && now >= self.last_progress_time + STALL_TIMEOUT
        {
            Some(format!(
                "client sent less than {PROGRESS_BYTES_MIN} bytes of a large request in {STALL_TIMEOUT:?} while queued.max.request.bytes={} was exhausted",
                settings.get_queued_bytes_total()
            ))
        } else if (is_contended(self.response_reservation) || is_contended(self.frame_reservation))
            && has_send_exceeded_timeout(STALL_TIMEOUT)
        {
            Some(format!(
                "client held {} bytes and did not read a response within {STALL_TIMEOUT:?} while queued.max.request.bytes={} was exhausted",
                self.response_reservation.bytes + self.frame_reservation.bytes,
                settings.get_queued_bytes_total()
            ))
        } else if is_contended(self.file_reservation)
            && has_send_exceeded_timeout(OPEN_FILES_TIMEOUT)
        {
            Some(format!(
                "client did not read a response that holds {} open files within {OPEN_FILES_TIMEOUT:?} while the file budget of queued.max.request.bytes={} was exhausted",
                self.file_reservation.bytes / OPEN_FILE_CHARGE_BYTES,
                settings.queued_bytes_max
            ))
        } else {
            None
        }
    }
}
