//! [`decide`], which validates an admin command and converts it to metadata records.

use std::collections::BTreeMap;

use uringlog_storage::raw::{PartitionId, ProducerId};
use uringlog_wire::ResponseError;

use super::{AdminCommand, AdminConfig, ApiError, CommandOutput, CommandResult, ControllerMode};
use crate::controller::{plan_preferred_election, plan_reassignment, plan_unclean_election};
use crate::image::{MetadataImage, MetadataRecord, NodeId};

/// The number of producer ids that one [`AdminCommand::AllocateProducerId`] decision reserves.
pub const PRODUCER_ID_BLOCK_SIZE: i64 = 1000;

/// The records and the output of an accepted command, or the reason for rejecting it.
pub(super) type CommandPlan = Result<(Vec<MetadataRecord>, CommandOutput), ApiError>;

/// The read-only inputs for validating one admin command.
pub(super) struct CommandPlanner<'a> {
    pub(super) image: &'a MetadataImage,
    pub(super) config: &'a AdminConfig,
    pub(super) mode: ControllerMode<'a>,
}

/// Validates `command` against `image`. Returns the records that implement the command, and its result.
///
/// The caller must make the records durable before it reports the result. There are no records if the command is
/// rejected or has `validate_only` set.
pub fn decide(
    image: &MetadataImage,
    command: AdminCommand,
    config: &AdminConfig,
    mode: ControllerMode<'_>,
) -> (Vec<MetadataRecord>, CommandResult) {
    let planner = CommandPlanner { image, config, mode };
    let command_plan = match command {
        AdminCommand::CreateTopic(new_topic) => planner.create_topic(new_topic),
        AdminCommand::DeleteTopic(id) => planner.delete_topic(id),
        AdminCommand::CreatePartitions { topic, partition_count, assignments, validate_only } => {
            planner.create_partitions(topic, partition_count, assignments, validate_only)
        }
        AdminCommand::ConfigureTopic(id, edit) => planner.configure_topic(id, edit),
        AdminCommand::ConfigureBroker(node, edit) => planner.configure_broker(node, edit),
        AdminCommand::ChangeAccess(update) => planner.change_access(update),
        AdminCommand::AllocateProducerId => planner.allocate_producer_ids(),
        AdminCommand::ElectLeader { partition, is_unclean } => {
            planner.elect_leader(partition, is_unclean)
        }
        AdminCommand::ReassignPartition(partition, replicas) => {
            plan_reassignment(image, partition, replicas)
                .map(|records| (records, CommandOutput::NoOutput))
                .map_err(ApiError::from)
        }
        // `DescribeDiskSpace` is executed locally by each node, not by the controller.
        AdminCommand::DescribeDiskSpace => Err(ResponseError::InvalidRequest.into()),
    };
    match command_plan {
        Ok((records, output)) => (records, Ok(output)),
        Err(error) => (Vec::new(), Err(error)),
    }
}

impl CommandPlanner<'_> {
    pub(super) fn get_static_defaults(&self) -> BTreeMap<String, String> {
        self.image.get_static_defaults(&self.config.topic_defaults)
    }

    pub(super) fn get_standalone_node(&self) -> Option<NodeId> {
        match self.mode {
            ControllerMode::Standalone { node, .. } => Some(node),
            ControllerMode::Cluster(_) => None,
        }
    }

    fn allocate_producer_ids(&self) -> CommandPlan {
        let first_producer_id = self.image.next_producer_id;
        let record = MetadataRecord::ProducerIds(first_producer_id + PRODUCER_ID_BLOCK_SIZE);
        Ok((vec![record], CommandOutput::ProducerId(ProducerId(first_producer_id))))
    }

    fn elect_leader(&self, partition: PartitionId, is_unclean: bool) -> CommandPlan {
        let controller = match self.mode {
            ControllerMode::Standalone { .. } => None,
            ControllerMode::Cluster(controller) => Some(controller),
        };
        let records = if is_unclean {
            plan_unclean_election(self.image, partition, controller)?
        } else {
            plan_preferred_election(self.image, partition)?
        };
        Ok((records, CommandOutput::NoOutput))
    }
}
