//! A seeded simulation of Raft's storage, with power losses, process crashes and I/O errors.
//!
//! The simulation calls the storage as openraft does on a follower. The model records the expected state after each
//! single-file write. After a crash, the loaded state must be a recorded state no earlier than the last acknowledged
//! state, and openraft must accept it at startup.

use std::collections::{BTreeMap, VecDeque};
use std::error::Error;
use std::ops::Range;
use std::pin::pin;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use openraft::storage::{RaftLogStorage, RaftLogStorageExt, RaftStateMachine, StorageHelper};
use openraft::testing::log_id;
use openraft::type_config::alias::SnapshotMetaOf;
use openraft::{EntryPayload, RaftLogReader, RaftSnapshotBuilder};
use uringlog_cluster::image::{MetadataBatch, MetadataImage};
use uringlog_io::block_on;
use uringlog_io::simulated::{CrashKind, FaultConfig, SimulatedDisk, get_seed_range};

use super::writer::{WriteExecutor, WriteJob};
use super::*;
use crate::raft_types::{LogEntry, LogId, RaftTypes, Vote};

const STORAGE_DIRECTORY: &str = "/";
const CRASHES_PER_SEED: usize = 8;
const OPERATIONS_PER_CRASH_MAX: usize = 20;

type TestResult<T = ()> = Result<T, Box<dyn Error>>;

/// The contents of the controller directory.
#[derive(Clone, Debug, Default, PartialEq)]
struct StoredState {
    vote: Option<Vote>,
    last_committed_log_id: Option<LogId>,
    last_purged_log_id: Option<LogId>,
    entry_log_ids: BTreeMap<u64, LogId>,
    snapshot_log_id: Option<LogId>,
}

impl StoredState {
    fn get_last_log_id(&self) -> Option<LogId> {
        self.entry_log_ids.values().next_back().copied().or(self.last_purged_log_id)
    }
}

fn get_next_index(log_id: Option<LogId>) -> u64 {
    log_id.map_or(0, |log_id| log_id.index + 1)
}

/// Builds an entry with an empty `MetadataBatch` that increments the image version from
/// `log_id.index`.
fn build_entry(log_id: LogId) -> LogEntry {
    let batch = MetadataBatch { version: log_id.index, records: Vec::new() };
    LogEntry { log_id, payload: EntryPayload::Normal(batch) }
}

/// An executor of the Raft write queue that runs on the test thread instead of the writer thread.
struct SimulatedWriter {
    jobs: mpsc::Receiver<WriteJob>,
    executor: WriteExecutor,
}

impl SimulatedWriter {
    /// Polls `future`, and executes one queued write each time that it is pending.
    fn block_on<T>(&mut self, future: impl Future<Output = T>) -> T {
        let mut future = pin!(future);
        loop {
            if let Poll::Ready(output) =
                future.as_mut().poll(&mut Context::from_waker(Waker::noop()))
            {
                return output;
            }
            let job = self.jobs.try_recv().expect("the future is pending, but no write is queued");
            job(&mut self.executor);
        }
    }
}

/// The state of one simulated process, from its start until its crash.
struct SimulatedNode {
    storage: RaftStorage,
    writer: SimulatedWriter,
    /// The last acknowledged state, followed by the state after each later write.
    possible_states: VecDeque<StoredState>,
    /// The log id of the last entry that the state machine has applied.
    last_applied_log_id: Option<LogId>,
}

impl SimulatedNode {
    fn load(disk: &SimulatedDisk) -> TestResult<Self> {
        let (queue, jobs) = RaftWriter::create_queue();
        let executor_disk = disk.clone();
        let executor = WriteExecutor::new(
            STORAGE_DIRECTORY.into(),
            move || Ok(executor_disk.create_io()),
            Duration::ZERO,
        );
        let mut writer = SimulatedWriter { jobs, executor };
        let mut storage = block_on(&mut disk.create_io(), async |disk| {
            RaftStorage::load(disk, Path::new(STORAGE_DIRECTORY), &queue).await
        })??;
        let entries = writer.block_on(storage.log.try_get_log_entries(..))?;
        let snapshot = writer.block_on(storage.state_machine.get_current_snapshot())?;
        let state = StoredState {
            vote: writer.block_on(storage.log.read_vote())?,
            last_committed_log_id: storage.log.get_last_committed_log_id(),
            last_purged_log_id: writer.block_on(storage.log.get_log_state())?.last_purged_log_id,
            entry_log_ids: entries.iter().map(|entry| (entry.log_id.index, entry.log_id)).collect(),
            snapshot_log_id: snapshot.and_then(|snapshot| snapshot.meta.last_log_id),
        };
        let image_version = storage.state_machine.subscribe_to_image().borrow().version;
        assert_eq!(image_version, get_next_index(state.snapshot_log_id));
        Ok(Self {
            storage,
            writer,
            last_applied_log_id: state.snapshot_log_id,
            possible_states: [state].into(),
        })
    }

    /// Runs openraft's startup, which validates the state and completes an interrupted snapshot install.
    fn run_raft_startup(&mut self) -> TestResult {
        let RaftStorage { log, state_machine } = &mut self.storage;
        self.writer
            .block_on(StorageHelper::new(log, state_machine).with_id(1).get_initial_state())?;
        let state = self.get_state();
        if let Some(snapshot_id) =
            state.snapshot_log_id.filter(|id| Some(*id) > state.get_last_log_id())
        {
            self.expect_purge(snapshot_id);
        }
        Ok(())
    }

    fn get_state(&self) -> StoredState {
        self.possible_states.back().unwrap().clone()
    }

    fn expect_write(&mut self, update_state: impl FnOnce(&mut StoredState)) {
        let mut state = self.get_state();
        update_state(&mut state);
        self.possible_states.push_back(state);
    }

    fn expect_purge(&mut self, log_id: LogId) {
        self.expect_write(|state| {
            state.last_purged_log_id = Some(log_id);
            state.entry_log_ids.retain(|index, _| *index > log_id.index);
        });
    }

    /// Discards all but the last of `possible_states`. The write queue is ordered, so acknowledging the last write
    /// makes every earlier write durable.
    fn acknowledge_writes(&mut self) {
        self.possible_states.drain(..self.possible_states.len() - 1);
    }

    fn build_log_id(&self, index: u64) -> LogId {
        log_id::<RaftTypes>(self.get_state().vote.map_or(0, |vote| vote.leader_id.term), 1, index)
    }

    fn start_new_term(&mut self) -> TestResult {
        let vote = Vote::new(self.get_state().vote.map_or(0, |vote| vote.leader_id.term) + 1, 1);
        self.expect_write(|state| state.vote = Some(vote));
        self.writer.block_on(self.storage.log.save_vote(&vote))?;
        self.acknowledge_writes();
        Ok(())
    }

    fn append_entries(&mut self, entry_count: u64) -> TestResult {
        let first_index = get_next_index(self.get_state().get_last_log_id());
        let log_ids = Vec::from_iter(
            (0..entry_count).map(|index_delta| self.build_log_id(first_index + index_delta)),
        );
        for log_id in &log_ids {
            self.expect_write(|state| _ = state.entry_log_ids.insert(log_id.index, *log_id));
        }
        self.writer
            .block_on(self.storage.log.blocking_append(log_ids.into_iter().map(build_entry)))?;
        self.acknowledge_writes();
        Ok(())
    }

    /// Returns the indexes of the entries that are neither committed nor applied.
    fn get_uncommitted_indexes(&self) -> Range<u64> {
        let state = self.get_state();
        get_next_index(state.last_committed_log_id.max(self.last_applied_log_id))
            ..get_next_index(state.get_last_log_id())
    }

    fn commit_and_apply_entries(&mut self, index: u64) -> TestResult {
        let entries = self.get_state().entry_log_ids;
        let committed_id = Some(entries[&index]);
        self.expect_write(|state| state.last_committed_log_id = committed_id);
        self.writer.block_on(self.storage.log.save_committed(committed_id))?;
        let unapplied_entries = entries
            .range(get_next_index(self.last_applied_log_id)..=index)
            .map(|(_, log_id)| Ok((build_entry(*log_id), None)));
        let entry_stream = futures_util::stream::iter(Vec::from_iter(unapplied_entries));
        self.writer.block_on(self.storage.state_machine.apply(entry_stream))?;
        self.last_applied_log_id = committed_id;
        Ok(())
    }

    /// Deletes the entries from `first_index` on, as a new leader's conflicting append does.
    fn truncate_entries(&mut self, first_index: u64) -> TestResult {
        self.start_new_term()?;
        while self.get_state().entry_log_ids.range(first_index..).next().is_some() {
            self.expect_write(|state| _ = state.entry_log_ids.pop_last());
        }
        let last_log_id = self.get_state().get_last_log_id();
        self.writer.block_on(self.storage.log.truncate_after(last_log_id))?;
        self.acknowledge_writes();
        Ok(())
    }

    /// Stores a snapshot at `last_applied_log_id`, and purges the entries in the snapshot except
    /// the last `retained_entry_count`.
    fn compact_log(&mut self, retained_entry_count: u64) -> TestResult {
        let Some(snapshot_id) = self.last_applied_log_id else { return Ok(()) };
        self.expect_write(|state| state.snapshot_log_id = Some(snapshot_id));
        let mut builder = self.writer.block_on(self.storage.state_machine.get_snapshot_builder());
        self.writer.block_on(builder.build_snapshot())?;
        self.acknowledge_writes();
        let purge_index = snapshot_id.index.saturating_sub(retained_entry_count);
        if let Some(&purged_id) = self.get_state().entry_log_ids.get(&purge_index) {
            self.expect_purge(purged_id);
            self.writer.block_on(self.storage.log.purge(purged_id))?;
        }
        Ok(())
    }

    /// Installs a leader's snapshot that ends `gap_entry_count` entries past the end of the log.
    fn install_snapshot(&mut self, gap_entry_count: u64) -> TestResult {
        let snapshot_id =
            self.build_log_id(get_next_index(self.get_state().get_last_log_id()) + gap_entry_count);
        let mut image = MetadataImage::default();
        image.version = snapshot_id.index + 1;
        let snapshot_data = SnapshotData { image: Arc::new(image), leader_end_log_ids: Vec::new() };
        let snapshot_meta =
            SnapshotMetaOf::<RaftTypes> { last_log_id: Some(snapshot_id), ..Default::default() };
        self.expect_write(|state| state.snapshot_log_id = Some(snapshot_id));
        self.writer
            .block_on(self.storage.state_machine.install_snapshot(&snapshot_meta, snapshot_data))?;
        self.acknowledge_writes();
        self.last_applied_log_id = Some(snapshot_id);
        self.expect_purge(snapshot_id);
        Ok(self.writer.block_on(self.storage.log.purge(snapshot_id))?)
    }

    fn run_random_operation(&mut self, rng: &mut fastrand::Rng) -> TestResult {
        let uncommitted_indexes = self.get_uncommitted_indexes();
        match rng.u8(..12) {
            0 => self.start_new_term(),
            1 => self.install_snapshot(rng.u64(..5)),
            2 | 3 => self.compact_log(rng.u64(..3)),
            4..=6 if !uncommitted_indexes.is_empty() => {
                self.commit_and_apply_entries(rng.u64(uncommitted_indexes))
            }
            7 | 8 if !uncommitted_indexes.is_empty() => {
                self.truncate_entries(rng.u64(uncommitted_indexes))
            }
            _ => self.append_entries(rng.u64(1..6)),
        }
    }
}

fn run_seed(seed: u64, ignored_sync_filter: Option<fn(&Path) -> bool>) -> TestResult {
    let mut rng = fastrand::Rng::with_seed(seed);
    let disk = SimulatedDisk::new(seed);
    let base_fault_config = FaultConfig { ignored_sync_filter, ..FaultConfig::default() };
    let mut possible_states = VecDeque::from([StoredState::default()]);
    for _ in 0..CRASHES_PER_SEED {
        disk.set_faults(base_fault_config);
        let mut node = SimulatedNode::load(&disk)?;
        let loaded_state = node.get_state();
        if !possible_states.contains(&loaded_state) {
            return Err(
                format!("loaded {loaded_state:?}, expected one of {possible_states:?}").into()
            );
        }
        node.run_raft_startup()?;
        let has_io_errors = rng.u8(..4) == 0;
        if has_io_errors {
            disk.set_faults(FaultConfig {
                short_write_probability: 0.1,
                write_error_probability: 0.02,
                sync_error_probability: 0.02,
                open_error_probability: 0.1,
                ..base_fault_config
            });
        }
        disk.halt_after(rng.u64(..300));
        let result = (0..rng.usize(..=OPERATIONS_PER_CRASH_MAX))
            .try_for_each(|_| node.run_random_operation(&mut rng));
        if !has_io_errors && !disk.is_halted() {
            result?;
        }
        possible_states = node.possible_states;
        disk.simulate_crash(if rng.bool() { CrashKind::PowerLoss } else { CrashKind::Process });
    }
    Ok(())
}

#[test]
fn acknowledged_writes_survive_power_loss_and_process_crashes() {
    for seed in get_seed_range(0..300) {
        if let Err(error) = run_seed(seed, None) {
            panic!("seed {seed}: {error}");
        }
    }
}

#[test]
fn simulation_detects_a_missing_sync() {
    let is_directory: fn(&Path) -> bool = |path| path == Path::new(STORAGE_DIRECTORY);
    let is_vote_file: fn(&Path) -> bool = |path| path.ends_with("vote.tmp");
    let is_snapshot_file: fn(&Path) -> bool = |path| path.ends_with("snapshot.tmp");
    let is_entry_file: fn(&Path) -> bool = |path| path.to_string_lossy().starts_with("/0");
    for ignored_sync_filter in [is_directory, is_vote_file, is_snapshot_file, is_entry_file] {
        assert!((0..100).any(|seed| run_seed(seed, Some(ignored_sync_filter)).is_err()));
    }
}
