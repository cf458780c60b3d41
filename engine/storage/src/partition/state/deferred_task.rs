//! Tracks a timer-driven task: the timer sets `is_due`, which remains true until the task starts.
//! At most one timer is pending.

#[derive(Default)]
pub(super) struct DeferredTask {
    is_scheduled: bool,
    is_due: bool,
}

impl DeferredTask {
    pub(super) fn is_due(&self) -> bool {
        self.is_due
    }

    /// Sets `is_scheduled`. Returns `true` if no timer was pending, in which case the caller must
    /// start a timer.
    pub(super) fn mark_scheduled(&mut self) -> bool {
        !std::mem::replace(&mut self.is_scheduled, true)
    }

    pub(super) fn handle_timer(&mut self) {
        self.is_scheduled = false;
        self.is_due = true;
    }

    /// Sets `is_due` without waiting for the timer.
    pub(super) fn mark_due(&mut self) {
        self.is_due = true;
    }

    pub(super) fn clear_due_flag(&mut self) {
        self.is_due = false;
    }
}
