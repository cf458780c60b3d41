//! Runs the storage engine and its reference model through the same actions and crashes.
//!
//! An error of kind `InvalidData` is an invariant violation. Any other error comes from a halted
//! disk or an injected fault.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use fastrand::Rng;
use uringlog_io::simulated::{CrashKind, SimulatedDisk};
use uringlog_storage::batch::{BatchBuilder, BatchProducer, CheckedBatch, Codec};
use uringlog_storage::config::LogConfig;
use uringlog_storage::inspect::Inspection;
use uringlog_storage::raw::*;
use uringlog_storage::*;

use crate::model::{LogModel, require};
use crate::node::{Node, ShardResult, get_root_path, list_partition_ids, split_batches};
use crate::scenario::Action;

enum PendingRequest {
    Append { id: PartitionId, base_offset: Offset, end_offset: Offset, ack: Ack },
    Trim(PartitionId),
}

pub(crate) struct Simulation {
    pub(crate) disk: SimulatedDisk,
    pub(crate) rng: Rng,
    pub(crate) options: ShardOptions,
    /// The topic configs that `create_topic` applies to each new topic.
    pub(crate) settings: BTreeMap<String, String>,
    pub(crate) logs: BTreeMap<PartitionId, LogModel>,
    /// Whether written but unsynced data may have been lost since the last start.
    pub(crate) is_page_cache_lost: bool,
    node: Option<Node>,
    now: ClockReading,
    /// Each topic's record and whether the topic must exist after recovery, by topic index. The
    /// flag is false during creation and deletion.
    topics: BTreeMap<u8, (TopicRecord, bool)>,
    pending_requests: BTreeMap<u32, PendingRequest>,
    directory_metadata: Option<DirectoryMetadata>,
    saved_tails: Vec<(PathBuf, Option<Vec<u8>>)>,
}

pub(crate) fn is_invariant_violation(error: &io::Error) -> bool {
    error.kind() == io::ErrorKind::InvalidData
}

pub(crate) fn validate_batch(bytes: &[u8]) -> CheckedBatch {
    let config = LogConfig::new([]).unwrap();
    CheckedBatch::new(BytesMut::from(bytes), &config, i64::MAX / 2, &mut Vec::new()).unwrap()
}

impl Simulation {
    pub(crate) fn new(seed: u64) -> Self {
        let mut options = ShardOptions::new(get_root_path());
        options.journal_file_bytes = 8192;
        options.checkpoint_delay_max = Duration::ZERO;
        options.retention_interval = Duration::from_secs(5);
        options.single_partition_journal_bytes = 0;
        let settings = [("internal.segment.bytes", "1000"), ("index.interval.bytes", "100")];
        Self {
            disk: SimulatedDisk::new(seed),
            rng: Rng::with_seed(!seed),
            options,
            settings: settings.map(|(name, value)| (name.into(), value.into())).into(),
            logs: BTreeMap::new(),
            is_page_cache_lost: false,
            node: None,
            now: ClockReading { monotonic: Duration::ZERO, unix_ms: 1_700_000_000_000 },
            topics: BTreeMap::new(),
            pending_requests: BTreeMap::new(),
            directory_metadata: None,
            saved_tails: Vec::new(),
        }
    }

    /// Creates a simulation, starts it on one core, and applies `actions`.
    pub(crate) fn from_actions(seed: u64, actions: &[Action]) -> Self {
        let mut simulation = Self::new(seed);
        simulation
            .restart_and_check_node(1)
            .and_then(|()| simulation.run_actions(actions))
            .unwrap();
        simulation
    }

    pub(crate) fn node_mut(&mut self) -> &mut Node {
        self.node.as_mut().expect("the node is running")
    }

    pub(crate) fn get_partition_id(&self, index: usize) -> PartitionId {
        *self.logs.keys().nth(index % self.logs.len()).unwrap()
    }

    pub(crate) fn simulate_crash(&mut self, crash_kind: CrashKind) -> io::Result<()> {
        let result = self.process_responses();
        self.now = self.node.take().map_or(self.now, |node| node.now);
        self.pending_requests.clear();
        self.is_page_cache_lost |= crash_kind == CrashKind::PowerLoss;
        self.disk.simulate_crash(crash_kind);
        if self.has_unrecorded_failed_sync() {
            // Simulates a reboot, because without a reboot, recovery cannot distinguish the pages
            // lost by a failed sync from corruption. See the tests in `corrupt_tail`.
            self.is_page_cache_lost = true;
            self.disk.simulate_crash(CrashKind::PowerLoss);
        }
        result
    }

    /// Returns whether the process was killed between a segment's failed sync and the removal of
    /// its boot marker.
    fn has_unrecorded_failed_sync(&self) -> bool {
        self.disk.take_failed_sync_paths().iter().any(|path| {
            path.extension() == Some("log".as_ref()) && self.has_boot_marker(path.parent().unwrap())
        })
    }

    pub(crate) fn has_boot_marker(&self, directory: &Path) -> bool {
        let boot_marker_prefix = format!("{}/boot-", directory.display());
        self.disk
            .list_files()
            .iter()
            .any(|path| path.to_string_lossy().starts_with(&boot_marker_prefix))
    }

    /// Shuts down cleanly, which makes all appends durable, and then simulates a power loss.
    pub(crate) fn stop_node(&mut self) -> io::Result<()> {
        let stop_result = self.node_mut().stop();
        // All data is synced before `is_clean_shutdown` is set, so every append is durable even if
        // the disk halts while the directory metadata is stored.
        if self.node_mut().directory.metadata.is_clean_shutdown {
            self.logs.values_mut().for_each(|log| log.durable_offset = log.end_offset());
        }
        stop_result?;
        self.directory_metadata = Some(self.node_mut().directory.metadata.clone());
        self.simulate_crash(CrashKind::PowerLoss)
    }

    /// Starts the engine with `core_count` shards, without checking any invariant.
    pub(crate) fn start_node(&mut self, core_count: u64) -> io::Result<&mut Node> {
        self.options.seed = self.rng.u64(..u64::MAX / 2);
        Ok(self.node.insert(Node::start(&self.disk, core_count, &self.options, self.now)?))
    }

    pub(crate) fn inspect_directory(&self) -> Result<Inspection, DirectoryError> {
        Inspection::new(&mut self.disk.create_io(), get_root_path(), self.now.unix_ms)
    }

    /// Checks that an `Inspection` of the data directory finds no corruption. Ignores findings that
    /// a crash can cause, such as a torn tail.
    pub(crate) fn verify_directory(&self) -> io::Result<()> {
        if self.directory_metadata.is_some() {
            let corruption = match self.inspect_directory() {
                Ok(inspection) => inspection
                    .iter_findings()
                    .find(|finding| finding.is_corruption)
                    .map(ToString::to_string),
                Err(error) => Some(error.to_string()),
            };
            require!(corruption.is_none(), "verify reports corruption: {corruption:?}");
        }
        Ok(())
    }

    /// Starts the engine with `core_count` shards, and checks the recovered state against the
    /// model. The disk must have no injected faults.
    pub(crate) fn restart_and_check_node(&mut self, core_count: u64) -> io::Result<()> {
        let files_before_start = self.disk.list_files();
        let start_result = self.start_node(core_count).map(drop);
        match start_result
            .and_then(|()| self.check_recovery())
            .and_then(|()| self.check_saved_tails(&files_before_start))
        {
            Err(error) if !self.disk.is_halted() => {
                Err(io::Error::new(io::ErrorKind::InvalidData, error))
            }
            result => result,
        }
    }

    fn check_recovery(&mut self) -> io::Result<()> {
        let node = self.node.as_mut().unwrap();
        require!(
            node.offline_partitions.is_empty(),
            "partitions are offline: {:?}",
            node.offline_partitions
        );
        let DataDirectory { metadata, topics, .. } = &node.directory;
        if let Some(previous_metadata) = self.directory_metadata.replace(metadata.clone()) {
            require!(
                metadata.cluster_id == previous_metadata.cluster_id,
                "the cluster id has changed"
            );
            require!(
                metadata.producer_id_limit >= previous_metadata.producer_id_limit,
                "producer_id_limit decreased to {}",
                metadata.producer_id_limit
            );
            let min_unclean_start_count = previous_metadata.unclean_start_count
                + i32::from(
                    !previous_metadata.is_clean_shutdown
                        && self.logs.values().any(|log| log.durable_offset < log.end_offset()),
                );
            require!(
                metadata.unclean_start_count >= min_unclean_start_count,
                "unclean_start_count is below {min_unclean_start_count}"
            );
        }
        for (topic, must_exist) in self.topics.values_mut() {
            require!(topics.contains(topic) || !*must_exist, "topic {} is missing", topic.name);
            *must_exist = topics.contains(topic);
        }
        self.topics.retain(|_, (_, exists)| *exists);
        require!(topics.len() == self.topics.len(), "a deleted topic has reappeared");
        self.logs.retain(|id, _| topics.iter().any(|topic| topic.id == id.topic));
        for (id, log) in &mut self.logs {
            let (batches, watermarks) = node.read_log(*id)?;
            let acknowledged_offset = if self.is_page_cache_lost {
                log.durable_offset
            } else {
                log.written_offset.max(log.durable_offset)
            };
            log.check_recovery(acknowledged_offset, &batches, watermarks)?;
        }
        self.is_page_cache_lost = false;
        Ok(())
    }

    /// Checks that the `.cut` files in `saved_tails` are unchanged or deleted, and replaces
    /// `saved_tails` with the `.cut` files that are not in `files_before_start`.
    fn check_saved_tails(&mut self, files_before_start: &[PathBuf]) -> io::Result<()> {
        for (path, bytes) in &self.saved_tails {
            let is_unchanged = self.disk.read_contents(path) == *bytes;
            let is_deleted = !self.disk.list_files().contains(path);
            require!(
                is_unchanged || is_deleted,
                "the bytes saved in {} have changed",
                path.display()
            );
        }
        let tail_paths = self
            .disk
            .list_files()
            .into_iter()
            .filter(|path| path.extension() == Some("cut".as_ref()));
        self.saved_tails = tail_paths
            .filter(|path| !files_before_start.contains(path))
            .map(|path| (path.clone(), self.disk.read_contents(&path)))
            .collect();
        Ok(())
    }

    pub(crate) fn run_actions(&mut self, actions: &[Action]) -> io::Result<()> {
        actions.iter().try_for_each(|action| {
            self.apply_action(*action).and_then(|()| self.process_responses())
        })
    }

    fn apply_action(&mut self, action: Action) -> io::Result<()> {
        match action {
            Action::CreateTopic { topic_index, partition_count, retention_bytes } => {
                return self.create_topic(topic_index, partition_count, retention_bytes);
            }
            Action::DeleteTopic { topic_index } => return self.delete_topic(topic_index),
            Action::ReserveProducerIds => {
                self.node_mut().directory.metadata.producer_id_limit += 1000;
                self.node_mut().store_directory_metadata()?;
                self.directory_metadata = Some(self.node_mut().directory.metadata.clone());
            }
            Action::RunIterations(iteration_count) => {
                return (0..iteration_count).try_for_each(|_| self.node_mut().run_iteration());
            }
            Action::AdvanceClock(duration_ms) => {
                self.node_mut().advance_clock(Duration::from_millis(duration_ms.into()))
            }
            Action::RunUntilIdle => return self.node_mut().run_until_idle(),
            _ if self.logs.is_empty() => {}
            Action::Append { partition, record_count, value_bytes, is_durable } => {
                self.append_batch(
                    self.get_partition_id(partition),
                    record_count,
                    value_bytes,
                    if is_durable { Ack::Durable } else { Ack::Written },
                );
            }
            Action::AppendToAllPartitions => {
                for index in 0..self.logs.len() {
                    self.append_batch(self.get_partition_id(index), 1, 20, Ack::Durable);
                }
            }
            Action::Migrate { partition } => {
                let id = self.get_partition_id(partition);
                return self.node_mut().migrate_partition(id);
            }
            Action::ResendLastBatch { partition } => {
                self.resend_last_batch(self.get_partition_id(partition))
            }
            Action::Trim { partition, fraction } => {
                let (id, offset) = self.interpolate_offset(partition, fraction);
                let request_id = self.node_mut().send_request(id, ShardRequest::Trim(Some(offset)));
                self.pending_requests.insert(request_id, PendingRequest::Trim(id));
                let log = self.logs.get_mut(&id).unwrap();
                log.max_log_start = log.max_log_start.max(offset);
            }
            Action::Truncate { partition, fraction } => {
                let (id, offset) = self.interpolate_offset(partition, fraction);
                return self.truncate_partition(id, offset);
            }
            Action::Read { partition, fraction, max_bytes } => {
                let (id, offset) = self.interpolate_offset(partition, fraction);
                return self.check_read(id, offset, max_bytes);
            }
            Action::FindByTimestamp { partition, fraction } => {
                let (id, offset) = self.interpolate_offset(partition, fraction);
                return self.check_timestamp_lookup(id, offset);
            }
        }
        Ok(())
    }

    fn interpolate_offset(&self, partition_index: usize, fraction: u8) -> (PartitionId, Offset) {
        let id = self.get_partition_id(partition_index);
        let Offset(start) = self.logs[&id].min_log_start;
        let Offset(end) = self.logs[&id].end_offset();
        (id, Offset(start + (end - start) * i64::from(fraction) / 255))
    }

    fn create_topic(
        &mut self,
        topic_index: u8,
        partition_count: u32,
        retention_bytes: Option<usize>,
    ) -> io::Result<()> {
        if self.topics.contains_key(&topic_index) {
            return Ok(());
        }
        let mut topic = TopicRecord {
            id: TopicId(uuid::Uuid::from_u128(self.rng.u128(..))),
            name: format!("t{topic_index}"),
            partition_count,
            initial_unclean_start_count: self.node_mut().directory.metadata.unclean_start_count,
            settings: self.settings.clone(),
        };
        topic
            .settings
            .extend(retention_bytes.map(|bytes| ("retention.bytes".into(), bytes.to_string())));
        self.logs.extend(
            list_partition_ids(&topic)
                .map(|id| (id, LogModel { retention_bytes, ..LogModel::default() })),
        );
        self.topics.insert(topic_index, (topic.clone(), false));
        self.node_mut().create_topic(&topic)?;
        self.topics.insert(topic_index, (topic, true));
        Ok(())
    }

    fn delete_topic(&mut self, topic_index: u8) -> io::Result<()> {
        let Some((topic, must_exist)) = self.topics.get_mut(&topic_index) else { return Ok(()) };
        *must_exist = false;
        let topic = topic.clone();
        self.saved_tails.clear();
        self.node_mut().delete_topic(&topic)?;
        self.process_responses()?;
        self.topics.remove(&topic_index);
        self.logs.retain(|id, _| id.topic != topic.id);
        Ok(())
    }

    /// Sends an append from the idempotent producer of partition `id`. Returns the error if the
    /// shard rejects the append immediately.
    pub(crate) fn append_batch(
        &mut self,
        id: PartitionId,
        record_count: usize,
        value_bytes: usize,
        ack: Ack,
    ) -> Option<Error> {
        let base_offset = self.logs[&id].end_offset();
        let now_ms = self.node_mut().now.unix_ms;
        let mut builder = BatchBuilder::default();
        let timestamps_ms: Vec<_> =
            (0..record_count).map(|_| now_ms - self.rng.i64(0..50)).collect();
        for &timestamp_ms in &timestamps_ms {
            let mut value = vec![0; value_bytes];
            self.rng.fill(&mut value);
            builder.push(timestamp_ms, None, Some(&value), &[]);
        }
        let first_sequence = self.logs[&id].get_next_sequence();
        let producer = BatchProducer { id: ProducerId(7), epoch: 0, base_sequence: first_sequence };
        let codec = [Codec::None, Codec::None, Codec::Snappy][self.rng.usize(..3)];
        let bytes = Bytes::from(builder.finish(codec, Some(producer)));
        let request_id = self
            .node_mut()
            .send_request(id, ShardRequest::Append { batch: validate_batch(&bytes), ack });
        let end_offset = base_offset.plus(record_count as i32);
        self.pending_requests
            .insert(request_id, PendingRequest::Append { id, base_offset, end_offset, ack });
        if let Some(Err(error)) = self.node_mut().responses.get(&request_id) {
            return Some(error.clone());
        }
        self.logs.get_mut(&id).unwrap().push(bytes, timestamps_ms);
        None
    }

    fn truncate_partition(&mut self, id: PartitionId, offset: Offset) -> io::Result<()> {
        if offset == self.logs[&id].end_offset() || self.logs[&id].pending_truncation.is_some() {
            return Ok(());
        }
        self.logs.get_mut(&id).unwrap().pending_truncation = Some(offset);
        let response = self.node_mut().call_shard(id, ShardRequest::Truncate(offset))?;
        self.process_responses()?;
        let log = self.logs.get_mut(&id).unwrap();
        log.pending_truncation.take_if(|_| !matches!(response, Err(Error::OutcomeUnknown(_))));
        response.iter().for_each(|_| log.truncate(offset));
        Ok(())
    }

    fn resend_last_batch(&mut self, id: PartitionId) {
        let log = &self.logs[&id];
        let last_batch = log.batches.iter().rfind(|model_batch| !model_batch.is_gap);
        let Some(last_batch) = last_batch
            .filter(|last_batch| last_batch.base_offset >= log.deduplication_start_offset)
        else {
            return;
        };
        let batch = validate_batch(&last_batch.bytes);
        let pending_request = PendingRequest::Append {
            id,
            base_offset: last_batch.base_offset,
            end_offset: last_batch.end_offset(),
            ack: Ack::Durable,
        };
        let request_id =
            self.node_mut().send_request(id, ShardRequest::Append { batch, ack: Ack::Durable });
        self.pending_requests.insert(request_id, pending_request);
    }

    /// Returns whether `pending_requests` is empty: every append and trim has received its
    /// response.
    pub(crate) fn has_no_pending_requests(&self) -> bool {
        self.pending_requests.is_empty()
    }

    fn process_responses(&mut self) -> io::Result<()> {
        let responses = self.node.as_mut().map(|node| std::mem::take(&mut node.responses));
        responses
            .into_iter()
            .flatten()
            .try_for_each(|(request_id, response)| self.handle_response(request_id, response))
    }

    fn handle_response(&mut self, request_id: u32, response: ShardResult) -> io::Result<()> {
        match (self.pending_requests.remove(&request_id), response) {
            (
                Some(PendingRequest::Append { id, base_offset, end_offset, ack }),
                Ok(ShardResponse::Appended(append_result)),
            ) => {
                require!(
                    append_result.base_offset == base_offset,
                    "a batch got offset {}, not {base_offset}",
                    append_result.base_offset
                );
                let log = self.logs.get_mut(&id).unwrap();
                let acknowledged_offset = if ack == Ack::Durable {
                    &mut log.durable_offset
                } else {
                    &mut log.written_offset
                };
                *acknowledged_offset = end_offset.max(*acknowledged_offset);
            }
            (Some(PendingRequest::Trim(id)), Ok(ShardResponse::OffsetLookup(Some(log_start)))) => {
                let log = self.logs.get_mut(&id).unwrap();
                log.min_log_start = log.min_log_start.max(log_start.offset);
            }
            (_, Err(error @ Error::OutOfOrderSequence { .. })) => require!(false, "{error}"),
            _ => {}
        }
        Ok(())
    }

    fn check_read(&mut self, id: PartitionId, offset: Offset, max_bytes: usize) -> io::Result<()> {
        let acknowledged_offset = self.logs[&id].durable_offset;
        let ReadResult { watermarks, records, .. } =
            match self.node_mut().read_records(id, offset, max_bytes)? {
                Err(Error::OffsetOutOfRange(watermarks)) => {
                    require!(
                        offset < watermarks.log_start
                            && watermarks.log_start <= self.logs[&id].max_log_start,
                        "a read at {offset} was out of range, with watermarks {watermarks:?}"
                    );
                    return Ok(());
                }
                result => result.map_err(io::Error::other)?,
            };
        let high_watermark = watermarks.high_watermark;
        require!(
            high_watermark >= acknowledged_offset,
            "high watermark {high_watermark} is below acknowledged offset {acknowledged_offset}"
        );
        let ReadRecords::Slice { slice, .. } = records else {
            require!(
                offset >= high_watermark,
                "a read at {offset} found nothing below {high_watermark}"
            );
            return Ok(());
        };
        let length = slice.length;
        let batches = split_batches(self.node_mut().read_slice(slice)?)
            .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        require!(
            length <= max_bytes || batches.len() == 1,
            "a read of {length} bytes exceeded max_bytes {max_bytes}"
        );
        self.logs[&id].check_batches(offset, &batches)?;
        require!(
            self.logs[&id].get_batches_from_offset(offset)[batches.len() - 1].end_offset()
                <= high_watermark,
            "a read at {offset} passed high watermark {high_watermark}"
        );
        Ok(())
    }

    /// Checks a lookup of the first timestamp in the batch that contains `offset`.
    fn check_timestamp_lookup(&mut self, id: PartitionId, offset: Offset) -> io::Result<()> {
        let node = self.node.as_mut().unwrap();
        node.run_until_idle()?;
        let start_offset = node.find_offset(id, OffsetQuery::Earliest)?.unwrap().offset;
        let end_offset = node.find_offset(id, OffsetQuery::Latest)?.unwrap().offset;
        let log = &self.logs[&id];
        let target_timestamp_ms = log
            .get_batches_from_offset(offset)
            .iter()
            .find(|model_batch| !model_batch.is_gap)
            .map_or(i64::MAX, |model_batch| model_batch.timestamps_ms[0]);
        let records = log
            .batches
            .iter()
            .flat_map(|model_batch| (model_batch.base_offset.0..).zip(&model_batch.timestamps_ms));
        let mut visible_records =
            records.filter(|(offset, _)| (start_offset.0..end_offset.0).contains(offset));
        let expected = visible_records
            .find(|(_, timestamp_ms)| **timestamp_ms >= target_timestamp_ms)
            .map(|(offset, _)| offset);
        let actual = node
            .find_offset(id, OffsetQuery::Timestamp(target_timestamp_ms))?
            .map(|actual| actual.offset.0);
        require!(actual == expected, "a lookup by time found {actual:?}, not {expected:?}");
        Ok(())
    }
}
