//! Reconciles the Raft membership with the nodes that are registered in the metadata image.
//!
//! A member id is a node id and a directory id. So a voter that has lost its disk, and with it its
//! vote, is a new member: it joins as a learner, and replaces its old id once it has the log.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use openraft::{ChangeMembers, EmptyNode};
use tokio::time::timeout;
use uringlog_cluster::image::NodeId;

use super::QuorumNode;
use crate::raft;
use crate::raft_types::to_raft_id;

const RECONCILE_INTERVAL: Duration = Duration::from_millis(50);
const CHANGE_TIMEOUT: Duration = Duration::from_secs(5);

impl QuorumNode {
    pub(super) async fn run_membership_loop(&self) {
        let raft = &self.raft_member.raft;
        let mut image_receiver = self.raft_member.image.clone();
        loop {
            if raft.is_leader()
                && let Some(change) = self.plan_membership_change()
            {
                // The result is ignored: after a failure, the next iteration retries the membership change.
                let _ = timeout(CHANGE_TIMEOUT, raft.change_membership(change, false)).await;
            }
            let _ = timeout(RECONCILE_INTERVAL, image_receiver.changed()).await;
        }
    }

    fn plan_membership_change(&self) -> Option<ChangeMembers<u64, EmptyNode>> {
        let image = self.get_image();
        let metrics = raft::get_metrics(&self.raft_member.raft);
        let membership = metrics.membership_config.membership();
        let get_raft_id = |node: &NodeId| {
            let registration = &image.brokers.get(node)?.registration;
            Some(to_raft_id(*node, registration.incarnation.directory_id))
        };
        let expected_voters: BTreeSet<_> =
            image.bootstrap.as_ref()?.voters.iter().map(get_raft_id).collect::<Option<_>>()?;
        let expected_ids = BTreeSet::from_iter(image.brokers.keys().filter_map(get_raft_id));
        let missing_ids =
            expected_ids.iter().filter(|raft_id| membership.get_node(raft_id).is_none());
        let added_members =
            BTreeMap::from_iter(missing_ids.map(|raft_id| (*raft_id, EmptyNode {})));
        let removed_ids = BTreeSet::from_iter(
            membership.non_write_voter_ids().filter(|raft_id| !expected_ids.contains(raft_id)),
        );
        let is_caught_up = |raft_id: &u64| {
            let matched_log_id = metrics
                .replication
                .as_ref()
                .and_then(|matched_log_ids| matched_log_ids.get(raft_id));
            membership.voter_ids().any(|voter_id| voter_id == *raft_id)
                || matched_log_id.is_some_and(|log_id| log_id >= metrics.membership_config.log_id())
        };
        if !added_members.is_empty() {
            Some(ChangeMembers::AddNodes(added_members))
        } else if membership.get_joint_config()[..] != [expected_voters.clone()]
            && expected_voters.iter().all(is_caught_up)
        {
            Some(ChangeMembers::ReplaceAllVoters(expected_voters))
        } else {
            (!removed_ids.is_empty()).then_some(ChangeMembers::RemoveNodes(removed_ids))
        }
    }
}
