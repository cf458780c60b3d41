//! Identifies the resource that limited a run's throughput.

use serde::{Deserialize, Serialize};

use crate::meter::ResourceUsage;

/// The CPU utilization at which the generator or the broker counts as the bottleneck.
const CPU_SATURATION_THRESHOLD: f64 = 0.9;

/// The resource or setting that limited a run's throughput.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Bottleneck {
    /// The throughput reached 97% of the scheduled rate.
    Rate,
    /// The load generator's CPU was saturated, so the broker may support a higher throughput.
    Generator,
    /// The broker's CPU was saturated.
    Broker,
    /// The cores shared by the generator and the broker were saturated.
    SharedCores,
    /// Neither the generator's nor the broker's CPU was saturated, so disk I/O or request round
    /// trips limited the throughput.
    Waiting,
    /// The generator was not saturated, and the external cluster's CPU usage is unknown.
    Cluster,
}

impl Bottleneck {
    /// Returns the display name for tables and messages.
    pub fn name(self) -> &'static str {
        match self {
            Self::Rate => "fixed rate",
            Self::Generator => "generator CPU",
            Self::Broker => "broker CPU",
            Self::SharedCores => "shared CPU",
            Self::Waiting => "I/O or round trips",
            Self::Cluster => "external cluster",
        }
    }
}

/// The thread counts of the generator and the broker, which bound the number of cores that each can
/// saturate. `shared_core_count` is `Some` if both run on the same cores.
#[derive(Clone, Copy)]
pub(crate) struct ThreadCounts {
    pub(crate) generator_thread_count: usize,
    pub(crate) broker_thread_count: usize,
    pub(crate) shared_core_count: Option<usize>,
}

impl ThreadCounts {
    pub(crate) fn find_bottleneck(self, usage: &ResourceUsage) -> Bottleneck {
        let generator_cpu_usage = usage.generator_cpu_s / usage.elapsed_s;
        let broker_cpu_usage = usage.compute_broker_cpu_usage();
        let generator_utilization = generator_cpu_usage / self.generator_thread_count as f64;
        match broker_cpu_usage {
            Some(broker_cpu)
                if self.shared_core_count.is_some_and(|core_count| {
                    broker_cpu + generator_cpu_usage >= CPU_SATURATION_THRESHOLD * core_count as f64
                }) =>
            {
                Bottleneck::SharedCores
            }
            Some(broker_cpu)
                if broker_cpu / self.broker_thread_count as f64
                    >= generator_utilization.max(CPU_SATURATION_THRESHOLD) =>
            {
                Bottleneck::Broker
            }
            _ if generator_utilization >= CPU_SATURATION_THRESHOLD => Bottleneck::Generator,
            Some(_) => Bottleneck::Waiting,
            None => Bottleneck::Cluster,
        }
    }
}
