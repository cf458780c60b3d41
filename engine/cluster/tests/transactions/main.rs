//! Runs the production coordinators, verification guards and storage on a simulated disk, in
//! virtual time. Producers with and without KIP-890, including zombie producers, run transactions
//! under power loss, over a network that loses, duplicates and delays packets.
//!
//! `URINGLOG_SEEDS=0..10000` overrides the default seed range.

mod checker;
mod network;
mod node;
mod producer;
mod scenarios;
mod simulation;

use std::ops::Range;

use self::checker::Violation;
use self::simulation::{InjectedBug, Simulation};

fn get_seeds() -> Range<u64> {
    uringlog_io::simulated::get_seed_range(0..60)
}

#[test]
fn transactions_stay_atomic_under_power_loss_and_network_faults() {
    let mut committed_count = 0;
    let mut uncommitted_count = 0;
    for seed in get_seeds() {
        let (seed_committed_count, seed_uncommitted_count) = Simulation::new(seed, None)
            .run_to_completion()
            .unwrap_or_else(|violation| panic!("seed {seed}: {violation:?}"));
        committed_count += seed_committed_count;
        uncommitted_count += seed_uncommitted_count;
    }
    println!("{committed_count} transactions committed, and {uncommitted_count} did not");
    assert!(committed_count.min(uncommitted_count) > 5 * get_seeds().count());
}

#[test]
fn transactions_stay_atomic_while_ids_are_evicted() {
    let mut evicted_request_count = 0;
    for seed in get_seeds() {
        let mut simulation = Simulation::new(seed, None);
        simulation.coordinator_config.transactions.id_count_max = 1;
        simulation
            .run_to_completion()
            .unwrap_or_else(|violation| panic!("seed {seed}: {violation:?}"));
        evicted_request_count += simulation.checker.evicted_request_count;
    }
    assert!(evicted_request_count > get_seeds().count(), "{evicted_request_count}");
}

#[test]
fn checker_detects_each_injected_bug() {
    type ViolationPredicate = fn(&Violation) -> bool;
    let cases: [(InjectedBug, ViolationPredicate); 5] = [
        (InjectedBug::IncompleteAbortList, |violation| {
            matches!(violation, Violation::AbortedRead(_))
        }),
        (InjectedBug::DroppedRecords, |violation| matches!(violation, Violation::PartialCommit(_))),
        (InjectedBug::UnsyncedCoordinatorRecords, |violation| {
            matches!(violation, Violation::LostCommit(_))
        }),
        (InjectedBug::DroppedMarkers, |violation| {
            matches!(violation, Violation::StalledLastStableOffset(_))
        }),
        (InjectedBug::NoVerification, |violation| matches!(violation, Violation::AbortedRead(_))),
    ];
    for (injected_bug, is_expected) in cases {
        // With some seeds a producer panics before the checker detects `injected_bug`.
        let mut violations = (0..2000).filter_map(|seed| {
            std::panic::catch_unwind(|| {
                Simulation::new(seed, Some(injected_bug)).run_to_completion().err()
            })
            .ok()?
        });
        assert!(
            violations.any(|violation| is_expected(&violation)),
            "the checker did not detect {injected_bug:?} with any seed"
        );
    }
}
