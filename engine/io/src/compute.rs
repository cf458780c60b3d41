//! Runs a job's long computations on a helper thread, so that they do not block the event loop.

use std::sync::mpsc;
use std::{fmt, io, thread};

use crate::Notifier;

/// The closure of an [`Op::Compute`](crate::Op::Compute). It must not panic.
pub struct ComputeTask(pub(crate) Box<dyn FnOnce() + Send>);

impl fmt::Debug for ComputeTask {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("ComputeTask").finish_non_exhaustive()
    }
}

/// One thread, so that at most one task's memory is allocated. It starts on first use, and exits
/// once this handle is dropped and its tasks have run.
#[derive(Default)]
pub(crate) struct ComputeThread {
    task_sender: Option<mpsc::Sender<(ComputeTask, Notifier)>>,
}

impl ComputeThread {
    /// Queues `task`, and returns the notifier that is signalled once it has run. Returns `task` if
    /// the thread or the notifier cannot be created.
    pub(crate) fn submit_task(&mut self, task: ComputeTask) -> Result<Notifier, ComputeTask> {
        let (Ok(notifier), Ok(task_sender)) = (Notifier::new(), self.get_task_sender()) else {
            return Err(task);
        };
        task_sender.send((task, notifier.clone())).map(|()| notifier).map_err(|error| error.0.0)
    }

    fn get_task_sender(&mut self) -> io::Result<mpsc::Sender<(ComputeTask, Notifier)>> {
        if let Some(task_sender) = &self.task_sender {
            return Ok(task_sender.clone());
        }
        let (task_sender, task_receiver) = mpsc::channel::<(ComputeTask, Notifier)>();
        thread::Builder::new().name("uringlog-compute".into()).spawn(move || {
            for (ComputeTask(run_task), notifier) in task_receiver {
                run_task();
                notifier.notify();
            }
        })?;
        Ok(self.task_sender.insert(task_sender).clone())
    }
}
