//! Validates the commands that create, extend, configure or delete a topic, and builds their
//! metadata records.

use std::collections::BTreeMap;

use uringlog_storage::raw::{PartitionId, TopicId, TopicRecord};
use uringlog_storage::topic_rules::{self, merge_defaults};
use uringlog_wire::ResponseError::{InvalidReplicaAssignment, UnknownTopicOrPartition};
use uuid::Uuid;

use super::config_edit::{get_default_value, parse_log_config};
use super::decision::{CommandPlan, CommandPlanner};
use super::{
    AdminConfig, ApiError, CommandOutput, ConfigEdit, ControllerMode, NewTopic, TopicReservations,
};
use crate::controller::{MetadataDelta, ReplicaPlacer, build_topic_records, plan_reassignment};
use crate::image::{BrokerState, MetadataImage, MetadataRecord, NodeId, TopicImage};
use crate::topics::{OFFSETS_TOPIC, TRANSACTIONS_TOPIC};

/// The replication factor if `default.replication.factor` is unset. It is capped at the number of
/// registered nodes.
const DEFAULT_REPLICATION_FACTOR: usize = 3;

impl CommandPlanner<'_> {
    pub(super) fn create_topic(&self, new_topic: NewTopic) -> CommandPlan {
        let NewTopic { name, settings, validate_only, is_internal, .. } = new_topic;
        topic_rules::check_new_name(&name, self.find_colliding_name(&name), is_internal)?;
        if let Some(error) = new_topic.assignment_error {
            parse_log_config(&settings)?;
            return Err(error);
        }
        let partition_count =
            new_topic.partition_count.unwrap_or(self.config.default_partition_count);
        if !is_internal {
            self.check_partition_limit(partition_count)?;
        }
        let topic_id =
            TopicId(if validate_only { Uuid::nil() } else { (self.config.generate_topic_id)() });
        let initial_unclean_start_count = match self.mode {
            ControllerMode::Standalone { unclean_start_count, .. } => unclean_start_count,
            ControllerMode::Cluster(_) => 0,
        };
        let record = TopicRecord {
            id: topic_id,
            name,
            partition_count,
            initial_unclean_start_count,
            settings,
        };
        self.check_topic_settings(&record)?;
        let added_replicas = match new_topic.assignments {
            Some(assignments) => assignments,
            None => {
                let replication_factor =
                    resolve_replication_factor(self.image, new_topic.replication_factor);
                ReplicaPlacer::new(self.image, replication_factor)?.assign_replicas(partition_count)
            }
        };
        Ok(build_topic_plan(record, added_replicas, !validate_only))
    }

    pub(super) fn create_partitions(
        &self,
        topic_id: TopicId,
        partition_count: u32,
        assignments: Option<Vec<Vec<NodeId>>>,
        validate_only: bool,
    ) -> CommandPlan {
        let topic = self.find_topic(topic_id)?;
        let added_partition_count =
            topic_rules::check_partition_increase(&topic.record, partition_count)?;
        self.check_partition_limit(added_partition_count)?;
        let added_replicas = match assignments {
            // Another command may have added partitions since the request handler checked
            // `assignments.len()`.
            Some(assignments) if assignments.len() != added_partition_count as usize => {
                let message = format!(
                    "topic {} needs {added_partition_count} new partitions to reach {partition_count}, but the request assigns {}",
                    topic.record.name,
                    assignments.len()
                );
                return Err(ApiError::new(InvalidReplicaAssignment, message));
            }
            Some(assignments) => assignments,
            None => ReplicaPlacer::new(self.image, topic.partitions[0].get_replication_factor())?
                .assign_replicas(added_partition_count),
        };
        let record = TopicRecord { partition_count, ..topic.record.clone() };
        Ok(build_topic_plan(record, added_replicas, !validate_only))
    }

    /// Applies `edit` to the settings of topic `topic_id`. As in Kafka, an edit that changes no value
    /// produces no record.
    pub(super) fn configure_topic(&self, topic_id: TopicId, edit: ConfigEdit) -> CommandPlan {
        let old_record = &self.find_topic(topic_id)?.record;
        let validate_only = edit.validate_only;
        let topic_defaults = self.get_topic_defaults();
        let settings = edit.apply_to_settings(&old_record.settings, |setting_name| {
            get_default_value(&topic_defaults, |setting| setting.name == setting_name)
        })?;
        let record = TopicRecord { settings, ..old_record.clone() };
        self.check_topic_settings(&record)?;
        let should_apply = !validate_only && record != *old_record;
        Ok(build_topic_plan(record, Vec::new(), should_apply))
    }

    pub(super) fn delete_topic(&self, topic_id: TopicId) -> CommandPlan {
        let record = &self.find_topic(topic_id)?.record;
        topic_rules::check_topic_not_internal(record)?;
        Ok((
            vec![MetadataRecord::TopicDeleted(topic_id)],
            CommandOutput::Topic(record.clone().into(), 0),
        ))
    }

    fn find_topic(&self, topic_id: TopicId) -> Result<&TopicImage, ApiError> {
        Ok(self.image.topics.get(&topic_id).ok_or(UnknownTopicOrPartition)?)
    }

    fn get_reservations(&self) -> Option<&TopicReservations> {
        match self.mode {
            ControllerMode::Standalone { reservations, .. } => Some(reservations),
            ControllerMode::Cluster(_) => None,
        }
    }

    fn find_colliding_name(&self, topic_name: &str) -> Option<&str> {
        let existing_name =
            self.image.find_colliding_topic(topic_name).map(|topic| &*topic.record.name);
        existing_name.or_else(|| self.get_reservations()?.find_colliding_name(topic_name))
    }

    fn check_partition_limit(&self, added_partition_count: u32) -> Result<(), ApiError> {
        let reserved_partition_count =
            self.get_reservations().map_or(0, TopicReservations::partition_count);
        let partition_count = self.image.partition_count + reserved_partition_count;
        Ok(topic_rules::check_partition_limit(
            partition_count,
            added_partition_count,
            self.config.partitions_max,
        )?)
    }

    /// Returns the static defaults of topic settings merged with the dynamic defaults. In a
    /// cluster, per-node dynamic settings are excluded, since a topic's replicas may be on any
    /// node.
    fn get_topic_defaults(&self) -> BTreeMap<String, String> {
        merge_defaults(
            &self.get_static_defaults(),
            &self.image.get_dynamic_config(self.get_standalone_node()),
        )
    }

    fn check_topic_settings(&self, record: &TopicRecord) -> Result<(), ApiError> {
        let log_config = topic_rules::check_settings(record, &self.get_topic_defaults())?;
        Ok(topic_rules::check_durability(
            self.config.volatile_directory.as_deref(),
            log_config.sync_before_ack(),
            format_args!("topic {}", record.name),
        )?)
    }
}

/// Returns the output for the valid topic `record`, and its metadata records if `should_apply` is true.
fn build_topic_plan(
    record: TopicRecord,
    added_replicas: Vec<Vec<NodeId>>,
    should_apply: bool,
) -> (Vec<MetadataRecord>, CommandOutput) {
    let output =
        CommandOutput::Topic(record.clone().into(), added_replicas.first().map_or(0, Vec::len));
    let records =
        if should_apply { build_topic_records(record, added_replicas) } else { Vec::new() };
    (records, output)
}

fn resolve_replication_factor(image: &MetadataImage, configured_factor: Option<usize>) -> usize {
    configured_factor.unwrap_or(image.brokers.len().min(DEFAULT_REPLICATION_FACTOR))
}

/// Appends to `delta` the reassignments that increase each internal topic's replica count to its
/// configured or default replication factor, if the live broker count is at least that factor.
pub fn expand_internal_topic_replicas(config: &AdminConfig, delta: &mut MetadataDelta) {
    for (name, configured_factor) in [
        (OFFSETS_TOPIC, config.offsets_replication_factor),
        (TRANSACTIONS_TOPIC, config.transactions_replication_factor),
    ] {
        let image = delta.image();
        let replication_factor = resolve_replication_factor(image, configured_factor);
        let live_broker_count =
            image.brokers.values().filter(|broker| broker.state == BrokerState::Live).count();
        let Some(topic) =
            image.find_topic_by_name(name).filter(|_| live_broker_count >= replication_factor)
        else {
            continue;
        };
        let Ok(placer) = ReplicaPlacer::new(image, replication_factor) else { continue };
        let mut records = Vec::new();
        for (index, partition) in (0..).zip(&topic.partitions) {
            if partition.replicas.len() < replication_factor && partition.target_replicas.is_none()
            {
                let topic_id = PartitionId { topic: topic.record.id, index };
                let replicas = placer.extend_replicas(partition.replicas.clone(), index as usize);
                records
                    .extend(plan_reassignment(image, topic_id, Some(replicas)).unwrap_or_default());
            }
        }
        delta.append_records(records);
    }
}
