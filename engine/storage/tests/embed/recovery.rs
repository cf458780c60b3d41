//! Tests of crash recovery and `RecoveryReport`, on the host file system.

use std::fs;
use std::path::Path;

use tempfile::TempDir;

use crate::support::*;

const RECORD_COUNT: i64 = 20;

/// Recursively copies `source_directory` to `target_directory`, including unsynced data, to reproduce the state after
/// `kill -9`.
fn copy_directory(source_directory: &Path, target_directory: &Path) {
    fs::create_dir_all(target_directory).unwrap();
    for directory_entry in fs::read_dir(source_directory).unwrap().map(Result::unwrap) {
        match directory_entry.file_type().unwrap().is_dir() {
            true => copy_directory(
                &directory_entry.path(),
                &target_directory.join(directory_entry.file_name()),
            ),
            false => drop(
                fs::copy(
                    directory_entry.path(),
                    target_directory.join(directory_entry.file_name()),
                )
                .unwrap(),
            ),
        }
    }
}

/// Returns a data directory in its state after a process kill, with durable records above the
/// recovery point of the log named "log". One bit of the second record is flipped.
fn create_corrupt_directory() -> TempDir {
    let source_directory = tempfile::tempdir().unwrap();
    let mut shard = Shard::open(&source_directory).unwrap();
    assert_eq!(shard.recovery_report(), &RecoveryReport::default());
    shard.log("other").unwrap();
    let options = TopicOptions::default().set("journal.enable", false);
    let log = shard.topic("log", &options).unwrap().logs()[0];
    let checkpoint_bytes = fs::read(source_directory.path().join("log-0/checkpoint")).unwrap();
    for _ in 0..RECORD_COUNT {
        let offset = shard.append(log, &[7; 1000]).unwrap();
        shard.wait(log, offset, Ack::Durable).unwrap();
    }
    let target_directory = tempfile::tempdir().unwrap();
    copy_directory(source_directory.path(), target_directory.path());
    // Restores the initial checkpoint, in case the shard stored a newer checkpoint during the
    // appends.
    fs::write(target_directory.path().join("log-0/checkpoint"), checkpoint_bytes).unwrap();
    flip_bit(target_directory.path(), 1500);
    target_directory
}

#[test]
fn corruption_after_process_kill_is_reported_and_log_is_offline() {
    let directory = create_corrupt_directory();
    let mut shard = Shard::open(&directory).unwrap();
    let recovery_report = shard.recovery_report().clone();
    assert!(recovery_report.unclean_shutdown);
    let [PartitionRecovery { topic, partition: 0, outcome, .. }] = &recovery_report.partitions[..]
    else {
        panic!("{recovery_report:?}");
    };
    assert!(topic == "log" && matches!(outcome, RecoveryOutcome::Offline(Error::Corrupt(_))));
    let log = shard.log("log").unwrap();
    assert!(matches!(shard.append(log, "v"), Err(Error::Corrupt(_))));
    shard.close().unwrap();

    let engine = Engine::open(&directory).unwrap();
    assert_eq!(engine.recovery_report().partitions, recovery_report.partitions);
    let mut reader = engine.log("log").unwrap().reader(Start::Earliest);
    assert!(matches!(reader.try_next(), Err(Error::Corrupt(_))));
    assert_eq!(append_value(&engine.log("other").unwrap(), "v"), Offset(0));
}

#[test]
fn torn_tail_after_a_reboot_is_reported_and_offsets_stay_consecutive() {
    let directory = create_corrupt_directory();
    let partition_path = directory.path().join("log-0");
    for entry in fs::read_dir(&partition_path).unwrap().map(Result::unwrap) {
        if entry.file_name().to_string_lossy().starts_with("boot-") {
            fs::rename(entry.path(), partition_path.join("boot-earlier")).unwrap();
        }
    }
    let engine = Engine::open(&directory).unwrap();
    let recovery_outcome = &engine.recovery_report().partitions[0].outcome;
    let RecoveryOutcome::Truncated { removed_offsets, removed_bytes, .. } = recovery_outcome else {
        panic!("{recovery_outcome:?}");
    };
    assert_eq!(*removed_offsets, Offset(1)..Offset(RECORD_COUNT));
    assert!(*removed_bytes > 19_000);
    let log = engine.log("log").unwrap();
    assert_eq!(append_value(&log, "next"), Offset(1));
    assert_eq!(read_all_records(&log), [(0, vec![7; 1000]), (1, "next".into())]);
}
