//! The number of open files does not grow with the number of segments that a partition rolls.

use uringlog_io::simulated::{CrashKind, FaultConfig};
use uringlog_storage::Ack;

use crate::scenario::Action::{CreateTopic, RunUntilIdle};
use crate::simulation::Simulation;

#[test]
fn backfill_rolls_more_segments_than_the_open_file_limit_without_a_failed_write() {
    const SEGMENT_COUNT: usize = 300;
    for ack in [Ack::Written, Ack::Durable] {
        let mut simulation = Simulation::from_actions(
            1,
            &[CreateTopic { topic_index: 0, partition_count: 1, retention_bytes: None }],
        );
        simulation
            .disk
            .set_faults(FaultConfig { open_files_max: Some(40), ..FaultConfig::default() });
        let partition_id = simulation.get_partition_id(0);
        for _ in 0..SEGMENT_COUNT {
            assert_eq!(simulation.append_batch(partition_id, 1, 800, ack), None);
        }
        simulation.node_mut().run_until_idle().unwrap();
        let responses = simulation.node_mut().responses.values();
        assert_eq!(responses.filter(|response| response.is_ok()).count(), SEGMENT_COUNT, "{ack:?}");
        simulation.run_actions(&[RunUntilIdle]).unwrap();
        simulation
            .simulate_crash(CrashKind::Process)
            .and_then(|()| simulation.restart_and_check_node(1))
            .unwrap();
    }
}
