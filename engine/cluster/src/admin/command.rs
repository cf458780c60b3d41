//! The commands that a controller executes, and their results.
//!
//! In a cluster, commands and results are sent between nodes in postcard format, so the order of
//! fields and variants is fixed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use uringlog_storage::raw::{PartitionId, ProducerId, TopicId, TopicRecord};

use super::{ApiError, ConfigEdit};
use crate::access::{self, Acl};
use crate::image::NodeId;

/// The parameters of [`AdminCommand::CreateTopic`].
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct NewTopic {
    /// The topic name, not yet validated.
    pub name: String,
    /// The number of partitions, or `None` to use `num.partitions`.
    pub partition_count: Option<u32>,
    /// The number of replicas per partition, or `None` to use `default.replication.factor`.
    pub replication_factor: Option<usize>,
    /// The replicas of each partition, if the client assigned them.
    pub assignments: Option<Vec<Vec<NodeId>>>,
    /// The topic's overrides of the broker's defaults.
    pub settings: BTreeMap<String, String>,
    /// Whether to validate the command without applying it.
    pub validate_only: bool,
    /// Whether the topic is `__consumer_offsets` or `__transaction_state`, created by the broker.
    pub is_internal: bool,
    /// The error in the requested partition count or replicas. As in Kafka, an error in `name` or `settings` is
    /// reported first.
    pub assignment_error: Option<ApiError>,
}

/// A request to the controller.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum AdminCommand {
    /// Creates a topic.
    CreateTopic(NewTopic),
    /// Deletes a topic.
    DeleteTopic(TopicId),
    /// Adds partitions to a topic.
    CreatePartitions {
        /// The id of the topic to add partitions to.
        topic: TopicId,
        /// The new total number of partitions.
        partition_count: u32,
        /// The replicas of each added partition, if the client assigned them.
        assignments: Option<Vec<Vec<NodeId>>>,
        /// Whether to validate the command without applying it.
        validate_only: bool,
    },
    /// Changes a topic's settings.
    ConfigureTopic(TopicId, ConfigEdit),
    /// Changes the dynamic settings of a node, or the cluster-wide defaults if the `NodeId` is
    /// `None`.
    ConfigureBroker(Option<NodeId>, ConfigEdit),
    /// Changes ACLs, SCRAM credentials or quotas.
    ChangeAccess(access::AccessUpdate),
    /// Returns the total and free bytes of the file system that holds the local data directory.
    DescribeDiskSpace,
    /// Allocates a producer id. [`decide`](super::decide) reserves `PRODUCER_ID_BLOCK_SIZE` ids and
    /// returns the first. Each node allocates ids to its reactors from its current block.
    AllocateProducerId,
    /// Elects a leader for `partition`, as in the ElectLeaders API.
    ElectLeader {
        /// The partition whose leader is elected.
        partition: PartitionId,
        /// True for an unclean election, false for a preferred leader election.
        is_unclean: bool,
    },
    /// Reassigns a partition to a replica list. A list of `None` cancels the reassignment in
    /// progress.
    ReassignPartition(PartitionId, Option<Vec<NodeId>>),
}

/// The output of a successful [`AdminCommand`].
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum CommandOutput {
    /// The resulting topic, and the replication factor of its new partitions, or 0 if there are none.
    Topic(Box<TopicRecord>, usize),
    /// The allocated producer id.
    ProducerId(ProducerId),
    /// The command has no output.
    NoOutput,
    /// The ACLs removed by each filter in `AccessUpdate::removal_filters`.
    RemovedAcls(Vec<Vec<Acl>>),
    /// The capacity of the data directory's file system.
    DiskSpace {
        /// The size of the file system, in bytes.
        total_bytes: u64,
        /// The number of bytes available for writes.
        free_bytes: u64,
    },
}

/// The result of an [`AdminCommand`].
pub type CommandResult = Result<CommandOutput, ApiError>;
