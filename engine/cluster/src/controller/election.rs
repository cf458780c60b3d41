//! The rules for changing one partition's leader, ISR and replicas.
//!
//! No record is committed while the ISR is smaller than `min.insync.replicas`. So every ISR member
//! has all committed records, as does every replica that left the ISR since it last had that size
//! (KIP-966).
//!
//! | State of a partition without a leader | Elected replica |
//! |---|---|
//! | A live replica is in sync or eligible | The first such replica |
//! | All in-sync and eligible replicas are offline | None, until one of those replicas is live |
//! | Two crashed replicas had synced every acknowledged record | The replica with the more complete log; at most one log is assumed to be a stale copy |
//! | Every candidate may have lost unsynced records | The replica with the most complete log, once all candidates have reported |
//! | Unclean election is enabled | The live replica with the most complete log |

use std::collections::BTreeMap;
use std::time::Duration;

use uringlog_storage::raw::{LeaderEpoch, PartitionId};
use uringlog_wire::ResponseError;

use super::log_comparison::{LogReport, select_most_complete_log};
use super::messages::PartitionReport;
use crate::image::{
    BrokerState, ElectionHistory, Incarnation, MetadataImage, MetadataRecord, NodeId,
    PartitionRegistration, ReplicationConfig,
};

/// The maximum time that an election by log comparison waits for optional log reports from live
/// replicas.
const LOG_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

/// The log reports that the replicas of one leaderless partition sent in one leader epoch.
pub(super) struct LogReports {
    pub(super) leader_epoch: LeaderEpoch,
    started_at: Duration,
    pub(super) reports_by_node: BTreeMap<NodeId, (Incarnation, Option<LogReport>)>,
}

impl LogReports {
    pub(super) fn new(leader_epoch: LeaderEpoch, started_at: Duration) -> Self {
        Self { leader_epoch, started_at, reports_by_node: BTreeMap::new() }
    }
}

/// The cause of an election by log comparison.
#[derive(Clone, Copy)]
pub(super) enum ElectionTrigger {
    /// The controller's periodic check, which applies `unclean.leader.election.enable` and
    /// [`LOG_REPORT_TIMEOUT`].
    Automatic { now: Duration },
    /// An unclean election requested by an operator, which uses only the log reports already
    /// received.
    OperatorRequest,
}

/// Whether a restarted replica has every record that its previous incarnation acknowledged.
#[derive(Clone, Copy)]
pub(super) enum LogCompleteness {
    /// The log is known to contain every acknowledged record.
    Complete,
    /// The log is complete, unless the data directory was replaced with an older copy.
    Unverified,
    /// Acknowledged records may be missing from the end of the log.
    Incomplete,
    /// The log files are missing or corrupt.
    Lost,
}

/// Accumulates changes to one partition, and converts them to metadata records.
pub(super) struct PartitionChangeBuilder<'a> {
    partition_id: PartitionId,
    image: &'a MetadataImage,
    /// The partition's unmodified registration in `image`.
    pub(super) original_partition: &'a PartitionRegistration,
    pub(super) partition: PartitionRegistration,
    history: ElectionHistory,
    /// The replication configuration of the partition's topic.
    pub(super) config: ReplicationConfig,
    /// Whether to increment the leader epoch even if the leader is unchanged, so that every
    /// follower reopens its replication session.
    needs_epoch_bump: bool,
    /// Whether to increment the partition version even if no other field changes, to acknowledge
    /// the leader's `AlterIsr` request.
    needs_version_bump: bool,
}

fn remove_node(nodes: &mut Vec<NodeId>, node: NodeId) -> bool {
    nodes.iter().position(|candidate| *candidate == node).map(|index| nodes.remove(index)).is_some()
}

impl<'a> PartitionChangeBuilder<'a> {
    /// Creates a builder for partition `id`, or returns `None` if `image` has no such partition.
    /// `default_config` must equal `image.get_replication_config()`.
    pub(super) fn new(
        image: &'a MetadataImage,
        default_config: ReplicationConfig,
        id: PartitionId,
    ) -> Option<Self> {
        let original_partition = image.get_partition(id)?;
        Some(Self {
            partition_id: id,
            image,
            original_partition,
            partition: original_partition.clone(),
            history: image.get_election_history(id).clone(),
            config: default_config.with_overrides(&image.topics[&id.topic].record.settings),
            needs_epoch_bump: false,
            needs_version_bump: false,
        })
    }

    /// Reconciles the leader and ISR, and returns a record for each of `partition` and `history`
    /// that differs from `image`.
    pub(super) fn into_records(mut self) -> Vec<MetadataRecord> {
        self.reconcile_leader_and_isr();
        let Self { partition_id, image, original_partition, mut partition, history, .. } = self;
        if partition.leader != original_partition.leader
            || (self.needs_epoch_bump && !partition.is_new())
        {
            partition.leader_epoch.0 += 1;
        }
        let mut records = Vec::new();
        if self.needs_version_bump || partition != *original_partition {
            partition.version += 1;
            records.push(MetadataRecord::Partition(partition_id, partition));
        }
        if history != *image.get_election_history(partition_id) {
            records.push(MetadataRecord::ElectionHistory(partition_id, history));
        }
        records
    }

    fn is_live(&self, node: NodeId) -> bool {
        self.image.get_broker_state(node) == BrokerState::Live
    }

    /// Moves `node`, whose log is complete, from the ISR to `eligible_replicas`.
    fn remove_from_isr(&mut self, node: NodeId) {
        if remove_node(&mut self.partition.isr, node) {
            self.partition.eligible_replicas.push(node);
        }
        self.partition.leader.take_if(|leader| *leader == node);
    }

    /// Removes `node` from `isr`, `eligible_replicas` and `last_known_elr`. If no other election
    /// candidate remains, `node` stays in `last_known_elr`, since its log may be repaired.
    fn mark_log_lost(&mut self, node: NodeId) {
        self.remove_from_isr(node);
        remove_node(&mut self.history.unverified_replicas, node);
        let partition = &mut self.partition;
        let was_candidate = remove_node(&mut partition.eligible_replicas, node)
            | remove_node(&mut partition.last_known_elr, node);
        if was_candidate
            && partition.isr.is_empty()
            && partition.eligible_replicas.is_empty()
            && partition.last_known_elr.is_empty()
        {
            partition.last_known_elr.push(node);
        }
    }

    /// Removes the restarted `node` from the ISR. `completeness` determines whether `node` stays in
    /// `eligible_replicas`, moves to `last_known_elr`, or stops being an election candidate.
    pub(super) fn handle_restart(&mut self, node: NodeId, completeness: LogCompleteness) {
        self.remove_from_isr(node);
        self.needs_epoch_bump |= self.partition.leader.is_none();
        match completeness {
            LogCompleteness::Complete => {}
            LogCompleteness::Unverified if self.partition.eligible_replicas.contains(&node) => {
                self.move_to_last_known_eligible(node);
                self.history.unverified_replicas.push(node);
            }
            LogCompleteness::Unverified => {}
            LogCompleteness::Incomplete => self.move_to_last_known_eligible(node),
            LogCompleteness::Lost => self.mark_log_lost(node),
        }
    }

    /// Moves `node` from `eligible_replicas` to `last_known_elr`, so that it can be elected
    /// only by log comparison.
    pub(super) fn move_to_last_known_eligible(&mut self, node: NodeId) {
        remove_node(&mut self.history.unverified_replicas, node);
        if remove_node(&mut self.partition.eligible_replicas, node) {
            self.partition.last_known_elr.push(node);
        }
    }

    pub(super) fn apply_report(&mut self, sender: NodeId, report: PartitionReport) {
        let is_current_leader =
            |version| self.partition.leader == Some(sender) && self.partition.version == version;
        match report {
            PartitionReport::AlterIsr { version, removed_replicas, added_replicas }
                if is_current_leader(version) =>
            {
                self.needs_version_bump = true;
                removed_replicas.into_iter().for_each(|node| self.remove_from_isr(node));
                for (node, incarnation) in added_replicas {
                    if self.image.is_registered(node, incarnation)
                        && self.is_live(node)
                        && self.partition.replicas.contains(&node)
                    {
                        self.add_to_isr(node);
                    }
                }
            }
            PartitionReport::TransferLeadership(version) if is_current_leader(version) => {
                self.partition.leader = self
                    .partition
                    .successor_replica
                    .take()
                    .filter(|successor| self.is_live(*successor))
                    .or(self.partition.leader);
            }
            PartitionReport::ReplicaFailed(epoch) if epoch == self.partition.leader_epoch => {
                self.mark_log_lost(sender);
                self.needs_epoch_bump = true;
            }
            // While `sender` is in `isr`, `eligible_replicas` or `last_known_elr`, the leader
            // cannot have committed a record that `sender` lacks.
            PartitionReport::LeaderIncomplete(epoch)
                if epoch == self.partition.leader_epoch
                    && (self.partition.is_in_sync_or_eligible(sender)
                        || self.partition.last_known_elr.contains(&sender)) =>
            {
                if let Some(leader) = self.partition.leader {
                    self.handle_restart(leader, LogCompleteness::Incomplete);
                }
            }
            _ => {}
        }
    }

    fn add_to_isr(&mut self, node: NodeId) {
        let PartitionRegistration { isr, eligible_replicas, last_known_elr, .. } =
            &mut self.partition;
        for nodes in [&mut *isr, eligible_replicas, last_known_elr] {
            remove_node(nodes, node);
        }
        isr.push(node);
    }

    /// Starts a leadership transfer to the preferred replica.
    pub(super) fn elect_preferred_leader(&mut self) -> Result<(), ResponseError> {
        let preferred_leader = self.partition.replicas[0];
        if self.partition.leader == Some(preferred_leader) {
            return Err(ResponseError::ElectionNotNeeded);
        } else if !self.is_live(preferred_leader) || !self.partition.isr.contains(&preferred_leader)
        {
            return Err(ResponseError::PreferredLeaderNotAvailable);
        }
        self.partition.successor_replica.get_or_insert(preferred_leader);
        Ok(())
    }

    /// Elects a leader by comparing the logs in `reports`. With an `Automatic` `trigger`, an
    /// unclean election requires `unclean.leader.election.enable`.
    pub(super) fn elect_from_log_reports(
        &mut self,
        reports: &LogReports,
        trigger: ElectionTrigger,
    ) {
        let partition = &self.partition;
        let get_report = |node: NodeId| {
            let (incarnation, log) = reports.reports_by_node.get(&node)?;
            (self.image.is_registered(node, *incarnation) && self.is_live(node))
                .then_some(log.as_ref())
        };
        let reported_logs = Vec::from_iter(
            partition.replicas.iter().filter_map(|node| Some((*node, get_report(*node)?))),
        );
        let longest_log_node = reported_logs
            .iter()
            .rev()
            .max_by_key(|(_, log)| log.map(LogReport::get_log_end))
            .map(|(node, _)| *node);
        let available_logs =
            Vec::from_iter(reported_logs.iter().filter_map(|(node, log)| Some((*node, (*log)?))));
        let has_log =
            |node: &NodeId| available_logs.iter().any(|(reporting_node, _)| reporting_node == node);
        let has_only_last_known_candidates =
            partition.eligible_replicas.is_empty() && !partition.last_known_elr.is_empty();
        let clean_leader = if partition.is_new()
            || (has_only_last_known_candidates && partition.replicas.len() == 1)
        {
            longest_log_node
        } else if (has_only_last_known_candidates && partition.last_known_elr.iter().all(has_log))
            || self.history.unverified_replicas.iter().filter(|node| has_log(node)).count() >= 2
        {
            select_most_complete_log(&available_logs, &partition.last_known_elr, &self.history)
        } else {
            None
        };
        let has_all_reports = partition
            .replicas
            .iter()
            .all(|node| !self.is_live(*node) || get_report(*node).is_some());
        if let ElectionTrigger::Automatic { now } = trigger {
            let is_election_allowed = clean_leader.is_some() || self.config.allows_unclean_election;
            let is_election_due = has_all_reports || now >= reports.started_at + LOG_REPORT_TIMEOUT;
            if !is_election_allowed || !is_election_due {
                return;
            }
        }
        let Some(leader) = clean_leader.or(longest_log_node) else { return };
        if partition.is_new() {
            reported_logs.into_iter().for_each(|(node, _)| self.add_to_isr(node));
        } else if clean_leader.is_none() {
            self.history.unclean_epoch = Some(LeaderEpoch(partition.leader_epoch.0 + 1));
            self.partition.eligible_replicas.clear();
            self.partition.last_known_elr.clear();
        }
        self.add_to_isr(leader);
        self.partition.leader = Some(leader);
    }

    /// Starts a reassignment to `target_replicas`. If `target_replicas` is `None`, reverts to the
    /// original replicas.
    pub(super) fn start_reassignment(&mut self, target_replicas: Option<Vec<NodeId>>) {
        let partition = &mut self.partition;
        let target_replicas = target_replicas.unwrap_or_else(|| {
            partition
                .replicas
                .iter()
                .copied()
                .filter(|node| !partition.adding_replicas.contains(node))
                .collect()
        });
        let is_retained = |node: &NodeId| {
            target_replicas.contains(node)
                || !partition.adding_replicas.contains(node)
                || partition.is_in_sync_or_eligible(*node)
                || partition.last_known_elr.contains(node)
        };
        let (retained_replicas, removed_replicas): (Vec<_>, Vec<_>) =
            partition.replicas.iter().copied().partition(is_retained);
        partition.adding_replicas.retain(|node| retained_replicas.contains(node));
        partition
            .adding_replicas
            .extend(target_replicas.iter().filter(|node| !retained_replicas.contains(node)));
        partition.replicas = target_replicas
            .iter()
            .chain(retained_replicas.iter().filter(|node| !target_replicas.contains(node)))
            .copied()
            .collect();
        partition.target_replicas = Some(target_replicas);
        self.needs_epoch_bump |= !removed_replicas.is_empty();
    }

    fn finish_reassignment(&mut self) {
        let Some(target_replicas) = self.partition.target_replicas.clone() else { return };
        let partition = &mut self.partition;
        let is_in_sync = |node: &&NodeId| partition.isr.contains(node);
        let is_target_in_sync = target_replicas
            .iter()
            .all(|node| is_in_sync(&node) || !partition.adding_replicas.contains(node))
            && target_replicas.iter().filter(is_in_sync).count()
                >= self.config.min_isr.min(target_replicas.len());
        if is_target_in_sync
            && partition.leader.is_some_and(|leader| !target_replicas.contains(&leader))
        {
            partition.successor_replica =
                partition.successor_replica.or(target_replicas.iter().find(is_in_sync).copied());
        } else if is_target_in_sync
            || (partition.adding_replicas.is_empty() && partition.replicas == target_replicas)
        {
            self.needs_epoch_bump |= partition.replicas != target_replicas;
            for nodes in [
                &mut partition.isr,
                &mut partition.eligible_replicas,
                &mut partition.last_known_elr,
            ] {
                nodes.retain(|node| target_replicas.contains(node));
            }
            partition.replicas = target_replicas;
            partition.target_replicas = None;
            partition.adding_replicas.clear();
        }
    }

    /// Updates the leader, the ISR and any reassignment to match the broker states and the pending
    /// changes in `partition`.
    fn reconcile_leader_and_isr(&mut self) {
        for node in self.partition.isr.clone() {
            match self.image.get_broker_state(node) {
                BrokerState::ShuttingDown if self.partition.leader == Some(node) => {}
                BrokerState::ShuttingDown | BrokerState::Fenced => self.remove_from_isr(node),
                BrokerState::Live => {}
            }
        }
        let find_first_live_replica = |builder: &Self, nodes: &[NodeId]| {
            builder
                .partition
                .replicas
                .iter()
                .copied()
                .find(|node| nodes.contains(node) && builder.is_live(*node))
        };
        if self.partition.leader.is_none()
            && let Some(leader) = find_first_live_replica(self, &self.partition.isr)
                .or(find_first_live_replica(self, &self.partition.eligible_replicas))
        {
            self.add_to_isr(leader);
            self.partition.leader = Some(leader);
        }
        let partition = &mut self.partition;
        partition.successor_replica.take_if(|successor| {
            partition.leader == Some(*successor) || !partition.isr.contains(successor)
        });
        if self.partition.leader.is_some_and(|leader| !self.is_live(leader)) {
            self.partition.successor_replica = self
                .partition
                .successor_replica
                .or(find_first_live_replica(self, &self.partition.isr));
        }
        self.finish_reassignment();
        let partition = &mut self.partition;
        partition.successor_replica.take_if(|successor| !partition.isr.contains(successor));
        partition.isr = partition
            .replicas
            .iter()
            .copied()
            .filter(|node| partition.isr.contains(node))
            .collect();
        if partition.isr.len() >= partition.get_effective_min_isr(self.config) {
            partition.eligible_replicas.clear();
            partition.last_known_elr.clear();
        }
        self.history.unverified_replicas.retain(|node| partition.last_known_elr.contains(node));
    }
}
