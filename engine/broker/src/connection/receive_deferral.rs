//! Defers the receive of a tailing consumer's next fetch until there are records to return.
//!
//! That fetch would only start to wait, so receiving it on arrival causes an unnecessary
//! wakeup. Any other request that arrives during a deferral is delayed by up to
//! `DEFERRAL_TIMEOUT`, and disables deferrals until the connection is tailing again.

use std::time::Duration;

use uringlog_wire::messages::ApiKey;

use crate::api::FetchSession;
use crate::context::ReactorContext;

const DEFERRAL_TIMEOUT: Duration = Duration::from_millis(10);
const TAIL_FETCH_COUNT_MIN: u32 = 4;

#[derive(Default)]
pub(super) struct ReceiveDeferral {
    /// The number of consecutive requests that were fetches at the session's predicted offsets, and
    /// that returned records within `DEFERRAL_TIMEOUT` of the previous response.
    tail_fetch_count: u32,
    last_response_time: Duration,
    deadline: Option<Duration>,
}

impl ReceiveDeferral {
    #[inline]
    pub(super) fn record_request(&mut self, api: ApiKey) {
        if api != ApiKey::Fetch {
            self.tail_fetch_count = 0;
        }
    }

    /// Starts a deferral for the connection `key`, if the fetch that has just ended in `session`
    /// shows that the client is tailing.
    pub(super) fn record_fetch_response(
        &mut self,
        context: &mut ReactorContext,
        key: u32,
        session: &FetchSession,
    ) {
        let now = context.now.monotonic;
        let interval = now.saturating_sub(std::mem::replace(&mut self.last_response_time, now));
        let is_tail_fetch = interval < DEFERRAL_TIMEOUT && session.is_tailing();
        self.tail_fetch_count =
            if is_tail_fetch { self.tail_fetch_count.saturating_add(1) } else { 0 };
        self.end_deferral(context, key);
        if self.tail_fetch_count >= TAIL_FETCH_COUNT_MIN {
            context.deadlines.insert((*self.deadline.insert(now + DEFERRAL_TIMEOUT), key));
        }
    }

    /// Returns whether the connection `key` must not yet submit a receive.
    #[inline]
    pub(super) fn poll_deferral(
        &mut self,
        context: &mut ReactorContext,
        key: u32,
        session: &FetchSession,
    ) -> bool {
        if let Some(deadline) = self.deadline
            && (context.now.monotonic >= deadline
                || self.tail_fetch_count == 0
                || session.has_active_partitions())
        {
            self.end_deferral(context, key);
        }
        self.deadline.is_some()
    }

    fn end_deferral(&mut self, context: &mut ReactorContext, key: u32) {
        if let Some(deadline) = self.deadline.take() {
            context.deadlines.remove(&(deadline, key));
        }
    }
}
