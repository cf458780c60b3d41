//! Tests of a running engine's syncs, retention, and handling of a full or failing disk.

use std::path::PathBuf;
use std::time::Duration;

use uringlog_io::simulated::{CrashKind, FaultConfig};
use uringlog_io::{OpenMode, block_on};
use uringlog_storage::raw::*;
use uringlog_storage::*;

use crate::node::{Node, get_root_path, split_batches};
use crate::scenario::Action::{self, *};
use crate::simulation::{Simulation, validate_batch};

pub(crate) const SECOND: Duration = Duration::from_secs(1);

pub(crate) fn build_create_action(partition_count: u32) -> Action {
    CreateTopic { topic_index: 0, partition_count, retention_bytes: None }
}

pub(crate) fn build_append_action(value_bytes: usize, is_durable: bool) -> Action {
    Append { partition: 0, record_count: 1, value_bytes, is_durable }
}

pub(crate) fn list_files(simulation: &Simulation, extension: &str) -> Vec<PathBuf> {
    simulation
        .disk
        .list_files()
        .into_iter()
        .filter(|path| path.extension() == Some(extension.as_ref()))
        .collect()
}

#[test]
fn durable_acks_on_1000_partitions_share_one_sync() {
    let mut simulation = Simulation::new(1);
    simulation.options.journal_file_bytes = 32 << 20;
    simulation
        .restart_and_check_node(1)
        .and_then(|()| {
            simulation.run_actions(&[
                build_create_action(1000),
                AppendToAllPartitions,
                RunUntilIdle,
            ])
        })
        .unwrap();
    // By default the simulated disk completes one to three operations per poll.
    // `completes_in_order` makes the disk complete every operation, so all appends share one sync.
    let initial_sync_count = simulation.node_mut().io.counters().sync_count;
    simulation.disk.set_faults(FaultConfig { completes_in_order: true, ..FaultConfig::default() });
    simulation.run_actions(&[AppendToAllPartitions, RunUntilIdle]).unwrap();
    assert!(simulation.has_no_pending_requests());
    assert_eq!(simulation.node_mut().io.counters().sync_count - initial_sync_count, 1);
    simulation
        .simulate_crash(CrashKind::PowerLoss)
        .and_then(|()| simulation.restart_and_check_node(7))
        .unwrap();
}

#[test]
fn written_ack_is_synced_within_a_second() {
    let mut simulation = Simulation::from_actions(1, &[build_create_action(40)]);
    simulation
        .run_actions(
            &(0..40)
                .map(|partition| Append {
                    partition,
                    record_count: 1,
                    value_bytes: 9,
                    is_durable: false,
                })
                .collect::<Vec<_>>(),
        )
        .unwrap();
    simulation.node_mut().run_for_duration(SECOND).unwrap();
    simulation.logs.values_mut().for_each(|log| log.durable_offset = log.end_offset());
    simulation
        .simulate_crash(CrashKind::PowerLoss)
        .and_then(|()| simulation.restart_and_check_node(1))
        .unwrap();
}

#[test]
fn high_watermark_stays_below_unsynced_durable_batch() {
    let mut simulation = Simulation::from_actions(
        1,
        &[build_create_action(1), build_append_action(9, false), RunUntilIdle],
    );
    simulation
        .disk
        .set_faults(FaultConfig { sync_error_probability: 1.0, ..FaultConfig::default() });
    simulation
        .run_actions(&[build_append_action(9, true), build_append_action(9, false), RunUntilIdle])
        .unwrap();
    let id = simulation.get_partition_id(0);
    assert_eq!(simulation.node_mut().read_watermarks(id).unwrap().high_watermark, Offset(1));
}

#[test]
fn startup_scans_only_the_tail_and_only_after_crash() {
    let mut simulation = Simulation::new(1);
    simulation.settings.insert("internal.segment.bytes".into(), "300000".into());
    simulation
        .restart_and_check_node(1)
        .and_then(|()| simulation.run_actions(&[build_create_action(1)]))
        .unwrap();
    simulation
        .run_actions(&[build_append_action(10_000, true); 100])
        .and_then(|()| simulation.stop_node())
        .unwrap();
    assert!(simulation.start_node(1).unwrap().io.counters().read_bytes < 1000);
    simulation
        .run_actions(&[build_append_action(10_000, true), RunUntilIdle])
        .and_then(|()| simulation.simulate_crash(CrashKind::PowerLoss))
        .unwrap();
    // Recovery reads the 10,000-byte log tail twice: to verify it, and to rewrite it.
    assert!((10_000..22_000).contains(&simulation.start_node(1).unwrap().io.counters().read_bytes));
}

#[test]
fn failed_sync_is_never_retried_and_its_outcome_is_unknown() {
    let mut simulation = Simulation::from_actions(
        1,
        &[build_create_action(2), build_append_action(9, true), RunUntilIdle],
    );
    let id = simulation.get_partition_id(0);
    let other_partition_id = simulation.get_partition_id(1);
    simulation
        .disk
        .set_faults(FaultConfig { sync_error_probability: 1.0, ..FaultConfig::default() });
    assert_eq!(simulation.append_batch(id, 1, 9, Ack::Durable), None);
    simulation.node_mut().run_until_idle().unwrap();
    assert!(matches!(
        simulation.node_mut().responses.pop_last(),
        Some((_, Err(Error::OutcomeUnknown(_))))
    ));
    simulation.disk.set_faults(FaultConfig::default());
    let sync_count = simulation.node_mut().io.counters().sync_count;
    assert!(matches!(simulation.append_batch(id, 1, 9, Ack::Written), Some(Error::Failed(_))));
    simulation.node_mut().run_for_duration(60 * SECOND).unwrap();
    assert_eq!(simulation.node_mut().io.counters().sync_count, sync_count);
    assert_eq!(simulation.node_mut().read_batches(id).unwrap().len(), 1);
    assert_eq!(simulation.append_batch(other_partition_id, 1, 9, Ack::Durable), None);
    assert!(!simulation.node_mut().stop().unwrap());
}

#[test]
fn low_disk_space_rejects_writes_until_records_are_deleted() {
    let capacity_faults = FaultConfig { capacity_bytes: Some(100_000), ..FaultConfig::default() };
    let mut simulation = Simulation::new(1);
    simulation.options.min_free_bytes = Some(20_000);
    simulation.disk.set_faults(capacity_faults);
    simulation
        .restart_and_check_node(1)
        .and_then(|()| simulation.run_actions(&[build_create_action(1)]))
        .unwrap();
    let id = simulation.get_partition_id(0);
    let error = (0..1000).find_map(|_| {
        simulation
            .append_batch(id, 1, 500, Ack::Durable)
            .or(simulation.run_actions(&[RunUntilIdle]).map(|()| None).unwrap())
    });
    assert_eq!(
        (error, simulation.logs[&id].durable_offset),
        (Some(Error::DiskFull), simulation.logs[&id].end_offset())
    );

    simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
    simulation.disk.set_faults(capacity_faults);
    simulation.restart_and_check_node(1).unwrap();
    assert_eq!(simulation.append_batch(id, 1, 500, Ack::Durable), Some(Error::DiskFull));
    simulation.run_actions(&[Trim { partition: 0, fraction: 128 }, RunUntilIdle]).unwrap();
    assert!(simulation.logs[&id].min_log_start > Offset(0));
    simulation.node_mut().run_for_duration(SECOND).unwrap();
    assert_eq!(simulation.append_batch(id, 1, 500, Ack::Durable), None);
}

#[test]
fn externally_filled_disk_allows_startup_deletion_and_later_writes() {
    for crash_kind in [CrashKind::PowerLoss, CrashKind::Process] {
        let mut simulation = Simulation::from_actions(
            1,
            &[
                build_create_action(3),
                AppendToAllPartitions,
                RunUntilIdle,
                build_append_action(900, true),
                AppendToAllPartitions,
                RunUntilIdle,
                AppendToAllPartitions,
                RunUntilIdle,
            ],
        );
        simulation
            .run_actions(&[
                CreateTopic { topic_index: 1, partition_count: 1, retention_bytes: None },
                RunUntilIdle,
            ])
            .unwrap();
        let Node { io, directory, .. } = simulation.node_mut();
        block_on(io, async |disk| {
            directory.complete_startup(disk, &JournalSet::default(), &[]).await;
            disk.sync(&disk.open(&get_root_path().join("ballast"), OpenMode::Read).await?).await?;
            disk.sync_directory(get_root_path()).await
        })
        .unwrap()
        .unwrap();
        simulation.simulate_crash(crash_kind).unwrap();
        let used_bytes = simulation
            .disk
            .list_files()
            .iter()
            .map(|path| simulation.disk.read_contents(path).unwrap().len() as u64)
            .sum();
        simulation
            .disk
            .set_faults(FaultConfig { capacity_bytes: Some(used_bytes), ..FaultConfig::default() });
        simulation.options.min_free_bytes = Some(2 << 20);
        simulation.restart_and_check_node(1).unwrap();
        let (&id, _) =
            simulation.logs.iter().find(|(_, log)| log.end_offset() > Offset(0)).unwrap();
        assert!(simulation.append_batch(id, 1, 9, Ack::Durable).is_some());
        simulation.run_actions(&[DeleteTopic { topic_index: 1 }]).unwrap();
        simulation.disk.set_faults(FaultConfig::default());
        simulation.node_mut().run_for_duration(SECOND).unwrap();
        assert_eq!(simulation.append_batch(id, 1, 9, Ack::Durable), None);
        simulation.node_mut().run_for_duration(SECOND).unwrap();
        assert!(simulation.disk.read_contents(&get_root_path().join("ballast")).is_some());
        simulation
            .run_actions(&[RunUntilIdle])
            .and_then(|()| simulation.simulate_crash(CrashKind::PowerLoss))
            .and_then(|()| simulation.restart_and_check_node(1))
            .unwrap();
    }
}

#[test]
fn enospc_write_completes_once_space_is_available() {
    let mut simulation = Simulation::from_actions(
        1,
        &[build_create_action(1), build_append_action(9, true), RunUntilIdle],
    );
    simulation.disk.set_faults(FaultConfig { capacity_bytes: Some(1), ..FaultConfig::default() });
    simulation.run_actions(&[build_append_action(500, true), RunUntilIdle]).unwrap();
    let id = simulation.get_partition_id(0);
    assert!(
        simulation.has_no_pending_requests() && simulation.logs[&id].durable_offset == Offset(1)
    );
    simulation.disk.set_faults(FaultConfig::default());
    simulation.node_mut().run_for_duration(SECOND).unwrap();
    simulation.run_actions(&[ResendLastBatch { partition: 0 }, RunUntilIdle]).unwrap();
    assert_eq!(
        (
            simulation.logs[&id].durable_offset,
            simulation.node_mut().read_batches(id).unwrap().len()
        ),
        (Offset(2), 2)
    );
}

#[test]
fn time_retention_deletes_segments_after_default_168_hours() {
    let hour = 3600 * SECOND;
    let mut simulation = Simulation::new(1);
    simulation.options = ShardOptions::new(get_root_path());
    simulation
        .restart_and_check_node(1)
        .and_then(|()| {
            simulation.run_actions(&[
                build_create_action(1),
                build_append_action(900, true),
                build_append_action(900, true),
            ])
        })
        .unwrap();
    let id = simulation.get_partition_id(0);
    simulation
        .node_mut()
        .run_for_duration(100 * hour)
        .and_then(|()| simulation.run_actions(&[build_append_action(900, true)]))
        .unwrap();
    for (hours, log_start) in [(67, 0), (2, 2), (98, 2), (2, 3)] {
        simulation.node_mut().run_for_duration(hours * hour).unwrap();
        assert_eq!(
            simulation.node_mut().read_watermarks(id).unwrap(),
            Watermarks {
                log_start: Offset(log_start),
                high_watermark: Offset(3),
                last_stable: Offset(3)
            }
        );
        assert_eq!(list_files(&simulation, "log").len(), (3 - log_start as usize).max(1));
    }
}

#[test]
fn size_retention_retains_limit_plus_less_than_one_segment() {
    let mut simulation = Simulation::from_actions(
        1,
        &[CreateTopic { topic_index: 0, partition_count: 1, retention_bytes: Some(5000) }],
    );
    simulation
        .run_actions(&[[build_append_action(200, false), RunUntilIdle]; 100].concat())
        .unwrap();
    simulation.node_mut().run_for_duration(10 * SECOND).unwrap();
    let log_bytes: usize = list_files(&simulation, "log")
        .iter()
        .map(|path| simulation.disk.read_contents(path).unwrap().len())
        .sum();
    assert!((5000..6000).contains(&log_bytes), "{log_bytes}");
}

#[test]
fn in_flight_fetch_is_readable_after_segment_and_topic_deletion() {
    let mut simulation = Simulation::from_actions(
        1,
        &[
            build_create_action(1),
            build_append_action(900, true),
            build_append_action(900, true),
            RunUntilIdle,
        ],
    );
    let id = simulation.get_partition_id(0);
    let ReadRecords::Slice { slice, .. } =
        simulation.node_mut().read_records(id, Offset(0), 5000).unwrap().unwrap().records
    else {
        panic!("the read returned no records")
    };
    simulation.run_actions(&[Trim { partition: 0, fraction: 255 }, RunUntilIdle]).unwrap();
    assert_eq!(list_files(&simulation, "log").len(), 1);
    let log = simulation.logs.insert(id, Default::default()).unwrap();
    simulation.run_actions(&[DeleteTopic { topic_index: 0 }]).unwrap();
    log.check_batches(
        Offset(0),
        &split_batches(simulation.node_mut().read_slice(slice).unwrap()).unwrap(),
    )
    .unwrap();
}

#[test]
fn producer_state_and_epochs_recover_from_checkpoint_and_tail() {
    let mut simulation = Simulation::from_actions(
        1,
        &[
            build_create_action(1),
            build_append_action(9, true),
            AdvanceClock(6000),
            RunUntilIdle,
            AdvanceClock(6000),
            RunUntilIdle,
            build_append_action(9, true),
            RunUntilIdle,
        ],
    );
    simulation
        .simulate_crash(CrashKind::PowerLoss)
        .and_then(|()| simulation.restart_and_check_node(1))
        .and_then(|()| simulation.run_actions(&[build_append_action(9, true), RunUntilIdle]))
        .unwrap();
    simulation
        .simulate_crash(CrashKind::PowerLoss)
        .and_then(|()| simulation.restart_and_check_node(1))
        .unwrap();
    let id = simulation.get_partition_id(0);
    for offset in 0..3 {
        let batch = validate_batch(&simulation.logs[&id].batches[offset].bytes);
        let response = simulation
            .node_mut()
            .call_shard(id, ShardRequest::Append { batch, ack: Ack::Durable })
            .unwrap();
        assert!(
            matches!(response, Ok(ShardResponse::Appended(append_result)) if append_result.base_offset == Offset(offset as i64))
        );
    }
    for (epoch, end_offset) in [(0, 2), (1, 3), (2, 3)] {
        let response = simulation
            .node_mut()
            .call_shard(id, ShardRequest::FindEpochEnd(LeaderEpoch(epoch)))
            .unwrap();
        assert!(
            matches!(response, Ok(ShardResponse::OffsetLookup(Some(lookup_result))) if lookup_result.offset == Offset(end_offset))
        );
    }
}

#[test]
fn deletion_frees_space_for_stalled_write() {
    let mut simulation = Simulation::new(1);
    simulation
        .restart_and_check_node(1)
        .and_then(|()| {
            simulation.run_actions(
                &[&[build_create_action(1)][..], &[build_append_action(900, true); 20]].concat(),
            )
        })
        .unwrap();
    simulation.node_mut().run_for_duration(10 * SECOND).unwrap();
    let used_bytes: u64 = simulation
        .disk
        .list_files()
        .iter()
        .map(|path| simulation.disk.read_contents(path).unwrap().len() as u64)
        .sum();
    // An open error fails the append before any byte is written. The 2,000 free bytes then fit a
    // checkpoint, as they would after the engine deletes its `ballast` file.
    simulation
        .disk
        .set_faults(FaultConfig { open_error_probability: 1.0, ..FaultConfig::default() });
    simulation.run_actions(&[build_append_action(9000, true), RunUntilIdle]).unwrap();
    simulation.disk.set_faults(FaultConfig {
        capacity_bytes: Some(used_bytes + 2000),
        ..FaultConfig::default()
    });
    let id = simulation.get_partition_id(0);
    simulation.node_mut().call_shard(id, ShardRequest::Trim(Some(Offset(15)))).unwrap().unwrap();
    simulation.node_mut().run_for_duration(SECOND).unwrap();
    assert_eq!(
        simulation.node_mut().read_watermarks(id).unwrap(),
        Watermarks { log_start: Offset(15), high_watermark: Offset(21), last_stable: Offset(21) }
    );
}

#[test]
fn access_file_stays_deleted_after_migration_to_cluster() {
    for seed in 0..20 {
        let mut simulation = Simulation::from_actions(seed, &[build_create_action(1)]);
        simulation.stop_node().unwrap();
        simulation.disk.replace_file(&get_root_path().join("access"), Some(b"users".into()));
        let migrate_topics =
            async |disk: &_| DataDirectory::remove_standalone_metadata(disk, get_root_path()).await;
        block_on(&mut simulation.disk.create_io(), migrate_topics).unwrap().unwrap();
        simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
        assert_eq!(
            simulation.disk.read_contents(&get_root_path().join("access")),
            None,
            "seed {seed}"
        );
    }
}
