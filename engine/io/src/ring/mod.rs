//! The io_uring back end: the ring and its in-flight operations.
//!
//! Each operation has at most one entry in the kernel, and stays in `in_flight_ops` until that
//! entry has completed. This keeps alive all the memory to which the entry points.

mod in_flight;
mod pipes;

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::{Duration, Instant};

use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{IoUring, Probe, opcode, squeue};
use slab::Slab;

use self::in_flight::{InFlightOp, OpStep};
use self::pipes::PipePool;
use crate::backend_driver::BackendDriver;
use crate::{Completion, IoCounters, Notifier, Op, OpOutput, syscalls};

const SUBMISSION_ENTRY_COUNT: u32 = 512;
const COMPLETION_ENTRY_COUNT: u32 = 4096;
/// The maximum number of io-wq workers for regular files. Syncs and ext4's buffered writes share
/// these workers, so the value must exceed a shard's number of in-flight syncs.
const BOUNDED_WORKERS_MAX: u32 = 64;
/// The limit on io-wq workers for sockets and other descriptors.
const UNBOUNDED_WORKERS_MAX: u32 = 16;
/// The minimum duration at which an inline write is assumed to have blocked on disk I/O. Such a
/// write disables inline writes for `INLINE_WRITE_BACKOFF_FACTOR` times its duration, so blocked
/// writes take at most 4% of the event loop's time.
const BLOCKED_WRITE_THRESHOLD: Duration = Duration::from_millis(2);
const INLINE_WRITE_BACKOFF_FACTOR: u32 = 25;
/// The user data of cancellation entries, which have no key in `in_flight_ops`.
const CANCEL_TOKEN: u64 = u64::MAX;

pub(crate) struct UringDriver {
    ring: IoUring,
    in_flight_ops: Slab<InFlightOp>,
    /// Entries that did not fit in the submission queue.
    overflow_entries: VecDeque<squeue::Entry>,
    /// Completions that the next poll returns.
    completions: Vec<Completion>,
    reaped_cqes: Vec<(u64, i32)>,
    pipe_pool: PipePool,
    inline_write_bytes: usize,
    /// The time at which inline writes resume, after an inline write took at least
    /// `BLOCKED_WRITE_THRESHOLD`.
    inline_resume_time: Instant,
    /// Whether the last poll returned completions without calling `io_uring_enter`.
    has_skipped_enter_call: bool,
    /// Whether submission queue entries have been pushed since the last `io_uring_enter`.
    has_unsubmitted_entries: bool,
    /// The eventfd that the kernel signals on each completion. `clone_poll_fd` registers it.
    notifier: Option<Notifier>,
}

impl UringDriver {
    pub(crate) fn new(inline_write_bytes: usize) -> io::Result<Self> {
        let mut builder = IoUring::builder();
        builder.setup_cqsize(COMPLETION_ENTRY_COUNT);
        // From Linux 6.1, DEFER_TASKRUN defers completion work until `io_uring_enter`.
        let mut deferred_builder = builder.clone();
        deferred_builder.setup_single_issuer().setup_defer_taskrun();
        let ring = match deferred_builder.build(SUBMISSION_ENTRY_COUNT) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {
                builder.build(SUBMISSION_ENTRY_COUNT)?
            }
            result => result?,
        };
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        if !probe.is_supported(opcode::MkDirAt::CODE) {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "the io_uring back end needs Linux 5.15 or later",
            ));
        }
        ring.submitter()
            .register_iowq_max_workers(&mut [BOUNDED_WORKERS_MAX, UNBOUNDED_WORKERS_MAX])?;
        ring.submitter().register_iowq_aff(&crate::cores::get_affinity()?)?;
        Ok(Self {
            ring,
            in_flight_ops: Slab::new(),
            overflow_entries: VecDeque::new(),
            completions: Vec::new(),
            reaped_cqes: Vec::new(),
            pipe_pool: PipePool::default(),
            inline_write_bytes,
            inline_resume_time: Instant::now(),
            has_skipped_enter_call: false,
            has_unsubmitted_entries: false,
            notifier: None,
        })
    }

    fn handle_step(&mut self, op_key: usize, step: io::Result<OpStep>) {
        let result = match step {
            Ok(OpStep::Submit(entry)) => return self.push_entry(entry.user_data(op_key as u64)),
            Ok(OpStep::Done(output)) => Ok(output),
            Err(error) => Err(error),
        };
        self.completions
            .push(Completion { token: self.in_flight_ops.remove(op_key).token, result });
    }

    fn push_entry(&mut self, entry: squeue::Entry) {
        self.has_unsubmitted_entries = true;
        if !self.overflow_entries.is_empty()
            // SAFETY: `entry` points only to memory of its `InFlightOp`, which outlives the entry.
            || unsafe { self.ring.submission().push(&entry) }.is_err()
        {
            self.overflow_entries.push_back(entry);
        }
    }

    /// Submits the queued entries, waits up to `timeout`, and moves the CQEs to `reaped_cqes`.
    fn enter_kernel(&mut self, mut timeout: Option<Duration>) -> io::Result<()> {
        // `clear` fails only if no notification was pending.
        let _ = self.notifier.as_ref().map(Notifier::clear);
        let mut submission_queue = self.ring.submission();
        while self
            .overflow_entries
            .front()
            // SAFETY: each entry points only to memory of its `InFlightOp`, which outlives the entry.
            .is_some_and(|entry| unsafe { submission_queue.push(entry) }.is_ok())
        {
            self.overflow_entries.pop_front();
        }
        let queued_entry_count = submission_queue.len() as u32;
        drop(submission_queue);
        if !self.overflow_entries.is_empty() || !self.completions.is_empty() {
            timeout = Some(Duration::ZERO);
        }
        let submitter = self.ring.submitter();
        let enter_result = match timeout {
            None => submitter.submit_and_wait(1),
            Some(Duration::ZERO) => {
                // Deferred completion work runs only under GETEVENTS, even with no wait.
                let enter_flags = io_uring::EnterFlags::GETEVENTS.bits();
                // SAFETY: the `io_uring_enter` argument is `None`, so the kernel reads no pointer.
                unsafe {
                    submitter.enter::<libc::sigset_t>(queued_entry_count, 0, enter_flags, None)
                }
            }
            Some(timeout) => {
                let timeout = Timespec::from(timeout);
                submitter.submit_with_args(1, &SubmitArgs::new().timespec(&timeout))
            }
        };
        if let Err(error) = enter_result {
            let transient_errnos = [libc::ETIME, libc::EINTR, libc::EBUSY, libc::EAGAIN];
            if !error.raw_os_error().is_some_and(|errno| transient_errnos.contains(&errno)) {
                return Err(error);
            }
        }
        self.has_unsubmitted_entries =
            !self.overflow_entries.is_empty() || !self.ring.submission().is_empty();
        self.reaped_cqes
            .extend(self.ring.completion().map(|entry| (entry.user_data(), entry.result())));
        Ok(())
    }
}

impl BackendDriver for UringDriver {
    fn submit(&mut self, token: u64, mut op: Op, counters: &mut IoCounters) {
        if let Op::Write(write) = &mut op
            && write.is_within_inline_limit(self.inline_write_bytes)
            && let start_time = Instant::now()
            && start_time >= self.inline_resume_time
        {
            let result = syscalls::write_all(write, counters).map(|()| OpOutput::Done);
            let write_time = start_time.elapsed();
            if write_time >= BLOCKED_WRITE_THRESHOLD {
                self.inline_resume_time = start_time + write_time * INLINE_WRITE_BACKOFF_FACTOR;
            }
            return self.completions.push(Completion { token, result });
        }
        let op_key = self.in_flight_ops.insert(InFlightOp::new(token, op));
        let step = self.in_flight_ops[op_key].build_next_step(&mut self.pipe_pool, counters);
        self.handle_step(op_key, step);
    }

    fn poll(
        &mut self,
        timeout: Option<Duration>,
        completions: &mut Vec<Completion>,
        counters: &mut IoCounters,
    ) -> io::Result<()> {
        // Handling a queued completion often submits a send, which can then share the next
        // `io_uring_enter`. At most one consecutive `io_uring_enter` call is skipped.
        self.has_skipped_enter_call = !self.has_skipped_enter_call && !self.completions.is_empty();
        if !self.has_skipped_enter_call {
            self.enter_kernel(timeout)?;
        }
        let mut reaped_cqes = std::mem::take(&mut self.reaped_cqes);
        for (op_key, result) in reaped_cqes.drain(..) {
            let op_key = op_key as usize;
            let step =
                self.in_flight_ops[op_key].handle_completion(result, &mut self.pipe_pool, counters);
            self.handle_step(op_key, step);
        }
        self.reaped_cqes = reaped_cqes;
        completions.append(&mut self.completions);
        Ok(())
    }

    fn needs_poll(&self) -> bool {
        self.has_unsubmitted_entries || self.has_skipped_enter_call || !self.completions.is_empty()
    }

    /// Returns a duplicate of an eventfd registered with the ring, because deferred completion work
    /// does not make the ring's own descriptor readable.
    fn clone_poll_fd(&mut self) -> io::Result<OwnedFd> {
        let notifier = match &self.notifier {
            Some(notifier) => notifier,
            None => {
                let notifier = Notifier::new()?;
                self.ring.submitter().register_eventfd(notifier.as_eventfd().as_raw_fd())?;
                self.notifier.insert(notifier)
            }
        };
        // Notify once, because operations may have completed before the eventfd was registered.
        notifier.notify();
        notifier.as_eventfd().try_clone_to_owned()
    }
}

impl Drop for UringDriver {
    fn drop(&mut self) {
        self.completions.clear();
        let pollable_ops =
            self.in_flight_ops.iter().filter(|(_, in_flight_op)| in_flight_op.is_pollable());
        let build_cancel_entry =
            |(op_key, _)| opcode::AsyncCancel::new(op_key as u64).build().user_data(CANCEL_TOKEN);
        self.overflow_entries.extend(pollable_ops.map(build_cancel_entry));
        while !self.in_flight_ops.is_empty() {
            if self.enter_kernel(None).is_err() {
                // Leak `in_flight_ops`, because the kernel may still access their buffers.
                return std::mem::forget(std::mem::take(&mut self.in_flight_ops));
            }
            for (op_key, result) in
                self.reaped_cqes.drain(..).filter(|(op_key, _)| *op_key != CANCEL_TOKEN)
            {
                self.in_flight_ops.remove(op_key as usize).discard_result(result);
            }
        }
    }
}
