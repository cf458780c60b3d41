//! Replica placement. Leaders are assigned to the nodes round-robin, and each partition's replicas span the racks.

use std::collections::BTreeMap;

use super::ControllerError;
use crate::image::{BrokerState, MetadataImage, NodeId};

/// Assigns `replication_factor` replicas per partition to the nodes of a metadata image.
pub struct ReplicaPlacer<'a> {
    image: &'a MetadataImage,
    replication_factor: usize,
    /// The candidate nodes, interleaved by rack: the first node of each rack, then the second of
    /// each rack, and so on.
    nodes: Vec<NodeId>,
}

impl<'a> ReplicaPlacer<'a> {
    /// Selects the live nodes of `image`, or all its nodes if fewer than `replication_factor` are live.
    pub fn new(
        image: &'a MetadataImage,
        replication_factor: usize,
    ) -> Result<Self, ControllerError> {
        let mut nodes = Vec::from_iter(image.brokers.keys().copied());
        if replication_factor > nodes.len() {
            return Err(ControllerError::TooFewNodes {
                replication_factor,
                node_count: nodes.len(),
            });
        }
        let is_live = |node: &NodeId| image.get_broker_state(*node) == BrokerState::Live;
        if nodes.iter().copied().filter(is_live).count() >= replication_factor {
            nodes.retain(is_live);
        }
        let mut last_index_by_rack = BTreeMap::new();
        nodes.sort_by_cached_key(|node| {
            let rack = get_rack(image, *node);
            let index_in_rack =
                *last_index_by_rack.entry(rack).and_modify(|index| *index += 1).or_insert(0);
            (index_in_rack, rack)
        });
        Ok(Self { image, replication_factor, nodes })
    }

    /// Returns the replicas of `partition_count` new partitions.
    pub fn assign_replicas(&self, partition_count: u32) -> Vec<Vec<NodeId>> {
        let first_rotation_index = self.image.partition_count;
        (first_rotation_index..first_rotation_index + partition_count as usize)
            .map(|rotation_index| {
                let leader = self.nodes[rotation_index % self.nodes.len()];
                self.extend_replicas(vec![leader], rotation_index)
            })
            .collect()
    }

    /// Adds nodes to `replicas` up to `replication_factor`. `rotation_index` rotates the candidate
    /// nodes, so that partitions get different followers.
    pub fn extend_replicas(&self, mut replicas: Vec<NodeId>, rotation_index: usize) -> Vec<NodeId> {
        let Self { image, nodes, .. } = self;
        let leader_index =
            nodes.iter().position(|node| replicas.first() == Some(node)).unwrap_or(0);
        let mut candidates = Vec::from_iter(
            nodes[leader_index..]
                .iter()
                .chain(&nodes[..leader_index])
                .copied()
                .filter(|node| !replicas.contains(node)),
        );
        // Rotating `candidates` varies the first follower, so that a failed node's leaderships are
        // distributed over all other nodes.
        let rotation_count = rotation_index / nodes.len() % candidates.len().max(1);
        candidates.rotate_left(rotation_count);
        while replicas.len() < self.replication_factor {
            let count_replicas_in_rack = |node: NodeId| {
                let rack = get_rack(image, node);
                replicas.iter().filter(|replica| get_rack(image, **replica) == rack).count()
            };
            let Some(selected_index) = (0..candidates.len())
                .min_by_key(|index| count_replicas_in_rack(candidates[*index]))
            else {
                break;
            };
            replicas.push(candidates.remove(selected_index));
        }
        replicas
    }
}

fn get_rack(image: &MetadataImage, node: NodeId) -> Option<&str> {
    image.brokers.get(&node)?.registration.rack.as_deref()
}
