//! The implementation of a [`Shard`](crate::Shard): stages appends and drives the reactor on the
//! caller's thread.
//!
//! An append is assigned its offset before the partition receives the batch. The offset is correct,
//! because a partition's end offset changes only while the reactor runs, and all staged batches are
//! submitted before the reactor runs.

use std::collections::HashMap;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use super::channel::RequestSender;
use super::reactor::{Reactor, Requester};
use super::record::ValidatedRecords;
use super::staging::StagingPool;
use super::{Log, Record};
use crate::error::Error;
use crate::ids::{Offset, PartitionId};
use crate::request::{Ack, ShardRequest};
use crate::time::CachedClock;

/// The maximum number of additional event loop iterations that one `ShardDriver::poll` call runs.
const POLL_ITERATIONS_MAX: usize = 16;

/// Identifies one partition within the [`Shard`](crate::Shard) that returned it. Passing it to
/// another shard panics.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LogId {
    index: u32,
    shard_id: u32,
}

struct LogSlot {
    log: Log,
    /// The offset of the next append. It is valid only while `next_offset_iteration` equals the
    /// driver's `iteration_number`.
    next_offset: Offset,
    next_offset_iteration: u64,
}

struct ShardWaker {
    sender: RequestSender,
    is_notified: AtomicBool,
}

impl Wake for ShardWaker {
    fn wake(self: Arc<Self>) {
        self.is_notified.store(true, Ordering::SeqCst);
        if self.sender.owner_thread != Some(thread::current().id()) {
            self.sender.notify();
        }
    }
}

pub(super) struct ShardDriver {
    pub(super) reactor: Reactor,
    staging_pool: StagingPool,
    log_slots: Vec<LogSlot>,
    log_ids: HashMap<PartitionId, LogId>,
    /// A random value that distinguishes this shard's `LogId`s from those of other shards.
    shard_id: u32,
    iteration_number: u64,
    clock: CachedClock,
    /// Whether the last `poll` ended with no completion, unsubmitted I/O or queued request.
    is_idle: bool,
    waker: Arc<ShardWaker>,
}

impl ShardDriver {
    pub(super) fn new(reactor: Reactor, sender: RequestSender, budget_bytes: usize) -> Self {
        Self {
            reactor,
            staging_pool: StagingPool::new(budget_bytes),
            log_slots: Vec::new(),
            log_ids: HashMap::new(),
            shard_id: fastrand::u32(..),
            iteration_number: 1,
            clock: CachedClock::default(),
            is_idle: false,
            waker: Arc::new(ShardWaker { sender, is_notified: AtomicBool::new(false) }),
        }
    }

    /// Returns the `LogId` of `log`. Replaces any `Log` of the same partition in `log_slots`,
    /// because the topic's `LogConfig` may have changed since that handle was created.
    pub(super) fn register_log(&mut self, log: Log) -> LogId {
        let new_log_id = LogId { index: self.log_slots.len() as u32, shard_id: self.shard_id };
        let id = *self.log_ids.entry(log.partition).or_insert(new_log_id);
        match self.log_slots.get_mut(id.index as usize) {
            Some(slot) => slot.log = log,
            None => self.log_slots.push(LogSlot {
                log,
                next_offset: Offset(0),
                next_offset_iteration: 0,
            }),
        }
        id
    }

    #[inline(always)]
    fn get_slot_index(&self, id: LogId) -> usize {
        assert!(id.shard_id == self.shard_id, "the LogId belongs to another Shard");
        id.index as usize
    }

    pub(super) fn get_log(&self, id: LogId) -> &Log {
        &self.log_slots[self.get_slot_index(id)].log
    }

    #[inline(always)]
    pub(super) fn stage_records(
        &mut self,
        id: LogId,
        records: &[Record<'_>],
        in_place_length: Option<usize>,
        fill_value: impl FnMut(&mut [u8]),
    ) -> Result<Offset, Error> {
        let index = self.get_slot_index(id);
        if self.reactor.receiver.has_queued_requests() {
            self.receive_queued_requests();
        }
        let LogSlot { log, next_offset, next_offset_iteration } = &mut self.log_slots[index];
        if *next_offset_iteration != self.iteration_number {
            *next_offset = self.reactor.shard_state.get_next_offset(log.partition)?;
            *next_offset_iteration = self.iteration_number;
        }
        let now_ms = self.clock.get_unix_ms();
        let records = ValidatedRecords::new(records, in_place_length, &log.config, now_ms)?;
        let offset = *next_offset;
        let record_count = self.staging_pool.push(index, &log.config, &records, fill_value)?;
        *next_offset = offset.plus(record_count);
        Ok(offset)
    }

    /// Passes queued channel requests to the shard, so that a staged append is not reordered before
    /// an earlier request from a `Log` handle.
    #[cold]
    fn receive_queued_requests(&mut self) {
        self.submit_staged_batches();
        self.reactor
            .receiver
            .receive_all_requests(&mut self.reactor.shard_state, Requester::Channel);
    }

    /// Submits all staged batches to their partitions.
    pub(super) fn submit_staged_batches(&mut self) {
        self.reactor.read_clock();
        let log_slots = &self.log_slots;
        let shard_state = &mut self.reactor.shard_state;
        self.staging_pool.drain_batches(
            |index| &log_slots[index].log.config,
            |index, batch, reserved_bytes| {
                let request = ShardRequest::Append { batch, ack: Ack::Written };
                shard_state.handle_request(
                    Requester::Local(reserved_bytes),
                    log_slots[index].log.partition,
                    request,
                );
            },
        );
        self.iteration_number += 1;
        self.is_idle = false;
        self.clock = CachedClock::default();
    }

    pub(super) fn request_sync(&mut self, id: LogId) {
        self.submit_staged_batches();
        self.reactor.shard_state.handle_request(
            Requester::Local(0),
            self.get_log(id).partition,
            ShardRequest::Sync,
        );
    }

    pub(super) fn has_reached(&self, id: LogId, offset: Offset, ack: Ack) -> Result<bool, Error> {
        let LogSlot { log, next_offset, next_offset_iteration } =
            &self.log_slots[self.get_slot_index(id)];
        match self.reactor.shard_state.has_reached(log.partition, offset, ack) {
            Err(Error::OffsetOutOfRange(_))
                if *next_offset_iteration == self.iteration_number && offset < *next_offset =>
            {
                Ok(false)
            }
            result => result,
        }
    }

    /// Blocks until every staged append has been written or has failed.
    pub(super) fn write_staged_batches(&mut self) -> Result<(), Error> {
        self.block_until(|driver| Ok(driver.staging_pool.queued_bytes == 0))
    }

    /// Blocks until every earlier append has been written. Fails if a write to any log has failed.
    pub(super) fn flush(&mut self) -> Result<(), Error> {
        self.write_staged_batches()?;
        if self.reactor.has_failed_request {
            self.block_until(Self::check_appends_written)?;
            self.reactor.has_failed_request = false;
        }
        Ok(())
    }

    /// Returns whether the last append to each log in `log_slots` has been written, or the error of
    /// a log whose write failed. An ENOSPC error can be transient, because the write is retried.
    fn check_appends_written(&self) -> Result<bool, Error> {
        let mut are_appends_written = true;
        for LogSlot { log, next_offset, .. } in &self.log_slots {
            match self.reactor.shard_state.has_reached(
                log.partition,
                next_offset.plus(-1),
                Ack::Written,
            ) {
                // The append was written, and a later truncation moved the log end offset below
                // `next_offset`.
                Err(Error::OffsetOutOfRange(_)) => {}
                is_written => are_appends_written &= is_written?,
            }
        }
        Ok(are_appends_written)
    }

    fn run_iteration(&mut self) -> Result<(), Error> {
        self.reactor.receive_requests();
        self.reactor.run_iteration()?;
        self.staging_pool.queued_bytes -= std::mem::take(&mut self.reactor.released_bytes);
        self.staging_pool.reclaim_buffers();
        Ok(())
    }

    pub(super) fn poll(&mut self) -> Result<(), Error> {
        self.submit_staged_batches();
        self.run_iteration()?;
        for _ in 0..POLL_ITERATIONS_MAX {
            let has_completions = self.reactor.poll(Some(Duration::ZERO))?;
            if !has_completions
                && !self.reactor.io.needs_poll()
                && self.reactor.receiver.try_sleep()
            {
                self.is_idle = true;
                break;
            }
            self.run_iteration()?;
        }
        Ok(())
    }

    pub(super) fn get_timeout(&self) -> Option<Duration> {
        if self.is_idle && self.staging_pool.is_empty() {
            self.reactor.get_timeout()
        } else {
            Some(Duration::ZERO)
        }
    }

    /// Runs the event loop until `condition` returns true. Writes and awaited syncs execute on the
    /// calling thread.
    pub(super) fn block_until(
        &mut self,
        condition: impl Fn(&Self) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        self.submit_staged_batches();
        self.reactor.io.set_blocking(true);
        let mut run_loop = || {
            self.run_iteration()?;
            while !condition(self)? {
                self.reactor.poll(None)?;
                self.run_iteration()?;
            }
            Ok(())
        };
        let result = run_loop();
        self.reactor.io.set_blocking(false);
        self.submit_pending_io().and(result)
    }

    /// Submits the I/O that the last iteration queued, because the caller's next `poll` may be
    /// delayed indefinitely.
    fn submit_pending_io(&mut self) -> Result<(), Error> {
        if self.reactor.io.needs_poll() { self.poll() } else { Ok(()) }
    }

    /// Runs the event loop until `poll` is ready. Returns `None` if `deadline` passes first.
    pub(super) fn run_until_ready<T>(
        &mut self,
        deadline: Option<Instant>,
        mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
    ) -> Result<Option<T>, Error> {
        self.submit_staged_batches();
        let waker = Waker::from(self.waker.clone());
        let mut remaining_time = None;
        loop {
            self.waker.is_notified.store(false, Ordering::SeqCst);
            let poll_result = poll(&mut Context::from_waker(&waker));
            self.run_iteration()?;
            match poll_result {
                Poll::Ready(output) => return self.submit_pending_io().map(|()| Some(output)),
                Poll::Pending if remaining_time == Some(Duration::ZERO) => {
                    return self.submit_pending_io().map(|()| None);
                }
                Poll::Pending => {}
            }
            remaining_time =
                deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let is_notified = self.waker.is_notified.load(Ordering::SeqCst);
            self.reactor.poll(if is_notified { Some(Duration::ZERO) } else { remaining_time })?;
            self.run_iteration()?;
        }
    }

    pub(super) fn block_on<F: IntoFuture>(&mut self, future: F) -> Result<F::Output, Error> {
        let mut future = pin!(future.into_future());
        Ok(self
            .run_until_ready(None, |context| future.as_mut().poll(context))?
            .expect("a wait without a deadline cannot time out"))
    }
}
