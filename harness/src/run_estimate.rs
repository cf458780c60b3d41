//! Estimates the duration and disk usage of runs before they start.

use uringlog_bench::{CellConfig, Rate, RateShape, ReadMode};

use crate::schedule::{self, MAX_RATE_LOAD, PROBE_DURATION_MAX, TYPICAL_PROBE_COUNT};
use crate::{CellResult, ProducerClient};

/// The assumed throughput of a maximum-rate run. A faster run may end early at `--max-disk`.
const ASSUMED_MAX_BYTES_PER_S: f64 = 1e9;
const ASSUMED_MAX_RECORDS_PER_S: f64 = 1e7;
/// The assumed throughput of a maximum-rate run through a client library, relative to the above.
const CLIENT_LIBRARY_RATE_FRACTION: f64 = 0.25;
/// The time to start and close the clients of a client library.
const CLIENT_LIBRARY_SETUP_S: f64 = 1.5;
const RECORD_OVERHEAD_BYTES: f64 = 12.0;
/// The time to create and delete one partition on uringlog.
const URINGLOG_PARTITION_SETUP_S: f64 = 0.002;
/// The time to create and delete one partition on a broker other than uringlog.
const PEER_PARTITION_SETUP_S: f64 = 0.01;

/// Estimates the duration in seconds and the bytes written of one run of `cell` at `rate`.
fn estimate_run_size(cell: &CellConfig, rate: Rate, client: ProducerClient) -> (f64, f64) {
    let record_bytes = cell.compute_mean_record_bytes() as f64 + RECORD_OVERHEAD_BYTES;
    let bytes_per_s = match rate {
        Rate::Fixed(rate) => {
            rate * record_bytes * cell.shape.rate_shape.map_or(1.0, RateShape::compute_mean_factor)
        }
        Rate::Max => {
            ASSUMED_MAX_BYTES_PER_S.min(ASSUMED_MAX_RECORDS_PER_S * record_bytes)
                * client.get_library().map_or(1.0, |_| CLIENT_LIBRARY_RATE_FRACTION)
        }
    };
    // `backlog_bytes` counts twice, because consuming it takes about as long as producing it.
    let duration_s = (cell.warmup + cell.duration).as_secs_f64()
        + 2.0 * cell.consumer.backlog_bytes as f64 / bytes_per_s;
    let duration_s = cell
        .volume_bytes
        .map_or(duration_s, |volume_bytes| duration_s.min(volume_bytes as f64 / bytes_per_s));
    (duration_s, duration_s * bytes_per_s)
}

/// Returns an upper bound on the bytes that `cell` retains, if it sets `retention.bytes`.
pub(crate) fn estimate_retained_bytes(cell: &CellConfig) -> Option<u64> {
    let get_byte_setting =
        |setting_name: &str| cell.topic_config.get(setting_name)?.parse::<u64>().ok();
    let bytes_per_partition = get_byte_setting("retention.bytes")?
        .saturating_add(get_byte_setting("segment.bytes").unwrap_or(1 << 30).saturating_mul(2));
    Some(bytes_per_partition.saturating_mul(cell.partition_count()))
}

/// Estimates the disk space that one run of `cell` uses, per replica.
pub(crate) fn estimate_written_bytes(cell: &CellConfig, rate: Rate, client: ProducerClient) -> u64 {
    let (_, written_bytes) = estimate_run_size(cell, rate, client);
    (written_bytes as u64).min(estimate_retained_bytes(cell).unwrap_or(u64::MAX))
}

/// The number and estimated total duration of a cell's remaining runs.
#[derive(Default)]
pub(crate) struct RemainingWork {
    pub(crate) run_count: u64,
    pub(crate) duration_s: f64,
}

pub(crate) fn estimate_remaining_work(cell: &CellResult) -> RemainingWork {
    let case = &cell.case;
    let loads = &cell.case.cell.loads;
    if schedule::select_next_run(case, &cell.runs).is_none() {
        return RemainingWork::default();
    }
    let setup_duration_s = 0.3
        + case.client.get_library().map_or(0.0, |_| CLIENT_LIBRARY_SETUP_S)
        + case.iter_cells().map(|cell| cell.partition_count() as f64).sum::<f64>()
            * if cell.broker == "uringlog" {
                URINGLOG_PARTITION_SETUP_S
            } else {
                PEER_PARTITION_SETUP_S
            };
    let estimate_load_duration_s = |load: &uringlog_bench::LoadSpec| {
        let read_back_factor = if load.read_mode == ReadMode::FromStart { 1.6 } else { 1.0 };
        let durations_s = case.iter_cells().enumerate().map(|(index, cell)| {
            let rate = if index == 0 { load.rate } else { cell.loads[0].rate };
            let (duration_s, _) = estimate_run_size(cell, rate, case.client);
            duration_s
        });
        setup_duration_s + durations_s.fold(0.0, f64::max) * read_back_factor
    };
    let mut run_count =
        u64::from(case.repeats) * loads.len() as u64 + u64::from(case.max_rate_repeats);
    let mut total_duration_s = f64::from(case.repeats)
        * loads.iter().map(estimate_load_duration_s).sum::<f64>()
        + f64::from(case.max_rate_repeats) * estimate_load_duration_s(&MAX_RATE_LOAD);
    if case.search.is_some() {
        let probe_duration =
            case.cell.warmup.min(PROBE_DURATION_MAX) + case.cell.duration.min(PROBE_DURATION_MAX);
        run_count = u64::from(case.repeats + TYPICAL_PROBE_COUNT);
        total_duration_s = total_duration_s / loads.len() as f64
            + f64::from(TYPICAL_PROBE_COUNT) * (setup_duration_s + probe_duration.as_secs_f64());
    }
    let remaining_run_count = run_count.saturating_sub(cell.runs.len() as u64).max(1);
    RemainingWork {
        run_count: remaining_run_count,
        duration_s: total_duration_s * remaining_run_count as f64 / run_count as f64,
    }
}
