//! Tests recovery from corruption above the recovery point, and recovery of the log start offset
//! without a checkpoint.

use uringlog_io::simulated::{CrashKind, FaultConfig};
use uringlog_storage::batch::BatchHeader;
use uringlog_storage::raw::*;
use uringlog_storage::*;

use crate::fixture::{
    BATCH_COUNT, create_fixture, edit_file, get_segment_path, read_base_offsets,
    repair_and_verify_directory,
};
use crate::node::get_root_path;
use crate::scenario::Action::{self, Append, CreateTopic, RunUntilIdle, Trim};
use crate::simulation::Simulation;

const TAIL_BATCH_COUNT: i64 = 6;
const CREATE_TOPIC: Action =
    CreateTopic { topic_index: 0, partition_count: 1, retention_bytes: None };
const DURABLE_APPEND: Action =
    Append { partition: 0, record_count: 1, value_bytes: 160, is_durable: true };

/// Crashes a node with one partition, whose durable batches are all above the recovery point and in
/// no journal. Segment 0 has four batches, and segment 4 has two.
fn crash_with_durable_tail(crash_kind: CrashKind) -> Simulation {
    let mut simulation = Simulation::from_actions(1, &[CREATE_TOPIC]);
    simulation
        .run_actions(&[[DURABLE_APPEND, RunUntilIdle]; TAIL_BATCH_COUNT as usize].concat())
        .unwrap();
    simulation.simulate_crash(crash_kind).unwrap();
    simulation
}

fn get_batch_positions(simulation: &Simulation, base_offset: usize) -> Vec<usize> {
    let bytes = simulation.disk.read_contents(&get_segment_path(base_offset, "log")).unwrap();
    let get_next_position =
        |position: &usize| Some(position + BatchHeader::parse(&bytes[*position..])?.size());
    std::iter::successors(Some(0), get_next_position).collect()
}

fn get_end_offset(simulation: &mut Simulation) -> Offset {
    let partition_id = simulation.get_partition_id(0);
    simulation.node_mut().find_offset(partition_id, OffsetQuery::Latest).unwrap().unwrap().offset
}

fn assert_partition_offline(simulation: &mut Simulation, context: &str) {
    let partition_id = simulation.get_partition_id(0);
    let error = simulation.start_node(1).unwrap().offline_partitions.get(&partition_id).cloned();
    assert!(error.is_some_and(|error| error.starts_with("the log is corrupt")), "{context}");
}

#[test]
fn changed_byte_after_process_kill_is_detected_and_repaired() {
    // Corrupts the first batch of closed segment 0, and each batch of active segment 4.
    for (base_offset, index) in [(0, 0), (4, 0), (4, 1)] {
        let batch_positions =
            get_batch_positions(&crash_with_durable_tail(CrashKind::Process), base_offset);
        let batch_start = batch_positions[index];
        for position in (batch_start..batch_start + 64).chain([batch_positions[index + 1] - 1]) {
            let context = format!("segment {base_offset}, byte {position}");
            let mut simulation = crash_with_durable_tail(CrashKind::Process);
            edit_file(&simulation, &get_segment_path(base_offset, "log"), |bytes| {
                bytes[position] ^= 0x10
            });
            let corrupt_bytes =
                simulation.disk.read_contents(&get_segment_path(base_offset, "log"));
            assert!(simulation.verify_directory().is_err(), "{context}");
            assert_partition_offline(&mut simulation, &context);
            assert_eq!(
                simulation.disk.read_contents(&get_segment_path(base_offset, "log")),
                corrupt_bytes,
                "{context}"
            );

            simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
            assert_partition_offline(&mut simulation, &format!("{context}, after a reboot"));
            simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
            repair_and_verify_directory(&simulation);
            assert!(simulation.start_node(1).unwrap().offline_partitions.is_empty(), "{context}");
            let expected_offsets =
                (0..TAIL_BATCH_COUNT).filter(|offset| *offset != (base_offset + index) as i64);
            assert_eq!(
                read_base_offsets(&mut simulation),
                Vec::from_iter(expected_offsets),
                "{context}"
            );
            assert!(get_end_offset(&mut simulation) >= Offset(TAIL_BATCH_COUNT), "{context}");
        }
    }
}

#[test]
fn incomplete_last_write_after_a_process_kill_is_truncated() {
    let batch_positions = get_batch_positions(&crash_with_durable_tail(CrashKind::Process), 4);
    for truncated_length in batch_positions[1] + 1..batch_positions[2] {
        let mut simulation = crash_with_durable_tail(CrashKind::Process);
        edit_file(&simulation, &get_segment_path(4, "log"), |bytes| {
            bytes.truncate(truncated_length)
        });
        simulation.verify_directory().unwrap();
        assert!(
            simulation.start_node(1).unwrap().offline_partitions.is_empty(),
            "length {truncated_length}"
        );
        assert_eq!(
            get_end_offset(&mut simulation),
            Offset(TAIL_BATCH_COUNT - 1),
            "length {truncated_length}"
        );
    }
}

#[test]
fn interrupted_recovery_does_not_reuse_torn_tail_offsets() {
    for crash_step in 0.. {
        let mut simulation = crash_with_durable_tail(CrashKind::PowerLoss);
        let position = get_batch_positions(&simulation, 0)[1];
        edit_file(&simulation, &get_segment_path(0, "log"), |bytes| {
            bytes[position..position + 100].fill(0)
        });
        simulation.disk.halt_after(crash_step);
        let is_complete = simulation.start_node(1).is_ok();
        simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
        assert!(
            simulation.start_node(1).unwrap().offline_partitions.is_empty(),
            "step {crash_step}"
        );
        assert_eq!(get_end_offset(&mut simulation), Offset(TAIL_BATCH_COUNT), "step {crash_step}");
        if is_complete {
            break;
        }
    }
}

#[test]
fn interrupted_repair_preserves_valid_batches_and_end_offset() {
    for crash_step in 0.. {
        let mut simulation = Simulation::new(1);
        simulation.settings.insert("internal.segment.bytes".into(), "10000".into());
        simulation
            .restart_and_check_node(1)
            .and_then(|()| simulation.run_actions(&[CREATE_TOPIC]))
            .unwrap();
        simulation.run_actions(&[[DURABLE_APPEND, RunUntilIdle]; 7].concat()).unwrap();
        simulation.simulate_crash(CrashKind::Process).unwrap();
        let batch_positions = get_batch_positions(&simulation, 0);
        for index in [1, 3, 6] {
            edit_file(&simulation, &get_segment_path(0, "log"), |bytes| {
                bytes[batch_positions[index] + 100] ^= 1
            });
        }
        let inspection = simulation.inspect_directory().unwrap();
        simulation.disk.halt_after(crash_step);
        let is_complete = inspection.repair(&mut simulation.disk.create_io(), 0).is_ok();
        simulation.disk.simulate_crash(CrashKind::Process);
        assert_eq!(
            simulation
                .inspect_directory()
                .unwrap()
                .repair(&mut simulation.disk.create_io(), 0)
                .unwrap(),
            []
        );
        simulation.start_node(1).unwrap();
        assert_eq!(read_base_offsets(&mut simulation), [0, 2, 4, 5], "step {crash_step}");
        assert_eq!(get_end_offset(&mut simulation), Offset(7), "step {crash_step}");
        if is_complete {
            break;
        }
    }
}

#[test]
fn corrupt_replica_has_no_position_and_a_torn_replica_skips_no_offsets() {
    for (crash_kind, expected_end_offset) in
        [(CrashKind::Process, None), (CrashKind::PowerLoss, Some(Offset(0)))]
    {
        let mut simulation = crash_with_durable_tail(crash_kind);
        edit_file(&simulation, &get_segment_path(0, "log"), |bytes| bytes[100] ^= 1);
        simulation.options.has_replicas = true;
        let partition_id = simulation.get_partition_id(0);
        let position = simulation
            .start_node(1)
            .unwrap()
            .get_shard(partition_id)
            .get_replica_position(partition_id);
        assert_eq!(position.ok().map(|position| position.log_end_offset), expected_end_offset);
    }
}

#[test]
fn lost_pages_are_torn_tail_only_after_recorded_sync_failure() {
    for is_recorded in [true, false] {
        let mut simulation =
            Simulation::from_actions(1, &[CREATE_TOPIC, DURABLE_APPEND, RunUntilIdle]);
        let synced_bytes =
            simulation.disk.read_contents(&get_segment_path(0, "log")).unwrap().len();
        simulation
            .disk
            .set_faults(FaultConfig { sync_error_probability: 1.0, ..FaultConfig::default() });
        simulation.run_actions(&[DURABLE_APPEND, DURABLE_APPEND, RunUntilIdle]).unwrap();
        simulation.simulate_crash(CrashKind::Process).unwrap();
        edit_file(&simulation, &get_segment_path(0, "log"), |bytes| {
            bytes[synced_bytes..synced_bytes + 64].fill(0)
        });
        if is_recorded {
            // The boot marker must be absent. If the sync failure had not been recorded,
            // `simulate_crash` would have simulated a reboot, which does not delete the marker.
            assert!(!simulation.has_boot_marker(&get_root_path().join("t0-0")));
            simulation.restart_and_check_node(1).unwrap();
        } else {
            simulation.disk.replace_file(&get_root_path().join("t0-0/boot-0"), Some(Vec::new()));
            assert_partition_offline(&mut simulation, "the boot marker still exists");
            simulation.simulate_crash(CrashKind::Process).unwrap();
            repair_and_verify_directory(&simulation);
            assert!(simulation.start_node(1).unwrap().offline_partitions.is_empty());
        }
        assert_eq!(read_base_offsets(&mut simulation)[0], 0);
    }
}

#[test]
fn deleted_records_stay_deleted_without_a_checkpoint() {
    for is_repaired in [false, true] {
        for fraction in [30, 130, 255] {
            let mut simulation = create_fixture();
            let first_segment_bytes = simulation.disk.read_contents(&get_segment_path(0, "log"));
            simulation
                .restart_and_check_node(1)
                .and_then(|()| {
                    simulation.run_actions(&[Trim { partition: 0, fraction }, RunUntilIdle])
                })
                .unwrap();
            let log_start_offset = simulation.logs[&simulation.get_partition_id(0)].min_log_start;
            assert!(log_start_offset > Offset(0));
            simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
            // Restores the first segment, because a power loss can undo an unsynced unlink.
            simulation.disk.replace_file(&get_segment_path(0, "log"), first_segment_bytes);
            edit_file(&simulation, &get_root_path().join("t0-0/checkpoint"), |bytes| {
                bytes[20] ^= 1
            });
            if is_repaired {
                repair_and_verify_directory(&simulation);
            }
            assert!(simulation.start_node(1).unwrap().offline_partitions.is_empty());
            assert_eq!(
                read_base_offsets(&mut simulation),
                Vec::from_iter(log_start_offset.0..BATCH_COUNT as i64)
            );
        }
    }
}
