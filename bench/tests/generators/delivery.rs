//! Tests of the delivery and verification of records, with and without faults.

use std::time::Duration;

use uringlog_bench::*;
use uringlog_io::Backend;
use uringlog_storage::batch::Codec;

use crate::support::*;

#[test]
fn every_send_mode_delivers_all_records() {
    use Partitioning::*;
    let send_configs = [
        (Acks::None, Sticky, SendMode::Pipelined, 0),
        (Acks::Leader, RoundRobin, SendMode::FireAndForget, 5),
        (Acks::All, Key, SendMode::Pipelined, 2),
        (Acks::All, Explicit, SendMode::OneAtATime, 0),
        (Acks::Leader, Key, SendMode::OneAtATime, 1),
    ];
    for (index, ((acks, partitioning, send_mode, linger_ms), compression)) in
        send_configs.into_iter().zip(Codec::ALL).enumerate()
    {
        let mut cell = CellConfig { producers: 3, partitions: 5, ..build_cell(acks) };
        cell.producer = ProducerSettings {
            batch_size: 4000,
            partitioning,
            send_mode,
            linger_ms,
            compression,
            ..cell.producer
        };
        cell.consumer.fan_out = 2;
        cell.loads.insert(0, LoadSpec { rate: Rate::Max, read_mode: ReadMode::FromStart });
        let results =
            run_all_loads([Backend::detect().0, Backend::Plain][index % 2], &cell, |_| {
                ProxyAction::Forward
            });
        assert!(results.iter().all(RunResult::is_error_free), "{results:?}");
        let [max_rate_run, fixed_rate_run] = &results[..] else { panic!() };
        assert!(
            max_rate_run.counts.sent > 0
                && max_rate_run.counts.received == 2 * max_rate_run.counts.sent
        );
        assert_eq!((max_rate_run.ack_latency_us, max_rate_run.e2e_latency_us), (None, None));
        assert_eq!(
            (fixed_rate_run.counts.sent, fixed_rate_run.e2e_latency_us.unwrap().count),
            (400, 800)
        );
        assert_eq!(
            fixed_rate_run.ack_latency_us.map(|latency| latency.count),
            (index >= 2).then_some(400)
        );
    }
}

#[test]
fn lost_and_duplicated_records_are_counted() {
    let fault_policy = |request_index| match request_index {
        10 | 399 => ProxyAction::Discard,
        20 => ProxyAction::Duplicate,
        _ => ProxyAction::Forward,
    };
    let result = run_cell(&build_cell(Acks::None), fault_policy);
    assert_eq!(
        result.counts,
        RecordCounts {
            sent: 400,
            received: 398,
            lost: 2,
            duplicated: 1,
            ..RecordCounts::default()
        }
    );
    assert!(!result.is_error_free());
}

#[test]
fn retries_after_disconnect_duplicate_records_only_without_idempotence() {
    let fault_policy = |index| {
        if index % 50 == 49 { ProxyAction::ForwardAndDisconnect } else { ProxyAction::Forward }
    };
    let idempotent_result = run_cell(&build_cell(Acks::All), fault_policy);
    assert!(
        idempotent_result.is_error_free() && idempotent_result.retried_batches >= 8,
        "{idempotent_result:?}"
    );
    let non_idempotent_counts = run_cell(&build_cell(Acks::Leader), fault_policy).counts;
    assert!(
        non_idempotent_counts.duplicated >= 8 && non_idempotent_counts.lost == 0,
        "{non_idempotent_counts:?}"
    );
}

#[test]
fn timed_out_request_is_retried() {
    let mut cell = build_cell(Acks::All);
    cell.producer.request_timeout = Duration::from_secs(2);
    let result =
        run_cell(
            &cell,
            |index| if index == 399 { ProxyAction::Discard } else { ProxyAction::Forward },
        );
    assert!(result.is_error_free() && result.retried_batches > 0, "{result:?}");
}

#[test]
fn stall_adds_latency_to_all_records_scheduled_during_stall() {
    let mut cell = build_cell(Acks::Leader);
    // A `buffer_memory` of 1,000 bytes holds 8 records, so most records are delayed before the
    // producer accepts them.
    cell.producer.buffer_memory = 1000;
    let result = run_cell(&cell, |index| {
        if index == 0 {
            ProxyAction::Delay(Duration::from_millis(500))
        } else {
            ProxyAction::Forward
        }
    });
    assert!(result.is_error_free());
    let run_result = &result;
    for latency in
        [run_result.ack_latency_us, run_result.e2e_latency_us, run_result.schedule_lag_us]
    {
        assert!(latency.unwrap().p50 >= 390_000.0, "{run_result:?}");
    }
}

#[test]
fn fatal_producer_error_fails_run_with_error_message() {
    type CellModifier = fn(&mut CellConfig);
    let test_cases: [(CellModifier, FaultPolicy, &str); 4] = [
        (
            |cell| cell.producer.retries = 2,
            |_| ProxyAction::ForwardAndDisconnect,
            "after 2 retries",
        ),
        (
            |cell| cell.producer.delivery_timeout = Duration::from_millis(50),
            |_| ProxyAction::Discard,
            "within 50 ms",
        ),
        (
            |cell| {
                cell.producer.buffer_memory = 1000;
                cell.producer.max_block = Duration::from_millis(50);
            },
            |_| ProxyAction::Discard,
            "max.block.ms",
        ),
        (
            |cell| cell.topic_config = [("max.message.bytes".into(), "9".into())].into(),
            |_| ProxyAction::Forward,
            "MessageTooLarge",
        ),
    ];
    for (modify_cell, fault_policy, expected_error) in test_cases {
        let mut cell = build_cell(Acks::Leader);
        modify_cell(&mut cell);
        let result = run_cell(&cell, fault_policy);
        assert!(
            result.counts.failed > 0 && result.errors[0].contains(expected_error),
            "{result:?}"
        );
    }
}

#[test]
fn records_lingering_past_window_end_count_toward_throughput() {
    let mut cell = build_cell(Acks::Leader);
    cell.producer.batch_size = 1 << 20;
    cell.producer.linger_ms = 2000;
    let run = run_cell(&cell, |_| ProxyAction::Forward);
    assert_eq!((run.records_per_s, run.limited_by), (2000.0, Bottleneck::Rate));
}

#[test]
fn buffer_exhaustion_before_batches_fill_is_reported() {
    for (buffer_memory, expected_buffer_full) in [(10_000, true), (10 << 20, false)] {
        let mut cell = CellConfig { partitions: 10, ..build_cell(Acks::Leader) };
        cell.producer = ProducerSettings {
            batch_size: 5000,
            buffer_memory,
            partitioning: Partitioning::RoundRobin,
            ..cell.producer
        };
        cell.loads = vec![LoadSpec { rate: Rate::Max, read_mode: ReadMode::FromStart }];
        assert_eq!(run_cell(&cell, |_| ProxyAction::Forward).buffer_was_full, expected_buffer_full);
    }
}

#[test]
fn disk_usage_limit_ends_measurement_window() {
    let mut cell = CellConfig {
        record_size: 10_000,
        duration: Duration::from_secs(3600),
        ..build_cell(Acks::Leader)
    };
    cell.loads = vec![LoadSpec { rate: Rate::Max, read_mode: ReadMode::Tail }];
    let result = run_cell(&cell, |_| ProxyAction::Forward);
    assert!(result.is_error_free() && result.is_window_truncated);
}

#[test]
fn key_partitioning_matches_java_client() {
    // The expected partitions are from Kafka 4.4.0: BuiltInPartitioner.partitionForKey(key, 1000).
    for (key, partition) in
        [("", 681), ("a", 524), ("ab", 434), ("abc", 107), ("uringlog", 409), ("naïve key", 599)]
    {
        assert_eq!(uringlog_storage::partition_for_key(key.as_bytes(), 1000), partition, "{key}");
    }
}

#[test]
fn multi_topic_run_with_skewed_keys_and_payload_pool_verifies_records() {
    let mut cell = CellConfig {
        topics: 3,
        producers: 2,
        partitions: 4,
        payload_pool: Some(7),
        ..build_cell(Acks::All)
    };
    cell.consumer.consumers = Some(3);
    cell.consumer.fan_out = 2;
    cell.producer.partitioning = Partitioning::Key;
    cell.producer.key_skew = 1.2;
    cell.duration = Duration::from_millis(500);
    let run = run_cell(&cell, |_| ProxyAction::Forward);
    assert_eq!(run.counts, RecordCounts { sent: 1000, received: 2000, ..RecordCounts::default() });
    let mut interval_log = Vec::new();
    run.series.write_interval_log(&mut interval_log, run.started_unix_ms).unwrap();
    let log_entries =
        hdrhistogram::serialization::interval_log::IntervalLogIterator::new(&interval_log);
    assert!(
        log_entries.map(Result::unwrap).count() >= 2 * run.series.intervals.len()
            && run.series.intervals.len() == 2
    );
}

#[test]
fn backlog_accumulates_before_window_and_drains_during_window() {
    let mut cell = build_cell(Acks::Leader);
    cell.consumer.backlog_bytes = 100_000;
    let run = run_cell(&cell, |_| ProxyAction::Forward);
    let read_throughput = run.read.unwrap();
    assert!(
        run.is_error_free()
            && run.window_start_s >= 0.49
            && read_throughput.records_per_s * read_throughput.seconds >= 950.0,
        "{run:?}"
    );
}

fn build_transactional_cell(uses_kip_890: bool) -> CellConfig {
    let mut cell = CellConfig { producers: 2, partitions: 3, ..build_cell(Acks::All) };
    cell.producer.partitioning = Partitioning::Key;
    cell.producer.transactions =
        Some(TransactionSettings { size: 7, abort_share: 0.4, kip_890: Some(uses_kip_890) });
    cell
}

#[test]
fn only_committed_records_are_read_with_and_without_kip_890() {
    for (uses_kip_890, rate) in [
        (false, Rate::Max),
        (true, Rate::Max),
        (false, Rate::Fixed(2000.0)),
        (true, Rate::Fixed(2000.0)),
    ] {
        let cell = CellConfig {
            loads: vec![LoadSpec { rate, read_mode: ReadMode::Tail }],
            ..build_transactional_cell(uses_kip_890)
        };
        let run = run_cell(&cell, |index| {
            if index % 50 == 9 { ProxyAction::ForwardAndDisconnect } else { ProxyAction::Forward }
        });
        assert!(run.is_error_free(), "{:?} {:?}", run.counts, run.errors);
        assert!(run.counts.received > 0 && (rate == Rate::Max || run.counts.received == 400));
    }
}

#[test]
fn reading_aborted_record_fails_run() {
    let run = run_cell(&build_transactional_cell(false), |_| ProxyAction::RewriteAbortToCommit);
    assert!(run.counts.aborted_read > 0 && !run.is_error_free(), "{:?}", run.counts);
}
