//! The topic catalog of an open data directory: creates and configures topics, and assigns their
//! partitions to reactors. Its file operations block the calling thread.

use std::collections::{BTreeMap, HashMap};
use std::convert::identity;
use std::io;
use std::path::Path;
use std::sync::Arc;

use uringlog_io::{Backend, Disk, Io, IoOptions, Notifier, block_on};

use super::channel::{RequestSender, ResponseEnvelope};
use super::reactor::{ReactorSpec, RecoveryOutcomes, build_shard_options};
use super::{Log, Options, Pending, TopicOptions};
use crate::config::LogConfig;
use crate::directory::{DataDirectory, DynamicConfig};
use crate::envelope::FileError;
use crate::error::Error;
use crate::ids::TopicId;
use crate::journal::JournalSet;
use crate::recovery::{PartitionRecovery, RecoveryOutcome, RecoveryReport};
use crate::request::ShardRequest;
use crate::topic::{PartitionSpec, TopicRecord, TopicStage, to_collision_key};
use crate::topic_rules::{self, StartupDefaults};

/// The maximum number of partitions in one data directory.
const PARTITIONS_MAX: usize = 100_000;

/// A callback that blocks until a request has completed. For a `Shard`, the callback also drives
/// the event loop.
pub(super) type WaitFn<'a> =
    &'a mut dyn FnMut(Pending<ResponseEnvelope>) -> Result<ResponseEnvelope, Error>;

#[derive(Clone)]
struct AssignedTopic {
    record: TopicRecord,
    config: Arc<LogConfig>,
    /// The index of the reactor that owns partition 0. Later partitions are assigned round-robin.
    first_sender_index: usize,
}

pub(super) struct TopicCatalog {
    directory: DataDirectory,
    pub(super) senders: Vec<RequestSender>,
    /// The topics, keyed by `to_collision_key` of their names. `None` marks a topic whose creation
    /// and rollback both failed, until the data directory is reopened.
    topics: HashMap<String, Option<AssignedTopic>>,
    partition_count: usize,
    /// The default topic settings that a broker stored in the data directory, with `retention.ms`
    /// and `retention.bytes` overridden to -1 (unlimited).
    topic_defaults: BTreeMap<String, String>,
}

/// Runs `job` to completion on the calling thread.
pub(super) fn run_blocking<T, E: Into<Error>>(
    job: impl AsyncFnOnce(&Disk) -> Result<T, E>,
) -> Result<T, Error> {
    block_on(&mut Io::new(IoOptions::new(Backend::Plain))?, job)?.map_err(Into::into)
}

/// Returns `retention.ms` and `retention.bytes` set to -1 (unlimited). The embedding API applies
/// only topic-level retention settings, never a broker's defaults.
fn build_retention_defaults() -> BTreeMap<String, String> {
    ["retention.ms", "retention.bytes"]
        .map(|setting_name| (setting_name.into(), "-1".into()))
        .into()
}

async fn read_topic_defaults(
    disk: &Disk,
    data_directory: &Path,
) -> Result<BTreeMap<String, String>, FileError> {
    let StartupDefaults(broker_defaults) = StartupDefaults::read(disk, data_directory).await?;
    let dynamic_config = DynamicConfig::read(disk, data_directory).await?;
    let mut topic_defaults = topic_rules::merge_defaults(&broker_defaults, &dynamic_config);
    topic_defaults.extend(build_retention_defaults());
    Ok(topic_defaults)
}

impl TopicCatalog {
    /// Opens the data directory at `path`. Returns its catalog, `reactor_count` reactor specs and
    /// the journals to replay.
    pub(super) fn open(
        path: &Path,
        options: &Options,
        io_options: IoOptions,
        reactor_count: usize,
    ) -> Result<(Self, Vec<ReactorSpec>, JournalSet), Error> {
        let path = std::path::absolute(path)?;
        let mut directory = run_blocking(async |disk| DataDirectory::open(disk, &path).await)?;
        let journals = run_blocking(async |disk| JournalSet::read(disk, &path).await)?;
        let topic_defaults = run_blocking(async |disk| read_topic_defaults(disk, &path).await)?;
        let topic_records = std::mem::take(&mut directory.topics);
        let mut catalog = Self {
            directory,
            senders: Vec::new(),
            topics: HashMap::new(),
            partition_count: 0,
            topic_defaults,
        };
        let mut reactor_specs = Vec::new();
        for _ in 0..reactor_count {
            let notifier = Notifier::new()?;
            let (sender, receiver) = RequestSender::new(notifier.clone(), options.memory_bytes);
            catalog.senders.push(sender);
            reactor_specs.push(ReactorSpec {
                io_options,
                shard_options: build_shard_options(&path, options),
                partition_specs: Vec::new(),
                notifier,
                receiver,
            });
        }
        for record in topic_records {
            let topic = catalog.assign_topic(record, catalog.partition_count)?;
            catalog.iter_partition_specs(&topic).for_each(|(sender_index, spec)| {
                reactor_specs[sender_index].partition_specs.push(spec)
            });
            catalog.partition_count += topic.record.partition_count as usize;
            catalog.topics.insert(to_collision_key(&topic.record.name), Some(topic));
        }
        Ok((catalog, reactor_specs, journals))
    }

    /// Removes the replayed `journals`, and builds the `RecoveryReport` from the `outcomes` of all
    /// reactors.
    pub(super) fn complete_startup(
        &self,
        journals: &JournalSet,
        outcomes: RecoveryOutcomes,
    ) -> Result<RecoveryReport, Error> {
        let offline_partitions: Vec<_> = outcomes
            .iter()
            .filter(|(_, outcome)| matches!(outcome, RecoveryOutcome::Offline(_)))
            .map(|(id, _)| *id)
            .collect();
        run_blocking(async |disk| {
            self.directory.complete_startup(disk, journals, &offline_partitions).await;
            io::Result::Ok(())
        })?;
        let topic_records = self.topics.values().flatten().map(|topic| &topic.record);
        let topic_names: HashMap<_, _> =
            topic_records.map(|record| (record.id, &record.name)).collect();
        let mut partitions = Vec::new();
        for (id, outcome) in outcomes {
            let topic = topic_names[&id.topic].clone();
            partitions.push(PartitionRecovery { topic, partition: id.index, outcome });
        }
        partitions.sort_by_cached_key(|recovery| (recovery.topic.clone(), recovery.partition));
        Ok(RecoveryReport {
            unclean_shutdown: self.directory.had_unclean_shutdown,
            partitions,
            corrupt_journals: journals
                .corrupt_files
                .iter()
                .map(|(path, _)| path.with_extension("damaged"))
                .collect(),
        })
    }

    fn assign_topic(
        &self,
        record: TopicRecord,
        first_sender_index: usize,
    ) -> Result<AssignedTopic, Error> {
        let to_invalid_error = |error| Error::invalid(format!("topic {}: {error}", record.name));
        let config = Arc::new(record.build_config(&self.topic_defaults).map_err(to_invalid_error)?);
        Ok(AssignedTopic { record, config, first_sender_index })
    }

    /// Iterates over the partition specs of `topic`, each with the index of its reactor in
    /// `senders`.
    fn iter_partition_specs(
        &self,
        topic: &AssignedTopic,
    ) -> impl Iterator<Item = (usize, PartitionSpec)> {
        let DataDirectory { path, metadata, .. } = &self.directory;
        let leader_epoch = topic.record.compute_leader_epoch(metadata.unclean_start_count);
        (0..topic.record.partition_count).map(move |partition_index| {
            let spec = topic.record.build_partition_spec(
                path,
                partition_index,
                topic.config.clone(),
                leader_epoch,
            );
            ((topic.first_sender_index + partition_index as usize) % self.senders.len(), spec)
        })
    }

    /// Sends a request to every partition of `topic`, waits for all responses, and returns the
    /// first error.
    fn broadcast_request(
        &self,
        topic: &AssignedTopic,
        build_request: impl Fn(PartitionSpec) -> ShardRequest,
        wait_for_response: WaitFn<'_>,
    ) -> Result<(), Error> {
        let send_request = |(sender_index, spec): (usize, PartitionSpec)| {
            self.senders[sender_index].send(spec.id, build_request(spec), 0, identity)
        };
        let send_results: Vec<_> = self.iter_partition_specs(topic).map(send_request).collect();
        let results: Vec<_> = send_results
            .into_iter()
            .map(|send_result| {
                send_result
                    .and_then(|pending_response| wait_for_response(pending_response).map(drop))
            })
            .collect();
        // During a rollback, a partition that was never created returns `UnknownPartition`.
        results.into_iter().filter(|result| *result != Err(Error::UnknownPartition)).collect()
    }

    /// Returns the logs of topic `name`, after creating or reconfiguring it according to `options`.
    pub(super) fn open_logs(
        &mut self,
        name: &str,
        options: &TopicOptions,
        wait_for_response: WaitFn<'_>,
    ) -> Result<Vec<Log>, Error> {
        let topic = match self.topics.get(&to_collision_key(name)).cloned() {
            None => self.create_topic(name, None, options, wait_for_response)?,
            Some(Some(topic)) if topic.record.name == name => {
                self.configure_topic(topic, options, wait_for_response)?
            }
            Some(Some(colliding_topic)) => self.create_topic(
                name,
                Some(&colliding_topic.record.name),
                options,
                wait_for_response,
            )?,
            Some(None) => {
                let message = format!(
                    "an earlier creation of topic {name} failed; reopen the data directory"
                );
                return Err(Error::Failed(message.into()));
            }
        };
        let logs = self
            .iter_partition_specs(&topic)
            .map(|(sender_index, spec)| self.senders[sender_index].create_log(spec.id, spec.config))
            .collect();
        self.topics.insert(to_collision_key(name), Some(topic));
        Ok(logs)
    }

    fn configure_topic(
        &self,
        old_topic: AssignedTopic,
        options: &TopicOptions,
        wait_for_response: WaitFn<'_>,
    ) -> Result<AssignedTopic, Error> {
        options.check_existing_topic(&old_topic.record)?;
        let mut record = old_topic.record.clone();
        record.settings.extend(options.settings.clone());
        if record == old_topic.record {
            return Ok(old_topic);
        }
        topic_rules::check_settings(&record, &self.topic_defaults)?;
        let topic = self.assign_topic(record, old_topic.first_sender_index)?;
        run_blocking(async |disk| topic.record.store(disk, &self.directory.path).await)?;
        self.broadcast_request(
            &topic,
            |spec| ShardRequest::Configure(spec.config),
            wait_for_response,
        )
        .map(|()| topic)
    }

    /// Creates topic `name` and its partitions, and rolls back on failure. `existing_name` is the
    /// topic with the same collision key as `name`, if any.
    fn create_topic(
        &mut self,
        name: &str,
        existing_name: Option<&str>,
        options: &TopicOptions,
        wait_for_response: WaitFn<'_>,
    ) -> Result<AssignedTopic, Error> {
        topic_rules::check_new_name(name, existing_name, false)?;
        let partition_count = options.partitions.unwrap_or(1);
        topic_rules::check_partition_limit(self.partition_count, partition_count, PARTITIONS_MAX)?;
        let record = TopicRecord {
            id: TopicId(uuid::Uuid::new_v4()),
            name: name.into(),
            partition_count,
            initial_unclean_start_count: self.directory.metadata.unclean_start_count,
            settings: build_retention_defaults()
                .into_iter()
                .chain(options.settings.clone())
                .collect(),
        };
        topic_rules::check_settings(&record, &self.topic_defaults)?;
        let topic = self.assign_topic(record, self.partition_count)?;
        self.topics.insert(to_collision_key(name), None);
        let record = &topic.record;
        let data_directory = &self.directory.path;
        let create_result =
            run_blocking(async |disk| record.begin_creation(disk, data_directory, 0).await)
                .and_then(|()| {
                    self.broadcast_request(
                        &topic,
                        |spec| ShardRequest::Create(Box::new(spec)),
                        wait_for_response,
                    )
                });
        if let Err(error) = create_result {
            self.broadcast_request(&topic, |_| ShardRequest::Remove, wait_for_response)
                .map_err(|_| error.clone())?;
            run_blocking(async |disk| {
                record.remove_record(disk, data_directory, TopicStage::Creating).await
            })
            .map_err(|_| error.clone())?;
            self.topics.remove(&to_collision_key(name));
            return Err(error);
        }
        run_blocking(async |disk| record.commit_creation(disk, data_directory, 0).await)?;
        self.partition_count += partition_count as usize;
        Ok(topic)
    }

    /// Records a clean shutdown in the directory metadata, and releases the directory lock.
    pub(super) fn close(mut self) -> Result<(), Error> {
        self.directory.metadata.is_clean_shutdown = true;
        run_blocking(async |disk| self.directory.metadata.store(disk, &self.directory.path).await)
    }
}
