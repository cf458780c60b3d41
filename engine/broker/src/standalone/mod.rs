//! The controller of a standalone node, which is the only writer of the node's metadata and runs on the controller
//! core.
//!
//! [`decide`] validates each command and produces metadata records, exactly as in a cluster. This module stores those
//! records as the topic, settings and access files of the data directory, and creates or removes the partitions. It
//! does not use Raft, because the embedding API must be able to open the same directory.
//!
//! A change is durable before it is published, and published before its response is sent. Changes to different topics
//! run concurrently. A command for a topic with a change in progress is queued until that change ends.

mod file_update;
mod image;
mod producer_ids;
mod topic_change;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use foldhash::HashMap;
use slab::Slab;
use uringlog_cluster::admin::{
    AdminCommand, AdminConfig, ApiError, CommandOutput, CommandResult, ControllerMode,
    TopicReservations, decide,
};
use uringlog_cluster::image::{MetadataImage, MetadataRecord, NodeId};
use uringlog_io::{Completion, DiskSpace, Io, JobSet, OpenMode};
use uringlog_storage::Error;
use uringlog_storage::raw::{DirectoryMetadata, to_collision_key};
use uringlog_wire::ResponseError;

use self::file_update::FileUpdate;
pub(crate) use self::image::build_standalone_image;
use self::producer_ids::ProducerIdAllocator;
use self::topic_change::TopicChange;
use crate::admin_config::build_admin_config;
use crate::context::{CompletionSource, InternalResponse, RequestId, Router, SharedState};
use crate::metadata::Metadata;

const CONCURRENT_JOBS_MAX: usize = 16;

/// The result of a disk job that the standalone controller submitted.
enum ControllerJobResult {
    /// The result of a record file operation, with the key of its change in `topic_changes`.
    TopicStep(usize, io::Result<()>),
    /// A new `producer_id_limit`, and the result of writing it to the data directory.
    ProducerIdLimit(i64, io::Result<()>),
    /// The result of writing the file for `StandaloneController::file_update`.
    FileUpdate(io::Result<()>),
    DiskSpace(RequestId, io::Result<DiskSpace>),
}

pub(crate) struct StandaloneController {
    shared_state: Arc<SharedState>,
    node_id: NodeId,
    admin_config: AdminConfig,
    /// The metadata image with every durable change applied.
    image: Arc<MetadataImage>,
    /// The last published metadata snapshot. It is rebuilt from `image` before any response is sent.
    metadata: Arc<Metadata>,
    reservations: TopicReservations,
    directory_metadata: DirectoryMetadata,
    topic_changes: Slab<TopicChange>,
    /// The key in `topic_changes` of each topic with a change in progress, by [`to_collision_key`] of its name.
    change_keys_by_name: HashMap<String, usize>,
    /// The keys of the topic changes whose current step has completed.
    ready_change_keys: Vec<usize>,
    /// The update of the settings file or access file in progress. No command starts until it ends.
    file_update: Option<FileUpdate>,
    producer_id_allocator: ProducerIdAllocator,
    jobs: JobSet<'static, ControllerJobResult>,
    pending_commands: VecDeque<(RequestId, AdminCommand)>,
    /// The command results to send once the commands' changes are published.
    pending_results: Vec<(RequestId, CommandResult)>,
}

impl StandaloneController {
    pub(crate) fn new(
        shared_state: Arc<SharedState>,
        directory_metadata: DirectoryMetadata,
    ) -> Self {
        let metadata = shared_state.metadata.load_full();
        Self {
            node_id: NodeId(shared_state.settings.node_id),
            admin_config: build_admin_config(&shared_state.settings),
            shared_state,
            image: metadata.image.clone(),
            metadata,
            reservations: TopicReservations::default(),
            producer_id_allocator: ProducerIdAllocator::new(directory_metadata.producer_id_limit),
            directory_metadata,
            topic_changes: Slab::new(),
            change_keys_by_name: HashMap::default(),
            ready_change_keys: Vec::new(),
            file_update: None,
            jobs: JobSet::new(CompletionSource::Controller.encode_token(0), CONCURRENT_JOBS_MAX),
            pending_commands: VecDeque::new(),
            pending_results: Vec::new(),
        }
    }

    pub(crate) fn into_directory_metadata(self) -> DirectoryMetadata {
        self.directory_metadata
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.pending_commands.is_empty() && self.topic_changes.is_empty() && self.jobs.is_idle()
    }

    pub(crate) fn enqueue_command(&mut self, request_id: RequestId, command: AdminCommand) {
        self.pending_commands.push_back((request_id, command));
    }

    pub(crate) fn handle_completion(&mut self, completion: Completion) {
        self.jobs.handle_completion(completion);
    }

    /// Handles a shard's response for one partition of a topic change.
    pub(crate) fn handle_shard_response(
        &mut self,
        request_id: RequestId,
        response: InternalResponse,
    ) {
        let InternalResponse::Shard(shard_result) = response else {
            unreachable!(
                "the standalone controller sends only shard requests, but received {response:?}"
            )
        };
        self.record_step_result(request_id.key as usize, shard_result.map(drop));
    }

    /// Advances `topic_changes` and `file_update`, starts queued commands, publishes the metadata
    /// and sends `pending_results`.
    pub(crate) fn process_pending_work(&mut self, router: &mut Router, io: &mut Io) {
        loop {
            if let Some(job_result) = self.jobs.pop_result() {
                self.handle_job_result(router, job_result);
            } else if let Some(change_key) = self.ready_change_keys.pop() {
                self.start_next_step(router, change_key);
            } else if self.can_start_command()
                && let Some((request_id, command)) = self.pending_commands.pop_front()
            {
                self.start_command(request_id, command);
            } else {
                break;
            }
        }
        self.jobs.submit_ops(io);
        self.publish_metadata();
        for (request_id, result) in self.pending_results.drain(..) {
            router.send_response(request_id, InternalResponse::Controller(result));
        }
    }

    fn handle_job_result(&mut self, router: &mut Router, job_result: ControllerJobResult) {
        match job_result {
            ControllerJobResult::TopicStep(change_key, result) => {
                self.record_step_result(
                    change_key,
                    result.map_err(|error| Error::Unavailable(error.to_string().into())),
                );
            }
            ControllerJobResult::ProducerIdLimit(limit, result) => {
                self.finish_block_reservation(limit, result)
            }
            ControllerJobResult::FileUpdate(result) => self.finish_file_update(router, result),
            ControllerJobResult::DiskSpace(request_id, result) => {
                let result = result
                    .map(|DiskSpace { total_bytes, free_bytes }| CommandOutput::DiskSpace {
                        total_bytes,
                        free_bytes,
                    })
                    .map_err(|_| ResponseError::KafkaStorageError.into());
                self.pending_results.push((request_id, result));
            }
        }
    }

    /// Returns whether the first pending command can start. Every command waits for `file_update`. `ConfigureBroker` is
    /// validated against every topic, so it also waits until `topic_changes` is empty.
    fn can_start_command(&self) -> bool {
        let is_exclusive =
            matches!(self.pending_commands.front(), Some((_, AdminCommand::ConfigureBroker(..))));
        self.file_update.is_none() && (!is_exclusive || self.topic_changes.is_empty())
    }

    fn start_command(&mut self, request_id: RequestId, command: AdminCommand) {
        match command {
            AdminCommand::AllocateProducerId => return self.allocate_producer_id(request_id),
            AdminCommand::DescribeDiskSpace => return self.query_disk_space(request_id),
            _ => {}
        }
        if let Some(change_key) = self.find_conflicting_change(&command) {
            return self.topic_changes[change_key].queued_commands.push((request_id, command));
        }
        let (records, result) = self.decide_command(command);
        // Only the first of `records` is stored. Further records occur only after a topic record, and assign the new
        // partitions to this node, which is implicit in standalone mode.
        match (records.into_iter().next(), result) {
            (None, result) | (_, result @ Err(_)) => {
                self.pending_results.push((request_id, result))
            }
            (Some(MetadataRecord::Topic(topic)), Ok(output)) => {
                self.begin_topic_update(request_id, topic, output)
            }
            (Some(MetadataRecord::TopicDeleted(id)), Ok(output)) => {
                self.begin_topic_deletion(request_id, id, output)
            }
            (Some(MetadataRecord::DynamicConfig(node, settings)), Ok(output)) => {
                self.begin_settings_update(request_id, node, settings, output);
            }
            (Some(MetadataRecord::Access(access_records)), Ok(output)) => {
                self.begin_access_update(request_id, access_records, output);
            }
            (Some(record), Ok(_)) => {
                let message =
                    format!("a standalone node cannot store the metadata record {record:?}");
                self.pending_results.push((
                    request_id,
                    Err(ApiError::new(ResponseError::UnknownServerError, message)),
                ));
            }
        }
    }

    /// Returns the key of the change in progress, if any, on the topic that `command` would create or modify.
    fn find_conflicting_change(&self, command: &AdminCommand) -> Option<usize> {
        let topic_name = match command {
            AdminCommand::CreateTopic(new_topic) => &new_topic.name,
            AdminCommand::DeleteTopic(topic)
            | AdminCommand::ConfigureTopic(topic, _)
            | AdminCommand::CreatePartitions { topic, .. } => {
                &self.image.topics.get(topic)?.record.name
            }
            _ => return None,
        };
        self.change_keys_by_name.get(&to_collision_key(topic_name)).copied()
    }

    fn decide_command(&self, command: AdminCommand) -> (Vec<MetadataRecord>, CommandResult) {
        let controller_mode = ControllerMode::Standalone {
            node: self.node_id,
            unclean_start_count: self.directory_metadata.unclean_start_count,
            reservations: &self.reservations,
        };
        decide(&self.image, command, &self.admin_config, controller_mode)
    }

    /// Applies `records`, which must be durable, to the image.
    fn apply_records(&mut self, records: Vec<MetadataRecord>) {
        image::apply_records(Arc::make_mut(&mut self.image), records);
    }

    /// Publishes a new `Metadata` snapshot if `image` has changed since the last snapshot.
    fn publish_metadata(&mut self) {
        if Arc::ptr_eq(&self.image, &self.metadata.image) {
            return;
        }
        let metadata = self
            .metadata
            .apply_image(self.image.clone(), &self.shared_state.settings)
            .expect("`decide` validated every topic's settings against the current defaults");
        let has_access_changed = !Arc::ptr_eq(&metadata.acl_index, &self.metadata.acl_index);
        self.metadata = Arc::new(metadata);
        self.shared_state.metadata.store(self.metadata.clone());
        if has_access_changed {
            // Each reactor must close the connections of deleted users, including idle connections.
            self.shared_state.mailbox_sender.notify_all();
        }
    }

    fn query_disk_space(&mut self, request_id: RequestId) {
        let shared_state = self.shared_state.clone();
        self.jobs.spawn(|disk| async move {
            let disk_space_future = async {
                let directory =
                    disk.open(&shared_state.settings.data_directory, OpenMode::Read).await?;
                disk.get_disk_space(&directory).await
            };
            ControllerJobResult::DiskSpace(request_id, disk_space_future.await)
        });
    }
}
