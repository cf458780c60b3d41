//! The consumer group benchmark. Brokers are compared at equal durability, after JVM warm-up, in
//! both core layouts, and with interleaved runs.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use serde::Serialize;
use uringlog_bench::{ClusterAdmin, CommitThroughput, ConsumerGroups, Error, LocalBroker};
use uringlog_client::ClientConfig;
use uringlog_io::cores;

use crate::peers::ClusterTopology;
use crate::report::{Table, format_estimate, format_number, format_time, get_display_name};
use crate::warmup::run_until_plateau;
use crate::{BrokerInfo, BrokerUnderTest, CoreLayout, Durability, Estimate, SessionObserver};

const FIRST_RECORD_SAMPLE_COUNT: usize = 50;
const WARMUP_ROUNDS_MAX: usize = 15;
const CLIENT_ID: &str = "uringlog-bench";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);

/// The parameters of the consumer group benchmark.
pub struct GroupBenchmark<'a> {
    /// The brokers to measure: uringlog and optionally Kafka, or one or two external clusters.
    pub brokers: Vec<BrokerUnderTest>,
    /// Settings that apply only to uringlog.
    pub uringlog_settings: BTreeMap<String, String>,
    /// The number of groups that stay joined throughout the benchmark.
    pub group_count: usize,
    /// The number of measurements of each metric.
    pub repeat_count: usize,
    /// The duration of each commit throughput measurement.
    pub measurement_duration: Duration,
    /// The parent of the brokers' scratch directories.
    pub data_directory: Option<&'a Path>,
}

/// The measurements of one broker in one round.
#[derive(Serialize)]
pub struct GroupRunResult {
    broker: String,
    /// The core layout, or `None` for an external cluster.
    layout: Option<CoreLayout>,
    durability: Durability,
    all_groups: CommitThroughput,
    one_group: CommitThroughput,
    first_record_p50_us: f64,
}

/// The results of the consumer group benchmark.
#[derive(Default, Serialize)]
pub struct GroupResults {
    brokers: BTreeMap<String, BrokerInfo>,
    runs: Vec<GroupRunResult>,
}

fn set_durability(
    broker_under_test: &BrokerUnderTest,
    config: &ClientConfig,
    durability: Durability,
) -> Result<(), Error> {
    let cluster_admin = ClusterAdmin::new(config.clone());
    let is_synced = durability == Durability::Synced;
    match broker_under_test {
        BrokerUnderTest::Kafka(_) => cluster_admin
            .set_cluster_default("log.flush.interval.messages", is_synced.then_some("1")),
        BrokerUnderTest::Uringlog(_) => {
            cluster_admin.set_cluster_default("sync.before.ack", (!is_synced).then_some("false"))
        }
        BrokerUnderTest::ExternalCluster(_) => Ok(()),
    }
}

/// One broker under test, and its groups.
struct GroupBenchmarkTarget<'a> {
    broker_under_test: &'a BrokerUnderTest,
    /// The broker's process, which is suspended between its measurements.
    local_broker: Option<&'a LocalBroker>,
    config: ClientConfig,
    groups: ConsumerGroups<'a>,
}

impl<'a> GroupBenchmarkTarget<'a> {
    fn new(broker_under_test: &'a BrokerUnderTest, local_broker: Option<&'a LocalBroker>) -> Self {
        let config = match broker_under_test {
            BrokerUnderTest::ExternalCluster(cluster) => {
                cluster.build_client_config(CLIENT_ID, REQUEST_TIMEOUT)
            }
            _ => ClientConfig::new(
                local_broker.map_or(&[][..], LocalBroker::addresses).into(),
                CLIENT_ID,
                REQUEST_TIMEOUT,
            ),
        };
        Self {
            broker_under_test,
            local_broker,
            groups: ConsumerGroups::new(config.clone(), local_broker),
            config,
        }
    }

    fn run_while_resumed<T>(
        &mut self,
        operation: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.local_broker.map(|broker| broker.set_suspended(false)).transpose()?;
        let value = operation(self)?;
        self.local_broker.map(|broker| broker.set_suspended(true)).transpose()?;
        Ok(value)
    }
}

impl GroupBenchmark<'_> {
    /// Runs the consumer group benchmark in both core layouts, or once against external clusters.
    /// Changes the calling thread's CPU
    /// affinity.
    pub fn run_benchmark(
        &self,
        observer: &mut dyn SessionObserver,
    ) -> anyhow::Result<GroupResults> {
        let mut results = GroupResults::default();
        if matches!(self.brokers[0], BrokerUnderTest::ExternalCluster(_)) {
            self.run_on_external_clusters(&mut results, observer)?;
            return Ok(results);
        }
        let allowed_cores = cores::get_allowed_cores()?;
        let (lower_cores, upper_cores) = allowed_cores.split_at(allowed_cores.len().div_ceil(2));
        // The default `group.initial.rebalance.delay.ms` of 3 s would dominate the time to first
        // record.
        let settings =
            BTreeMap::from([("group.initial.rebalance.delay.ms".to_string(), "0".to_string())]);
        // `CoreLayout::Shared` runs first, because `CoreLayout::Separate` pins the calling thread.
        for (layout, broker_cores) in
            [(CoreLayout::Shared, &allowed_cores[..]), (CoreLayout::Separate, lower_cores)]
        {
            let mut brokers = Vec::new();
            for broker_under_test in &self.brokers {
                observer.begin_step(&format!("{}: starting", broker_under_test.name()), 0.0, 0.0);
                let (broker, mut broker_info) = broker_under_test
                    .start_broker(
                        &settings,
                        &self.uringlog_settings,
                        self.data_directory,
                        broker_cores,
                        ClusterTopology::SINGLE_NODE,
                    )?
                    .expect("no broker is an external cluster");
                broker_info.settings.extend(settings.clone());
                if matches!(broker_under_test, BrokerUnderTest::Uringlog(_)) {
                    broker_info.settings.extend(self.uringlog_settings.clone());
                }
                broker.set_suspended(true)?;
                brokers.push(broker);
                results.brokers.insert(broker_under_test.name().into(), broker_info);
                observer.set_scratch_directories(
                    brokers.iter().map(|broker| broker.directory().into()).collect(),
                );
            }
            if layout == CoreLayout::Separate {
                upper_cores.first().map(|core| cores::pin_current_thread(*core)).transpose()?;
            }
            let mut targets = Vec::from_iter(self.brokers.iter().zip(&brokers).map(
                |(broker_under_test, broker)| {
                    GroupBenchmarkTarget::new(broker_under_test, Some(broker))
                },
            ));
            let durabilities = [Durability::PageCache, Durability::Synced];
            self.run_layout(
                Some(layout),
                &durabilities,
                &mut targets,
                &mut results.runs,
                observer,
            )?;
        }
        Ok(results)
    }

    /// Measures the external clusters, and then deletes the benchmark's groups and topics.
    fn run_on_external_clusters(
        &self,
        results: &mut GroupResults,
        observer: &mut dyn SessionObserver,
    ) -> anyhow::Result<()> {
        for broker_under_test in &self.brokers {
            if let BrokerUnderTest::ExternalCluster(cluster) = broker_under_test {
                let (broker_info, _) = cluster.describe_cluster(CLIENT_ID, REQUEST_TIMEOUT)?;
                results.brokers.insert(cluster.label.clone(), broker_info);
            }
        }
        let mut targets = Vec::from_iter(
            self.brokers.iter().map(|broker| GroupBenchmarkTarget::new(broker, None)),
        );
        let topic_names = Vec::from_iter(targets.iter().map(|target| target.groups.topic_name()));
        observer.set_active_topics(Some(&topic_names.join(" and ")));
        let result = self.run_layout(
            None,
            &[Durability::Unknown],
            &mut targets,
            &mut results.runs,
            observer,
        );
        for GroupBenchmarkTarget { groups, .. } in targets {
            let topic_name = groups.topic_name().to_string();
            if let Err(error) = groups.delete_groups_and_topic() {
                observer.report_warning(&format!(
                    "failed to delete topic {topic_name} and its groups: {error}"
                ));
            }
        }
        observer.set_active_topics(None);
        Ok(result?)
    }

    fn run_layout(
        &self,
        layout: Option<CoreLayout>,
        durabilities: &[Durability],
        targets: &mut [GroupBenchmarkTarget<'_>],
        runs: &mut Vec<GroupRunResult>,
        observer: &mut dyn SessionObserver,
    ) -> Result<(), Error> {
        for target in targets.iter_mut() {
            target.run_while_resumed(|GroupBenchmarkTarget { groups, .. }| {
                groups.create_topic().and_then(|()| groups.join_groups(self.group_count))
            })?;
        }
        for &durability in durabilities {
            for round_index in 0..=self.repeat_count {
                for target in targets.iter_mut() {
                    let step_duration_s = 2.0 * self.measurement_duration.as_secs_f64();
                    observer.begin_step(
                        &format!("{}: durability {durability}", target.broker_under_test.name()),
                        step_duration_s,
                        step_duration_s * (self.repeat_count + 1 - round_index) as f64,
                    );
                    observer.should_continue(0.0).then_some(()).ok_or(Error::Interrupted)?;
                    target.run_while_resumed(
                        |GroupBenchmarkTarget { broker_under_test, config, groups, .. }| {
                            if round_index == 0 {
                                return set_durability(broker_under_test, config, durability)
                                    .and_then(|()| self.warm_up_groups(groups));
                            }
                            runs.push(GroupRunResult {
                                broker: broker_under_test.name().into(),
                                layout,
                                durability,
                                all_groups: groups.measure_commit_throughput(
                                    self.group_count,
                                    self.measurement_duration,
                                )?,
                                one_group: groups
                                    .measure_commit_throughput(1, self.measurement_duration / 2)?,
                                first_record_p50_us: groups
                                    .measure_time_to_first_record(
                                        FIRST_RECORD_SAMPLE_COUNT,
                                        self.measurement_duration,
                                    )?
                                    .get_quantile_us(0.5)
                                    .unwrap_or_default(),
                            });
                            Ok(())
                        },
                    )?;
                }
            }
        }
        Ok(())
    }

    fn warm_up_groups(&self, groups: &mut ConsumerGroups<'_>) -> Result<(), Error> {
        run_until_plateau(WARMUP_ROUNDS_MAX, || {
            let commit_rate = groups
                .measure_commit_throughput(self.group_count, self.measurement_duration)?
                .per_s;
            groups.measure_time_to_first_record(
                FIRST_RECORD_SAMPLE_COUNT,
                self.measurement_duration,
            )?;
            Ok(commit_rate)
        })
    }
}

/// A row of the results table.
struct GroupMetric {
    title: &'static str,
    /// Whether the value is a time in microseconds, for which a lower value is better.
    is_latency: bool,
    get_value: fn(&GroupRunResult) -> Option<f64>,
}

const GROUP_METRICS: [GroupMetric; 4] = [
    GroupMetric {
        title: "Commits/s, all groups",
        is_latency: false,
        get_value: |run| Some(run.all_groups.per_s),
    },
    GroupMetric {
        title: "Commits per broker CPU-second",
        is_latency: false,
        get_value: |run| Some(run.all_groups.per_s / run.all_groups.broker_cpu?),
    },
    GroupMetric {
        title: "Commits/s, one group",
        is_latency: false,
        get_value: |run| Some(run.one_group.per_s),
    },
    GroupMetric {
        title: "Time to first record, p50",
        is_latency: true,
        get_value: |run| Some(run.first_record_p50_us),
    },
];

impl GroupResults {
    /// Builds a table of each metric at each durability, in the layout most favourable to the second
    /// broker. A ratio above 1 means that the first broker is better.
    pub fn build_table(&self) -> Table {
        let candidate_name = self.runs.first().map_or("", |run| &run.broker);
        let peer_name = self
            .runs
            .iter()
            .map(|run| &*run.broker)
            .find(|name| *name != candidate_name)
            .unwrap_or("");
        let mut table = Table::new(&[
            "Metric",
            "Durability",
            "Layout",
            get_display_name(candidate_name),
            get_display_name(peer_name),
            "Ratio",
        ]);
        for metric in &GROUP_METRICS {
            for durability in [Durability::PageCache, Durability::Synced, Durability::Unknown] {
                let compare_brokers = |layout: Option<CoreLayout>| {
                    let [candidate_mean, peer_mean] =
                        [candidate_name, peer_name].map(|broker_name| {
                            let runs = self.runs.iter().filter(|run| {
                                (&*run.broker, run.layout, run.durability)
                                    == (broker_name, layout, durability)
                            });
                            Estimate::from_mean(&Vec::from_iter(runs.filter_map(metric.get_value)))
                        });
                    let candidate_mean = candidate_mean?;
                    let ratio = peer_mean.map(|peer_mean| match metric.is_latency {
                        true => peer_mean.divide_by(candidate_mean),
                        false => candidate_mean.divide_by(peer_mean),
                    });
                    let format_value = if metric.is_latency { format_time } else { format_number };
                    let row = vec![
                        metric.title.into(),
                        durability.to_string(),
                        layout.map_or(String::new(), |layout| layout.to_string()),
                        format_value(candidate_mean.value),
                        peer_mean.map_or("-".into(), |mean| format_value(mean.value)),
                        format_estimate(ratio, "×"),
                    ];
                    Some((ratio.map_or(0.0, |ratio| ratio.value), row))
                };
                let layouts = [Some(CoreLayout::Separate), Some(CoreLayout::Shared), None];
                let comparison = layouts
                    .into_iter()
                    .filter_map(compare_brokers)
                    .min_by(|(a, _), (b, _)| a.total_cmp(b));
                table.rows.extend(comparison.map(|(_, row)| row));
            }
        }
        table.without_empty_columns()
    }
}
