//! Blocking file I/O for threads that have no event loop.

use std::io;

use crate::disk::Disk;
use crate::driver::{Backend, Io, IoOptions};
use crate::jobs::block_on;

/// Runs `job` to completion on the calling thread. Uses `Backend::Plain`, because the teardown of
/// an io_uring instance would interrupt the thread's later system calls.
pub fn run_disk_job<T, E: From<io::Error>>(
    job: impl AsyncFnOnce(&Disk) -> Result<T, E>,
) -> Result<T, E> {
    block_on(&mut Io::new(IoOptions::new(Backend::Plain))?, job)?
}
