//! Tests of repairs that are interrupted, fail, or are followed by a power loss.

use uringlog_io::simulated::{CrashKind, FaultConfig};
use uringlog_storage::*;

use crate::fixture::{
    BATCH_COUNT, create_custom_fixture, create_fixture, edit_file, get_segment_path,
    read_base_offsets, repair_and_verify_directory, snapshot_files,
};
use crate::node::get_root_path;
use crate::scenario::Action::{Append, ResendLastBatch, RunUntilIdle};
use crate::simulation::Simulation;

/// Runs a repair for `crash_step` disk steps, then simulates `crash_kind`. Returns whether the repair had
/// completed.
fn interrupt_repair(simulation: &Simulation, crash_step: u64, crash_kind: CrashKind) -> bool {
    let inspection = simulation.inspect_directory().unwrap();
    simulation.disk.halt_after(crash_step);
    let is_complete = inspection.repair(&mut simulation.disk.create_io(), 0).is_ok();
    simulation.disk.simulate_crash(crash_kind);
    is_complete
}

#[test]
fn repair_interrupted_at_any_step_can_be_rerun() {
    for crash_step in 0.. {
        let mut simulation = create_fixture();
        edit_file(&simulation, &get_segment_path(8, "log"), |bytes| bytes[300] ^= 1);
        let is_complete = interrupt_repair(&simulation, crash_step, CrashKind::PowerLoss);
        repair_and_verify_directory(&simulation);
        simulation.start_node(1).unwrap();
        assert!(
            read_base_offsets(&mut simulation)
                .into_iter()
                .eq((0..BATCH_COUNT as i64).filter(|offset| *offset != 9)),
            "step {crash_step}"
        );
        if is_complete {
            return assert!(crash_step > 20);
        }
    }
}

#[test]
fn partially_repaired_partition_is_offline_despite_valid_files() {
    let mut simulation = create_fixture();
    simulation.disk.replace_file(&get_root_path().join("t0-0/repairing"), Some(Vec::new()));
    let partition_id = simulation.get_partition_id(0);
    assert!(
        simulation.start_node(1).unwrap().offline_partitions[&partition_id]
            .ends_with("t0-0 has an interrupted repair")
    );
    simulation.stop_node().unwrap();
    assert!(
        simulation.verify_directory().unwrap_err().to_string().contains("a repair was interrupted")
    );
    repair_and_verify_directory(&simulation);
    simulation.restart_and_check_node(1).unwrap();
}

/// Kills a repair after `crash_step` disk steps, and reruns the repair. Returns whether the first run had
/// completed.
fn interrupt_and_resume_repair(simulation: &Simulation, crash_step: u64) -> bool {
    let is_complete = interrupt_repair(simulation, crash_step, CrashKind::Process);
    assert_eq!(
        simulation
            .inspect_directory()
            .unwrap()
            .repair(&mut simulation.disk.create_io(), 0)
            .unwrap(),
        []
    );
    is_complete
}

#[test]
fn resumed_lossless_repair_preserves_duplicate_detection() {
    for crash_step in 0.. {
        let mut simulation = create_fixture();
        edit_file(&simulation, &get_segment_path(4, "index"), |bytes| bytes.fill(0));
        let is_complete = interrupt_and_resume_repair(&simulation, crash_step);
        let resend_result = simulation.restart_and_check_node(1).and_then(|()| {
            simulation.run_actions(&[ResendLastBatch { partition: 0 }, RunUntilIdle])
        });
        assert!(resend_result.is_ok(), "step {crash_step}: {resend_result:?}");
        if is_complete {
            break;
        }
    }
}

#[test]
fn producer_can_append_after_resumed_repair_drops_last_batch() {
    for crash_step in 0.. {
        let mut simulation = create_fixture();
        edit_file(&simulation, &get_segment_path(16, "log"), |bytes| {
            *bytes.last_mut().unwrap() ^= 1
        });
        let is_complete = interrupt_and_resume_repair(&simulation, crash_step);
        let partition_id = simulation.get_partition_id(0);
        simulation.start_node(1).unwrap();
        assert_eq!(
            simulation.append_batch(partition_id, 1, 9, Ack::Durable),
            None,
            "step {crash_step}"
        );
        if is_complete {
            break;
        }
    }
}

#[test]
fn repair_on_enospc_removes_temporary_file_and_partition_stays_online() {
    let mut simulation = create_fixture();
    edit_file(&simulation, &get_segment_path(8, "log"), |bytes| bytes[300] ^= 1);
    let used_bytes: usize =
        snapshot_files(&simulation, "").iter().flat_map(|(_, bytes)| bytes).map(Vec::len).sum();
    simulation.disk.set_faults(FaultConfig {
        capacity_bytes: Some(used_bytes as u64 + 400),
        ..FaultConfig::default()
    });
    let failures = simulation
        .inspect_directory()
        .unwrap()
        .repair(&mut simulation.disk.create_io(), 0)
        .unwrap();
    assert!(failures[0].reason.contains("No space left"), "{failures:?}");
    assert_eq!(simulation.disk.read_contents(&get_root_path().join("t0-0/segment.tmp")), None);
    assert!(simulation.start_node(1).unwrap().offline_partitions.is_empty());
}

#[test]
fn rejected_repair_leaves_partition_unmodified() {
    let simulation = create_fixture();
    let other_checkpoint_bytes =
        simulation.disk.read_contents(&get_root_path().join("t0-1/checkpoint"));
    simulation.disk.replace_file(&get_root_path().join("t0-0/checkpoint"), other_checkpoint_bytes);
    let original_files = snapshot_files(&simulation, "t0-0");
    let failures = simulation
        .inspect_directory()
        .unwrap()
        .repair(&mut simulation.disk.create_io(), 0)
        .unwrap();
    assert!(failures[0].reason.contains("belongs to another partition"), "{failures:?}");
    assert!(snapshot_files(&simulation, "t0-0") == original_files);
}

#[test]
fn settings_or_access_repair_is_durable_across_power_loss() {
    for (seed, name) in (0..20).zip(["settings", "access"].into_iter().cycle()) {
        let simulation = create_custom_fixture(seed, "100");
        simulation.disk.replace_file(&get_root_path().join(name), Some(b"corrupt".into()));
        assert!(simulation.verify_directory().is_err());
        repair_and_verify_directory(&simulation);
    }
}

#[test]
fn journal_repair_is_durable_across_power_loss() {
    for seed in 0..20 {
        let mut simulation = create_custom_fixture(seed, "100");
        simulation.options.single_partition_journal_bytes = 4096;
        simulation.options.journal_file_bytes = 100_000;
        simulation.restart_and_check_node(1).unwrap();
        let append_action =
            Append { partition: 1, record_count: 1, value_bytes: 9, is_durable: true };
        simulation.run_actions(&[[append_action, RunUntilIdle]; 4].concat()).unwrap();
        simulation.simulate_crash(CrashKind::Process).unwrap();
        for (path, _) in snapshot_files(&simulation, "journal") {
            edit_file(&simulation, &path, |bytes| {
                bytes.iter_mut().skip(60).take(1).for_each(|byte| *byte ^= 1)
            });
        }
        assert!(simulation.verify_directory().unwrap_err().to_string().contains(".journal"));
        repair_and_verify_directory(&simulation);
        simulation.restart_and_check_node(1).unwrap();
    }
}
