//! The journal file format: a sequence of commits, each with its own checksum.
//!
//! Each commit starts with a sync marker that contains the random `file_id`. A search for the sync
//! marker finds the next commit after corrupt bytes, and cannot match a record value or a commit that
//! was written before the file was recycled.
//!
//! A commit ends with a padding entry, whose partition is `PADDING_PARTITION_ID`, so that it fills whole blocks. No
//! block is therefore written twice.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::{Buf, BufMut, Bytes};
use uringlog_io::{DIRECT_ALIGNMENT, allocate_aligned_buffer};
use uuid::Uuid;

use crate::ids::{Offset, PartitionId, TopicId};
use crate::layout;

const MAGIC: [u8; 4] = *b"ULJN";
const VERSION: u16 = 1;
const SYNC_MARKER_BYTES: usize = 14;
const COMMIT_HEADER_BYTES: usize = SYNC_MARKER_BYTES + 8;
const PADDING_PARTITION_ID: PartitionId =
    PartitionId { topic: TopicId(Uuid::nil()), index: u32::MAX };
const ENTRY_HEADER_BYTES: usize = 40;

pub(super) fn get_file_path(data_directory: &Path, file_id: u64) -> PathBuf {
    data_directory.join(layout::JOURNAL_DIRECTORY).join(format!("{file_id:016x}.journal"))
}

pub(super) fn parse_file_id(file_name: &str) -> Option<u64> {
    u64::from_str_radix(file_name.strip_suffix(".journal").filter(|digits| digits.len() == 16)?, 16)
        .ok()
}

fn build_sync_marker(file_id: u64) -> [u8; SYNC_MARKER_BYTES] {
    let mut sync_marker = [0; SYNC_MARKER_BYTES];
    let mut fields = &mut sync_marker[..];
    fields.put_slice(&MAGIC);
    fields.put_u16(VERSION);
    fields.put_u64(file_id);
    sync_marker
}

/// The segment and position that an entry's bytes were written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct EntryLocation {
    pub(crate) partition_id: PartitionId,
    /// The log's `generation` when the entry was written. Replay skips other generations, so it
    /// cannot restore truncated records.
    pub(crate) generation: u32,
    pub(crate) segment_base_offset: Offset,
    pub(crate) position: u32,
}

impl EntryLocation {
    fn encode_header(&self, length_bytes: usize, buffer: &mut impl BufMut) {
        buffer.put_slice(self.partition_id.topic.0.as_bytes());
        buffer.put_u32(self.partition_id.index);
        buffer.put_u32(self.generation);
        buffer.put_i64(self.segment_base_offset.0);
        buffer.put_u32(self.position);
        buffer.put_u32(length_bytes as u32);
    }
}

/// The entries that one write appends to a journal file.
#[derive(Default)]
pub(crate) struct JournalCommit {
    entries: Vec<(EntryLocation, Arc<[Bytes]>)>,
    /// The encoded size of `entries`.
    entry_bytes: usize,
}

fn sum_chunk_bytes(chunks: &[Bytes]) -> usize {
    chunks.iter().map(Bytes::len).sum()
}

impl JournalCommit {
    pub(crate) fn push(&mut self, location: EntryLocation, chunks: Arc<[Bytes]>) {
        self.entry_bytes += ENTRY_HEADER_BYTES + sum_chunk_bytes(&chunks);
        self.entries.push((location, chunks));
    }

    /// Returns the encoded size of the commit, including its padding entry.
    pub(crate) fn get_size_bytes(&self) -> usize {
        (COMMIT_HEADER_BYTES + self.entry_bytes + ENTRY_HEADER_BYTES)
            .next_multiple_of(DIRECT_ALIGNMENT)
    }

    /// Encodes the commit for the file with `file_id`, in a buffer that is aligned for `O_DIRECT`.
    pub(super) fn encode(self, file_id: u64) -> Bytes {
        let size_bytes = self.get_size_bytes();
        let mut buffer = allocate_aligned_buffer(size_bytes);
        buffer.put_slice(&build_sync_marker(file_id));
        buffer.put_u32((size_bytes - COMMIT_HEADER_BYTES) as u32);
        let checksum_position = buffer.len();
        buffer.put_u32(0);
        for (location, chunks) in &self.entries {
            location.encode_header(sum_chunk_bytes(chunks), &mut buffer);
            chunks.iter().for_each(|chunk| buffer.put_slice(chunk));
        }
        let padding_bytes = size_bytes - buffer.len() - ENTRY_HEADER_BYTES;
        let padding_location = EntryLocation {
            partition_id: PADDING_PARTITION_ID,
            generation: 0,
            segment_base_offset: Offset(0),
            position: 0,
        };
        padding_location.encode_header(padding_bytes, &mut buffer);
        buffer.resize(size_bytes, 0);
        let checksum = crate::checksum::extend_crc32c(
            crate::checksum::compute_crc32c(&buffer[..checksum_position]),
            &buffer[COMMIT_HEADER_BYTES..size_bytes],
        );
        (&mut buffer[checksum_position..]).put_u32(checksum);
        buffer.freeze()
    }
}

/// The location of each entry, and the range of its bytes in the journal file.
type EntryRanges = Vec<(EntryLocation, Range<usize>)>;

/// The valid entries of a journal file.
#[derive(Default)]
pub(super) struct JournalContents {
    pub(super) entries: EntryRanges,
    /// The position of the first invalid byte that precedes a valid commit. Invalid bytes after the
    /// last valid commit are a torn write, not corruption.
    pub(super) corruption_position: Option<usize>,
}

pub(super) fn parse_file(file_id: u64, file_bytes: &[u8]) -> JournalContents {
    let sync_marker = build_sync_marker(file_id);
    let mut contents = JournalContents::default();
    let mut expected_position = 0;
    let mut search_position = 0;
    while let Some(skipped_bytes) =
        memchr::memmem::find(&file_bytes[search_position..], &sync_marker)
    {
        let start_position = search_position + skipped_bytes;
        search_position = start_position + SYNC_MARKER_BYTES;
        if let Some((entries, end_position)) = parse_commit(file_bytes, start_position) {
            contents.corruption_position = contents
                .corruption_position
                .or((start_position != expected_position).then_some(expected_position));
            contents.entries.extend(entries);
            search_position = end_position;
            expected_position = end_position;
        }
    }
    contents
}

/// Returns the entries and the end position of the commit at `start_position` in `file_bytes`, or
/// `None` if the commit is invalid.
fn parse_commit(file_bytes: &[u8], start_position: usize) -> Option<(EntryRanges, usize)> {
    let (checksummed_header, mut checksum) = file_bytes
        .get(start_position..start_position + COMMIT_HEADER_BYTES)?
        .split_at(SYNC_MARKER_BYTES + 4);
    let end_position = start_position
        + COMMIT_HEADER_BYTES
        + (&checksummed_header[SYNC_MARKER_BYTES..]).get_u32() as usize;
    let mut remaining_bytes = file_bytes.get(start_position + COMMIT_HEADER_BYTES..end_position)?;
    if crate::checksum::extend_crc32c(
        crate::checksum::compute_crc32c(checksummed_header),
        remaining_bytes,
    ) != checksum.get_u32()
    {
        return None;
    }
    let mut entries = Vec::new();
    while !remaining_bytes.is_empty() {
        let mut header_fields = remaining_bytes.split_off(..ENTRY_HEADER_BYTES)?;
        let partition_id = PartitionId {
            topic: TopicId(Uuid::from_u128(header_fields.get_u128())),
            index: header_fields.get_u32(),
        };
        let generation = header_fields.get_u32();
        let segment_base_offset = Offset(header_fields.get_i64());
        let position = header_fields.get_u32();
        let payload_length = remaining_bytes.split_off(..header_fields.get_u32() as usize)?.len();
        let byte_range = end_position - remaining_bytes.len() - payload_length
            ..end_position - remaining_bytes.len();
        if partition_id != PADDING_PARTITION_ID {
            let location =
                EntryLocation { partition_id, generation, segment_base_offset, position };
            entries.push((location, byte_range));
        }
    }
    Some((entries, end_position))
}
