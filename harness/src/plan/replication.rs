//! The CPU and latency costs of followers, fitted to pairs of runs that differ only in node count.

use serde::{Deserialize, Serialize};
use uringlog_bench::CellConfig;

use super::calibration::{RunSample, iter_steady_samples};
use crate::CellResult;

/// The CPU and latency overhead of replication. Each array is indexed by `is_synced`.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct ReplicationCosts {
    /// The CPU that one follower adds, on both leader and follower, as a fraction of the leader's
    /// CPU for the same writes.
    #[serde(rename = "follower_work")]
    pub(super) follower_cpu_ratio: [Option<f64>; 2],
    /// The time that replication adds to the median ack latency.
    #[serde(rename = "follower_time")]
    pub(super) follower_latency_s: [Option<f64>; 2],
}

fn compute_mean(values: impl Iterator<Item = f64>) -> Option<f64> {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    (count > 0.0).then(|| sum / count)
}

impl ReplicationCosts {
    pub(super) fn fit(cells: &[&CellResult]) -> Self {
        let cell_pairs = cells
            .iter()
            .filter(|multi_node_cell| {
                multi_node_cell.case.nodes > 1
                    && multi_node_cell.case.outage.is_none()
                    && multi_node_cell.case.cell.replication_factor != Some(1)
            })
            .filter_map(|multi_node_cell| {
                let is_single_node_match = |single_node_cell: &&&CellResult| {
                    single_node_cell.case.nodes == 1
                        && single_node_cell.case.durability == multi_node_cell.case.durability
                        && multi_node_cell.case.cell
                            == CellConfig {
                                replication_factor: multi_node_cell.case.cell.replication_factor,
                                ..single_node_cell.case.cell.clone()
                            }
                };
                Some((*cells.iter().find(is_single_node_match)?, *multi_node_cell))
            });
        let cell_pairs = Vec::from_iter(cell_pairs);
        let fit_overhead_per_durability =
            |get_value: fn(&RunSample<'_>) -> Option<f64>,
             compute_overhead: fn(f64, f64, f64) -> f64| {
                [false, true].map(|is_synced| {
                    let compute_cell_mean = |cell| {
                        compute_mean(
                            iter_steady_samples(cell)
                                .filter(|sample| sample.profile.is_synced == is_synced)
                                .filter_map(|sample| get_value(&sample)),
                        )
                    };
                    compute_mean(cell_pairs.iter().filter_map(
                        |(single_node_cell, multi_node_cell)| {
                            let case = &multi_node_cell.case;
                            let replica_count =
                                case.cell.replication_factor.unwrap_or(case.nodes.min(3) as i16);
                            let overhead = compute_overhead(
                                compute_cell_mean(single_node_cell)?,
                                compute_cell_mean(multi_node_cell)?,
                                f64::from(replica_count - 1),
                            );
                            Some(overhead.max(0.0))
                        },
                    ))
                })
            };
        let compute_cpu_per_record = |RunSample { run, profile, .. }: &RunSample<'_>| {
            (run.target_rate.is_none() && profile.fan_out == 0.0)
                .then_some(run.broker_cpu? / run.records_per_s)
        };
        Self {
            follower_cpu_ratio: fit_overhead_per_durability(
                compute_cpu_per_record,
                |single_node_mean, multi_node_mean, follower_count| {
                    (multi_node_mean / single_node_mean - 1.0) / follower_count
                },
            ),
            follower_latency_s: fit_overhead_per_durability(
                |sample| Some(sample.run.ack_latency_us?.p50 / 1e6),
                |single_node_mean, multi_node_mean, _| multi_node_mean - single_node_mean,
            ),
        }
    }
}
