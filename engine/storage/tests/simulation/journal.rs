//! Tests of the journal's files, of partitions that move between journals, and of the checkpoint
//! schedule that releases the files.

use std::path::PathBuf;

use uringlog_io::simulated::{CrashKind, FaultConfig};
use uringlog_storage::*;

use crate::faults::{SECOND, build_append_action, build_create_action, list_files};
use crate::scenario::Action::*;
use crate::simulation::Simulation;

/// Starts `core_count` shards with one partition, whose appends all use the journal.
fn start_journaling_simulation(core_count: u64) -> Simulation {
    let mut simulation = Simulation::new(1);
    simulation.settings.clear();
    simulation.options.single_partition_journal_bytes = 1 << 20;
    simulation.options.checkpoint_delay_max = 60 * SECOND;
    simulation.restart_and_check_node(core_count).unwrap();
    simulation.run_actions(&[build_create_action(1)]).unwrap();
    append_durably(&mut simulation, 1);
    simulation
}

fn append_durably(simulation: &mut Simulation, batch_count: usize) {
    simulation
        .run_actions(&[build_append_action(100, true), RunUntilIdle].repeat(batch_count))
        .unwrap();
    assert!(simulation.has_no_pending_requests());
}

fn list_journal_sizes(simulation: &Simulation) -> Vec<usize> {
    let get_size = |path: PathBuf| simulation.disk.read_contents(&path).unwrap().len();
    list_files(simulation, "journal").into_iter().map(get_size).collect()
}

fn check_after_power_loss(simulation: &mut Simulation) {
    simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
    simulation.verify_directory().unwrap();
    simulation.restart_and_check_node(1).unwrap();
}

#[test]
fn journal_files_are_deleted_after_segment_sync() {
    let mut simulation = Simulation::from_actions(1, &[build_create_action(5)]);
    let mut max_file_count = 0;
    for _ in 0..200 {
        simulation.run_actions(&[AppendToAllPartitions, RunUntilIdle]).unwrap();
        max_file_count = max_file_count.max(list_files(&simulation, "journal").len());
    }
    assert!((3..=14).contains(&max_file_count), "{max_file_count}");
    simulation.stop_node().unwrap();
    simulation.start_node(1).unwrap();
    assert_eq!(list_files(&simulation, "journal").len(), 0);
}

#[test]
fn durable_append_is_one_segment_write_and_one_synchronous_journal_write() {
    let mut simulation = start_journaling_simulation(1);
    append_durably(&mut simulation, 1);
    let before = simulation.node_mut().io.counters();
    append_durably(&mut simulation, 1);
    let after = simulation.node_mut().io.counters();
    assert_eq!(
        (after.write_count - before.write_count, after.sync_count - before.sync_count),
        (2, 1)
    );
    check_after_power_loss(&mut simulation);
}

#[test]
fn concurrent_durable_appends_use_the_journal_only_if_they_are_small() {
    // The first `large_count` of 8 partitions get 200 kB in each round, and the others 100 B.
    for (large_count, expects_journal) in [(0, true), (4, true), (8, false)] {
        let mut simulation = Simulation::new(1);
        simulation.settings.clear();
        simulation.restart_and_check_node(1).unwrap();
        simulation.run_actions(&[build_create_action(8)]).unwrap();
        let build_action = |partition| {
            let value_bytes = if partition < large_count { 200_000 } else { 100 };
            Append { partition, record_count: 1, value_bytes, is_durable: true }
        };
        let actions = Vec::from_iter((0..8).map(build_action).chain([RunUntilIdle]));
        simulation.run_actions(&actions.repeat(3)).unwrap();
        assert!(simulation.has_no_pending_requests());
        let journal_bytes: usize = list_journal_sizes(&simulation).iter().sum();
        assert_eq!(journal_bytes > 0, expects_journal, "large_count {large_count}");
        check_after_power_loss(&mut simulation);
    }
}

#[test]
fn idle_shard_deletes_journal_files_within_a_minute_of_a_full_disk() {
    let mut simulation = start_journaling_simulation(1);
    append_durably(&mut simulation, 10);
    simulation.node_mut().run_for_duration(150 * SECOND).unwrap();
    assert!(list_journal_sizes(&simulation).contains(&8192));
    simulation
        .disk
        .set_faults(FaultConfig { capacity_bytes: Some(10_000), ..FaultConfig::default() });
    simulation.node_mut().run_for_duration(61 * SECOND).unwrap();
    assert_eq!(list_journal_sizes(&simulation), [0]);
}

#[test]
fn journal_files_are_recycled_under_load_and_deleted_when_idle() {
    let mut simulation = start_journaling_simulation(1);
    append_durably(&mut simulation, 40);
    for _ in 0..20 {
        append_durably(&mut simulation, 1);
        let sizes = list_journal_sizes(&simulation);
        assert!(sizes.len() <= 8 && sizes.iter().all(|size| *size == 8192), "{sizes:?}");
    }
    simulation.node_mut().run_for_duration(590 * SECOND).unwrap();
    assert!(list_journal_sizes(&simulation).contains(&8192));
    simulation.node_mut().run_for_duration(20 * SECOND).unwrap();
    assert_eq!(list_journal_sizes(&simulation), [0]);
    append_durably(&mut simulation, 41);
    check_after_power_loss(&mut simulation);
}

#[test]
fn previous_shard_deletes_journal_files_after_migrated_partition_syncs() {
    let mut simulation = start_journaling_simulation(2);
    append_durably(&mut simulation, 5);
    simulation.run_actions(&[Migrate { partition: 0 }]).unwrap();
    simulation.node_mut().run_for_duration(610 * SECOND).unwrap();
    assert_eq!(list_journal_sizes(&simulation), [0]);
    check_after_power_loss(&mut simulation);
}

#[test]
fn previous_shard_retains_journal_files_if_migrated_partition_cannot_sync() {
    let mut simulation = start_journaling_simulation(2);
    append_durably(&mut simulation, 5);
    simulation
        .disk
        .set_faults(FaultConfig { sync_error_probability: 1.0, ..FaultConfig::default() });
    simulation.run_actions(&[Migrate { partition: 0 }, RunUntilIdle]).unwrap();
    simulation.disk.set_faults(FaultConfig::default());
    simulation.node_mut().run_for_duration(610 * SECOND).unwrap();
    assert!(!simulation.node_mut().stop().unwrap());
    check_after_power_loss(&mut simulation);
    assert_eq!(simulation.logs[&simulation.get_partition_id(0)].end_offset(), Offset(6));
}

#[test]
fn timer_of_migrated_partition_fires_on_its_new_shard() {
    let mut simulation = start_journaling_simulation(2);
    simulation
        .run_actions(&[build_append_action(9, false), RunUntilIdle, Migrate { partition: 0 }])
        .unwrap();
    simulation.node_mut().run_for_duration(SECOND).unwrap();
    simulation.logs.values_mut().for_each(|log| log.durable_offset = log.end_offset());
    check_after_power_loss(&mut simulation);
}

#[test]
fn checkpoint_of_few_bytes_is_postponed_up_to_its_maximum_delay() {
    let mut simulation = start_journaling_simulation(1);
    let path = list_files(&simulation, "log")[0].with_file_name("checkpoint");
    let initial_checkpoint = simulation.disk.read_contents(&path);
    simulation.node_mut().run_for_duration(59 * SECOND).unwrap();
    assert_eq!(simulation.disk.read_contents(&path), initial_checkpoint);
    simulation.node_mut().run_for_duration(SECOND).unwrap();
    assert_ne!(simulation.disk.read_contents(&path), initial_checkpoint);
}
