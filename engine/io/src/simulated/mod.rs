//! An in-memory disk for crash tests, deterministic for a given seed.
//!
//! The disk tracks cached and durable state separately, for file data and for directory entries.
//! Operations take effect when they complete, in random order, and a sync covers only the
//! operations that had completed at its submission. The simulation has no sockets and no clock, so
//! a poll never blocks.

mod file;
mod tree;

use std::cell::RefCell;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;

use self::tree::{FileTree, SyncSnapshot};
use crate::backend_driver::BackendDriver;
use crate::{Completion, DiskSpace, File, Io, IoCounters, Op, OpOutput, OpenMode};

/// Returns the seeds that a simulation runs: `URINGLOG_SEEDS=FIRST..END` if that is set, or else `default_seeds`.
///
/// # Panics
///
/// If `URINGLOG_SEEDS` is set, but not in the form `FIRST..END`.
pub fn get_seed_range(default_seeds: std::ops::Range<u64>) -> std::ops::Range<u64> {
    let Ok(range_text) = std::env::var("URINGLOG_SEEDS") else { return default_seeds };
    let parse_range = || {
        let (start, end) = range_text.split_once("..")?;
        Some(start.parse().ok()?..end.parse().ok()?)
    };
    parse_range()
        .unwrap_or_else(|| panic!("URINGLOG_SEEDS={range_text} is not a range such as 0..1000"))
}

/// The faults to inject. Each probability is from 0 to 1, and applies per operation.
#[derive(Clone, Copy, Debug, Default)]
pub struct FaultConfig {
    /// The probability that a write is short and must be resumed.
    pub short_write_probability: f64,
    /// The probability that a write fails with EIO after a partial write.
    pub write_error_probability: f64,
    /// The probability that a sync fails with EIO. As on Linux, the lost pages are marked clean.
    pub sync_error_probability: f64,
    /// The probability that an open fails with EMFILE.
    pub open_error_probability: f64,
    /// The probability that a read fails with EIO.
    pub read_error_probability: f64,
    /// The byte position of a simulated bad sector. Every read that covers the position, in any
    /// file, fails with EIO.
    pub unreadable_position: Option<u64>,
    /// The number of open files at which an open fails with EMFILE. Only files opened while
    /// `open_files_max` is set are counted.
    pub open_files_max: Option<usize>,
    /// The maximum total size of all files. A write that would exceed `capacity_bytes` fails with
    /// ENOSPC.
    pub capacity_bytes: Option<u64>,
    /// Whether each poll completes all in-flight operations in submission order, instead of 1 to 3
    /// in random order.
    pub completes_in_order: bool,
    /// A predicate that selects the paths whose syncs succeed without persisting anything.
    pub ignored_sync_filter: Option<fn(&Path) -> bool>,
}

/// The kind of crash to simulate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CrashKind {
    /// The process exits. The page cache survives, although clean pages may be evicted.
    Process,
    /// The power fails. Each unsynced sector is kept, lost or torn, and each unsynced directory
    /// change is kept or lost.
    PowerLoss,
}

struct SimulatedOp {
    token: u64,
    op: Op,
    /// For an `Op::Sync`, the file or directory state at submission, which becomes durable on
    /// completion.
    sync_snapshot: Option<SyncSnapshot>,
}

struct DiskState {
    rng: Rng,
    tree: FileTree,
    faults: FaultConfig,
    pending_ops: Vec<SimulatedOp>,
    locked_files: Vec<File>,
    /// The files that count against `FaultConfig::open_files_max`.
    open_files: Vec<File>,
    /// The number of simulated power losses, which is also the boot id.
    boot_count: u64,
    /// The files whose sync has failed since the last power loss.
    failed_sync_paths: Vec<PathBuf>,
    step_count: u64,
    halt_step: Option<u64>,
}

/// A simulated disk, initially with an empty root directory `/`. Clones share the same state.
#[derive(Clone)]
pub struct SimulatedDisk(Rc<RefCell<DiskState>>);

impl SimulatedDisk {
    /// Creates a disk with no injected faults, whose random choices derive from `seed`.
    pub fn new(seed: u64) -> Self {
        Self(Rc::new(RefCell::new(DiskState {
            rng: Rng::with_seed(seed),
            tree: FileTree::default(),
            faults: FaultConfig::default(),
            pending_ops: Vec::new(),
            locked_files: Vec::new(),
            open_files: Vec::new(),
            boot_count: 0,
            failed_sync_paths: Vec::new(),
            step_count: 0,
            halt_step: None,
        })))
    }

    /// Creates an I/O driver for this disk. Only one driver may have operations in flight at a
    /// time.
    pub fn create_io(&self) -> Io {
        Io::with_driver(Box::new(self.clone()))
    }

    /// Sets the faults to inject into subsequent operations.
    pub fn set_faults(&self, faults: FaultConfig) {
        self.0.borrow_mut().faults = faults;
    }

    /// Returns the number of mutating operations (steps) that the disk has executed.
    pub fn step_count(&self) -> u64 {
        self.0.borrow().step_count
    }

    /// After `step_count` more steps, makes every poll fail until the next
    /// [`simulate_crash`](Self::simulate_crash).
    pub fn halt_after(&self, step_count: u64) {
        let mut disk_state = self.0.borrow_mut();
        disk_state.halt_step = Some(disk_state.step_count + step_count);
    }

    /// Whether the step limit of [`halt_after`](Self::halt_after) has been reached.
    pub fn is_halted(&self) -> bool {
        let disk_state = self.0.borrow();
        disk_state.halt_step.is_some_and(|halt_step| disk_state.step_count >= halt_step)
    }

    /// Simulates a crash of `crash_kind`. Each in-flight operation takes effect with probability
    /// 0.5.
    pub fn simulate_crash(&self, crash_kind: CrashKind) {
        let disk_state = &mut *self.0.borrow_mut();
        disk_state.faults.short_write_probability = 0.5;
        let mut pending_ops = std::mem::take(&mut disk_state.pending_ops);
        disk_state.rng.shuffle(&mut pending_ops);
        for mut pending_op in pending_ops {
            if disk_state.rng.bool() {
                drop(disk_state.execute_op(&mut pending_op, &mut IoCounters::default()));
            }
        }
        let ignored_sync_filter = disk_state.faults.ignored_sync_filter;
        disk_state.faults = FaultConfig { ignored_sync_filter, ..FaultConfig::default() };
        disk_state.halt_step = None;
        disk_state.locked_files.clear();
        disk_state.tree.simulate_crash(crash_kind, &mut disk_state.rng);
        if crash_kind == CrashKind::PowerLoss {
            disk_state.boot_count += 1;
            disk_state.failed_sync_paths.clear();
        }
    }

    /// Returns the files whose sync has failed since the last call or power loss, by their original
    /// paths.
    pub fn take_failed_sync_paths(&self) -> Vec<PathBuf> {
        std::mem::take(&mut self.0.borrow_mut().failed_sync_paths)
    }

    /// Returns the paths of all regular files.
    pub fn list_files(&self) -> Vec<PathBuf> {
        self.0.borrow().tree.list_files()
    }

    /// Returns the cached contents of the file at `path`, or `None` if it does not exist.
    pub fn read_contents(&self, path: &Path) -> Option<Vec<u8>> {
        self.0.borrow_mut().tree.read_contents(path)
    }

    /// Durably replaces the file at `path` with `contents`, or removes it for `None`, bypassing the
    /// I/O driver.
    pub fn replace_file(&self, path: &Path, contents: Option<Vec<u8>>) {
        self.0.borrow_mut().tree.replace_file(path, contents);
    }

    /// Flips a bit of the durable byte at `position` in the file at `path`. The cached byte is
    /// unchanged.
    pub fn corrupt_durable_byte(&self, path: &Path, position: usize) {
        self.0.borrow_mut().tree.corrupt_durable_byte(path, position);
    }
}

impl BackendDriver for SimulatedDisk {
    fn submit(&mut self, token: u64, op: Op, _: &mut IoCounters) {
        let mut disk_state = self.0.borrow_mut();
        let sync_snapshot = if let Op::Sync { file, .. } = &op {
            Some(disk_state.tree.snapshot_for_sync(file.inode()))
        } else {
            None
        };
        disk_state.pending_ops.push(SimulatedOp { token, op, sync_snapshot });
    }

    fn poll(
        &mut self,
        _: Option<Duration>,
        completions: &mut Vec<Completion>,
        counters: &mut IoCounters,
    ) -> io::Result<()> {
        let completes_in_order = self.0.borrow().faults.completes_in_order;
        let in_flight_count = self.0.borrow().pending_ops.len();
        let completion_count =
            if completes_in_order { in_flight_count } else { self.0.borrow_mut().rng.usize(1..=3) };
        for _ in 0..completion_count {
            if self.is_halted() {
                return Err(io::Error::other("the simulated machine has halted"));
            }
            let disk_state = &mut *self.0.borrow_mut();
            if disk_state.pending_ops.is_empty() {
                break;
            }
            let op_index = if completes_in_order {
                0
            } else {
                disk_state.rng.usize(..disk_state.pending_ops.len())
            };
            let mut pending_op = disk_state.pending_ops.remove(op_index);
            match disk_state.execute_op(&mut pending_op, counters).transpose() {
                Some(result) => completions.push(Completion { token: pending_op.token, result }),
                None => disk_state.pending_ops.push(pending_op),
            }
        }
        Ok(())
    }
}

fn build_os_error(errno: i32) -> io::Error {
    io::Error::from_raw_os_error(errno)
}

fn is_read_only(op: &Op) -> bool {
    matches!(
        op,
        Op::Read { .. }
            | Op::ListDirectory { .. }
            | Op::FileSize { .. }
            | Op::DiskSpace { .. }
            | Op::BootId
            | Op::Lock { .. }
            | Op::Close { .. }
            | Op::Open { mode: OpenMode::Read | OpenMode::ReadDirect | OpenMode::ReadWrite, .. }
    )
}

impl DiskState {
    fn sample_fault(&mut self, probability: f64) -> bool {
        probability > 0.0 && self.rng.f64() < probability
    }

    fn get_disk_space(&self) -> DiskSpace {
        let total_bytes = self.faults.capacity_bytes.unwrap_or(1 << 40);
        DiskSpace {
            free_bytes: total_bytes.saturating_sub(self.tree.get_used_bytes()),
            total_bytes,
        }
    }

    /// Executes `pending_op`. Returns `None` if the operation needs another step, as after a short write.
    fn execute_op(
        &mut self,
        pending_op: &mut SimulatedOp,
        counters: &mut IoCounters,
    ) -> io::Result<Option<OpOutput>> {
        self.step_count += u64::from(!is_read_only(&pending_op.op));
        let build_done_output = |()| OpOutput::Done;
        Ok(Some(match &mut pending_op.op {
            // An `O_DSYNC` write is a write and then a sync, so a crash can tear it.
            Op::Write(file_write) if file_write.file.is_dsync() => {
                if self.execute_write(file_write)?.is_some() {
                    let file = file_write.file.clone();
                    pending_op.sync_snapshot = Some(self.tree.snapshot_for_sync(file.inode()));
                    pending_op.op = Op::Sync { file, is_directory: false, is_awaited: true };
                }
                return Ok(None);
            }
            Op::Write(file_write) => return self.execute_write(file_write),
            Op::Open { .. } if self.sample_fault(self.faults.open_error_probability) => {
                return Err(build_os_error(libc::EMFILE));
            }
            Op::Open { path, mode } => OpOutput::File(self.open_file(path, *mode)?),
            Op::Close { .. } | Op::WriteBack { .. } => OpOutput::Done,
            Op::Read { .. } if self.sample_fault(self.faults.read_error_probability) => {
                return Err(build_os_error(libc::EIO));
            }
            Op::Read { position, length, .. }
                if self.faults.unreadable_position.is_some_and(|unreadable_position| {
                    (*position..*position + *length as u64).contains(&unreadable_position)
                }) =>
            {
                return Err(build_os_error(libc::EIO));
            }
            Op::Read { file, position, length, buffer } => {
                let simulated_file = self.tree.get_file_mut(file.inode())?;
                let bytes = match file.is_direct() {
                    true => &simulated_file.read_direct(*position, *length),
                    false => simulated_file.read(*position, *length),
                };
                counters.read_bytes += bytes.len() as u64;
                buffer.extend_from_slice(bytes);
                OpOutput::Bytes(std::mem::take(buffer))
            }
            Op::Sync { file, .. } => {
                let inode = file.inode();
                let is_fault_injected = self.sample_fault(self.faults.sync_error_probability);
                let is_sync_ignored = self
                    .faults
                    .ignored_sync_filter
                    .is_some_and(|is_ignored_path| is_ignored_path(self.tree.get_path(inode)));
                if let Some(sync_snapshot) =
                    pending_op.sync_snapshot.take().filter(|_| !is_sync_ignored)
                {
                    self.tree.sync(
                        inode,
                        sync_snapshot,
                        is_fault_injected.then_some(&mut self.rng),
                    );
                }
                self.failed_sync_paths
                    .extend(is_fault_injected.then(|| self.tree.get_path(inode).into()));
                if is_fault_injected {
                    return Err(build_os_error(libc::EIO));
                } else {
                    OpOutput::Done
                }
            }
            Op::Rename { source_path, destination_path } => {
                self.tree.rename(source_path, destination_path).map(build_done_output)?
            }
            Op::Remove { path, is_directory } => {
                self.tree.remove(path, *is_directory).map(build_done_output)?
            }
            Op::CreateDirectory { path } => {
                self.tree.create_directory(path).map(build_done_output)?
            }
            Op::Truncate { file, length } => self
                .tree
                .get_file_mut(file.inode())
                .map(|file| file.set_length(*length))
                .map(build_done_output)?,
            Op::ListDirectory { path } => OpOutput::EntryNames(self.tree.list_directory(path)?),
            Op::FileSize { path } => OpOutput::FileSize(self.tree.get_file_size(path)?),
            Op::DiskSpace { .. } => OpOutput::DiskSpace(self.get_disk_space()),
            Op::BootId => OpOutput::BootId(self.boot_count.to_string()),
            Op::Lock { file } => {
                self.locked_files.retain(File::is_shared);
                if self.locked_files.iter().any(|locked_file| locked_file.inode() == file.inode()) {
                    return Err(io::ErrorKind::ResourceBusy.into());
                }
                self.locked_files.push(file.clone());
                OpOutput::Done
            }
            Op::Accept { .. }
            | Op::Receive { .. }
            | Op::Send { .. }
            | Op::Wait { .. }
            | Op::Compute(_) => {
                return Err(io::ErrorKind::Unsupported.into());
            }
        }))
    }

    fn open_file(&mut self, path: &Path, mode: OpenMode) -> io::Result<File> {
        self.open_files.retain(File::is_shared);
        let open_files_max = self.faults.open_files_max;
        if open_files_max.is_some_and(|open_files_max| self.open_files.len() >= open_files_max) {
            return Err(build_os_error(libc::EMFILE));
        }
        let file = File::from_inode(self.tree.open(path, mode)?, mode);
        self.open_files.extend(open_files_max.map(|_| file.clone()));
        Ok(file)
    }

    fn execute_write(&mut self, file_write: &mut crate::FileWrite) -> io::Result<Option<OpOutput>> {
        let mut bytes = file_write.iter_io_slices().fold(Vec::new(), |mut bytes, io_slice| {
            bytes.extend_from_slice(&io_slice);
            bytes
        });
        let is_fault_injected = self.sample_fault(self.faults.write_error_probability);
        if is_fault_injected || self.sample_fault(self.faults.short_write_probability) {
            bytes.truncate(self.rng.usize(..=bytes.len()));
        }
        let free_bytes =
            self.faults.capacity_bytes.map_or(u64::MAX / 2, |_| self.get_disk_space().free_bytes);
        let file = self.tree.get_file_mut(file_write.file.inode())?;
        let available_bytes = (file.len() + free_bytes).saturating_sub(file_write.position);
        let is_disk_full = bytes.len() as u64 > available_bytes;
        bytes.truncate(available_bytes.try_into().unwrap_or(usize::MAX));
        file.write(file_write.position, &bytes);
        file_write.advance(bytes.len());
        match (is_fault_injected, is_disk_full) {
            (true, _) => Err(build_os_error(libc::EIO)),
            (_, true) => Err(build_os_error(libc::ENOSPC)),
            _ => Ok(file_write.is_complete().then_some(OpOutput::Done)),
        }
    }
}
