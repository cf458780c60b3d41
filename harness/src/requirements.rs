//! Estimates the time, disk space, memory and open files that a suite requires, and checks them
//! against the host.

use std::time::Duration;

use bytesize::ByteSize;
use indicatif::HumanCount;
use uringlog_bench::{CellConfig, PayloadGenerator, Rate};

use crate::run_estimate::{estimate_remaining_work, estimate_written_bytes};
use crate::{BenchmarkCase, BenchmarkSession, BrokerUnderTest, CellResult};

/// The time to start and warm up one Kafka node, incurred once per topology.
const KAFKA_STARTUP_DURATION_S: f64 = 70.0;
const KAFKA_MEMORY_BYTES: u64 = 3 << 30;
const PARTITIONS_MAX: u64 = 100_000;
const RESERVED_FILE_COUNT: u64 = 500;
const SCALE_DOWN_HINT: &str = "lower --topics, --partitions or --producers";

/// The resources that a suite is estimated to require.
#[derive(Clone, Debug, Default)]
pub struct ResourceRequirements {
    /// The number of remaining runs.
    pub run_count: u64,
    /// The total duration of the remaining runs.
    pub total_duration: Duration,
    /// The maximum number of bytes that one run writes, including replicas.
    pub disk_bytes: u64,
    /// The requirements that the host does not meet, each with the flag to change.
    pub violations: Vec<String>,
}

impl ResourceRequirements {
    /// Estimates the requirements of running `cells` in `session`, on a cluster of `node_count`
    /// nodes.
    pub fn estimate(
        session: &BenchmarkSession,
        cells: &[CellResult],
        node_count: usize,
    ) -> anyhow::Result<Self> {
        let mut requirements = Self::default();
        let mut total_duration_s = 0.0;
        let mut kafka_topologies = Vec::new();
        for cell in cells {
            let case = &cell.case;
            let broker = session.find_broker(&cell.broker);
            let remaining_work = estimate_remaining_work(cell);
            requirements.run_count += remaining_work.run_count;
            total_duration_s += remaining_work.duration_s;
            if matches!(broker, BrokerUnderTest::Kafka(_))
                && !kafka_topologies.contains(&(case.broker_cores, case.nodes))
            {
                kafka_topologies.push((case.broker_cores, case.nodes));
            }
            let node_count = node_count.max(case.nodes.into());
            let replica_count =
                u64::from(case.nodes).min(case.cell.replication_factor.unwrap_or(3) as u64);
            let estimate_max_bytes = |cell: &CellConfig| {
                let rates = cell
                    .loads
                    .iter()
                    .map(|load| load.rate)
                    .chain((case.max_rate_repeats > 0).then_some(Rate::Max));
                rates.map(|rate| estimate_written_bytes(cell, rate, case.client)).max().unwrap_or(0)
            };
            let written_bytes =
                case.iter_cells().map(estimate_max_bytes).fold(0, u64::saturating_add);
            requirements.disk_bytes =
                requirements.disk_bytes.max(written_bytes.saturating_mul(replica_count));
            let violations = case
                .iter_cells()
                .map(|cell| find_violations(session, case, cell, broker, node_count));
            for violation in violations.collect::<Result<Vec<_>, _>>()?.concat() {
                if !requirements.violations.contains(&violation) {
                    requirements.violations.push(violation);
                }
            }
        }
        requirements.total_duration = Duration::from_secs(
            (total_duration_s
                + kafka_topologies
                    .iter()
                    .map(|(.., node_count)| KAFKA_STARTUP_DURATION_S * f64::from(*node_count))
                    .sum::<f64>())
            .ceil() as u64,
        );
        if requirements.disk_bytes > session.disk_bytes_max {
            let required_size = ByteSize(requirements.disk_bytes);
            let allowed_size = ByteSize(session.disk_bytes_max);
            requirements.violations.push(format!(
                "one run writes about {required_size}, which exceeds the disk limit of \
                 {allowed_size}; lower --duration, --warmup, --rate or --backlog"
            ));
        }
        Ok(requirements)
    }
}

fn check_open_files(
    cell: &CellConfig,
    broker: &BrokerUnderTest,
    node_count: usize,
) -> anyhow::Result<Option<String>> {
    let consumer_count =
        cell.consumer.consumers.unwrap_or(1).min(cell.partitions as usize) * cell.consumer.fan_out;
    let connection_count = (cell.producers.saturating_add(consumer_count) as u64)
        .saturating_mul(u64::from(cell.topics) * node_count as u64);
    let partition_file_count = match broker {
        BrokerUnderTest::ExternalCluster(..) => 0,
        _ => cell.partition_count(),
    };
    let required_file_count =
        connection_count.saturating_add(partition_file_count).saturating_add(RESERVED_FILE_COUNT);
    let open_file_limit = crate::doctor::get_open_file_limit()?;
    let is_exceeded =
        required_file_count > open_file_limit || partition_file_count > PARTITIONS_MAX;
    Ok(is_exceeded.then(|| {
        format!(
            "{} partitions and {} connections are too many for one host with a limit of {} open \
             files; {SCALE_DOWN_HINT}",
            HumanCount(cell.partition_count()),
            HumanCount(connection_count),
            HumanCount(open_file_limit)
        )
    }))
}

fn check_memory(
    session: &BenchmarkSession,
    case: &BenchmarkCase,
    cell: &CellConfig,
    broker: &BrokerUnderTest,
) -> Option<String> {
    let producer = &cell.producer;
    // Each producer is assumed to use 32 KiB, plus `buffered_bytes` of full batches (at most
    // `buffer_memory`) at maximum rate.
    let buffered_bytes = (cell.partitions as usize)
        .saturating_add(2 * producer.in_flight)
        .saturating_mul(producer.batch_size.max(cell.record_size));
    let is_max_rate = case.search.is_some() || cell.loads.iter().any(|load| load.rate == Rate::Max);
    let bytes_per_producer =
        if is_max_rate { buffered_bytes.min(producer.buffer_memory) } else { 0 } + (32 << 10);
    let heap_bytes = if matches!(broker, BrokerUnderTest::Kafka(_)) {
        KAFKA_MEMORY_BYTES * u64::from(case.nodes)
    } else {
        0
    };
    let required_memory_bytes = (bytes_per_producer as u64)
        .saturating_mul(cell.producer_count() as u64)
        .saturating_add(heap_bytes);
    let host_memory_bytes = session.results.host.memory_bytes;
    (required_memory_bytes > host_memory_bytes / 10 * 8).then(|| {
        format!(
            "the workload requires about {} of memory, and the host has {}; {SCALE_DOWN_HINT}",
            ByteSize(required_memory_bytes),
            ByteSize(host_memory_bytes)
        )
    })
}

fn find_violations(
    session: &BenchmarkSession,
    case: &BenchmarkCase,
    cell: &CellConfig,
    broker: &BrokerUnderTest,
    node_count: usize,
) -> anyhow::Result<Vec<String>> {
    let is_external = matches!(broker, BrokerUnderTest::ExternalCluster(..));
    let mut violations = Vec::new();
    if let Some(replication_factor) = cell
        .replication_factor
        .filter(|replication_factor| *replication_factor as i64 > node_count as i64)
    {
        let alternative_hint = if is_external {
            String::new()
        } else {
            format!(", or --with nodes={replication_factor}")
        };
        violations.push(format!(
            "replication factor {replication_factor} exceeds the node count {node_count}; pass \
             --replication-factor {node_count}{alternative_hint}"
        ));
    }
    match cell.validate_scale() {
        Err(error) => violations.push(format!("{error}; {SCALE_DOWN_HINT}")),
        Ok(()) if cell.payload_file.is_some() => violations
            .extend(PayloadGenerator::from_cell(cell).err().map(|error| error.to_string())),
        Ok(()) => {}
    }
    violations.extend(check_open_files(cell, broker, node_count)?);
    violations.extend(check_memory(session, case, cell, broker));
    if case.search.is_some() && session.shared_schedule.is_some() {
        violations.push(
            "search cannot be combined with --start-at; specify --rate, or omit --start-at".into(),
        );
    }
    if case.outage.is_some() && is_external {
        violations.push(
            "kill-at cannot kill a node of an external cluster; omit --bootstrap-server".into(),
        );
    }
    if cell.consumer.cold && is_external {
        violations.push(
            "cold=true cannot evict the page cache of an external cluster; pass --with cold=false"
                .into(),
        );
    }
    Ok(violations)
}
