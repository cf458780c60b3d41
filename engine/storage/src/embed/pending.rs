//! [`Pending`], the future of a queued request, and blocking waits on futures.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};
use std::thread::{self, Thread, ThreadId};
use std::time::Instant;

use super::channel::ResponseEnvelope;
use crate::error::Error;

/// The result of a queued request: [`wait`](Self::wait) for it, or await it on any executor.
///
/// The request executes whether or not this future is polled. Dropping it discards only the result.
#[must_use = "the request executes regardless, but only its result reports a failure"]
pub struct Pending<T> {
    pub(super) request_id: u64,
    pub(super) receiver: oneshot::AsyncReceiver<Result<ResponseEnvelope, Error>>,
    pub(super) map_response: fn(ResponseEnvelope) -> T,
    pub(super) is_mutation: bool,
    pub(super) owner_thread: Option<ThreadId>,
}

impl<T> Pending<T> {
    /// Blocks until the request completes. On the thread of a [`Shard`](crate::Shard), returns an
    /// error instead of deadlocking: use [`Shard::block_on`](crate::Shard::block_on) instead.
    pub fn wait(mut self) -> Result<T, Error> {
        let result =
            park_until_ready(self.owner_thread, None, |context| Pin::new(&mut self).poll(context));
        match result {
            // Return `OutcomeUnknown`, because the request is queued and may still execute after
            // the wait has failed.
            Err(error) if self.is_mutation => Err(Error::OutcomeUnknown(error.to_string().into())),
            result => result?.expect("a wait without a deadline cannot time out"),
        }
    }
}

impl<T> Future for Pending<T> {
    type Output = Result<T, Error>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        Poll::Ready(match ready!(Pin::new(&mut self.receiver).poll(context)) {
            Ok(response) => response.map(self.map_response),
            Err(_) if self.is_mutation => {
                Err(Error::OutcomeUnknown("the engine has stopped".into()))
            }
            Err(_) => Err(Error::Closed),
        })
    }
}

impl<T> fmt::Debug for Pending<T> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Pending").finish_non_exhaustive()
    }
}

struct ThreadWaker(Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Parks the current thread until `poll` is ready. Returns `None` if `deadline` passes first, and
/// an error if `poll` is pending and the current thread is `owner_thread`.
pub(super) fn park_until_ready<T>(
    owner_thread: Option<ThreadId>,
    deadline: Option<Instant>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> Result<Option<T>, Error> {
    let thread = thread::current();
    let is_owner_thread = owner_thread == Some(thread.id());
    let waker = Waker::from(Arc::new(ThreadWaker(thread)));
    loop {
        if let Poll::Ready(output) = poll(&mut Context::from_waker(&waker)) {
            return Ok(Some(output));
        }
        match deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())) {
            Some(remaining_time) if remaining_time.is_zero() => return Ok(None),
            _ if is_owner_thread => {
                return Err(Error::invalid(
                    "cannot block the thread that drives the Shard; use Shard::block_on or Shard::try_next",
                ));
            }
            Some(remaining_time) => thread::park_timeout(remaining_time),
            None => thread::park(),
        }
    }
}
