//! The plain back end, which uses epoll and synchronous system calls. Each operation is attempted
//! at submission. A socket operation that would block is registered with epoll, and a blocking disk
//! operation runs on a helper thread.

mod workers;

use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd, RawFd};
use std::time::Duration;

use foldhash::HashMap;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};

use self::workers::WorkerPool;
use crate::backend_driver::BackendDriver;
use crate::file_read::ThreadKind;
use crate::op::Readiness;
use crate::syscalls::{self, AttemptStatus};
use crate::{Completion, IoCounters, Op};

const EVENTS_MAX: usize = 256;
/// The epoll user data of the worker pool's notifier. All other registrations use their file
/// descriptor as user data.
const WORKER_NOTIFIER_TOKEN: u64 = u64::MAX;

struct PendingOp {
    token: u64,
    op: Op,
}

pub(crate) struct EpollDriver {
    epoll: Epoll,
    /// The blocked read and write operations of each descriptor, indexed by `Readiness`.
    blocked_ops: HashMap<RawFd, [Option<PendingOp>; 2]>,
    worker_pool: Option<WorkerPool>,
    completions: Vec<Completion>,
}

impl EpollDriver {
    pub(crate) fn new(allows_helper_threads: bool) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        let worker_pool = allows_helper_threads.then(WorkerPool::new).transpose()?;
        if let Some(worker_pool) = &worker_pool {
            epoll.add(
                worker_pool.notifier.as_eventfd(),
                EpollEvent::new(EpollFlags::EPOLLIN, WORKER_NOTIFIER_TOKEN),
            )?;
        }
        Ok(Self { epoll, blocked_ops: HashMap::default(), worker_pool, completions: Vec::new() })
    }

    fn execute_op(&mut self, mut pending_op: PendingOp, counters: &mut IoCounters) {
        let thread_kind =
            if self.worker_pool.is_some() { ThreadKind::Reactor } else { ThreadKind::Worker };
        let attempt_result = syscalls::try_execute_op(&mut pending_op.op, thread_kind, counters);
        self.handle_attempt(pending_op, attempt_result);
    }

    fn handle_attempt(&mut self, pending_op: PendingOp, attempt_result: io::Result<AttemptStatus>) {
        let token = pending_op.token;
        let dispatch_result =
            match (attempt_result, pending_op.op.get_poll_interest(), &mut self.worker_pool) {
                (Ok(AttemptStatus::Done(output)), ..) => {
                    return self.completions.push(Completion { token, result: Ok(output) });
                }
                (Ok(AttemptStatus::NeedsWorker), _, Some(worker_pool)) => {
                    worker_pool.submit_op(pending_op)
                }
                (Ok(AttemptStatus::NeedsWorker), _, None) => {
                    unreachable!("an attempt on ThreadKind::Worker returned NeedsWorker")
                }
                (Err(error), Some((fd, readiness)), _)
                    if error.kind() == io::ErrorKind::WouldBlock =>
                {
                    let fd = fd.as_raw_fd();
                    self.blocked_ops.entry(fd).or_default()[readiness as usize] = Some(pending_op);
                    return self.rearm_fd(fd);
                }
                (Err(error), ..) => Err(error),
            };
        if let Err(error) = dispatch_result {
            self.completions.push(Completion { token, result: Err(error) });
        }
    }

    /// Registers `fd` with `EPOLLONESHOT` for the readiness events of its `blocked_ops`.
    fn rearm_fd(&mut self, fd: RawFd) {
        let Some(pending_ops) = self.blocked_ops.get(&fd) else { return };
        let iter_interests = || {
            pending_ops.iter().flatten().filter_map(|pending_op| pending_op.op.get_poll_interest())
        };
        let Some((borrowed_fd, _)) = iter_interests().next() else {
            self.blocked_ops.remove(&fd);
            return;
        };
        let epoll_flags = iter_interests()
            .fold(EpollFlags::EPOLLONESHOT, |epoll_flags, (_, readiness)| {
                epoll_flags | to_epoll_flags(readiness)
            });
        let mut event = EpollEvent::new(epoll_flags, fd as u64);
        let arm_result = match self.epoll.modify(borrowed_fd, &mut event) {
            Err(Errno::ENOENT) => self.epoll.add(borrowed_fd, event),
            result => result,
        };
        if let Err(errno) = arm_result {
            for PendingOp { token, .. } in
                self.blocked_ops.remove(&fd).into_iter().flatten().flatten()
            {
                self.completions.push(Completion { token, result: Err(errno.into()) });
            }
        }
    }

    fn wait_for_events(
        &self,
        timeout: Option<Duration>,
        events: &mut [EpollEvent],
    ) -> nix::Result<usize> {
        let timeout_ms = match timeout {
            None => PollTimeout::NONE,
            // epoll_wait has millisecond resolution, so shorter timeouts use ppoll on the epoll
            // descriptor.
            Some(timeout) if !timeout.is_zero() && timeout < Duration::from_millis(1) => {
                let mut poll_fds = [PollFd::new(self.epoll.0.as_fd(), PollFlags::POLLIN)];
                nix::poll::ppoll(&mut poll_fds, Some(timeout.into()), None)?;
                PollTimeout::ZERO
            }
            Some(timeout) => PollTimeout::try_from(timeout).unwrap_or(PollTimeout::MAX),
        };
        self.epoll.wait(events, timeout_ms)
    }

    fn handle_event(&mut self, event: &EpollEvent, counters: &mut IoCounters) {
        let fd = event.data() as RawFd;
        for readiness in [Readiness::Readable, Readiness::Writable] {
            let event_mask =
                to_epoll_flags(readiness) | EpollFlags::EPOLLERR | EpollFlags::EPOLLHUP;
            if event.events().intersects(event_mask)
                && let Some(pending_ops) = self.blocked_ops.get_mut(&fd)
                && let Some(pending_op) = pending_ops[readiness as usize].take()
            {
                self.execute_op(pending_op, counters);
            }
        }
        self.rearm_fd(fd);
    }
}

fn to_epoll_flags(readiness: Readiness) -> EpollFlags {
    match readiness {
        Readiness::Readable => EpollFlags::EPOLLIN,
        Readiness::Writable => EpollFlags::EPOLLOUT,
    }
}

impl BackendDriver for EpollDriver {
    fn submit(&mut self, token: u64, op: Op, counters: &mut IoCounters) {
        self.execute_op(PendingOp { token, op }, counters);
    }

    fn poll(
        &mut self,
        timeout: Option<Duration>,
        completions: &mut Vec<Completion>,
        counters: &mut IoCounters,
    ) -> io::Result<()> {
        let timeout = if self.completions.is_empty() { timeout } else { Some(Duration::ZERO) };
        let mut events = [EpollEvent::empty(); EVENTS_MAX];
        let event_count = match self.wait_for_events(timeout, &mut events) {
            Err(Errno::EINTR) => 0,
            result => result?,
        };
        for event in &events[..event_count] {
            match &mut self.worker_pool {
                Some(worker_pool) if event.data() == WORKER_NOTIFIER_TOKEN => {
                    for (pending_op, attempt_result) in worker_pool.collect_results(counters) {
                        self.handle_attempt(pending_op, attempt_result);
                    }
                }
                _ => self.handle_event(event, counters),
            }
        }
        completions.append(&mut self.completions);
        Ok(())
    }

    fn needs_poll(&self) -> bool {
        !self.completions.is_empty()
    }

    fn clone_poll_fd(&mut self) -> io::Result<OwnedFd> {
        self.epoll.0.try_clone()
    }
}
