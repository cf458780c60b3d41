//! A cleanly stopped data directory with two partitions, and helpers to corrupt, read and repair
//! it.

use std::path::{Path, PathBuf};

use uringlog_io::simulated::CrashKind;
use uringlog_storage::batch::BatchHeader;

use crate::node::get_root_path;
use crate::scenario::Action::{Append, CreateTopic};
use crate::simulation::Simulation;

pub(crate) const BATCH_COUNT: usize = 20;

/// Creates two partitions and stops cleanly. Partition 0 has five segments of four batches each.
pub(crate) fn create_fixture() -> Simulation {
    create_custom_fixture(1, "100")
}

pub(crate) fn create_custom_fixture(seed: u64, index_interval_bytes: &str) -> Simulation {
    let mut simulation = Simulation::new(seed);
    simulation.settings.insert("index.interval.bytes".into(), index_interval_bytes.into());
    simulation
        .restart_and_check_node(1)
        .and_then(|()| {
            simulation.run_actions(&[CreateTopic {
                topic_index: 0,
                partition_count: 2,
                retention_bytes: None,
            }])
        })
        .unwrap();
    simulation
        .run_actions(
            &[Append { partition: 0, record_count: 1, value_bytes: 160, is_durable: true };
                BATCH_COUNT],
        )
        .unwrap();
    simulation
        .run_actions(&[Append { partition: 1, record_count: 1, value_bytes: 9, is_durable: true }])
        .unwrap();
    simulation.stop_node().unwrap();
    simulation
}

pub(crate) fn get_segment_path(base_offset: usize, extension: &str) -> PathBuf {
    get_root_path().join(format!("t0-0/{base_offset:020}.{extension}"))
}

pub(crate) fn edit_file(
    simulation: &Simulation,
    path: &Path,
    modify_bytes: impl FnOnce(&mut Vec<u8>),
) {
    let mut bytes = simulation.disk.read_contents(path).unwrap();
    modify_bytes(&mut bytes);
    simulation.disk.replace_file(path, Some(bytes));
}

pub(crate) fn snapshot_files(
    simulation: &Simulation,
    path_prefix: &str,
) -> Vec<(PathBuf, Option<Vec<u8>>)> {
    let file_paths = simulation
        .disk
        .list_files()
        .into_iter()
        .filter(|path| path.starts_with(get_root_path().join(path_prefix)));
    file_paths.map(|path| (path.clone(), simulation.disk.read_contents(&path))).collect()
}

pub(crate) fn read_base_offsets(simulation: &mut Simulation) -> Vec<i64> {
    let partition_id = simulation.get_partition_id(0);
    let (batches, _) = simulation.node_mut().read_log(partition_id).unwrap();
    batches.iter().map(|batch| BatchHeader::parse(batch).unwrap().base_offset.0).collect()
}

pub(crate) fn repair_and_verify_directory(simulation: &Simulation) {
    assert_eq!(
        simulation
            .inspect_directory()
            .unwrap()
            .repair(&mut simulation.disk.create_io(), 0)
            .unwrap(),
        []
    );
    simulation.disk.simulate_crash(CrashKind::PowerLoss);
    simulation.verify_directory().unwrap();
}
