//! [`Reader`]: reads a log from any position to the log end offset. The reactor locates and loads
//! complete batches, and the reader verifies and decodes them on the caller's thread.

use std::collections::VecDeque;
use std::convert::identity;
use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::channel::ResponseEnvelope;
use super::decoder::BatchDecoder;
use super::pending::park_until_ready;
use super::transaction_filter::TransactionFilter;
use super::{Entry, Log, Pending};
use crate::error::Error;
use crate::ids::{Offset, Watermarks};
use crate::log::abort_index::AbortList;
use crate::request::{FetchIsolation, OffsetQuery, ReadRequest, ShardRequest, WaitCondition};

/// The maximum number of bytes that one read loads. A first batch that exceeds `READ_BYTES_MAX` is
/// still loaded completely.
pub(super) const READ_BYTES_MAX: usize = 256 << 10;

/// The position at which a reader or follower starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Start {
    /// The log start offset.
    Earliest,
    /// The offset after the last currently readable record: the last stable offset for committed
    /// reads, and otherwise the end of the log.
    Latest,
    /// The record at the given offset.
    Offset(Offset),
    /// The first record whose timestamp is at least the given number of milliseconds since the Unix
    /// epoch. If no such record exists yet, reading starts when one is appended.
    Time(i64),
}

/// Reads one log in offset order, without skipping or repeating a record. It buffers up to 256 KiB,
/// or one larger batch.
///
/// After [`Error::Overtaken`] or [`Error::Cut`], the reader's position does not change until
/// [`seek`](Self::seek) is called.
///
/// ```
/// # use uringlog_storage::*;
/// # let directory = tempfile::tempdir().unwrap();
/// let log = Engine::open(directory.path())?.log("orders")?;
/// let mut reader = log.reader(Start::Latest);
/// assert!(reader.try_next()?.is_none());
/// let _ = log.append("new", Ack::Written)?;
/// let entry = reader.next_timeout(std::time::Duration::from_secs(60))?.unwrap();
/// assert_eq!(entry.value, Some(&b"new"[..]));
/// # Ok::<(), Error>(())
/// ```
pub struct Reader {
    pub(super) log: Log,
    pub(super) decoder: BatchDecoder,
    /// The requested start position, until the first read succeeds.
    start: Option<Start>,
    /// The offset lookups that resolve `start`. The last lookup that returns an offset takes
    /// precedence.
    pending_lookups: VecDeque<Pending<ResponseEnvelope>>,
    pending_read: Option<PendingRead>,
    /// The channel's `truncation_count` when `decoder.next_offset` was last validated against the
    /// log.
    validated_truncation_count: Option<u64>,
    /// The channel's `truncation_count` at the last `advance_buffered_record` call. A later truncation may
    /// have removed the buffered records.
    last_truncation_count: u64,
    is_read_committed: bool,
}

struct PendingRead {
    response: Pending<ResponseEnvelope>,
    /// Whether the read waits for an append at the end of the log.
    should_wait: bool,
}

impl Reader {
    pub(super) fn new(log: Log, start: Start, is_read_committed: bool) -> Self {
        let mut reader = Self {
            log,
            decoder: BatchDecoder::default(),
            start: None,
            pending_lookups: VecDeque::new(),
            pending_read: None,
            validated_truncation_count: None,
            last_truncation_count: 0,
            is_read_committed,
        };
        reader.seek(start);
        reader
    }

    /// Repositions the reader at `start`.
    pub fn seek(&mut self, start: Start) {
        self.cancel_read();
        self.last_truncation_count = self.log.sender.get_truncation_count();
        self.start = Some(start);
        self.validated_truncation_count = None;
        self.decoder = match start {
            Start::Offset(offset) => BatchDecoder::new(offset, None),
            Start::Time(timestamp_ms) => BatchDecoder::new(Offset(0), Some(timestamp_ms)),
            Start::Earliest | Start::Latest => BatchDecoder::default(),
        };
        self.send_lookups();
    }

    /// Sends the offset lookups for `start` immediately, so that `Start::Latest` is resolved at the
    /// time of the call.
    fn send_lookups(&mut self) {
        let end_query =
            if self.is_read_committed { OffsetQuery::LastStable } else { OffsetQuery::Latest };
        let offset_queries = match self.start {
            Some(Start::Latest) => vec![end_query],
            Some(Start::Time(time_ms)) => vec![end_query, OffsetQuery::Timestamp(time_ms)],
            _ => Vec::new(),
        };
        let Log { sender, partition, .. } = &self.log;
        // If the log is closed, the first read reports the error.
        let send_lookup =
            |query| sender.send(*partition, ShardRequest::FindOffset(query), 0, identity).ok();
        self.pending_lookups = offset_queries.into_iter().filter_map(send_lookup).collect();
    }

    /// Returns the next record, or `None` at the end of the log. Blocks on disk reads, but does not
    /// wait for an append.
    pub fn try_next(&mut self) -> Result<Option<Entry<'_>>, Error> {
        self.read_entry_blocking(false, Duration::MAX)
    }

    /// Returns the next record, or `None` if none is available within `timeout`.
    pub fn next_timeout(&mut self, timeout: Duration) -> Result<Option<Entry<'_>>, Error> {
        self.read_entry_blocking(true, timeout)
    }

    /// Waits for the next record, on any executor. It is cancellation safe: dropping the future
    /// loses no record.
    #[allow(clippy::should_implement_trait, reason = "an entry borrows from its reader")]
    pub async fn next(&mut self) -> Result<Entry<'_>, Error> {
        poll_fn(|context| self.poll_next_record(context, true)).await?;
        Ok(self.decoder.current_entry())
    }

    /// The asynchronous form of [`try_next`](Self::try_next), for any executor.
    pub async fn next_present(&mut self) -> Result<Option<Entry<'_>>, Error> {
        self.cancel_read();
        let has_record = poll_fn(|context| self.poll_next_record(context, false)).await?;
        Ok(has_record.then(|| self.decoder.current_entry()))
    }

    /// The polling form of [`next`](Self::next), for a custom future or event loop. It never
    /// blocks.
    pub fn poll_next(&mut self, context: &mut Context<'_>) -> Poll<Result<Entry<'_>, Error>> {
        ready!(self.poll_next_record(context, true))?;
        Poll::Ready(Ok(self.decoder.current_entry()))
    }

    fn read_entry_blocking(
        &mut self,
        should_wait: bool,
        timeout: Duration,
    ) -> Result<Option<Entry<'_>>, Error> {
        let has_record = self.begin_read(should_wait)? || {
            let owner_thread = self.log.sender.owner_thread;
            let deadline = Instant::now().checked_add(timeout);
            park_until_ready(owner_thread, deadline, |context| {
                self.poll_next_record(context, should_wait)
            })?
            .unwrap_or(Ok(false))?
        };
        Ok(has_record.then(|| self.decoder.current_entry()))
    }

    /// Begins a blocking read. Returns whether it advanced to a buffered record.
    #[inline]
    pub(super) fn begin_read(&mut self, should_wait: bool) -> Result<bool, Error> {
        if !should_wait {
            // Cancel any pending read, because records may have been appended since its response
            // was created.
            self.cancel_read();
        }
        self.advance_buffered_record()
    }

    #[inline]
    fn advance_buffered_record(&mut self) -> Result<bool, Error> {
        let truncation_count = self.log.sender.get_truncation_count();
        if std::mem::replace(&mut self.last_truncation_count, truncation_count) != truncation_count
        {
            self.decoder.discard_buffered_batches();
            self.cancel_read();
        }
        self.decoder.advance_record()
    }

    /// Advances to the next record. At the end of the log, returns `Poll::Pending` if `should_wait`
    /// is true, and false otherwise.
    pub(super) fn poll_next_record(
        &mut self,
        context: &mut Context<'_>,
        should_wait: bool,
    ) -> Poll<Result<bool, Error>> {
        while !self.advance_buffered_record()? {
            ready!(self.poll_lookups(context))?;
            let pending_read = match &mut self.pending_read {
                Some(pending_read) => pending_read,
                pending_read_slot => pending_read_slot.insert(send_read(
                    &self.log,
                    self.decoder.next_offset,
                    self.is_read_committed,
                    self.validated_truncation_count,
                    should_wait,
                )?),
            };
            let was_long_poll = pending_read.should_wait;
            let response = ready!(Pin::new(&mut pending_read.response).poll(context));
            self.pending_read = None;
            if self.handle_read_response(response)? && !was_long_poll && !should_wait {
                return Poll::Ready(Ok(false));
            }
        }
        Poll::Ready(Ok(true))
    }

    fn poll_lookups(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while let Some(lookup) = self.pending_lookups.front_mut() {
            let response =
                ready!(Pin::new(lookup).poll(context)).inspect_err(|_| self.send_lookups())?;
            self.pending_lookups.pop_front();
            if let Some(offset) = response.get_offset() {
                self.decoder.next_offset = offset;
                self.validated_truncation_count = Some(response.truncation_count);
            }
        }
        Poll::Ready(Ok(()))
    }

    /// Applies the `response` to a read. Returns whether the read reached the end of the log.
    fn handle_read_response(
        &mut self,
        response: Result<ResponseEnvelope, Error>,
    ) -> Result<bool, Error> {
        let offset = self.decoder.next_offset;
        let mut response = match response {
            Err(Error::OffsetOutOfRange(Watermarks { log_start, .. })) if offset < log_start => {
                if self.start != Some(Start::Earliest) {
                    return Err(Error::Overtaken { offset, log_start });
                }
                self.decoder.next_offset = log_start;
                return Ok(false);
            }
            response => response?,
        };
        self.start = None;
        self.validated_truncation_count = Some(response.truncation_count);
        let start = response.start_position;
        self.decoder.transaction_filter = TransactionFilter::AbortedTransactions(AbortList::new(
            std::mem::take(&mut response.aborted_transactions),
        ));
        match response.into_bytes() {
            Ok(batches) => self.decoder.push_batches_at_position(batches, start),
            Err(watermarks) => {
                self.decoder.next_offset = offset.max(watermarks.end(self.is_read_committed));
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline]
    fn cancel_read(&mut self) {
        if let Some(pending_read) = self.pending_read.take() {
            self.log.sender.cancel(pending_read.response.request_id);
        }
    }
}

fn send_read(
    log: &Log,
    offset: Offset,
    is_read_committed: bool,
    validated_truncation_count: Option<u64>,
    should_wait: bool,
) -> Result<PendingRead, Error> {
    let read_request = ReadRequest {
        offset,
        start_position: None,
        max_bytes: READ_BYTES_MAX,
        allows_seek: true,
        isolation: FetchIsolation::from_read_committed(is_read_committed),
        wait_condition: should_wait.then_some(WaitCondition::EndExceeds(offset)),
    };
    let response = log.sender.send_read(log.partition, read_request, validated_truncation_count)?;
    Ok(PendingRead { response, should_wait })
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.cancel_read();
    }
}

impl fmt::Debug for Reader {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut debug_struct = formatter.debug_struct("Reader");
        debug_struct
            .field("log", &self.log)
            .field("next", &self.decoder.next_offset)
            .finish_non_exhaustive()
    }
}
