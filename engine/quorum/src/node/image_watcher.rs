//! Publishes each new `MetadataImage` to the `QuorumHost`, starting with the first image that registers this node's
//! current incarnation.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use uringlog_cluster::image::MetadataImage;
use uringlog_wire::format_cluster_id;

use super::QuorumNode;
use crate::membership_file::DirectoryMembership;
use crate::raft;

/// How often a node that has not joined checks Raft's membership, which is not part of the image.
const JOIN_POLL_INTERVAL: Duration = Duration::from_millis(20);

impl QuorumNode {
    pub(super) fn format_duplicate_node_error(&self) -> String {
        format!("another process has registered as node {}", self.config.node_id)
    }

    pub(super) async fn watch_image(&self, membership: &mut DirectoryMembership) {
        let mut image_receiver = self.raft_member.image.clone();
        loop {
            let image = image_receiver.borrow_and_update().clone();
            if let Err(reason) = self.handle_image(membership, image).await {
                return self.stop_with_error(reason);
            }
            if !self.has_joined() {
                let _ = timeout(JOIN_POLL_INTERVAL, image_receiver.changed()).await;
            } else if image_receiver.changed().await.is_err() {
                return;
            }
        }
    }

    async fn handle_image(
        &self,
        membership: &mut DirectoryMembership,
        image: Arc<MetadataImage>,
    ) -> Result<(), String> {
        let Some(bootstrap) = &image.bootstrap else { return Ok(()) };
        membership.join_cluster(bootstrap).await?;
        self.connector.cluster_id.get_or_init(|| bootstrap.cluster_id);
        let local_node = self.config.node_id;
        if !image.is_registered(local_node, membership.incarnation()) {
            return if self.has_joined() {
                Err(self.format_duplicate_node_error())
            } else {
                Ok(())
            };
        }
        self.raft_member.vote_guard.disable();
        if !self.has_joined() {
            // A voter with a new data directory joins only after it is a Raft voter again. So once its replicas are in
            // the ISR, an operator can safely replace the next voter's disk.
            if bootstrap.voters.contains(&local_node) && !raft::is_voter(&self.raft_member.raft) {
                return Ok(());
            }
            let cluster_id = format_cluster_id(bootstrap.cluster_id);
            tracing::info!("node {local_node} has joined the cluster {cluster_id}");
        }
        self.host.publish_image(image.clone())?;
        let mut state = self.lock_state();
        state.has_joined = true;
        state.heartbeat.image_version = image.version;
        state.heartbeat.intact_replicas = None;
        self.heartbeat_trigger.send_replace(());
        Ok(())
    }
}
