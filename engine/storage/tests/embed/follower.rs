//! Tests of `Follower`.

use crate::support::*;

#[test]
fn follower_tails_a_live_directory_across_rolls_and_large_batches() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Engine::open(&directory).unwrap();
    let log = engine.topic("log", &build_segment_options(700_000)).unwrap().logs()[0].clone();
    append_value(&log, "before");
    let mut follower = Follower::open(&directory, "log", 0, Start::Latest).unwrap();
    let build_value = |index: usize| vec![index as u8; [9, 3000, 400_000][index % 3]];
    let writer_thread = std::thread::spawn(move || {
        (1..100).for_each(|index| _ = append_value(&log, build_value(index)))
    });
    for index in 1..100 {
        assert!(
            to_offset_value(follower.next_timeout(TIMEOUT).unwrap().unwrap())
                == (index as i64, build_value(index))
        );
    }
    writer_thread.join().unwrap();
    assert!(follower.try_next().unwrap().is_none());
    assert_eq!(
        Follower::open(&directory, "log", 1, Start::Latest).unwrap_err(),
        Error::UnknownPartition
    );
}

#[test]
fn follower_reports_truncated_or_missing_segment_as_corrupt() {
    for is_segment_missing in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        let engine = Engine::open(&directory).unwrap();
        let log = engine.topic("log", &build_segment_options(300)).unwrap().logs()[0].clone();
        (0..3).for_each(|_| _ = append_value(&log, [0; 200]));
        engine.close().unwrap();
        let segment_path = directory.path().join(format!("log-0/{:020}.log", 1));
        if is_segment_missing {
            std::fs::remove_file(segment_path)
        } else {
            std::fs::write(segment_path, "")
        }
        .unwrap();
        let mut follower = Follower::open(&directory, "log", 0, Start::Earliest).unwrap();
        assert!(follower.try_next().unwrap().is_some());
        assert!(matches!(follower.try_next(), Err(Error::Corrupt(_))));
    }
}

#[test]
fn follower_detects_truncation_despite_identical_new_records() {
    let directory = tempfile::tempdir().unwrap();
    let log = Engine::open(&directory).unwrap().log("log").unwrap();
    let append_records = |start_offset: i64, second_value: &str| {
        for offset in start_offset..20 {
            let value = if offset == 1 { second_value } else { "same" };
            let record = Record::new(value).timestamp_ms(1000 + offset);
            log.append(record, Ack::Durable).unwrap().wait().unwrap();
        }
    };
    append_records(0, "old");
    let start_positions =
        [Start::Earliest, Start::Offset(Offset(10)), Start::Time(1010), Start::Latest];
    let followers = start_positions
        .map(|start_position| Follower::open(&directory, "log", 0, start_position).unwrap());
    log.cut(Offset(1)).unwrap().wait().unwrap();
    append_records(1, "new");
    for (mut follower, start) in followers.into_iter().zip(start_positions) {
        while follower.try_next().is_ok_and(|entry| entry.is_some()) {}
        assert_eq!(follower.try_next().unwrap_err(), Error::Cut(Some(Offset(1))), "{start:?}");
    }
}
