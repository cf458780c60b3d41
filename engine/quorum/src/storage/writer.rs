//! The queue of writes to the controller directory.
//!
//! A dedicated thread executes the writes in order, so that disk latency does not delay heartbeats. After one write has
//! failed, no later write is executed.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use tokio::sync::oneshot;
use uringlog_io::{Backend, Disk, Io, IoOptions, block_on, is_resource_exhausted};

const RETRY_BACKOFF: Duration = Duration::from_millis(100);

pub(super) type WriteJob = Box<dyn FnOnce(&mut WriteExecutor) + Send>;

/// The consumer of the Raft write queue. `create_io` selects the real or the simulated disk.
pub(super) struct WriteExecutor {
    directory: PathBuf,
    create_io: Box<dyn Fn() -> io::Result<Io>>,
    retry_backoff: Duration,
    has_failed: bool,
}

impl WriteExecutor {
    pub(super) fn new(
        directory: PathBuf,
        create_io: impl Fn() -> io::Result<Io> + 'static,
        retry_backoff: Duration,
    ) -> Self {
        Self { directory, create_io: Box::new(create_io), retry_backoff, has_failed: false }
    }

    /// Runs `job`, and retries every `retry_backoff` while disk space or file descriptors are
    /// exhausted, until `is_stopping` is set.
    fn execute_job(
        &mut self,
        job: impl AsyncFn(&Disk, &Path) -> io::Result<()>,
        is_stopping: &AtomicBool,
    ) -> io::Result<()> {
        if self.has_failed {
            let directory = self.directory.display();
            return Err(io::Error::other(format!("an earlier write to {directory} has failed")));
        }
        let mut has_warned = false;
        loop {
            let result = (self.create_io)().and_then(|mut io| {
                block_on(&mut io, async |disk| job(disk, &self.directory).await)?
            });
            match result {
                Err(error)
                    if is_resource_exhausted(&error) && !is_stopping.load(Ordering::Relaxed) =>
                {
                    if !std::mem::replace(&mut has_warned, true) {
                        tracing::warn!(
                            "cannot write the metadata log in {}, retrying: {error}",
                            self.directory.display()
                        );
                    }
                    thread::sleep(self.retry_backoff);
                }
                result => {
                    self.has_failed = result.is_err();
                    return result;
                }
            }
        }
    }
}

/// The producer side of the Raft write queue.
#[derive(Clone)]
pub(crate) struct RaftWriter {
    jobs: mpsc::Sender<WriteJob>,
    is_stopping: Arc<AtomicBool>,
}

impl RaftWriter {
    /// Creates a write queue without a thread. The caller passes each received job to a [`WriteExecutor`].
    pub(super) fn create_queue() -> (Self, mpsc::Receiver<WriteJob>) {
        let (jobs, receiver) = mpsc::channel();
        (Self { jobs, is_stopping: Arc::default() }, receiver)
    }

    /// Creates a write queue, and a thread that writes to `directory` until every clone of the `RaftWriter` is dropped.
    pub(crate) fn start_thread(directory: PathBuf) -> io::Result<Self> {
        let (writer, jobs) = Self::create_queue();
        thread::Builder::new().name("uringlog-raft".into()).spawn(move || {
            let create_io = || Io::new(IoOptions::new(Backend::Plain));
            let mut executor = WriteExecutor::new(directory, create_io, RETRY_BACKOFF);
            jobs.into_iter().for_each(|job| job(&mut executor));
        })?;
        Ok(writer)
    }

    /// Queues `job`, which must be idempotent, and calls `on_complete` with its result.
    pub(super) fn enqueue_job(
        &self,
        job: impl AsyncFn(&Disk, &Path) -> io::Result<()> + Send + 'static,
        on_complete: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        let is_stopping = self.is_stopping.clone();
        // If the writer thread has panicked, `on_complete` is dropped, which closes the caller's result channel.
        let _ = self
            .jobs
            .send(Box::new(move |executor| on_complete(executor.execute_job(job, &is_stopping))));
    }

    /// Queues `job` immediately, and returns a future of its result. Dropping the future does not
    /// cancel `job`.
    pub(super) fn submit_job<J>(
        &self,
        job: J,
    ) -> impl Future<Output = io::Result<()>> + Send + use<J>
    where
        J: AsyncFn(&Disk, &Path) -> io::Result<()> + Send + 'static,
    {
        let (sender, receiver) = oneshot::channel();
        self.enqueue_job(job, |result| _ = sender.send(result));
        async { receiver.await.map_err(io::Error::other)? }
    }

    /// Sets `is_stopping`, so that a job fails instead of retrying when disk space or file
    /// descriptors are exhausted.
    pub(crate) fn disable_retries(&self) {
        self.is_stopping.store(true, Ordering::Relaxed);
    }

    /// Waits for the queued jobs and fails all later jobs, since the data directory is about to be unlocked.
    pub(crate) async fn shutdown(self) {
        let _ = self.submit_job(async |_, _| Err(io::ErrorKind::Interrupted.into())).await;
    }
}
