//! Manages the journal files of a running shard.
//!
//! At most one commit is in flight. It is one `O_DIRECT` and `O_DSYNC` write, which is cheapest over
//! blocks that are already written, because the file system then has no metadata to sync. A file
//! is therefore padded with zeroes in advance, and is recycled under a new id once every partition
//! with an entry in it has synced its segments past that entry. A file with entries of a failed
//! partition is retained for the next startup. While no file is available, partitions sync their
//! own segments.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use uringlog_io::{DIRECT_ALIGNMENT, Disk, File, OpenMode, allocate_aligned_buffer};

use super::format::{self, JournalCommit};
use super::lease::{JournalLease, LeaseOutcome};
use crate::ids::{Offset, PartitionId};
use crate::layout;

/// The length of `full_files` above which the partitions with entries in the oldest journal file
/// must sync their segments.
const FULL_FILE_COUNT_SOFT_LIMIT: usize = 4;
/// The length of `full_files` at which no new journal file becomes active.
const FULL_FILE_COUNT_HARD_LIMIT: usize = 12;
/// A commit that extends its journal file is followed by `file_bytes_max / PADDING_DIVISOR` zero
/// bytes, if the commit is smaller than a quarter of that padding.
const PADDING_DIVISOR: u64 = 128;
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// The time without a commit after which released files are deleted instead of recycled. It exceeds
/// a producer's typical idle interval, because a commit to a new file takes about twice the CPU.
const IDLE_TIMEOUT: Duration = Duration::from_mins(10);
/// The interval of free space checks during `IDLE_TIMEOUT`. A shard without appends has no other check.
const IDLE_SPACE_CHECK_INTERVAL: Duration = Duration::from_mins(1);
const LEASE_CHECK_INTERVAL: Duration = Duration::from_millis(250);

/// A journal file's id, and its length including zero padding and the commits of an earlier id.
#[derive(Clone, Copy)]
pub(crate) struct FileAllocation {
    file_id: u64,
    length_bytes: u64,
}

struct JournalFile {
    allocation: FileAllocation,
    /// The offset up to which each partition of this shard must sync its segments before the file
    /// is released.
    unsynced_offsets: BTreeMap<PartitionId, Offset>,
    /// The leases of the partitions that have moved to another shard.
    leases: Vec<JournalLease>,
    /// Whether the journal file has entries of a partition that will never sync again.
    is_retained_for_recovery: bool,
    is_sync_requested: bool,
    /// Whether a commit has failed, in which case the file is not recycled.
    has_failed: bool,
}

impl JournalFile {
    fn new(allocation: FileAllocation) -> Self {
        Self {
            allocation,
            unsynced_offsets: BTreeMap::new(),
            leases: Vec::new(),
            is_retained_for_recovery: false,
            is_sync_requested: false,
            has_failed: false,
        }
    }

    fn is_released(&self) -> bool {
        self.unsynced_offsets.is_empty() && self.leases.is_empty()
    }
}

/// The journal file that commits are appended to.
struct ActiveFile {
    journal_file: JournalFile,
    descriptor: File,
    /// The position of the next commit.
    position: u64,
}

pub(crate) enum JournalEvent {
    SpareFileOpened(FileAllocation, io::Result<File>),
    /// The result of a commit, with the offset that it makes durable in each partition.
    CommitFinished(Vec<(PartitionId, Offset)>, io::Result<()>),
    FileRemoved,
}

pub(crate) struct JournalWriter {
    data_directory: Arc<Path>,
    file_bytes_max: u64,
    /// The random number generator for `file_id` values.
    rng: fastrand::Rng,
    active_file: Option<ActiveFile>,
    /// The zeroes that extend a file, allocated on first use.
    padding: Option<Bytes>,
    /// The file that becomes active next. Its directory entry is durable, and it has no commit.
    spare_file: Option<(FileAllocation, File)>,
    full_files: VecDeque<JournalFile>,
    /// The released files, each of which can become a `spare_file`.
    recyclable_files: Vec<FileAllocation>,
    /// The leases that this shard's partitions hold on the journal files of other shards.
    held_leases: BTreeMap<PartitionId, Vec<JournalLease>>,
    /// The time at which the `leases` of this shard's files are next checked, if there are any.
    lease_check_deadline: Option<Duration>,
    /// The end of `IDLE_TIMEOUT` after the last commit. `None` once that time has passed.
    idle_deadline: Option<Duration>,
    /// The time of the next free space check, while `idle_deadline` is set.
    space_check_deadline: Duration,
    /// Whether `is_available` has ever been called. No file is created until then.
    needs_spare_file: bool,
    is_opening_file: bool,
    open_retry_deadline: Duration,
    pub(crate) is_committing: bool,
}

impl JournalWriter {
    pub(crate) fn new(data_directory: Arc<Path>, file_bytes_max: u64, seed: u64) -> Self {
        Self {
            data_directory,
            file_bytes_max,
            rng: fastrand::Rng::with_seed(seed),
            active_file: None,
            padding: None,
            spare_file: None,
            full_files: VecDeque::new(),
            recyclable_files: Vec::new(),
            held_leases: BTreeMap::new(),
            lease_check_deadline: None,
            idle_deadline: None,
            space_check_deadline: Duration::ZERO,
            needs_spare_file: false,
            is_opening_file: false,
            open_retry_deadline: Duration::ZERO,
            is_committing: false,
        }
    }

    /// Returns whether a journal file is available for the next commit. Also sets
    /// `needs_spare_file`.
    pub(crate) fn is_available(&mut self) -> bool {
        self.needs_spare_file = true;
        self.active_file.is_some()
            || (self.spare_file.is_some() && self.full_files.len() < FULL_FILE_COUNT_HARD_LIMIT)
    }

    /// Returns the time at which [`take_deletable_files`](Self::take_deletable_files) must next be
    /// called.
    pub(crate) fn next_deadline(&self) -> Option<Duration> {
        let idle_deadline =
            self.idle_deadline.map(|deadline| deadline.min(self.space_check_deadline));
        self.lease_check_deadline.into_iter().chain(idle_deadline).min()
    }

    /// Returns true once per `IDLE_SPACE_CHECK_INTERVAL` while the idle journal keeps its files.
    pub(crate) fn take_space_check_request(&mut self, now: Duration) -> bool {
        let is_due = self.idle_deadline.is_some() && self.space_check_deadline <= now;
        if is_due {
            self.space_check_deadline = now + IDLE_SPACE_CHECK_INTERVAL;
        }
        is_due
    }

    /// Returns the job that writes `commit`, which makes each partition durable up to its offset in
    /// `end_offsets`.
    pub(crate) fn create_commit_job(
        &mut self,
        now: Duration,
        commit: JournalCommit,
        end_offsets: Vec<(PartitionId, Offset)>,
    ) -> impl AsyncFnOnce(Disk) -> JournalEvent + use<> {
        let active_file = self.active_file.get_or_insert_with(|| {
            let (allocation, descriptor) =
                self.spare_file.take().expect("the journal is available");
            ActiveFile { journal_file: JournalFile::new(allocation), descriptor, position: 0 }
        });
        active_file.journal_file.unsynced_offsets.extend(end_offsets.iter().copied());
        let descriptor = active_file.descriptor.clone();
        let position = active_file.position;
        let size_bytes = commit.get_size_bytes() as u64;
        active_file.position += size_bytes;
        let allocation = &mut active_file.journal_file.allocation;
        let padding_bytes =
            ((self.file_bytes_max / PADDING_DIVISOR) as usize).next_multiple_of(DIRECT_ALIGNMENT);
        let should_pad = active_file.position > allocation.length_bytes
            && size_bytes <= padding_bytes as u64 / 4;
        let padding = should_pad
            .then(|| self.padding.get_or_insert_with(|| allocate_padding(padding_bytes)).clone());
        let end_position = active_file.position + padding.as_ref().map_or(0, Bytes::len) as u64;
        allocation.length_bytes = allocation.length_bytes.max(end_position);
        let chunks = std::iter::once(commit.encode(allocation.file_id)).chain(padding).collect();
        self.is_committing = true;
        self.idle_deadline = Some(now + IDLE_TIMEOUT);
        self.space_check_deadline = now + IDLE_SPACE_CHECK_INTERVAL;
        async move |disk: Disk| {
            let result = disk.write_chunks(&descriptor, position, chunks).await;
            JournalEvent::CommitFinished(end_offsets, result)
        }
    }

    pub(crate) fn handle_event(&mut self, now: Duration, event: &JournalEvent) {
        let error = match event {
            JournalEvent::SpareFileOpened(allocation, result) => {
                self.is_opening_file = false;
                self.spare_file = result.as_ref().ok().map(|file| (*allocation, file.clone()));
                result.as_ref().err()
            }
            JournalEvent::CommitFinished(_, result) => {
                self.is_committing = false;
                // No commit follows a failed commit, so the file's earlier commits stay valid.
                let closed_file = self.active_file.take_if(|active_file| {
                    active_file.journal_file.has_failed = result.is_err();
                    result.is_err() || active_file.position >= self.file_bytes_max
                });
                self.full_files.extend(closed_file.map(|active_file| active_file.journal_file));
                result.as_ref().err()
            }
            JournalEvent::FileRemoved => None,
        };
        if let Some(error) = error {
            tracing::warn!(
                "a journal operation in {} failed; partitions sync their own segments until a new journal file is created: {error}",
                self.data_directory.display()
            );
            self.open_retry_deadline = now + RETRY_INTERVAL;
        }
    }

    fn iter_files_mut(&mut self) -> impl Iterator<Item = &mut JournalFile> {
        let active_file =
            self.active_file.as_mut().map(|active_file| &mut active_file.journal_file);
        self.full_files.iter_mut().chain(active_file)
    }

    /// Records that `partition_id` no longer needs its journal entries up to `offset`.
    pub(crate) fn release_entries(&mut self, partition_id: PartitionId, offset: Offset) {
        for file in self.iter_files_mut() {
            if file
                .unsynced_offsets
                .get(&partition_id)
                .is_some_and(|end_offset| *end_offset <= offset)
            {
                file.unsynced_offsets.remove(&partition_id);
            }
        }
        if let Some(mut leases) = self.held_leases.remove(&partition_id) {
            leases
                .extract_if(.., |lease| lease.end_offset <= offset)
                .for_each(|lease| lease.end_lease(LeaseOutcome::Released));
            self.import_leases(partition_id, leases);
        }
    }

    /// Records that `partition_id` will never sync again, so the journal files with its entries
    /// must be retained for the next recovery.
    pub(crate) fn retain_for_recovery(&mut self, partition_id: PartitionId) {
        for file in self.iter_files_mut() {
            file.is_retained_for_recovery |= file.unsynced_offsets.remove(&partition_id).is_some();
        }
        for lease in self.held_leases.remove(&partition_id).into_iter().flatten() {
            lease.end_lease(LeaseOutcome::RetainedForRecovery);
        }
    }

    /// Returns a lease for each journal file, of any shard, with entries that `partition_id` needs.
    /// The caller must pass the leases to the partition's next owner.
    pub(crate) fn export_leases(
        &mut self,
        now: Duration,
        partition_id: PartitionId,
    ) -> Vec<JournalLease> {
        let mut leases = self.held_leases.remove(&partition_id).unwrap_or_default();
        for file in self.iter_files_mut() {
            let lease = file.unsynced_offsets.remove(&partition_id).map(JournalLease::new);
            file.leases.extend(lease.clone());
            leases.extend(lease);
        }
        self.lease_check_deadline.get_or_insert(now + LEASE_CHECK_INTERVAL);
        leases
    }

    /// Takes over `leases`, which end once `partition_id` syncs or fails.
    pub(crate) fn import_leases(&mut self, partition_id: PartitionId, leases: Vec<JournalLease>) {
        if !leases.is_empty() {
            self.held_leases.insert(partition_id, leases);
        }
    }

    fn remove_ended_leases(&mut self, now: Duration) {
        let mut has_leases = false;
        for file in self.iter_files_mut() {
            for lease in file.leases.extract_if(.., |lease| lease.get_outcome().is_some()) {
                file.is_retained_for_recovery |=
                    lease.get_outcome() == Some(LeaseOutcome::RetainedForRecovery);
            }
            has_leases |= !file.leases.is_empty();
        }
        self.lease_check_deadline = has_leases.then_some(now + LEASE_CHECK_INTERVAL);
    }

    /// Moves the released files to `recyclable_files`, and returns the paths that the caller must
    /// delete. No released file is kept while the journal is idle, or if `must_free_space` is true.
    pub(crate) fn take_deletable_files(
        &mut self,
        now: Duration,
        must_free_space: bool,
    ) -> Vec<PathBuf> {
        if self.lease_check_deadline.is_some_and(|deadline| must_free_space || deadline <= now) {
            self.remove_ended_leases(now);
        }
        self.idle_deadline.take_if(|deadline| *deadline <= now);
        let should_recycle = self.idle_deadline.is_some() && !must_free_space;
        let mut deletable_files = Vec::new();
        if !should_recycle && !self.is_committing {
            let released_file =
                self.active_file.take_if(|active_file| active_file.journal_file.is_released());
            self.full_files.extend(released_file.map(|active_file| active_file.journal_file));
        }
        self.full_files.retain(|file| {
            if file.is_released() && !file.is_retained_for_recovery {
                match file.has_failed {
                    true => deletable_files.push(file.allocation),
                    false => self.recyclable_files.push(file.allocation),
                }
            }
            !file.is_released()
        });
        if !should_recycle {
            let recycled_file =
                self.spare_file.take_if(|(allocation, _)| allocation.length_bytes > 0);
            deletable_files.extend(recycled_file.map(|(allocation, _)| allocation));
            deletable_files.append(&mut self.recyclable_files);
        }
        deletable_files.into_iter().map(|allocation| self.get_path(allocation)).collect()
    }

    /// Closes `spare_file`, and returns its path for the caller to delete.
    pub(crate) fn take_spare_file(&mut self) -> Option<PathBuf> {
        self.spare_file.take().map(|(allocation, _)| self.get_path(allocation))
    }

    fn get_path(&self, allocation: FileAllocation) -> PathBuf {
        format::get_file_path(&self.data_directory, allocation.file_id)
    }

    /// Returns the partitions that must sync so that the oldest journal file is released. The
    /// result is non-empty once per file, and only while `full_files` is longer than
    /// `FULL_FILE_COUNT_SOFT_LIMIT`.
    pub(crate) fn take_partitions_to_sync(&mut self) -> Vec<PartitionId> {
        let exceeds_soft_limit = self.full_files.len() > FULL_FILE_COUNT_SOFT_LIMIT;
        match self.full_files.front_mut() {
            Some(oldest_file) if exceeds_soft_limit && !oldest_file.is_sync_requested => {
                oldest_file.is_sync_requested = true;
                oldest_file.unsynced_offsets.keys().copied().collect()
            }
            _ => Vec::new(),
        }
    }

    /// Returns the job that creates or recycles `spare_file`, if it is missing and `now` has reached
    /// `open_retry_deadline`.
    pub(crate) fn create_spare_file_job(
        &mut self,
        now: Duration,
    ) -> Option<impl AsyncFnOnce(Disk) -> JournalEvent + use<>> {
        if !self.needs_spare_file
            || self.spare_file.is_some()
            || self.is_opening_file
            || now < self.open_retry_deadline
        {
            return None;
        }
        self.is_opening_file = true;
        let recycled_file = self.recyclable_files.pop();
        let allocation = FileAllocation {
            file_id: self.rng.u64(..),
            length_bytes: recycled_file.map_or(0, |allocation| allocation.length_bytes),
        };
        let recycled_path = recycled_file.map(|allocation| self.get_path(allocation));
        let path = self.get_path(allocation);
        Some(async move |disk: Disk| {
            let result = open_spare_file(&disk, recycled_path.as_deref(), &path).await;
            if result.is_err() {
                for path in recycled_path.iter().chain([&path]) {
                    // The next startup deletes a file that remains.
                    let _ = disk.remove_file(path).await;
                }
            }
            JournalEvent::SpareFileOpened(allocation, result)
        })
    }
}

fn allocate_padding(length_bytes: usize) -> Bytes {
    let mut padding = allocate_aligned_buffer(length_bytes);
    padding.resize(length_bytes, 0);
    padding.freeze()
}

/// Durably creates the journal file at `path`, by renaming `recycled_path` if that is `Some`.
async fn open_spare_file(
    disk: &Disk,
    recycled_path: Option<&Path>,
    path: &Path,
) -> io::Result<File> {
    if let Some(recycled_path) = recycled_path {
        disk.rename(recycled_path, path).await?;
    }
    let file = match disk.open(path, OpenMode::CreateDirectDsync).await {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => {
            disk.open(path, OpenMode::CreateDsync).await?
        }
        result => result?,
    };
    disk.sync_directory(layout::get_parent(path)).await.map(|()| file)
}
