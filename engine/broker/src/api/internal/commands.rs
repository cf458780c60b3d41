//! Typed admin commands for the controller.

use uringlog_cluster::access::{AccessRecord, AccessUpdate, Acl, AclFilter};
use uringlog_cluster::admin::{AdminCommand, ApiError, CommandOutput, ConfigEdit, NewTopic};
use uringlog_cluster::image::NodeId;
use uringlog_cluster::transactions::ProducerIdAndEpoch;
use uringlog_storage::raw::{PartitionId, TopicId, TopicRecord};

use super::{TypedRequest, reject_response};
use crate::context::InternalResponse;

pub(in crate::api) type TypedCommand<T> = TypedRequest<AdminCommand, T>;

pub(in crate::api) struct CreatedTopic {
    pub(in crate::api) record: Box<TopicRecord>,
    pub(in crate::api) replication_factor: usize,
}

pub(in crate::api) struct DiskUsage {
    pub(in crate::api) total_bytes: u64,
    pub(in crate::api) free_bytes: u64,
}

fn decode_command_output(response: InternalResponse) -> Result<CommandOutput, ApiError> {
    match response {
        InternalResponse::Controller(result) => result,
        unexpected_response => {
            Err(reject_response("InternalResponse::Controller", &unexpected_response))
        }
    }
}

/// Wraps `command` in a `TypedCommand` that discards its `CommandOutput`.
fn build_unit_command(command: AdminCommand) -> TypedCommand<()> {
    TypedRequest { message: command, decode: |response| decode_command_output(response).map(drop) }
}

pub(in crate::api) fn create_topic(topic: NewTopic) -> TypedCommand<CreatedTopic> {
    pair_with_response!(
        AdminCommand::CreateTopic(topic),
        decode_command_output,
        CommandOutput::Topic(record, replication_factor) => CreatedTopic { record, replication_factor }
    )
}

/// Builds a command that deletes `topic_id`, and yields the deleted `TopicRecord`.
pub(in crate::api) fn delete_topic(topic_id: TopicId) -> TypedCommand<Box<TopicRecord>> {
    pair_with_response!(
        AdminCommand::DeleteTopic(topic_id),
        decode_command_output,
        CommandOutput::Topic(record, _) => record
    )
}

/// Builds a command that increases the partition count of `topic` to `partition_count`.
pub(in crate::api) fn create_partitions(
    topic: TopicId,
    partition_count: u32,
    assignments: Option<Vec<Vec<NodeId>>>,
    validate_only: bool,
) -> TypedCommand<()> {
    build_unit_command(AdminCommand::CreatePartitions {
        topic,
        partition_count,
        assignments,
        validate_only,
    })
}

pub(in crate::api) fn configure_topic(topic_id: TopicId, edit: ConfigEdit) -> TypedCommand<()> {
    build_unit_command(AdminCommand::ConfigureTopic(topic_id, edit))
}

/// Builds a command that applies `edit` to the dynamic config of `node_id`, or to the cluster-wide
/// defaults if `node_id` is `None`.
pub(in crate::api) fn configure_broker(
    node_id: Option<NodeId>,
    edit: ConfigEdit,
) -> TypedCommand<()> {
    build_unit_command(AdminCommand::ConfigureBroker(node_id, edit))
}

/// Builds a command that atomically applies `records`, which change users, ACLs or quotas.
pub(in crate::api) fn change_access(records: Vec<AccessRecord>) -> TypedCommand<()> {
    build_unit_command(AdminCommand::ChangeAccess(AccessUpdate {
        records,
        removal_filters: Vec::new(),
    }))
}

/// Builds a command that deletes the ACLs matching `removal_filters`, and yields the deleted ACLs
/// of each filter, in order.
pub(in crate::api) fn delete_acls(removal_filters: Vec<AclFilter>) -> TypedCommand<Vec<Vec<Acl>>> {
    pair_with_response!(
        AdminCommand::ChangeAccess(AccessUpdate { records: Vec::new(), removal_filters }),
        decode_command_output,
        CommandOutput::RemovedAcls(removed_acls) => removed_acls
    )
}

/// Builds a command that yields the total and free bytes of the file system that holds this node's
/// data directory.
pub(in crate::api) fn describe_disk_space() -> TypedCommand<DiskUsage> {
    pair_with_response!(
        AdminCommand::DescribeDiskSpace,
        decode_command_output,
        CommandOutput::DiskSpace { total_bytes, free_bytes } => DiskUsage { total_bytes, free_bytes }
    )
}

/// Builds a command that yields an unused producer id, with epoch 0.
pub(in crate::api) fn allocate_producer_id() -> TypedCommand<ProducerIdAndEpoch> {
    pair_with_response!(
        AdminCommand::AllocateProducerId,
        decode_command_output,
        CommandOutput::ProducerId(id) => ProducerIdAndEpoch { id, epoch: 0 }
    )
}

pub(in crate::api) fn elect_leader(partition: PartitionId, is_unclean: bool) -> TypedCommand<()> {
    build_unit_command(AdminCommand::ElectLeader { partition, is_unclean })
}

/// Builds a command that reassigns `partition` to `replicas`, or cancels its ongoing reassignment
/// if `replicas` is `None`.
pub(in crate::api) fn reassign_partition(
    partition: PartitionId,
    replicas: Option<Vec<NodeId>>,
) -> TypedCommand<()> {
    build_unit_command(AdminCommand::ReassignPartition(partition, replicas))
}
