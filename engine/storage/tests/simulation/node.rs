//! One run of the storage engine, from startup to a crash or shutdown, with a broker's event loop
//! but no sockets.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use uringlog_io::simulated::SimulatedDisk;
use uringlog_io::{Disk, FileSlice, Io, JobSet, block_on};
use uringlog_storage::raw::FetchIsolation;
use uringlog_storage::raw::*;
use uringlog_storage::*;

pub(crate) const DATA_DIRECTORY: &str = "/var/data";
const FIRST_JOB_TOKEN: u64 = 1 << 60;

pub(crate) type ShardResult = Result<ShardResponse, Error>;

pub(crate) struct Node {
    pub(crate) io: Io,
    pub(crate) directory: DataDirectory,
    pub(crate) now: ClockReading,
    /// The partitions that failed recovery, with their error messages.
    pub(crate) offline_partitions: BTreeMap<PartitionId, String>,
    pub(crate) responses: BTreeMap<u32, ShardResult>,
    shards: Vec<ShardState<u32>>,
    /// The number of times that each partition has moved to the next shard.
    migration_counts: BTreeMap<PartitionId, usize>,
    jobs: JobSet<'static, io::Result<Bytes>>,
    next_request_id: u32,
}

pub(crate) fn get_root_path() -> &'static Path {
    Path::new(DATA_DIRECTORY)
}

pub(crate) fn list_partition_ids(topic: &TopicRecord) -> impl Iterator<Item = PartitionId> + use<> {
    let topic_id = topic.id;
    (0..topic.partition_count).map(move |index| PartitionId { topic: topic_id, index })
}

fn build_spec(topic: &TopicRecord, index: u32, metadata: &DirectoryMetadata) -> PartitionSpec {
    let config = Arc::new(topic.build_config(&BTreeMap::new()).unwrap());
    topic.build_partition_spec(
        get_root_path(),
        index,
        config,
        topic.compute_leader_epoch(metadata.unclean_start_count),
    )
}

impl Node {
    pub(crate) fn start(
        disk: &SimulatedDisk,
        core_count: u64,
        options: &ShardOptions,
        now: ClockReading,
    ) -> io::Result<Self> {
        let mut io = disk.create_io();
        let open_result =
            block_on(&mut io, async |disk| DataDirectory::open(disk, get_root_path()).await)?;
        let directory = open_result.map_err(io::Error::other)?;
        let journals =
            block_on(&mut io, async |disk| JournalSet::read(disk, get_root_path()).await)??;
        let mut shards = Vec::new();
        let mut offline_partitions = BTreeMap::new();
        for core_index in 0..core_count {
            let specs = directory.topics.iter().flat_map(|topic| {
                let owned_indexes = (0..topic.partition_count)
                    .filter(|index| u64::from(*index) % core_count == core_index);
                owned_indexes.map(|index| build_spec(topic, index, &directory.metadata))
            });
            let mut options = options.clone();
            options.first_token = core_index << 40;
            options.seed += core_index;
            let (shard, failures) = ShardState::recover(&mut io, &options, specs, &journals, now)?;
            offline_partitions
                .extend(failures.into_iter().map(|(id, error)| (id, error.to_string())));
            shards.push(shard);
        }
        let offline_partition_ids: Vec<_> = offline_partitions.keys().copied().collect();
        // As in the broker, a failure to remove journal files is ignored: the next start retries.
        drop(block_on(&mut io, async |disk| {
            journals.remove_replayed_files(disk, &offline_partition_ids).await
        })?);
        let responses = BTreeMap::new();
        let jobs = JobSet::new(FIRST_JOB_TOKEN, 1);
        let mut node = Self {
            io,
            directory,
            now,
            offline_partitions,
            responses,
            shards,
            migration_counts: BTreeMap::new(),
            jobs,
            next_request_id: 0,
        };
        node.run_until_idle().map(|()| node)
    }

    pub(crate) fn get_shard(&mut self, id: PartitionId) -> &mut ShardState<u32> {
        let migration_count = self.migration_counts.get(&id).copied().unwrap_or(0);
        let core = (id.index as usize + migration_count) % self.shards.len();
        self.shards[core].set_time(self.now);
        &mut self.shards[core]
    }

    /// Moves partition `id` to the next shard, as soon as its jobs have ended.
    pub(crate) fn migrate_partition(&mut self, id: PartitionId) -> io::Result<()> {
        let mut export = self.get_shard(id).begin_export(|candidate_id| candidate_id == id);
        for _ in 0..100_000 {
            if self.get_shard(id).poll_export(&mut export) {
                *self.migration_counts.entry(id).or_default() += 1;
                self.get_shard(id).import_partitions(export);
                return Ok(());
            }
            self.run_iteration()?;
        }
        panic!("{export:?} is not complete after 100,000 iterations");
    }

    /// Sends `request` to partition `id`, and returns the request id, which is the key of its
    /// response in `responses`.
    pub(crate) fn send_request(&mut self, id: PartitionId, request: ShardRequest) -> u32 {
        self.next_request_id += 1;
        let request_id = self.next_request_id;
        self.get_shard(id).handle_request(request_id, id, request);
        self.collect_responses();
        request_id
    }

    fn collect_responses(&mut self) {
        for shard in &mut self.shards {
            while let Some((request_id, response)) = shard.poll_response() {
                assert!(
                    self.responses.insert(request_id, response).is_none(),
                    "request {request_id} got two responses"
                );
            }
        }
    }

    fn submit_io(&mut self) {
        for shard in &mut self.shards {
            shard.set_time(self.now);
            shard.run_iteration(&mut self.io);
        }
        self.jobs.submit_ops(&mut self.io);
        self.collect_responses();
    }

    /// Runs one event loop iteration. Fails if the simulated disk has halted.
    pub(crate) fn run_iteration(&mut self) -> io::Result<()> {
        self.submit_io();
        let mut completions = Vec::new();
        self.io.poll(None, &mut completions)?;
        for completion in completions {
            match completion.token {
                FIRST_JOB_TOKEN.. => self.jobs.handle_completion(completion),
                token => self.shards[(token >> 40) as usize].handle_completion(completion),
            }
        }
        self.submit_io();
        Ok(())
    }

    /// Runs the event loop until no operation is in flight, without advancing the clock.
    pub(crate) fn run_until_idle(&mut self) -> io::Result<()> {
        for _ in 0..1_000_000 {
            self.run_iteration()?;
            if self.shards.iter().all(ShardState::is_idle) {
                return Ok(());
            }
        }
        panic!("the shards are not idle after 1,000,000 iterations");
    }

    pub(crate) fn advance_clock(&mut self, duration: Duration) {
        self.now.monotonic += duration;
        self.now.unix_ms += duration.as_millis() as i64;
    }

    /// Advances the clock by `duration`, running the event loop at each timer deadline.
    pub(crate) fn run_for_duration(&mut self, duration: Duration) -> io::Result<()> {
        let deadline = self.now.monotonic + duration;
        loop {
            self.run_until_idle()?;
            if self.now.monotonic == deadline {
                return Ok(());
            }
            let next_deadline = self
                .shards
                .iter()
                .filter_map(ShardState::next_deadline)
                .fold(deadline, Duration::min);
            self.advance_clock(next_deadline.saturating_sub(self.now.monotonic));
        }
    }

    /// Sends `request` to partition `id`, and runs the event loop until the response arrives.
    pub(crate) fn call_shard(
        &mut self,
        id: PartitionId,
        request: ShardRequest,
    ) -> io::Result<ShardResult> {
        let request_id = self.send_request(id, request);
        self.wait_for_response(request_id)
    }

    pub(crate) fn wait_for_response(&mut self, request_id: u32) -> io::Result<ShardResult> {
        for _ in 0..100_000 {
            if let Some(response) = self.responses.remove(&request_id) {
                return Ok(response);
            }
            self.run_iteration()?;
            if self.shards.iter().all(ShardState::is_idle)
                && !self.responses.contains_key(&request_id)
            {
                self.advance_clock(Duration::from_millis(10));
            }
        }
        panic!("request {request_id} got no response in 100,000 iterations");
    }

    fn run_job(
        &mut self,
        job: impl AsyncFnOnce(Disk) -> io::Result<Bytes> + 'static,
    ) -> io::Result<Bytes> {
        self.jobs.spawn(|disk| async move { job(disk).await });
        loop {
            match self.jobs.pop_result() {
                Some(result) => return result,
                None => self.run_iteration()?,
            }
        }
    }

    fn run_metadata_job(
        &mut self,
        job: impl AsyncFnOnce(Disk) -> io::Result<()> + 'static,
    ) -> io::Result<()> {
        self.run_job(async |disk| job(disk).await.map(|()| Bytes::new())).map(drop)
    }

    pub(crate) fn read_slice(&mut self, slice: FileSlice) -> io::Result<Bytes> {
        self.run_job(async move |disk| disk.read(&slice.file, slice.position, slice.length).await)
    }

    pub(crate) fn create_topic(&mut self, topic: &TopicRecord) -> io::Result<()> {
        let record_for_begin = topic.clone();
        let record_for_commit = topic.clone();
        self.run_metadata_job(async move |disk| {
            record_for_begin.begin_creation(&disk, get_root_path(), 0).await
        })?;
        for id in list_partition_ids(topic) {
            let spec = build_spec(topic, id.index, &self.directory.metadata);
            self.call_shard(id, ShardRequest::Create(Box::new(spec)))?.map_err(io::Error::other)?;
        }
        self.run_metadata_job(async move |disk| {
            record_for_commit.commit_creation(&disk, get_root_path(), 0).await
        })
    }

    pub(crate) fn delete_topic(&mut self, topic: &TopicRecord) -> io::Result<()> {
        let record_for_begin = topic.clone();
        let record_for_commit = topic.clone();
        self.run_metadata_job(async move |disk| {
            record_for_begin.begin_deletion(&disk, get_root_path()).await
        })?;
        for id in list_partition_ids(topic) {
            self.call_shard(id, ShardRequest::Remove)?.map_err(io::Error::other)?;
        }
        self.run_metadata_job(async move |disk| {
            record_for_commit.remove_record(&disk, get_root_path(), TopicStage::Deleting).await
        })
    }

    pub(crate) fn store_directory_metadata(&mut self) -> io::Result<()> {
        let metadata = self.directory.metadata.clone();
        self.run_metadata_job(async move |disk| metadata.store(&disk, get_root_path()).await)
    }

    /// Closes the shards and stores `is_clean_shutdown`, as the broker does. Returns whether every
    /// partition was synced.
    pub(crate) fn stop(&mut self) -> io::Result<bool> {
        self.shards.iter_mut().for_each(ShardState::close);
        self.run_until_idle()?;
        self.directory.metadata.is_clean_shutdown = self.shards.iter().all(ShardState::is_synced);
        self.store_directory_metadata().map(|()| self.directory.metadata.is_clean_shutdown)
    }

    pub(crate) fn read_batches(&mut self, id: PartitionId) -> io::Result<Vec<Bytes>> {
        self.read_log(id).map(|(batches, _)| batches)
    }

    /// Reads partition `id` to its high watermark, and returns the watermarks of the last read.
    pub(crate) fn read_watermarks(&mut self, id: PartitionId) -> io::Result<Watermarks> {
        self.read_log(id).map(|(_, watermarks)| watermarks)
    }

    pub(crate) fn find_offset(
        &mut self,
        id: PartitionId,
        query: OffsetQuery,
    ) -> io::Result<Option<OffsetLookupResult>> {
        match self.call_shard(id, ShardRequest::FindOffset(query))?.map_err(io::Error::other)? {
            ShardResponse::OffsetLookup(lookup_result) => Ok(lookup_result),
            unexpected_response => panic!("{unexpected_response:?}"),
        }
    }

    pub(crate) fn read_records(
        &mut self,
        id: PartitionId,
        offset: Offset,
        max_bytes: usize,
    ) -> io::Result<Result<ReadResult, Error>> {
        let read_request = ReadRequest {
            offset,
            start_position: None,
            max_bytes,
            allows_seek: true,
            isolation: FetchIsolation::HighWatermark,
            wait_condition: None,
        };
        Ok(self.call_shard(id, ShardRequest::Read(read_request))?.map(|response| match response {
            ShardResponse::Read(read_result) => *read_result,
            unexpected_response => panic!("{unexpected_response:?}"),
        }))
    }

    /// Returns all batches of partition `id` below the high watermark, and the partition's
    /// watermarks.
    pub(crate) fn read_log(&mut self, id: PartitionId) -> io::Result<(Vec<Bytes>, Watermarks)> {
        let mut offset = self.find_offset(id, OffsetQuery::Earliest)?.unwrap().offset;
        let mut batches = Vec::new();
        loop {
            let read_result = self.read_records(id, offset, 2000)?.map_err(io::Error::other)?;
            let ReadRecords::Slice { slice, .. } = read_result.records else {
                return Ok((batches, read_result.watermarks));
            };
            batches.extend(split_batches(self.read_slice(slice)?)?);
            offset = batch::BatchHeader::parse(&batches[batches.len() - 1]).unwrap().end_offset();
        }
    }
}

/// Splits `bytes` into complete batches. Fails if any batch is malformed or has an invalid
/// checksum.
pub(crate) fn split_batches(mut bytes: Bytes) -> io::Result<Vec<Bytes>> {
    let mut batches = Vec::new();
    while !bytes.is_empty() || batches.is_empty() {
        let is_valid = |header: &batch::BatchHeader| {
            header.is_well_formed()
                && bytes.get(..header.size()).is_some_and(|batch| header.has_valid_checksum(batch))
        };
        let header = batch::BatchHeader::parse(&bytes).filter(is_valid);
        batches.push(
            bytes.split_to(
                header.ok_or(io::Error::other("a read returned a corrupt batch"))?.size(),
            ),
        );
    }
    Ok(batches)
}
