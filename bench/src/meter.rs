//! Measures the CPU time, peak memory and sync count of the generator and the broker.

use std::collections::HashMap;
use std::time::{Duration, Instant};
use std::{fs, io};

use nix::unistd::Pid;
use procfs::process::Process;

use crate::local::read_cpu_time;
use crate::{Error, LocalBroker};

/// Resource usage between the start and stop of a [`UsageMeter`].
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ResourceUsage {
    pub(crate) elapsed_s: f64,
    pub(crate) generator_cpu_s: f64,
    pub(crate) generator_peak_rss_bytes: u64,
    /// CPU steal time as a fraction of the host's total CPU time.
    pub(crate) steal_fraction: f64,
    pub(crate) broker: Option<BrokerUsage>,
}

impl ResourceUsage {
    /// Returns the broker's mean CPU usage in cores, including kernel threads and excluding JIT
    /// compiler threads.
    pub(crate) fn compute_broker_cpu_usage(&self) -> Option<f64> {
        self.broker.map(|broker| (broker.cpu_s + broker.kernel_cpu_s) / self.elapsed_s)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BrokerUsage {
    /// The CPU time of all broker threads except JIT compilers, including io_uring workers.
    pub(crate) cpu_s: f64,
    /// The CPU time of a JVM's JIT compiler threads, which a long-running broker no longer uses.
    pub(crate) jit_cpu_s: f64,
    /// The CPU time of kernel threads, which perform write-back.
    pub(crate) kernel_cpu_s: f64,
    pub(crate) peak_rss_bytes: u64,
    pub(crate) sync_count: u64,
}

/// A broker's cumulative CPU time and sync count at `UsageMeter::start`.
#[derive(Clone, Copy)]
struct BrokerSnapshot<'a> {
    broker: &'a LocalBroker,
    cpu_time: Duration,
    sync_count: u64,
}

/// A snapshot of the cumulative CPU times and sync count, from which [`UsageMeter::stop`] computes
/// a `ResourceUsage`.
pub(crate) struct UsageMeter<'a> {
    generator_pids: Vec<Pid>,
    generator_cpu_time: Duration,
    jit_thread_cpu_ns: HashMap<String, u64>,
    broker: Option<BrokerSnapshot<'a>>,
    kernel_thread_cpu_ns: HashMap<String, u64>,
    steal_time_s: f64,
    start_time: Instant,
}

/// Reads the CPU time of each kernel thread, keyed by pid. The result is empty in a container.
fn read_kernel_thread_cpu_ns() -> HashMap<String, u64> {
    let is_kthreadd =
        fs::read_to_string("/proc/2/comm").is_ok_and(|thread_name| thread_name == "kthreadd\n");
    let kernel_thread_ids =
        fs::read_to_string("/proc/2/task/2/children").ok().filter(|_| is_kthreadd);
    kernel_thread_ids
        .unwrap_or_default()
        .split_whitespace()
        .filter_map(read_thread_cpu_ns)
        .collect()
}

/// Reads the CPU time of each JIT compiler thread of `pids`, keyed by thread id.
pub(crate) fn read_jit_thread_cpu_ns(pids: impl Iterator<Item = Pid>) -> HashMap<String, u64> {
    let threads = pids.flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).flatten();
    let read_jit_thread = |thread: fs::DirEntry| {
        let thread_name = fs::read_to_string(thread.path().join("comm")).ok()?;
        let is_jit =
            ["C1 Compiler", "C2 Compiler"].iter().any(|name| thread_name.starts_with(name));
        is_jit.then(|| read_thread_cpu_ns(thread.file_name().to_str()?))?
    };
    threads.flatten().filter_map(read_jit_thread).collect()
}

fn read_thread_cpu_ns(thread_id: &str) -> Option<(String, u64)> {
    let schedstat_text = fs::read_to_string(format!("/proc/{thread_id}/schedstat")).ok()?;
    Some((thread_id.into(), schedstat_text.split(' ').next()?.parse().ok()?))
}

/// Returns the CPU time that the threads in `end_cpu_ns` have used since `start_cpu_ns`.
fn sum_cpu_deltas_s(start_cpu_ns: &HashMap<String, u64>, end_cpu_ns: HashMap<String, u64>) -> f64 {
    let deltas_ns = end_cpu_ns.into_iter().map(|(thread_id, cpu_ns)| {
        cpu_ns.saturating_sub(start_cpu_ns.get(&thread_id).copied().unwrap_or(0))
    });
    deltas_ns.sum::<u64>() as f64 / 1e9
}

fn read_total_cpu_time(pids: &[Pid]) -> io::Result<Duration> {
    pids.iter().copied().map(read_cpu_time).sum()
}

/// Reads the cumulative CPU steal time, averaged over all cores.
pub(crate) fn read_steal_time_s() -> io::Result<f64> {
    let kernel_stats =
        <procfs::KernelStats as procfs::CurrentSI>::current().map_err(io::Error::other)?;
    Ok(kernel_stats.total.steal_ms().unwrap_or(0) as f64
        / 1e3
        / kernel_stats.cpu_time.len().max(1) as f64)
}

fn read_peak_rss_bytes(pid: Pid) -> io::Result<u64> {
    let process_status = Process::new(pid.as_raw()).and_then(|process| process.status());
    Ok(process_status.map_err(io::Error::other)?.vmhwm.unwrap_or(0) << 10)
}

/// Resets the peak RSS of `pid` to its current RSS. If the write to `clear_refs` fails, the peak
/// covers the whole lifetime of the process.
pub(crate) fn reset_peak_rss(pid: Pid) {
    let _ = fs::write(format!("/proc/{pid}/clear_refs"), "5");
}

impl<'a> UsageMeter<'a> {
    pub(crate) fn start(
        generator_pids: Vec<Pid>,
        broker: Option<&'a LocalBroker>,
    ) -> Result<Self, Error> {
        let read_broker_counters = |broker: &'a LocalBroker| {
            let sync_count = broker.query_sync_count()?;
            Ok::<_, Error>(BrokerSnapshot { broker, cpu_time: broker.read_cpu_time()?, sync_count })
        };
        Ok(Self {
            kernel_thread_cpu_ns: broker.map(|_| read_kernel_thread_cpu_ns()).unwrap_or_default(),
            jit_thread_cpu_ns: read_jit_thread_cpu_ns(
                broker.into_iter().flat_map(LocalBroker::pids),
            ),
            broker: broker.map(read_broker_counters).transpose()?,
            generator_cpu_time: read_total_cpu_time(&generator_pids)?,
            generator_pids,
            steal_time_s: read_steal_time_s()?,
            start_time: Instant::now(),
        })
    }

    pub(crate) fn stop(self) -> Result<ResourceUsage, Error> {
        let elapsed_s = self.start_time.elapsed().as_secs_f64();
        let generator_cpu_s =
            (read_total_cpu_time(&self.generator_pids)? - self.generator_cpu_time).as_secs_f64();
        let read_broker_usage = |snapshot: BrokerSnapshot<'_>| {
            let broker = snapshot.broker;
            broker.check_nodes_running()?;
            let total_cpu_s = (broker.read_cpu_time()? - snapshot.cpu_time).as_secs_f64();
            let jit_cpu_s =
                sum_cpu_deltas_s(&self.jit_thread_cpu_ns, read_jit_thread_cpu_ns(broker.pids()));
            let kernel_cpu_s =
                sum_cpu_deltas_s(&self.kernel_thread_cpu_ns, read_kernel_thread_cpu_ns());
            let peak_rss_bytes = broker.pids().map(read_peak_rss_bytes).sum::<io::Result<u64>>()?;
            let sync_count = broker.query_sync_count()? - snapshot.sync_count;
            Ok::<_, Error>(BrokerUsage {
                cpu_s: (total_cpu_s - jit_cpu_s).max(0.0),
                jit_cpu_s,
                kernel_cpu_s,
                peak_rss_bytes,
                sync_count,
            })
        };
        let broker = self.broker.map(read_broker_usage).transpose()?;
        Ok(ResourceUsage {
            elapsed_s,
            generator_cpu_s,
            generator_peak_rss_bytes: self
                .generator_pids
                .iter()
                .copied()
                .map(read_peak_rss_bytes)
                .sum::<io::Result<u64>>()?,
            steal_fraction: (read_steal_time_s()? - self.steal_time_s) / elapsed_s,
            broker,
        })
    }
}
