//! The journal files that exist at startup. They are all read before any partition is recovered,
//! whichever shard wrote them, and are deleted once every partition has been recovered.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use uringlog_io::{ChunkList, Disk, File, OpenMode};

use super::format::{self, EntryLocation, JournalCommit};
use crate::envelope;
use crate::ids::{LogOffsetMetadata, Offset, PartitionId};
use crate::layout::{self, SegmentFileKind};

/// The maximum number of bytes read from one journal file. Files are rotated at
/// `ShardOptions::journal_file_bytes` (32 MiB by default).
const FILE_BYTES_MAX: u64 = 1 << 30;
/// The number of buffered bytes of contiguous entries at which replay issues a write.
const REPLAY_WRITE_BYTES_MAX: usize = 1 << 20;
/// The size at which `write_file` ends a commit. Corruption loses a whole commit, and each commit
/// has up to a block of padding.
const COPIED_COMMIT_BYTES: usize = 64 << 10;

#[derive(Clone, Debug)]
struct JournalEntry {
    location: EntryLocation,
    file_id: u64,
    file: File,
    byte_range: Range<usize>,
}

impl JournalEntry {
    fn get_end_position(&self) -> (Offset, u64) {
        (
            self.location.segment_base_offset,
            u64::from(self.location.position) + self.byte_range.len() as u64,
        )
    }

    async fn read_payload(&self, disk: &Disk) -> io::Result<Bytes> {
        let bytes =
            disk.read(&self.file, self.byte_range.start as u64, self.byte_range.len()).await?;
        if bytes.len() == self.byte_range.len() {
            Ok(bytes)
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }
}

/// One partition's journal entries, sorted by `EntryLocation`.
#[derive(Clone, Debug, Default)]
pub(crate) struct PartitionJournal(Vec<JournalEntry>);

static EMPTY_JOURNAL: PartitionJournal = PartitionJournal(Vec::new());

/// The journals in a data directory. Only the locations of their entries are in memory.
#[derive(Debug, Default)]
pub struct JournalSet {
    data_directory: PathBuf,
    file_ids: Vec<u64>,
    partition_journals: BTreeMap<PartitionId, PartitionJournal>,
    /// The path and byte position of each file that is corrupt before its last commit.
    pub(crate) corrupt_files: Vec<(PathBuf, u64)>,
}

impl JournalSet {
    /// Reads the journals of `data_directory`, without modifying any file.
    pub async fn read(disk: &Disk, data_directory: &Path) -> io::Result<Self> {
        let mut journals = Self { data_directory: data_directory.into(), ..Self::default() };
        let journal_directory = data_directory.join(layout::JOURNAL_DIRECTORY);
        if disk.get_file_size(&journal_directory).await?.is_some() {
            journals.file_ids = disk
                .list_directory(&journal_directory)
                .await?
                .iter()
                .filter_map(|file_name| format::parse_file_id(file_name))
                .collect();
        }
        for &file_id in &journals.file_ids {
            let path = format::get_file_path(data_directory, file_id);
            let size_bytes = disk.get_file_size(&path).await?.unwrap_or(0);
            let file = disk.open(&path, OpenMode::Read).await?;
            let contents = format::parse_file(
                file_id,
                &disk.read(&file, 0, size_bytes.min(FILE_BYTES_MAX) as usize).await?,
            );
            journals
                .corrupt_files
                .extend(contents.corruption_position.map(|position| (path, position as u64)));
            for (location, byte_range) in contents.entries {
                let entries =
                    &mut journals.partition_journals.entry(location.partition_id).or_default().0;
                entries.push(JournalEntry { location, file_id, file: file.clone(), byte_range });
            }
        }
        for PartitionJournal(entries) in journals.partition_journals.values_mut() {
            entries.sort_by_key(|entry| (entry.location, entry.get_end_position()));
            entries.dedup_by_key(|entry| (entry.location, entry.get_end_position()));
        }
        Ok(journals)
    }

    /// Returns the highest log generation of any journal entry, or 0 if there are no entries.
    pub(crate) fn get_latest_generation(&self) -> u32 {
        self.partition_journals
            .values()
            .map(PartitionJournal::get_latest_generation)
            .max()
            .unwrap_or(0)
    }

    pub(crate) fn get_partition_journal(&self, partition_id: PartitionId) -> &PartitionJournal {
        self.partition_journals.get(&partition_id).unwrap_or(&EMPTY_JOURNAL)
    }

    /// Atomically creates or replaces the journal file `file_id`, with `entries` as its contents.
    async fn write_file(
        &self,
        disk: &Disk,
        file_id: u64,
        entries: impl Iterator<Item = &JournalEntry>,
    ) -> io::Result<()> {
        let mut bytes = Vec::new();
        let mut commit = JournalCommit::default();
        let mut entries = entries.peekable();
        while let Some(entry) = entries.next() {
            commit.push(entry.location, [entry.read_payload(disk).await?].into());
            if commit.get_size_bytes() >= COPIED_COMMIT_BYTES || entries.peek().is_none() {
                bytes.extend_from_slice(&std::mem::take(&mut commit).encode(file_id));
            }
        }
        let path = format::get_file_path(&self.data_directory, file_id);
        if bytes.len() as u64 > FILE_BYTES_MAX {
            let message = format!(
                "{} would have {} bytes, and at most {FILE_BYTES_MAX} are read from a journal",
                path.display(),
                bytes.len()
            );
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, message));
        }
        envelope::replace_file(disk, &path, bytes.into()).await
    }

    /// Copies the valid entries of each journal file in `corrupt_files` to a new journal file, and
    /// gives the corrupt file the extension `.damaged`.
    pub(crate) async fn rewrite_corrupt_files(&self, disk: &Disk) -> io::Result<()> {
        for &file_id in &self.file_ids {
            let path = format::get_file_path(&self.data_directory, file_id);
            if self.corrupt_files.iter().any(|(corrupt_path, _)| *corrupt_path == path) {
                let entries = self.partition_journals.values().flat_map(|journal| &journal.0);
                self.write_file(disk, !file_id, entries.filter(|entry| entry.file_id == file_id))
                    .await?;
                disk.rename(&path, &path.with_extension("damaged")).await?;
                disk.sync_directory(layout::get_parent(&path)).await?;
            }
        }
        Ok(())
    }

    /// Deletes the journal files, once every partition has been recovered. The entries of each of
    /// `offline_partitions` are first copied to a separate journal file, for a later startup or a
    /// repair.
    pub async fn remove_replayed_files(
        &self,
        disk: &Disk,
        offline_partitions: &[PartitionId],
    ) -> io::Result<()> {
        let mut retained_file_ids = Vec::new();
        for &partition_id in offline_partitions {
            // `file_id` is predictable, but `write_file` is atomic, so the journal file has no torn
            // commit after which a forged sync marker could be matched.
            let file_id =
                partition_id.topic.0.as_u64_pair().1.wrapping_add(partition_id.index.into());
            if !self.get_partition_journal(partition_id).0.is_empty() {
                self.write_file(disk, file_id, self.get_partition_journal(partition_id).0.iter())
                    .await?;
                retained_file_ids.push(file_id);
            }
        }
        for path in self
            .file_ids
            .iter()
            .filter(|file_id| !retained_file_ids.contains(file_id))
            .map(|file_id| format::get_file_path(&self.data_directory, *file_id))
        {
            match self.corrupt_files.iter().find(|(corrupt_path, _)| *corrupt_path == path) {
                None => disk.remove_file(&path).await?,
                Some((_, position)) => {
                    tracing::error!(
                        "{} is corrupt at byte {position}, and is kept as .damaged; if the power failed \
                         too, acknowledged records may be missing from the end of some partitions",
                        path.display()
                    );
                    disk.rename(&path, &path.with_extension("damaged")).await?;
                }
            }
        }
        Ok(())
    }
}

impl PartitionJournal {
    /// Returns the highest log generation of the partition's journal entries, or 0 if it has none.
    pub(crate) fn get_latest_generation(&self) -> u32 {
        self.0.last().map_or(0, |entry| entry.location.generation)
    }

    /// Returns the start of the first journal entry of `generation` that ends after `position`.
    /// `position` and the result are each a segment base offset and a byte position.
    pub(crate) fn find_next_entry_start(
        &self,
        generation: u32,
        position: (Offset, u64),
    ) -> Option<(Offset, u64)> {
        let next_entry = self.0.iter().find(|entry| {
            entry.location.generation == generation && entry.get_end_position() > position
        })?;
        Some((next_entry.location.segment_base_offset, next_entry.location.position.into()))
    }

    /// Writes the journal entries of `generation` that end after `recovery_point` to their segments
    /// in `directory`. Returns the segment base offset and byte position of the last entry's end,
    /// up to which the log was durable.
    pub(crate) async fn replay_entries(
        &self,
        disk: &Disk,
        directory: &Path,
        generation: u32,
        recovery_point: LogOffsetMetadata,
    ) -> io::Result<Option<(Offset, u64)>> {
        let needs_replay = |entry: &&JournalEntry| {
            entry.location.generation == generation
                && entry.get_end_position() > (recovery_point.segment, recovery_point.position)
        };
        let entries: Vec<_> = self.0.iter().filter(needs_replay).collect();
        for contiguous_entries in entries.chunk_by(|previous_entry, next_entry| {
            previous_entry.get_end_position()
                == (next_entry.location.segment_base_offset, next_entry.location.position.into())
        }) {
            let path = SegmentFileKind::Log
                .build_path(directory, contiguous_entries[0].location.segment_base_offset);
            let file = disk.open(&path, OpenMode::Create).await?;
            let mut chunks = ChunkList::default();
            for (index, entry) in contiguous_entries.iter().enumerate() {
                chunks.push(entry.read_payload(disk).await?);
                if chunks.len() >= REPLAY_WRITE_BYTES_MAX || index + 1 == contiguous_entries.len() {
                    let position = entry.get_end_position().1 - chunks.len() as u64;
                    disk.write_chunks(&file, position, std::mem::take(&mut chunks).freeze())
                        .await?;
                }
            }
        }
        Ok(entries.iter().map(|entry| entry.get_end_position()).max())
    }
}
