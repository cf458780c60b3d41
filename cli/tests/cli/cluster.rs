//! Cluster tests: failover, replica repair, adding nodes, and rejection of misconfigured nodes.

use std::fs;
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use uringlog_storage::batch::BatchProducer;
use uringlog_storage::raw::ProducerId;
use uringlog_wire::ResponseError;
use uringlog_wire::messages::AlterPartitionReassignmentsRequest;
use uringlog_wire::messages::alter_partition_reassignments_request::{
    ReassignablePartition, ReassignableTopic,
};

use crate::support::*;
use crate::test_cluster::TestCluster;

fn get_other_nodes(node: usize) -> [usize; 2] {
    [node % 3 + 1, (node + 1) % 3 + 1]
}

fn list_quarantined_directories(cluster: &TestCluster, node: usize) -> Vec<PathBuf> {
    let entry_paths = fs::read_dir(cluster.path().join(node.to_string()))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    entry_paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "damaged"))
        .collect()
}

/// Flips the lowest bit of the byte at `position`, and returns the new file contents.
fn flip_bit(path: &Path, position: usize) -> Vec<u8> {
    let mut bytes = fs::read(path).unwrap();
    bytes[position] ^= 1;
    fs::write(path, &bytes).unwrap();
    bytes
}

fn reassign_partition(cluster: &TestCluster, topic: &'static str, replicas: &[i32]) {
    let partition = ReassignablePartition::default()
        .with_replicas(Some(replicas.iter().map(|node| (*node).into()).collect()));
    let topics = vec![
        ReassignableTopic::default()
            .with_name(uringlog_wire::protocol::StrBytes::from(topic).into())
            .with_partitions(vec![partition]),
    ];
    let response = cluster
        .connect_client(1)
        .call(&AlterPartitionReassignmentsRequest::default().with_topics(topics))
        .unwrap();
    assert_eq!(response.responses[0].partitions[0].error_code, 0);
    wait_until!(cluster.fetch_partitions(topic)[0].replica_nodes == replicas);
}

#[test]
fn three_nodes_default_to_three_replicas_and_enforce_min_isr() {
    let mut cluster = TestCluster::start_three_nodes("--set replica.lag.time.max.ms=1s");
    cluster.run_client("produce --topic t", "a\n");
    cluster.run_client("consume --topic t --group g --from-beginning --until-end", "");
    let partitions =
        [cluster.fetch_partitions("t"), cluster.fetch_partitions("__consumer_offsets")].concat();
    assert!(partitions.iter().all(|partition| partition.replica_nodes.len() == 3));
    let (exit_code, message) = run_cli(
        cluster.path(),
        &format!(
            "topics create --topic u --replication-factor 4 --bootstrap-server {}",
            cluster.get_address(2)
        ),
        "",
    );
    let expected_message = "replication factor 4 exceeds the number of registered nodes, 3";
    assert!(exit_code == 1 && message.contains(expected_message), "{message}");

    let leader = cluster.get_leader("t");
    assert_eq!(
        cluster.produce(get_other_nodes(leader)[0], "t", -1, "x"),
        Err(ResponseError::NotLeaderOrFollower)
    );
    get_other_nodes(leader).into_iter().for_each(|node| cluster.stop_node(node, Signal::SIGKILL));
    assert!(matches!(
        cluster.produce(leader, "t", -1, "unknown"),
        Err(ResponseError::NotEnoughReplicasAfterAppend | ResponseError::NotEnoughReplicas)
    ));
    assert_eq!(cluster.produce(leader, "t", -1, "rejected"), Err(ResponseError::NotEnoughReplicas));
    assert!(cluster.produce(leader, "t", 1, "uncommitted").is_ok());
    assert_eq!(cluster.consume_values("t"), ["a"]);
}

#[test]
fn out_of_order_batch_gets_retriable_error_before_sequence_check() {
    let cluster = TestCluster::start_three_nodes("");
    cluster.run_client("topics create --topic t", "");
    let send_batch = |producer_id, first_sequence| {
        let producer =
            BatchProducer { id: ProducerId(producer_id), epoch: 0, base_sequence: first_sequence };
        cluster.produce_batch(Some(producer), cluster.get_leader("t"), "t", -1, "v")
    };
    let retriable_error = Err(ResponseError::NotLeaderOrFollower);
    assert_eq!(
        [send_batch(1, 1), send_batch(1, 0), send_batch(1, 1)],
        [retriable_error, Ok(0), Ok(1)]
    );
    assert_eq!(
        [send_batch(1, 3), send_batch(1, 2), send_batch(1, 3)],
        [retriable_error, Ok(2), Ok(3)]
    );
    assert_eq!(
        [send_batch(1, 9), send_batch(1, 9)],
        [retriable_error, Err(ResponseError::OutOfOrderSequenceNumber)]
    );
    assert_eq!([send_batch(2, 9), send_batch(2, 9)], [retriable_error, Ok(4)]);
}

#[test]
fn rolling_restart_preserves_records_offsets_and_preferred_leaders() {
    let mut cluster =
        TestCluster::start_three_nodes("--set leader.imbalance.check.interval.seconds=1");
    cluster.run_client("topics create --topic t --partitions 3", "");
    for (node, signal) in [(1, Signal::SIGKILL), (2, Signal::SIGTERM), (3, Signal::SIGKILL)] {
        cluster.run_client("produce --topic t", &format!("before {node}\n"));
        cluster.stop_node(node, signal);
        cluster.wait_for_isr("t", 2);
        assert_eq!(
            cluster.run_client("consume --topic t --group g --from-beginning --until-end", ""),
            format!("before {node}\n")
        );
        cluster.start_node(node);
        cluster.wait_for_isr("t", 3);
        cluster.wait_for_isr("__consumer_offsets", 3);
    }
    wait_until!({
        cluster
            .fetch_partitions("t")
            .iter()
            .all(|partition| partition.leader_id == partition.replica_nodes[0])
    });
    (1..=3).for_each(|node| cluster.stop_node(node, Signal::SIGKILL));
    (1..=3).for_each(|node| cluster.start_node(node));
    cluster.wait_for_isr("t", 3);
    assert_eq!(cluster.consume_values("t"), ["before 1", "before 2", "before 3"]);
}

#[test]
fn restarted_leader_truncates_unreplicated_records() {
    let mut cluster = TestCluster::start_three_nodes("");
    cluster.run_client("produce --topic t", "kept\n");
    let leader = cluster.get_leader("t");
    get_other_nodes(leader).into_iter().for_each(|node| cluster.stop_node(node, Signal::SIGKILL));
    assert_eq!(cluster.produce(leader, "t", 1, "unreplicated"), Ok(1));
    cluster.stop_node(leader, Signal::SIGKILL);
    get_other_nodes(leader).into_iter().for_each(|node| cluster.start_node(node));
    wait_until!(get_other_nodes(leader).contains(&cluster.get_leader("t")));
    cluster.run_client("produce --topic t", "new\n");
    cluster.start_node(leader);
    wait_until!(cluster.dump_values(leader, "t") == ["kept", "new"]);
}

#[test]
fn each_node_is_rebuilt_after_disk_wipe_or_corruption() {
    let mut cluster = TestCluster::start_three_nodes("");
    cluster.run_client("produce --topic t", "one\ntwo\n");
    // Creating 130 topics compacts the Raft log, so a wiped voter must install a snapshot.
    (0..130).for_each(|index| {
        _ = cluster
            .run_client(&format!("topics create --topic more-{index} --replication-factor 1"), "")
    });
    for node in 1..=3 {
        cluster.stop_node(node, Signal::SIGTERM);
        fs::remove_dir_all(cluster.path().join(node.to_string())).unwrap();
        cluster.start_node(node);
        wait_until!(cluster.dump_values(node, "t") == ["one", "two"]);
        cluster.wait_for_isr("t", 3);
    }
    for (node, is_truncated) in [(1, true), (2, false)] {
        cluster.stop_node(node, Signal::SIGTERM);
        let segment_path = cluster.path().join(format!("{node}/t-0/{:020}.log", 0));
        let original_bytes = fs::read(&segment_path).unwrap();
        let mut bytes = fs::read(&segment_path).unwrap();
        if is_truncated {
            bytes.truncate(20)
        } else {
            bytes[65] ^= 1
        }
        fs::write(&segment_path, bytes).unwrap();
        let (exit_code, message) = run_cli(cluster.path(), &format!("repair --yes {node}"), "");
        assert!(exit_code == 1 && message.contains("--only-copy"), "{message}");
        cluster.start_node(node);
        wait_until!(fs::read(&segment_path).is_ok_and(|bytes| bytes == original_bytes));
        cluster.wait_for_isr("t", 3);
        wait_until!(list_quarantined_directories(&cluster, node).is_empty());
    }
    assert_eq!(cluster.fetch_metadata().topics.len(), 131);
}

#[test]
fn standalone_directory_migrates_to_four_node_cluster() {
    let mut cluster = TestCluster::new("");
    let (standalone_broker, address) = ChildProcess::start_broker(cluster.path(), "--data-dir 2");
    for (arguments, input) in [
        ("produce --topic t", "old\n"),
        ("consume --topic t --group g --from-beginning --until-end", ""),
    ] {
        assert_eq!(
            run_cli(cluster.path(), &format!("{arguments} --bootstrap-server {address}"), input).0,
            0
        );
    }
    standalone_broker.signal_and_wait(Signal::SIGKILL);
    (1..=4).for_each(|node| cluster.start_node(node));
    cluster.wait_for_isr("__consumer_offsets", 3);
    wait_until!(cluster.fetch_metadata().brokers.len() == 4);
    reassign_partition(&cluster, "t", &[4, 1, 3]);
    wait_until!(!cluster.path().join("2/t-0").exists());
    cluster.stop_node(2, Signal::SIGTERM);
    cluster.run_client("produce --topic t", "new\n");
    assert_eq!(
        cluster.run_client("consume --topic t --group g --from-beginning --until-end", ""),
        "new\n"
    );
    assert_eq!(cluster.dump_values(4, "t"), ["old", "new"]);
    let (exit_code, message) =
        run_cli(cluster.path(), "serve --listen 127.0.0.1:0 --data-dir 2", "");
    assert!(exit_code == 1 && message.contains("belongs to a node of a cluster"), "{message}");
}

#[test]
fn misconfigured_nodes_are_rejected_without_data_loss() {
    let mut cluster = TestCluster::new("--set cluster.secret.file=secret");
    fs::write(cluster.path().join("secret"), "\u{feff}sixteen characters\r\n").unwrap();
    fs::write(cluster.path().join("other"), "some other sixteen").unwrap();
    fs::write(cluster.path().join("short"), "short").unwrap();
    (1..=3).for_each(|node| cluster.start_node(node));
    cluster.run_client("produce --topic t", "ours\n");
    cluster.stop_node(3, Signal::SIGTERM);
    let (standalone_broker, address) =
        ChildProcess::start_broker(cluster.path(), "--data-dir foreign");
    run_cli(cluster.path(), &format!("produce --topic t --bootstrap-server {address}"), "theirs\n");
    standalone_broker.signal_and_wait(Signal::SIGTERM);
    let base_arguments = cluster.build_serve_arguments(3);
    for (command, expected_message) in [
        (base_arguments.replace("--data-dir 3", "--data-dir foreign"), "belongs to cluster"),
        (base_arguments.replace("=secret", "=other"), "different secrets"),
        (base_arguments.replace("=secret", "=short"), "at least 16 characters"),
        (base_arguments.replace("--node-id 3", "--node-id 4"), "is the directory of node 3"),
        (
            base_arguments.replace("cluster.secret.file=secret", "cluster.listener=0.0.0.0:0"),
            "must authenticate each other",
        ),
        (base_arguments.replace("--voters 1@", "--voters 1:"), "ID@HOST:PORT"),
        (base_arguments.replace("--voters 1@", "--voters 7@"), "whose voters are 1, 2, 3"),
        ("serve --set default.replication.factor=3".into(), "one node holds one replica"),
    ] {
        let (exit_code, message) = run_cli(cluster.path(), &command, "");
        assert!(exit_code == 1 && message.contains(expected_message), "{command}: {message}");
    }
    let (_standalone_broker, address) =
        ChildProcess::start_broker(cluster.path(), "--data-dir foreign");
    assert_eq!(
        run_cli(
            cluster.path(),
            &format!("consume --topic t --from-beginning --until-end --bootstrap-server {address}"),
            ""
        )
        .1,
        "theirs\n"
    );
    cluster.start_node(3);
    cluster.wait_for_isr("t", 3);
}

#[test]
fn deleted_records_and_topics_are_removed_from_every_replica() {
    let cluster = TestCluster::start_three_nodes("");
    cluster.run_client("produce --topic t", "first\n");
    cluster.run_client("topics delete --topic t", "");
    cluster.run_client("produce --topic t", "second\n");
    (1..=3).for_each(|node| assert_eq!(cluster.dump_values(node, "t"), ["second"]));
    cluster.run_client("configs alter --topic t --add-config retention.ms=1", "");
    (1..=3).for_each(|node| wait_until!(cluster.dump_values(node, "t").is_empty()));
}

#[test]
fn harness_starts_three_nodes_and_kills_one_under_load() {
    let directory = tempfile::tempdir().unwrap();
    let suite_command = "suite failover --data-dir . --out out --warmup 0s --duration 3s --with kill-at=200ms --with restart-at=2s";
    let (exit_code, output) = run_cli(directory.path(), suite_command, "");
    assert!(
        exit_code == 0 && output.contains("max ack latency") && output.contains(" 0 lost"),
        "{output}"
    );
    let results_json: serde_json::Value =
        serde_json::from_slice(&fs::read(directory.path().join("out/result.json")).unwrap())
            .unwrap();
    assert!(results_json["cells"][0]["runs"][0]["retried_batches"].as_u64() > Some(0));
}

#[test]
fn corrupt_replica_is_retained_while_leader_is_also_corrupt() {
    let mut cluster = TestCluster::start_three_nodes("--set min.insync.replicas=1");
    cluster.run_client("topics create --topic t --partitions 1 --replication-factor 2", "");
    let replicas = cluster.fetch_partitions("t")[0].replica_nodes.clone();
    let [leader, follower] = [0, 1].map(|index| replicas[index].0 as usize);
    cluster.wait_for_isr("t", 2);
    ["one\n", "two\n"].iter().for_each(|line| _ = cluster.run_client("produce --topic t", line));
    cluster.stop_node(follower, Signal::SIGTERM);
    let segment_name = format!("{:020}.log", 0);
    let get_segment_path =
        |node: usize| cluster.path().join(format!("{node}/t-0")).join(&segment_name);
    let corrupt_position = fs::read(get_segment_path(follower)).unwrap().len() - 2;
    let corrupt_bytes = flip_bit(&get_segment_path(follower), corrupt_position);
    flip_bit(&get_segment_path(leader), 65);
    cluster.start_node(follower);
    let consume_command = format!(
        "consume --topic t --from-beginning --until-end --bootstrap-server {}",
        cluster.get_address(leader)
    );
    wait_until!(!list_quarantined_directories(&cluster, follower).is_empty());
    wait_until!({
        run_cli(cluster.path(), &consume_command, "").1.to_lowercase().contains("corrupt")
    });
    // The leader is the only complete replica, so it stays online despite its corrupt batch.
    assert_eq!(cluster.produce(leader, "t", -1, "three"), Ok(2));
    assert_eq!(
        fs::read(list_quarantined_directories(&cluster, follower)[0].join(segment_name)).unwrap(),
        corrupt_bytes
    );
}

#[test]
fn leader_with_corrupt_batch_fails_over_and_is_re_replicated() {
    let mut cluster = TestCluster::start_three_nodes("");
    cluster.run_client("topics create --topic t --partitions 1 --replication-factor 3", "");
    cluster.wait_for_isr("t", 3);
    cluster.run_client("produce --topic t", "one\n");
    // After a restart no record is assumed to be cached, so fetches verify checksums.
    for node in 1..=3 {
        cluster.stop_node(node, Signal::SIGTERM);
        cluster.start_node(node);
        cluster.wait_for_isr("t", 3);
    }
    let segment = cluster.path().join(format!("{}/t-0/{:020}.log", cluster.get_leader("t"), 0));
    let original_bytes = fs::read(&segment).unwrap();
    flip_bit(&segment, original_bytes.len() - 2);
    assert_eq!(cluster.consume_values("t"), ["one"]);
    wait_until!(fs::read(&segment).is_ok_and(|bytes| bytes == original_bytes));
    cluster.wait_for_isr("t", 3);
}

#[test]
fn sole_replica_with_corrupt_batch_serves_writes_and_valid_records() {
    let mut cluster = TestCluster::start_three_nodes("");
    cluster.run_client("topics create --topic t --partitions 1 --replication-factor 1", "");
    ["one\n", "two\n"].iter().for_each(|line| _ = cluster.run_client("produce --topic t", line));
    let node = cluster.get_leader("t");
    cluster.stop_node(node, Signal::SIGTERM);
    flip_bit(&cluster.path().join(format!("{node}/t-0/{:020}.log", 0)), 10);
    cluster.start_node(node);
    cluster.run_client("produce --topic t", "three\n");
    let consume_command = "consume --topic t --partition 0 --until-end --offset";
    let arguments = format!("{consume_command} 0 --bootstrap-server {}", cluster.get_address(node));
    let (exit_code, output) = run_cli(cluster.path(), &arguments, "");
    assert!(exit_code == 1 && output.to_lowercase().contains("corrupt"), "{output}");
    assert_eq!(cluster.run_client(&format!("{consume_command} 1"), ""), "two\nthree\n");
}

#[test]
fn sole_replica_with_corrupt_metadata_is_not_modified() {
    let mut cluster = TestCluster::start_three_nodes("");
    cluster.run_client("topics create --topic t --partitions 1 --replication-factor 1", "");
    cluster.run_client("produce --topic t", "one\n");
    let node = cluster.get_leader("t");
    cluster.stop_node(node, Signal::SIGTERM);
    let directory = cluster.path().join(format!("{node}/t-0"));
    ["replica", "checkpoint"]
        .iter()
        .for_each(|file_name| _ = flip_bit(&directory.join(file_name), 20));
    let segment = directory.join(format!("{:020}.log", 0));
    let original_bytes = fs::read(&segment).unwrap();
    cluster.start_node(node);
    cluster.wait_for_isr("t", 1);
    cluster.run_client("topics create --topic later", "");
    assert_eq!(fs::read(&segment).unwrap(), original_bytes);
}

#[test]
fn node_exits_when_another_process_registers_its_id() {
    let mut cluster = TestCluster::start_three_nodes("");
    cluster.start_node(4);
    let get_port = || {
        cluster
            .fetch_metadata()
            .brokers
            .iter()
            .find(|node| node.node_id.0 == 4)
            .map(|node| node.port)
    };
    wait_until!(get_port() == Some(19004));
    // `connect_client` returns only after node 4 has applied its own registration.
    cluster.connect_client(4);
    let _duplicate_node = ChildProcess::start(
        cluster.path(),
        &cluster.build_serve_arguments(5).replace("--node-id 5", "--node-id 4"),
    );
    cluster.processes[4].as_ref().unwrap().send_signal(Signal::SIGSTOP);
    wait_until!(get_port() == Some(19005));
    let output = cluster.processes[4].take().unwrap().signal_and_wait(Signal::SIGCONT);
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn node_recovers_from_file_descriptor_exhaustion() {
    let mut cluster = TestCluster::new("");
    (1..=2).for_each(|node| cluster.start_node(node));
    let mut ulimit_command = Command::new("sh");
    ulimit_command
        .args(["-c", "ulimit -n 256 && exec \"$0\" \"$@\"", env!("CARGO_BIN_EXE_uringlog")])
        .args(cluster.build_serve_arguments(3).split(' '))
        .arg("--temporary");
    let mut fd_limited_node =
        ChildProcess::spawn(ulimit_command.current_dir(cluster.path()).stdout(Stdio::piped()));
    fd_limited_node.read_first_line();
    cluster.run_client("topics create --topic before", "");
    cluster.wait_for_isr("before", 3);
    let idle_connections =
        Vec::from_iter((0..300).map(|_| TcpStream::connect(cluster.get_address(3)).unwrap()));
    cluster.run_client("topics alter --topic before --config retention.ms=60000", "");
    drop(idle_connections);
    cluster.run_client("topics create --topic after", "");
    cluster.wait_for_isr("after", 3);
    assert!(fd_limited_node.signal_and_wait(Signal::SIGTERM).status.success());
}
