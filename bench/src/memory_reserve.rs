//! Prefaulted memory that is released incrementally as a benchmark run writes data.
//!
//! A virtual machine may return free memory to its host within seconds, and the next access to the
//! returned pages is then ten times slower. These page faults would dominate the measurement of any
//! broker. A `MemoryReserve` holds the clean page cache of a sparse file, so the kernel can reclaim
//! the pages at any time.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use procfs::{Current, Meminfo};

const LOOKAHEAD_BYTES_MAX: u64 = 384 << 20;
/// The ratio of a run's reserve to its lookahead. Pages that stay free for seconds are returned to the
/// host, which stalls the virtual machine.
const RESERVE_TO_LOOKAHEAD_RATIO: u64 = 16;
const CHUNK_BYTES: u64 = 16 << 20;

/// A reserve of prefaulted page cache pages. All unreleased pages are freed on drop.
pub struct MemoryReserve {
    file: File,
    freed_bytes: Cell<u64>,
    /// The number of bytes that `release_pages` releases in addition to `written_bytes`.
    lookahead_bytes: u64,
}

impl MemoryReserve {
    /// Prefaults `size_bytes` of page cache for a file in `directory`, capped at one third of the
    /// available memory.
    pub fn allocate(directory: &Path, size_bytes: u64) -> io::Result<Self> {
        let reserve = Self::allocate_with_timeout(directory, size_bytes, Duration::MAX)?;
        Ok(Self { lookahead_bytes: LOOKAHEAD_BYTES_MAX, ..reserve })
    }

    /// Prefaults `size_bytes` as [`Self::allocate`] does, but stops after `timeout`. The
    /// lookahead is proportional to `size_bytes`.
    pub fn allocate_with_timeout(
        directory: &Path,
        size_bytes: u64,
        timeout: Duration,
    ) -> io::Result<Self> {
        let start_time = Instant::now();
        let available_bytes =
            Meminfo::current().map_err(io::Error::other)?.mem_available.unwrap_or(0);
        let file = tempfile::tempfile_in(directory)?;
        let null_device = File::create("/dev/null")?;
        file.set_len(size_bytes.min(available_bytes / 3))?;
        while start_time.elapsed() < timeout
            && nix::sys::sendfile::sendfile(&null_device, &file, None, CHUNK_BYTES as usize)? > 0
        {
        }
        let lookahead_bytes = (size_bytes / RESERVE_TO_LOOKAHEAD_RATIO).min(LOOKAHEAD_BYTES_MAX);
        Ok(Self { file, freed_bytes: Cell::new(0), lookahead_bytes })
    }

    /// Releases the reserve's pages up to `written_bytes` plus `lookahead_bytes`.
    pub fn release_pages(&self, written_bytes: u64) -> io::Result<()> {
        let target_freed_bytes =
            (written_bytes + self.lookahead_bytes).next_multiple_of(CHUNK_BYTES);
        let freed_bytes = self.freed_bytes.replace(target_freed_bytes);
        if target_freed_bytes > freed_bytes {
            posix_fadvise(
                &self.file,
                freed_bytes as i64,
                (target_freed_bytes - freed_bytes) as i64,
                PosixFadviseAdvice::POSIX_FADV_DONTNEED,
            )?;
        }
        Ok(())
    }
}
