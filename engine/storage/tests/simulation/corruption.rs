//! Tests recovery, `verify_directory` and `repair` on files that are corrupted while the engine is stopped.

use std::path::PathBuf;

use uringlog_io::simulated::CrashKind;
use uringlog_storage::batch::BatchHeader;
use uringlog_storage::*;

use crate::fixture::{
    BATCH_COUNT, create_custom_fixture, create_fixture, edit_file, get_segment_path,
    read_base_offsets, repair_and_verify_directory, snapshot_files,
};
use crate::node::get_root_path;
use crate::scenario::Action::{Read, *};
use crate::simulation::Simulation;

#[test]
fn invalid_bytes_above_recovery_point_are_saved_and_truncated() {
    let mut simulation = create_fixture();
    let original_bytes = simulation.disk.read_contents(&get_segment_path(16, "log"));
    edit_file(&simulation, &get_segment_path(16, "log"), |bytes| bytes.extend(b"a torn tail"));
    simulation.verify_directory().and_then(|()| simulation.restart_and_check_node(1)).unwrap();
    assert_eq!(simulation.disk.read_contents(&get_segment_path(16, "log")), original_bytes);
    let saved_tails = snapshot_files(&simulation, "t0-0")
        .into_iter()
        .filter(|(path, _)| path.extension() == Some("cut".as_ref()));
    assert_eq!(saved_tails.map(|(_, bytes)| bytes.unwrap()).collect::<Vec<_>>(), [b"a torn tail"]);
}

#[test]
fn data_loss_below_recovery_point_takes_partition_offline_unmodified() {
    let corruption_cases: [fn(&Simulation); 6] = [
        |simulation| {
            [get_root_path().join("t0-0/checkpoint"), get_segment_path(16, "log")]
                .iter()
                .for_each(|path| simulation.disk.replace_file(path, None))
        },
        |simulation| simulation.disk.replace_file(&get_segment_path(0, "log"), None),
        |simulation| simulation.disk.replace_file(&get_segment_path(8, "log"), None),
        |simulation| simulation.disk.replace_file(&get_segment_path(16, "log"), None),
        |simulation| {
            edit_file(simulation, &get_segment_path(16, "log"), |bytes| bytes.truncate(300))
        },
        |simulation| {
            simulation.disk.replace_file(&get_root_path().join("t0-0/checkpoint"), None);
            edit_file(simulation, &get_segment_path(16, "log"), |bytes| bytes[300] ^= 1);
        },
    ];
    for inject_corruption in corruption_cases {
        let mut simulation = create_fixture();
        inject_corruption(&simulation);
        assert!(simulation.verify_directory().is_err());
        let original_files = snapshot_files(&simulation, "t0-0");
        let id = simulation.get_partition_id(0);
        let other_partition_id = simulation.get_partition_id(1);
        assert_eq!(
            simulation.start_node(1).unwrap().offline_partitions.keys().collect::<Vec<_>>(),
            [&id]
        );
        assert!(matches!(simulation.append_batch(id, 1, 9, Ack::Written), Some(Error::Corrupt(_))));
        assert_eq!(simulation.append_batch(other_partition_id, 1, 9, Ack::Durable), None);
        simulation.stop_node().unwrap();
        assert!(snapshot_files(&simulation, "t0-0") == original_files);

        repair_and_verify_directory(&simulation);
        assert!(simulation.start_node(1).unwrap().offline_partitions.is_empty());
        assert!(read_base_offsets(&mut simulation).len() >= BATCH_COUNT - 4);
    }
}

#[test]
fn missing_or_corrupt_index_is_rebuilt_and_lookups_are_correct() {
    let corruption_cases: [fn(&mut Vec<u8>); 4] =
        [Vec::clear, |bytes| bytes.fill(0), |bytes| bytes.fill(0x7f), |bytes| bytes.reverse()];
    for (extension, inject_corruption) in ["index", "timeindex"]
        .into_iter()
        .flat_map(|extension| corruption_cases.map(|case| (extension, case)))
    {
        let mut simulation = create_fixture();
        let original_files = snapshot_files(&simulation, "t0-0");
        edit_file(&simulation, &get_segment_path(4, extension), inject_corruption);
        assert!(simulation.verify_directory().is_err());
        simulation.restart_and_check_node(1).unwrap();
        for fraction in 0..=255 {
            simulation
                .run_actions(&[
                    Read { partition: 0, fraction, max_bytes: 1 },
                    FindByTimestamp { partition: 0, fraction },
                ])
                .unwrap();
        }
        simulation.stop_node().unwrap();
        if simulation.verify_directory().is_err() {
            // Only `verify_directory` detects an invalid entry that no lookup has used.
            assert!(
                simulation
                    .disk
                    .read_contents(&get_segment_path(4, extension))
                    .is_some_and(|bytes| !bytes.is_empty())
            );
            repair_and_verify_directory(&simulation);
        }
        let filter_indexes_and_logs = |mut files: Vec<(PathBuf, _)>| {
            files.retain(|(path, _)| {
                path.extension().is_some_and(|file_extension| {
                    file_extension == "log" || file_extension == extension
                })
            });
            files
        };
        assert!(
            filter_indexes_and_logs(snapshot_files(&simulation, "t0-0"))
                == filter_indexes_and_logs(original_files),
            "{extension}"
        );
    }
}

#[test]
fn unreadable_checkpoint_causes_full_scan() {
    let mut simulation = create_fixture();
    edit_file(&simulation, &get_root_path().join("t0-0/checkpoint"), |bytes| bytes[20] ^= 1);
    simulation
        .restart_and_check_node(1)
        .and_then(|()| simulation.run_actions(&[ResendLastBatch { partition: 0 }, RunUntilIdle]))
        .unwrap();
    assert_eq!(read_base_offsets(&mut simulation).len(), BATCH_COUNT);
    simulation.stop_node().and_then(|()| simulation.verify_directory()).unwrap();
}

#[test]
fn verify_detects_changed_byte_and_repair_drops_only_its_batch() {
    let original_bytes = create_fixture().disk.read_contents(&get_segment_path(8, "log")).unwrap();
    let path = get_segment_path(8, "log");
    let batch_positions: Vec<_> = std::iter::successors(Some(0), |position| {
        Some(position + BatchHeader::parse(&original_bytes[*position..])?.size())
    })
    .collect();
    for position in (0..batch_positions[2]).chain(batch_positions[3]..batch_positions[3] + 30) {
        let mut simulation = create_fixture();
        let batch_index =
            batch_positions.partition_point(|batch_start| *batch_start <= position) - 1;
        edit_file(&simulation, &path, |bytes| bytes[position] ^= 0x10);
        let original_files = snapshot_files(&simulation, "");
        let step_count = simulation.disk.step_count();
        let findings: Vec<_> =
            simulation.inspect_directory().unwrap().iter_findings().cloned().collect();
        assert!(
            snapshot_files(&simulation, "") == original_files
                && simulation.disk.step_count() == step_count
        );
        let [
            inspect::Finding {
                path: reported_path,
                is_corruption: true,
                lost_range: Some((lost_byte_range, lost_offsets)),
                ..
            },
        ] = &findings[..]
        else {
            panic!("byte {position}: {findings:?}");
        };
        assert_eq!(
            (reported_path, lost_byte_range.start, lost_offsets.start),
            (&path, batch_positions[batch_index] as u64, Offset(8 + batch_index as i64))
        );

        repair_and_verify_directory(&simulation);
        let (_, corrupt_bytes) =
            original_files.iter().find(|(file_path, _)| *file_path == path).unwrap();
        let corrupt_bytes = corrupt_bytes.as_ref().unwrap();
        let saved_tail = snapshot_files(&simulation, "t0-0")
            .into_iter()
            .find(|(path, _)| path.extension() == Some("cut".as_ref()));
        assert_eq!(
            saved_tail.and_then(|(_, bytes)| bytes).unwrap(),
            corrupt_bytes[lost_byte_range.start as usize..lost_byte_range.end as usize]
        );
        assert_eq!(simulation.start_node(1).unwrap().directory.metadata.unclean_start_count, 1);
        assert!(
            read_base_offsets(&mut simulation)
                .into_iter()
                .eq((0..BATCH_COUNT as i64).filter(|offset| *offset != 8 + batch_index as i64)),
            "byte {position}"
        );
    }
}

#[test]
fn journal_entries_of_offline_partition_are_retained() {
    let mut simulation = Simulation::from_actions(
        3,
        &[CreateTopic { topic_index: 0, partition_count: 4, retention_bytes: None }],
    );
    simulation
        .run_actions(&[
            Append { partition: 0, record_count: 1, value_bytes: 950, is_durable: true },
            AppendToAllPartitions,
            RunUntilIdle,
        ])
        .unwrap();
    simulation.stop_node().and_then(|()| simulation.restart_and_check_node(1)).unwrap();
    simulation.disk.set_faults(uringlog_io::simulated::FaultConfig {
        completes_in_order: true,
        ..Default::default()
    });
    simulation.run_actions(&[AppendToAllPartitions, RunUntilIdle]).unwrap();
    let synced_segment_bytes = simulation.disk.read_contents(&get_segment_path(1, "log"));
    simulation
        .run_actions(&[AppendToAllPartitions, RunUntilIdle, AppendToAllPartitions, RunUntilIdle])
        .and_then(|()| simulation.simulate_crash(CrashKind::PowerLoss))
        .unwrap();
    simulation.disk.replace_file(&get_segment_path(1, "log"), synced_segment_bytes);
    let first_segment_bytes = simulation.disk.read_contents(&get_segment_path(0, "log"));
    simulation.disk.replace_file(&get_segment_path(0, "log"), None);
    for _ in 0..2 {
        assert_eq!(simulation.start_node(2).unwrap().offline_partitions.len(), 1);
        simulation.simulate_crash(CrashKind::PowerLoss).unwrap();
    }
    simulation.disk.replace_file(&get_segment_path(0, "log"), first_segment_bytes);
    simulation.restart_and_check_node(1).unwrap();
    assert_eq!(read_base_offsets(&mut simulation), [0, 1, 2, 3, 4]);
}

#[test]
fn corrupt_directory_or_topic_metadata_fails_startup_until_repaired() {
    let mut simulation = create_fixture();
    for (path, _) in snapshot_files(&simulation, "topics")
        .into_iter()
        .chain(snapshot_files(&simulation, "uringlog.meta"))
    {
        edit_file(&simulation, &path, |bytes| bytes[9] ^= 1);
        assert!(simulation.start_node(1).err().unwrap().to_string().contains("is corrupt"));
        repair_and_verify_directory(&simulation);
        simulation.start_node(1).unwrap();
        assert_eq!(read_base_offsets(&mut simulation).len(), BATCH_COUNT);
        simulation.stop_node().unwrap();
    }
}

#[test]
fn newer_format_version_is_rejected_without_modifying_files() {
    let mut simulation = create_fixture();
    edit_file(&simulation, &get_root_path().join("uringlog.meta"), |bytes| {
        bytes.truncate(bytes.len() - 4);
        bytes[4..6].copy_from_slice(&99_u16.to_be_bytes());
        bytes.extend(crc32c::crc32c(bytes).to_be_bytes());
    });
    let original_files = snapshot_files(&simulation, "");
    for error_message in [
        simulation.start_node(1).err().unwrap().to_string(),
        simulation.inspect_directory().err().unwrap().to_string(),
    ] {
        assert!(error_message.contains("uringlog.meta has format version 99"), "{error_message}");
    }
    assert!(snapshot_files(&simulation, "") == original_files);
}

#[test]
fn random_corruption_never_causes_a_panic() {
    for seed in 0..1500 {
        let mut fuzz_input = vec![0; 1 + 6 * (1 + seed as usize % 4)];
        fastrand::Rng::with_seed(seed).fill(&mut fuzz_input);
        println!("{fuzz_input:?}");
        crate::fuzzing::run_fuzz_input(&fuzz_input);
    }
}

#[test]
fn repair_without_index_drops_only_batch_with_corrupt_length() {
    let mut simulation = create_custom_fixture(1, "4096");
    edit_file(&simulation, &get_segment_path(8, "log"), |bytes| bytes[10] ^= 1);
    repair_and_verify_directory(&simulation);
    simulation.start_node(1).unwrap();
    assert_eq!(read_base_offsets(&mut simulation).len(), BATCH_COUNT - 1);
}
