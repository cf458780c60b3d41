//! The measurement loops. Each `measure_*` function performs one timed run.

use std::path::Path;
use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use uringlog_bench::{LatencyHistogram, MemoryReserve};
use uringlog_io::cores;
use uringlog_storage::{Ack, TopicOptions};

use crate::logs::{EngineWriter, LogUnderTest, LogWriter, ShardWriter};

pub const RECORD_VALUE: [u8; 100] = [7; 100];
/// The number of records per commit in batched runs.
pub const RECORDS_PER_BATCH: u64 = 1000;
const BATCHED_RECORD_COUNT: u64 = 3_000_000;
const MEASUREMENT_DURATION: Duration = Duration::from_millis(500);
const WRITER_COUNT: u64 = 16;
const FIXED_RATE_RECORD_COUNT: u32 = 200_000;
const FIXED_RATE_INTERVAL: Duration = Duration::from_micros(10);

#[derive(Default)]
pub struct RunMetrics {
    pub records_per_s: f64,
    pub latency: LatencyHistogram,
    pub allocation_count: Option<u64>,
}

/// Runs `operation` on a thread pinned to the allowed core at `core_index`. Threads that
/// `operation` spawns inherit the CPU affinity.
pub fn run_on_core<T: Send>(core_index: usize, operation: impl FnOnce() -> T + Send) -> T {
    let run_pinned = || {
        let allowed_cores = cores::get_allowed_cores().unwrap();
        cores::pin_current_thread(allowed_cores[core_index % allowed_cores.len()]).unwrap();
        operation()
    };
    thread::scope(|scope| scope.spawn(run_pinned).join().unwrap())
}

/// Prefaults and frees `bytes` of memory, so that a benchmark run excludes first-touch page faults.
fn prefault_memory(path: &Path, bytes: u64) {
    drop(MemoryReserve::allocate(path, bytes).unwrap());
}

fn record_latency(histogram: &mut LatencyHistogram, operation: impl FnOnce()) {
    let start = Instant::now();
    operation();
    histogram.record(start.elapsed().as_nanos() as u64);
}

/// Measures the latency and allocations of `stage`. The commits between batches are not timed.
pub fn measure_staging(path: &Path, log: LogUnderTest) -> RunMetrics {
    let mut writer = (log.open)(path);
    let mut run = RunMetrics::default();
    let mut allocation_count = 0;
    let mut samples = [0; RECORDS_PER_BATCH as usize];
    for _ in 0..1000 {
        let allocation_info = allocation_counter::measure(|| {
            for sample in &mut samples {
                let start = Instant::now();
                writer.stage(&RECORD_VALUE);
                *sample = start.elapsed().as_nanos() as u64;
            }
        });
        allocation_count += allocation_info.count_total;
        samples.iter().for_each(|latency_ns| run.latency.record(*latency_ns));
        writer.commit(Ack::Written);
    }
    RunMetrics { allocation_count: Some(allocation_count), ..run }
}

/// Measures the overhead of the two `Instant` reads in every [`measure_staging`] sample.
pub fn measure_clock_overhead() -> RunMetrics {
    let mut run = RunMetrics::default();
    (0..1_000_000).for_each(|_| record_latency(&mut run.latency, || {}));
    run
}

fn write_batches(writer: &mut dyn LogWriter) {
    for _ in 0..BATCHED_RECORD_COUNT / RECORDS_PER_BATCH {
        (0..RECORDS_PER_BATCH).for_each(|_| writer.stage(&RECORD_VALUE));
        writer.commit(Ack::Written);
    }
}

/// Measures maximum throughput on `core_count` cores, with one log per core.
pub fn measure_batched_writes(path: &Path, log: LogUnderTest, core_count: usize) -> RunMetrics {
    let barrier = Barrier::new(core_count);
    let measure_writer = || {
        let directory = tempfile::tempdir_in(path).unwrap();
        let mut writer = (log.open)(directory.path());
        barrier.wait();
        prefault_memory(path, 150 * BATCHED_RECORD_COUNT);
        barrier.wait();
        let start = Instant::now();
        write_batches(&mut *writer);
        let elapsed = start.elapsed();
        barrier.wait();
        elapsed
    };
    let max_elapsed = thread::scope(|scope| {
        let threads: Vec<_> = (0..core_count)
            .map(|core_index| scope.spawn(move || run_on_core(core_index, measure_writer)))
            .collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).max().unwrap()
    });
    RunMetrics {
        records_per_s: (BATCHED_RECORD_COUNT * core_count as u64) as f64
            / max_elapsed.as_secs_f64(),
        ..RunMetrics::default()
    }
}

/// Measures sequential single-record commits to `writer` at the acknowledgement level `ack`.
pub fn measure_single_commits(writer: &mut dyn LogWriter, ack: Ack) -> RunMetrics {
    let mut append = || {
        writer.stage(&RECORD_VALUE);
        writer.commit(ack);
    };
    (0..20).for_each(|_| append());
    let mut run = RunMetrics::default();
    let start = Instant::now();
    let mut record_count = 0;
    while start.elapsed() < MEASUREMENT_DURATION {
        record_latency(&mut run.latency, &mut append);
        record_count += 1;
    }
    RunMetrics { records_per_s: f64::from(record_count) / start.elapsed().as_secs_f64(), ..run }
}

/// Measures durable single-record commits from [`WRITER_COUNT`] threads.
pub fn measure_concurrent_threads<W: LogWriter + Send>(
    create_writer: impl Fn(u64) -> W,
) -> RunMetrics {
    let start_barrier = Barrier::new(WRITER_COUNT as usize);
    let runs = thread::scope(|scope| {
        let spawn_writer = |mut writer: W| {
            let start_barrier = &start_barrier;
            scope.spawn(move || {
                start_barrier.wait();
                measure_single_commits(&mut writer, Ack::Durable)
            })
        };
        let threads: Vec<_> = (0..WRITER_COUNT).map(create_writer).map(spawn_writer).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect::<Vec<_>>()
    });
    runs.into_iter().fold(RunMetrics::default(), |mut total, run| {
        total.latency.merge(&run.latency);
        RunMetrics { records_per_s: total.records_per_s + run.records_per_s, ..total }
    })
}

/// Measures durable single-record appends from [`WRITER_COUNT`] tasks on one executor thread.
pub fn measure_concurrent_tasks(path: &Path) -> RunMetrics {
    let engine = EngineWriter::open(path);
    let start = Instant::now();
    let spawn_task = |_| {
        let log = engine.log().clone();
        tokio_uring::spawn(async move {
            let mut latency = LatencyHistogram::default();
            while start.elapsed() < MEASUREMENT_DURATION {
                let append_start = Instant::now();
                log.append(&RECORD_VALUE, Ack::Durable).unwrap().await.unwrap();
                latency.record(append_start.elapsed().as_nanos() as u64);
            }
            latency
        })
    };
    let mut latency = LatencyHistogram::default();
    tokio_uring::start(async {
        for task in (0..WRITER_COUNT).map(spawn_task).collect::<Vec<_>>() {
            latency.merge(&task.await.unwrap());
        }
    });
    let records_per_s =
        latency.compute_percentiles().unwrap().count as f64 / start.elapsed().as_secs_f64();
    RunMetrics { records_per_s, latency, allocation_count: None }
}

/// Measures `Ack::Written` appends of one 1 KiB record per `FIXED_RATE_INTERVAL`. Latency is
/// measured from each record's scheduled time.
pub fn measure_fixed_rate_writes(path: &Path, topic: &TopicOptions) -> RunMetrics {
    let mut writer = ShardWriter::open(path, topic, false);
    let mut run = RunMetrics::default();
    prefault_memory(path, u64::from(FIXED_RATE_RECORD_COUNT) * 1500);
    let start = Instant::now();
    let mut next_index = 0;
    while next_index < FIXED_RATE_RECORD_COUNT {
        let scheduled_count = start.elapsed().div_duration_f64(FIXED_RATE_INTERVAL) as u32 + 1;
        let end_index =
            FIXED_RATE_RECORD_COUNT.min(scheduled_count).min(next_index + RECORDS_PER_BATCH as u32);
        if next_index < end_index {
            (next_index..end_index).for_each(|_| writer.stage(&[7; 1024]));
            writer.commit(Ack::Written);
            let now = start.elapsed();
            for index in next_index..end_index {
                run.latency.record((now - FIXED_RATE_INTERVAL * index).as_nanos() as u64);
            }
            next_index = end_index;
        }
    }
    RunMetrics {
        records_per_s: f64::from(FIXED_RATE_RECORD_COUNT) / start.elapsed().as_secs_f64(),
        ..run
    }
}
