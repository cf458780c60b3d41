//! The cluster controller's logic for broker liveness, ISR changes and elections. It contains no consensus code.
//!
//! Every voter's [`Controller`] receives every node's heartbeats, so a newly elected controller
//! already has the liveness state of all nodes. The active controller
//! [generates records](Controller::generate_records) into a [`MetadataDelta`], and its caller
//! commits the records through Raft. A controller's own state is not persisted: nodes resend their
//! reports until the metadata image reflects them.

mod delta;
mod election;
mod error;
mod log_comparison;
mod messages;
mod operations;
mod placement;
mod registration;

use std::collections::BTreeMap;
use std::time::Duration;

use uringlog_storage::raw::PartitionId;

pub use self::delta::MetadataDelta;
use self::election::{ElectionTrigger, LogReports};
pub use self::error::ControllerError;
pub use self::log_comparison::LogReport;
pub use self::messages::{BrokerHeartbeat, LogEnd, PartitionReport};
pub use self::operations::{
    build_topic_records, plan_preferred_election, plan_reassignment, plan_unclean_election,
};
pub use self::placement::ReplicaPlacer;
use crate::image::{
    BrokerMetadata, BrokerState, Incarnation, MetadataImage, MetadataRecord, NodeId,
};

/// The delay between the close of a node's heartbeat connection and its fencing, unless it reconnects.
const DISCONNECT_TIMEOUT: Duration = Duration::from_millis(500);
/// The duration for which session timeouts are ignored after the controller becomes active or
/// exceeds `STALL_THRESHOLD`. In both cases missing heartbeats do not indicate a node failure.
const FENCING_GRACE_PERIOD: Duration = Duration::from_secs(1);
/// The interval between two `handle_tick` calls above which the controller's thread is considered
/// stalled.
const STALL_THRESHOLD: Duration = Duration::from_millis(500);
/// The retention time of a broker session after its `deadline`.
const SESSION_RETENTION: Duration = Duration::from_secs(60);

/// The broker settings for fencing, ISR membership and preferred leader elections.
#[derive(Clone, Copy, Debug)]
pub struct ControllerConfig {
    /// The time without a heartbeat after which a node is fenced (`broker.session.timeout.ms`).
    pub session_timeout: Duration,
    /// The maximum lag of a follower in the ISR (`replica.lag.time.max.ms`).
    pub replica_lag_max: Duration,
    /// The interval between preferred leader elections (`leader.imbalance.check.interval.seconds`),
    /// or `None` if `auto.leader.rebalance.enable` is false.
    pub leader_rebalance_interval: Option<Duration>,
}

impl Default for ControllerConfig {
    fn default() -> Self {
        Self {
            session_timeout: Duration::from_secs(2),
            replica_lag_max: Duration::from_secs(10),
            leader_rebalance_interval: Some(Duration::from_secs(10)),
        }
    }
}

struct BrokerSession {
    heartbeat: BrokerHeartbeat,
    /// The time at which the session expires, unless another heartbeat arrives.
    deadline: Duration,
    /// Whether `deadline` was shortened because the heartbeat connection closed.
    is_disconnected: bool,
}

/// A partition report that the active controller has not yet applied.
struct PendingReport {
    sender: NodeId,
    incarnation: Incarnation,
    partition: PartitionId,
    report: PartitionReport,
}

/// One voter's in-memory controller state: the broker sessions and the partition reports.
pub struct Controller {
    config: ControllerConfig,
    sessions: BTreeMap<(NodeId, Incarnation), BrokerSession>,
    pending_reports: Vec<PendingReport>,
    /// The log reports for each partition that has no leader.
    log_reports: BTreeMap<PartitionId, LogReports>,
    is_active: bool,
    last_tick_at: Duration,
    grace_deadline: Duration,
    next_rebalance_at: Duration,
}

impl Controller {
    /// Creates an inactive controller with no sessions.
    pub fn new(config: ControllerConfig, now: Duration) -> Self {
        Self {
            config,
            sessions: BTreeMap::new(),
            pending_reports: Vec::new(),
            log_reports: BTreeMap::new(),
            is_active: false,
            last_tick_at: now,
            grace_deadline: now + config.session_timeout,
            next_rebalance_at: now,
        }
    }

    /// Renews the session of the node that sent `heartbeat`. An active controller also queues
    /// `heartbeat.reports`.
    pub fn handle_heartbeat(&mut self, now: Duration, mut heartbeat: BrokerHeartbeat) {
        let sender = heartbeat.node;
        let incarnation = heartbeat.registration.incarnation;
        let reports = std::mem::take(&mut heartbeat.reports);
        if self.is_active {
            for (partition, report) in reports {
                self.pending_reports.push(PendingReport { sender, incarnation, partition, report });
            }
        }
        let deadline = now + self.config.session_timeout;
        self.sessions.insert(
            (sender, incarnation),
            BrokerSession { heartbeat, deadline, is_disconnected: false },
        );
    }

    /// Limits the remaining session time of `node` to `DISCONNECT_TIMEOUT` after its heartbeat
    /// connection closes, as happens when its process exits.
    pub fn handle_disconnect(&mut self, now: Duration, node: NodeId, incarnation: Incarnation) {
        let deadline = now + DISCONNECT_TIMEOUT;
        if let Some(session) = self.sessions.get_mut(&(node, incarnation))
            && deadline < session.deadline
        {
            session.deadline = deadline;
            session.is_disconnected = true;
        }
    }

    /// Records `now` and `is_active`, and discards sessions that expired `SESSION_RETENTION` ago.
    /// Every voter must call this method at intervals shorter than `STALL_THRESHOLD`.
    pub fn handle_tick(&mut self, now: Duration, is_active: bool) {
        let was_stalled = now > self.last_tick_at + STALL_THRESHOLD;
        if is_active != self.is_active || was_stalled {
            self.grace_deadline = self.grace_deadline.max(now + FENCING_GRACE_PERIOD);
            self.schedule_rebalance(now);
        }
        self.last_tick_at = now;
        self.is_active = is_active;
        if !is_active {
            self.pending_reports = Vec::new();
            self.log_reports.clear();
        }
        self.sessions.retain(|_, session| now < session.deadline + SESSION_RETENTION);
    }

    /// Iterates over the last heartbeat of each session whose `deadline` is after `now`.
    pub fn iter_live_heartbeats(&self, now: Duration) -> impl Iterator<Item = &BrokerHeartbeat> {
        self.sessions
            .values()
            .filter(move |session| now < session.deadline)
            .map(|session| &session.heartbeat)
    }

    /// Appends to `delta` the records for broker fencing and registration, partition reports and
    /// leader elections, taking into account the records already in `delta`.
    pub fn generate_records(&mut self, now: Duration, delta: &mut MetadataDelta) {
        self.fence_expired_brokers(now, delta);
        self.register_brokers(now, delta);
        self.apply_pending_reports(now, delta);
        self.reconcile_partitions(now, delta);
        self.elect_missing_leaders(now, delta);
    }

    fn schedule_rebalance(&mut self, now: Duration) {
        self.next_rebalance_at = now + self.config.leader_rebalance_interval.unwrap_or_default();
    }

    fn fence_expired_brokers(&self, now: Duration, delta: &mut MetadataDelta) {
        let is_grace_period_over = now >= self.grace_deadline;
        let mut records = Vec::new();
        for (&node, broker) in &delta.image().brokers {
            let is_expired = match self.sessions.get(&(node, broker.registration.incarnation)) {
                Some(session) => {
                    now >= session.deadline && (session.is_disconnected || is_grace_period_over)
                }
                None => is_grace_period_over,
            };
            if is_expired && broker.state != BrokerState::Fenced {
                let fenced_broker = BrokerMetadata { state: BrokerState::Fenced, ..broker.clone() };
                records.push(MetadataRecord::Broker(node, fenced_broker));
            }
        }
        delta.append_records(records);
    }

    fn register_brokers(&self, now: Duration, delta: &mut MetadataDelta) {
        let image = delta.image();
        // Restarts are deferred until the nodes without a session are fenced. Otherwise an ISR
        // would meet `min.insync.replicas` without the restarted node, which would then stop being
        // an election candidate.
        let defers_restarts =
            now < self.grace_deadline && self.has_broker_without_session(now, image);
        let heartbeats = Vec::from_iter(self.iter_live_heartbeats(now).filter(|heartbeat| {
            !defers_restarts
                || image.is_registered(heartbeat.node, heartbeat.registration.incarnation)
        }));
        let restarts = Vec::from_iter(
            heartbeats.into_iter().filter_map(|heartbeat| delta.register_broker(heartbeat)),
        );
        delta.apply_restarts(&restarts);
    }

    /// Whether any unfenced broker in `image` has no unexpired session at `now`, in any
    /// incarnation.
    fn has_broker_without_session(&self, now: Duration, image: &MetadataImage) -> bool {
        image.brokers.iter().any(|(node, broker)| {
            broker.state != BrokerState::Fenced
                && self.iter_live_heartbeats(now).all(|heartbeat| heartbeat.node != *node)
        })
    }

    fn apply_pending_reports(&mut self, now: Duration, delta: &mut MetadataDelta) {
        for PendingReport { sender, incarnation, partition, report } in
            std::mem::take(&mut self.pending_reports)
        {
            if !delta.image().is_registered(sender, incarnation) {
                continue;
            }
            let current_epoch = delta
                .image()
                .get_partition(partition)
                .map(|registration| registration.leader_epoch);
            match report {
                PartitionReport::LogState(epoch, log_report) if current_epoch == Some(epoch) => {
                    let reports = self
                        .log_reports
                        .entry(partition)
                        .or_insert_with(|| LogReports::new(epoch, now));
                    if reports.leader_epoch != epoch {
                        *reports = LogReports::new(epoch, now);
                    }
                    reports.reports_by_node.insert(sender, (incarnation, log_report));
                }
                report => delta
                    .update_partition(partition, |builder| builder.apply_report(sender, report)),
            }
        }
    }

    /// Reconciles every partition if `delta` changes a broker or a default setting, and runs the
    /// preferred leader elections at `next_rebalance_at`.
    fn reconcile_partitions(&mut self, now: Duration, delta: &mut MetadataDelta) {
        let is_rebalance_due =
            self.config.leader_rebalance_interval.is_some() && now >= self.next_rebalance_at;
        if is_rebalance_due {
            self.schedule_rebalance(now);
        } else if !delta.affects_all_partitions() {
            return;
        }
        for partition_id in
            Vec::from_iter(delta.image().iter_partitions().map(|(partition_id, _)| partition_id))
        {
            delta.update_partition(partition_id, |builder| {
                if is_rebalance_due {
                    let _ = builder.elect_preferred_leader();
                }
            });
        }
    }

    /// Runs the elections by log comparison, and removes the `log_reports` of each partition that
    /// has a leader or a new leader epoch.
    fn elect_missing_leaders(&mut self, now: Duration, delta: &mut MetadataDelta) {
        self.log_reports.retain(|id, reports| {
            let needs_election = |delta: &MetadataDelta| {
                delta.image().get_partition(*id).is_some_and(|partition| {
                    partition.leader.is_none() && partition.leader_epoch == reports.leader_epoch
                })
            };
            if needs_election(delta) {
                delta.update_partition(*id, |builder| {
                    builder.elect_from_log_reports(reports, ElectionTrigger::Automatic { now })
                });
            }
            needs_election(delta)
        });
    }
}
