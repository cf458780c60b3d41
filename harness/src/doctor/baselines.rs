//! Measures hardware baselines with direct system calls, without the storage engine.

use std::fs::File;
use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use uringlog_bench::{LatencyHistogram, MemoryReserve, create_scratch_directory};
use uringlog_io::cores;

use crate::Estimate;

const CHUNK_BYTES: usize = 1 << 20;
/// The maximum number of bytes that one throughput measurement transfers.
const TRANSFER_BYTES_MAX: u64 = 1 << 30;
const MEASUREMENT_DURATION_MAX: Duration = Duration::from_secs(1);
const ROUND_TRIP_COUNT: usize = 6000;
const SYNC_COUNT: usize = 500;
const SYNC_DURATION_MAX: Duration = Duration::from_millis(300);
const SYNC_PROBE_INTERVAL: Duration = Duration::from_millis(10);
/// The time by which a sync must exceed twice its baseline to count as a disk stall.
const SYNC_STALL_MARGIN: Duration = Duration::from_millis(20);
/// The timeout of `wait_for_stable_syncs`, as a multiple of its `stable_duration`.
const STABILITY_TIMEOUT_FACTOR: u32 = 6;

/// One measurement of each hardware baseline. An MB is 10^6 bytes.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct HardwareBaselines {
    /// Throughput of sequential 1 MiB writes to the page cache.
    pub cache_write_mb_per_s: f64,
    /// Throughput of sequential 1 MiB writes followed by one `fdatasync`.
    pub disk_write_mb_per_s: f64,
    /// Median latency of a 4 KiB append plus `fdatasync`.
    pub sync_us: f64,
    /// Median round-trip time of 100 B over loopback, between two cores.
    pub round_trip_us: f64,
    /// 99th percentile of the loopback round-trip time.
    pub round_trip_p99_us: f64,
    /// Throughput of `sendfile` from a cached file to a reader on another core.
    pub sendfile_mb_per_s: f64,
    /// Throughput of one core that receives 1 MiB chunks, computes their CRC-32C and writes them to
    /// the page cache.
    pub ingest_mb_per_s: f64,
}

/// Identifies one field of [`HardwareBaselines`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum BaselineKind {
    CacheWrite,
    DiskWrite,
    Sync,
    RoundTrip,
    RoundTripP99,
    Sendfile,
    Ingest,
}

impl BaselineKind {
    /// Every baseline, in display order.
    pub const ALL: [Self; 7] = [
        Self::CacheWrite,
        Self::DiskWrite,
        Self::Sync,
        Self::RoundTrip,
        Self::RoundTripP99,
        Self::Sendfile,
        Self::Ingest,
    ];

    /// Returns the display name, including the unit.
    pub fn title(self) -> &'static str {
        [
            "Sequential write to the page cache, MB/s",
            "Sequential write to the disk, MB/s",
            "4 KiB append and sync, p50 µs",
            "Loopback round trip, p50 µs",
            "Loopback round trip, p99 µs",
            "Raw sendfile, MB/s",
            "Raw receive, checksum and write on one core, MB/s",
        ][self as usize]
    }

    /// Returns the mean of this baseline over `samples`.
    pub fn estimate_mean(self, samples: &[HardwareBaselines]) -> Option<Estimate> {
        let get_value = |baselines: &HardwareBaselines| match self {
            Self::CacheWrite => baselines.cache_write_mb_per_s,
            Self::DiskWrite => baselines.disk_write_mb_per_s,
            Self::Sync => baselines.sync_us,
            Self::RoundTrip => baselines.round_trip_us,
            Self::RoundTripP99 => baselines.round_trip_p99_us,
            Self::Sendfile => baselines.sendfile_mb_per_s,
            Self::Ingest => baselines.ingest_mb_per_s,
        };
        Estimate::from_mean(&samples.iter().map(get_value).collect::<Vec<_>>())
    }
}

/// The size and start time of a transfer. No end time is stored, so that the throughput can be
/// recomputed after a final `fdatasync`.
struct TransferMeasurement {
    transferred_bytes: u64,
    start_time: Instant,
}

impl TransferMeasurement {
    fn compute_mb_per_s(&self) -> f64 {
        self.transferred_bytes as f64 / 1e6 / self.start_time.elapsed().as_secs_f64()
    }
}

/// Calls `transfer_chunk` until `bytes_max` or `MEASUREMENT_DURATION_MAX` is reached. The time
/// spent releasing `memory_reserve` is excluded.
fn run_transfer(
    bytes_max: u64,
    memory_reserve: Option<MemoryReserve>,
    mut transfer_chunk: impl FnMut() -> io::Result<()>,
) -> io::Result<TransferMeasurement> {
    let mut transferred_bytes = 0;
    let mut start_time = Instant::now();
    while transferred_bytes < bytes_max && start_time.elapsed() < MEASUREMENT_DURATION_MAX {
        let release_start_time = Instant::now();
        memory_reserve
            .iter()
            .try_for_each(|memory_reserve| memory_reserve.release_pages(transferred_bytes))?;
        start_time += release_start_time.elapsed();
        transfer_chunk()?;
        transferred_bytes += CHUNK_BYTES as u64;
    }
    Ok(TransferMeasurement { transferred_bytes, start_time })
}

/// Returns the p50 and p99 latency of `operation`, in microseconds.
fn measure_latency_us(
    iteration_count: usize,
    timeout: Duration,
    mut operation: impl FnMut() -> io::Result<()>,
) -> io::Result<[f64; 2]> {
    let mut histogram = LatencyHistogram::default();
    let start_time = Instant::now();
    for index in 0..iteration_count {
        let operation_start_time = Instant::now();
        operation()?;
        histogram.record(operation_start_time.elapsed().as_nanos() as u64);
        if index >= 5 && start_time.elapsed() > timeout {
            break;
        }
    }
    Ok([0.5, 0.99].map(|quantile| histogram.get_quantile_us(quantile).unwrap_or_default()))
}

/// Runs `run_measurement` on the first core, connected over loopback to a peer on the last core. The peer
/// repeats `run_peer_step` until the connection closes.
fn run_loopback_measurement<T: Send>(
    run_measurement: impl FnOnce(&mut TcpStream) -> io::Result<T> + Send,
    run_peer_step: impl Fn(&mut TcpStream, &mut [u8]) -> io::Result<()> + Send,
) -> io::Result<T> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let allowed_cores = cores::get_allowed_cores()?;
    let mut client_stream = TcpStream::connect(listener.local_addr()?)?;
    let (mut peer_stream, _) = listener.accept()?;
    client_stream.set_nodelay(true).and(peer_stream.set_nodelay(true))?;
    let first_core = allowed_cores[0];
    let last_core = allowed_cores[allowed_cores.len() - 1];
    thread::scope(|scope| {
        scope.spawn(move || {
            let mut buffer = vec![1; CHUNK_BYTES];
            cores::pin_current_thread(last_core)
                .map(|()| while run_peer_step(&mut peer_stream, &mut buffer).is_ok() {})
        });
        let measurement_thread = scope.spawn(move || {
            cores::pin_current_thread(first_core).and_then(|()| run_measurement(&mut client_stream))
        });
        measurement_thread
            .join()
            .unwrap_or_else(|panic_payload| std::panic::resume_unwind(panic_payload))
    })
}

/// Returns the parent directory for scratch files. The files are created unlinked, so they are
/// removed even after a crash.
fn resolve_scratch_parent(parent_directory: Option<&Path>) -> anyhow::Result<PathBuf> {
    Ok(create_scratch_directory(parent_directory)?.path().with_file_name(""))
}

impl HardwareBaselines {
    /// Measures every hardware baseline, with scratch files in the directory `parent_directory`.
    pub fn measure(parent_directory: Option<&Path>) -> anyhow::Result<Self> {
        let directory = resolve_scratch_parent(parent_directory)?;
        let bytes_max = TRANSFER_BYTES_MAX
            .min(uringlog_bench::FileSystemInfo::from_path(&directory)?.free_bytes / 4);
        let create_file = || tempfile::tempfile_in(&directory);
        let mut chunk = vec![0; CHUNK_BYTES];
        fastrand::fill(&mut chunk);

        let mut file = create_file()?;
        let allocate_reserve = || MemoryReserve::allocate(&directory, bytes_max * 3 / 2).map(Some);
        let write_transfer =
            run_transfer(bytes_max, allocate_reserve()?, || file.write_all(&chunk))?;
        let cache_write_mb_per_s = write_transfer.compute_mb_per_s();
        file.sync_data()?;
        let disk_write_mb_per_s = write_transfer.compute_mb_per_s();
        let measure_sendfile = |stream: &mut TcpStream| {
            let mut position = 0;
            run_transfer(write_transfer.transferred_bytes, None, || {
                send_chunk(stream, &file, &mut position)
            })
            .map(|transfer| transfer.compute_mb_per_s())
        };
        let sendfile_mb_per_s =
            run_loopback_measurement(measure_sendfile, |stream, buffer| stream.read_exact(buffer))?;
        drop(file);

        let measure_ingest = |stream: &mut TcpStream| {
            let mut file = create_file()?;
            let mut buffer = vec![0; CHUNK_BYTES];
            let ingest_chunk = || {
                stream.read_exact(&mut buffer)?;
                std::hint::black_box(crc32c::crc32c(&buffer));
                file.write_all(&buffer)
            };
            run_transfer(bytes_max, allocate_reserve()?, ingest_chunk)
                .map(|transfer| transfer.compute_mb_per_s())
        };
        let ingest_mb_per_s =
            run_loopback_measurement(measure_ingest, |stream, buffer| stream.write_all(buffer))?;

        let measure_round_trip = |stream: &mut TcpStream| {
            measure_latency_us(ROUND_TRIP_COUNT, MEASUREMENT_DURATION_MAX, || {
                stream.write_all(&[0; 100]).and_then(|()| stream.read_exact(&mut [0; 100]))
            })
        };
        let [round_trip_us, round_trip_p99_us] =
            run_loopback_measurement(measure_round_trip, |stream, buffer| {
                stream
                    .read_exact(&mut buffer[..100])
                    .and_then(|()| stream.write_all(&buffer[..100]))
            })?;
        let mut file = create_file()?;
        let [sync_us, _] = measure_latency_us(SYNC_COUNT, SYNC_DURATION_MAX, || {
            file.write_all(&chunk[..4096]).and_then(|()| file.sync_data())
        })?;
        Ok(Self {
            cache_write_mb_per_s,
            disk_write_mb_per_s,
            sync_us,
            round_trip_us,
            round_trip_p99_us,
            sendfile_mb_per_s,
            ingest_mb_per_s,
        })
    }

    /// Waits until syncs in `parent_directory` have not stalled for `stable_duration`, or until a
    /// timeout. A disk can stall for seconds after [`Self::measure`] has deleted its files.
    pub(crate) fn wait_for_stable_syncs(
        &self,
        parent_directory: Option<&Path>,
        stable_duration: Duration,
        mut check_interrupted: impl FnMut() -> Result<(), uringlog_bench::Error>,
    ) -> anyhow::Result<()> {
        let file = tempfile::tempfile_in(resolve_scratch_parent(parent_directory)?)?;
        let stall_threshold = Duration::from_secs_f64(2e-6 * self.sync_us) + SYNC_STALL_MARGIN;
        let start_time = Instant::now();
        let mut stable_start_time = start_time;
        while stable_start_time.elapsed() < stable_duration
            && start_time.elapsed() < stable_duration * STABILITY_TIMEOUT_FACTOR
        {
            check_interrupted()?;
            thread::sleep(SYNC_PROBE_INTERVAL);
            let sync_start_time = Instant::now();
            file.write_all_at(&[1; 4096], 0).and_then(|()| file.sync_data())?;
            if sync_start_time.elapsed() > stall_threshold {
                stable_start_time = Instant::now();
            }
        }
        Ok(())
    }
}

/// Measures the MB/s of writing `total_bytes` sequentially through the page cache, with a
/// [`MemoryReserve`] of `reserve_bytes`.
pub(crate) fn measure_sustained_write(
    parent_directory: Option<&Path>,
    total_bytes: u64,
    reserve_bytes: u64,
    mut check_interrupted: impl FnMut() -> Result<(), uringlog_bench::Error>,
) -> anyhow::Result<f64> {
    let directory = resolve_scratch_parent(parent_directory)?;
    let mut chunk = vec![0; CHUNK_BYTES];
    fastrand::fill(&mut chunk);
    let mut file = tempfile::tempfile_in(&directory)?;
    let memory_reserve = MemoryReserve::allocate(&directory, reserve_bytes)?;
    let start_time = Instant::now();
    for written_bytes in (0..total_bytes).step_by(CHUNK_BYTES) {
        memory_reserve.release_pages(written_bytes).and_then(|()| file.write_all(&chunk))?;
        check_interrupted()?;
    }
    Ok(TransferMeasurement { transferred_bytes: total_bytes, start_time }.compute_mb_per_s())
}

fn send_chunk(stream: &TcpStream, file: &File, position: &mut i64) -> io::Result<()> {
    let end_position = *position + CHUNK_BYTES as i64;
    while *position < end_position {
        let remaining_bytes = (end_position - *position) as usize;
        if nix::sys::sendfile::sendfile(stream, file, Some(position), remaining_bytes)? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
    }
    Ok(())
}
