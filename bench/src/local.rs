//! A broker or cluster that a benchmark runs in child processes, with a scratch directory.
//!
//! Each broker process prints a ready line (see `READY_LINE_INFIX`) on stdout, responds to each
//! line on stdin with its cumulative sync count, and exits when stdin closes.

use std::cell::{Cell, RefCell};
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use uringlog_wire::Address;

use crate::{Error, FileSystemInfo};

/// The fixed text in the ready line that a broker prints at startup:
/// `{name} is listening on {address} ({runtime details})`.
pub const READY_LINE_INFIX: &str = " is listening on ";

const CURRENT_THREAD: Pid = Pid::from_raw(0);

fn build_cpu_set(cores: &[usize]) -> io::Result<CpuSet> {
    let mut cpu_set = CpuSet::new();
    cores.iter().try_for_each(|core_index| cpu_set.set(*core_index))?;
    Ok(cpu_set)
}

/// Restricts the calling thread to `cores`.
pub(crate) fn set_thread_affinity(cores: &[usize]) -> io::Result<()> {
    Ok(sched_setaffinity(CURRENT_THREAD, &build_cpu_set(cores)?)?)
}

/// Restricts every thread of the process `pid` to `cores`.
pub(crate) fn set_process_affinity(pid: Pid, cores: &[usize]) -> io::Result<()> {
    let cpu_set = build_cpu_set(cores)?;
    let threads = procfs::process::Process::new(pid.as_raw()).and_then(|process| process.tasks());
    for thread in threads.map_err(io::Error::other)?.flatten() {
        match sched_setaffinity(Pid::from_raw(thread.tid), &cpu_set) {
            Ok(()) | Err(nix::errno::Errno::ESRCH) => {}
            Err(errno) => return Err(errno.into()),
        }
    }
    Ok(())
}

pub(crate) fn read_cpu_time(pid: Pid) -> io::Result<Duration> {
    Ok(nix::time::clock_getcpuclockid(pid)?.now()?.into())
}

/// A child process that is killed on drop.
pub(crate) struct ChildProcess(RefCell<Child>);

impl ChildProcess {
    /// Spawns `command` on `cores` in a new process group, so that SIGINT from the terminal reaches
    /// only the benchmark process, which then shuts down gracefully.
    pub(crate) fn spawn(command: &mut Command, cores: &[usize]) -> io::Result<Self> {
        let original_affinity = sched_getaffinity(CURRENT_THREAD)?;
        set_thread_affinity(cores)?;
        let child = uringlog_io::set_parent_death_signal(command)
            .process_group(0)
            .spawn()
            .map(|child| Self(child.into()));
        sched_setaffinity(CURRENT_THREAD, &original_affinity)?;
        child
    }

    pub(crate) fn kill_process(&self) {
        let mut child = self.0.borrow_mut();
        let _ = child.kill().and_then(|()| child.wait());
    }

    pub(crate) fn take_stdout(&mut self) -> ChildStdout {
        self.0.get_mut().stdout.take().expect("stdout is piped")
    }

    pub(crate) fn pid(&self) -> Pid {
        Pid::from_raw(self.0.borrow().id() as i32)
    }

    pub(crate) fn check_process_running(&self, process_name: &str) -> Result<(), Error> {
        match self.0.borrow_mut().try_wait()? {
            Some(status) => {
                Err(Error::BrokerFailed(format!("{process_name} exited during the run ({status})")))
            }
            None => Ok(()),
        }
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        self.kill_process();
    }
}

struct RunningNode {
    process: ChildProcess,
    stdout: BufReader<ChildStdout>,
    /// Whether the ready line has been read from `stdout`.
    is_ready: bool,
}

/// One broker node, which can be killed and restarted.
struct NodeProcess {
    command: RefCell<Command>,
    log_path: PathBuf,
    /// The node's current process, or `None` between a kill and a restart.
    running_process: RefCell<Option<RunningNode>>,
    /// The total CPU time of this node's killed processes.
    previous_cpu_time: Cell<Duration>,
    /// The total sync count of this node's killed processes.
    previous_sync_count: Cell<u64>,
}

impl NodeProcess {
    fn spawn_process(&self, cores: &[usize]) -> io::Result<()> {
        let mut command = self.command.borrow_mut();
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(File::options().create(true).append(true).open(&self.log_path)?);
        let mut process = ChildProcess::spawn(&mut command, cores)?;
        let stdout = BufReader::new(process.take_stdout());
        self.running_process.replace(Some(RunningNode { process, stdout, is_ready: false }));
        Ok(())
    }

    /// Waits for the node's ready line on stdout, and returns the listener address and runtime
    /// details. Returns `None` if the line was already read or the node is not running.
    fn wait_until_ready(&self) -> Result<Option<(Address, String)>, Error> {
        let mut running_process = self.running_process.borrow_mut();
        let mut ready_line = String::new();
        let Some(RunningNode { stdout, is_ready: is_ready @ false, .. }) = &mut *running_process
        else {
            return Ok(None);
        };
        stdout.read_line(&mut ready_line)?;
        *is_ready = true;
        let parsed_line = ready_line.split_once(READY_LINE_INFIX).and_then(|(_, suffix)| {
            let (address, runtime_info) = suffix.split_once(" (")?;
            Some((address.parse().ok()?, runtime_info.split([',', ')']).next()?.into()))
        });
        parsed_line.map(Some).ok_or_else(|| {
            Error::BrokerFailed(format!(
                "the broker did not start:\n{}",
                read_log_tail(&self.log_path)
            ))
        })
    }

    fn pid(&self) -> Option<Pid> {
        self.running_process.borrow().as_ref().map(|node| node.process.pid())
    }

    fn read_cpu_time(&self) -> io::Result<Duration> {
        Ok(self.previous_cpu_time.get() + self.pid().map_or(Ok(Duration::ZERO), read_cpu_time)?)
    }

    fn query_sync_count(&self) -> Result<u64, Error> {
        self.wait_until_ready()?;
        let mut running_process = self.running_process.borrow_mut();
        let mut line = String::new();
        let Some(RunningNode { process, stdout, .. }) = &mut *running_process else {
            return Ok(self.previous_sync_count.get());
        };
        let write_result =
            process.0.get_mut().stdin.as_mut().expect("stdin is piped").write_all(b"\n");
        let sync_count = write_result
            .and_then(|()| stdout.read_line(&mut line))
            .ok()
            .and_then(|_| line.trim().parse::<u64>().ok());
        Ok(self.previous_sync_count.get()
            + sync_count.ok_or(Error::BrokerFailed("the broker exited during the run".into()))?)
    }
}

/// A running broker or cluster. On drop, the processes in `nodes` are killed and `directory` is
/// removed.
pub struct LocalBroker {
    nodes: Vec<NodeProcess>,
    pub(crate) spawn_time: Instant,
    directory: TempDir,
    addresses: Vec<Address>,
    runtime_info: String,
    cores: Vec<usize>,
}

impl LocalBroker {
    /// Returns the data directory under `directory` for `node_id`, which starts at 1.
    pub fn get_data_directory(directory: &Path, node_id: usize) -> PathBuf {
        directory.join(if node_id == 1 { "data".into() } else { format!("data{node_id}") })
    }

    /// Starts one node for each of `commands`, all on `cores`, and waits until every node is ready.
    pub fn start(
        commands: Vec<Command>,
        directory: TempDir,
        cores: &[usize],
    ) -> Result<Self, Error> {
        let create_node = |(node_id, command): (usize, Command)| NodeProcess {
            command: command.into(),
            log_path: directory.path().join(format!("stderr{node_id}")),
            running_process: None.into(),
            previous_cpu_time: Cell::default(),
            previous_sync_count: Cell::default(),
        };
        let nodes = Vec::from_iter((1..).zip(commands).map(create_node));
        let spawn_time = Instant::now();
        let mut broker = Self {
            nodes,
            spawn_time,
            directory,
            addresses: Vec::new(),
            runtime_info: String::new(),
            cores: cores.into(),
        };
        // Spawn all nodes before waiting, because a Kafka node is not ready until a quorum is
        // running.
        broker.nodes.iter().try_for_each(|node| node.spawn_process(cores))?;
        for node in &broker.nodes {
            let (address, runtime_info) =
                node.wait_until_ready()?.expect("a new node has an unread ready line");
            broker.addresses.push(address);
            broker.runtime_info = runtime_info;
        }
        Ok(broker)
    }

    /// Returns the first node's listener address.
    pub fn address(&self) -> &Address {
        &self.addresses[0]
    }

    /// Returns the listener address of each node.
    pub fn addresses(&self) -> &[Address] {
        &self.addresses
    }

    /// Simulates a crash by sending SIGKILL to the node at `node_index` in [`Self::addresses`].
    pub(crate) fn kill_node(&self, node_index: usize) -> Result<(), Error> {
        let node = &self.nodes[node_index];
        let cpu_time = node.read_cpu_time()?;
        node.previous_sync_count.set(node.query_sync_count()?);
        node.previous_cpu_time.set(cpu_time);
        node.running_process.take();
        Ok(())
    }

    /// Restarts every killed node, without waiting for its ready line.
    pub(crate) fn restart_killed_nodes(&self) -> io::Result<()> {
        self.nodes
            .iter()
            .filter(|node| node.pid().is_none())
            .try_for_each(|node| node.spawn_process(&self.cores))
    }

    pub(crate) fn pids(&self) -> impl Iterator<Item = Pid> {
        self.nodes.iter().filter_map(NodeProcess::pid)
    }

    pub(crate) fn read_cpu_time(&self) -> io::Result<Duration> {
        self.nodes.iter().map(NodeProcess::read_cpu_time).sum()
    }

    /// Returns uringlog's I/O back end, or Kafka's JDK version.
    pub fn runtime_info(&self) -> &str {
        &self.runtime_info
    }

    /// Returns the indexes of the CPU cores that the broker processes run on.
    pub fn cores(&self) -> &[usize] {
        &self.cores
    }

    /// Moves a broker that does not pin its own threads to `cores`.
    pub fn move_to_cores(&mut self, cores: &[usize]) -> io::Result<()> {
        self.cores = cores.into();
        self.pids().try_for_each(|pid| set_process_affinity(pid, cores))
    }

    /// Returns the temporary directory that contains the nodes' data directories and stderr logs.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// Fails if a node has exited unexpectedly. The error includes the last 8 lines of the node's
    /// stderr.
    pub fn check_nodes_running(&self) -> Result<(), Error> {
        self.nodes.iter().try_for_each(|node| {
            let result = node.running_process.borrow().as_ref().map_or(Ok(()), |running_node| {
                running_node.process.check_process_running("the broker")
            });
            result.map_err(|error| {
                Error::BrokerFailed(
                    format!("{error}\n{}", read_log_tail(&node.log_path)).trim_end().into(),
                )
            })
        })
    }

    /// Sends SIGSTOP to all nodes if `is_suspended`, or else SIGCONT. A suspended broker uses no
    /// CPU during another broker's run.
    pub fn set_suspended(&self, is_suspended: bool) -> Result<(), Error> {
        self.check_nodes_running()?;
        let signal = if is_suspended { Signal::SIGSTOP } else { Signal::SIGCONT };
        Ok(self.pids().try_for_each(|pid| kill(pid, signal)).map_err(io::Error::from)?)
    }

    pub(crate) fn query_sync_count(&self) -> Result<u64, Error> {
        self.nodes.iter().map(NodeProcess::query_sync_count).sum()
    }

    /// Lists the partition directories of the topics whose names start with `topic_prefix`.
    pub(crate) fn list_partition_directories(
        &self,
        topic_prefix: &str,
    ) -> io::Result<Vec<PathBuf>> {
        let mut directory_entries = Vec::new();
        for node_id in 1..=self.nodes.len() {
            directory_entries.extend(
                fs::read_dir(Self::get_data_directory(self.directory(), node_id))?
                    .collect::<io::Result<Vec<_>>>()?,
            );
        }
        let matching_entries = directory_entries.iter().filter(|directory_entry| {
            directory_entry.file_name().to_string_lossy().starts_with(topic_prefix)
        });
        Ok(matching_entries.map(|entry| entry.path()).collect())
    }

    pub(crate) fn measure_stored_bytes(&self, topic_prefix: &str) -> io::Result<u64> {
        let files = self
            .list_partition_directories(topic_prefix)?
            .into_iter()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten();
        Ok(files.filter_map(|file| file.metadata().ok()).map(|file| file.len()).sum())
    }

    /// Syncs the files of the topics whose names start with `topic_prefix`, and evicts them from the page
    /// cache.
    pub(crate) fn evict_page_cache(&self, topic_prefix: &str) -> io::Result<()> {
        for partition_directory in self.list_partition_directories(topic_prefix)? {
            // Skip files that the broker renames or deletes concurrently.
            for file in fs::read_dir(partition_directory)?
                .filter_map(|entry| File::open(entry.ok()?.path()).ok())
            {
                file.sync_data()?;
                posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
            }
        }
        Ok(())
    }
}

pub(crate) fn read_log_tail(log_path: &Path) -> String {
    let log_text = String::from_utf8_lossy(&fs::read(log_path).unwrap_or_default()).into_owned();
    let log_lines: Vec<_> = log_text.lines().filter(|line| !line.starts_with("\tat ")).collect();
    log_lines[log_lines.len().saturating_sub(8)..].join("\n")
}

/// Creates a temporary directory under `parent_directory`. If `parent_directory` is `None`, uses the first writable,
/// disk-backed path among the current directory, `/var/tmp` and the system's temporary directory.
pub fn create_scratch_directory(parent_directory: Option<&Path>) -> Result<TempDir, Error> {
    let create_directory = |parent_directory: &Path| {
        tempfile::Builder::new().prefix("uringlog-bench-").tempdir_in(parent_directory)
    };
    if let Some(parent_directory) = parent_directory {
        let directory =
            fs::create_dir_all(parent_directory).and_then(|()| create_directory(parent_directory));
        return directory.map_err(|error| {
            Error::InvalidSettings(format!(
                "cannot create a scratch directory in {}: {error}",
                parent_directory.display()
            ))
        });
    }
    let candidate_directories = [PathBuf::from("."), "/var/tmp".into(), std::env::temp_dir()];
    let is_on_disk = |path: &&PathBuf| {
        FileSystemInfo::from_path(path).is_ok_and(|file_system| !file_system.in_memory)
    };
    let directory = candidate_directories
        .iter()
        .filter(is_on_disk)
        .find_map(|parent_directory| create_directory(parent_directory).ok());
    directory.ok_or(Error::InvalidSettings(
        "no writable disk-backed directory found for scratch data; specify one with --data-dir"
            .into(),
    ))
}
