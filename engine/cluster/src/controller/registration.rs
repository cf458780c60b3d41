//! Registers a node's new incarnation, and classifies the completeness of its replicas' logs.
//!
//! A data directory is known to be current only if the registered incarnation shut down cleanly in
//! that directory. After a crash, the directory is indistinguishable from a copy made while that
//! incarnation was running.

use std::collections::BTreeSet;
use std::sync::Arc;

use uringlog_storage::raw::PartitionId;

use super::election::LogCompleteness;
use super::{BrokerHeartbeat, MetadataDelta};
use crate::image::{
    BrokerMetadata, BrokerState, Incarnation, MetadataRecord, NodeId, ReplicationConfig,
};

/// A newly registered incarnation, whose replicas have not yet been assigned a `LogCompleteness`.
pub(super) struct BrokerRestart {
    node: NodeId,
    intact_replicas: Arc<BTreeSet<PartitionId>>,
    directory_state: DirectoryState,
}

enum DirectoryState {
    /// The registered incarnation shut down cleanly in the node's data directory, or the node is
    /// new.
    Current,
    /// The data directory may be current. The field is the replication configuration of the
    /// registered incarnation, which may differ from that of the new incarnation.
    Unverified(ReplicationConfig),
    /// The data directory has a different `directory_id`, or is a copy that predates the registered
    /// incarnation.
    Stale,
}

impl MetadataDelta {
    /// Appends a `Broker` record if `heartbeat` has a new state or incarnation. The caller must
    /// pass a returned [`BrokerRestart`] to [`Self::apply_restarts`].
    pub(super) fn register_broker(&mut self, heartbeat: &BrokerHeartbeat) -> Option<BrokerRestart> {
        let BrokerHeartbeat {
            node,
            registration,
            is_shutting_down,
            intact_replicas: reported_replicas,
            previous_incarnation,
            ..
        } = heartbeat;
        let incarnation = registration.incarnation;
        let broker_state =
            if *is_shutting_down { BrokerState::ShuttingDown } else { BrokerState::Live };
        let build_record = || {
            MetadataRecord::Broker(
                *node,
                BrokerMetadata { registration: registration.clone(), state: broker_state },
            )
        };
        if self.image().is_registered(*node, incarnation) {
            if self.image().get_broker_state(*node) != broker_state {
                self.append_record(build_record());
            }
            return None;
        }
        let registered_broker = self.image().brokers.get(node);
        // If two data directories use one node id, the registered incarnation keeps the id until it
        // is fenced.
        let replaces_registration = registered_broker.is_none_or(|registered_broker| {
            match registered_broker.registration.incarnation {
                Incarnation { directory_id, start_number }
                    if directory_id == incarnation.directory_id =>
                {
                    start_number < incarnation.start_number
                }
                _ => registered_broker.state == BrokerState::Fenced,
            }
        });
        let intact_replicas = reported_replicas.clone().filter(|_| replaces_registration)?;
        let directory_state = match registered_broker
            .map(|registered_broker| &registered_broker.registration)
        {
            None => DirectoryState::Current,
            Some(previous_registration)
                if previous_registration.incarnation.directory_id != incarnation.directory_id
                    || *previous_incarnation < Some(previous_registration.incarnation) =>
            {
                DirectoryState::Stale
            }
            Some(previous_registration)
                if *previous_incarnation == Some(previous_registration.incarnation)
                    && previous_registration.unclean_start_count
                        == registration.unclean_start_count =>
            {
                DirectoryState::Current
            }
            Some(previous_registration) => DirectoryState::Unverified(
                self.image().get_replication_config_for_broker(previous_registration),
            ),
        };
        self.append_record(build_record());
        Some(BrokerRestart { node: *node, intact_replicas, directory_state })
    }

    /// Removes all nodes in `restarts` from each ISR in one update. With separate updates, the ISR
    /// could still meet `min.insync.replicas` after the first removal, and the first node would
    /// stop being an election candidate.
    pub(super) fn apply_restarts(&mut self, restarts: &[BrokerRestart]) {
        if restarts.is_empty() {
            return;
        }
        for partition_id in
            Vec::from_iter(self.image().iter_partitions().map(|(partition_id, _)| partition_id))
        {
            let topic = &self.image().topics[&partition_id.topic];
            let replicas = &topic.partitions[partition_id.index as usize].replicas;
            let classify_replica = |restart: &BrokerRestart| match restart.directory_state {
                _ if !restart.intact_replicas.contains(&partition_id) => LogCompleteness::Lost,
                DirectoryState::Current => LogCompleteness::Complete,
                DirectoryState::Unverified(config)
                    if config.with_overrides(&topic.record.settings).sync_before_ack =>
                {
                    LogCompleteness::Unverified
                }
                DirectoryState::Unverified(_) | DirectoryState::Stale => {
                    LogCompleteness::Incomplete
                }
            };
            let replica_restarts =
                restarts.iter().filter(|restart| replicas.contains(&restart.node));
            let completeness_by_replica = Vec::from_iter(
                replica_restarts.map(|restart| (restart.node, classify_replica(restart))),
            );
            if !completeness_by_replica.is_empty() {
                self.update_partition(partition_id, |builder| {
                    completeness_by_replica.into_iter().for_each(|(node, completeness)| {
                        builder.handle_restart(node, completeness)
                    });
                });
            }
        }
    }
}
