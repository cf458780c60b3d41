//! Corrupts a three-partition data directory as specified by the fuzz input, and then runs a
//! workload on the directory. The recovery fuzz target also compiles this module.

use std::time::Duration;

use uringlog_io::simulated::CrashKind;
use uringlog_storage::raw::{OffsetQuery, PartitionId, ShardRequest};
use uringlog_storage::{Ack, Offset};

use crate::scenario::Action::*;
use crate::simulation::{Simulation, validate_batch};

/// Applies a 6-byte `mutation`: the file index, the mutation kind, a 2-byte position, a value and a
/// length.
fn apply_mutation(simulation: &Simulation, mutation: &[u8]) {
    let file_paths = simulation.disk.list_files();
    let path = &file_paths[mutation[0] as usize % file_paths.len()];
    let mut bytes = simulation.disk.read_contents(path).unwrap();
    let position = usize::from(u16::from_be_bytes([mutation[2], mutation[3]])) % (bytes.len() + 1);
    match mutation[1] % 8 {
        0 if file_paths.len() > 1 => return simulation.disk.replace_file(path, None),
        1 => bytes.truncate(position),
        2 => drop(bytes.splice(position..position, vec![mutation[4]; mutation[5] as usize % 12])),
        3 => {
            bytes = simulation
                .disk
                .read_contents(&file_paths[mutation[4] as usize % file_paths.len()])
                .unwrap()
        }
        _ => bytes
            .iter_mut()
            .skip(position)
            .take(1 + mutation[5] as usize % 4)
            .for_each(|byte| *byte = mutation[4]),
    }
    // Recomputes a checkpoint's checksum, so that the mutated bytes pass checksum validation.
    if mutation[1] >= 128 && bytes.starts_with(b"ULCK") && bytes.len() > 8 {
        bytes.truncate(bytes.len() - 4);
        bytes.extend(crc32c::crc32c(&bytes).to_be_bytes());
    }
    simulation.disk.replace_file(path, Some(bytes));
}

fn run_workload(simulation: &mut Simulation, partition_ids: &[PartitionId], batch: &[u8]) {
    let Ok(node) = simulation.start_node(1) else { return };
    for &id in partition_ids {
        for offset in 0..12 {
            drop(node.read_records(id, Offset(offset), 100));
        }
        for query in [
            OffsetQuery::Timestamp(0),
            OffsetQuery::Timestamp(node.now.unix_ms),
            OffsetQuery::MaxTimestamp,
        ] {
            drop(node.find_offset(id, query));
        }
        drop(node.call_shard(
            id,
            ShardRequest::Append { batch: validate_batch(batch), ack: Ack::Durable },
        ));
    }
    node.run_for_duration(Duration::from_secs(10)).and_then(|()| node.stop()).unwrap();
    simulation.simulate_crash(CrashKind::Process).unwrap();
}

pub(crate) fn run_fuzz_input(input: &[u8]) {
    let [repair_selector, mutations @ ..] = input else { return };
    let append_action =
        Append { partition: 0, record_count: 2, value_bytes: 150, is_durable: true };
    let create_action = CreateTopic { topic_index: 0, partition_count: 3, retention_bytes: None };
    let mut simulation = Simulation::from_actions(
        1,
        &[
            create_action,
            append_action,
            append_action,
            append_action,
            AppendToAllPartitions,
            RunUntilIdle,
            AdvanceClock(6000),
            RunUntilIdle,
            append_action,
            AppendToAllPartitions,
            AppendToAllPartitions,
            RunUntilIdle,
        ],
    );
    let partition_ids = [0, 1, 2].map(|index| simulation.get_partition_id(index));
    let batch = simulation.logs[&simulation.get_partition_id(0)].batches[0].bytes.clone();
    simulation.simulate_crash(CrashKind::Process).unwrap();
    let (mutations, _) = mutations.as_chunks::<6>();
    mutations.iter().take(8).for_each(|mutation| apply_mutation(&simulation, mutation));
    if repair_selector % 2 == 1
        && let Ok(inspection) = simulation.inspect_directory()
        && inspection
            .repair(&mut simulation.disk.create_io(), 0)
            .is_ok_and(|failures| failures.is_empty())
    {
        simulation.verify_directory().unwrap();
    }
    run_workload(&mut simulation, &partition_ids, &batch);
}
