//! Runs the production controller, replica manager and storage on simulated disks, in virtual time.
//! Messages are lost and delayed. Nodes are partitioned, paused, killed, wiped and restored from
//! backups, and all nodes may lose power at once. An in-memory metadata log replaces Raft: a batch
//! commits after a delay, and each node applies it independently.
//!
//! `URINGLOG_SEEDS=0..10000` overrides the default seed range.

mod backup;
mod checker;
mod clients;
mod connections;
mod controller;
mod fault_injection;
mod injected_bugs;
#[path = "../transactions/network.rs"]
mod network;
mod node;
mod reader;
mod simulation;

use std::ops::Range;

use checker::InvariantViolation;
use injected_bugs::InjectedBug;
use simulation::{RunStatistics, Simulation};

fn get_seeds() -> Range<u64> {
    uringlog_io::simulated::get_seed_range(0..100)
}

#[test]
fn replicas_lose_no_records_under_network_partitions_crashes_and_power_loss() {
    let run_seed = |seed| {
        Simulation::new(seed, None)
            .run_to_completion()
            .unwrap_or_else(|violation| panic!("seed {seed}: {violation:?}"))
    };
    let run_statistics = Vec::from_iter(get_seeds().map(run_seed));
    let sum_counts = |get_count: fn(&RunStatistics) -> usize| {
        run_statistics.iter().map(get_count).sum::<usize>()
    };
    let total_statistics = RunStatistics {
        acknowledged_record_count: sum_counts(|statistics| statistics.acknowledged_record_count),
        epoch_count: sum_counts(|statistics| statistics.epoch_count),
        restore_count: sum_counts(|statistics| statistics.restore_count),
        log_reset_count: sum_counts(|statistics| statistics.log_reset_count),
    };
    println!("{total_statistics:?}");
    assert!(
        total_statistics.acknowledged_record_count > 50 * run_statistics.len()
            && total_statistics.epoch_count > 10 * run_statistics.len()
    );
    assert!(
        total_statistics.restore_count >= run_statistics.len() / 20
            && total_statistics.log_reset_count >= run_statistics.len() / 20
    );
}

fn assert_bug_detected(injected_bug: InjectedBug, is_expected: fn(&InvariantViolation) -> bool) {
    let is_detected = |seed: &u64| {
        Simulation::new(*seed, Some(injected_bug))
            .run_to_completion()
            .is_err_and(|violation| is_expected(&violation))
    };
    let seed = (0..3000)
        .find(is_detected)
        .unwrap_or_else(|| panic!("the checker did not detect {injected_bug:?} with any seed"));
    println!("seed {seed} detects {injected_bug:?}");
}

#[test]
fn checker_detects_unsynced_followers() {
    assert_bug_detected(InjectedBug::UnsyncedFollowers, |violation| {
        matches!(violation, InvariantViolation::LostRecord(..))
    });
}

#[test]
fn checker_detects_unclean_elections() {
    assert_bug_detected(InjectedBug::UncleanElections, |violation| {
        matches!(violation, InvariantViolation::ConflictingRecords(..))
    });
}

#[test]
fn checker_detects_missing_truncation() {
    assert_bug_detected(InjectedBug::NoTruncation, |violation| {
        matches!(violation, InvariantViolation::ReplicaDivergence(..))
    });
}

#[test]
fn checker_detects_missed_tombstone() {
    assert_bug_detected(InjectedBug::IgnoredCompaction, |violation| {
        matches!(violation, InvariantViolation::ReplicaDivergence(..))
    });
}

#[test]
fn checker_detects_missed_abort_marker() {
    assert_bug_detected(InjectedBug::IgnoredCompaction, |violation| {
        matches!(violation, InvariantViolation::AbortedRead(..))
    });
}

#[test]
fn checker_detects_election_of_restored_replica() {
    assert_bug_detected(InjectedBug::UnverifiedDirectories, |violation| {
        matches!(violation, InvariantViolation::LostRecord(..))
    });
}
