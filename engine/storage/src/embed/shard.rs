//! [`Shard`]: a reactor that the caller drives on its own thread.

use std::os::fd::OwnedFd;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fmt, thread};

use uringlog_io::{Backend, IoOptions};

use super::catalog::TopicCatalog;
use super::driver::{LogId, ShardDriver};
use super::reactor::Reactor;
use super::record::adapt_fill_once;
use super::{Entry, Log, Options, Reader, Record, Start, Topic, TopicOptions};
use crate::error::Error;
use crate::ids::Offset;
use crate::recovery::RecoveryReport;
use crate::request::Ack;

/// A data directory, served on the caller's thread. A shard spawns no thread and sets no CPU
/// affinity.
///
/// An append only *stages* its record in a preallocated buffer, and returns the offset. Writes,
/// syncs and reads happen only in [`poll`](Self::poll) and in the blocking methods. Call `poll` or
/// a blocking method after appending, and again when the [`descriptor`](Self::descriptor) is
/// readable or the [`timeout`](Self::timeout) has elapsed. Readers see a record once it is written.
///
/// ```
/// # use uringlog_storage::*;
/// # let directory = tempfile::tempdir().unwrap();
/// let mut shard = Shard::open(directory.path())?;
/// let log = shard.log("wal")?;
/// let offset = shard.append(log, "debit 10")?;
/// shard.wait(log, offset, Ack::Durable)?;
///
/// let mut reader = shard.reader(log, Start::Earliest);
/// assert_eq!(shard.try_next(&mut reader)?.unwrap().offset, offset);
/// shard.close()?;
/// # Ok::<(), Error>(())
/// ```
pub struct Shard {
    driver: ShardDriver,
    /// The topic catalog, or `None` after `shutdown`. The catalog holds the directory lock, so it
    /// must be dropped after `driver`.
    catalog: Option<TopicCatalog>,
    backend: Backend,
    recovery_report: RecoveryReport,
}

impl Shard {
    /// Opens or creates the data directory at `path`, and runs crash recovery. A corrupt partition
    /// is left offline: see [`recovery_report`](Self::recovery_report).
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_with(path, &Options::default())
    }

    /// Like [`open`](Self::open), but uses `options` instead of `Options::default()`.
    /// [`Options::cores`] is ignored.
    pub fn open_with(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        options.validate()?;
        let backend = options.backend.unwrap_or_else(Backend::select_backend_on_current_thread);
        // Disable inline writes, because a write of any size can block on the disk and `poll` must
        // not block.
        let io_options = IoOptions {
            inline_write_bytes: 0,
            allows_fallback: options.backend.is_none(),
            ..IoOptions::new(backend)
        };
        let (mut catalog, mut reactor_specs, journals) =
            TopicCatalog::open(path.as_ref(), options, io_options, 1)?;
        let (reactor, outcomes) = Reactor::start(reactor_specs.remove(0), &journals)?;
        let recovery_report = catalog.complete_startup(&journals, outcomes)?;
        catalog.senders[0].owner_thread = Some(thread::current().id());
        let backend = reactor.io.backend();
        let driver = ShardDriver::new(reactor, catalog.senders[0].clone(), options.memory_bytes);
        Ok(Self { driver, catalog: Some(catalog), backend, recovery_report })
    }

    /// Returns the logs that recovery truncated, rebuilt or took offline when the shard was opened.
    pub fn recovery_report(&self) -> &RecoveryReport {
        &self.recovery_report
    }

    /// Returns the log of the single-partition topic `topic_name`, creating the topic if it does not
    /// exist.
    pub fn log(&mut self, topic_name: &str) -> Result<LogId, Error> {
        Ok(self.topic(topic_name, &TopicOptions::default().partitions(1))?.logs()[0])
    }

    /// Returns the topic `topic_name`. Blocks while the topic is created, or updated with the settings in
    /// `options`.
    pub fn topic(
        &mut self,
        topic_name: &str,
        options: &TopicOptions,
    ) -> Result<Topic<LogId>, Error> {
        let catalog = self.catalog.as_mut().ok_or(Error::Closed)?;
        let driver = &mut self.driver;
        let logs = catalog.open_logs(topic_name, options, &mut |pending_response| {
            driver.block_on(pending_response)?
        })?;
        Ok(Topic::new(logs.into_iter().map(|log| driver.register_log(log)), options))
    }

    /// Stages `record` and returns its offset. Staging a record of up to 128 KiB makes no
    /// allocation or system call.
    ///
    /// After [`Error::QueueFull`], call [`poll`](Self::poll) or [`flush`](Self::flush) and retry.
    #[inline]
    pub fn append<'a>(
        &mut self,
        log: LogId,
        record: impl Into<Record<'a>>,
    ) -> Result<Offset, Error> {
        self.driver.stage_records(log, &[record.into()], None, |_| {})
    }

    /// Stages `records` at consecutive offsets, atomically: after a crash, all or none are present.
    /// Returns the offset of the first record.
    pub fn append_batch(&mut self, log: LogId, records: &[Record<'_>]) -> Result<Offset, Error> {
        self.driver.stage_records(log, records, None, |_| {})
    }

    /// Stages `record` with a value of `value_length` bytes, which `fill_value` writes in place.
    #[inline]
    pub fn append_with(
        &mut self,
        log: LogId,
        record: Record<'_>,
        value_length: usize,
        fill_value: impl FnOnce(&mut [u8]),
    ) -> Result<Offset, Error> {
        self.driver.stage_records(log, &[record], Some(value_length), adapt_fill_once(fill_value))
    }

    /// Requests a sync of `log`, which the next poll starts. Without this call, a sync starts
    /// within a second of a write.
    pub fn sync(&mut self, log: LogId) {
        self.driver.request_sync(log);
    }

    /// Whether the record at `offset` has reached the durability level `ack`. Returns
    /// [`Error::OutcomeUnknown`] if a write or a sync has failed.
    pub fn has_reached(&self, log: LogId, offset: Offset, ack: Ack) -> Result<bool, Error> {
        self.driver.has_reached(log, offset, ack)
    }

    /// Blocks until the record at `offset` has reached the durability level `ack`. The write and
    /// the sync run on the calling thread.
    pub fn wait(&mut self, log: LogId, offset: Offset, ack: Ack) -> Result<(), Error> {
        if !self.has_reached(log, offset, ack)? {
            if ack == Ack::Durable {
                self.sync(log);
            }
            self.driver.block_until(|driver| driver.has_reached(log, offset, ack))?;
        }
        Ok(())
    }

    /// Blocks until the staged records of every log have been written. Returns
    /// [`Error::OutcomeUnknown`] for as long as a failed write leaves any appended record
    /// unwritten.
    pub fn flush(&mut self) -> Result<(), Error> {
        self.driver.flush()
    }

    /// Submits staged appends, and handles completed I/O and expired timers. On io_uring, `poll`
    /// never blocks on the disk. On the plain back end, it blocks for each write or sync that it
    /// starts.
    pub fn poll(&mut self) -> Result<(), Error> {
        self.driver.poll()
    }

    /// Returns a file descriptor for an external event loop. The descriptor becomes readable when
    /// [`poll`](Self::poll) can make progress.
    pub fn descriptor(&mut self) -> Result<OwnedFd, Error> {
        Ok(self.driver.reactor.io.clone_poll_fd()?)
    }

    /// Returns the maximum time until the next [`poll`](Self::poll) if the descriptor does not
    /// become readable, or `None` if there is no limit.
    pub fn timeout(&self) -> Option<Duration> {
        self.driver.get_timeout()
    }

    /// Returns a `Log` handle to `log`, for other threads and for futures. The handle's requests
    /// complete only while this shard's event loop runs.
    pub fn handle(&self, log: LogId) -> Log {
        self.driver.get_log(log).clone()
    }

    /// Returns a reader of `log` at `start`, like [`Log::reader`]. The reader can be used on any
    /// thread. [`Start::Latest`] is resolved at the next poll.
    pub fn reader(&self, log: LogId, start: Start) -> Reader {
        self.driver.get_log(log).reader(start)
    }

    /// Returns the next record of `reader`, like [`Reader::try_next`], but runs the shard's event
    /// loop. Staged records are written first.
    pub fn try_next<'r>(&mut self, reader: &'r mut Reader) -> Result<Option<Entry<'r>>, Error> {
        self.read_next_entry(reader, false, Duration::MAX)
    }

    /// Returns the next record of `reader` within `timeout`, like [`Reader::next_timeout`], but
    /// runs the shard's event loop while waiting.
    pub fn next_timeout<'r>(
        &mut self,
        reader: &'r mut Reader,
        timeout: Duration,
    ) -> Result<Option<Entry<'r>>, Error> {
        self.read_next_entry(reader, true, timeout)
    }

    fn read_next_entry<'r>(
        &mut self,
        reader: &'r mut Reader,
        should_wait: bool,
        timeout: Duration,
    ) -> Result<Option<Entry<'r>>, Error> {
        let has_record = reader.begin_read(should_wait)? || {
            let deadline = Instant::now().checked_add(timeout);
            if !should_wait {
                self.driver.write_staged_batches()?;
            }
            self.driver
                .run_until_ready(deadline, |context| reader.poll_next_record(context, should_wait))?
                .unwrap_or(Ok(false))?
        };
        Ok(has_record.then(|| reader.decoder.current_entry()))
    }

    /// Deletes the records of `log` before `offset`, like [`Log::trim`], but blocks until the trim
    /// completes. Staged records are written first.
    pub fn trim(&mut self, log: LogId, offset: Offset) -> Result<Offset, Error> {
        self.driver.write_staged_batches()?;
        self.block_on(self.handle(log).trim(offset)?)?
    }

    /// Truncates `log` to `offset`, like [`Log::cut`], but blocks until the truncation completes.
    pub fn cut(&mut self, log: LogId, offset: Offset) -> Result<(), Error> {
        self.block_on(self.handle(log).cut(offset)?)?
    }

    /// Returns the range from the start offset of `log` to the offset of its next append.
    pub fn bounds(&mut self, log: LogId) -> Result<std::ops::Range<Offset>, Error> {
        self.driver.write_staged_batches()?;
        let pending_start_offset = self.handle(log).start()?;
        let pending_end_offset = self.handle(log).end()?;
        Ok(self.block_on(pending_start_offset)??..self.block_on(pending_end_offset)??)
    }

    /// Runs the shard's event loop until `future` is ready, and returns the future's output.
    pub fn block_on<F: IntoFuture>(&mut self, future: F) -> Result<F::Output, Error> {
        self.driver.block_on(future)
    }

    /// Returns the I/O back end in use.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    /// Writes and syncs all appended records, and releases the directory lock. Dropping the shard
    /// also closes it, but logs any error instead of returning it.
    pub fn close(mut self) -> Result<(), Error> {
        self.shutdown()
    }

    fn shutdown(&mut self) -> Result<(), Error> {
        let Some(catalog) = self.catalog.take() else { return Ok(()) };
        self.driver.submit_staged_batches();
        self.driver.reactor.close().and_then(|()| catalog.close())
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        if let Err(error) = self.shutdown() {
            tracing::error!("{error}");
        }
    }
}

impl fmt::Debug for Shard {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Shard").field("backend", &self.backend).finish_non_exhaustive()
    }
}
