//! Property tests of the storage engine against `LogModel`, on a disk without faults. Proptest
//! shrinks a failing case to a minimal list of actions.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::scenario::Action;
use crate::simulation::Simulation;

fn build_actions_strategy() -> impl Strategy<Value = Vec<Action>> {
    let action_strategy = any::<u64>()
        .no_shrink()
        .prop_map(|seed| Action::generate_random(&mut fastrand::Rng::with_seed(seed)));
    prop::collection::vec(action_strategy, 0..200)
}

/// For each `(actions, core_count)` pair in `runs`, applies `actions`, shuts down cleanly, and
/// restarts with `core_count` shards.
fn check_runs(runs: Vec<(Vec<Action>, u64)>) -> Result<(), TestCaseError> {
    let create_action =
        Action::CreateTopic { topic_index: 0, partition_count: 2, retention_bytes: None };
    let mut simulation = Simulation::from_actions(0, &[create_action]);
    for (actions, core_count) in runs {
        simulation.run_actions(&actions)?;
        simulation.run_actions(&[Action::RunUntilIdle])?;
        prop_assert!(simulation.has_no_pending_requests());
        simulation.stop_node()?;
        prop_assert!(simulation.logs.values().all(|log| log.durable_offset == log.end_offset()));
        prop_assert_eq!(simulation.inspect_directory()?.iter_findings().count(), 0);
        simulation.restart_and_check_node(core_count)?;
    }
    Ok(())
}

proptest! {
    #![proptest_config(Config {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn reads_and_lookups_agree_with_the_model_across_clean_restarts(
        runs in prop::collection::vec((build_actions_strategy(), 1..4_u64), 1..4),
    ) {
        check_runs(runs)?;
    }
}
