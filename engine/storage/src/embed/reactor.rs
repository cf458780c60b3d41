//! The event loop of an embedded shard: its partition state, I/O driver and request channel.

use std::io;
use std::time::Duration;

use uringlog_io::{Completion, Io, IoOptions, Notifier, Op};

use super::Options;
use super::channel::RequestReceiver;
use crate::error::Error;
use crate::ids::PartitionId;
use crate::journal::JournalSet;
use crate::recovery::RecoveryOutcome;
use crate::shard::{ShardOptions, ShardState};
use crate::time::Clock;
use crate::topic::PartitionSpec;

const NOTIFIER_TOKEN: u64 = 1 << 60;

pub(super) type RecoveryOutcomes = Vec<(PartitionId, RecoveryOutcome)>;

/// The origin of a request, to which its response is routed.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Requester {
    Channel(u64),
    /// A staged request from the `Shard`'s caller, with the number of bytes that it reserves.
    Local(usize),
}

pub(super) struct Reactor {
    pub(super) shard_state: ShardState<Requester>,
    pub(super) receiver: RequestReceiver,
    pub(super) io: Io,
    /// The bytes reserved by completed `Local` requests that `ShardDriver` has not yet subtracted
    /// from `queued_bytes`.
    pub(super) released_bytes: usize,
    /// Whether a `Local` request has failed since the last successful `ShardDriver::flush`.
    pub(super) has_failed_request: bool,
    notifier: Notifier,
    clock: Clock,
    completions: Vec<Completion>,
}

/// The arguments of `Reactor::start`.
pub(super) struct ReactorSpec {
    pub(super) io_options: IoOptions,
    pub(super) shard_options: ShardOptions,
    pub(super) partition_specs: Vec<PartitionSpec>,
    pub(super) notifier: Notifier,
    pub(super) receiver: RequestReceiver,
}

pub(super) fn build_shard_options(
    data_directory: &std::path::Path,
    options: &Options,
) -> ShardOptions {
    let mut shard_options = ShardOptions::new(data_directory);
    shard_options.min_free_bytes = options.min_free_bytes;
    shard_options.retention_interval = options.retention_interval;
    // Reuse the offsets of a torn tail: embedders use offsets as consecutive indexes, and the
    // recovery report lists the removed offsets.
    shard_options.skips_torn_offsets = false;
    if !options.scrub_enabled {
        shard_options.scrub.burst_bytes = 0;
    }
    shard_options
}

impl Reactor {
    /// Creates a reactor and recovers the partitions of `spec`. Also returns the recovery outcome
    /// of each partition that had an invalid file.
    pub(super) fn start(
        spec: ReactorSpec,
        journals: &JournalSet,
    ) -> io::Result<(Self, RecoveryOutcomes)> {
        let ReactorSpec { io_options, shard_options, partition_specs, notifier, receiver } = spec;
        let mut io = Io::new(io_options)?;
        let clock = Clock::default();
        let (mut shard_state, offline_partitions) =
            ShardState::recover(&mut io, &shard_options, partition_specs, journals, clock.now())?;
        let mut recovery_outcomes = std::mem::take(&mut shard_state.recovery_outcomes);
        recovery_outcomes.extend(
            offline_partitions.into_iter().map(|(id, error)| (id, RecoveryOutcome::Offline(error))),
        );
        io.submit(NOTIFIER_TOKEN, Op::Wait { notifier: notifier.clone() });
        let mut reactor = Self {
            shard_state,
            receiver,
            io,
            released_bytes: 0,
            has_failed_request: false,
            notifier,
            clock,
            completions: Vec::new(),
        };
        // The disk's free space must be measured before the first append is accepted.
        reactor.run_until_idle()?;
        Ok((reactor, recovery_outcomes))
    }

    pub(super) fn read_clock(&mut self) {
        self.shard_state.set_time(self.clock.now());
    }

    /// Applies the reaped completions, submits new I/O, and dispatches responses.
    pub(super) fn run_iteration(&mut self) -> io::Result<()> {
        for completion in self.completions.drain(..) {
            if completion.token == NOTIFIER_TOKEN {
                completion.result?;
                self.io.submit(NOTIFIER_TOKEN, Op::Wait { notifier: self.notifier.clone() });
            } else {
                self.shard_state.handle_completion(completion);
            }
        }
        // Dispatch responses first, because `ShardState::run_iteration` may block on an inline
        // write or sync.
        self.dispatch_responses();
        loop {
            self.shard_state.run_iteration(&mut self.io);
            if !self.dispatch_responses() {
                return Ok(());
            }
        }
    }

    /// Routes the shard's responses to their requesters. Returns whether it routed any response.
    fn dispatch_responses(&mut self) -> bool {
        let mut has_responses = false;
        while let Some((requester, response)) = self.shard_state.poll_response() {
            match requester {
                Requester::Channel(request_id) => self.receiver.handle_response(
                    &mut self.shard_state,
                    request_id,
                    requester,
                    response,
                ),
                // `has_reached` and `flush` report a failed `Local` request, by reading the
                // partition's state.
                Requester::Local(reserved_bytes) => {
                    self.released_bytes += reserved_bytes;
                    self.has_failed_request |= response.is_err();
                }
            }
            has_responses = true;
        }
        has_responses
    }

    pub(super) fn receive_requests(&mut self) {
        self.receiver.receive_requests(&mut self.shard_state, Requester::Channel);
    }

    /// Returns the time until the shard's next timer deadline.
    pub(super) fn get_timeout(&self) -> Option<Duration> {
        let deadline = self.shard_state.next_deadline()?;
        Some(deadline.saturating_sub(self.clock.get_monotonic_time()))
    }

    /// Submits I/O and, if no request is queued, waits for the lesser of `max_timeout` and
    /// `get_timeout()`. Returns whether any operation completed.
    pub(super) fn poll(&mut self, max_timeout: Option<Duration>) -> io::Result<bool> {
        let timeout = match max_timeout == Some(Duration::ZERO) || !self.receiver.try_sleep() {
            true => Some(Duration::ZERO),
            false => self.get_timeout().into_iter().chain(max_timeout).min(),
        };
        self.io.poll(timeout, &mut self.completions)?;
        self.receiver.mark_running();
        self.read_clock();
        Ok(!self.completions.is_empty())
    }

    fn run_until_idle(&mut self) -> io::Result<()> {
        self.run_iteration()?;
        while !self.shard_state.is_idle() {
            self.io.poll(None, &mut self.completions)?;
            self.read_clock();
            self.run_iteration()?;
        }
        Ok(())
    }

    /// Executes the queued requests, then syncs and checkpoints every partition.
    pub(super) fn close(&mut self) -> Result<(), Error> {
        self.receiver.receive_all_requests(&mut self.shard_state, Requester::Channel);
        // Requests deferred until a truncation completes must run before the shard is closed.
        self.run_until_idle()?;
        self.shard_state.close();
        self.run_until_idle()?;
        let build_unsynced_error = || {
            Error::OutcomeUnknown("some appends were not synced because of a disk I/O error".into())
        };
        self.shard_state.is_synced().then_some(()).ok_or_else(build_unsynced_error)
    }
}
