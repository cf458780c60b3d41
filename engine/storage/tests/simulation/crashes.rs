//! Tests crashes at every disk step of the scripted scenarios and of their recovery, and at random
//! disk steps of random workloads.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use uringlog_io::simulated::{CrashKind, FaultConfig};

use crate::node::DATA_DIRECTORY;
use crate::scenario::{Action, build_scripted_scenarios};
use crate::simulation::{Simulation, is_invariant_violation};

const CRASHES_PER_SEED: u64 = 5;

/// Converts any error in `result` to `Ok(())`, unless the error is an invariant violation.
fn ignore_disk_errors(result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if is_invariant_violation(&error) { Err(error) } else { Ok(()) })
}

/// Runs `actions` up to disk step `crash_step`, then simulates `crash_kind`. Returns the simulation, and
/// whether `actions` completed before the crash.
fn crash_at_step(
    actions: &[Action],
    crash_step: u64,
    crash_kind: CrashKind,
) -> io::Result<(Simulation, bool)> {
    let mut simulation = Simulation::new(crash_step);
    simulation.disk.halt_after(crash_step);
    let result =
        simulation.restart_and_check_node(1).and_then(|()| simulation.run_actions(actions));
    let is_complete = result.is_ok();
    ignore_disk_errors(result)?;
    simulation.simulate_crash(crash_kind)?;
    Ok((simulation, is_complete))
}

#[test]
fn crash_at_every_workload_and_recovery_step_preserves_invariants() {
    let mut crash_count = 0;
    for (scenario_index, actions) in build_scripted_scenarios().iter().enumerate() {
        for crash_kind in [CrashKind::PowerLoss, CrashKind::Process] {
            let mut is_complete = false;
            for step in 0.. {
                for recovery_step in 0.. {
                    let context = format!(
                        "scenario {scenario_index}, {crash_kind:?} at {step}, then at {recovery_step}"
                    );
                    let mut simulation;
                    (simulation, is_complete) =
                        crash_at_step(actions, step, crash_kind).expect(&context);
                    simulation.disk.halt_after(recovery_step);
                    let restart_result = simulation.restart_and_check_node(2);
                    let is_recovered = restart_result.is_ok();
                    ignore_disk_errors(restart_result)
                        .and_then(|()| simulation.simulate_crash(CrashKind::PowerLoss))
                        .expect(&context);
                    simulation
                        .verify_directory()
                        .and_then(|()| simulation.restart_and_check_node(3))
                        .expect(&context);
                    simulation
                        .run_actions(&[
                            Action::ResendLastBatch { partition: 0 },
                            Action::AppendToAllPartitions,
                            Action::RunUntilIdle,
                        ])
                        .expect(&context);
                    assert!(simulation.has_no_pending_requests(), "{context}");
                    crash_count += 2;
                    if is_recovered {
                        break;
                    }
                }
                if is_complete {
                    break;
                }
            }
        }
    }
    assert!(crash_count > 5000, "{crash_count}");
}

fn generate_faults(
    simulation: &mut Simulation,
    ignored_sync_filter: Option<fn(&Path) -> bool>,
) -> FaultConfig {
    let rng = &mut simulation.rng;
    let mut sample_probability =
        |probability: f64| if rng.u8(..4) == 0 { probability } else { 0.0 };
    let fault_config = FaultConfig {
        short_write_probability: sample_probability(0.3),
        write_error_probability: sample_probability(0.02),
        sync_error_probability: sample_probability(0.03),
        open_error_probability: sample_probability(0.03),
        capacity_bytes: (sample_probability(1.0) > 0.0).then(|| simulation.rng.u64(2000..60_000)),
        completes_in_order: simulation.rng.u8(..4) == 0,
        ignored_sync_filter,
        ..FaultConfig::default()
    };
    simulation.is_page_cache_lost |= fault_config.sync_error_probability > 0.0;
    fault_config
}

/// Runs `CRASHES_PER_SEED` rounds of random actions, injected faults and a crash.
fn run_seed(seed: u64, ignored_sync_filter: Option<fn(&Path) -> bool>) -> io::Result<()> {
    let mut simulation = Simulation::new(seed);
    simulation.disk.set_faults(FaultConfig { ignored_sync_filter, ..FaultConfig::default() });
    // Journal files of one or three commits exercise recycling, and files of 2 MiB exercise padding.
    simulation.options.journal_file_bytes = [4096, 12_288, 2 << 20][seed as usize % 3];
    simulation.options.checkpoint_delay_max =
        Duration::from_secs([0, 0, 0, 60, 60][seed as usize % 5]);
    simulation.options.single_partition_journal_bytes = [0, 400][seed as usize % 2];
    simulation.restart_and_check_node(2)?;
    simulation.run_actions(&[Action::CreateTopic {
        topic_index: 0,
        partition_count: 4,
        retention_bytes: None,
    }])?;
    for _ in 0..CRASHES_PER_SEED {
        let faults = generate_faults(&mut simulation, ignored_sync_filter);
        simulation.disk.set_faults(faults);
        simulation.disk.halt_after(simulation.rng.u64(..800));
        let actions: Vec<_> =
            (0..150).map(|_| Action::generate_random(&mut simulation.rng)).collect();
        let should_stop = simulation.rng.u8(..8) == 0;
        ignore_disk_errors(
            simulation
                .run_actions(&actions)
                .and_then(|()| if should_stop { simulation.stop_node() } else { Ok(()) }),
        )?;
        loop {
            let crash_kind =
                if simulation.rng.u8(..3) == 0 { CrashKind::Process } else { CrashKind::PowerLoss };
            simulation.simulate_crash(crash_kind)?;
            if simulation.rng.u8(..3) > 0 {
                break;
            }
            // Starts the node with new injected faults, and halts the disk within 80 steps.
            let faults = generate_faults(&mut simulation, ignored_sync_filter);
            simulation.disk.set_faults(faults);
            simulation.disk.halt_after(simulation.rng.u64(..80));
            drop(simulation.start_node(2));
        }
        simulation.verify_directory()?;
        let core_count = simulation.rng.u64(1..4);
        simulation.restart_and_check_node(core_count)?;
    }
    Ok(())
}

/// Returns the seeds to test: 0..200, or the range in `URINGLOG_SEEDS=FIRST..END`. See
/// `scripts/crash-test`.
pub(crate) fn get_seeds() -> Range<u64> {
    uringlog_io::simulated::get_seed_range(0..200)
}

#[test]
fn random_crashes_and_faults_lose_no_durable_ack() {
    let find_failure =
        |seed| run_seed(seed, None).err().map(|error| format!("seed {seed}: {error}\n"));
    let failure_report: String = get_seeds().filter_map(find_failure).take(10).collect();
    assert!(failure_report.is_empty(), "{failure_report}");
    println!("{} crashes lost no durable record", get_seeds().count() as u64 * CRASHES_PER_SEED);
}

#[test]
fn skipped_tail_is_distinguished_from_pending_truncation() {
    run_seed(5161, None).unwrap();
}

#[test]
fn torn_base_offset_does_not_make_recovery_skip_unused_offsets() {
    run_seed(7937, None).unwrap();
}

#[test]
fn interrupted_shutdown_is_clean_only_if_fully_synced() {
    let create_action =
        Action::CreateTopic { topic_index: 0, partition_count: 1, retention_bytes: None };
    let append_action =
        Action::Append { partition: 0, record_count: 1, value_bytes: 9, is_durable: false };
    for (crash_kind, step) in [CrashKind::PowerLoss, CrashKind::Process]
        .into_iter()
        .flat_map(|crash_kind| (0..40).map(move |step| (crash_kind, step)))
    {
        let mut simulation =
            Simulation::from_actions(step, &[create_action, append_action, Action::RunUntilIdle]);
        simulation.disk.halt_after(step);
        let stop_result = simulation.stop_node();
        assert!(stop_result.is_ok() || step < 39);
        let restart_result = ignore_disk_errors(stop_result)
            .and_then(|()| simulation.simulate_crash(crash_kind))
            .and_then(|()| simulation.restart_and_check_node(1));
        assert!(restart_result.is_ok(), "{crash_kind:?} at {step}: {restart_result:?}");
    }
}

#[test]
fn same_seed_produces_identical_files() {
    let run_simulation = || {
        let mut rng = fastrand::Rng::with_seed(5);
        let actions: Vec<_> = (0..500).map(|_| Action::generate_random(&mut rng)).collect();
        let mut simulation = Simulation::from_actions(5, &actions);
        simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
        let file_paths = simulation
            .disk
            .list_files()
            .into_iter()
            .filter(|path| !path.starts_with(format!("{DATA_DIRECTORY}/uringlog.meta")));
        file_paths.map(|path| (simulation.disk.read_contents(&path), path)).collect::<Vec<_>>()
    };
    assert!(run_simulation().len() > 20 && run_simulation() == run_simulation());
}

#[test]
fn omitting_any_sync_type_is_detected() {
    fn has_suffix(path: &Path, suffix: &str) -> bool {
        path.to_string_lossy().ends_with(suffix)
    }
    type SyncCase = (&'static str, fn(&Path) -> bool);
    let cases: [SyncCase; 15] = [
        ("segments", |path| has_suffix(path, ".log")),
        ("offset indexes", |path| has_suffix(path, ".index")),
        ("time indexes", |path| has_suffix(path, ".timeindex")),
        ("journals", |path| has_suffix(path, ".journal")),
        ("checkpoints", |path| has_suffix(path, "checkpoint.tmp")),
        ("replacement segments", |path| has_suffix(path, ".log.swap")),
        ("swap records", |path| has_suffix(path, "swap.swap")),
        ("saved tails", |path| has_suffix(path, ".cut")),
        ("the directory metadata", |path| has_suffix(path, "uringlog.tmp")),
        ("topic records", |path| {
            has_suffix(path, ".tmp") && path.parent().unwrap().ends_with("topics")
        }),
        ("partition directories", |path| has_suffix(path, "-0")),
        ("the journal directory", |path| path.ends_with("journal")),
        ("the topics directory", |path| path.ends_with("topics")),
        ("the data directory", |path| path == Path::new(DATA_DIRECTORY)),
        ("the data directory's parent", |path| path == Path::new("/var")),
    ];
    for (description, is_sync_ignored) in cases {
        assert!(
            (0..200).any(|seed| run_seed(seed, Some(is_sync_ignored)).is_err()),
            "no seed failed without the syncs of {description}"
        );
    }
}
