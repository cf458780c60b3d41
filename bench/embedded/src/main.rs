//! Benchmarks the embedded engine against other Rust logs.
//!
//! With an output directory, the program runs interleaved rounds of every case, records HDR
//! histograms, and writes result.json and report.md. With `--bench` and any criterion flags, the
//! program times each `LogWriter` with criterion.

mod logs;
mod runs;

use std::path::Path;
use std::time::{Duration, Instant};

use serde_json::json;
use uringlog_bench::{FileSystemInfo, HostInfo, create_scratch_directory};
use uringlog_harness::Estimate;
use uringlog_harness::report::{Table, format_estimate, format_number};
use uringlog_storage::{Ack, TopicOptions};

use self::logs::*;
use self::runs::*;

/// The number of measured rounds, which follow one warm-up round.
const ROUND_COUNT: usize = 7;
const QUANTILES: [(&str, f64); 4] =
    [("p50", 0.5), ("p99", 0.99), ("p99.9", 0.999), ("p99.99", 0.9999)];

struct BenchmarkCase {
    group: &'static str,
    name: &'static str,
    measure: Box<dyn Fn(&Path) -> RunMetrics>,
    runs: Vec<RunMetrics>,
}

fn build_cases() -> Vec<BenchmarkCase> {
    let mut cases = Vec::new();
    let mut add_case = |group, name, measure: Box<dyn Fn(&Path) -> RunMetrics>| {
        cases.push(BenchmarkCase { group, name, measure, runs: Vec::new() })
    };
    let group = "Staged: 100 B into memory, on one core";
    for log in STAGING_LOGS {
        add_case(
            group,
            log.name,
            Box::new(move |path| run_on_core(0, || measure_staging(path, log))),
        );
    }
    add_case(group, "the clock alone", Box::new(|_| measure_clock_overhead()));
    for log in WRITTEN_ACK_LOGS {
        add_case(
            "Written: 1,000 records of 100 B a commit, on one core",
            log.name,
            Box::new(move |path| measure_batched_writes(path, log, 1)),
        );
    }
    add_case(
        "The same on two cores, a log on each",
        SHARD.name,
        Box::new(|path| measure_batched_writes(path, SHARD, 2)),
    );
    for (group, logs, ack) in [
        ("Written: one record of 100 B at a time", WRITTEN_ACK_LOGS, Ack::Written),
        ("Durable: one record of 100 B at a time, one writer", DURABLE_ACK_LOGS, Ack::Durable),
    ] {
        for LogUnderTest { name, open } in logs {
            add_case(
                group,
                name,
                Box::new(move |path| measure_single_commits(&mut *open(path), ack)),
            );
        }
    }
    let group = "Durable: one record of 100 B at a time, 16 writers";
    add_case(
        group,
        "Engine, 16 threads",
        Box::new(|path| {
            let engine = EngineWriter::open(path);
            measure_concurrent_threads(|_| engine.clone())
        }),
    );
    add_case(group, "Engine, 16 tasks", Box::new(measure_concurrent_tasks));
    add_case(
        group,
        "okaywal, 16 threads",
        Box::new(|path| {
            let log = OkaywalWriter::open(path);
            measure_concurrent_threads(|_| log.clone())
        }),
    );
    add_case(
        group,
        "raft-engine, 16 threads",
        Box::new(|path| {
            let engine = RaftEngineWriter::open(path);
            measure_concurrent_threads(|region_id| engine.create_region_writer(region_id))
        }),
    );
    let group = "Written: 1 KiB at 100,000 records/s, timed from when each was due";
    let rolling_topic =
        TopicOptions::default().set("segment.bytes", 8 << 20).set("retention.bytes", 16 << 20);
    for (name, topic) in [
        ("Shard, one segment", TopicOptions::default()),
        ("Shard, rolling and deleting 8 MiB segments", rolling_topic),
    ] {
        add_case(group, name, Box::new(move |path| measure_fixed_rate_writes(path, &topic)));
    }
    cases
}

impl BenchmarkCase {
    /// Returns the median over `runs` of the latency at `quantile`. If the histograms were merged,
    /// one host stall would dominate the tail latency.
    fn get_quantile_us(&self, quantile: f64) -> Option<f64> {
        let mut values_us: Vec<_> =
            self.runs.iter().filter_map(|run| run.latency.get_quantile_us(quantile)).collect();
        values_us.sort_by(f64::total_cmp);
        values_us.get(values_us.len() / 2).copied()
    }

    fn build_table_row(&self) -> Vec<String> {
        let rates: Vec<_> =
            self.runs.iter().map(|run| run.records_per_s).filter(|rate| *rate > 0.0).collect();
        let latencies = QUANTILES.map(|(_, quantile)| {
            self.get_quantile_us(quantile)
                .map_or("-".into(), |latency_us| format_number(latency_us * 1e3))
        });
        let allocation_count =
            self.runs[0].allocation_count.map_or("-".into(), |count| count.to_string());
        [
            vec![self.name.into(), format_estimate(Estimate::from_mean(&rates), "")],
            latencies.into(),
            vec![allocation_count],
        ]
        .concat()
    }

    fn to_json(&self) -> serde_json::Value {
        let serialize_run = |run: &RunMetrics| {
            let quantiles = QUANTILES.map(|(name, quantile)| {
                (name.into(), run.latency.get_quantile_us(quantile).into())
            });
            json!({
                "records_per_s": run.records_per_s,
                "latency_us": serde_json::Map::from_iter(quantiles),
                "allocations": run.allocation_count,
            })
        };
        let runs: Vec<_> = self.runs.iter().map(serialize_run).collect();
        json!({ "group": self.group, "name": self.name, "runs": runs })
    }
}

/// Runs the cases whose group name contains `group_filter`, and writes their results to
/// `output_directory`.
fn run_benchmarks(
    output_directory: &Path,
    group_filter: &str,
) -> Result<(), Box<dyn std::error::Error>> {
    let mut cases = build_cases();
    let host = HostInfo::detect()?;
    let disk = FileSystemInfo::from_path(create_scratch_directory(None)?.path())?;
    cases.retain(|case| case.group.contains(group_filter));
    for round in 0..=ROUND_COUNT {
        for case in &mut cases {
            let run = (case.measure)(create_scratch_directory(None)?.path());
            case.runs.extend((round > 0).then_some(run));
        }
    }
    let mut report = format!(
        "# The embedded engine\n\n{}, {} cores, Linux {}, {}. Generated by \
         `scripts/publish-results embedded`: {ROUND_COUNT} interleaved rounds of every case, \
         after one warm-up round. A rate is the mean, with its 95% confidence interval. A \
         percentile is the median over the rounds. Allocations are counted over one million \
         staged records.\n",
        host.cpu.as_deref().unwrap_or("Unknown processor"),
        host.cores,
        host.kernel,
        disk.name
    );
    for group in cases.chunk_by(|a, b| a.group == b.group) {
        let columns =
            ["Log", "Records/s", "p50, ns", "p99, ns", "p99.9, ns", "p99.99, ns", "Allocations"];
        let table = Table {
            rows: group.iter().map(BenchmarkCase::build_table_row).collect(),
            ..Table::new(&columns)
        };
        report +=
            &format!("\n## {}\n\n{}", group[0].group, table.without_empty_columns().to_markdown());
    }
    print!("{report}");
    std::fs::create_dir_all(output_directory)?;
    std::fs::write(output_directory.join("report.md"), report)?;
    let cases: Vec<_> = cases.iter().map(BenchmarkCase::to_json).collect();
    Ok(std::fs::write(
        output_directory.join("result.json"),
        format!("{}\n", json!({ "host": host, "file_system": disk, "cases": cases })),
    )?)
}

fn run_criterion() {
    let mut criterion = criterion::Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1))
        .configure_from_args();
    for (group, logs, record_count, ack) in [
        ("staged", &STAGING_LOGS[..], RECORDS_PER_BATCH, None),
        ("written", &WRITTEN_ACK_LOGS, RECORDS_PER_BATCH, Some(Ack::Written)),
        ("durable", &DURABLE_ACK_LOGS, 1, Some(Ack::Durable)),
    ] {
        let mut group = criterion.benchmark_group(group);
        group.throughput(criterion::Throughput::Elements(record_count));
        for LogUnderTest { name, open } in logs {
            let measure_sample = |iteration_count| {
                let directory = create_scratch_directory(None).unwrap();
                let mut writer = open(directory.path());
                let measure_commit = |_| {
                    let start = Instant::now();
                    (0..record_count).for_each(|_| writer.stage(&RECORD_VALUE));
                    let staging_time = start.elapsed();
                    writer.commit(ack.unwrap_or(Ack::Written));
                    if ack.is_some() { start.elapsed() } else { staging_time }
                };
                (0..iteration_count).map(measure_commit).sum()
            };
            group.bench_function(*name, |bencher| bencher.iter_custom(measure_sample));
        }
    }
    criterion.final_summary();
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => Err("usage: uringlog-embedded-bench OUTPUT_DIRECTORY [GROUP_FILTER], or --bench \
                   [CRITERION_FLAGS]"
            .into()),
        [flag, ..] if flag.starts_with('-') => {
            run_criterion();
            Ok(())
        }
        [output_directory, group_filter @ ..] => {
            run_benchmarks(Path::new(output_directory), &group_filter.join(" "))
        }
    }
}
