//! The interface that the io_uring, plain and simulated back ends implement for [`Io`](crate::Io).

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use crate::{Completion, IoCounters, Op};

/// The kernel or simulated implementation of an `Io`. Each submitted operation produces exactly one
/// [`Completion`], in any order.
pub(crate) trait BackendDriver {
    /// Queues `op` under `token`. The operation starts no later than the next `poll`.
    fn submit(&mut self, token: u64, op: Op, counters: &mut IoCounters);

    /// Appends the results of finished operations to `completions`, waiting up to `timeout` if no
    /// operation has finished.
    fn poll(
        &mut self,
        timeout: Option<Duration>,
        completions: &mut Vec<Completion>,
        counters: &mut IoCounters,
    ) -> io::Result<()>;

    /// Whether there are unsubmitted operations or unreported completions that need a `poll`.
    fn needs_poll(&self) -> bool {
        false
    }

    /// Returns a file descriptor that becomes readable when `poll` can make progress.
    fn clone_poll_fd(&mut self) -> io::Result<OwnedFd> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
