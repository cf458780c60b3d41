//! Stored data directories: old formats, `verify`, `repair` and `dump`.
//!
//! The fixtures in `formats/` were written by earlier format versions and must never be regenerated.
//!
//! - `formats/1`: the topic `orders` has had records deleted and has recovered from two crashes. The
//!   last records of partition 1 are torn in their segment, and intact only in the journal.
//! - `formats/2`: a single-voter cluster with a snapshot, three transactions and a committed offset.
//! - `formats/3`: a standalone directory with stored topic defaults, a topic with deleted records and
//!   an expired tombstone; and a single-voter cluster that crashed before and after its snapshot.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use tempfile::TempDir;
use uringlog_storage::{Error, RecoveryReport, Shard};
use uringlog_wire::Client;
use uringlog_wire::messages::fetch_request::{FetchPartition, FetchTopic};
use uringlog_wire::messages::{FetchRequest, TopicName};

use crate::support::*;
use crate::test_cluster::TestCluster;

const SEGMENT_PATH: &str = "data/orders-0/00000000000000000006.log";

fn copy_format_fixture(format_version: u16) -> TempDir {
    let directory = tempfile::tempdir().unwrap();
    let fixture_path = format!("{}/tests/formats/{format_version}", env!("CARGO_MANIFEST_DIR"));
    assert!(
        Command::new("cp")
            .args(["-R", &fixture_path])
            .arg(directory.path().join("data"))
            .status()
            .unwrap()
            .success()
    );
    directory
}

fn dump_values(directory: &Path, partition: u32) -> Vec<String> {
    let (exit_code, output) =
        run_cli(directory, &format!("dump --records data/orders-{partition}"), "");
    assert_eq!(exit_code, 0, "{output}");
    output
        .lines()
        .filter_map(|line| Some(line.split_once("value=\"value ")?.1.split_once('"')?.0.into()))
        .collect()
}

fn run_client(directory: &TempDir, address: &str, command: &str) -> String {
    run_cli(directory.path(), &format!("{command} --bootstrap-server {address}"), "").1
}

#[test]
fn standalone_directory_of_format_version_3_opens_intact() {
    let directory = copy_format_fixture(3);
    assert_eq!(run_cli(directory.path(), "verify data/standalone", "").0, 0);
    let mut shard = Shard::open(directory.path().join("data/standalone")).unwrap();
    assert_eq!(shard.recovery_report(), &RecoveryReport::default());
    let log = shard.log("orders").unwrap();
    assert!(matches!(shard.append(log, &[0; 2000]), Err(Error::TooLarge { limit: 1000, .. })));
    shard.close().unwrap();

    std::fs::remove_file(directory.path().join("data/standalone/orders-0/checkpoint")).unwrap();
    let (_broker, address) =
        ChildProcess::start_broker(directory.path(), "--data-dir data/standalone");
    let consume_command = "consume --from-beginning --until-end --property print.key=true --topic";
    let orders_output = run_client(&directory, &address, &format!("{consume_command} orders"));
    assert_eq!(orders_output, "null\tfirst\nnull\tsecond\n");
    let table_output = run_client(&directory, &address, &format!("{consume_command} table"));
    assert!(
        table_output.ends_with("kept\tcurrent\n") && !table_output.contains("deleted"),
        "{table_output}"
    );
}

#[test]
fn node_of_format_version_3_opens_intact() {
    let directory = copy_format_fixture(3);
    assert_eq!(run_cli(directory.path(), "verify data/node", "").0, 0);
    let cluster = TestCluster::new("");
    let flags = format!("--data-dir data/node --node-id 1 --voters 1@{}", cluster.get_address(101));
    let (_node, address) = ChildProcess::start_broker(directory.path(), &flags);
    let consumed_records =
        run_client(&directory, &address, "consume --topic orders --from-beginning --until-end");
    assert_eq!(consumed_records, "before the snapshot\nafter the snapshot\n");
    let description = run_client(&directory, &address, "topics describe --topic orders");
    assert!(description.contains("max.message.bytes=100195,retention.ms=-1"), "{description}");
}

#[test]
fn node_of_format_version_2_opens_intact() {
    let directory = copy_format_fixture(2);
    let cluster = TestCluster::new("");
    assert_eq!(run_cli(directory.path(), "verify data", "").0, 0);
    let flags = format!("--data-dir data --node-id 1 --voters 1@{}", cluster.get_address(101));
    let authorizer_flags = "--set authorizer.class.name=kafka.security.authorizer.AclAuthorizer --set super.users=User:ANONYMOUS";
    // The fixture's committed offsets are older than the default `offsets.retention.minutes`.
    let retention_flag = format!("--set offsets.retention.minutes={}", i32::MAX);
    let (_node, address) = ChildProcess::start_broker(
        directory.path(),
        &format!("{flags} {authorizer_flags} {retention_flag}"),
    );
    let run_command = |command: &str| run_client(&directory, &address, command);
    let consume_command = "consume --topic orders --from-beginning --until-end";
    assert_eq!(run_command(consume_command), "kept\naborted\nkept too\n");
    assert_eq!(
        run_command(&format!("{consume_command} --isolation-level read_committed")),
        "kept\nkept too\n"
    );
    assert_eq!(run_command(&format!("{consume_command} --group readers")), "aborted\nkept too\n");
    assert!(
        run_command("topics describe --topic orders")
            .contains("max.message.bytes=100196,retention.ms=-1")
    );
    // The "early" entries are in the snapshot, and the "late" entries in the Raft log after it.
    for output in ["users list", "acls list", "quotas list"].map(run_command) {
        assert!(output.contains("early") && output.contains("late"), "{output}");
    }
}

#[test]
fn directory_of_format_version_1_opens_intact() {
    let directory = copy_format_fixture(1);
    assert_eq!(run_cli(directory.path(), "verify data", "").0, 0);
    let (broker, address) = ChildProcess::start_broker(directory.path(), "--data-dir data");
    let mut client =
        Client::connect(&address.parse().unwrap(), "test", Duration::from_secs(60)).unwrap();
    let fetch_partitions = (0..4).map(|index| {
        FetchPartition::default()
            .with_partition(index)
            .with_fetch_offset(2)
            .with_current_leader_epoch(2)
    });
    let topic = FetchTopic::default()
        .with_topic(TopicName("orders".into()))
        .with_partitions(fetch_partitions.collect());
    let response =
        client.call_with_version(&FetchRequest::default().with_topics(vec![topic]), 12).unwrap();
    let offset_ranges = response.responses[0]
        .partitions
        .iter()
        .map(|partition| (partition.log_start_offset, partition.high_watermark));
    assert_eq!(offset_ranges.collect::<Vec<_>>(), [(2, 15), (0, 3), (0, 3), (0, 3)]);
    assert!(run_cli(directory.path(), "verify data", "").1.contains("in use by another process"));
    assert!(broker.signal_and_wait(Signal::SIGTERM).status.success());
    for (partition, record_count) in [(0, 15), (1, 3), (2, 3), (3, 3)] {
        assert!(
            dump_values(directory.path(), partition)
                .into_iter()
                .eq((0..record_count).map(|index| format!("{partition}/{index}")))
        );
    }
    let (exit_code, output) = run_cli(directory.path(), "verify data", "");
    assert!(exit_code == 0 && output.starts_with("Valid: 24 records"), "{output}");
}

#[test]
fn verify_reports_corruption_and_confirmed_repair_saves_dropped_bytes() {
    let directory = copy_format_fixture(1);
    let root_directory = directory.path();
    let segment_path = directory.path().join(SEGMENT_PATH);
    let mut segment_bytes = std::fs::read(&segment_path).unwrap();
    segment_bytes[160] ^= 1;
    std::fs::write(&segment_path, &segment_bytes).unwrap();
    let (exit_code, output) = run_cli(root_directory, "verify data", "");
    assert!(
        exit_code == 1 && output.contains(&format!("damaged: {SEGMENT_PATH} at byte 86, offset 7")),
        "{output}"
    );
    let (exit_code, output) = run_cli(root_directory, &format!("dump {SEGMENT_PATH}"), "");
    assert!(
        exit_code == 1 && output.contains("sequence=7 DAMAGED") && output.contains("sequence=8\n"),
        "{output}"
    );
    for input in ["", "no\n"] {
        let (exit_code, output) = run_cli(root_directory, "repair data", input);
        assert!(exit_code == 1 && output.contains("would drop offsets 7 to 7"), "{output}");
        assert_eq!(std::fs::read(&segment_path).unwrap(), segment_bytes);
    }
    assert_eq!(run_cli(root_directory, "repair data", " Yes\r\n").0, 0);
    assert_eq!(
        std::fs::read(root_directory.join("data/orders-0/00000000000000000006-86-0.cut")).unwrap(),
        segment_bytes[86..172]
    );
    assert_eq!(
        (run_cli(root_directory, "verify data", "").0, dump_values(root_directory, 0).len()),
        (0, 14)
    );
    assert!(
        run_cli(root_directory, "repair data --yes", "").1.starts_with("No corruption was found")
    );
}

#[test]
fn dump_escapes_binary_record_contents() {
    let directory = tempfile::tempdir().unwrap();
    let mut builder = uringlog_storage::batch::BatchBuilder::default();
    builder.push(5, None, Some(b"\x1b[2J\n\"caf\xc3\xa9\xff"), &[(b"h", Some(b""))]);
    std::fs::write(
        directory.path().join("a.log"),
        builder.finish(uringlog_storage::batch::Codec::Zstd, None),
    )
    .unwrap();
    let (_, output) = run_cli(directory.path(), "dump a.log --records", "");
    assert!(
        output.ends_with(concat!(r#"key=null value="\x1b[2J\n\"café\xff" header="h":"""#, "\n")),
        "{output}"
    );
}

#[test]
fn unrecognized_path_is_rejected_and_not_modified() {
    let directory = tempfile::tempdir().unwrap();
    for (arguments, expected_message) in [
        ("verify .", "not a uringlog data directory"),
        ("repair --yes .", "not a uringlog data directory"),
        ("verify missing", "No such file"),
        ("dump .", "neither a segment"),
    ] {
        let (exit_code, output) = run_cli(directory.path(), arguments, "");
        assert!(exit_code == 1 && output.contains(expected_message), "{arguments}: {output}");
    }
    assert_eq!(list_directory(directory.path()).len(), 0);
}

/// Corrupts the first batch of the partition in `directory`, and writes `checkpoint_bytes` to its
/// checkpoint file, so that the recovery point precedes the corrupt batch. Returns the original
/// segment bytes.
fn corrupt_batch_above_recovery_point(directory: &Path, checkpoint_bytes: &[u8]) -> Vec<u8> {
    let segment_path = directory.join(format!("{:020}.log", 0));
    let original_bytes = std::fs::read(&segment_path).unwrap();
    let mut corrupt_bytes = original_bytes.clone();
    corrupt_bytes[65] ^= 1;
    std::fs::write(segment_path, corrupt_bytes).unwrap();
    std::fs::write(directory.join("checkpoint"), checkpoint_bytes).unwrap();
    original_bytes
}

#[test]
fn replica_corrupt_above_recovery_point_is_re_replicated_not_truncated() {
    let mut cluster = TestCluster::start_three_nodes("--set journal.enable=false");
    cluster.run_client("topics create --topic t --partitions 1 --replication-factor 3", "");
    cluster.wait_for_isr("t", 3);
    let leader = cluster.get_leader("t");
    let directory = cluster.path().join(format!("{leader}/t-0"));
    let checkpoint = std::fs::read(directory.join("checkpoint")).unwrap();
    ["one\n", "two\n"].iter().for_each(|line| _ = cluster.run_client("produce --topic t", line));
    cluster.stop_node(leader, Signal::SIGKILL);
    let original_bytes = corrupt_batch_above_recovery_point(&directory, &checkpoint);
    cluster.start_node(leader);
    let segment = directory.join(format!("{:020}.log", 0));
    wait_until!(std::fs::read(&segment).is_ok_and(|bytes| bytes == original_bytes));
    cluster.wait_for_isr("t", 3);
    assert!(list_directory(&directory).iter().all(|path| path.extension() != Some("cut".as_ref())));
}

#[test]
fn standalone_broker_retains_records_after_corruption_above_recovery_point() {
    let root = tempfile::tempdir().unwrap();
    let start_broker =
        || ChildProcess::start_broker(root.path(), "--data-dir data --set journal.enable=false");
    let run_client = |address: &str, command: &str, input: &str| {
        let (exit_code, output) =
            run_cli(root.path(), &format!("{command} --bootstrap-server {address}"), input);
        assert_eq!(exit_code, 0, "{output}");
        output
    };
    let (broker, address) = start_broker();
    run_client(&address, "topics create --topic t --partitions 1", "");
    let directory = root.path().join("data/t-0");
    let checkpoint = std::fs::read(directory.join("checkpoint")).unwrap();
    ["one\n", "two\n"].iter().for_each(|line| _ = run_client(&address, "produce --topic t", line));
    broker.signal_and_wait(Signal::SIGKILL);
    corrupt_batch_above_recovery_point(&directory, &checkpoint);

    let output = start_broker().0.signal_and_wait(Signal::SIGTERM);
    assert!(decode_utf8(&output.stderr).contains("offline"), "{output:?}");
    assert_eq!(run_cli(root.path(), "repair data --yes", "").0, 0);
    let (_broker, address) = start_broker();
    let consume_command = "consume --topic t --from-beginning --until-end";
    assert_eq!(run_client(&address, consume_command, ""), "two\n");
}
