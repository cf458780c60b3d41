//! The workload flags, which are also suite keys, and their expansion into cells.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::ensure;
use uringlog_bench::{
    Acks, Arrivals, CellConfig, ConsumerSettings, HostInfo, LoadSpec, Partitioning, PayloadFormat,
    PayloadGenerator, ProducerSettings, Rate, RateShape, ReadMode, SendMode, SizeDistribution,
    TrafficShape, TransactionSettings,
};
use uringlog_config::{
    LoadRate, normalize_value, parse_bool, parse_duration, parse_integer, parse_key_value,
    parse_load_rate, parse_size, parse_size_as,
};
use uringlog_storage::batch::Codec;

use crate::values::{AxisValues, build_axis_parser, parse_client_property, parse_enum};

const CELLS_MAX: usize = 10_000;

fn parse_volume(text: &str) -> Result<u64, String> {
    let Some(percentage_text) = text.trim().strip_suffix('%') else { return parse_size(text) };
    let memory_bytes = HostInfo::detect().map_err(|error| error.to_string())?.memory_bytes;
    Ok(memory_bytes / 100 * u64::from(parse_integer::<u16>(percentage_text)?))
}

fn to_millis(duration: Duration) -> u64 {
    duration.as_millis().try_into().unwrap_or(u64::MAX)
}

fn to_record_rate(rate: LoadRate, record_size: usize) -> Rate {
    match rate {
        LoadRate::Max => Rate::Max,
        LoadRate::RecordsPerSecond(rate) => Rate::Fixed(rate),
        LoadRate::BytesPerSecond(rate) => Rate::Fixed(rate as f64 / record_size as f64),
    }
}

/// Each list is an axis. The sweep has one cell for every combination of values.
#[derive(clap::Args)]
#[command(next_help_heading = "Axes (comma-separated lists)")]
struct AxisArgs {
    /// Producer acks: 0, 1 or all
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_enum::<Acks>), default_value = "0,1,all", allow_negative_numbers = true)]
    acks: Vec<AxisValues<Acks>>,
    /// Maximum batch size (batch.size)
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_size_as::<usize>), default_value = "16KiB,128KiB,1MiB")]
    batch_size: Vec<AxisValues<usize>>,
    /// Time to wait for a batch to fill (linger.ms); applies only at a fixed rate
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_integer::<u64>), default_value = "0")]
    linger_ms: Vec<AxisValues<u64>>,
    /// Size of each record value, at least 16 bytes: a size, a range such as 64-256, or weighted
    /// ranges such as 64-256:3+1KiB:1
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(str::parse::<SizeDistribution>), default_value = "100")]
    record_size: Vec<AxisValues<SizeDistribution>>,
    /// Partitions per topic
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_integer::<u32>), default_value = "1")]
    partitions: Vec<AxisValues<u32>>,
    /// Producers per topic, each with its own connections
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_integer::<usize>), default_value = "1")]
    producers: Vec<AxisValues<usize>>,
    /// Maximum in-flight requests per connection
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_integer::<usize>), default_value = "5")]
    in_flight: Vec<AxisValues<usize>>,
    /// Compression codec: none, gzip, snappy, lz4 or zstd
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(str::parse::<Codec>), default_value = "none")]
    compression: Vec<AxisValues<Codec>>,
    /// Partitioner: sticky, round-robin, key (murmur2, as in Java), key-round-robin or explicit
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_enum::<Partitioning>), default_value = "sticky")]
    partitioning: Vec<AxisValues<Partitioning>>,
    /// Send mode: pipelined, one-at-a-time or fire-and-forget
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_enum::<SendMode>), default_value = "pipelined")]
    send: Vec<AxisValues<SendMode>>,
    /// Records per transaction, or 0 for no transactions. Transactions imply acks=all and
    /// read_committed consumers
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_integer::<u32>), default_value = "0")]
    transaction_size: Vec<AxisValues<u32>>,
    /// Number of consumers that read each record, or 0 for none
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_integer::<usize>), default_value = "1")]
    fan_out: Vec<AxisValues<usize>>,
    /// Run only at this total rate: 10000, 75MB/s or max [default: one run at maximum rate, then
    /// one at --latency-rate]
    #[arg(long, value_name = "LIST", value_parser = build_axis_parser(parse_load_rate))]
    rate: Vec<AxisValues<LoadRate>>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Each run")]
struct RunArgs {
    /// Duration of the unmeasured warm-up
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "300ms")]
    warmup: Duration,
    /// Duration of the measurement window
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "1s")]
    duration: Duration,
    /// Bytes written at which the measurement window ends early: a size, or a percentage of host
    /// memory, such as 120%
    #[arg(long, value_name = "SIZE", value_parser = parse_volume)]
    volume: Option<u64>,
    /// Rate of the latency run, if --rate is not specified
    #[arg(long, value_name = "RATE", value_parser = parse_load_rate, default_value = "10000", conflicts_with = "rate")]
    latency_rate: LoadRate,
    /// Fraction of each value that is zeroes; the rest is random
    #[arg(long, value_name = "SHARE", default_value = "0.5")]
    compressibility: f64,
    /// Random seed for values and keys
    #[arg(long, value_name = "N", default_value = "1")]
    seed: u64,
    /// Number of pregenerated record values, each with random bytes followed by zeroes
    #[arg(long, value_name = "N")]
    payload_pool: Option<usize>,
    /// Use this file as every value; record metadata replaces its first 16 bytes
    #[arg(long, value_name = "FILE")]
    payload_file: Option<PathBuf>,
    /// Time that a broker of an external cluster may be unreachable before the run fails [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    outage_timeout: Option<Duration>,
    /// Number of topics, each with its own partitions, producers and consumers
    #[arg(long, value_name = "N", default_value = "1")]
    topics: u32,
    /// Client id of the producers and consumers
    #[arg(long, value_name = "NAME", default_value = "uringlog-bench")]
    client_id: String,
    /// Time to wait for a response (request.timeout.ms)
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "30s")]
    request_timeout: Duration,
    /// Replication factor of each topic [default: the cluster's default]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i16).range(1..))]
    replication_factor: Option<i16>,
    /// Topic setting, such as sync.before.ack=false
    #[arg(long, value_name = "KEY=VALUE", value_parser = parse_key_value)]
    topic_config: Vec<(String, String)>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Traffic shape")]
struct ShapeArgs {
    /// Use each line of this text file as one value, after 16 bytes of record metadata. Overrides
    /// --record-size
    #[arg(long, value_name = "FILE")]
    payload_lines: Option<PathBuf>,
    /// Content of generated values: random, or json, which overrides --record-size
    #[arg(long, value_name = "FORMAT", value_parser = parse_enum::<PayloadFormat>, default_value = "random")]
    payload: PayloadFormat,
    /// Size of each key, in the syntax of --record-size [default: 8]
    #[arg(long, value_name = "SIZES")]
    key_size: Option<SizeDistribution>,
    /// Number of headers per record, in the syntax of --record-size [default: 0]
    #[arg(long, value_name = "COUNTS")]
    headers: Option<SizeDistribution>,
    /// Size of each header value, in the syntax of --record-size
    #[arg(long, value_name = "SIZES", default_value = "16")]
    header_size: SizeDistribution,
    /// Spacing of records at a fixed rate: even, or poisson for random arrivals
    #[arg(long, value_name = "PROCESS", value_parser = parse_enum::<Arrivals>, default_value = "even")]
    arrivals: Arrivals,
    /// Vary a fixed rate, as in 'burst 5x for 200ms every 2s' or 'ramp to 3x'
    #[arg(long, value_name = "SHAPE")]
    rate_shape: Option<RateShape>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Producers")]
struct ProducerArgs {
    /// Enable idempotence [default: whenever the other settings allow, as in Java]
    #[arg(long, value_name = "BOOL", value_parser = parse_bool)]
    idempotence: Option<bool>,
    /// Fraction of transactions that abort; their records are resent
    #[arg(long, value_name = "SHARE", default_value = "0")]
    abort_share: f64,
    /// Use the KIP-890 transaction protocol [default: whenever the cluster supports it, as in Java]
    #[arg(long, value_name = "BOOL", value_parser = parse_bool)]
    kip_890: Option<bool>,
    /// Number of distinct keys, with --partitioning key
    #[arg(long, value_name = "N", default_value = "10000")]
    keys: u64,
    /// Zipf exponent of the key distribution; 0 is uniform
    #[arg(long, value_name = "EXPONENT", default_value = "0")]
    key_skew: f64,
    /// Target partition, with --partitioning explicit [default: assigned to producers round-robin]
    #[arg(long, value_name = "N")]
    partition: Option<u32>,
    /// Maximum retries per batch
    #[arg(long, value_name = "N", default_value = "2147483647")]
    retries: u32,
    /// Delay before a retry (retry.backoff.ms)
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "100ms")]
    retry_backoff: Duration,
    /// Maximum time to deliver a batch, including retries (delivery.timeout.ms)
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "120s")]
    delivery_timeout: Duration,
    /// Buffer size per producer (buffer.memory)
    #[arg(long, value_name = "SIZE", value_parser = parse_size_as::<usize>, default_value = "32MiB")]
    buffer_memory: usize,
    /// Maximum time that a record waits for buffer space (max.block.ms). The wait counts as latency
    #[arg(long, value_name = "MS", default_value = "60000")]
    max_block_ms: u64,
    /// Maximum request size (max.request.size); a request always has at least one batch
    #[arg(long, value_name = "SIZE", value_parser = parse_size_as::<usize>, default_value = "1MiB")]
    max_request_size: usize,
    #[arg(long, value_parser = parse_client_property, hide = true)]
    producer_config: Vec<(String, String)>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Consumers")]
struct ConsumerArgs {
    /// When to read: tail, or from-start after the window [default: tail at a fixed rate,
    /// from-start at maximum rate]
    #[arg(long, value_name = "WHEN", value_parser = parse_enum::<ReadMode>)]
    consume: Option<ReadMode>,
    /// Consumers that split a topic's partitions, per unit of fan-out [default: one per thread, or one
    /// per consumer group]
    #[arg(long, value_name = "N")]
    consumers: Option<usize>,
    /// Make each unit of fan-out a consumer group that commits its offsets at this interval
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    commit_interval: Option<Duration>,
    /// Consumer lag in bytes to accumulate after the warm-up, before catch-up is measured
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "0")]
    backlog: u64,
    /// Evict the log from the page cache before consumers catch up
    #[arg(long, value_name = "BOOL", value_parser = parse_bool, action = clap::ArgAction::Set, default_value = "false")]
    cold: bool,
    /// Minimum bytes per fetch (fetch.min.bytes)
    #[arg(long, value_name = "SIZE", value_parser = parse_size_as::<i32>, default_value = "1")]
    fetch_min_bytes: i32,
    /// Maximum bytes per fetch (fetch.max.bytes)
    #[arg(long, value_name = "SIZE", value_parser = parse_size_as::<i32>, default_value = "50MiB")]
    fetch_max_bytes: i32,
    /// Maximum bytes per partition per fetch (max.partition.fetch.bytes)
    #[arg(long, value_name = "SIZE", value_parser = parse_size_as::<i32>, default_value = "1MiB")]
    partition_fetch_bytes: i32,
    /// Maximum time that a fetch waits for --fetch-min-bytes (fetch.max.wait.ms)
    #[arg(long, value_name = "TIME", value_parser = parse_duration, default_value = "500ms")]
    fetch_max_wait: Duration,
    #[arg(long, value_parser = parse_client_property, hide = true)]
    consumer_config: Vec<(String, String)>,
}

/// The flags that describe a workload or a sweep of workloads.
#[derive(clap::Args)]
pub struct WorkloadArgs {
    #[command(flatten)]
    axes: AxisArgs,
    #[command(flatten)]
    runs: RunArgs,
    #[command(flatten)]
    shape: ShapeArgs,
    #[command(flatten)]
    producers: ProducerArgs,
    #[command(flatten)]
    consumers: ConsumerArgs,
}

/// Replaces each of `cells` with one copy for each value in `value_lists`.
fn expand_axis<V: Clone>(
    cells: &mut Vec<CellConfig>,
    value_lists: &[AxisValues<V>],
    set_value: impl Fn(&mut CellConfig, V),
) -> anyhow::Result<()> {
    let values = AxisValues::flatten(value_lists);
    ensure!(cells.len() * values.len() <= CELLS_MAX, "a sweep has at most {CELLS_MAX} cells");
    for cell in std::mem::take(cells) {
        for value in &values {
            let mut cell = cell.clone();
            set_value(&mut cell, value.clone());
            cells.push(cell);
        }
    }
    Ok(())
}

impl WorkloadArgs {
    /// Expands the axes into cells, and validates them.
    pub fn expand_cells(&self) -> anyhow::Result<Vec<CellConfig>> {
        let axes = &self.axes;
        let mut cells = vec![self.build_base_cell()];
        ensure!(
            self.producers.partition.is_none()
                || AxisValues::flatten(&axes.partitioning) == [Partitioning::Explicit],
            "--partition requires --partitioning explicit"
        );
        if self.shape.payload_lines.is_some() || self.shape.payload == PayloadFormat::Json {
            cells[0].record_size = PayloadGenerator::measure_mean_value_bytes(&cells[0])?;
        } else {
            expand_axis(&mut cells, &axes.record_size, |cell, sizes| {
                cell.record_size = sizes.mean();
                cell.shape.record_sizes = (sizes.min() < sizes.max()).then_some(sizes);
            })?;
        }
        expand_axis(&mut cells, &axes.partitions, |cell, value| cell.partitions = value)?;
        expand_axis(&mut cells, &axes.producers, |cell, value| cell.producers = value)?;
        expand_axis(&mut cells, &axes.partitioning, |cell, value| {
            cell.producer.partitioning = value
        })?;
        expand_axis(&mut cells, &axes.compression, |cell, value| {
            cell.producer.compression = value
        })?;
        expand_axis(&mut cells, &axes.send, |cell, value| cell.producer.send_mode = value)?;
        expand_axis(&mut cells, &axes.in_flight, |cell, value| cell.producer.in_flight = value)?;
        expand_axis(&mut cells, &axes.fan_out, |cell, value| cell.consumer.fan_out = value)?;
        expand_axis(&mut cells, &axes.acks, |cell, value| cell.producer.acks = value)?;
        expand_axis(&mut cells, &axes.batch_size, |cell, value| cell.producer.batch_size = value)?;
        expand_axis(&mut cells, &axes.linger_ms, |cell, value| cell.producer.linger_ms = value)?;
        let ProducerArgs { abort_share, kip_890, .. } = self.producers;
        expand_axis(&mut cells, &axes.transaction_size, |cell, size| {
            cell.producer.transactions =
                (size > 0).then_some(TransactionSettings { size, abort_share, kip_890 })
        })?;
        if AxisValues::flatten(&axes.acks).contains(&Acks::All) {
            cells.retain(|cell| {
                cell.producer.transactions.is_none() || cell.producer.acks == Acks::All
            });
        }
        let mut rate_lists =
            Vec::from_iter(AxisValues::flatten(&axes.rate).into_iter().map(|rate| vec![rate]));
        if rate_lists.is_empty() {
            rate_lists.push(vec![LoadRate::Max, self.runs.latency_rate]);
        }
        expand_axis(&mut cells, &[AxisValues { values: rate_lists }], |cell, rates| {
            cell.loads = rates
                .iter()
                .map(|rate| self.build_load(to_record_rate(*rate, cell.record_size)))
                .collect();
            cell.producer.idempotence =
                self.producers.idempotence.unwrap_or(cell.producer.can_be_idempotent());
        })?;
        cells.iter().try_for_each(CellConfig::validate)?;
        Ok(cells)
    }

    fn build_load(&self, rate: Rate) -> LoadSpec {
        let default_read_mode =
            if rate == Rate::Max { ReadMode::FromStart } else { ReadMode::Tail };
        LoadSpec { rate, read_mode: self.consumers.consume.unwrap_or(default_read_mode) }
    }

    /// Builds a cell with the first value of each axis.
    fn build_base_cell(&self) -> CellConfig {
        let Self { axes, runs, shape, producers, consumers } = self;
        CellConfig {
            producer: ProducerSettings {
                acks: axes.acks[0].values[0],
                batch_size: axes.batch_size[0].values[0],
                linger_ms: axes.linger_ms[0].values[0],
                in_flight: axes.in_flight[0].values[0],
                idempotence: false,
                compression: axes.compression[0].values[0],
                partitioning: axes.partitioning[0].values[0],
                keys: producers.keys,
                key_skew: producers.key_skew,
                partition: producers.partition,
                send_mode: axes.send[0].values[0],
                retries: producers.retries,
                retry_backoff: producers.retry_backoff,
                request_timeout: runs.request_timeout,
                delivery_timeout: producers.delivery_timeout,
                max_block: Duration::from_millis(producers.max_block_ms),
                buffer_memory: producers.buffer_memory,
                max_request_size: producers.max_request_size,
                transactions: None,
            },
            consumer: ConsumerSettings {
                fan_out: axes.fan_out[0].values[0],
                consumers: consumers.consumers,
                commit_interval_ms: consumers.commit_interval.map(to_millis),
                backlog_bytes: consumers.backlog,
                cold: consumers.cold,
                fetch_min_bytes: consumers.fetch_min_bytes,
                fetch_max_bytes: consumers.fetch_max_bytes,
                partition_fetch_bytes: consumers.partition_fetch_bytes,
                fetch_max_wait: consumers.fetch_max_wait,
            },
            shape: TrafficShape {
                record_sizes: None,
                key_size: shape.key_size.clone(),
                headers: shape.headers.clone(),
                header_size: shape.headers.as_ref().map(|_| shape.header_size.clone()),
                payload_lines: shape.payload_lines.clone(),
                payload: shape.payload,
                arrivals: shape.arrivals,
                rate_shape: shape.rate_shape,
            },
            record_size: axes.record_size[0].values[0].mean(),
            compressibility: runs.compressibility,
            payload_pool: runs.payload_pool,
            payload_file: runs.payload_file.clone(),
            seed: runs.seed,
            topics: runs.topics,
            producers: axes.producers[0].values[0],
            partitions: axes.partitions[0].values[0],
            replication_factor: runs.replication_factor,
            topic_config: runs
                .topic_config
                .iter()
                .map(|(name, value)| (name.clone(), normalize_value(name, value)))
                .collect(),
            producer_config: producers.producer_config.iter().cloned().collect(),
            consumer_config: consumers.consumer_config.iter().cloned().collect(),
            client_id: runs.client_id.clone(),
            outage_timeout_ms: runs.outage_timeout.map(to_millis),
            warmup: runs.warmup,
            duration: runs.duration,
            volume_bytes: runs.volume,
            loads: Vec::new(),
        }
    }
}
