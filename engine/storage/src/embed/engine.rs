//! [`Engine`]: one reactor per core, each on its own pinned thread.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{fmt, io};

use uringlog_io::{Backend, IoOptions, cores};

use super::catalog::TopicCatalog;
use super::reactor::{Reactor, ReactorSpec, RecoveryOutcomes};
use super::{Log, Options, Pending, Topic, TopicOptions};
use crate::error::Error;
use crate::journal::JournalSet;
use crate::recovery::RecoveryReport;

/// The time for which `wait_for_writers` waits per acknowledged durable request, so that the
/// writers' next appends share one sync.
const LINGER_PER_WRITER: Duration = Duration::from_micros(25);
const LINGER_MAX: Duration = Duration::from_micros(400);

/// The number of consecutive durable appends or syncs after which the reactor syncs inline, because
/// an inline sync is then unlikely to delay a request of another kind.
const INLINE_SYNC_THRESHOLD: usize = 64;

/// A data directory served by dedicated threads. Clones are handles to the same engine.
///
/// The engine runs until it is [closed](Self::close), or until its last clone, [`Log`] and
/// [`Reader`](crate::Reader) are dropped. The last drop closes the engine and blocks until it has
/// stopped.
///
/// ```
/// # use uringlog_storage::*;
/// # let directory = tempfile::tempdir().unwrap();
/// let engine = Engine::open(directory.path())?;
/// let orders = engine.topic("orders", &TopicOptions::default().partitions(8))?;
/// let (partition, offset) = orders.append(Record::new("paid").key("order-17"), Ack::Durable)?;
/// println!("partition {partition}, offset {}", offset.wait()?);
/// engine.close()?;
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Engine(Arc<EngineInner>);

struct EngineInner {
    backend: Backend,
    recovery_report: RecoveryReport,
    runtime: Mutex<Option<EngineRuntime>>,
}

struct EngineRuntime {
    catalog: TopicCatalog,
    is_stopping: Arc<AtomicBool>,
    threads: Vec<JoinHandle<Result<(), Error>>>,
}

impl Engine {
    /// Opens or creates the data directory at `path`, and runs crash recovery. A corrupt partition
    /// is left offline: see [`recovery_report`](Self::recovery_report).
    pub fn open(path: impl AsRef<Path>) -> Result<Self, Error> {
        Self::open_with(path, &Options::default())
    }

    /// Like [`open`](Self::open), but uses `options` instead of `Options::default()`.
    pub fn open_with(path: impl AsRef<Path>, options: &Options) -> Result<Self, Error> {
        options.validate()?;
        let backend = options.backend.unwrap_or_else(Backend::select_backend);
        let mut selected_cores = options.cores.clone();
        cores::check_cores_allowed(&selected_cores).map_err(Error::invalid)?;
        if selected_cores.is_empty() {
            selected_cores.extend(cores::get_allowed_cores()?.last());
        }
        let io_options = IoOptions {
            allows_helper_threads: true,
            allows_fallback: options.backend.is_none(),
            ..IoOptions::new(backend)
        };
        let (catalog, reactor_specs, journals) =
            TopicCatalog::open(path.as_ref(), options, io_options, selected_cores.len())?;
        let journals = Arc::new(journals);
        let (ready_sender, ready_receiver) = mpsc::channel();
        let mut runtime =
            EngineRuntime { catalog, is_stopping: Arc::default(), threads: Vec::new() };
        let spawn_result =
            reactor_specs.into_iter().zip(selected_cores).try_for_each(|(spec, core)| {
                let journals = journals.clone();
                let ready_sender = ready_sender.clone();
                let is_stopping = runtime.is_stopping.clone();
                let thread_builder = thread::Builder::new().name(format!("uringlog-{core}"));
                runtime.threads.push(thread_builder.spawn(move || {
                    run_reactor(core, spec, journals, ready_sender, &is_stopping)
                })?);
                io::Result::Ok(())
            });
        drop(ready_sender);
        let (outcomes, backends): (Vec<Vec<_>>, Vec<_>) = ready_receiver.iter().unzip();
        let backend = if backends.contains(&Backend::Plain) { Backend::Plain } else { backend };
        if spawn_result.is_err() || outcomes.len() < runtime.threads.len() {
            runtime.stop_threads()?;
            return Err(spawn_result.err().map_or(Error::Closed, Error::from));
        }
        let start_result = runtime.catalog.complete_startup(&journals, outcomes.concat());
        let recovery_report = start_result.clone().unwrap_or_default();
        let runtime = Mutex::new(Some(runtime));
        // If `start_result` is an error, dropping `engine` stops its threads.
        let engine = Self(Arc::new(EngineInner { backend, recovery_report, runtime }));
        start_result.map(|_| engine)
    }

    /// Returns the logs that recovery truncated, rebuilt or took offline when the engine was
    /// opened.
    pub fn recovery_report(&self) -> &RecoveryReport {
        &self.0.recovery_report
    }

    /// Returns the log of the single-partition topic `name`, creating the topic if it does not
    /// exist.
    pub fn log(&self, name: &str) -> Result<Log, Error> {
        Ok(self.topic(name, &TopicOptions::default().partitions(1))?.logs()[0].clone())
    }

    /// Returns the topic `name`. Blocks while the topic is created, or updated with the settings in
    /// `options`.
    pub fn topic(&self, name: &str, options: &TopicOptions) -> Result<Topic, Error> {
        let mut runtime = self.0.lock();
        let logs = runtime.as_mut().ok_or(Error::Closed)?.catalog.open_logs(
            name,
            options,
            &mut Pending::wait,
        )?;
        let attach_engine = |log| Log { _engine: Some(self.0.clone()), ..log };
        Ok(Topic::new(logs.into_iter().map(attach_engine), options))
    }

    /// Returns the I/O back end, which is [`Backend::Plain`] if the reactor on any core has fallen
    /// back from io_uring.
    pub fn backend(&self) -> Backend {
        self.0.backend
    }

    /// Executes all queued requests, syncs every log, and releases the directory lock. Later calls
    /// on other handles return [`Error::Closed`].
    pub fn close(self) -> Result<(), Error> {
        self.0.lock().take().map_or(Ok(()), EngineRuntime::close)
    }
}

impl EngineInner {
    fn lock(&self) -> MutexGuard<'_, Option<EngineRuntime>> {
        self.runtime.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for EngineInner {
    fn drop(&mut self) {
        let Some(runtime) = self.lock().take() else { return };
        let is_reactor_thread = runtime
            .threads
            .iter()
            .any(|join_handle| join_handle.thread().id() == thread::current().id());
        let close_engine = move || {
            if let Err(error) = runtime.close() {
                tracing::error!("{error}");
            }
        };
        // A waker called by a reactor can drop the task that owns the last handle, and a thread
        // cannot join itself.
        if is_reactor_thread { drop(thread::spawn(close_engine)) } else { close_engine() }
    }
}

impl EngineRuntime {
    fn stop_threads(&mut self) -> Result<(), Error> {
        self.is_stopping.store(true, Ordering::SeqCst);
        self.catalog.senders.iter().for_each(|sender| sender.notify());
        let build_panic_error = || Error::OutcomeUnknown("an engine thread panicked".into());
        let join_results: Vec<_> = self.threads.drain(..).map(JoinHandle::join).collect();
        join_results
            .into_iter()
            .try_for_each(|join_result| join_result.map_err(|_| build_panic_error())?)
    }

    fn close(mut self) -> Result<(), Error> {
        self.stop_threads()?;
        self.catalog.close()
    }
}

fn run_reactor(
    core_index: usize,
    spec: ReactorSpec,
    journals: Arc<JournalSet>,
    ready_sender: mpsc::Sender<(RecoveryOutcomes, Backend)>,
    is_stopping: &AtomicBool,
) -> Result<(), Error> {
    cores::pin_current_thread(core_index)?;
    cores::set_short_time_slice();
    let (mut reactor, outcomes) = Reactor::start(spec, &journals)?;
    let _ = ready_sender.send((outcomes, reactor.io.backend()));
    drop((journals, ready_sender));
    while !is_stopping.load(Ordering::SeqCst) {
        reactor.poll(None)?;
        reactor.receive_requests();
        reactor.io.set_blocking(
            reactor.receiver.consecutive_durable_request_count >= INLINE_SYNC_THRESHOLD,
        );
        reactor.run_iteration()?;
        wait_for_writers(&mut reactor);
    }
    reactor.io.set_blocking(false);
    reactor.close()
}

/// Waits up to `LINGER_MAX` for the writers acknowledged in this iteration to append again.
/// Otherwise the first append would start its own sync, and delay the other writers' appends.
fn wait_for_writers(reactor: &mut Reactor) {
    let expected_request_count = std::mem::take(&mut reactor.receiver.durable_response_count);
    if expected_request_count > 1 && reactor.shard_state.is_idle() {
        let deadline =
            Instant::now() + LINGER_MAX.min(LINGER_PER_WRITER * expected_request_count as u32);
        while reactor.receiver.queued_message_count() < expected_request_count
            && Instant::now() < deadline
        {
            thread::yield_now();
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Engine").field("backend", &self.0.backend).finish_non_exhaustive()
    }
}
