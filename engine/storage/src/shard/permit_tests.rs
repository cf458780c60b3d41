//! Tests that a partition that is reset while it is queued for a permit does not leak the permit.

use std::path::Path;
use std::sync::Arc;

use uringlog_io::simulated::SimulatedDisk;
use uringlog_io::{Io, block_on};

use super::{ShardOptions, ShardState};
use crate::batch::{BatchBuilder, CheckedBatch, Codec};
use crate::config::LogConfig;
use crate::ids::{LeaderEpoch, Offset, PartitionId, TopicId};
use crate::journal::JournalSet;
use crate::request::{Ack, ShardRequest};
use crate::resources::PermitKind;
use crate::time::ClockReading;
use crate::topic::PartitionSpec;

const PARTITION_ID: PartitionId = PartitionId { topic: TopicId(uuid::Uuid::nil()), index: 0 };

struct ShardFixture {
    io: Io,
    shard: ShardState<u32>,
    spec: PartitionSpec,
}

impl ShardFixture {
    fn new() -> Self {
        let data_directory = Path::new("/");
        let mut io = SimulatedDisk::new(1).create_io();
        let journals = block_on(&mut io, async |disk| JournalSet::read(disk, data_directory).await);
        let journals = journals.unwrap().unwrap();
        let options = ShardOptions::new(data_directory);
        let (shard, _) =
            ShardState::recover(&mut io, &options, [], &journals, ClockReading::default()).unwrap();
        let spec = PartitionSpec {
            id: PARTITION_ID,
            path: data_directory.join("t-0").into(),
            config: Arc::new(LogConfig::new([]).unwrap()),
            leader_epoch: LeaderEpoch(0),
        };
        Self { io, shard, spec }
    }

    fn run_until_idle(&mut self) {
        let mut completions = Vec::new();
        self.shard.run_iteration(&mut self.io);
        while !self.shard.is_idle() {
            self.io.poll(None, &mut completions).unwrap();
            completions.drain(..).for_each(|completion| self.shard.handle_completion(completion));
            self.shard.run_iteration(&mut self.io);
        }
    }

    fn send_request(&mut self, request: ShardRequest) {
        self.shard.handle_request(0, PARTITION_ID, request);
        self.run_until_idle();
        self.shard.poll_response().unwrap().1.unwrap();
    }

    fn create_partition(&mut self) {
        self.send_request(ShardRequest::Create(Box::new(self.spec.clone())));
    }

    /// Appends a record, and makes the partition request a permit of `permit_kind`.
    fn request_permit(&mut self, permit_kind: PermitKind) {
        let mut builder = BatchBuilder::default();
        builder.push(0, None, Some(b"value"), &[]);
        let bytes = builder.finish(Codec::None, None)[..].into();
        let batch = CheckedBatch::new(bytes, &self.spec.config, 0, &mut Vec::new()).unwrap();
        self.send_request(ShardRequest::Append { batch, ack: Ack::Written });
        self.shard.update_partition(PARTITION_ID, |partition, _| match permit_kind {
            PermitKind::Sync => partition.request_sync(),
            _ => partition.request_flush(),
        });
        self.run_until_idle();
    }
}

/// Asserts that all permits of `permit_kind` are released after `reset_partition` runs while the
/// partition is queued for such a permit.
fn assert_no_permit_leaks(permit_kind: PermitKind, reset_partition: impl Fn(&mut ShardFixture)) {
    let mut fixture = ShardFixture::new();
    fixture.create_partition();
    fixture.shard.context.get_permit_pool(permit_kind).set_available_count(0);
    fixture.request_permit(permit_kind);
    reset_partition(&mut fixture);
    fixture.request_permit(permit_kind);
    assert_eq!(
        fixture.shard.context.get_permit_pool(permit_kind).list_waiters(),
        [PARTITION_ID, PARTITION_ID]
    );
    fixture
        .shard
        .context
        .get_permit_pool(permit_kind)
        .set_available_count(permit_kind.get_capacity());
    fixture.run_until_idle();
    assert!(fixture.shard.is_synced());
    assert_eq!(
        fixture.shard.context.get_permit_pool(permit_kind).get_available_count(),
        permit_kind.get_capacity()
    );
}

#[test]
fn truncation_of_a_queued_partition_leaks_no_sync_permit() {
    assert_no_permit_leaks(PermitKind::Sync, |fixture| {
        fixture.send_request(ShardRequest::Truncate(Offset(0)))
    });
}

#[test]
fn recreation_of_a_queued_partition_leaks_no_permit() {
    for permit_kind in [PermitKind::Sync, PermitKind::Checkpoint] {
        assert_no_permit_leaks(permit_kind, |fixture| {
            fixture.send_request(ShardRequest::Remove);
            fixture.create_partition();
        });
    }
}
