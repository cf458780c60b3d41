//! Atomically replaces and removes segments, together with the checkpoint.
//!
//! New files are created with the suffix `.swap`, and synced. Storing the [`SegmentSwap`] file
//! commits the swap. The renames and unlinks that follow are idempotent, and recovery repeats them
//! if the [`SegmentSwap`] file exists.

use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::{Deserialize, Serialize};
use uringlog_io::{ChunkList, Disk, File, OpenMode};

use super::scan::SEQUENTIAL_READ_BYTES;
use super::{LogState, Segment};
use crate::batch::BatchHeader;
use crate::envelope::{self, FileError, StoredFile};
use crate::ids::Offset;
use crate::layout::{self, SegmentFileKind};

const SWAP_EXTENSION: &str = ".swap";

/// Returns `path` with `SWAP_EXTENSION` appended.
fn to_swap_path(path: PathBuf) -> PathBuf {
    let mut path = path.into_os_string();
    path.push(SWAP_EXTENSION);
    path.into()
}

/// Yields the files that a swap of the segment at `base_offset` replaces.
fn iter_target_paths(directory: &Path, base_offset: Offset) -> impl Iterator<Item = PathBuf> {
    SegmentFileKind::ALL
        .map(|file_kind| file_kind.build_path(directory, base_offset))
        .into_iter()
        .chain([directory.join(layout::CHECKPOINT_FILE)])
}

async fn recreate_file(disk: &Disk, path: &Path) -> io::Result<File> {
    // Always use a new file, because a file whose sync has failed must not be synced again.
    disk.remove_file(path).await?;
    disk.open(path, OpenMode::Overwrite).await
}

/// A writer of the `.swap` files that will replace the segment at `segment.base_offset`.
pub(crate) struct SegmentWriter<'a> {
    disk: &'a Disk,
    directory: &'a Path,
    file: File,
    pub(crate) segment: Segment,
    unwritten_chunks: ChunkList,
}

impl<'a> SegmentWriter<'a> {
    pub(crate) async fn new(
        disk: &'a Disk,
        directory: &'a Path,
        old_segment: &Segment,
    ) -> io::Result<Self> {
        // Make the unlink of an earlier `SegmentSwap` file durable. If it reappeared after a crash,
        // recovery would install the incomplete segment file that is created next.
        disk.sync_directory(directory).await?;
        let file = recreate_file(
            disk,
            &to_swap_path(SegmentFileKind::Log.build_path(directory, old_segment.base_offset)),
        )
        .await?;
        let segment = Segment::new(old_segment.base_offset, old_segment.index_interval_bytes);
        Ok(Self { disk, directory, file, segment, unwritten_chunks: ChunkList::default() })
    }

    /// Appends the complete `batch`. `append_time_ms` is used as the time of its original append.
    pub(crate) async fn push(&mut self, batch: Bytes, append_time_ms: i64) -> io::Result<()> {
        let header = BatchHeader::parse(&batch).expect("a batch starts with a complete header");
        self.segment.apply_batch(&header, append_time_ms);
        self.unwritten_chunks.push(batch);
        if self.unwritten_chunks.len() >= SEQUENTIAL_READ_BYTES {
            self.write_buffered_chunks().await?;
        }
        Ok(())
    }

    async fn write_buffered_chunks(&mut self) -> io::Result<()> {
        let position = self.segment.size_bytes - self.unwritten_chunks.len() as u64;
        let length = self.unwritten_chunks.len() as u32;
        let chunks = std::mem::take(&mut self.unwritten_chunks).freeze();
        self.disk.write_chunks(&self.file, position, chunks).await?;
        // A sync of a whole dirty segment would delay the journal's commits. That sync reports any
        // writeback error.
        let _ = self.disk.start_writeback(&self.file, position, length).await;
        Ok(())
    }

    /// Writes and syncs the segment and its indexes. Their directory entries are not yet durable.
    pub(crate) async fn finish_segment(mut self) -> io::Result<Segment> {
        self.write_buffered_chunks().await?;
        self.disk.sync(&self.file).await?;
        let Segment { base_offset, offset_index, time_index, .. } = &mut self.segment;
        for index_write in
            [offset_index.build_write(*base_offset), time_index.build_write(*base_offset)]
        {
            let file = recreate_file(
                self.disk,
                &to_swap_path(index_write.file_kind.build_path(self.directory, *base_offset)),
            )
            .await?;
            self.disk.write(&file, 0, index_write.bytes).await?;
            self.disk.sync(&file).await?;
        }
        offset_index.mark_entries_written(offset_index.get_size_bytes(), true);
        time_index.mark_entries_written(time_index.get_size_bytes(), true);
        Ok(self.segment)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct SegmentSwap {
    /// The base offset of the segment that a [`SegmentWriter`] has rewritten.
    pub(crate) replaced_base_offset: Offset,
    pub(crate) removed_base_offsets: Vec<Offset>,
}

impl StoredFile for SegmentSwap {
    const MAGIC: [u8; 4] = *b"ULSW";
}

/// The error of `SegmentSwap::commit`.
pub(crate) enum SwapError {
    /// The swap failed before its commit point. The log is unchanged, and the `.swap` files are
    /// deleted.
    NotStarted(io::Error),
    /// The swap failed at or after its commit point. Only recovery can determine whether the swap
    /// is committed.
    Indeterminate(io::Error),
}

impl SegmentSwap {
    /// Installs the new segment's `.swap` files in `directory`, with `log` as the checkpoint. Every
    /// step that needs disk space or a file descriptor precedes the commit point.
    pub(crate) async fn commit(
        &self,
        disk: &Disk,
        directory: &Path,
        log: &LogState,
    ) -> Result<(), SwapError> {
        let swap_record_path = directory.join(layout::SWAP_RECORD_FILE);
        let prepare_job = async {
            for (path, bytes) in [
                (directory.join(layout::CHECKPOINT_FILE), envelope::encode(log)),
                (swap_record_path.clone(), envelope::encode(self)),
            ] {
                let file = recreate_file(disk, &to_swap_path(path)).await?;
                disk.write(&file, 0, bytes).await?;
                disk.sync(&file).await?;
            }
            let directory_file = disk.open(directory, OpenMode::Read).await?;
            disk.sync_open_directory(&directory_file).await.map(|()| directory_file)
        };
        let directory_file = match prepare_job.await {
            Ok(directory_file) => directory_file,
            Err(error) => {
                Self::abort_swap(disk, directory, self.replaced_base_offset).await;
                return Err(SwapError::NotStarted(error));
            }
        };
        disk.rename(&to_swap_path(swap_record_path.clone()), &swap_record_path)
            .await
            .map_err(SwapError::Indeterminate)?;
        self.apply_file_changes(disk, directory, &directory_file)
            .await
            .map_err(SwapError::Indeterminate)
    }

    async fn apply_file_changes(
        &self,
        disk: &Disk,
        directory: &Path,
        directory_file: &File,
    ) -> io::Result<()> {
        disk.sync_open_directory(directory_file).await?;
        for path in self.removed_base_offsets.iter().flat_map(|base_offset| {
            SegmentFileKind::ALL.map(|file_kind| file_kind.build_path(directory, *base_offset))
        }) {
            disk.remove_file(&path).await?;
        }
        for path in iter_target_paths(directory, self.replaced_base_offset) {
            if disk.get_file_size(&to_swap_path(path.clone())).await?.is_some() {
                disk.rename(&to_swap_path(path.clone()), &path).await?;
            }
        }
        disk.sync_open_directory(directory_file).await?;
        disk.remove_file(&directory.join(layout::SWAP_RECORD_FILE)).await?;
        disk.sync_open_directory(directory_file).await
    }

    /// Completes the swap in `directory` that was committed before a crash, if its `SegmentSwap`
    /// file exists.
    pub(crate) async fn complete_pending_swap(
        disk: &Disk,
        directory: &Path,
    ) -> Result<(), FileError> {
        if let Some(swap) =
            envelope::read::<Self>(disk, &directory.join(layout::SWAP_RECORD_FILE)).await?
        {
            swap.apply_file_changes(disk, directory, &disk.open(directory, OpenMode::Read).await?)
                .await?;
        }
        Ok(())
    }

    /// Deletes each file in `file_names` that belongs to an uncommitted swap.
    pub(crate) async fn remove_uncommitted_files(
        disk: &Disk,
        directory: &Path,
        file_names: &[String],
    ) -> io::Result<()> {
        for file_name in file_names.iter().filter(|file_name| file_name.ends_with(SWAP_EXTENSION)) {
            disk.remove_file(&directory.join(file_name)).await?;
        }
        Ok(())
    }

    /// Deletes the `.swap` files of the segment at `base_offset`. Errors are ignored, because
    /// recovery repeats the deletion.
    pub(crate) async fn abort_swap(disk: &Disk, directory: &Path, base_offset: Offset) {
        for path in iter_target_paths(directory, base_offset)
            .chain([directory.join(layout::SWAP_RECORD_FILE)])
        {
            let _ = disk.remove_file(&to_swap_path(path)).await;
        }
    }
}
