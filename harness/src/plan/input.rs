//! The planner's input: the workload, the margins and the hardware. Each flag is also a key in a
//! TOML workload file.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::ensure;
use uringlog_bench::Acks;
use uringlog_config::{parse_integer, parse_number, strict};
use uringlog_storage::batch::Codec;

use super::CostModel;
use super::load_profile::LoadProfile;
use crate::values::parse_enum;
use crate::{Durability, LatencyTarget};

pub(super) const NODES_MAX: u32 = 10_000;
/// The highest key rank whose Zipf weight is summed exactly. An integral approximates higher ranks.
const SUMMED_KEYS_MAX: u64 = 10_000;

fn parse_bounded_integer<const MIN: u32, const MAX: u32>(text: &str) -> Result<u32, String> {
    parse_number(text, MIN..=MAX)
}

fn parse_byte_size(text: &str) -> Result<u32, String> {
    let size_bytes =
        strict::parse_size(text).ok().filter(|bytes| (1.0..=f64::from(64 << 20)).contains(bytes));
    size_bytes
        .map(|bytes| bytes as u32)
        .ok_or("expected a size with its unit, from 1B to 64MiB, such as 100B or 16KiB".into())
}

fn parse_latency_target(text: &str) -> Result<LatencyTarget, String> {
    let target = text.parse::<LatencyTarget>().map_err(|error| error.to_string())?;
    strict::parse_duration(text.rsplit(['<', '=']).next().unwrap_or_default()).map(|_| target)
}

/// A workload, its targets, and the hardware that will run it.
#[derive(clap::Args, Clone, Debug)]
pub struct PlanInput {
    /// Average producer throughput before compression, such as 200MB/s
    #[arg(long, value_name = "RATE", value_parser = strict::parse_rate, help_heading = "Workload")]
    pub(super) ingress: Option<f64>,
    /// Peak producer throughput [default: --ingress]
    #[arg(long, alias = "peak", value_name = "RATE", value_parser = strict::parse_rate, help_heading = "Workload")]
    pub(super) peak_ingress: Option<f64>,
    /// Record size. If specified, Kafka's framing overhead is added to the ingress [default: 1KiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size, help_heading = "Workload")]
    pub(super) record_size: Option<u32>,
    /// Number of producers
    #[arg(long, value_name = "N", value_parser = parse_bounded_integer::<1, 10_000_000>, default_value = "10", help_heading = "Workload")]
    pub(super) producers: u32,
    /// Number of distinct keys [default: records have no key]
    #[arg(long, value_name = "N", value_parser = parse_integer::<std::num::NonZeroU64>, help_heading = "Workload")]
    pub(super) keys: Option<std::num::NonZeroU64>,
    /// Zipf exponent of the key distribution; 0 is uniform
    #[arg(long, alias = "skew", value_name = "EXPONENT", value_parser = |text: &str| parse_number(text, 0.0..=10.0_f64), default_value = "0", help_heading = "Workload")]
    pub(super) key_skew: f64,
    /// Time that a producer waits for a batch to fill (linger.ms)
    #[arg(long, value_name = "TIME", value_parser = strict::parse_duration, default_value = "5ms", help_heading = "Workload")]
    pub(super) linger: Duration,
    /// Maximum batch size (batch.size)
    #[arg(long, value_name = "SIZE", value_parser = parse_byte_size, default_value = "16KiB", help_heading = "Workload")]
    pub(super) batch_size: u32,
    /// Producer acks: 0, 1 or all
    #[arg(long, value_name = "ACKS", value_parser = parse_enum::<Acks>, default_value = "all", allow_negative_numbers = true, help_heading = "Workload")]
    pub(super) acks: Acks,
    /// Durability of acks=all: synced or page-cache [default: the broker's default]
    #[arg(long, value_name = "LEVEL", value_parser = parse_enum::<Durability>, help_heading = "Workload")]
    pub(super) durability: Option<Durability>,
    /// Uncompressed size divided by compressed size
    #[arg(long, value_name = "RATIO", value_parser = strict::parse_ratio, default_value = "1", help_heading = "Workload")]
    pub(super) compression_ratio: f64,
    /// Compression codec [default: lz4 if --compression-ratio is above 1]
    #[arg(long, value_name = "CODEC", value_parser = |text: &str| text.trim().parse::<Codec>(), help_heading = "Workload")]
    pub(super) compression: Option<Codec>,
    /// Replication factor [default: 3, or --nodes if that is lower]
    #[arg(long, alias = "replication-factor", value_name = "N", value_parser = parse_bounded_integer::<1, 100>, help_heading = "Workload")]
    pub(super) replication: Option<u32>,
    /// Number of consumer groups, each of which reads every record
    #[arg(long, value_name = "N", value_parser = parse_bounded_integer::<0, 100_000>, default_value = "1", help_heading = "Workload")]
    pub(super) consumer_groups: u32,
    /// Maximum throughput of one consumer [default: the measured read throughput of one partition]
    #[arg(long, value_name = "RATE", value_parser = strict::parse_rate, help_heading = "Workload")]
    pub(super) consumer_rate: Option<f64>,
    /// Number of partitions [default: computed]
    #[arg(long, value_name = "N", value_parser = parse_bounded_integer::<1, 10_000_000>, help_heading = "Workload")]
    pub(super) partitions: Option<u32>,
    /// Retention time
    #[arg(long, value_name = "TIME", value_parser = strict::parse_duration, default_value = "168h", help_heading = "Workload")]
    pub(super) retention: Duration,

    /// Latency target, such as 'p99 < 10ms' or 'e2e p99.9 < 50ms'
    #[arg(
        long,
        alias = "latency-target",
        value_name = "BOUND", value_parser = parse_latency_target,
        help_heading = "Targets and margins"
    )]
    pub(super) latency: Option<LatencyTarget>,
    /// Expected ingress growth over the hardware's lifetime
    #[arg(long, value_name = "SHARE", value_parser = strict::parse_fraction, default_value = "0%", help_heading = "Targets and margins")]
    pub(super) growth: f64,
    /// Fraction of each resource to leave unused at the peak
    #[arg(long, value_name = "SHARE", value_parser = strict::parse_fraction, default_value = "30%", help_heading = "Targets and margins")]
    pub(super) headroom: f64,
    /// Number of node failures to tolerate at the peak [default: 1, or 0 with one replica]
    #[arg(long, value_name = "N", value_parser = parse_bounded_integer::<0, 100>, help_heading = "Targets and margins")]
    pub(super) nodes_down: Option<u32>,
    /// Consumer lag that must be served from the page cache
    #[arg(long, value_name = "TIME", value_parser = strict::parse_duration, default_value = "30s", help_heading = "Targets and margins")]
    pub(super) lag: Duration,
    /// Duration of the node outage for which catch-up time is estimated
    #[arg(long, value_name = "TIME", value_parser = strict::parse_duration, default_value = "1h", help_heading = "Targets and margins")]
    pub(super) outage: Duration,

    /// Output of `uringlog suite calibrate`, run on the target hardware
    #[arg(long, value_name = "DIR", help_heading = "Hardware")]
    pub(super) results: Option<PathBuf>,
    /// Broker in --results to plan for [default: uringlog, or the only broker]
    #[arg(long, value_name = "NAME", help_heading = "Hardware")]
    pub(super) broker: Option<String>,
    /// Number of nodes whose capacity is computed, instead of the required node count
    #[arg(long, value_name = "N", value_parser = parse_bounded_integer::<1, NODES_MAX>, help_heading = "Hardware")]
    pub(super) nodes: Option<u32>,
    /// Broker cores per node [default: as measured]
    #[arg(long, value_name = "N", value_parser = parse_bounded_integer::<1, 1024>, help_heading = "Hardware")]
    pub(super) cores: Option<u32>,
    /// Disk write throughput per node, such as 230MB/s [default: as measured]
    #[arg(long, value_name = "RATE", value_parser = strict::parse_rate, help_heading = "Hardware")]
    pub(super) disk: Option<f64>,
    /// Disk capacity per node, such as 4TB [default: unlimited]
    #[arg(long, value_name = "SIZE", value_parser = strict::parse_size, help_heading = "Hardware")]
    pub(super) disk_size: Option<f64>,
    /// Network bandwidth per node in each direction, such as 10Gbit/s [default: unlimited]
    #[arg(long, value_name = "RATE", value_parser = strict::parse_rate, help_heading = "Hardware")]
    pub(super) network: Option<f64>,
    /// Memory per node, such as 64GiB [default: unlimited]
    #[arg(long, value_name = "SIZE", value_parser = strict::parse_size, help_heading = "Hardware")]
    pub(super) memory: Option<f64>,
}

impl PlanInput {
    /// Converts the TOML file at `path` to command-line flags. A relative `results` path is
    /// resolved against the file's directory.
    pub fn read_flags_file(path: &Path) -> anyhow::Result<Vec<String>> {
        let mut parser =
            <Self as clap::Args>::augment_args(clap::Command::new("plan").no_binary_name(true));
        let flags = crate::suite::read_flat_settings_file(path, &mut parser)?.into_iter().map(
            |(key, value)| match &*key {
                "results" => format!("--{key}={}", path.with_file_name(value).display()),
                _ => format!("--{key}={value}"),
            },
        );
        Ok(flags.collect())
    }

    /// Fits a cost model to `--results`. Without `--results`, returns the reference host's model.
    pub fn load_model(&self) -> anyhow::Result<CostModel> {
        match &self.results {
            Some(path) => {
                CostModel::fit(&crate::BenchmarkResults::read(path)?, self.broker.as_deref())
            }
            None if self
                .broker
                .as_ref()
                .is_none_or(|broker_name| broker_name.eq_ignore_ascii_case("uringlog")) =>
            {
                Ok(CostModel::load_reference())
            }
            None => anyhow::bail!("--broker requires --results for any broker other than uringlog"),
        }
    }

    /// Returns whether `--ingress` or `--nodes` is set. A plan requires at least one of the two
    /// flags.
    pub fn has_ingress_or_nodes(&self) -> bool {
        self.ingress.is_some() || self.nodes.is_some()
    }

    pub(super) fn validate_input(&self, model: &CostModel) -> anyhow::Result<()> {
        let has_limit =
            [self.disk, self.disk_size, self.network, self.memory].iter().any(Option::is_some)
                || self.cores.is_some()
                || self.results.is_some();
        ensure!(
            self.has_ingress_or_nodes(),
            "specify --ingress to compute the required node count, or --nodes to compute the \
             maximum ingress"
        );
        ensure!(
            has_limit || (self.ingress.is_some() && self.nodes.is_some()),
            "specify the node hardware: --results from `uringlog suite calibrate`, or --disk, \
             --network or --cores"
        );
        ensure!(
            self.peak_ingress.is_none_or(|peak_ingress| self
                .ingress
                .is_some_and(|average_ingress| average_ingress <= peak_ingress)),
            "--peak-ingress requires --ingress, and must not be below it"
        );
        ensure!(self.headroom < 1.0, "--headroom must be below 100%");
        ensure!(self.keys.is_some() || self.key_skew == 0.0, "--key-skew requires --keys");
        ensure!(
            self.compression != Some(Codec::None) || self.compression_ratio == 1.0,
            "--compression none requires --compression-ratio 1, not {}",
            self.compression_ratio
        );
        ensure!(
            self.acks == Acks::All || self.durability != Some(Durability::Synced),
            "--durability synced requires --acks all, not {}",
            self.acks
        );
        ensure!(
            self.cores.is_none() || model.has_cpu_time,
            "--cores cannot be used: the calibration results come from an external cluster and \
             have no CPU time"
        );
        let node_count = self.nodes.unwrap_or(NODES_MAX);
        let replica_count = self.get_replica_count();
        ensure!(
            replica_count <= node_count,
            "{replica_count} replicas need {replica_count} nodes, and --nodes is {node_count}"
        );
        let down_node_count = self.get_down_node_count();
        ensure!(
            down_node_count < node_count,
            "--nodes-down ({down_node_count}) must be below --nodes ({node_count})"
        );
        Ok(())
    }

    pub(super) fn get_replica_count(&self) -> u32 {
        self.replication.unwrap_or(self.nodes.unwrap_or(3).min(3))
    }

    pub(super) fn get_down_node_count(&self) -> u32 {
        self.nodes_down.unwrap_or(u32::from(self.get_replica_count() > 1))
    }

    /// Returns the peak ingress after `--growth`, in bytes per second.
    pub(super) fn get_planned_ingress(&self) -> Option<f64> {
        Some(self.peak_ingress.or(self.ingress)? * (1.0 + self.growth))
    }

    /// Returns the average ingress divided by the peak ingress.
    pub(super) fn get_average_to_peak_ratio(&self) -> f64 {
        self.ingress
            .zip(self.peak_ingress)
            .map_or(1.0, |(average_ingress, peak_ingress)| average_ingress / peak_ingress)
    }

    /// Returns the fraction of records that have the most frequent key.
    pub(super) fn compute_hot_key_fraction(&self) -> f64 {
        let Some(key_count) = self.keys.map(u64::from) else { return 0.0 };
        let lower_bound = key_count.min(SUMMED_KEYS_MAX) as f64 + 0.5;
        let upper_bound = key_count as f64 + 0.5;
        let exponent = 1.0 - self.key_skew;
        let tail_weight = if exponent.abs() < 1e-6 {
            (upper_bound / lower_bound).ln()
        } else {
            (upper_bound.powf(exponent) - lower_bound.powf(exponent)) / exponent
        };
        1.0 / ((1..=key_count.min(SUMMED_KEYS_MAX))
            .map(|key_rank| (key_rank as f64).powf(-self.key_skew))
            .sum::<f64>()
            + tail_weight)
    }

    /// Builds the cluster-wide load profile at `ingress` bytes per second.
    pub(super) fn build_load_profile(
        &self,
        model: &CostModel,
        ingress: f64,
        partition_count: f64,
    ) -> LoadProfile {
        let record_bytes = self.record_size.unwrap_or(1024).into();
        LoadProfile {
            records_per_s: ingress / record_bytes,
            record_bytes,
            batch_bytes: self.batch_size.into(),
            linger_s: self.linger.as_secs_f64(),
            producer_count: self.producers.into(),
            max_in_flight: 5.0,
            partition_count,
            is_keyed: self.keys.is_some(),
            codec: self.compression.unwrap_or(if self.compression_ratio > 1.0 {
                Codec::Lz4
            } else {
                Codec::None
            }),
            compression_ratio: self.compression_ratio,
            is_synced: self.acks == Acks::All
                && self
                    .durability
                    .map_or(model.broker != "kafka", |durability| durability == Durability::Synced),
            fan_out: self.consumer_groups.into(),
            replica_count: 1.0,
        }
    }
}
