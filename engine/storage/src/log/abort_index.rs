//! The index of a partition's aborted transactions, ordered by marker offset.
//!
//! `unpaged_entries`, which have the highest offsets, are in memory and in the checkpoint. Earlier
//! entries are in *pages*, each a separate file that is read on demand. A missing or corrupt page
//! is rebuilt from the log. The order and types of the serialized fields are part of the on-disk
//! format.

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use uringlog_io::Disk;

use super::scan::SegmentError;
use super::{LogState, transactions};
use crate::envelope::{self, FileError, StoredFile};
use crate::ids::{Offset, PartitionId};
use crate::layout;
use crate::request::AbortedTransaction;

/// The contents of a page file.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct AbortPage {
    partition_id: PartitionId,
    summary: PageSummary,
    entries: Vec<AbortedTransaction>,
}

impl StoredFile for AbortPage {
    const MAGIC: [u8; 4] = *b"ULAB";
}

/// The offsets of a page's first and last markers, and the first offset of its earliest
/// transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct PageSummary {
    first_marker_offset: Offset,
    last_marker_offset: Offset,
    first_offset: Offset,
}

impl PageSummary {
    fn overlaps(&self, offsets: &Range<Offset>) -> bool {
        self.last_marker_offset >= offsets.start && self.first_offset < offsets.end
    }

    fn get_path(&self, directory: &Path) -> PathBuf {
        directory.join(format!("{}{:020}", layout::ABORTS_PREFIX, self.first_marker_offset.0))
    }

    async fn read_page(
        self,
        disk: &Disk,
        directory: &Path,
        partition_id: PartitionId,
    ) -> io::Result<Option<AbortPage>> {
        match envelope::read::<AbortPage>(disk, &self.get_path(directory)).await {
            Err(FileError::Io(error)) => Err(error),
            read_result => Ok(read_result
                .ok()
                .flatten()
                .filter(|page| (page.partition_id, page.summary) == (partition_id, self))),
        }
    }
}

fn filter_overlapping_entries(
    entries: &[AbortedTransaction],
    offsets: Range<Offset>,
) -> impl Iterator<Item = AbortedTransaction> {
    let candidate_entries =
        &entries[entries.partition_point(|entry| entry.last_offset < offsets.start)..];
    candidate_entries.iter().copied().filter(move |entry| entry.first_offset < offsets.end)
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct AbortIndex {
    pages: Vec<PageSummary>,
    unpaged_entries: Vec<AbortedTransaction>,
    /// The offset below which retention or compaction has removed every aborted record.
    purged_offset: Offset,
    /// The pages whose files the next checkpoint must write.
    #[serde(skip)]
    unwritten_pages: Vec<Arc<AbortPage>>,
    /// Whether page files that `pages` no longer lists may still exist.
    #[serde(skip)]
    has_stale_files: bool,
}

impl AbortIndex {
    pub(super) fn push(&mut self, entry: AbortedTransaction) {
        self.unpaged_entries.push(entry);
    }

    /// Removes the entries whose markers are before `offset`. An entry must not outlive its marker,
    /// or a reader would apply it to the producer's next transaction.
    pub(super) fn remove_entries_before(&mut self, offset: Offset) {
        self.purged_offset = self.purged_offset.max(offset);
        let removed_page_count =
            self.pages.partition_point(|page| page.last_marker_offset < offset);
        self.has_stale_files |= removed_page_count > 0;
        self.pages.drain(..removed_page_count);
        self.unpaged_entries
            .drain(..self.unpaged_entries.partition_point(|entry| entry.last_offset < offset));
    }

    /// Removes the entries whose markers are at or after `end_offset`. `retained_entries` is the
    /// result of an [`AbortSearch`] that starts at [`Self::get_retained_pages_end`].
    pub(crate) fn truncate(
        &mut self,
        end_offset: Offset,
        mut retained_entries: Vec<AbortedTransaction>,
    ) {
        retained_entries.retain(|entry| entry.last_offset < end_offset);
        self.pages.retain(|page| page.last_marker_offset < end_offset);
        self.unpaged_entries = retained_entries;
        self.purged_offset = self.purged_offset.min(end_offset);
        self.unwritten_pages = Vec::new();
        self.has_stale_files = true;
    }

    /// Returns the offset after the last page that a truncation to `end_offset` leaves intact.
    pub(crate) fn get_retained_pages_end(&self, end_offset: Offset) -> Offset {
        let last_page = self.pages.iter().rfind(|page| page.last_marker_offset < end_offset);
        last_page.map_or(Offset(0), |page| page.last_marker_offset.plus(1))
    }

    fn clamp_to_purged_offset(&self, offsets: Range<Offset>) -> Range<Offset> {
        offsets.start.max(self.purged_offset)..offsets.end
    }

    /// Returns the aborted transactions that overlap `offsets`, or `None` if a page overlaps
    /// `offsets`, which requires an [`AbortSearch`].
    pub(crate) fn find_entries_in_memory(
        &self,
        offsets: Range<Offset>,
    ) -> Option<Vec<AbortedTransaction>> {
        let offsets = self.clamp_to_purged_offset(offsets);
        let candidate_pages = &self.pages
            [self.pages.partition_point(|page| page.last_marker_offset < offsets.start)..];
        (!candidate_pages.iter().any(|page| page.overlaps(&offsets)))
            .then(|| filter_overlapping_entries(&self.unpaged_entries, offsets).collect())
    }

    /// Returns whether a checkpoint must write pages: `unwritten_pages` is not empty, or more than
    /// `4 * page_entry_count` of `unpaged_entries` are below `stable_offset`.
    pub(crate) fn needs_flush(&self, page_entry_count: usize, stable_offset: Offset) -> bool {
        !self.unwritten_pages.is_empty()
            || self
                .unpaged_entries
                .get(4 * page_entry_count)
                .is_some_and(|entry| entry.last_offset < stable_offset)
    }

    /// Moves the `unpaged_entries` below `stable_offset` into full pages, and keeps at least the
    /// last `page_entry_count` entries in memory. Returns the file operations for the checkpoint
    /// that is being captured.
    pub(crate) fn prepare_page_flush(
        &mut self,
        partition_id: PartitionId,
        stable_offset: Offset,
        page_entry_count: usize,
    ) -> PageFlush {
        let stable_entry_count =
            self.unpaged_entries.partition_point(|entry| entry.last_offset < stable_offset);
        let paged_entry_count = stable_entry_count.saturating_sub(page_entry_count)
            / page_entry_count
            * page_entry_count;
        for entries in self.unpaged_entries[..paged_entry_count].chunks(page_entry_count) {
            let first_offset =
                entries.iter().map(|entry| entry.first_offset).fold(stable_offset, Offset::min);
            let summary = PageSummary {
                first_marker_offset: entries[0].last_offset,
                last_marker_offset: entries[page_entry_count - 1].last_offset,
                first_offset,
            };
            self.pages.push(summary);
            self.unwritten_pages.push(Arc::new(AbortPage {
                partition_id,
                summary,
                entries: entries.into(),
            }));
        }
        self.unpaged_entries.drain(..paged_entry_count);
        self.unwritten_pages.retain(|page| self.pages.contains(&page.summary));
        PageFlush {
            pages: self.unwritten_pages.clone(),
            retained_pages: std::mem::take(&mut self.has_stale_files).then(|| self.pages.clone()),
        }
    }

    pub(crate) fn mark_pages_flushed(&mut self, page_flush: &PageFlush) {
        self.unwritten_pages.retain(|page| {
            !page_flush.pages.iter().any(|flushed_page| Arc::ptr_eq(flushed_page, page))
        });
    }

    /// Adds `rebuilt_pages` to `unwritten_pages`, so that the next checkpoint stores them.
    pub(crate) fn add_rebuilt_pages(&mut self, rebuilt_pages: Vec<Arc<AbortPage>>) {
        for page in rebuilt_pages {
            if !self
                .unwritten_pages
                .iter()
                .any(|unwritten_page| unwritten_page.summary == page.summary)
            {
                self.unwritten_pages.push(page);
            }
        }
    }

    /// Deletes each page file in `file_names` that the index does not list.
    pub(crate) async fn remove_stale_pages(
        &self,
        disk: &Disk,
        directory: &Path,
        file_names: &[String],
    ) -> io::Result<()> {
        remove_stale_pages(disk, directory, file_names, &self.pages).await
    }

    /// Returns the paths of the page files that are missing or corrupt.
    pub(crate) async fn list_unreadable_pages(
        &self,
        disk: &Disk,
        directory: &Path,
        partition_id: PartitionId,
    ) -> io::Result<Vec<PathBuf>> {
        let mut unreadable_paths = Vec::new();
        for summary in &self.pages {
            if summary.read_page(disk, directory, partition_id).await?.is_none() {
                unreadable_paths.push(summary.get_path(directory));
            }
        }
        Ok(unreadable_paths)
    }
}

async fn remove_stale_pages(
    disk: &Disk,
    directory: &Path,
    file_names: &[String],
    retained_pages: &[PageSummary],
) -> io::Result<()> {
    for file_name in file_names {
        let Some(digits) = file_name.strip_prefix(layout::ABORTS_PREFIX) else { continue };
        let is_retained = |first_marker_offset| {
            retained_pages
                .binary_search_by_key(&Offset(first_marker_offset), |page| page.first_marker_offset)
                .is_ok()
        };
        if !digits.parse().is_ok_and(is_retained) {
            disk.remove_file(&directory.join(file_name)).await?;
        }
    }
    Ok(())
}

/// The new pages of a checkpoint and, if any page was removed, the list of all retained pages.
#[derive(Default)]
pub(crate) struct PageFlush {
    pages: Vec<Arc<AbortPage>>,
    retained_pages: Option<Vec<PageSummary>>,
}

impl PageFlush {
    /// Writes the files of `pages`. Must run before the checkpoint is stored, so that the
    /// checkpoint never lists a page file from before a truncation.
    pub(crate) async fn write_pages(&self, disk: &Disk, directory: &Path) -> io::Result<()> {
        for page in &self.pages {
            envelope::replace_file(
                disk,
                &page.summary.get_path(directory),
                envelope::encode(&**page),
            )
            .await?;
        }
        Ok(())
    }

    /// Deletes the page files that `retained_pages` does not list. Must run after the checkpoint is
    /// stored. Errors are ignored, because recovery repeats the deletion.
    pub(crate) async fn remove_stale_files(&self, disk: &Disk, directory: &Path) {
        if let Some(retained_pages) = &self.retained_pages
            && let Ok(file_names) = disk.list_directory(directory).await
        {
            let _ = remove_stale_pages(disk, directory, &file_names, retained_pages).await;
        }
    }
}

/// A snapshot of part of an [`AbortIndex`]. It borrows nothing from the partition, so a search can
/// run as an asynchronous job.
pub(crate) struct AbortSearch {
    directory: Arc<Path>,
    partition_id: PartitionId,
    abort_index: AbortIndex,
    /// The base offset and size of each segment.
    segment_sizes: Vec<(Offset, u64)>,
    /// The pages that the search has rebuilt from the log.
    pub(crate) rebuilt_pages: Vec<Arc<AbortPage>>,
}

impl AbortSearch {
    /// Creates a search that is valid for any subrange of `offsets`.
    pub(crate) fn new(directory: Arc<Path>, log: &LogState, offsets: Range<Offset>) -> Self {
        let full_index = &log.transactions.abort_index;
        let abort_index = AbortIndex {
            pages: full_index
                .pages
                .iter()
                .copied()
                .filter(|page| page.overlaps(&offsets))
                .collect(),
            unpaged_entries: filter_overlapping_entries(&full_index.unpaged_entries, offsets)
                .collect(),
            unwritten_pages: full_index.unwritten_pages.clone(),
            ..*full_index
        };
        let first_offset = abort_index
            .pages
            .iter()
            .map(|page| page.first_offset.max(abort_index.purged_offset))
            .min();
        let segment_sizes = first_offset
            .map_or(Vec::new(), |first_offset| log.list_segment_sizes_from(first_offset));
        Self {
            directory,
            partition_id: log.id,
            abort_index,
            segment_sizes,
            rebuilt_pages: Vec::new(),
        }
    }

    /// Returns the aborted transactions that overlap `offsets`.
    pub(crate) async fn find_aborted_transactions(
        &mut self,
        disk: &Disk,
        offsets: Range<Offset>,
    ) -> Result<Vec<AbortedTransaction>, SegmentError> {
        let offsets = self.abort_index.clamp_to_purged_offset(offsets);
        let mut transactions = Vec::new();
        for summary in
            self.abort_index.pages.clone().into_iter().filter(|page| page.overlaps(&offsets))
        {
            transactions.extend(filter_overlapping_entries(
                &self.load_page(disk, summary).await?.entries,
                offsets.clone(),
            ));
        }
        transactions.extend(filter_overlapping_entries(&self.abort_index.unpaged_entries, offsets));
        Ok(transactions)
    }

    async fn load_page(
        &mut self,
        disk: &Disk,
        summary: PageSummary,
    ) -> Result<Arc<AbortPage>, SegmentError> {
        let mut cached_pages = self.abort_index.unwritten_pages.iter().chain(&self.rebuilt_pages);
        if let Some(page) = cached_pages.find(|page| page.summary == summary) {
            return Ok(page.clone());
        }
        let first_segment_index = self
            .segment_sizes
            .partition_point(|(base_offset, _)| *base_offset <= summary.first_offset)
            .saturating_sub(1);
        let segment_sizes = &self.segment_sizes[first_segment_index..];
        let PageSummary { first_marker_offset, last_marker_offset, .. } = summary;
        let read_result = summary.read_page(disk, &self.directory, self.partition_id).await;
        if let Some(page) = read_result.map_err(|error| (segment_sizes[0].0, error.into()))? {
            return Ok(Arc::new(page));
        }
        let mut entries = transactions::rebuild_state_from_log(
            disk,
            &self.directory,
            segment_sizes,
            last_marker_offset.plus(1),
        )
        .await?
        .abort_index
        .unpaged_entries;
        entries.retain(|entry| entry.last_offset >= first_marker_offset);
        tracing::info!("rebuilt {}", summary.get_path(&self.directory).display());
        self.rebuilt_pages.push(Arc::new(AbortPage {
            partition_id: self.partition_id,
            summary,
            entries,
        }));
        Ok(self.rebuilt_pages[self.rebuilt_pages.len() - 1].clone())
    }
}

/// Aborted transactions, sorted for lookup by producer id and offset.
#[derive(Default)]
pub(crate) struct AbortList(Vec<AbortedTransaction>);

impl AbortList {
    pub(crate) fn new(mut entries: Vec<AbortedTransaction>) -> Self {
        entries.sort_unstable_by_key(|entry| (entry.producer_id, entry.last_offset));
        Self(entries)
    }

    /// Returns whether the batch with `header` belongs to an aborted transaction in the list.
    pub(crate) fn contains_batch(&self, header: &crate::batch::BatchHeader) -> bool {
        let Some(producer) = header.producer().filter(|_| header.is_transactional()) else {
            return false;
        };
        let search_key = (producer.id, header.base_offset);
        let next_entry = self.0.get(
            self.0.partition_point(|entry| (entry.producer_id, entry.last_offset) < search_key),
        );
        next_entry.is_some_and(|entry| {
            entry.producer_id == producer.id
                && (entry.first_offset..entry.last_offset).contains(&search_key.1)
        })
    }
}
