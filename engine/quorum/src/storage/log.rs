//! Raft's log and this node's vote.
//!
//! Metadata changes are infrequent, so each entry is a file. An entry is durable before the next
//! write starts, so the entries on disk have no gap.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::RangeBounds;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use serde::{Deserialize, Serialize};
use uringlog_io::Disk;
use uringlog_storage::raw::{FileError, StoredFile, read_file, store_file};

use super::writer::RaftWriter;
use crate::raft_types::{LogEntry, LogId, RaftTypes, Vote};

const VOTE_FILE_NAME: &str = "vote";

#[derive(Serialize, Deserialize)]
struct EntryFile(LogEntry);

impl StoredFile for EntryFile {
    const MAGIC: [u8; 4] = *b"ULEN";
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct VoteFile {
    vote: Option<Vote>,
    /// The log id of the last entry that was deleted because a snapshot covers it.
    last_purged_log_id: Option<LogId>,
    /// The log id of the last entry known to be committed. The field is used only to detect a rollback: startup does
    /// not apply entries up to this log id.
    last_committed_log_id: Option<LogId>,
}

impl StoredFile for VoteFile {
    const MAGIC: [u8; 4] = *b"ULVT";

    /// Encodes `last_committed_log_id`, which format version 3 added.
    fn encode_missing_fields(_version: u16) -> Vec<u8> {
        postcard::to_vec(&None::<LogId>).expect("serializing `None` cannot fail")
    }
}

struct CachedLog {
    vote_file: VoteFile,
    entries: BTreeMap<u64, LogEntry>,
}

#[derive(Clone)]
pub(crate) struct RaftLog {
    cache: Arc<Mutex<CachedLog>>,
    writer: RaftWriter,
}

fn get_entry_path(directory: &Path, index: u64) -> PathBuf {
    directory.join(format!("{index:020}.entry"))
}

/// Returns the error that stops a node whose entry `committed_id` is not in its leader's log.
pub(super) fn build_rollback_error(committed_id: LogId) -> io::Error {
    io::Error::other(format!(
        "the controller lacks committed entry {}, so a majority of the voters started on outdated \
         directories. This node stops and keeps its data, which is more recent than the cluster's",
        committed_id.index
    ))
}

impl RaftLog {
    pub(super) async fn load(
        disk: &Disk,
        directory: &Path,
        writer: &RaftWriter,
    ) -> Result<Self, FileError> {
        // After a process crash, directory entries may exist only in the page cache.
        disk.sync_directory(directory).await?;
        let vote_file: VoteFile =
            read_file(disk, &directory.join(VOTE_FILE_NAME)).await?.unwrap_or_default();
        let first_index = vote_file.last_purged_log_id.map_or(0, |log_id| log_id.index + 1);
        let mut entries = BTreeMap::new();
        let file_names = disk.list_directory(directory).await?;
        for index in
            file_names.iter().filter_map(|file_name| file_name.strip_suffix(".entry")?.parse().ok())
        {
            let entry_path = get_entry_path(directory, index);
            if index < first_index {
                disk.remove_file(&entry_path).await?;
                continue;
            }
            let expected_index = first_index + entries.len() as u64;
            match read_file(disk, &entry_path).await? {
                Some(EntryFile(entry)) if entry.log_id.index == expected_index => {
                    entries.insert(index, entry);
                }
                _ => return Err(FileError::Corrupt(get_entry_path(directory, expected_index))),
            }
        }
        let cache = Arc::new(Mutex::new(CachedLog { vote_file, entries }));
        Ok(Self { cache, writer: writer.clone() })
    }

    fn lock_cache(&self) -> MutexGuard<'_, CachedLog> {
        self.cache.lock().expect("no code panics while it holds the log cache")
    }

    pub(crate) fn get_last_log_id(&self) -> Option<LogId> {
        let cache = self.lock_cache();
        cache
            .entries
            .values()
            .next_back()
            .map(|entry| entry.log_id)
            .or(cache.vote_file.last_purged_log_id)
    }

    pub(super) fn get_last_committed_log_id(&self) -> Option<LogId> {
        self.lock_cache().vote_file.last_committed_log_id
    }

    /// Applies `apply_update` to the cached vote file and queues its write. Returns a future of the result.
    fn update_vote_file<U: FnOnce(&mut VoteFile)>(
        &self,
        apply_update: U,
    ) -> impl Future<Output = io::Result<()>> + Send + use<U> {
        let mut cache = self.lock_cache();
        apply_update(&mut cache.vote_file);
        let vote_file = cache.vote_file.clone();
        self.writer.submit_job(async move |disk, directory| {
            store_file(disk, &directory.join(VOTE_FILE_NAME), &vote_file).await
        })
    }
}

impl RaftLogReader<RaftTypes> for RaftLog {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> io::Result<Vec<LogEntry>> {
        Ok(self.lock_cache().entries.range(range).map(|(_, entry)| entry.clone()).collect())
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.lock_cache().vote_file.vote)
    }
}

impl RaftLogStorage<RaftTypes> for RaftLog {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<RaftTypes>> {
        let last_purged_log_id = self.lock_cache().vote_file.last_purged_log_id;
        Ok(LogState { last_purged_log_id, last_log_id: self.get_last_log_id() })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.update_vote_file(|vote_file| vote_file.vote = Some(*vote)).await
    }

    async fn save_committed(&mut self, committed_id: Option<LogId>) -> io::Result<()> {
        if committed_id > self.get_last_committed_log_id() {
            // The vote file write is not awaited. If it fails, the next append also fails.
            drop(self.update_vote_file(|vote_file| vote_file.last_committed_log_id = committed_id));
        }
        Ok(())
    }

    async fn append<I: IntoIterator<Item = LogEntry> + Send>(
        &mut self,
        entries: I,
        callback: IOFlushed<RaftTypes>,
    ) -> io::Result<()> {
        let entries = Vec::from_iter(entries);
        self.lock_cache()
            .entries
            .extend(entries.iter().map(|entry| (entry.log_id.index, entry.clone())));
        let store_entries = async move |disk: &Disk, directory: &Path| {
            for entry in &entries {
                let path = get_entry_path(directory, entry.log_id.index);
                store_file(disk, &path, &EntryFile(entry.clone())).await?;
            }
            Ok(())
        };
        self.writer.enqueue_job(store_entries, |result| callback.io_completed(result));
        Ok(())
    }

    async fn truncate_after(&mut self, last_log_id: Option<LogId>) -> io::Result<()> {
        let first_index = last_log_id.map_or(0, |log_id| log_id.index + 1);
        if let Some(committed_id) = self.get_last_committed_log_id()
            && committed_id.index >= first_index
        {
            return Err(build_rollback_error(committed_id));
        }
        let truncated_entries = self.lock_cache().entries.split_off(&first_index);
        // Each removal is synced, last entry first, so that a crash leaves no gap.
        let remove_entries = async move |disk: &Disk, directory: &Path| {
            for &index in truncated_entries.keys().rev() {
                disk.remove_file(&get_entry_path(directory, index)).await?;
                disk.sync_directory(directory).await?;
            }
            Ok(())
        };
        self.writer.submit_job(remove_entries).await
    }

    async fn purge(&mut self, last_log_id: LogId) -> io::Result<()> {
        let purged_entries = {
            let mut cache = self.lock_cache();
            let retained_entries = cache.entries.split_off(&(last_log_id.index + 1));
            std::mem::replace(&mut cache.entries, retained_entries)
        };
        // Neither the vote file write nor the removals are awaited. If either fails, the next append also fails. The
        // removals need no sync, since `load` deletes any entry up to the stored `last_purged_log_id`.
        drop(self.update_vote_file(|vote_file| vote_file.last_purged_log_id = Some(last_log_id)));
        let remove_entries = async move |disk: &Disk, directory: &Path| {
            for &index in purged_entries.keys() {
                disk.remove_file(&get_entry_path(directory, index)).await?;
            }
            Ok(())
        };
        self.writer.enqueue_job(remove_entries, drop);
        Ok(())
    }
}
