//! Forms a new cluster: initializes the Raft group, and builds the first metadata batch.
//!
//! Both steps need a heartbeat from every voter, since any voter may have an earlier cluster's log
//! or a standalone broker's topics.

use std::collections::BTreeSet;

use openraft::{EmptyNode, Membership};
use uringlog_cluster::controller::MetadataDelta;
use uringlog_cluster::image::{ClusterBootstrap, MetadataRecord, NodeId};
use uuid::Uuid;

use super::{NodeState, QuorumNode};
use crate::peer::format_node_ids;
use crate::raft_types::to_raft_id;
use crate::rpc::StandaloneImport;

impl QuorumNode {
    /// Initializes the Raft group if this node is the voter with the lowest id, and no voter has been in a Raft group.
    pub(super) async fn initialize_raft(&self) {
        let voter_ids = self.get_voter_ids();
        let mut raft_ids = BTreeSet::new();
        let mut import_sources = Vec::new();
        {
            let state = self.lock_state();
            if voter_ids.first() != Some(&self.config.node_id)
                || state.bootstrap_info.is_initialized
            {
                return;
            }
            for voter in voter_ids {
                let peer_status = state.peer_statuses.get(&voter);
                let Some(peer) = peer_status.filter(|peer| !peer.bootstrap_info.is_initialized)
                else {
                    return;
                };
                raft_ids.insert(to_raft_id(voter, peer.directory_id));
                if peer.bootstrap_info.standalone_import.is_some() {
                    import_sources.push(voter);
                }
            }
        }
        if import_sources.len() > 1 {
            return self.stop_with_error(format_args!(
                "voters {} each have metadata from standalone mode; a cluster can import only one directory",
                format_node_ids(&import_sources)
            ));
        }
        let membership =
            Membership::<u64, EmptyNode>::new_with_defaults(vec![raft_ids.clone()], raft_ids);
        // The error is ignored: `initialize` fails without effect if the Raft group is already initialized.
        let _ = self.raft_member.raft.initialize(membership).await;
    }

    /// Appends the `Bootstrap` record and any imported records to `delta`. Returns false, and appends nothing, unless
    /// every voter has a live heartbeat.
    pub(super) fn try_bootstrap_cluster(
        &self,
        state: &NodeState,
        delta: &mut MetadataDelta,
    ) -> bool {
        let voter_ids = self.get_voter_ids();
        let live_heartbeats = state.controller.iter_live_heartbeats(self.get_uptime());
        if !voter_ids.is_subset(&live_heartbeats.map(|heartbeat| heartbeat.node).collect()) {
            return false;
        }
        let import_source = voter_ids.iter().find_map(|voter| {
            let peer = state.peer_statuses.get(voter)?;
            Some((*voter, peer.directory_id, peer.bootstrap_info.standalone_import.as_ref()?))
        });
        delta.append_record(MetadataRecord::Bootstrap(ClusterBootstrap {
            cluster_id: import_source
                .map_or_else(Uuid::new_v4, |(.., import)| import.directory_metadata.cluster_id),
            voters: voter_ids,
            source_directory_id: import_source.map(|(_, directory_id, _)| directory_id),
        }));
        if let Some((source_node, _, import)) = import_source {
            append_imported_records(delta, source_node, import);
        }
        true
    }
}

fn append_imported_records(
    delta: &mut MetadataDelta,
    source_node: NodeId,
    standalone_import: &StandaloneImport,
) {
    let StandaloneImport { directory_metadata, topics, dynamic_config, access } = standalone_import;
    delta.append_record(MetadataRecord::Access(access.to_records()));
    delta.append_record(MetadataRecord::ProducerIds(directory_metadata.producer_id_limit));
    // The dynamic settings of `source_node` applied to all of its topics. They become cluster-wide, so that they also
    // apply to the replicas of the imported topics on other nodes.
    let settings = dynamic_config
        .cluster_settings
        .clone()
        .into_iter()
        .chain(dynamic_config.node_settings.clone());
    delta.append_record(MetadataRecord::DynamicConfig(None, settings.collect()));
    for topic in topics {
        let leader_epoch = topic.compute_leader_epoch(directory_metadata.unclean_start_count);
        delta.import_topic(topic.clone(), source_node, leader_epoch);
    }
}
