//! Tests of replicas that rejoin with a log that lags or diverges from the leader's log, after a
//! restart or a restore from backup.

use std::fs;
use std::process::Command;
use std::time::Duration;

use uringlog_wire::Client;

use crate::support::*;
use crate::test_cluster::TestCluster;

/// Copies `relative_path` to `backup` while `node` is suspended, to simulate a file system snapshot.
fn create_backup(cluster: &TestCluster, node: usize, relative_path: &str) {
    let process = cluster.processes[node].as_ref().unwrap();
    process.send_signal(Signal::SIGSTOP);
    // `cp` is retried, because a rename that completes after SIGSTOP can make it fail.
    wait_until!({
        let _ = fs::remove_dir_all(cluster.path().join("backup"));
        Command::new("cp")
            .args(["-a", relative_path, "backup"])
            .current_dir(cluster.path())
            .status()
            .unwrap()
            .success()
    });
    process.send_signal(Signal::SIGCONT);
}

fn restore_backup(cluster: &TestCluster, relative_path: &str) {
    fs::remove_dir_all(cluster.path().join(relative_path)).unwrap();
    fs::rename(cluster.path().join("backup"), cluster.path().join(relative_path)).unwrap();
}

/// Writes one record to each of the three partitions of `t`, and returns the values.
fn produce_to_each_partition(cluster: &TestCluster, value_prefix: &str) -> [String; 3] {
    [0, 1, 2].map(|partition| {
        let value = format!("{value_prefix} {partition}");
        cluster.run_client(
            &format!("produce --topic t --partition {partition}"),
            &format!("{value}\n"),
        );
        value
    })
}

#[test]
fn restored_directory_loses_no_acknowledged_record_after_all_nodes_are_killed() {
    let mut cluster = TestCluster::start_three_nodes("");
    cluster.run_client("topics create --topic t --partitions 3", "");
    let early_values = produce_to_each_partition(&cluster, "early");
    create_backup(&cluster, 3, "3");
    cluster.wait_for_isr("t", 3);
    let late_values = produce_to_each_partition(&cluster, "late");
    (1..=3).for_each(|node| cluster.stop_node(node, Signal::SIGKILL));
    restore_backup(&cluster, "3");
    (1..=3).for_each(|node| cluster.start_node(node));
    cluster.wait_for_isr("t", 3);
    assert_eq!(cluster.consume_values("t"), [early_values, late_values].concat());
}

#[test]
fn follower_keeps_committed_records_that_a_restored_leader_lacks() {
    let mut cluster = TestCluster::start_three_nodes("");
    cluster.run_client("produce --topic t", "early\n");
    let leader = cluster.get_leader("t");
    let partition_path = format!("{leader}/t-0");
    create_backup(&cluster, leader, &partition_path);
    cluster.run_client("produce --topic t", "late\n");
    cluster.run_client(
        "produce --topic t",
        "tells the followers that the previous record is committed\n",
    );
    // `leader` stops last with a clean shutdown, so the controller assumes that its log is complete
    // and re-elects it.
    let followers = Vec::from_iter((1..=3).filter(|node| *node != leader));
    followers.iter().for_each(|node| cluster.stop_node(*node, Signal::SIGTERM));
    cluster.stop_node(leader, Signal::SIGTERM);
    restore_backup(&cluster, &partition_path);
    (1..=3).for_each(|node| cluster.start_node(node));
    cluster.wait_for_isr("t", 3);
    assert_eq!(cluster.consume_values("t")[..2], ["early", "late"]);
}

/// Returns a stopped cluster in which only node 2 has the metadata of the topic `late`. Node 3
/// stops before the topic is created, and node 1 is restored from an earlier backup.
fn create_cluster_with_stale_voters(flags: &str) -> TestCluster {
    let mut cluster = TestCluster::start_three_nodes(flags);
    cluster.run_client("topics create --topic early", "");
    cluster.stop_node(3, Signal::SIGTERM);
    create_backup(&cluster, 1, "1");
    cluster.run_client("topics create --topic late --partitions 1 --replication-factor 2", "");
    cluster.run_client("produce --topic late", "value\n");
    (1..=2).for_each(|node| cluster.stop_node(node, Signal::SIGKILL));
    restore_backup(&cluster, "1");
    cluster
}

#[test]
fn restored_voter_waits_for_the_voter_with_the_current_metadata() {
    let mut cluster = create_cluster_with_stale_voters("--set broker.session.timeout.ms=60s");
    [1, 3].into_iter().for_each(|node| cluster.start_node(node));
    let address = cluster.get_address(1).parse().unwrap();
    assert!(Client::connect(&address, "test", Duration::from_secs(4)).is_err());
    cluster.start_node(2);
    cluster.wait_for_isr("late", 2);
    assert_eq!(cluster.consume_values("late"), ["value"]);
}

#[test]
fn voter_exits_with_its_data_when_the_controller_lacks_committed_metadata() {
    let mut cluster = create_cluster_with_stale_voters("");
    [1, 3].into_iter().for_each(|node| cluster.start_node(node));
    // The controller sends Raft log entries if `change_count` is 1, and a snapshot if it is 300.
    for change_count in [1, 300] {
        for index in 0..change_count {
            cluster.run_client(
                &format!("topics alter --topic early --config retention.ms={}", 100_000 + index),
                "",
            );
        }
        let (exit_code, output) = run_cli(cluster.path(), &cluster.build_serve_arguments(2), "");
        assert!(exit_code == 1 && output.contains("started on outdated directories"), "{output}");
        assert_eq!(cluster.dump_values(2, "late"), ["value"]);
    }
}

#[test]
fn restarted_follower_deletes_key_whose_tombstone_has_expired() {
    let mut cluster = TestCluster::start_three_nodes(
        "--set replica.lag.time.max.ms=1s --set log.retention.check.interval.ms=100",
    );
    let settings = [
        "cleanup.policy=compact",
        "delete.retention.ms=1",
        "segment.ms=100",
        "min.cleanable.dirty.ratio=0",
    ];
    cluster.run_client(
        &format!("topics create --topic t --config {}", settings.join(" --config ")),
        "",
    );
    let produce_command = "produce --topic t --property parse.key=true --property null.marker=NULL";
    cluster.run_client(produce_command, "deleted\tstale\n");
    let leader = cluster.get_leader("t");
    let follower = leader % 3 + 1;
    cluster.stop_node(follower, Signal::SIGTERM);
    cluster.run_client(produce_command, "deleted\tNULL\n");
    wait_until!({
        cluster.run_client(produce_command, "kept\tcurrent\n");
        std::thread::sleep(Duration::from_millis(200));
        !run_cli(cluster.path(), &format!("dump --records {leader}/t-0"), "").1.contains("deleted")
    });
    // With `delete.retention.ms=1h`, the tombstone's expiry can no longer be inferred from the
    // leader's timestamps.
    cluster.run_client("configs alter --topic t --add-config delete.retention.ms=1h", "");
    cluster.start_node(follower);
    cluster.wait_for_isr("t", 3);
    let values = cluster.dump_values(follower, "t");
    assert!(values.contains(&"current".into()) && !values.contains(&"stale".into()), "{values:?}");
}
