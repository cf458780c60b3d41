//! The event loop of one core. Each iteration dispatches I/O completions and mailbox messages,
//! fires timers, serves connections, writes the shard's staged batches, and submits the new I/O.
//!
//! A reactor blocks only in `Io::poll`, and only when it is idle. `MESSAGE_BATCHES_MAX` and
//! `DISPATCH_ROUNDS_MAX` bound each iteration.

mod acceptor;
mod background;
mod balancer;
mod connections;
mod coordination;
mod dispatch;
mod load_meter;
mod migration;
mod replication;

use std::io;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use slab::Slab;
use uringlog_cluster::admin::CommandResult;
use uringlog_io::{Io, IoCounters, Mailbox, Op, Socket};
use uringlog_storage::raw::{
    DirectoryMetadata, JournalSet, PartitionId, PartitionSpec, RequestReceiver, ScrubOptions,
    ShardOptions, ShardState, compute_compaction_key_count,
};

use self::acceptor::Acceptor;
use self::background::BackgroundCompletions;
use self::balancer::LoadBalancer;
use self::connections::ClientConnections;
use self::coordination::CoordinatorRuntime;
use self::migration::OutgoingMigration;
use self::replication::ReplicationRuntime;
use crate::context::{
    AdmissionControl, CompletionSource, ReactorContext, ReactorMessage, RequestId, Router,
    SharedState, WaitingFetchLimiter,
};
use crate::settings::Settings;
use crate::standalone::StandaloneController;

/// The maximum number of mailbox batches in one event loop iteration.
const MESSAGE_BATCHES_MAX: usize = 64;
const DISPATCH_ROUNDS_MAX: usize = 8;
/// The number of bytes that one iteration decompresses to validate batches. Requests beyond it go
/// to the `ValidationPool`.
const ITERATION_VALIDATION_BYTES_MAX: usize = 512 << 10;
/// The backoff before sending again to a mailbox that was full.
const MAILBOX_RETRY_INTERVAL: Duration = Duration::from_micros(100);
/// The timeout for clients to read their remaining responses during a shutdown.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

/// The I/O counters, sync status and directory metadata that a reactor returns when it exits.
pub(crate) struct ReactorSummary {
    pub(crate) counters: IoCounters,
    pub(crate) is_synced: bool,
    /// The standalone controller's latest directory metadata, if this reactor ran that controller.
    pub(crate) directory_metadata: Option<DirectoryMetadata>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ReactorPhase {
    Serving,
    /// The connections are completing their requests. At the contained deadline they are aborted,
    /// and the deadline becomes `None`.
    Draining(Option<Duration>),
    /// This reactor has no connections, but its shard still serves other reactors.
    Drained,
    /// No reactor has connections, and the shard is running its final sync.
    Closing,
}

pub(crate) struct Reactor {
    context: ReactorContext,
    phase: ReactorPhase,
    connections: ClientConnections,
    acceptors: Vec<Acceptor>,
    controller: Option<StandaloneController>,
    coordinator_runtime: CoordinatorRuntime,
    replication: Option<ReplicationRuntime>,
    /// `None` if the placement of partitions is static.
    balancer: Option<LoadBalancer>,
    outgoing_migration: Option<OutgoingMigration>,
    request_receiver: RequestReceiver,
    /// The result channels of the `EmbedderCommand`s in flight, by `RequestId::key`.
    embedder_result_senders: Slab<mpsc::Sender<CommandResult>>,
}

fn build_shard_options(settings: &Settings) -> ShardOptions {
    let mut shard_options = ShardOptions::new(&settings.data_directory);
    shard_options.first_token = CompletionSource::Shard.encode_token(0);
    shard_options.retention_interval = settings.retention_interval;
    shard_options.compaction_key_count_max =
        compute_compaction_key_count(settings.compaction_buffer_bytes);
    shard_options.min_free_bytes = settings.min_free_bytes;
    shard_options.scrub =
        ScrubOptions::with_rate(settings.scrub_bytes_per_second, settings.scrub_interval);
    shard_options.has_replicas = settings.is_clustered();
    shard_options
}

impl Reactor {
    /// Creates reactor `core_index`, and recovers the partitions in `partition_specs`. Also returns the partitions
    /// that failed recovery and are offline.
    pub(crate) fn recover_from_disk(
        core_index: usize,
        shared: Arc<SharedState>,
        mailbox: Mailbox<ReactorMessage>,
        request_receiver: RequestReceiver,
        mut io: Io,
        journals: &JournalSet,
        partition_specs: &[PartitionSpec],
    ) -> io::Result<(Self, Vec<PartitionId>)> {
        let metadata = shared.metadata.load_full();
        let settings = &shared.settings;
        let now = shared.clock.now();
        let options = build_shard_options(settings);
        let (shard, offline_partitions) =
            ShardState::recover(&mut io, &options, partition_specs.iter().cloned(), journals, now)?;
        let offline_partitions =
            offline_partitions.into_iter().map(|(partition_id, _)| partition_id).collect();
        io.submit(
            CompletionSource::Notifier.encode_token(0),
            Op::Wait { notifier: mailbox.notifier() },
        );
        if settings.metrics.is_some() {
            io.enable_sync_timing();
        }
        let coordinator_runtime = CoordinatorRuntime::new(settings);
        let context = ReactorContext {
            admission: AdmissionControl::new(settings),
            waiting_fetches: WaitingFetchLimiter::new(settings.waiting_partitions_max),
            router: Router::new(core_index, &shared, shard, mailbox),
            peer_connections: Default::default(),
            shared,
            metadata,
            now,
            io,
            deadlines: Default::default(),
            opened_file_count: 0,
            last_sequence_number: 0,
            plain_login_rate_limit_time: Duration::ZERO,
            metrics: Default::default(),
            produce_request: Default::default(),
            fetch_request: Default::default(),
            decompression_buffer: Vec::new(),
            validation_budget_bytes: 0,
        };
        let connections = ClientConnections::default();
        let replication = context
            .shared
            .quorum
            .clone()
            .map(|quorum| ReplicationRuntime::new(&context, quorum, partition_specs));
        let mut reactor = Self {
            balancer: LoadBalancer::new(&context),
            outgoing_migration: None,
            context,
            phase: ReactorPhase::Serving,
            connections,
            acceptors: Vec::new(),
            controller: None,
            coordinator_runtime,
            replication,
            request_receiver,
            embedder_result_senders: Slab::new(),
        };
        reactor.update_scrub_rate();
        Ok((reactor, offline_partitions))
    }

    /// Makes this reactor accept connections on `listeners`, and run `controller` in standalone mode.
    pub(crate) fn assign_controller_role(
        &mut self,
        listeners: Vec<Socket>,
        controller: Option<StandaloneController>,
    ) {
        self.acceptors = listeners
            .into_iter()
            .enumerate()
            .map(|(index, listener)| Acceptor::new(index, listener))
            .collect();
        self.controller = controller;
    }

    pub(crate) fn run_event_loop(mut self) -> io::Result<ReactorSummary> {
        let mut completions = Vec::new();
        let mut background_completions = BackgroundCompletions::default();
        let mut sync_count = 0;
        self.context.shared.started_core_count.fetch_add(1, Ordering::SeqCst);
        self.context.shared.mailbox_sender.notify_all();
        while !self.context.shared.has_crashed.load(Ordering::Relaxed) {
            self.context.now = self.context.shared.clock.now();
            self.context.router.shard.set_time(self.context.now);
            self.context.validation_budget_bytes = ITERATION_VALIDATION_BYTES_MAX;
            self.propagate_metadata();
            background_completions.select_completions(
                self.context.now.monotonic,
                &mut completions,
                |token| self.context.router.shard.is_background_token(token),
            );
            for completion in completions.drain(..) {
                self.dispatch_completion(completion)?;
            }
            let is_idle = self.run_dispatch_rounds() && background_completions.is_empty();
            self.replication
                .iter_mut()
                .for_each(|replication| replication.submit_peer_io(&mut self.context));
            if self.phase == ReactorPhase::Closing && self.context.router.shard.is_idle() {
                break;
            }
            let previous_sync_count =
                std::mem::replace(&mut sync_count, self.context.io.counters().sync_count);
            if sync_count > previous_sync_count {
                self.context
                    .shared
                    .sync_count
                    .fetch_add(sync_count - previous_sync_count, Ordering::Relaxed);
            }
            let timeout = self.prepare_poll_timeout(is_idle);
            self.context.io.poll(timeout, &mut completions)?;
            self.context.router.mailbox.mark_running();
            self.request_receiver.mark_running();
        }
        Ok(ReactorSummary {
            counters: self.context.io.counters(),
            is_synced: self.context.router.shard.is_synced(),
            directory_metadata: self.controller.map(StandaloneController::into_directory_metadata),
        })
    }

    /// Dispatches messages, fires timers and serves connections, without blocking. Returns true if
    /// no work remains, and false if `DISPATCH_ROUNDS_MAX` was reached.
    fn run_dispatch_rounds(&mut self) -> bool {
        for _ in 0..MESSAGE_BATCHES_MAX {
            let Some(message_batch) = self.context.router.mailbox.receive() else { break };
            message_batch.into_iter().for_each(|message| self.dispatch_message(message));
        }
        let core = self.context.router.core;
        if self.phase != ReactorPhase::Closing {
            self.request_receiver.receive_requests(&mut self.context.router.shard, |embedder_id| {
                RequestId::from_embedder_id(core, embedder_id)
            });
        }
        self.connections.handle_timeouts(&mut self.context);
        self.start_migration_if_due();
        self.acceptors
            .iter_mut()
            .for_each(|acceptor| acceptor.submit_accept_if_due(&mut self.context));
        for _ in 0..DISPATCH_ROUNDS_MAX {
            self.advance_shutdown();
            let mut made_progress = self.dispatch_local_messages();
            self.propagate_metadata();
            made_progress |= self.connections.serve_scheduled_connections(&mut self.context);
            if let Some(controller) = &mut self.controller {
                controller.process_pending_work(&mut self.context.router, &mut self.context.io);
            }
            made_progress |= self.dispatch_local_messages();
            self.coordinator_runtime.poll_coordinators(&mut self.context);
            self.context.router.shard.run_iteration(&mut self.context.io);
            made_progress |= self.advance_migration();
            made_progress |= self
                .replication
                .as_mut()
                .is_some_and(|replication| replication.poll_replicas(&mut self.context));
            if !(self.dispatch_local_messages() || made_progress) {
                return true;
            }
        }
        false
    }

    /// Applies the latest metadata to `replication` and then to `coordinator_runtime`, so that a
    /// replica becomes the leader before its coordinator loads.
    #[inline]
    fn propagate_metadata(&mut self) {
        self.context.refresh_metadata();
        self.replication
            .iter_mut()
            .for_each(|replication| replication.update_replica_metadata(&mut self.context));
        self.coordinator_runtime.update_coordinator_metadata(&mut self.context);
    }

    /// Advances `phase` once `is_stopping` is set.
    fn advance_shutdown(&mut self) {
        let now = self.context.now.monotonic;
        if self.phase == ReactorPhase::Serving
            && self.context.shared.is_stopping.load(Ordering::SeqCst)
        {
            self.coordinator_runtime.stop(&mut self.context);
            self.replication.iter_mut().for_each(|replication| replication.schedule_stop(now));
            self.phase = ReactorPhase::Draining(Some(now + DRAIN_TIMEOUT));
            self.acceptors.clear();
            self.connections.schedule_all_connections(|connection| connection.stop_reading());
        }
        let shared = &self.context.shared;
        if let ReactorPhase::Draining(deadline) = &mut self.phase {
            if deadline.take_if(|deadline| *deadline <= now).is_some() {
                self.connections.schedule_all_connections(|connection| connection.abort());
            }
            if self.connections.is_empty()
                && self.outgoing_migration.is_none()
                && self.controller.as_ref().is_none_or(StandaloneController::is_idle)
            {
                self.phase = ReactorPhase::Drained;
                shared.drained_core_count.fetch_add(1, Ordering::SeqCst);
                shared.mailbox_sender.notify_all();
            }
        }
        if self.phase == ReactorPhase::Drained
            && !self.context.router.has_incoming_slots()
            && shared.drained_core_count.load(Ordering::SeqCst) == shared.settings.cores.len()
        {
            self.phase = ReactorPhase::Closing;
            self.replication.iter_mut().for_each(|replication| replication.stop(&mut self.context));
            let Router { shard, core, .. } = &mut self.context.router;
            self.request_receiver.receive_all_requests(shard, |embedder_id| {
                RequestId::from_embedder_id(*core, embedder_id)
            });
            shard.close();
        }
    }

    /// Flushes this iteration's outgoing messages, and returns the timeout for `Io::poll`. `None` waits indefinitely.
    fn prepare_poll_timeout(&mut self, is_idle: bool) -> Option<Duration> {
        let is_mailbox_flushed = self.context.router.mailbox.flush();
        let is_receiver_idle =
            self.phase == ReactorPhase::Closing || self.request_receiver.try_sleep();
        if !is_idle || !is_receiver_idle || !self.context.router.mailbox.try_sleep() {
            return Some(Duration::ZERO);
        }
        let now = self.context.now.monotonic;
        let deadlines = [
            (!is_mailbox_flushed).then_some(now + MAILBOX_RETRY_INTERVAL),
            self.context.router.shard.next_deadline(),
            self.coordinator_runtime.next_deadline(),
            self.get_balancer_deadline(),
            self.connections.next_deadline(&self.context),
            self.acceptors
                .iter()
                .filter_map(|acceptor| acceptor.next_deadline(&self.context))
                .min(),
            self.replication
                .as_ref()
                .and_then(|replication| replication.next_deadline(&self.context)),
            if let ReactorPhase::Draining(deadline) = self.phase { deadline } else { None },
        ];
        deadlines.into_iter().flatten().min().map(|deadline| deadline.saturating_sub(now))
    }
}
