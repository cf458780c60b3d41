//! One broker process without sockets: two cores, each with a shard and coordinators, on one
//! simulated disk.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use uringlog_cluster::{
    CoordinatorConfig, CoordinatorManager, CoordinatorMessage, CoordinatorOutput, CoordinatorSpec,
    OFFSETS_TOPIC, TRANSACTIONS_TOPIC, TopicLookup,
};
use uringlog_io::simulated::SimulatedDisk;
use uringlog_io::{Io, block_on};
use uringlog_storage::Error;
use uringlog_storage::raw::*;
use uuid::Uuid;

const DATA_DIRECTORY: &str = "/data";
/// The topic names. Each topic has two partitions, one per core, and all except "plain" are
/// compacted.
const TOPIC_NAMES: [&str; 4] = ["plain", "keyed", OFFSETS_TOPIC, TRANSACTIONS_TOPIC];

pub(crate) fn get_partition_id(topic: &str, index: u32) -> PartitionId {
    PartitionId {
        topic: TopicId(TopicCatalog.find_id_and_partition_count(topic).unwrap().0),
        index,
    }
}

pub(crate) fn list_partitions() -> impl Iterator<Item = PartitionId> {
    TOPIC_NAMES.into_iter().flat_map(|topic| [0, 1].map(|index| get_partition_id(topic, index)))
}

pub(crate) struct TopicCatalog;

impl TopicLookup for TopicCatalog {
    fn find_id_and_partition_count(&self, topic_name: &str) -> Option<(Uuid, u32)> {
        TOPIC_NAMES
            .iter()
            .position(|topic| *topic == topic_name)
            .map(|index| (Uuid::from_u128(index as u128), 2))
    }

    fn find_name_by_id(&self, id: Uuid) -> Option<&str> {
        TOPIC_NAMES.get(id.as_u128() as usize).copied()
    }

    fn iter_names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        Box::new(TOPIC_NAMES.into_iter())
    }

    fn version(&self) -> u64 {
        0
    }
}

/// The sender of a shard request.
#[derive(Clone, Copy, PartialEq)]
enum Requester {
    Client(u64),
    Coordinators(u32),
}

struct Reactor {
    shard: ShardState<Requester>,
    coordinators: CoordinatorManager<u64>,
}

pub(crate) struct Node {
    io: Io,
    reactors: Vec<Reactor>,
    pub(crate) now: ClockReading,
    /// Storage responses to client requests, by request id.
    pub(crate) responses: Vec<(u64, Result<ShardResponse, Error>)>,
    _directory: DataDirectory,
}

impl Node {
    /// Recovers the data directory on `disk`, and creates `TOPIC_NAMES` if the directory has no topics.
    pub(crate) fn start(
        disk: &SimulatedDisk,
        now: ClockReading,
        seed: u64,
        coordinator_config: CoordinatorConfig,
        settings: &[(&str, &str)],
    ) -> io::Result<Self> {
        let mut io = disk.create_io();
        let data_directory_path = Path::new(DATA_DIRECTORY);
        let directory =
            block_on(&mut io, async |disk| DataDirectory::open(disk, data_directory_path).await)?
                .map_err(io::Error::other)?;
        let journals =
            block_on(&mut io, async |disk| JournalSet::read(disk, data_directory_path).await)??;
        let topic_records = TOPIC_NAMES.map(|topic_name| build_topic_record(topic_name, settings));
        let is_new_directory = directory.topics.is_empty();
        let build_spec = |topic: &TopicRecord, index| {
            let config = Arc::new(topic.build_config(&BTreeMap::new()).unwrap());
            topic.build_partition_spec(
                data_directory_path,
                index,
                config,
                topic.compute_leader_epoch(directory.metadata.unclean_start_count),
            )
        };
        let mut reactors = Vec::new();
        for core in 0..2 {
            let mut options = ShardOptions::new(data_directory_path);
            options.first_token = u64::from(core) << 40;
            options.seed = seed + u64::from(core);
            options.journal_file_bytes = 16_384;
            options.abort_page_entry_count = 2;
            options.retention_interval = std::time::Duration::from_secs(1);
            let specs = topic_records
                .iter()
                .filter(|_| !is_new_directory)
                .map(|topic| build_spec(topic, core));
            let (shard, offline_partitions) =
                ShardState::recover(&mut io, &options, specs, &journals, now)?;
            assert!(offline_partitions.is_empty(), "{offline_partitions:?}");
            reactors.push(Reactor {
                shard,
                coordinators: CoordinatorManager::new(coordinator_config.clone(), !options.seed),
            });
        }
        block_on(&mut io, async |disk| journals.remove_replayed_files(disk, &[]).await)??;
        let specs =
            topic_records.each_ref().map(|topic| [0, 1].map(|index| build_spec(topic, index)));
        let mut node = Self { io, reactors, now, responses: Vec::new(), _directory: directory };
        if is_new_directory {
            node.create_topics(&topic_records, specs.as_flattened())?;
        }
        for (is_group_coordinator, specs) in [(true, &specs[2]), (false, &specs[3])] {
            for PartitionSpec { id, config, leader_epoch, .. } in specs.clone() {
                node.reactors[id.index as usize].coordinators.load_coordinator(
                    id,
                    CoordinatorSpec { is_group_coordinator, log_config: config, leader_epoch },
                );
            }
        }
        Ok(node)
    }

    fn create_topics(
        &mut self,
        topic_records: &[TopicRecord],
        specs: &[PartitionSpec],
    ) -> io::Result<()> {
        for topic in topic_records {
            block_on(&mut self.io, async |disk| {
                topic.begin_creation(disk, DATA_DIRECTORY.as_ref(), 0).await
            })??;
        }
        specs.iter().for_each(|spec| {
            self.send_client_request(0, spec.id, ShardRequest::Create(Box::new(spec.clone())))
        });
        while !self.is_idle() {
            self.run_iteration()?;
        }
        assert!(self.responses.drain(..).all(|(_, response)| response.is_ok()));
        topic_records.iter().try_for_each(|topic| {
            block_on(&mut self.io, async |disk| {
                topic.commit_creation(disk, DATA_DIRECTORY.as_ref(), 0).await
            })?
        })
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.reactors.iter().all(|reactor| reactor.shard.is_idle())
    }

    pub(crate) fn send_client_request(
        &mut self,
        request_id: u64,
        id: PartitionId,
        request: ShardRequest,
    ) {
        self.reactors[id.index as usize].shard.handle_request(
            Requester::Client(request_id),
            id,
            request,
        );
    }

    pub(crate) fn send_coordinator_request(
        &mut self,
        tag: u32,
        id: PartitionId,
        request: ShardRequest,
    ) {
        self.reactors[id.index as usize].shard.handle_request(
            Requester::Coordinators(tag),
            id,
            request,
        );
    }

    pub(crate) fn send_message(&mut self, id: PartitionId, message: CoordinatorMessage<u64>) {
        self.reactors[id.index as usize].coordinators.handle_message(
            self.now,
            &TopicCatalog,
            id,
            message,
        );
    }

    /// Runs one event loop iteration on each core, and returns the coordinators' outputs.
    pub(crate) fn run_iteration(&mut self) -> io::Result<Vec<CoordinatorOutput<u64>>> {
        for Reactor { shard, .. } in &mut self.reactors {
            shard.set_time(self.now);
            shard.run_iteration(&mut self.io);
        }
        let mut completions = Vec::new();
        let mut outputs = Vec::new();
        self.io.poll(None, &mut completions)?;
        completions.into_iter().for_each(|completion| {
            self.reactors[(completion.token >> 40) as usize].shard.handle_completion(completion)
        });
        for Reactor { shard, coordinators } in &mut self.reactors {
            while let Some((requester, response)) = shard.poll_response() {
                match requester {
                    Requester::Client(request_id) => self.responses.push((request_id, response)),
                    Requester::Coordinators(tag) => {
                        coordinators.handle_storage_response(self.now, &TopicCatalog, tag, response)
                    }
                }
            }
            if coordinators.next_deadline().is_some_and(|deadline| deadline <= self.now.monotonic) {
                coordinators.poll(self.now, &TopicCatalog);
            }
            outputs.extend(coordinators.drain_outputs());
        }
        Ok(outputs)
    }
}

fn build_topic_record(topic_name: &str, settings: &[(&str, &str)]) -> TopicRecord {
    let default_settings = [
        ("cleanup.policy", if topic_name == "plain" { "delete" } else { "compact" }),
        ("delete.retention.ms", "2000"),
        ("index.interval.bytes", "100"),
        ("internal.segment.bytes", "800"),
        ("min.cleanable.dirty.ratio", "0.1"),
    ];
    let settings = default_settings
        .iter()
        .chain(settings)
        .map(|(topic_name, value)| (topic_name.to_string(), value.to_string()));
    TopicRecord {
        id: get_partition_id(topic_name, 0).topic,
        name: topic_name.into(),
        partition_count: 2,
        initial_unclean_start_count: 0,
        settings: settings.collect(),
    }
}
