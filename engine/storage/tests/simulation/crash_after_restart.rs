//! Tests a process kill followed by a power loss. A killed process leaves unsynced changes in the
//! page cache, so recovery must sync each such change before depending on it.

use std::io;
use std::sync::Arc;

use uringlog_io::simulated::{CrashKind, FaultConfig};
use uringlog_storage::batch::{BatchBuilder, Codec};
use uringlog_storage::raw::*;
use uringlog_storage::*;

use crate::fixture::{create_custom_fixture, edit_file, get_segment_path};
use crate::node::get_root_path;
use crate::scenario::Action::{self, *};
use crate::simulation::{Simulation, validate_batch};

/// The number of seeds to test per disk step, because a power loss keeps a random subset of the
/// unsynced state.
const SEED_COUNT: u64 = 24;
/// An append of two records that forces a segment roll.
const SEGMENT_ROLL_APPEND: Action =
    Append { partition: 0, record_count: 2, value_bytes: 600, is_durable: true };

/// For each disk step of `interrupted_operation`: calls `prepare_disk`, kills the process at the step,
/// restarts, applies `actions`, and checks recovery from a power loss.
fn kill_process_at_every_step(
    prepare_disk: impl Fn(&Simulation),
    interrupted_operation: impl Fn(&mut Simulation) -> io::Result<()>,
    actions: &[Action],
) {
    for seed in 0..SEED_COUNT {
        for crash_step in 0.. {
            let mut simulation = create_custom_fixture(seed, "100");
            // Durable appends use the journal on odd seeds.
            simulation.options.single_partition_journal_bytes = [0, 10_000][seed as usize % 2];
            simulation.options.journal_file_bytes = 100_000;
            prepare_disk(&simulation);
            let is_corrupt = simulation.verify_directory().is_err();
            simulation.disk.halt_after(crash_step);
            let is_complete =
                interrupted_operation(&mut simulation).is_ok() && !simulation.disk.is_halted();
            simulation.simulate_crash(CrashKind::Process).unwrap();
            let context = format!("seed {seed}, step {crash_step}");
            if is_corrupt && simulation.verify_directory().is_err() {
                simulation
                    .inspect_directory()
                    .unwrap()
                    .repair(&mut simulation.disk.create_io(), 0)
                    .expect(&context);
            }
            simulation.restart_and_check_node(1).expect(&context);
            simulation
                .disk
                .set_faults(FaultConfig { completes_in_order: true, ..FaultConfig::default() });
            simulation
                .run_actions(actions)
                .and_then(|()| simulation.simulate_crash(CrashKind::PowerLoss))
                .expect(&context);
            simulation
                .verify_directory()
                .and_then(|()| simulation.restart_and_check_node(1))
                .expect(&context);
            if is_complete {
                break;
            }
        }
    }
}

fn start_node(simulation: &mut Simulation) -> io::Result<()> {
    simulation.start_node(1).map(drop)
}

#[test]
fn tail_truncation_is_durable_before_segment_roll() {
    let append_torn_tail = |simulation: &Simulation| {
        edit_file(simulation, &get_segment_path(16, "log"), |bytes| bytes.extend(b"torn"))
    };
    kill_process_at_every_step(append_torn_tail, start_node, &[SEGMENT_ROLL_APPEND, RunUntilIdle]);
}

#[test]
fn segment_removal_is_durable_before_journaled_appends() {
    let create_orphan_segment = |simulation: &Simulation| {
        simulation.disk.replace_file(&get_segment_path(21, "log"), Some(b"torn".into()))
    };
    let journaled_append =
        Append { partition: 1, record_count: 1, value_bytes: 9, is_durable: true };
    kill_process_at_every_step(
        create_orphan_segment,
        start_node,
        &[journaled_append, RunUntilIdle, SEGMENT_ROLL_APPEND, SEGMENT_ROLL_APPEND, RunUntilIdle],
    );
}

#[test]
fn exposed_log_start_offset_never_regresses() {
    let trim_log = |simulation: &mut Simulation| {
        simulation.restart_and_check_node(1)?;
        simulation.run_actions(&[Trim { partition: 0, fraction: 30 }, RunUntilIdle])
    };
    kill_process_at_every_step(|_| {}, trim_log, &[]);
}

#[test]
fn repaired_corruption_does_not_reappear() {
    let run_repair = |simulation: &mut Simulation| {
        let repair_result = simulation
            .inspect_directory()
            .and_then(|inspection| inspection.repair(&mut simulation.disk.create_io(), 0));
        repair_result.map(drop).map_err(io::Error::other)
    };
    let corrupt_segment = |simulation: &Simulation, base_offset| {
        edit_file(simulation, &get_segment_path(base_offset, "log"), |bytes| bytes.push(1))
    };
    kill_process_at_every_step(|simulation| corrupt_segment(simulation, 4), run_repair, &[]);
    // With two corrupt segments, a repair that is rerun after the kill may find only segment 8
    // corrupt.
    kill_process_at_every_step(
        |simulation| {
            [4, 8].into_iter().for_each(|base_offset| corrupt_segment(simulation, base_offset))
        },
        run_repair,
        &[],
    );
}

fn become_leader(simulation: &mut Simulation, id: PartitionId) {
    let shard = simulation.node_mut().get_shard(id);
    let max_offset = Offset(1 << 40);
    shard.set_role(id, ReplicaRole::Leader(LeaderEpoch(0)));
    shard.set_isr_progress(
        id,
        IsrProgress {
            log_start_offset: max_offset,
            written_offset: max_offset,
            durable_offset: max_offset,
            is_under_min_isr: false,
        },
    );
    simulation.node_mut().run_until_idle().unwrap();
}

/// Replaces partition `id` with a new replica, and appends three durable records of `value_bytes`
/// bytes.
fn replace_replica(simulation: &mut Simulation, id: PartitionId, value_bytes: usize) {
    let topic = simulation.node_mut().directory.topics[0].clone();
    let config = Arc::new(topic.build_config(&Default::default()).unwrap());
    let spec = Box::new(topic.build_partition_spec(get_root_path(), 0, config, LeaderEpoch(0)));
    simulation.node_mut().call_shard(id, ShardRequest::Remove).unwrap().unwrap();
    simulation
        .node_mut()
        .call_shard(id, ShardRequest::CreateReplica(spec, Default::default()))
        .unwrap()
        .unwrap();
    become_leader(simulation, id);
    for _ in 0..3 {
        let mut builder = BatchBuilder::default();
        builder.push(simulation.node_mut().now.unix_ms, None, Some(&vec![7; value_bytes]), &[]);
        let batch = validate_batch(&builder.finish(Codec::None, None));
        simulation
            .node_mut()
            .call_shard(id, ShardRequest::Append { batch, ack: Ack::Durable })
            .unwrap()
            .unwrap();
        simulation.node_mut().run_until_idle().unwrap();
    }
}

#[test]
fn deleted_journal_is_not_replayed_into_new_replica() {
    for seed in 0..SEED_COUNT {
        let mut simulation = Simulation::new(seed);
        simulation.settings.clear();
        simulation.options.single_partition_journal_bytes = 4096;
        simulation.options.journal_file_bytes = 100_000;
        simulation.restart_and_check_node(1).unwrap();
        simulation
            .run_actions(&[CreateTopic {
                topic_index: 0,
                partition_count: 1,
                retention_bytes: None,
            }])
            .unwrap();
        simulation.simulate_crash(CrashKind::Process).unwrap();
        simulation.options.has_replicas = true;
        simulation.start_node(1).unwrap();
        let id = simulation.get_partition_id(0);
        // The 50-byte records are written to the journal, which the shutdown unlinks. The
        // 5,000-byte records exceed `single_partition_journal_bytes`, so only their segment is
        // synced.
        replace_replica(&mut simulation, id, 50);
        assert!(simulation.node_mut().stop().unwrap());
        simulation.simulate_crash(CrashKind::Process).unwrap();
        edit_file(&simulation, &get_segment_path(0, "log"), |bytes| bytes.truncate(10));
        assert_eq!(simulation.start_node(1).unwrap().offline_partitions.len(), 1);
        replace_replica(&mut simulation, id, 5000);
        let acknowledged_batches = simulation.node_mut().read_batches(id).unwrap();
        assert_eq!(acknowledged_batches.len(), 3);

        simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
        assert!(simulation.start_node(1).unwrap().offline_partitions.is_empty(), "seed {seed}");
        become_leader(&mut simulation, id);
        assert!(
            simulation.node_mut().read_batches(id).unwrap() == acknowledged_batches,
            "seed {seed}"
        );
    }
}
