//! Jobs: sequences of file operations, written as `async` functions and polled by the event loop.
//!
//! A job owns its inputs, has one operation in flight at a time, and returns an owned result for
//! the event loop to apply. It may await only its [`Disk`], so it needs no waker or runtime.

use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use slab::Slab;

use crate::{Completion, Disk, Io, Op};

type Job<'a, T> = Pin<Box<dyn Future<Output = T> + 'a>>;

/// A set of queued and running jobs, each of which returns a `T`.
pub struct JobSet<'a, T> {
    first_token: u64,
    concurrency: usize,
    disk: Disk,
    queued_jobs: VecDeque<Job<'a, T>>,
    running_jobs: Slab<Job<'a, T>>,
    pending_ops: Vec<(u64, Op)>,
    results: VecDeque<T>,
}

impl<'a, T> JobSet<'a, T> {
    /// Creates a set that runs up to `concurrency` jobs at a time. Their operations use the 2^32
    /// tokens starting at `first_token`.
    pub fn new(first_token: u64, concurrency: usize) -> Self {
        Self {
            first_token,
            concurrency,
            queued_jobs: VecDeque::new(),
            disk: Disk::new(),
            running_jobs: Slab::new(),
            pending_ops: Vec::new(),
            results: VecDeque::new(),
        }
    }

    /// Queues `job`. If fewer than `concurrency` jobs are running, polls `job` until it awaits its
    /// first `Op`.
    pub fn spawn<F: Future<Output = T> + 'a>(&mut self, job: impl FnOnce(Disk) -> F) {
        self.queued_jobs.push_back(Box::pin(job(self.disk.clone())));
        self.start_queued_jobs();
    }

    fn start_queued_jobs(&mut self) {
        while self.running_jobs.len() < self.concurrency
            && let Some(job) = self.queued_jobs.pop_front()
        {
            let job_key = self.running_jobs.insert(job);
            self.poll_job(job_key);
        }
    }

    /// Resumes the job that is waiting for `completion`.
    pub fn handle_completion(&mut self, completion: Completion) {
        self.disk.set_response(completion.result);
        self.poll_job((completion.token - self.first_token) as usize);
        self.start_queued_jobs();
    }

    fn poll_job(&mut self, job_key: usize) {
        match self.running_jobs[job_key].as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => {
                drop(self.running_jobs.remove(job_key));
                self.results.push_back(result);
            }
            Poll::Pending => {
                let op = self
                    .disk
                    .take_request()
                    .expect("a job awaited a future other than a Disk operation");
                self.pending_ops.push((self.first_token + job_key as u64, op));
            }
        }
    }

    /// Submits the jobs' pending operations to `io`.
    pub fn submit_ops(&mut self, io: &mut Io) {
        for (token, op) in self.pending_ops.drain(..) {
            io.submit(token, op);
        }
    }

    /// Removes and returns the oldest queued job result.
    pub fn pop_result(&mut self) -> Option<T> {
        self.results.pop_front()
    }

    /// Whether no job is running and no result is queued.
    pub fn is_idle(&self) -> bool {
        self.running_jobs.is_empty() && self.results.is_empty()
    }
}

/// Runs `job` for each of `inputs`, `concurrency` at a time, and returns the results in completion
/// order. `io` must have no other operation in flight.
pub fn run_jobs<I, T>(
    io: &mut Io,
    concurrency: usize,
    inputs: impl IntoIterator<Item = I>,
    job: impl AsyncFn(&Disk, I) -> T,
) -> io::Result<Vec<T>> {
    let mut inputs = inputs.into_iter();
    let job = &job;
    let mut job_set = JobSet::new(0, concurrency);
    let mut completions = Vec::new();
    loop {
        while job_set.running_jobs.len() < concurrency
            && let Some(input) = inputs.next()
        {
            job_set.spawn(|disk| async move { job(&disk, input).await });
        }
        if job_set.running_jobs.is_empty() {
            return Ok(job_set.results.into());
        }
        job_set.submit_ops(io);
        io.poll(None, &mut completions)?;
        completions.drain(..).for_each(|completion| job_set.handle_completion(completion));
    }
}

/// Runs `job` to completion. `io` must have no other operation in flight.
pub fn block_on<T>(io: &mut Io, job: impl AsyncFnOnce(&Disk) -> T) -> io::Result<T> {
    let mut results = run_jobs(io, 1, [job], async |disk, job| job(disk).await)?;
    Ok(results.remove(0))
}
