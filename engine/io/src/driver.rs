//! [`Io`], the I/O driver of one event loop, and the selection of its back end.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use crate::backend_driver::BackendDriver;
use crate::compute::{ComputeTask, ComputeThread};
use crate::file_read::ThreadKind;
use crate::plain::EpollDriver;
use crate::ring::UringDriver;
use crate::syscalls;
use crate::{Completion, DurationHistogram, IoCounters, Op, OpOutput};

/// The maximum number of consecutive polls that return only inline completions, without polling the
/// back end.
const SKIPPED_POLLS_MAX: u64 = 7;

/// The kernel interface that an [`Io`] uses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    /// io_uring.
    Ring,
    /// epoll and ordinary system calls.
    Plain,
}

impl Backend {
    /// Returns `Ring` if io_uring is available, or else `Plain` and the reason for the fallback.
    ///
    /// The probe runs on a separate thread. Some time after a ring is closed, the kernel interrupts
    /// the thread that created it, and a socket call with a timeout then fails with EINTR.
    pub fn detect() -> (Self, Option<String>) {
        let probe_thread = std::thread::Builder::new().spawn(Self::probe_ring);
        match probe_thread.map(|thread| thread.join().expect("the io_uring probe thread panicked"))
        {
            Ok(probe_result) => probe_result,
            Err(error) => {
                (Self::Plain, Some(format!("cannot spawn the io_uring probe thread: {error}")))
            }
        }
    }

    fn probe_ring() -> (Self, Option<String>) {
        match UringDriver::new(0) {
            Ok(_) => (Self::Ring, None),
            Err(error) => (Self::Plain, Some(describe_ring_error(&error))),
        }
    }

    /// Returns the back end that [`detect`](Self::detect) selects, and logs the reason for a
    /// fallback.
    pub fn select_backend() -> Self {
        let (backend, reason) = Self::detect();
        if let Some(reason) = reason {
            log_fallback(&reason);
        }
        backend
    }

    /// Like [`select_backend`](Self::select_backend), but probes io_uring on the calling thread,
    /// which must tolerate EINTR. Call it only on a thread that will own an io_uring instance.
    pub fn select_backend_on_current_thread() -> Self {
        let (backend, reason) = Self::probe_ring();
        if let Some(reason) = reason {
            log_fallback(&reason);
        }
        backend
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Ring => "io_uring",
            Self::Plain => "plain",
        })
    }
}

fn log_fallback(reason: &str) {
    tracing::warn!("{reason}; using the plain back end (epoll and ordinary system calls)");
}

fn describe_ring_error(error: &io::Error) -> String {
    let reason = match error.raw_os_error() {
        Some(libc::EPERM | libc::EACCES) => {
            "a seccomp profile (as in Docker's default), a security module or the \
             kernel.io_uring_disabled sysctl forbids it"
        }
        Some(libc::ENOSYS) => "the kernel was built without it, or a sandbox hides it",
        Some(libc::ENOMEM) => "the limit on locked memory (ulimit -l) is too low",
        _ => "ring setup failed",
    };
    format!("io_uring is not available: {reason} ({error})")
}

/// The configuration of an [`Io`].
#[derive(Clone, Copy, Debug)]
pub struct IoOptions {
    /// The requested back end.
    pub backend: Backend,
    /// Whether to fall back to `Backend::Plain` if io_uring setup fails. Each io_uring instance
    /// counts against `RLIMIT_MEMLOCK`, so setup can fail after [`Backend::detect`] has succeeded.
    pub allows_fallback: bool,
    /// Whether the driver may spawn threads for an [`Op::Compute`], and for the plain back end's
    /// blocking disk I/O. If false, those operations block the caller.
    pub allows_helper_threads: bool,
    /// The maximum size of a write that the io_uring back end performs inline, with `pwritev`.
    /// Defaults to 256 KiB. On ext4, io_uring offloads each buffered write to an io-wq worker, which
    /// adds two context switches.
    pub inline_write_bytes: usize,
    /// Whether file slices are sent by sendfile or splice. If false, they are read into memory on
    /// the event loop thread.
    pub zero_copy: bool,
    /// The maximum duration for which `Io::poll` busy-polls for completions before it blocks.
    pub busy_poll_timeout: Duration,
}

impl IoOptions {
    /// Returns the default options for `backend`, with `allows_helper_threads` set to false.
    pub fn new(backend: Backend) -> Self {
        Self {
            backend,
            allows_fallback: false,
            allows_helper_threads: false,
            inline_write_bytes: 256 << 10,
            zero_copy: true,
            busy_poll_timeout: Duration::ZERO,
        }
    }
}

#[derive(Default)]
struct SyncTimings {
    /// The submission time of each in-flight sync, by token.
    start_times: BTreeMap<u64, Instant>,
    histogram: DurationHistogram,
}

/// The I/O driver: submits operations and reaps their completions, on the thread that created it.
///
/// Dropping the driver cancels socket and notifier operations, and waits for disk operations.
pub struct Io {
    backend_driver: Box<dyn BackendDriver>,
    backend: Backend,
    counters: IoCounters,
    zero_copy: bool,
    busy_poll_timeout: Duration,
    busy_poll_time: Duration,
    is_blocking: bool,
    /// `None` if `allows_helper_threads` is false.
    compute_thread: Option<ComputeThread>,
    /// Completions of the operations that ran in `submit`.
    inline_completions: Vec<Completion>,
    /// The sync start times and latency histogram. `None` until `enable_sync_timing` is called.
    sync_timings: Option<Box<SyncTimings>>,
}

impl Io {
    /// Creates a driver with `options`. The back end's worker threads inherit the calling thread's
    /// CPU affinity, so pin the thread first.
    pub fn new(options: IoOptions) -> io::Result<Self> {
        let io = Self::with_driver(match options.backend {
            Backend::Ring => match UringDriver::new(options.inline_write_bytes) {
                Ok(ring) => Box::new(ring),
                Err(error) if options.allows_fallback => {
                    log_fallback(&describe_ring_error(&error));
                    return Self::new(IoOptions { backend: Backend::Plain, ..options });
                }
                Err(error) => {
                    return Err(io::Error::new(error.kind(), describe_ring_error(&error)));
                }
            },
            Backend::Plain => Box::new(EpollDriver::new(options.allows_helper_threads)?),
        });
        Ok(Self {
            backend: options.backend,
            zero_copy: options.zero_copy,
            busy_poll_timeout: options.busy_poll_timeout,
            compute_thread: options.allows_helper_threads.then(ComputeThread::default),
            ..io
        })
    }

    /// Returns the back end in use, which is [`Backend::Plain`] after a fallback.
    pub fn backend(&self) -> Backend {
        self.backend
    }

    pub(crate) fn with_driver(driver: Box<dyn BackendDriver>) -> Self {
        Self {
            backend_driver: driver,
            backend: Backend::Plain,
            counters: IoCounters::default(),
            zero_copy: true,
            busy_poll_timeout: Duration::ZERO,
            busy_poll_time: Duration::ZERO,
            is_blocking: false,
            compute_thread: None,
            inline_completions: Vec::new(),
            sync_timings: None,
        }
    }

    /// Queues `op` under `token`. The operation starts no later than the next [`poll`](Self::poll).
    pub fn submit(&mut self, token: u64, mut op: Op) {
        if let Op::Compute(task) = op {
            return self.submit_compute_task(token, task);
        }
        if op.is_sync() {
            self.counters.sync_count += 1;
            if let Some(sync_timings) = &mut self.sync_timings {
                sync_timings.start_times.insert(token, Instant::now());
            }
        }
        match &mut op {
            Op::Write(_) => self.counters.write_count += 1,
            Op::Send { send_queue, .. } => {
                send_queue.prepare_send(self.zero_copy, &mut self.counters)
            }
            _ => {}
        }
        if self.is_blocking && matches!(op, Op::Write(_) | Op::Sync { is_awaited: true, .. }) {
            let attempt_result =
                syscalls::try_execute_op(&mut op, ThreadKind::Worker, &mut self.counters);
            return self
                .inline_completions
                .push(Completion { token, result: attempt_result.map(|_| OpOutput::Done) });
        }
        self.backend_driver.submit(token, op, &mut self.counters);
    }

    #[cold]
    fn submit_compute_task(&mut self, token: u64, task: ComputeTask) {
        let submit_result = match &mut self.compute_thread {
            Some(compute_thread) => compute_thread.submit_task(task),
            None => Err(task),
        };
        match submit_result {
            Ok(notifier) => self.submit(token, Op::Wait { notifier }),
            Err(ComputeTask(run_task)) => {
                run_task();
                self.inline_completions.push(Completion { token, result: Ok(OpOutput::Done) });
            }
        }
    }

    /// Sets whether the calling thread is blocked on its appends. While `is_blocking` is true, each
    /// `Op::Write`, and each `Op::Sync` with `is_awaited`, runs inline in [`submit`](Self::submit),
    /// which avoids a round trip to a worker thread.
    pub fn set_blocking(&mut self, is_blocking: bool) {
        self.is_blocking = is_blocking;
    }

    /// Whether there are unsubmitted operations or unreported completions that need a
    /// [`poll`](Self::poll). Neither makes the [poll descriptor](Self::clone_poll_fd) readable.
    pub fn needs_poll(&self) -> bool {
        !self.inline_completions.is_empty() || self.backend_driver.needs_poll()
    }

    /// Returns a file descriptor for an external event loop. It becomes readable when
    /// [`poll`](Self::poll) can make progress.
    pub fn clone_poll_fd(&mut self) -> io::Result<OwnedFd> {
        self.backend_driver.clone_poll_fd()
    }

    /// Starts the submitted operations and appends finished ones to `completions`. If none has
    /// finished, waits up to `timeout`, or indefinitely for `None`. May return early with no
    /// completions.
    pub fn poll(
        &mut self,
        timeout: Option<Duration>,
        completions: &mut Vec<Completion>,
    ) -> io::Result<()> {
        let initial_completion_count = completions.len();
        self.reap_completions(timeout, completions)?;
        if let Some(SyncTimings { start_times, histogram }) = self.sync_timings.as_deref_mut()
            && !start_times.is_empty()
        {
            let completed_start_times = completions[initial_completion_count..]
                .iter()
                .filter_map(|completion| start_times.remove(&completion.token));
            completed_start_times.for_each(|start_time| histogram.record(start_time.elapsed(), 1));
        }
        Ok(())
    }

    fn reap_completions(
        &mut self,
        mut timeout: Option<Duration>,
        completions: &mut Vec<Completion>,
    ) -> io::Result<()> {
        self.counters.poll_count += 1;
        if !self.inline_completions.is_empty() {
            completions.append(&mut self.inline_completions);
            if !self.counters.poll_count.is_multiple_of(SKIPPED_POLLS_MAX + 1) {
                return Ok(());
            }
            timeout = Some(Duration::ZERO);
        }
        let spin_timeout =
            timeout.map_or(self.busy_poll_timeout, |timeout| timeout.min(self.busy_poll_timeout));
        if !spin_timeout.is_zero() {
            let initial_completion_count = completions.len();
            let mut spin_start_time = None;
            loop {
                self.backend_driver.poll(Some(Duration::ZERO), completions, &mut self.counters)?;
                // The first iteration submits operations, so it is excluded from `busy_poll_time`.
                let elapsed_time = spin_start_time.get_or_insert_with(Instant::now).elapsed();
                if completions.len() > initial_completion_count || elapsed_time >= spin_timeout {
                    self.busy_poll_time += elapsed_time;
                    timeout = timeout.map(|timeout| timeout.saturating_sub(elapsed_time));
                    break;
                }
            }
            if completions.len() > initial_completion_count || timeout == Some(Duration::ZERO) {
                return Ok(());
            }
        }
        self.backend_driver.poll(timeout, completions, &mut self.counters)
    }

    /// Starts recording sync latencies. After this call, the token of each in-flight sync must be
    /// unique among the in-flight operations.
    pub fn enable_sync_timing(&mut self) {
        self.sync_timings = Some(Box::default());
    }

    /// Returns the recorded sync latencies, each from submission until the completion was reaped.
    pub fn get_sync_latencies(&self) -> DurationHistogram {
        self.sync_timings.as_ref().map(|sync_timings| sync_timings.histogram).unwrap_or_default()
    }

    /// Returns the total time spent busy polling.
    pub fn busy_poll_time(&self) -> Duration {
        self.busy_poll_time
    }

    /// Returns the driver's cumulative counters.
    pub fn counters(&self) -> IoCounters {
        self.counters
    }
}
