//! Validates the compressed batches of a Produce request, on worker threads if they expand to more
//! than a reactor may decompress in one iteration.
//!
//! A request that also exceeds `SHARED_WORKER_BYTES_MAX` moves to the `WorkerClass::Oversized` thread, so that
//! highly compressible input delays neither a reactor nor ordinary large requests.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::BytesMut;
use crossbeam_channel::{Receiver, Sender};
use uringlog_storage::batch::{BatchError, BatchValidation};
use uringlog_storage::config::LogConfig;

use super::{CrashGuard, InternalResponse, ReactorMessage, RequestId, SharedState};

/// The limit on the decompressed bytes of one Produce request. Once it is reached, the request's
/// remaining batches are rejected.
pub(crate) const DECOMPRESSED_BYTES_MAX: usize = 256 << 20;
/// The validation budget of one request on a `WorkerClass::Shared` thread.
const SHARED_WORKER_BYTES_MAX: usize = 16 << 20;
const MAILBOX_RETRY_INTERVAL: Duration = Duration::from_millis(1);

/// A batch that needs a codec.
#[derive(Debug)]
pub(crate) struct CodecBatch {
    /// The index of the batch in `ProduceRequestView::partitions`.
    pub(crate) entry_index: usize,
    pub(crate) frame_range: Range<usize>,
    pub(crate) config: Arc<LogConfig>,
}

/// A Produce request's frame, and the progress of its validation.
#[derive(Debug, Default)]
pub(crate) struct RequestValidation {
    pub(crate) frame: BytesMut,
    pub(crate) now_ms: i64,
    /// After a complete validation, the batches beyond `DECOMPRESSED_BYTES_MAX`.
    pub(crate) remaining_batches: VecDeque<CodecBatch>,
    /// Each validated batch, with its result.
    pub(crate) results: VecDeque<(CodecBatch, Result<BatchValidation, BatchError>)>,
    pub(crate) decompressed_bytes: usize,
}

impl RequestValidation {
    /// Validates the remaining batches that fit in `budget_bytes`. Returns whether the validation is
    /// complete.
    pub(crate) fn validate_batches(
        &mut self,
        budget_bytes: &mut usize,
        scratch_buffer: &mut Vec<u8>,
    ) -> bool {
        while self.decompressed_bytes < DECOMPRESSED_BYTES_MAX
            && let Some(batch) = self.remaining_batches.front()
        {
            if *budget_bytes == 0 {
                return false;
            }
            let bytes = &self.frame[batch.frame_range.clone()];
            let result = BatchValidation::try_validate(
                bytes,
                &batch.config,
                self.now_ms,
                budget_bytes,
                scratch_buffer,
            );
            let Some(result) = result.transpose() else { return false };
            self.decompressed_bytes += scratch_buffer.len();
            self.results.extend(self.remaining_batches.pop_front().map(|batch| (batch, result)));
        }
        true
    }
}

#[derive(Clone, Copy)]
enum WorkerClass {
    /// One thread for each core.
    Shared,
    /// One thread, without a budget.
    Oversized,
}

struct ValidationTask {
    shared: Arc<SharedState>,
    request_id: RequestId,
    validation: Box<RequestValidation>,
}

/// The validation threads. They start on first use, and exit when the pool is dropped.
#[derive(Default)]
pub(crate) struct ValidationPool {
    /// The task queue of each `WorkerClass` whose threads have started. Each connection has at most
    /// one task.
    task_senders: Mutex<[Option<Sender<ValidationTask>>; 2]>,
}

impl ValidationPool {
    /// Completes `validation` on a worker thread, and sends it back as the response to `request_id`.
    pub(crate) fn submit_validation(
        shared: &Arc<SharedState>,
        request_id: RequestId,
        validation: Box<RequestValidation>,
    ) {
        ValidationTask { shared: shared.clone(), request_id, validation }
            .submit(WorkerClass::Shared);
    }

    fn get_task_sender(
        &self,
        class: WorkerClass,
        cores: &[usize],
    ) -> io::Result<Sender<ValidationTask>> {
        let mut task_senders = self.task_senders.lock().expect("no thread panics with this lock");
        if let Some(task_sender) = &task_senders[class as usize] {
            return Ok(task_sender.clone());
        }
        let (task_sender, task_receiver) = crossbeam_channel::unbounded();
        let thread_count = match class {
            WorkerClass::Shared => cores.len(),
            WorkerClass::Oversized => 1,
        };
        for _ in 0..thread_count {
            let task_receiver = task_receiver.clone();
            let cores = cores.to_vec();
            std::thread::Builder::new()
                .name("uringlog-codec".into())
                .spawn(move || run_worker(class, &cores, task_receiver))?;
        }
        Ok(task_senders[class as usize].insert(task_sender).clone())
    }
}

impl ValidationTask {
    fn submit(self, class: WorkerClass) {
        match self.shared.validation_pool.get_task_sender(class, &self.shared.settings.cores) {
            // The send fails only after every worker has panicked, which stops the broker.
            Ok(task_sender) => drop(task_sender.send(self)),
            Err(error) => {
                tracing::warn!("cannot start a thread to decompress batches: {error}");
                self.send_response();
            }
        }
    }

    fn send_response(self) {
        let mut message = ReactorMessage::Response(
            self.request_id,
            InternalResponse::Validation(self.validation),
        );
        while let Err(unsent_message) =
            self.shared.mailbox_sender.send(self.request_id.core.into(), message)
            && !self.shared.has_crashed.load(Ordering::Relaxed)
        {
            message = unsent_message;
            std::thread::sleep(MAILBOX_RETRY_INTERVAL);
        }
    }
}

fn run_worker(class: WorkerClass, cores: &[usize], task_receiver: Receiver<ValidationTask>) {
    // After a failure, the thread stays on the core of the reactor that started it.
    let _ = uringlog_io::cores::restrict_current_thread(cores);
    for mut task in task_receiver {
        let mut crash_guard = CrashGuard::new(task.shared.clone());
        let mut budget_bytes = match class {
            WorkerClass::Shared => SHARED_WORKER_BYTES_MAX,
            WorkerClass::Oversized => usize::MAX,
        };
        match task.validation.validate_batches(&mut budget_bytes, &mut Vec::new()) {
            true => task.send_response(),
            false => task.submit(WorkerClass::Oversized),
        }
        crash_guard.disarm();
    }
}
