//! The event loop of one generator thread, which drives its assigned producers and consumers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use uringlog_io::{Backend, Io, IoOptions};

use crate::cluster::ProducerIdentity;
use crate::connection::CompletionToken;
use crate::consumer::Consumer;
use crate::producer::Producer;
use crate::stats::WorkerStats;
use crate::timeline::to_nanos;
use crate::worker_context::{LoadState, WorkerContext};
use crate::{CellConfig, LoadSpec, ReadMode};

/// The maximum interval between a worker's reads of [`LoadState`].
const POLL_INTERVAL_MAX_NS: u64 = 5_000_000;
/// The time that a worker on a dedicated core busy-polls before it sleeps, so that thread wakeups
/// add neither to measured latency nor to the broker's CPU time.
const BUSY_POLL_DURATION: Duration = Duration::from_micros(500);

/// The producers and consumers assigned to one thread.
#[derive(Clone, Debug, Default)]
pub(crate) struct WorkerAssignment {
    /// Each producer's index, and its identity if it is idempotent.
    pub(crate) producer_assignments: Vec<(usize, Option<ProducerIdentity>)>,
    pub(crate) consumer_assignments: Vec<ConsumerAssignment>,
}

/// A consumer's position among the consumers of all subscriptions.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ConsumerAssignment {
    subscription_index: usize,
    member_index: usize,
    member_count: usize,
}

impl ConsumerAssignment {
    /// Returns the partitions that the consumer's group assigned to it, or without a group, an
    /// equal share of the topic's partitions.
    fn get_partitions(self, shared_state: &LoadState<'_>) -> Vec<u32> {
        match shared_state.subscriptions.get(self.subscription_index) {
            Some(subscription) => subscription.members[self.member_index].get_partitions(),
            None => (self.member_index as u32..shared_state.cell.partitions)
                .step_by(self.member_count)
                .collect(),
        }
    }
}

pub(crate) fn run_worker(
    shared_state: &LoadState<'_>,
    backend: Backend,
    is_busy_polling: bool,
    assignment: WorkerAssignment,
) -> io::Result<WorkerStats> {
    // The default timer slack would delay `Backend::Plain` wakeups by up to 50 µs past a record's
    // send time.
    nix::sys::prctl::set_timerslack(1)?;
    let busy_poll_timeout = if is_busy_polling { BUSY_POLL_DURATION } else { Duration::ZERO };
    let io = Io::new(IoOptions { busy_poll_timeout, ..IoOptions::new(backend) })?;
    let mut context = WorkerContext::new(shared_state, io);
    let create_producer = |(client_index, (producer_index, identity))| {
        Producer::new(&context, client_index, producer_index, identity)
    };
    let mut producers: Vec<_> =
        assignment.producer_assignments.into_iter().enumerate().map(create_producer).collect();
    let timeline = shared_state.timeline;
    timeline.wait_for_start();
    let create_consumer = |(client_index, consumer): (usize, ConsumerAssignment)| {
        let partitions = consumer.get_partitions(shared_state);
        Consumer::new(&context, client_index, consumer.subscription_index, partitions)
    };
    let mut consumers: Vec<_> =
        (producers.len()..).zip(assignment.consumer_assignments).map(create_consumer).collect();
    let mut completions = Vec::new();
    let mut is_producing = true;
    while !timeline.is_stopped() {
        context.update_clock_and_window();
        if !Arc::ptr_eq(&shared_state.routes.load(), &context.routes) {
            context.routes = shared_state.routes.load_full();
        }
        for completion in completions.drain(..) {
            let uringlog_io::Completion { token, .. } = completion;
            match CompletionToken::from_u64(token).client_index {
                client_index if client_index < producers.len() => {
                    producers[client_index].handle_completion(&mut context, completion)
                }
                client_index => consumers[client_index - producers.len()]
                    .handle_completion(&mut context, completion),
            }
        }
        let mut next_deadline_ns = context.now_ns + POLL_INTERVAL_MAX_NS;
        if is_producing {
            next_deadline_ns = producers
                .iter_mut()
                .map(|producer| producer.poll(&mut context))
                .fold(next_deadline_ns, u64::min);
        }
        context.publish_counters();
        if is_producing && producers.iter().all(Producer::is_finished) {
            is_producing = false;
            shared_state.producing_thread_count.fetch_sub(1, Ordering::SeqCst);
        }
        let is_tailing = shared_state.load.read_mode == ReadMode::Tail
            && !shared_state.are_consumers_paused.load(Ordering::Relaxed);
        if is_tailing || shared_state.end_offsets.get().is_some() {
            next_deadline_ns = consumers
                .iter_mut()
                .map(|consumer| consumer.poll(&mut context))
                .fold(next_deadline_ns, u64::min);
        }
        // Keep the sockets open until `end_offsets` is set: with acks=0, the socket buffers may
        // hold unsent records.
        if shared_state.end_offsets.get().is_some_and(|end_offsets| {
            consumers.iter().all(|consumer| consumer.has_reached_end(end_offsets))
        }) {
            break;
        }
        let timeout =
            Duration::from_nanos(next_deadline_ns.saturating_sub(timeline.get_elapsed_ns()));
        let start_busy_poll_time = context.io.busy_poll_time();
        context.io.poll(Some(timeout), &mut completions)?;
        if is_busy_polling {
            timeline.busy_poll_ns.fetch_add(
                to_nanos(context.io.busy_poll_time() - start_busy_poll_time),
                Ordering::Relaxed,
            );
        }
    }
    let stats = context.into_stats();
    shared_state.consuming_thread_count.fetch_sub(1, Ordering::SeqCst);
    Ok(stats)
}

/// Distributes producers and consumers over at most `core_count` threads. Tailing consumers get
/// dedicated threads if `core_count` is at least 2.
pub(crate) fn assign_clients(
    cell: &CellConfig,
    load: LoadSpec,
    core_count: usize,
    identities: &[ProducerIdentity],
) -> Vec<WorkerAssignment> {
    let is_tailing = load.read_mode == ReadMode::Tail && cell.consumer.fan_out > 0;
    let producer_thread_count =
        cell.producer_count().min(if is_tailing { core_count.div_ceil(2) } else { core_count });
    let first_consumer_thread_index =
        if is_tailing && producer_thread_count < core_count { producer_thread_count } else { 0 };
    let subscription_count = cell.consumer.fan_out * cell.topics as usize;
    let consumers_per_subscription = cell
        .get_group_size()
        .or(cell.consumer.consumers)
        .unwrap_or((core_count - first_consumer_thread_index).div_ceil(subscription_count.max(1)))
        .min(cell.partitions as usize);
    let consumer_thread_count = (core_count - first_consumer_thread_index)
        .min(consumers_per_subscription * subscription_count);
    let mut assignments = vec![
        WorkerAssignment::default();
        producer_thread_count
            .max(first_consumer_thread_index + consumer_thread_count)
    ];
    for producer_index in 0..cell.producer_count() {
        assignments[producer_index % producer_thread_count]
            .producer_assignments
            .push((producer_index, identities.get(producer_index).cloned()));
    }
    for consumer_index in 0..consumers_per_subscription * subscription_count {
        assignments[first_consumer_thread_index + consumer_index % consumer_thread_count]
            .consumer_assignments
            .push(ConsumerAssignment {
                subscription_index: consumer_index / consumers_per_subscription,
                member_index: consumer_index % consumers_per_subscription,
                member_count: consumers_per_subscription,
            });
    }
    assignments
}
