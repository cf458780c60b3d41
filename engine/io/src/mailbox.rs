//! Bounded, lock-free message passing between cores.
//!
//! The messages that one core sends to another in one event loop iteration are delivered in order,
//! as one batch. No sender blocks: if the destination queue is full, the batch stays in the
//! sender's outbox, which the sender must bound by admission control. A flush notifies only a core
//! that has set `is_sleeping`.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering, fence};

use crossbeam_queue::ArrayQueue;

use crate::Notifier;

const MESSAGE_BATCHES_MAX: usize = 256;

struct Inbox<M> {
    batches: ArrayQueue<Vec<M>>,
    is_sleeping: AtomicBool,
    notifier: Notifier,
}

/// A handle with which any thread can send messages to the cores.
pub struct MailboxSender<M>(Arc<[Inbox<M>]>);

impl<M> Clone for MailboxSender<M> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<M> MailboxSender<M> {
    /// Sends `message` to `core` immediately. Returns `Err(message)` if the inbox of `core` is
    /// full.
    pub fn send(&self, core: usize, message: M) -> Result<(), M> {
        self.0[core].batches.push(vec![message]).map_err(|mut batch| batch.remove(0))?;
        self.0[core].notifier.notify();
        Ok(())
    }

    /// Signals every core's notifier, so that each event loop runs an iteration.
    pub fn notify_all(&self) {
        self.0.iter().for_each(|inbox| inbox.notifier.notify());
    }
}

/// One core's inbox, and its outboxes to the other cores.
pub struct Mailbox<M> {
    core_index: usize,
    sender: MailboxSender<M>,
    outboxes: Vec<Vec<M>>,
    /// The indexes of the cores whose outboxes are not empty.
    pending_core_indexes: Vec<usize>,
}

/// Creates connected mailboxes for `core_count` cores, indexed from 0.
pub fn create_mailboxes<M>(core_count: usize) -> io::Result<(MailboxSender<M>, Vec<Mailbox<M>>)> {
    let create_inbox = |_| {
        let batches = ArrayQueue::new(MESSAGE_BATCHES_MAX);
        Ok(Inbox { batches, is_sleeping: AtomicBool::new(false), notifier: Notifier::new()? })
    };
    let sender = MailboxSender((0..core_count).map(create_inbox).collect::<io::Result<_>>()?);
    let create_mailbox = |core_index| Mailbox {
        core_index,
        sender: sender.clone(),
        outboxes: (0..core_count).map(|_| Vec::new()).collect(),
        pending_core_indexes: Vec::new(),
    };
    let mailboxes = (0..core_count).map(create_mailbox).collect();
    Ok((sender, mailboxes))
}

impl<M> Mailbox<M> {
    fn inbox(&self) -> &Inbox<M> {
        &self.sender.0[self.core_index]
    }

    /// Returns the notifier on which this core's event loop must keep an
    /// [`Op::Wait`](crate::Op::Wait) in flight.
    pub fn notifier(&self) -> Notifier {
        self.inbox().notifier.clone()
    }

    /// Queues `message` for `core` until the next [`flush`](Self::flush).
    pub fn send(&mut self, core: usize, message: M) {
        if self.outboxes[core].is_empty() {
            self.pending_core_indexes.push(core);
        }
        self.outboxes[core].push(message);
    }

    /// Moves each non-empty outbox to its destination core's inbox. Returns false if an inbox was
    /// full, in which case the caller must call `flush` again.
    pub fn flush(&mut self) -> bool {
        self.pending_core_indexes.retain(|&core| {
            let inbox = &self.sender.0[core];
            let outbox = &mut self.outboxes[core];
            if let Err(batch) = inbox.batches.push(std::mem::take(outbox)) {
                *outbox = batch;
                return true;
            }
            // Pairs with the fence in `try_sleep`: either the receiver sees the batch, or the
            // sender sees `is_sleeping`.
            fence(Ordering::SeqCst);
            if inbox.is_sleeping.load(Ordering::Relaxed)
                && inbox.is_sleeping.swap(false, Ordering::Relaxed)
            {
                inbox.notifier.notify();
            }
            false
        });
        self.pending_core_indexes.is_empty()
    }

    /// Removes and returns the oldest message batch in this core's inbox.
    pub fn receive(&mut self) -> Option<Vec<M>> {
        self.inbox().batches.pop()
    }

    /// Sets `is_sleeping`, so that senders notify this core. Returns false if the inbox is not
    /// empty, in which case the event loop must not sleep.
    pub fn try_sleep(&mut self) -> bool {
        self.inbox().is_sleeping.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        self.inbox().batches.is_empty()
    }

    /// Clears `is_sleeping`, so that senders skip the notification.
    pub fn mark_running(&mut self) {
        self.inbox().is_sleeping.store(false, Ordering::Relaxed);
    }
}
