//! The state machine that stores one topic's creation, partition count increase, reconfiguration or deletion.
//!
//! | Change | Steps, in order |
//! |---|---|
//! | Create a topic, or add partitions | Store the record as pending, create the new partitions, rename the record to live |
//! | Change settings | Replace the live record, configure the partitions |
//! | Delete a topic | Rename the record to deleting, remove the partitions, remove the record |
//!
//! A creation that fails before its last step is rolled back. If the outcome of a step is unknown, or files remain,
//! the topic's name and partitions stay reserved until the next start completes the cleanup.

use std::ops::Range;
use std::sync::Arc;

use uringlog_cluster::admin::{AdminCommand, ApiError, CommandOutput};
use uringlog_cluster::image::MetadataRecord;
use uringlog_storage::Error;
use uringlog_storage::config::LogConfig;
use uringlog_storage::raw::{
    PartitionId, ShardRequest, TopicId, TopicRecord, TopicStage, to_collision_key,
};
use uringlog_wire::ResponseError;

use super::image::build_live_topic_records;
use super::{ControllerJobResult, StandaloneController};
use crate::context::{RequestId, Requester, Router};
use crate::metadata::PartitionRoute;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum TopicChangeStep {
    Record(RecordStep),
    Partitions(PartitionStep),
}

/// An operation on the topic's record file. It runs as a disk job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum RecordStep {
    BeginCreation,
    CommitCreation,
    Replace,
    BeginDeletion,
    Remove(TopicStage),
}

/// An operation that the shards perform on each affected partition.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum PartitionStep {
    Create,
    Configure,
    /// Removes the partition. Holds the stage of the topic record file that the next step removes.
    Remove(TopicStage),
}

pub(super) struct TopicChange {
    request_id: RequestId,
    /// The `CommandOutput` to send for `request_id` if every step succeeds.
    output: CommandOutput,
    record: Arc<TopicRecord>,
    config: Arc<LogConfig>,
    /// The index of the first affected partition: the previous partition count when adding partitions, and otherwise 0.
    first_partition_index: u32,
    step: TopicChangeStep,
    /// The number of outstanding jobs or shard requests of `step`.
    pending_operation_count: u32,
    has_step_failed: bool,
    /// The error message of the first failed operation.
    first_error: Option<String>,
    /// The commands for the same topic name that wait for this change to end.
    pub(super) queued_commands: Vec<(RequestId, AdminCommand)>,
}

impl TopicChange {
    fn get_affected_partitions(&self) -> Range<u32> {
        self.first_partition_index..self.record.partition_count
    }

    /// Returns the topic name and partition count to reserve while the affected partitions are not
    /// in the metadata image. The name is `None` if `first_partition_index` is above 0.
    fn get_reservation(&self) -> (Option<&str>, u32) {
        let reserved_name = (self.first_partition_index == 0).then_some(&*self.record.name);
        (reserved_name, self.record.partition_count - self.first_partition_index)
    }
}

impl StandaloneController {
    /// Starts the `TopicChange` that stores `record`: a topic creation, a partition count increase
    /// or a settings change.
    pub(super) fn begin_topic_update(
        &mut self,
        request_id: RequestId,
        record: TopicRecord,
        output: CommandOutput,
    ) {
        let previous_partition_count =
            self.image.topics.get(&record.id).map_or(0, |topic| topic.record.partition_count);
        if previous_partition_count == record.partition_count {
            self.begin_topic_change(request_id, record, output, 0, RecordStep::Replace);
            return;
        }
        let change_key = self.begin_topic_change(
            request_id,
            record,
            output,
            previous_partition_count,
            RecordStep::BeginCreation,
        );
        self.reserve_partitions(change_key);
    }

    pub(super) fn begin_topic_deletion(
        &mut self,
        request_id: RequestId,
        topic_id: TopicId,
        output: CommandOutput,
    ) {
        let record = self.image.topics[&topic_id].record.clone();
        self.begin_topic_change(request_id, record, output, 0, RecordStep::BeginDeletion);
    }

    /// Adds a change to `topic_changes`, starts `first_step`, and returns the change's key.
    fn begin_topic_change(
        &mut self,
        request_id: RequestId,
        record: TopicRecord,
        output: CommandOutput,
        first_partition_index: u32,
        first_step: RecordStep,
    ) -> usize {
        let config = record
            .build_config(&self.metadata.topic_defaults)
            .expect("the topic's settings were validated against the current defaults");
        let collision_key = to_collision_key(&record.name);
        let change_key = self.topic_changes.insert(TopicChange {
            request_id,
            output,
            record: record.into(),
            config: config.into(),
            first_partition_index,
            step: TopicChangeStep::Record(first_step),
            pending_operation_count: 0,
            has_step_failed: false,
            first_error: None,
            queued_commands: Vec::new(),
        });
        self.change_keys_by_name.insert(collision_key, change_key);
        self.start_record_step(change_key, first_step);
        change_key
    }

    /// Records the result of one job or shard request of the change `change_key`.
    pub(super) fn record_step_result(&mut self, change_key: usize, result: Result<(), Error>) {
        let change = &mut self.topic_changes[change_key];
        // A rollback also tries to remove partitions that were never created, so `UnknownPartition` is not a failure.
        if let Some(error) = result.err().filter(|error| *error != Error::UnknownPartition) {
            change.has_step_failed = true;
            change.first_error.get_or_insert(match error {
                Error::Unavailable(reason) => reason.to_string(),
                error => error.to_string(),
            });
        }
        change.pending_operation_count -= 1;
        if change.pending_operation_count == 0 {
            self.ready_change_keys.push(change_key);
        }
    }

    /// Starts the next step of the `TopicChange` at `change_key`, or ends the change. Its current
    /// `step` must have completed.
    pub(super) fn start_next_step(&mut self, router: &mut Router, change_key: usize) {
        use TopicChangeStep::{Partitions, Record};
        let change = &mut self.topic_changes[change_key];
        let has_succeeded = !std::mem::take(&mut change.has_step_failed);
        let creation_stage = TopicStage::from_first_partition(change.first_partition_index);
        let topic = change.record.id;
        let next_step = match (change.step, has_succeeded) {
            (Record(RecordStep::BeginCreation), true) => Some(Partitions(PartitionStep::Create)),
            (Record(RecordStep::BeginCreation), false) => {
                Some(Record(RecordStep::Remove(creation_stage)))
            }
            (Partitions(PartitionStep::Create), true) => Some(Record(RecordStep::CommitCreation)),
            (Partitions(PartitionStep::Create), false) => {
                Some(Partitions(PartitionStep::Remove(creation_stage)))
            }
            (Record(RecordStep::CommitCreation), true) => {
                self.apply_creation(change_key);
                None
            }
            (Record(RecordStep::Replace), true) => Some(Partitions(PartitionStep::Configure)),
            (Partitions(PartitionStep::Configure), _) => {
                let record = TopicRecord::clone(&change.record);
                self.apply_records(vec![MetadataRecord::Topic(record)]);
                None
            }
            // The topic is removed from the image even after a failure: the record file may have been renamed, and then
            // the next startup would delete any records appended later.
            (Record(RecordStep::BeginDeletion), _) => {
                self.apply_records(vec![MetadataRecord::TopicDeleted(topic)]);
                self.reserve_partitions(change_key);
                has_succeeded.then_some(Partitions(PartitionStep::Remove(TopicStage::Deleting)))
            }
            (Partitions(PartitionStep::Remove(stage)), true) => {
                Some(Record(RecordStep::Remove(stage)))
            }
            (Record(RecordStep::Remove(_)), true) => {
                self.release_partitions(change_key);
                None
            }
            (
                Record(RecordStep::CommitCreation | RecordStep::Replace | RecordStep::Remove(_))
                | Partitions(PartitionStep::Remove(_)),
                false,
            ) => None,
        };
        match next_step {
            Some(Record(step)) => self.start_record_step(change_key, step),
            Some(Partitions(step)) => self.start_partition_step(router, change_key, step),
            None => self.finish_topic_change(change_key),
        }
    }

    fn reserve_partitions(&mut self, change_key: usize) {
        let (topic_name, partition_count) = self.topic_changes[change_key].get_reservation();
        self.reservations.reserve_partitions(topic_name, partition_count);
    }

    fn release_partitions(&mut self, change_key: usize) {
        let (topic_name, partition_count) = self.topic_changes[change_key].get_reservation();
        self.reservations.release_partitions(topic_name, partition_count);
    }

    /// Moves the new partitions of the `TopicChange` at `change_key` from the `TopicReservations`
    /// into `image`.
    fn apply_creation(&mut self, change_key: usize) {
        let change = &self.topic_changes[change_key];
        let records = build_live_topic_records(
            TopicRecord::clone(&change.record),
            change.first_partition_index,
            self.node_id,
            self.directory_metadata.unclean_start_count,
        );
        self.apply_records(records);
        self.release_partitions(change_key);
    }

    fn start_record_step(&mut self, change_key: usize, step: RecordStep) {
        let change = &mut self.topic_changes[change_key];
        change.step = TopicChangeStep::Record(step);
        change.pending_operation_count = 1;
        let record = change.record.clone();
        let first_partition_index = change.first_partition_index;
        let shared_state = self.shared_state.clone();
        self.jobs.spawn(move |disk| async move {
            let data_directory = &shared_state.settings.data_directory;
            let result = match step {
                RecordStep::BeginCreation => {
                    record.begin_creation(&disk, data_directory, first_partition_index).await
                }
                RecordStep::CommitCreation => {
                    record.commit_creation(&disk, data_directory, first_partition_index).await
                }
                RecordStep::Replace => record.store(&disk, data_directory).await,
                RecordStep::BeginDeletion => record.begin_deletion(&disk, data_directory).await,
                RecordStep::Remove(stage) => {
                    record.remove_record(&disk, data_directory, stage).await
                }
            };
            ControllerJobResult::TopicStep(change_key, result)
        });
    }

    fn start_partition_step(
        &mut self,
        router: &mut Router,
        change_key: usize,
        step: PartitionStep,
    ) {
        let change = &mut self.topic_changes[change_key];
        let partition_indexes = change.get_affected_partitions();
        change.step = TopicChangeStep::Partitions(step);
        change.pending_operation_count = partition_indexes.len() as u32;
        let TopicChange { record, config, .. } = change;
        let request_id = RequestId::new(router.core, Requester::Controller, change_key as u32);
        let data_directory = &self.shared_state.settings.data_directory;
        let leader_epoch = record.compute_leader_epoch(self.directory_metadata.unclean_start_count);
        for index in partition_indexes {
            let request = match step {
                PartitionStep::Create => {
                    let spec = record.build_partition_spec(
                        data_directory,
                        index,
                        config.clone(),
                        leader_epoch,
                    );
                    ShardRequest::Create(Box::new(spec))
                }
                PartitionStep::Configure => ShardRequest::Configure(config.clone()),
                PartitionStep::Remove(_) => ShardRequest::Remove,
            };
            let partition = PartitionId { topic: record.id, index };
            let route = PartitionRoute {
                slot: router.slot_mapping.get_standalone_slot(partition),
                partition,
            };
            router.send_partition_request(request_id, route, request);
        }
    }

    fn finish_topic_change(&mut self, change_key: usize) {
        let change = self.topic_changes.remove(change_key);
        let topic_name = &change.record.name;
        self.change_keys_by_name.remove(&to_collision_key(topic_name));
        self.pending_commands.extend(change.queued_commands);
        let result = match change.first_error {
            Some(reason) => {
                tracing::error!("a change to topic {topic_name} failed: {reason}");
                Err(ApiError::new(ResponseError::KafkaStorageError, reason))
            }
            None => {
                let action_name = match change.step {
                    TopicChangeStep::Record(RecordStep::CommitCreation)
                        if change.first_partition_index == 0 =>
                    {
                        "created"
                    }
                    TopicChangeStep::Record(RecordStep::Remove(_)) => "deleted",
                    _ => "changed",
                };
                tracing::info!(
                    partitions = change.record.partition_count,
                    "{action_name} topic {topic_name}"
                );
                Ok(change.output)
            }
        };
        self.pending_results.push((change.request_id, result));
    }
}
