//! Tests of `Engine`, `Log` and `Reader`.

use std::task::{Context, Waker};

use crate::support::*;

#[test]
fn record_round_trips_across_restart_with_different_cores() {
    for (directory, mut options) in setup_backends() {
        let headers = [("a", Some(&b"1"[..])), ("a", None)];
        let record = Record::new("").key("key").headers(&headers).timestamp_ms(42);
        let log = Engine::open_with(&directory, &options).unwrap().log("log").unwrap();
        drop(log.append_batch(&[record, Record::default()], Ack::Durable).unwrap());
        drop(log.append_with(record, 3, |buffer| buffer[1] = 7, Ack::Written).unwrap());
        drop(log);

        options.cores = uringlog_io::cores::get_allowed_cores().unwrap();
        let log = Engine::open_with(&directory, &options).unwrap().log("log").unwrap();
        let mut reader = log.reader(Start::Earliest);
        let first_entry = reader.try_next().unwrap().unwrap();
        assert_eq!(
            (first_entry.key, first_entry.value, first_entry.timestamp_ms),
            (record.key, record.value, 42)
        );
        assert!(first_entry.headers().eq(headers.map(|(key, value)| (key.as_bytes(), value))));
        let second_entry = reader.try_next().unwrap().unwrap();
        assert!(
            (second_entry.key, second_entry.value) == (None, None)
                && second_entry.timestamp_ms > 1 << 40
        );
        assert_eq!(reader.try_next().unwrap().map(to_offset_value), Some((2, vec![0, 7, 0])));
    }
}

#[test]
fn tailing_reader_reads_all_concurrent_appends_across_segment_rolls() {
    for (directory, options) in setup_backends() {
        let engine = Engine::open_with(&directory, &options).unwrap();
        let log = &engine.topic("log", &build_segment_options(2000)).unwrap().logs()[0].clone();
        let mut reader = log.reader(Start::Latest);
        let mut next_sequences = [0; 8];
        std::thread::scope(|scope| {
            for writer_id in 0..8 {
                scope.spawn(move || {
                    for sequence in 0..100 {
                        log.append(&[writer_id, sequence], Ack::Durable).unwrap().wait().unwrap();
                    }
                });
            }
            for expected_offset in 0..800 {
                let (offset, value) =
                    to_offset_value(reader.next_timeout(TIMEOUT).unwrap().unwrap());
                assert_eq!(
                    (offset, value[1]),
                    (expected_offset, next_sequences[usize::from(value[0])])
                );
                next_sequences[usize::from(value[0])] += 1;
            }
        });
        assert!(reader.next_timeout(Duration::from_millis(1)).unwrap().is_none());
    }
}

#[test]
fn dropped_futures_lose_no_append_and_no_record() {
    let directory = tempfile::tempdir().unwrap();
    let log = Engine::open(&directory).unwrap().log("log").unwrap();
    let mut reader = log.reader(Start::Earliest);
    let mut context = Context::from_waker(Waker::noop());
    assert!(std::pin::pin!(reader.next()).poll(&mut context).is_pending());
    drop(log.append("first", Ack::Written).unwrap());
    assert_eq!(append_value(&log, "second"), Offset(1));
    assert_eq!(reader.try_next().unwrap().map(to_offset_value), Some((0, "first".into())));
}

#[test]
fn keys_are_routed_by_murmur2_or_custom_partitioner() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Engine::open(&directory).unwrap();
    let topic = engine.topic("t", &TopicOptions::default().partitions(10)).unwrap();
    let (partition, offset) = topic.append(Record::new("v").key("21"), Ack::Written).unwrap();
    // A test vector from Apache Kafka: murmur2("21") is -973932308.
    assert_eq!(
        (partition, offset.wait()),
        ((-973_932_308 & 0x7fff_ffff) as usize % 10, Ok(Offset(0)))
    );
    assert_eq!(read_all_records(&topic.logs()[partition]), [(0, "v".into())]);
    let routed_partition_indexes: std::collections::HashSet<_> =
        (0..640).map(|_| topic.route(None)).collect();
    assert_eq!(routed_partition_indexes.len(), 10);
    let key_length_options = TopicOptions::default().partitioner(|key, _| key.len() as u32);
    assert_eq!(engine.topic("t", &key_length_options).unwrap().route(Some(&[0; 13])), 3);
}

#[test]
fn reader_below_log_start_offset_gets_error_and_can_seek() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Engine::open(&directory).unwrap();
    let log = engine.topic("log", &build_segment_options(300)).unwrap().logs()[0].clone();
    let mut reader = log.reader(Start::Offset(Offset(0)));
    (0..10).for_each(|_| _ = append_value(&log, [0; 200]));
    engine.topic("log", &TopicOptions::default().set("retention.bytes", 500)).unwrap();
    let expected_error = Error::Overtaken { offset: Offset(0), log_start: Offset(8) };
    assert_eq!(reader.try_next().unwrap_err(), expected_error);
    reader.seek(Start::Earliest);
    assert_eq!(reader.try_next().unwrap().unwrap().offset, Offset(8));
}

#[test]
fn waiting_reader_detects_truncation_despite_later_appends() {
    let directory = tempfile::tempdir().unwrap();
    let log = Engine::open(&directory).unwrap().log("log").unwrap();
    (0..3).for_each(|_| _ = append_value(&log, "old"));
    let mut reader = log.reader(Start::Latest);
    assert!(reader.next_timeout(Duration::ZERO).unwrap().is_none());
    drop(log.cut(Offset(1)).unwrap());
    assert_eq!([(); 5].map(|()| append_value(&log, "new").0), [1, 2, 3, 4, 5]);
    assert_eq!(reader.next_timeout(TIMEOUT).unwrap_err(), Error::Cut(Some(Offset(1))));
}

#[test]
fn corrupt_checksum_or_base_offset_returns_corrupt_error() {
    // The second batch starts at byte 69. Its value is at byte 136, and its base offset ends at
    // byte 76.
    for position in [136, 76] {
        let directory = tempfile::tempdir().unwrap();
        let log = Engine::open(&directory).unwrap().log("log").unwrap();
        (0..3).for_each(|_| _ = append_value(&log, "v"));
        drop(log);
        flip_bit(directory.path(), position);
        let mut reader =
            Engine::open(&directory).unwrap().log("log").unwrap().reader(Start::Earliest);
        let mut follower = Follower::open(&directory, "log", 0, Start::Earliest).unwrap();
        assert!(reader.try_next().unwrap().is_some() && follower.try_next().unwrap().is_some());
        for _ in 0..2 {
            assert!(matches!(reader.try_next(), Err(Error::Corrupt(_))));
            assert!(matches!(follower.try_next(), Err(Error::Corrupt(_))));
        }
        reader.seek(Start::Offset(Offset(2)));
        assert_eq!(reader.try_next().unwrap().map(to_offset_value), Some((2, b"v".into())));
    }
}

#[test]
fn rejected_operations_return_distinct_errors_and_store_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let mut options = Options::default();
    let engine = Engine::open(&directory).unwrap();
    let log = engine.log("a.b").unwrap();
    assert!(matches!(Shard::open(&directory), Err(Error::Locked(_))));
    assert!(matches!(log.append(&vec![0; 2 << 20], Ack::Written), Err(Error::TooLarge { .. })));
    let future_record = Record::new("v").timestamp_ms(i64::MAX);
    let invalid_results = [
        log.append(future_record, Ack::Written).map(drop),
        log.append_batch(&[], Ack::Written).map(drop),
        engine.log("../up").map(drop),
        engine.log("a_b").map(drop),
        engine.topic("a.b", &TopicOptions::default().partitions(2)).map(drop),
        engine.topic("new", &TopicOptions::default().partitions(0)).map(drop),
        engine.topic("new", &TopicOptions::default().set("retention", 1)).map(drop),
    ];
    assert!(
        invalid_results.iter().all(|result| matches!(result, Err(Error::Invalid(_)))),
        "{invalid_results:?}"
    );
    assert!(matches!(log.cut(Offset(1)).unwrap().wait(), Err(Error::OffsetOutOfRange(_))));
    let mut reader = log.reader(Start::Latest);
    engine.close().unwrap();
    assert_eq!(log.append("late", Ack::Written).unwrap_err(), Error::Closed);
    assert_eq!(reader.next_timeout(TIMEOUT).unwrap_err(), Error::Closed);

    options.min_free_bytes = Some(u64::MAX);
    let log = Engine::open_with(&directory, &options).unwrap().log("a.b").unwrap();
    assert_eq!(log.append("v", Ack::Written).unwrap().wait(), Err(Error::DiskFull));
    assert_eq!(read_all_records(&log), []);
}

#[test]
fn existing_handle_rejects_keyless_records_after_compaction_is_enabled() {
    let directory = tempfile::tempdir().unwrap();
    let engine = Engine::open(&directory).unwrap();
    let log = engine.log("log").unwrap();
    engine.topic("log", &TopicOptions::default().set("cleanup.policy", "compact")).unwrap();
    let keyless_result = log.append("v", Ack::Written).unwrap().wait();
    assert!(matches!(keyless_result, Err(Error::Invalid(_))), "{keyless_result:?}");
    assert_eq!(log.append(Record::new("v").key("k"), Ack::Written).unwrap().wait(), Ok(Offset(0)));
}
