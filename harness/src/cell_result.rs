//! The runs and aggregate metrics of a cell, which is one benchmark case on one broker.

use serde::{Deserialize, Serialize};
use uringlog_bench::{
    Bottleneck, LatencyHistogram, LatencyPercentiles, Rate, RecordCounts, RunResult,
};

use crate::metric::merge_histograms;
use crate::{BenchmarkCase, Estimate, Metric, Spread};

/// The cores assigned to a cell. Serialized as the array `[broker, generator]`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "[Vec<usize>; 2]", into = "[Vec<usize>; 2]")]
pub struct CoreAssignment {
    /// The indexes of the broker's CPU cores. Empty for an external cluster.
    pub broker: Vec<usize>,
    /// The indexes of the load generator's CPU cores.
    pub generator: Vec<usize>,
}

impl From<[Vec<usize>; 2]> for CoreAssignment {
    fn from([broker, generator]: [Vec<usize>; 2]) -> Self {
        Self { broker, generator }
    }
}

impl From<CoreAssignment> for [Vec<usize>; 2] {
    fn from(cores: CoreAssignment) -> Self {
        [cores.broker, cores.generator]
    }
}

/// The runs of one case on one broker, and their aggregate metrics.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CellResult {
    /// The broker's name, which is a key of `BenchmarkResults::brokers`.
    pub broker: String,
    /// The workload and its conditions.
    #[serde(flatten)]
    pub case: BenchmarkCase,
    /// The cores that the broker and the generator ran on.
    pub cores: CoreAssignment,
    /// The mean throughput of the runs that `select_throughput_runs` returns.
    pub records_per_s: f64,
    /// The bounds of `records_per_s` from [`Estimate::compute_spread`], if there were at least two
    /// repeats.
    pub records_per_s_interval: Option<[f64; 2]>,
    /// The record counts, summed over all runs.
    #[serde(flatten)]
    pub counts: RecordCounts,
    /// The target rate, in records per second, of the runs that `select_latency_runs` returns.
    pub latency_rate: Option<f64>,
    /// The ack latency percentiles of the runs that `select_latency_runs` returns.
    pub ack_latency_us: Option<LatencyPercentiles>,
    /// The end-to-end latency percentiles of the runs that `select_latency_runs` returns.
    pub e2e_latency_us: Option<LatencyPercentiles>,
    /// The error that prevented a run from completing.
    pub error: Option<String>,
    /// The results of the completed runs, in execution order.
    pub runs: Vec<RunResult>,
    /// The runs that were repeated because host stalls dominated their p99. No metric includes them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub disturbed_runs: Vec<RunResult>,
}

impl CellResult {
    /// Creates a cell with no runs.
    pub fn new(broker: &str, case: BenchmarkCase) -> Self {
        Self {
            broker: broker.into(),
            case,
            cores: Default::default(),
            records_per_s: 0.0,
            records_per_s_interval: None,
            counts: RecordCounts::default(),
            latency_rate: None,
            ack_latency_us: None,
            e2e_latency_us: None,
            error: None,
            runs: Vec::new(),
            disturbed_runs: Vec::new(),
        }
    }

    /// Returns the name and results of each concurrent load, if the case has several.
    pub(crate) fn split_loads(&self) -> Vec<(&str, Self)> {
        let mut load_cells = Vec::new();
        for (load_index, topic_load) in self.case.topic_loads.iter().enumerate() {
            let mut cell = Self::new(&self.broker, self.case.extract_load(topic_load));
            cell.cores = self.cores.clone();
            cell.runs.extend(
                self.runs.iter().filter_map(|run| run.concurrent_loads.get(load_index)).cloned(),
            );
            cell.update_aggregates();
            load_cells.push((&*topic_load.name, cell));
        }
        load_cells
    }

    /// Returns the runs of `loads[load_index]`. For a rate search, returns the runs that confirmed
    /// the final rate, or no runs if fewer than `repeats` met the latency target.
    fn select_load_runs(&self, load_index: usize) -> Vec<&RunResult> {
        let Some(target) = self.case.search else {
            let regular_runs = self.runs.iter().take(self.case.count_regular_runs());
            return regular_runs.skip(load_index).step_by(self.case.cell.loads.len()).collect();
        };
        let confirmed_runs: Vec<_> =
            self.runs.iter().rev().take_while(|run| !run.is_probe && target.is_met(run)).collect();
        if confirmed_runs.len() < self.case.repeats as usize { Vec::new() } else { confirmed_runs }
    }

    /// Returns the runs of the case's first load, from which throughput is computed.
    pub fn select_throughput_runs(&self) -> Vec<&RunResult> {
        self.select_load_runs(0)
    }

    /// Returns the runs of the case's last load, from which latency is computed.
    pub fn select_latency_runs(&self) -> Vec<&RunResult> {
        self.select_load_runs(self.case.cell.loads.len() - 1)
    }

    /// Recomputes the aggregate metrics from `runs`.
    pub fn update_aggregates(&mut self) {
        let throughput_samples: Vec<_> =
            self.select_throughput_runs().iter().map(|run| run.records_per_s).collect();
        let throughput_estimate = Estimate::from_mean(&throughput_samples);
        let latency_runs = self.select_latency_runs();
        let latency_percentiles = [0, 1].map(|histogram_index| {
            merge_histograms(&latency_runs, histogram_index).compute_percentiles()
        });
        self.latency_rate = latency_runs.first().and_then(|run| run.target_rate);
        [self.ack_latency_us, self.e2e_latency_us] = latency_percentiles;
        self.records_per_s = throughput_estimate.map_or(0.0, |mean| mean.value);
        self.records_per_s_interval =
            throughput_estimate.and_then(Estimate::compute_spread).map(Spread::bounds);
        self.counts = self
            .runs
            .iter()
            .map(|run| run.counts)
            .fold(RecordCounts::default(), RecordCounts::merge);
    }

    /// Estimates `metric` over the cell's runs, or returns `None` if no run measured `metric`.
    /// Latency percentiles are computed from the merged histograms.
    pub fn estimate_metric(&self, metric: Metric) -> Option<Estimate> {
        let runs = self.select_metric_runs(metric);
        let samples: Vec<_> = runs.iter().filter_map(|run| metric.get_run_value(run)).collect();
        match metric.get_histogram_quantile() {
            Some((histogram_index, quantile)) => Some(Estimate::new(
                merge_histograms(&runs, histogram_index).get_quantile_us(quantile)?,
                &samples,
            )),
            None if metric == Metric::Throughput => {
                (!runs.is_empty()).then(|| Estimate::new(self.records_per_s, &samples))
            }
            None => Estimate::from_mean(&samples),
        }
    }

    fn select_metric_runs(&self, metric: Metric) -> Vec<&RunResult> {
        match metric {
            Metric::Sustained => self.runs.iter().filter(|run| run.target_rate.is_none()).collect(),
            _ if metric.is_lower_better() => self.select_latency_runs(),
            _ => self.select_throughput_runs(),
        }
    }

    /// Returns the latency `metric` with the host stalls that each record spans subtracted, or `None`
    /// if stalls were not measured.
    pub fn compute_stall_adjusted_latency(&self, metric: Metric) -> Option<f64> {
        let (histogram_index, quantile) = metric.get_histogram_quantile()?;
        let mut histogram = LatencyHistogram::default();
        for run in self.select_latency_runs() {
            histogram.merge(&run.host_stalls.as_ref()?.adjusted_histograms[histogram_index]);
        }
        histogram.get_quantile_us(quantile)
    }

    /// Returns the case's `measure`, or the default metric for its workload.
    pub fn get_requested_metric(&self) -> Metric {
        let case = &self.case;
        let default_metric = match case.cell.loads[0].rate {
            _ if case.search.is_some() => Metric::Throughput,
            _ if case.outage.is_some() && self.ack_latency_us.is_some() => Metric::AckMax,
            _ if case.cell.consumer.backlog_bytes > 0 || case.cell.consumer.cold => Metric::Read,
            Rate::Max if case.cell.producer.transactions.is_some() => Metric::Transactions,
            Rate::Max => Metric::Throughput,
            Rate::Fixed(_) if self.e2e_latency_us.is_some() => Metric::E2eP99,
            Rate::Fixed(_) => Metric::AckP99,
        };
        // CPU usage is unknown for an external cluster, and comparable only at a fixed rate.
        let has_fixed_rate = case
            .iter_cells()
            .all(|cell| cell.loads.last().is_some_and(|load| load.rate != Rate::Max));
        let is_measurable = |metric: &Metric| {
            *metric != Metric::Cpu || (has_fixed_rate && !self.cores.broker.is_empty())
        };
        case.measure.filter(is_measurable).unwrap_or(default_metric)
    }

    /// Returns the most frequent bottleneck of the runs from which `metric` is computed.
    pub fn find_bottleneck(&self, metric: Metric) -> Option<Bottleneck> {
        let runs = self.select_metric_runs(metric);
        let get_bottleneck = |run: &&RunResult| match (metric, run.read) {
            (Metric::Read | Metric::ReadEfficiency, Some(read)) => read.limited_by,
            _ => run.limited_by,
        };
        runs.iter().map(get_bottleneck).max_by_key(|bottleneck| {
            runs.iter().filter(|run| get_bottleneck(run) == *bottleneck).count()
        })
    }

    /// Returns whether every run completed with no client error and no lost or invalid record.
    pub fn is_error_free(&self) -> bool {
        self.error.is_none() && self.runs.iter().all(RunResult::is_error_free)
    }

    /// Returns whether all scheduled runs have completed.
    pub fn is_finished(&self) -> bool {
        self.error.is_none() && crate::schedule::select_next_run(&self.case, &self.runs).is_none()
    }
}
