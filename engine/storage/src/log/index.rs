//! The sparse offset and time indexes, in Kafka's formats.
//!
//! Only `unwritten_bytes` is in memory; a search reads earlier entries from the index file. The
//! caller validates each entry against the log, so a corrupt index cannot cause an incorrect
//! result.

use std::io;
use std::marker::PhantomData;
use std::ops::RangeInclusive;

use bytes::{Buf, BufMut, Bytes};
use serde::{Deserialize, Serialize};
use uringlog_io::{Disk, File};

use crate::ids::Offset;
use crate::layout::SegmentFileKind;

/// The number of entries that a search reads at a time.
const PAGE_ENTRY_COUNT: u64 = 256;

pub(crate) trait IndexEntry: Copy {
    const SIZE_BYTES: usize;
    const FILE_KIND: SegmentFileKind;

    fn encode(self, base_offset: Offset, output: &mut Vec<u8>);
    fn decode(base_offset: Offset, bytes: &[u8]) -> Self;
}

/// An offset index entry: the batch at byte `position` ends with `last_offset`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct OffsetEntry {
    pub(crate) last_offset: Offset,
    pub(crate) position: u64,
}

impl IndexEntry for OffsetEntry {
    const SIZE_BYTES: usize = 8;
    const FILE_KIND: SegmentFileKind = SegmentFileKind::OffsetIndex;

    fn encode(self, base_offset: Offset, output: &mut Vec<u8>) {
        output.put_i32((self.last_offset.0 - base_offset.0) as i32);
        output.put_u32(self.position as u32);
    }

    fn decode(base_offset: Offset, mut bytes: &[u8]) -> Self {
        Self { last_offset: base_offset.plus(bytes.get_i32()), position: bytes.get_u32().into() }
    }
}

/// A time index entry: the batch that ends with `last_offset` has the maximum timestamp
/// `timestamp_ms`, and every earlier batch has a lower timestamp.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimeEntry {
    pub(crate) timestamp_ms: i64,
    pub(crate) last_offset: Offset,
}

impl IndexEntry for TimeEntry {
    const SIZE_BYTES: usize = 12;
    const FILE_KIND: SegmentFileKind = SegmentFileKind::TimeIndex;

    fn encode(self, base_offset: Offset, output: &mut Vec<u8>) {
        output.put_i64(self.timestamp_ms);
        output.put_i32((self.last_offset.0 - base_offset.0) as i32);
    }

    fn decode(base_offset: Offset, mut bytes: &[u8]) -> Self {
        Self { timestamp_ms: bytes.get_i64(), last_offset: base_offset.plus(bytes.get_i32()) }
    }
}

/// The offset index or the time index of one segment.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(bound = "")]
pub(crate) struct SparseIndex<E> {
    entry_count: u32,
    /// The encoded entries that have not been written to the index file.
    #[serde(skip)]
    unwritten_bytes: Vec<u8>,
    /// Whether the index file has yet to be created, or has entries that have not been synced.
    #[serde(skip)]
    is_dirty: bool,
    #[serde(skip)]
    entry_type: PhantomData<E>,
}

impl<E> Default for SparseIndex<E> {
    fn default() -> Self {
        Self {
            entry_count: 0,
            unwritten_bytes: Vec::new(),
            is_dirty: true,
            entry_type: PhantomData,
        }
    }
}

/// A write of `bytes` at `position` in the index file identified by `base_offset` and `file_kind`.
#[derive(Clone)]
pub(crate) struct IndexWrite {
    pub(crate) base_offset: Offset,
    pub(crate) file_kind: SegmentFileKind,
    pub(crate) position: u64,
    pub(crate) bytes: Bytes,
}

impl IndexWrite {
    /// Returns the size of the index file after the write.
    pub(crate) fn get_end_position(&self) -> u64 {
        self.position + self.bytes.len() as u64
    }
}

impl<E: IndexEntry> SparseIndex<E> {
    pub(super) fn push(&mut self, base_offset: Offset, entry: E) {
        entry.encode(base_offset, &mut self.unwritten_bytes);
        self.entry_count += 1;
        self.is_dirty = true;
    }

    /// Returns the size of the index, including its unwritten entries.
    pub(crate) fn get_size_bytes(&self) -> u64 {
        u64::from(self.entry_count) * E::SIZE_BYTES as u64
    }

    /// Returns the number of bytes that have been written to the index file.
    pub(crate) fn get_written_bytes(&self) -> u64 {
        self.get_size_bytes() - self.unwritten_bytes.len() as u64
    }

    pub(crate) fn count_unwritten_entries(&self) -> usize {
        self.unwritten_bytes.len() / E::SIZE_BYTES
    }

    pub(crate) fn build_write(&self, base_offset: Offset) -> IndexWrite {
        let bytes = Bytes::copy_from_slice(&self.unwritten_bytes);
        IndexWrite {
            base_offset,
            file_kind: E::FILE_KIND,
            position: self.get_written_bytes(),
            bytes,
        }
    }

    /// Returns the write of `unwritten_bytes`, or `None` if there are none. If `is_for_checkpoint` and
    /// `is_dirty` are true, returns a write even if it is empty.
    pub(super) fn build_write_if_dirty(
        &self,
        base_offset: Offset,
        is_for_checkpoint: bool,
    ) -> Option<IndexWrite> {
        (!self.unwritten_bytes.is_empty() || (is_for_checkpoint && self.is_dirty))
            .then(|| self.build_write(base_offset))
    }

    /// Records that the index file has `size_bytes` bytes, and removes the written entries from
    /// `unwritten_bytes`.
    pub(crate) fn mark_entries_written(&mut self, size_bytes: u64, is_synced: bool) {
        self.unwritten_bytes = self
            .unwritten_bytes
            .split_off(size_bytes.saturating_sub(self.get_written_bytes()) as usize);
        self.is_dirty &= !(is_synced && self.unwritten_bytes.is_empty());
    }

    /// Returns the last index entry whose key is at most `target_key`. Returns `EntryNotInMemory` if
    /// `unwritten_bytes` has no such entry and the index file is not empty.
    pub(crate) fn search_memory(
        &self,
        base_offset: Offset,
        get_key: impl Fn(E) -> i64,
        target_key: i64,
    ) -> Result<Option<E>, EntryNotInMemory> {
        match find_floor_entry(&self.unwritten_bytes, base_offset, &get_key, target_key) {
            None if self.get_written_bytes() > 0 => Err(EntryNotInMemory),
            floor_entry => Ok(floor_entry.map(|(_, entry)| entry)),
        }
    }

    /// Returns the last entry in `file` for which `get_key` is at most `target_key`. `key_range` is
    /// an estimate of the lowest and the highest key.
    pub(crate) async fn search_file(
        &self,
        disk: &Disk,
        file: &File,
        base_offset: Offset,
        get_key: impl Fn(E) -> i64,
        target_key: i64,
        key_range: RangeInclusive<i64>,
    ) -> io::Result<Option<E>> {
        let (mut low_key, mut high_key) = key_range.into_inner();
        let mut low_index = 0;
        let mut high_index = self.get_written_bytes() / E::SIZE_BYTES as u64;
        let mut floor_entry = None;
        let mut should_interpolate = true;
        while low_index < high_index {
            // Keys grow almost linearly, so interpolation search usually finds the page of
            // `target_key`. Alternating with binary search keeps the worst case logarithmic.
            let key_distance = target_key as f64 - low_key as f64;
            let key_range_width = high_key as f64 - low_key as f64;
            let probe_fraction = if should_interpolate {
                (key_distance / key_range_width.max(1.0)).clamp(0.0, 1.0)
            } else {
                0.5
            };
            let probe_index = low_index + ((high_index - low_index) as f64 * probe_fraction) as u64;
            let first_index = probe_index.saturating_sub(PAGE_ENTRY_COUNT / 2).max(low_index);
            let entry_count = PAGE_ENTRY_COUNT.min(high_index - first_index) as usize;
            let page = disk
                .read(file, first_index * E::SIZE_BYTES as u64, entry_count * E::SIZE_BYTES)
                .await?;
            if page.len() < entry_count * E::SIZE_BYTES {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            match find_floor_entry(&page, base_offset, &get_key, target_key) {
                None => {
                    high_index = first_index;
                    high_key = get_key(E::decode(base_offset, &page));
                }
                Some((index, entry)) if index + 1 < entry_count => return Ok(Some(entry)),
                Some((_, entry)) => {
                    low_index = first_index + entry_count as u64;
                    low_key = get_key(entry);
                    floor_entry = Some(entry);
                }
            }
            should_interpolate = !should_interpolate;
        }
        Ok(floor_entry)
    }
}

/// The error of `SparseIndex::search_memory` when the index file must be searched.
pub(crate) struct EntryNotInMemory;

/// Returns the last entry in `entry_bytes` for which `get_key` is at most `target_key`, and the
/// entry's index.
fn find_floor_entry<E: IndexEntry>(
    entry_bytes: &[u8],
    base_offset: Offset,
    get_key: impl Fn(E) -> i64,
    target_key: i64,
) -> Option<(usize, E)> {
    let entries =
        entry_bytes.chunks_exact(E::SIZE_BYTES).map(|bytes| E::decode(base_offset, bytes));
    entries.enumerate().rfind(|(_, entry)| get_key(*entry) <= target_key)
}
