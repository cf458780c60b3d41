//! The configuration of benchmark runs against one cluster, and the derived disk, memory and thread
//! limits.

use std::collections::BTreeSet;
use std::time::{Duration, SystemTime};

use uringlog_io::{Backend, cores};

use crate::bottleneck::ThreadCounts;
use crate::meter::{read_jit_thread_cpu_ns, read_steal_time_s};
use crate::{CellConfig, ClientDriver, ClusterAdmin, LocalBroker, MemoryReserve};

/// The polling interval of a run's coordinator thread. A shorter interval would preempt the
/// generator and broker threads more often.
pub(crate) const MONITOR_INTERVAL: Duration = Duration::from_millis(50);
/// The timeout of the blocking requests during a run. A failed run waits for these requests
/// before it ends.
pub(crate) const BACKGROUND_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

/// Receives progress notifications from a run.
pub trait ProgressListener {
    /// Returns whether the run continues; false ends the run with [`crate::Error::Interrupted`].
    /// `progress_fraction` is the elapsed fraction of the warm-up plus the measurement window.
    fn should_continue(&mut self, progress_fraction: f64) -> bool;

    /// Returns whether to end the measurement window now. The run then finishes normally.
    fn should_end_window(&mut self) -> bool {
        false
    }

    /// Receives the name pattern of the run's topics before their creation, and `None` after their
    /// deletion. A forced exit in between leaks the topics.
    fn set_active_topics(&mut self, _topic_pattern: Option<&str>) {}

    /// Receives a warning about an unreachable broker, or about topics that were not deleted.
    fn report_warning(&mut self, _message: &str) {}
}

/// An injected node failure. Times are relative to the start of the measurement window.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct NodeOutage {
    /// The time at which to kill the node, in milliseconds from the start of the measurement
    /// window.
    pub kill_at_ms: u64,
    /// The time at which to restart the killed node, in milliseconds from the start of the
    /// measurement window. `None` restarts the node only after the run.
    pub restart_at_ms: Option<u64>,
}

/// Executes benchmark runs against one Kafka-compatible cluster.
pub struct BenchmarkRunner<'a> {
    /// The client for topic administration and metadata.
    pub cluster_admin: ClusterAdmin,
    /// The broker processes, or `None` for an external cluster.
    pub broker: Option<&'a LocalBroker>,
    /// The client library that produces and consumes, or `None` for uringlog's own clients.
    pub driver: Option<ClientDriver<'a>>,
    /// The CPU cores for the generator's threads. The threads are pinned unless the broker runs on
    /// the same cores.
    pub cores: Vec<usize>,
    /// The generator's I/O back end.
    pub backend: Backend,
    /// The disk usage, in bytes, at which the measurement window ends before
    /// `CellConfig::duration`.
    pub log_bytes_max: u64,
    /// The size of the [`MemoryReserve`] for a locally started broker.
    pub memory_reserve_bytes: u64,
    /// The maximum time to spend prefaulting the memory reserve.
    pub memory_reserve_timeout: Duration,
    /// The scheduled start time of the warm-up, for synchronizing with generators on other hosts.
    pub scheduled_start_time: Option<SystemTime>,
    /// The failure to inject into the leader of the first partition. Requires `broker`.
    pub outage: Option<NodeOutage>,
}

impl BenchmarkRunner<'_> {
    /// Returns the number of replicas of each of `cell`'s partitions on the local host.
    pub fn get_replica_count(&self, cell: &CellConfig) -> u64 {
        self.broker.map_or(1, |broker| {
            cell.replication_factor
                .map_or(broker.addresses().len().min(3) as u64, |replication_factor| {
                    replication_factor as u64
                })
        })
    }

    /// Returns whether `written_bytes`, which includes replicas, reaches `log_bytes_max`. If any of
    /// `cells` sets `retention.bytes`, the size of the partition files must also reach `log_bytes_max`.
    pub(crate) fn is_disk_limit_reached<'a>(
        &self,
        mut cells: impl Iterator<Item = &'a CellConfig>,
        topic_prefix: &str,
        written_bytes: u64,
    ) -> bool {
        let exceeds_disk_limit = |broker: &LocalBroker| {
            broker
                .measure_stored_bytes(topic_prefix)
                .is_ok_and(|stored_bytes| stored_bytes >= self.log_bytes_max)
        };
        written_bytes >= self.log_bytes_max
            && (!cells.any(|cell| cell.topic_config.contains_key("retention.bytes"))
                || self.broker.is_some_and(exceeds_disk_limit))
    }

    pub(crate) fn allocate_memory_reserve(&self) -> std::io::Result<Option<MemoryReserve>> {
        let memory_reserve = self
            .broker
            .map(|broker| {
                MemoryReserve::allocate_with_timeout(
                    broker.directory(),
                    self.memory_reserve_bytes,
                    self.memory_reserve_timeout,
                )
            })
            .transpose()?;
        memory_reserve
            .iter()
            .try_for_each(|memory_reserve| memory_reserve.release_pages(0))
            .map(|()| memory_reserve)
    }

    /// Reads the CPU time that the JIT compilers of the broker and the driver have used so far.
    pub fn read_jit_cpu_time(&self) -> Duration {
        let broker_pids = self.broker.into_iter().flat_map(LocalBroker::pids);
        let pids = broker_pids.chain(self.driver.as_ref().map(|driver| driver.process.pid()));
        Duration::from_nanos(read_jit_thread_cpu_ns(pids).values().sum())
    }

    fn get_broker_cores(&self) -> &[usize] {
        self.broker.map_or(&[], LocalBroker::cores)
    }

    /// Returns the number of cores if the broker and the generator run on the same cores.
    pub(crate) fn get_shared_core_count(&self) -> Option<usize> {
        (self.get_broker_cores() == self.cores).then_some(self.cores.len())
    }

    /// Lists the cores of the broker and the generator.
    pub(crate) fn list_used_cores(&self) -> BTreeSet<usize> {
        self.cores.iter().chain(self.get_broker_cores()).copied().collect()
    }

    /// Returns whether the worker on `core_index`, one of `worker_count`, may busy-poll. The core
    /// must not be the broker's. A hypervisor that steals CPU time may pause a virtual machine
    /// whose cores are all busy, so under such a hypervisor one core must also remain idle.
    pub(crate) fn can_busy_poll(&self, core_index: usize, worker_count: usize) -> bool {
        let broker_cores = self.get_broker_cores();
        let has_idle_core = cores::get_allowed_cores()
            .is_ok_and(|allowed_cores| allowed_cores.len() > broker_cores.len() + worker_count);
        self.broker.is_some()
            && !broker_cores.contains(&core_index)
            && (has_idle_core || read_steal_time_s().is_ok_and(|steal_time_s| steal_time_s == 0.0))
    }

    pub(crate) fn compute_thread_counts<'a>(
        &self,
        cells: impl Iterator<Item = &'a CellConfig>,
        generator_thread_count: usize,
    ) -> ThreadCounts {
        let broker_core_count = self.get_broker_cores().len();
        // One connection or one partition saturates at most one uringlog core.
        let max_parallelism = cells
            .map(|cell| cell.topics as usize * cell.producers.max(cell.partitions as usize))
            .sum();
        let shared_core_count = self.get_shared_core_count();
        ThreadCounts {
            generator_thread_count: generator_thread_count.min(self.cores.len()),
            broker_thread_count: shared_core_count
                .unwrap_or(broker_core_count.min(max_parallelism)),
            shared_core_count,
        }
    }
}
