//! A benchmark case: one workload, and the conditions under which every broker runs it.
//!
//! The serialized form of [`BenchmarkCase`] is stored in result.json, and identifies a case when
//! results are compared, merged or resumed.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uringlog_bench::{Acks, CellConfig, ClientLibrary, NodeOutage};
use uringlog_config::{format_exact_size, parse_bool, parse_duration};

use crate::values::{self, parse_enum};
use crate::{LatencyTarget, Metric};

/// How cores are assigned to the broker and the generator.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum CoreLayout {
    /// The broker and the generator use disjoint cores
    Separate,
    /// The broker and the generator share all cores
    Shared,
}

/// The durability level that an acknowledgement guarantees.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, ValueEnum)]
pub enum Durability {
    /// No acknowledgement (acks=0)
    #[serde(rename = "none")]
    #[value(skip)]
    None,
    /// Written to the page cache, but not synced
    #[serde(rename = "page cache")]
    PageCache,
    /// Synced to disk
    #[serde(rename = "synced")]
    Synced,
    /// Determined by the configuration of an external cluster
    #[serde(rename = "as the cluster is set")]
    #[value(skip)]
    Unknown,
}

impl fmt::Display for Durability {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

impl fmt::Display for CoreLayout {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(formatter)
    }
}

/// The program that produces the records and, except for `ProducerPerformance`, consumes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum ProducerClient {
    /// uringlog's load generator
    #[default]
    Uringlog,
    /// Kafka's ProducerPerformance tool. Its records are counted by offset, and are not read back
    ProducerPerformance,
    /// Apache Kafka's Java producer and consumer
    Java,
    /// librdkafka's producer and consumer
    Librdkafka,
}

impl ProducerClient {
    /// Returns the client library that a driver runs for this client, if there is one.
    pub fn get_library(self) -> Option<ClientLibrary> {
        match self {
            Self::Java => Some(ClientLibrary::Java),
            Self::Librdkafka => Some(ClientLibrary::Librdkafka),
            Self::Uringlog | Self::ProducerPerformance => None,
        }
    }
}

/// One of several loads that run concurrently, each on its own topics.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TopicLoad {
    /// The load's label in reports.
    pub name: String,
    /// The load's settings. `cell.loads` has one entry.
    #[serde(flatten)]
    pub cell: CellConfig,
}

/// The suite keys that set a case's conditions, such as `repeats`, `layout` and `nodes`.
/// `WorkloadArgs` has the remaining keys.
#[derive(clap::Args, Clone, Debug, Default)]
pub struct ConditionArgs {
    #[arg(long, default_value = "")]
    pub(crate) name: String,
    #[arg(long, default_value = "")]
    description: String,
    #[arg(long, value_parser = clap::value_parser!(u32).range(0..=1000), default_value = "0")]
    max_rate_repeats: u32,
    #[arg(long, value_parser = clap::value_parser!(u32).range(1..=1000), default_value = "1")]
    repeats: u32,
    #[arg(long, value_parser = parse_enum::<CoreLayout>)]
    layout: Option<CoreLayout>,
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=1024))]
    broker_cores: Option<u16>,
    #[arg(long, value_parser = clap::value_parser!(u16).range(1..=9), default_value = "1")]
    nodes: u16,
    #[arg(long, value_parser = parse_bool)]
    tls: Option<bool>,
    #[arg(long, value_parser = parse_duration)]
    kill_at: Option<Duration>,
    #[arg(long, value_parser = parse_duration)]
    restart_at: Option<Duration>,
    #[arg(long, value_parser = parse_enum::<Durability>)]
    pub(crate) durability: Option<Durability>,
    #[arg(long)]
    search: Option<LatencyTarget>,
    #[arg(long, value_parser = parse_enum::<Metric>)]
    measure: Option<Metric>,
    #[arg(long, value_parser = parse_enum::<ProducerClient>, default_value = "uringlog")]
    client: ProducerClient,
    #[arg(long, value_parser = values::parse_broker_setting)]
    broker: Vec<(String, String)>,
    #[arg(long, value_parser = values::parse_broker_setting)]
    uringlog: Vec<(String, String)>,
}

/// A workload and its run conditions, independent of the broker under test and of the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BenchmarkCase {
    /// The name of the suite group that the case belongs to.
    pub name: String,
    /// The group's description, for the report.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub description: String,
    /// The workload configuration: topics, producers, consumers and loads. With `topic_loads`, the
    /// configuration of the first.
    #[serde(flatten)]
    pub cell: CellConfig,
    /// The loads that run concurrently. Empty if `cell` is the only load.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub topic_loads: Vec<TopicLoad>,
    /// The durability that an acknowledgement guarantees.
    pub durability: Durability,
    /// How cores are assigned to the broker and the generator.
    pub layout: CoreLayout,
    /// The broker's core count. `None` selects the default count for `layout`.
    pub broker_cores: Option<u16>,
    /// The number of nodes to start. All nodes share the broker's cores.
    #[serde(default = "get_default_node_count")]
    pub nodes: u16,
    /// Whether clients use TLS.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub tls: bool,
    /// The node failure to inject in each run.
    #[serde(flatten)]
    pub outage: Option<NodeOutage>,
    /// The latency target of a rate search, which finds the highest rate that meets the target.
    pub search: Option<LatencyTarget>,
    /// The primary metric in reports. If `None`, `CellResult::get_requested_metric` selects a
    /// default.
    pub measure: Option<Metric>,
    /// The program that produces the records.
    pub client: ProducerClient,
    /// Settings for every locally started broker.
    pub broker_settings: BTreeMap<String, String>,
    /// Settings that apply only to uringlog.
    pub uringlog_settings: BTreeMap<String, String>,
    /// The number of runs of each load.
    pub repeats: u32,
    /// The number of additional runs at the maximum rate with tailing consumers, which follow the
    /// other runs and measure the highest sustained rate.
    #[serde(default)]
    pub max_rate_repeats: u32,
}

fn get_default_node_count() -> u16 {
    1
}

impl ConditionArgs {
    /// Returns conditions that run each load once, with `settings` applied to uringlog.
    pub fn with_single_repeat(settings: &[(String, String)]) -> Self {
        Self { repeats: 1, nodes: 1, uringlog: settings.into(), ..Self::default() }
    }

    /// Expands `cell` into cases. If `compares_with_kafka`, an unspecified layout expands to both
    /// layouts, and an unspecified acks=all durability expands to both durabilities.
    pub fn expand_cases(&self, cell: &CellConfig, compares_with_kafka: bool) -> Vec<BenchmarkCase> {
        let has_setting = |topic_key: &str, broker_key: &str, expected_value: &str| {
            let broker_setting =
                self.uringlog.iter().chain(&self.broker).find(|(name, _)| name == broker_key);
            let configured_value =
                cell.topic_config.get(topic_key).or(broker_setting.map(|(_, value)| value));
            configured_value.is_some_and(|configured_value| {
                configured_value.trim().eq_ignore_ascii_case(expected_value)
            })
        };
        let durabilities = match (cell.producer.acks, self.durability) {
            (Acks::None, _) => vec![Durability::None],
            _ if has_setting("flush.messages", "log.flush.interval.messages", "1") => {
                vec![Durability::Synced]
            }
            (Acks::Leader, _) => vec![Durability::PageCache],
            _ if has_setting("sync.before.ack", "sync.before.ack", "false") => {
                vec![Durability::PageCache]
            }
            (_, Some(durability)) => vec![durability],
            _ if compares_with_kafka => vec![Durability::PageCache, Durability::Synced],
            _ => vec![Durability::Synced],
        };
        let layouts = match self.layout {
            None if compares_with_kafka && self.broker_cores.is_none() => {
                vec![CoreLayout::Separate, CoreLayout::Shared]
            }
            layout => vec![layout.unwrap_or(CoreLayout::Separate)],
        };
        let build_case = |layout, durability| BenchmarkCase {
            name: self.name.clone(),
            description: self.description.clone(),
            cell: cell.clone(),
            topic_loads: Vec::new(),
            durability,
            layout,
            broker_cores: self.broker_cores,
            nodes: self.nodes,
            tls: self.tls.unwrap_or(false),
            outage: self.kill_at.or(self.restart_at).map(|kill_time| NodeOutage {
                kill_at_ms: kill_time.as_millis() as u64,
                restart_at_ms: self.restart_at.map(|restart_time| restart_time.as_millis() as u64),
            }),
            search: self.search,
            measure: self.measure,
            client: self.client,
            broker_settings: self.broker.iter().cloned().collect(),
            uringlog_settings: self.uringlog.iter().cloned().collect(),
            repeats: self.repeats,
            max_rate_repeats: self.max_rate_repeats,
        };
        durabilities
            .into_iter()
            .flat_map(|durability| {
                layouts.iter().map(move |layout| build_case(*layout, durability))
            })
            .collect()
    }
}

impl BenchmarkCase {
    /// Iterates over the configuration of each concurrent load.
    pub fn iter_cells(&self) -> impl Iterator<Item = &CellConfig> + Clone {
        std::iter::once(&self.cell).chain(self.topic_loads.iter().skip(1).map(|load| &load.cell))
    }

    /// Returns the case that `topic_load` would be on its own.
    pub(crate) fn extract_load(&self, topic_load: &TopicLoad) -> Self {
        Self { cell: topic_load.cell.clone(), topic_loads: Vec::new(), ..self.clone() }
    }

    /// Returns the number of runs before those of `max_rate_repeats`. A rate search has no limit.
    pub(crate) fn count_regular_runs(&self) -> usize {
        self.search.map_or(self.cell.loads.len() * self.repeats as usize, |_| usize::MAX)
    }

    /// Returns whether `self` and `other` can run on the same broker process, apart from their
    /// layouts.
    pub(crate) fn can_share_process(&self, other: &Self) -> bool {
        (self.broker_cores, self.nodes, self.tls, self.outage, &self.broker_settings)
            == (other.broker_cores, other.nodes, other.tls, other.outage, &other.broker_settings)
    }

    /// Lists the settings that distinguish this case from others, keyed by their suite key.
    pub fn list_settings(&self) -> Vec<(String, String)> {
        let Ok(Value::Object(fields)) = serde_json::to_value(self) else {
            unreachable!("BenchmarkCase serializes to a JSON object")
        };
        let mut settings = Vec::new();
        for (key, value) in fields {
            let value_text = match (&*key, value) {
                (
                    "name" | "measure" | "repeats" | "seed" | "client_id" | "warmup_ms"
                    | "duration_ms" | "description" | "max_rate_repeats" | "topic_loads",
                    _,
                ) => continue,
                ("loads", _) => {
                    settings.extend(self.list_load_settings());
                    continue;
                }
                (_, Value::Object(entries)) => {
                    let format_value =
                        |value: Value| value.as_str().unwrap_or_default().to_string();
                    settings.extend(
                        entries.into_iter().map(|(name, value)| (name, format_value(value))),
                    );
                    continue;
                }
                (_, Value::Null) => continue,
                (_, Value::String(text)) => text,
                ("transaction_size", record_count) => record_count.to_string(),
                (_, value)
                    if key.ends_with("_size")
                        || key.ends_with("_bytes")
                        || key.ends_with("_memory") =>
                {
                    format_exact_size(value.as_u64().unwrap_or(0))
                }
                (_, value) => value.to_string(),
            };
            settings.push((key.replace('_', "-"), value_text));
        }
        for topic_load in self.topic_loads.iter().skip(1) {
            let load_settings = self.extract_load(topic_load).list_settings();
            let mut differing_settings = Vec::from_iter(
                load_settings.into_iter().filter(|setting| !settings.contains(setting)),
            );
            differing_settings
                .iter_mut()
                .for_each(|(key, _)| *key = format!("{}.{key}", topic_load.name));
            settings.extend(differing_settings);
        }
        settings
    }

    fn list_load_settings(&self) -> [(String, String); 2] {
        let join_loads = |format_load: fn(&uringlog_bench::LoadSpec) -> String| {
            self.cell.loads.iter().map(format_load).collect::<Vec<_>>().join("+")
        };
        let rates_text = join_loads(|load| match load.rate {
            uringlog_bench::Rate::Max => "max".into(),
            uringlog_bench::Rate::Fixed(rate) => format!("{rate:.0}"),
        });
        [
            ("rate".into(), rates_text),
            ("consume".into(), join_loads(|load| values::get_enum_name(&load.read_mode))),
        ]
    }

    /// Returns whether `other` has the same name and settings, ignoring duration and repeat count.
    pub fn is_equivalent(&self, other: &Self) -> bool {
        self.name == other.name && self.list_settings() == other.list_settings()
    }
}
