//! Tests of production-shaped traffic: distributions, payloads, schedules, groups and concurrent loads.

use std::time::Duration;

use uringlog_bench::*;
use uringlog_io::Backend;
use uringlog_storage::batch::Codec;

use crate::support::*;

fn run_without_faults(cell: &CellConfig) -> RunResult {
    let run = run_cell(cell, |_| ProxyAction::Forward);
    assert!(run.is_error_free(), "{:?} {:?}", run.counts, run.errors);
    run
}

/// Builds a cell that sends 2,000 records in full batches of `batch_size`.
fn build_batched_cell(batch_size: usize) -> CellConfig {
    let mut cell = build_cell(Acks::Leader);
    cell.producer.batch_size = batch_size;
    cell.producer.linger_ms = 300;
    cell.loads[0].rate = Rate::Fixed(10_000.0);
    cell
}

#[test]
fn distributed_sizes_and_headers_reach_the_log_within_the_batch_size() {
    let mut cell = build_batched_cell(4000);
    let record_sizes: SizeDistribution = "64-256:3+2000:1".parse().unwrap();
    cell.record_size = record_sizes.mean();
    cell.producer.partitioning = Partitioning::Key;
    cell.shape = TrafficShape {
        record_sizes: Some(record_sizes),
        key_size: "1-99".parse().ok(),
        headers: "0-4".parse().ok(),
        header_size: "50-150".parse().ok(),
        ..TrafficShape::default()
    };
    // The broker rejects any batch above `batch_size`.
    cell.topic_config.insert("max.message.bytes".into(), "4000".into());
    let run = run_without_faults(&cell);
    // A mean of 620 B of value, 50 B of key, two headers of 111 B, and about 25 B of framing.
    let mean_record_bytes = run.log_bytes / run.counts.received;
    assert!((860..980).contains(&mean_record_bytes), "{mean_record_bytes}");
}

#[test]
fn repeating_a_payload_does_not_raise_the_compression_ratio() {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut generate_line = || {
        let random_text = String::from_iter((0..250).map(|_| rng.alphanumeric()));
        format!("{random_text}{}", "a".repeat(250))
    };
    let payload_file = tempfile::NamedTempFile::new().unwrap();
    let measure_ratio =
        |payload_text: String, set_payload: fn(&mut CellConfig, &std::path::Path)| {
            std::fs::write(payload_file.path(), payload_text).unwrap();
            let mut cell = CellConfig { record_size: 500, ..build_batched_cell(64 << 10) };
            cell.producer.compression = Codec::Lz4;
            set_payload(&mut cell, payload_file.path());
            run_without_faults(&cell).compression_ratio.unwrap()
        };
    let mut ratios = [1, 5, 10_000]
        .map(|line_count| {
            let text = Vec::from_iter((0..line_count).map(|_| generate_line())).join("\n");
            measure_ratio(text, |cell, path| cell.shape.payload_lines = Some(path.into()))
        })
        .to_vec();
    ratios.push(measure_ratio(generate_line(), |cell, path| cell.payload_file = Some(path.into())));
    // Half of each line is incompressible by LZ4, so the ratio of distinct lines is just below 2.
    assert!(ratios.iter().all(|ratio| (1.75..2.1).contains(ratio)), "{ratios:?}");
}

#[test]
fn payload_lines_ignore_encoding_line_endings_and_blank_lines() {
    let measure_mean_bytes = |contents: &[u8]| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(file.path(), contents).unwrap();
        let mut cell = build_cell(Acks::Leader);
        cell.shape.payload_lines = Some(file.path().into());
        PayloadGenerator::measure_mean_value_bytes(&cell).map_err(|error| error.to_string())
    };
    let utf16_bytes =
        Vec::from_iter("\u{feff}é1\r\n12345".encode_utf16().flat_map(u16::to_le_bytes));
    for contents in
        ["é1\n12345\n".as_bytes(), "\u{feff}é1\r\n \r\n\r\n12345".as_bytes(), &utf16_bytes]
    {
        assert_eq!(measure_mean_bytes(contents), Ok(VALUE_METADATA_BYTES + 4));
    }
    assert!(measure_mean_bytes(b" \n").unwrap_err().contains("no line"));
    assert!(measure_mean_bytes(b"\x1f\x8b\x08\0").unwrap_err().contains("byte 3 is NUL"));
}

#[test]
fn rate_shape_determines_the_records_in_each_interval() {
    // At a base rate of 1,000 records/s, the records in the first 250 ms and in the first 500 ms.
    for (rate_shape, expected_counts) in [
        ("burst 5x for 100ms every 400ms", [250, 900]),
        ("burst 0.5x for 50ms every 250ms", [225, 450]),
    ] {
        let sent_counts = [250, 500].map(|duration_ms| {
            let mut cell = CellConfig {
                duration: Duration::from_millis(duration_ms),
                ..build_cell(Acks::Leader)
            };
            cell.loads[0].rate = Rate::Fixed(1000.0);
            cell.shape.rate_shape = rate_shape.parse().ok();
            run_without_faults(&cell).counts.sent
        });
        let mut count_pairs = sent_counts.iter().zip(expected_counts);
        assert!(
            count_pairs.all(|(count, expected)| count.abs_diff(expected) <= 1),
            "{rate_shape}: {sent_counts:?}"
        );
    }
}

#[test]
fn ramp_starts_after_the_warmup() {
    let mut cell = CellConfig { warmup: Duration::from_millis(100), ..build_cell(Acks::Leader) };
    cell.shape.rate_shape = "ramp to 3x".parse().ok();
    let run = run_without_faults(&cell);
    let window_count = run.ack_latency_us.unwrap().count;
    assert!(run.counts.sent.abs_diff(1000) <= 1 && window_count.abs_diff(800) <= 1, "{run:?}");
}

#[test]
fn poisson_arrivals_vary_with_the_seed_and_survive_aborted_transactions() {
    let count_records = |seed, transactions| {
        let mut cell = CellConfig { seed, ..build_cell(Acks::All) };
        cell.shape.arrivals = Arrivals::Poisson;
        cell.producer.batch_size = 4000;
        cell.producer.transactions = transactions;
        run_without_faults(&cell).counts.received
    };
    let record_counts = [1, 2, 3].map(|seed| count_records(seed, None));
    // The standard deviation of 400 Poisson arrivals is 20.
    assert!(record_counts.iter().all(|count| count.abs_diff(400) < 80), "{record_counts:?}");
    assert!(record_counts.iter().any(|count| count.abs_diff(400) > 2), "{record_counts:?}");
    let transactions = TransactionSettings { size: 20, abort_share: 0.5, kip_890: None };
    assert_eq!(count_records(1, Some(transactions)), record_counts[0]);
}

#[test]
fn each_consumer_group_reads_and_commits_every_record() {
    let mut cell = CellConfig { topics: 2, partitions: 5, ..build_cell(Acks::All) };
    cell.consumer = ConsumerSettings {
        fan_out: 2,
        consumers: Some(3),
        commit_interval_ms: Some(60_000),
        ..cell.consumer
    };
    // A run fails if a group's committed offsets are below the offsets that it consumed.
    assert_eq!(run_without_faults(&cell).counts.received, 800);
}

#[test]
fn load_without_consumers_counts_loss_from_the_end_offsets() {
    let mut cell = build_cell(Acks::None);
    cell.consumer.fan_out = 0;
    let run =
        run_cell(
            &cell,
            |index| if index == 10 { ProxyAction::Discard } else { ProxyAction::Forward },
        );
    assert_eq!(run.counts, RecordCounts { sent: 400, lost: 1, ..RecordCounts::default() });
    assert_eq!((run.fetches_per_s, run.e2e_latency_us), (0.0, None));
}

#[test]
fn concurrent_loads_share_the_window_of_a_backlog() {
    let live_cell = build_cell(Acks::All);
    let mut backlog_cell = CellConfig { record_size: 1000, ..build_cell(Acks::Leader) };
    backlog_cell.consumer.backlog_bytes = 500_000;
    let loads = [&live_cell, &backlog_cell].map(|cell| (cell, cell.loads[0]));
    let run = run_on_new_broker(
        Backend::detect().0,
        |_| ProxyAction::Forward,
        0,
        |runner| runner.run_concurrent_loads(&loads, &mut NoOpListener).unwrap(),
    );
    let [live_run, backlog_run] = &run.concurrent_loads[..] else { panic!("{run:?}") };
    assert!(run.is_error_free() && live_run.window_start_s >= 0.24, "{run:?}");
    assert_eq!(run.counts, live_run.counts.merge(backlog_run.counts));
    assert!(live_run.read.is_none() && backlog_run.read.is_some() && run.read.is_some());
    assert_eq!((run.target_rate, run.e2e_latency_us), (Some(4000.0), live_run.e2e_latency_us));
    assert_eq!(run.generator_cpu, live_run.generator_cpu);
}
