//! The process's open file count and file descriptor limit.

use std::io;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::sys::resource::{Resource, getrlimit};

use crate::path_error::get_errno;

static OPEN_FILE_COUNT: AtomicU64 = AtomicU64::new(0);

/// Counts one file in `OPEN_FILE_COUNT` until the guard is dropped.
#[derive(Debug)]
pub(crate) struct OpenFileGuard(());

impl OpenFileGuard {
    pub(crate) fn new() -> Self {
        OPEN_FILE_COUNT.fetch_add(1, Relaxed);
        Self(())
    }
}

impl Drop for OpenFileGuard {
    fn drop(&mut self) {
        OPEN_FILE_COUNT.fetch_sub(1, Relaxed);
    }
}

/// Returns the number of files that the process has open through its I/O drivers.
#[inline]
pub fn get_open_file_count() -> u64 {
    OPEN_FILE_COUNT.load(Relaxed)
}

/// Returns the soft `RLIMIT_NOFILE` limit, or `u64::MAX` if it cannot be read.
pub fn get_fd_limit() -> u64 {
    getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(soft_limit, _)| soft_limit)
}

/// Whether `error` is `EMFILE` or `ENFILE`: the process or the host has no free file descriptor.
pub fn is_fd_exhausted(error: &io::Error) -> bool {
    matches!(get_errno(error), Some(libc::EMFILE | libc::ENFILE))
}
