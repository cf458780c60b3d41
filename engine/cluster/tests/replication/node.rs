//! A simulated broker process with one core and no sockets.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use uringlog_cluster::controller::{BrokerHeartbeat, PartitionReport};
use uringlog_cluster::image::{BrokerRegistration, ImageDelta, Incarnation, MetadataImage, NodeId};
use uringlog_cluster::replicas::{ReplicaManager, ReplicaManagerConfig};
use uringlog_io::simulated::SimulatedDisk;
use uringlog_io::{Io, block_on};
use uringlog_storage::raw::{
    ClockReading, DataDirectory, JournalSet, PartitionId, ScrubOptions, ShardOptions,
    ShardResponse, ShardState,
};
use uringlog_storage::{Error, Offset};

use crate::checker::KeyValueRecord;

/// The sender of a shard request.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Requester {
    /// A producer that appends the `KeyValueRecord` to the `PartitionId` with acks=all.
    Producer(PartitionId, KeyValueRecord),
    /// A client that appends a transaction marker. The `u64` is `Transaction::id`.
    Marker(u64),
    /// A client that sends DeleteRecords for the `PartitionId`, up to the `Offset`.
    Trim(PartitionId, Offset),
    Reader,
    ReplicaManager(u32),
    /// A peer connection that reads a frame's batches from disk. The `u64` is the frame id.
    Connection(u64),
    Ignored,
}

pub(crate) fn build_registration(
    incarnation: Incarnation,
    rack: Option<&str>,
) -> BrokerRegistration {
    let address: uringlog_wire::Address = "nowhere:1".parse().unwrap();
    BrokerRegistration {
        incarnation,
        unclean_start_count: 0,
        peer_address: address,
        addresses: Default::default(),
        rack: rack.map(Into::into),
        core_count: 1,
        replication_settings: Default::default(),
    }
}

pub(crate) struct NodeProcess {
    io: Io,
    pub(crate) shard: ShardState<Requester>,
    pub(crate) replicas: ReplicaManager<Requester>,
    pub(crate) image: MetadataImage,
    /// The last metadata image that `publish_image` passed to `replicas`.
    published_image: Arc<MetadataImage>,
    pub(crate) heartbeat: BrokerHeartbeat,
    pub(crate) next_heartbeat_time: Duration,
    directory: DataDirectory,
}

impl NodeProcess {
    pub(crate) fn start(
        disk: &SimulatedDisk,
        node: NodeId,
        incarnation: Incarnation,
        previous_incarnation: Option<Incarnation>,
        now: ClockReading,
    ) -> io::Result<Self> {
        let mut io = disk.create_io();
        let data_directory_path = Path::new("/data");
        let (directory, specs) = block_on(&mut io, async |disk| {
            DataDirectory::open_node(disk, data_directory_path).await
        })?
        .map_err(io::Error::other)?;
        let journals =
            block_on(&mut io, async |disk| JournalSet::read(disk, data_directory_path).await)??;
        let mut options = ShardOptions::new(data_directory_path);
        options.seed = incarnation.start_number;
        options.has_replicas = true;
        options.journal_file_bytes = 16_384;
        options.scrub = ScrubOptions::with_rate(16 << 20, Duration::from_secs(2));
        options.retention_interval = Duration::from_secs(1);
        let (shard, offline_partitions) =
            ShardState::recover(&mut io, &options, specs.clone(), &journals, now)?;
        let offline_partitions = Vec::from_iter(offline_partitions.into_iter().map(|(id, _)| id));
        block_on(&mut io, async |disk| {
            journals.remove_replayed_files(disk, &offline_partitions).await
        })??;
        let hosted_partitions: BTreeSet<_> = specs
            .iter()
            .map(|spec| spec.id)
            .filter(|id| !offline_partitions.contains(id))
            .collect();
        let config = ReplicaManagerConfig {
            node,
            incarnation,
            core_index: 0,
            core_count: 1,
            data_directory: data_directory_path.into(),
            replica_lag_max: Duration::from_secs(2),
        };
        let registration = BrokerRegistration {
            unclean_start_count: directory.metadata.unclean_start_count,
            ..build_registration(incarnation, None)
        };
        let heartbeat = BrokerHeartbeat {
            node,
            registration,
            intact_replicas: Some(Arc::new(hosted_partitions)),
            previous_incarnation,
            image_version: 0,
            is_shutting_down: false,
            reports: Vec::new(),
        };
        let replicas = ReplicaManager::new(config, &specs, Requester::ReplicaManager);
        Ok(Self {
            io,
            shard,
            replicas,
            image: MetadataImage::default(),
            published_image: Arc::default(),
            heartbeat,
            next_heartbeat_time: now.monotonic,
            directory,
        })
    }

    pub(crate) fn publish_image(&mut self, now: Duration) {
        let image = Arc::new(self.image.clone());
        let get_config =
            |id| Arc::new(image.topics[&id].record.build_config(&Default::default()).unwrap());
        let delta = ImageDelta::from_images(&self.published_image, &image);
        self.replicas.set_image(now, &mut self.shard, image.clone(), &delta, get_config);
        self.published_image = image.clone();
        self.heartbeat.intact_replicas.take_if(|_| {
            image.is_registered(self.heartbeat.node, self.heartbeat.registration.incarnation)
        });
    }

    pub(crate) fn queue_report(&mut self, id: PartitionId, report: PartitionReport) {
        self.heartbeat.reports.push((id, report));
        self.next_heartbeat_time = Duration::ZERO;
    }

    /// Syncs all partitions and stores `is_clean_shutdown` in the directory metadata, as a broker
    /// does on SIGTERM.
    pub(crate) fn stop_process_cleanly(&mut self, now: ClockReading) -> io::Result<()> {
        self.replicas.stop_replicas(now.monotonic, &mut self.shard);
        self.shard.close();
        while !self.shard.is_idle() {
            self.run_shard_iteration(now)?;
        }
        let DataDirectory { path, metadata, .. } = &mut self.directory;
        metadata.is_clean_shutdown = self.shard.is_synced();
        block_on(&mut self.io, async |disk| metadata.store(disk, path).await)?
    }

    /// Runs one event loop iteration of `shard` without polling `replicas`, and returns the shard's
    /// responses.
    pub(crate) fn run_shard_iteration(
        &mut self,
        now: ClockReading,
    ) -> io::Result<Vec<(Requester, Result<ShardResponse, Error>)>> {
        let mut completions = Vec::new();
        self.shard.set_time(now);
        self.shard.run_iteration(&mut self.io);
        self.io.poll(None, &mut completions)?;
        completions.into_iter().for_each(|completion| self.shard.handle_completion(completion));
        Ok(std::iter::from_fn(|| self.shard.poll_response()).collect())
    }

    /// Runs one event loop iteration, and returns the shard responses that are not addressed to the
    /// replica manager.
    pub(crate) fn run_iteration(
        &mut self,
        now: ClockReading,
    ) -> io::Result<Vec<(Requester, Result<ShardResponse, Error>)>> {
        let mut responses = Vec::new();
        for (requester, response) in self.run_shard_iteration(now)? {
            match requester {
                Requester::ReplicaManager(tag) => self.replicas.handle_storage_response(
                    now.monotonic,
                    &mut self.shard,
                    tag,
                    response,
                ),
                _ => responses.push((requester, response)),
            }
        }
        self.replicas.poll(now.monotonic, &mut self.shard);
        Ok(responses)
    }
}
