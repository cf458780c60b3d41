//! Counters of I/O operations, and of the bytes transferred by each mechanism.

use std::ops::AddAssign;

/// Cumulative counters of one I/O driver, or their sum over several drivers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IoCounters {
    /// The number of calls to [`Io::poll`](crate::Io::poll).
    pub poll_count: u64,
    /// The number of file writes submitted.
    pub write_count: u64,
    /// The number of file and directory syncs submitted, including `O_DSYNC` writes.
    pub sync_count: u64,
    /// Bytes written to files by io_uring.
    pub ring_write_bytes: u64,
    /// Bytes written to files by `pwritev`.
    pub plain_write_bytes: u64,
    /// Bytes read from files into this process's memory.
    pub read_bytes: u64,
    /// Bytes sent to sockets from this process's memory.
    pub memory_send_bytes: u64,
    /// Bytes sent from the page cache to sockets by sendfile or splice.
    pub zero_copy_send_bytes: u64,
}

impl AddAssign for IoCounters {
    fn add_assign(&mut self, other: Self) {
        self.poll_count += other.poll_count;
        self.write_count += other.write_count;
        self.sync_count += other.sync_count;
        self.ring_write_bytes += other.ring_write_bytes;
        self.plain_write_bytes += other.plain_write_bytes;
        self.read_bytes += other.read_bytes;
        self.memory_send_bytes += other.memory_send_bytes;
        self.zero_copy_send_bytes += other.zero_copy_send_bytes;
    }
}
