//! The plain back end's helper threads, which run blocking disk I/O for the event loop. They are
//! spawned on demand, and inherit the event loop's CPU affinity.

use std::io;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender};

use super::PendingOp;
use crate::file_read::ThreadKind;
use crate::syscalls::{self, AttemptStatus};
use crate::{IoCounters, Notifier};

const THREADS_MAX: usize = 48;
const STACK_BYTES: usize = 256 << 10;

struct WorkerResult {
    pending_op: PendingOp,
    attempt_result: io::Result<AttemptStatus>,
    counters: IoCounters,
}

pub(super) struct WorkerPool {
    pub(super) notifier: Notifier,
    op_sender: Sender<PendingOp>,
    op_receiver: Receiver<PendingOp>,
    result_sender: Sender<WorkerResult>,
    result_receiver: Receiver<WorkerResult>,
    threads: Vec<JoinHandle<()>>,
    in_flight_count: usize,
}

impl WorkerPool {
    pub(super) fn new() -> io::Result<Self> {
        // The channels need no capacity limit, because the callers of `Io::submit` limit the number
        // of in-flight operations.
        let (op_sender, op_receiver) = crossbeam_channel::unbounded();
        let (result_sender, result_receiver) = crossbeam_channel::unbounded();
        Ok(Self {
            notifier: Notifier::new()?,
            op_sender,
            op_receiver,
            result_sender,
            result_receiver,
            threads: Vec::new(),
            in_flight_count: 0,
        })
    }

    pub(super) fn submit_op(&mut self, pending_op: PendingOp) -> io::Result<()> {
        if self.in_flight_count >= self.threads.len() && self.threads.len() < THREADS_MAX {
            match self.start_thread() {
                Ok(thread) => self.threads.push(thread),
                Err(error) if self.threads.is_empty() => return Err(error),
                Err(_) => {}
            }
        }
        self.in_flight_count += 1;
        self.op_sender.send(pending_op).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn start_thread(&self) -> io::Result<JoinHandle<()>> {
        let op_receiver = self.op_receiver.clone();
        let result_sender = self.result_sender.clone();
        let notifier = self.notifier.clone();
        thread::Builder::new().name("uringlog-disk".into()).stack_size(STACK_BYTES).spawn(
            move || {
                for mut pending_op in op_receiver {
                    let mut counters = IoCounters::default();
                    let attempt_result = syscalls::try_execute_op(
                        &mut pending_op.op,
                        ThreadKind::Worker,
                        &mut counters,
                    );
                    // The send cannot fail, because `result_receiver` outlives the worker threads.
                    let _ =
                        result_sender.send(WorkerResult { pending_op, attempt_result, counters });
                    notifier.notify();
                }
            },
        )
    }

    /// Returns each operation that a worker thread has attempted since the last call, with its
    /// result.
    pub(super) fn collect_results(
        &mut self,
        counters: &mut IoCounters,
    ) -> Vec<(PendingOp, io::Result<AttemptStatus>)> {
        // Clear `notifier` before draining `result_receiver`, so that a later result notifies
        // again.
        let _ = self.notifier.clear();
        let mut results = Vec::new();
        for result in self.result_receiver.try_iter() {
            *counters += result.counters;
            results.push((result.pending_op, result.attempt_result));
        }
        self.in_flight_count -= results.len();
        results
    }
}

impl Drop for WorkerPool {
    fn drop(&mut self) {
        // Dropping `op_sender` makes each worker thread exit once the operation queue is empty.
        (self.op_sender, _) = crossbeam_channel::bounded(0);
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}
