//! The file operations on a partition's directory, other than appends and syncs.

use std::io;
use std::path::Path;

use bytes::Bytes;
use uringlog_io::{Disk, OpenMode};

use super::index::IndexWrite;
use super::log_start::store_checkpoint_with_log_start;
use super::scan::{BatchScanner, SEQUENTIAL_READ_BYTES, ScanError};
use super::{LogState, Segment, boot_marker};
use crate::envelope;
use crate::ids::Offset;
use crate::layout::{self, SegmentFileKind};

/// Creates the partition directory `path` for the empty `log`. The directory's contents are durable
/// on return; the caller must sync the parent directory.
pub(crate) async fn create_partition_directory(
    disk: &Disk,
    path: &Path,
    log: &mut LogState,
) -> io::Result<()> {
    disk.create_directory(path).await?;
    disk.open(&SegmentFileKind::Log.build_path(path, log.start_offset), OpenMode::Create).await?;
    store_checkpoint_with_log_start(
        disk,
        path,
        Offset(0),
        log.start_offset,
        write_checkpoint(disk, path, log),
    )
    .await?;
    boot_marker::create_marker(disk, path, &[]).await;
    Ok(())
}

/// Deletes the partition directory `directory`, if it exists.
pub(crate) async fn remove_partition_directory(disk: &Disk, directory: &Path) -> io::Result<()> {
    if disk.get_file_size(directory).await?.is_some() {
        let (replica_markers, file_names): (Vec<_>, Vec<_>) = disk
            .list_directory(directory)
            .await?
            .into_iter()
            .partition(|file_name| file_name == layout::REPLICA_METADATA_FILE);
        for file_name in file_names {
            disk.remove_file(&directory.join(file_name)).await?;
        }
        // Delete `replica_markers` last, so that a directory that is partially deleted at a crash
        // still has its partition id.
        for file_name in replica_markers {
            disk.sync_directory(directory).await?;
            disk.remove_file(&directory.join(file_name)).await?;
        }
    }
    disk.remove_directory(directory).await
}

/// Unlinks the segments at `base_offsets`, which the stored checkpoint must no longer list. Errors
/// are only logged, because recovery repeats the deletion.
pub(crate) async fn remove_segments(disk: &Disk, directory: &Path, base_offsets: &[Offset]) {
    for path in base_offsets.iter().flat_map(|base_offset| {
        SegmentFileKind::ALL.map(|file_kind| file_kind.build_path(directory, *base_offset))
    }) {
        if let Err(error) = disk.remove_file(&path).await {
            tracing::warn!("cannot delete the expired segment file {}: {error}", path.display());
        }
    }
}

/// Stores the checkpoint of `log`, which must be fully synced and not modified concurrently.
pub(crate) async fn write_checkpoint(
    disk: &Disk,
    directory: &Path,
    log: &mut LogState,
) -> io::Result<()> {
    let index_writes = log.build_index_writes(true);
    write_indexes_and_checkpoint(disk, directory, &index_writes, Some(envelope::encode(log)))
        .await?;
    log.mark_indexes_written(&index_writes, true);
    Ok(())
}

pub(crate) async fn load_checkpoint(disk: &Disk, directory: &Path) -> io::Result<LogState> {
    let read_result =
        envelope::read::<LogState>(disk, &directory.join(layout::CHECKPOINT_FILE)).await;
    Ok(read_result
        .map_err(io::Error::other)?
        .filter(LogState::is_valid)
        .ok_or(io::ErrorKind::NotFound)?)
}

/// Rewrites the stored checkpoint with `start_offset`, and deletes each of
/// `segments_pending_delete` that it no longer lists.
pub(crate) async fn advance_checkpoint_start(
    disk: &Disk,
    directory: &Path,
    start_offset: Offset,
    segments_pending_delete: &[Offset],
) -> io::Result<LogState> {
    let mut log = load_checkpoint(disk, directory).await?;
    let old_start_offset = log.start_offset;
    log.advance_start_offset(start_offset.max(old_start_offset));
    let store_checkpoint =
        write_indexes_and_checkpoint(disk, directory, &[], Some(envelope::encode(&log)));
    store_checkpoint_with_log_start(
        disk,
        directory,
        old_start_offset,
        log.start_offset,
        store_checkpoint,
    )
    .await?;
    remove_segments(
        disk,
        directory,
        &segments_pending_delete[..segments_pending_delete
            .partition_point(|base_offset| *base_offset < log.segments[0].base_offset)],
    )
    .await;
    Ok(log)
}

/// Performs `index_writes`. If `checkpoint` is `Some`, also syncs the index files and then stores
/// `checkpoint`, which depends on them.
pub(crate) async fn write_indexes_and_checkpoint(
    disk: &Disk,
    directory: &Path,
    index_writes: &[IndexWrite],
    checkpoint: Option<Bytes>,
) -> io::Result<()> {
    write_indexes(disk, directory, index_writes, checkpoint.is_some()).await?;
    match checkpoint {
        Some(checkpoint_bytes) => {
            envelope::replace_file(disk, &directory.join(layout::CHECKPOINT_FILE), checkpoint_bytes)
                .await
        }
        None => Ok(()),
    }
}

async fn write_indexes(
    disk: &Disk,
    directory: &Path,
    index_writes: &[IndexWrite],
    should_sync: bool,
) -> io::Result<()> {
    for index_write in index_writes {
        let file = disk
            .open(
                &index_write.file_kind.build_path(directory, index_write.base_offset),
                OpenMode::Create,
            )
            .await?;
        disk.write(&file, index_write.position, index_write.bytes.clone()).await?;
        if should_sync && index_write.get_end_position() > 0 {
            disk.sync(&file).await?;
        }
    }
    // A checkpoint must not depend on an index file whose directory entry is not durable.
    if index_writes.iter().any(|write| write.position == 0 && write.get_end_position() > 0) {
        disk.sync_directory(directory).await?;
    }
    Ok(())
}

/// Computes the offset and time indexes of the first `size_bytes` bytes of `segment`, each
/// truncated to the `get_written_bytes()` of the existing index.
pub(crate) async fn compute_indexes(
    disk: &Disk,
    directory: &Path,
    segment: &Segment,
    size_bytes: u64,
) -> Result<[IndexWrite; 2], ScanError> {
    let base_offset = segment.base_offset;
    let file =
        disk.open(&SegmentFileKind::Log.build_path(directory, base_offset), OpenMode::Read).await?;
    let mut scanner = BatchScanner::new(disk, file, base_offset, size_bytes, SEQUENTIAL_READ_BYTES);
    let mut rebuilt_segment = Segment::new(base_offset, segment.index_interval_bytes);
    while let Some(header) = scanner.read_header().await? {
        rebuilt_segment.apply_batch(&header, 0);
        scanner.skip_batch(&header);
    }
    if size_bytes == segment.size_bytes {
        rebuilt_segment.seal_time_index();
    }
    let mut offset_index_write = rebuilt_segment.offset_index.build_write(base_offset);
    let mut time_index_write = rebuilt_segment.time_index.build_write(base_offset);
    offset_index_write.bytes.truncate(segment.offset_index.get_written_bytes() as usize);
    time_index_write.bytes.truncate(segment.time_index.get_written_bytes() as usize);
    Ok([offset_index_write, time_index_write])
}

/// Rewrites the indexes of `segment` from the first `size_bytes` bytes of its log file.
pub(crate) async fn rebuild_indexes(
    disk: &Disk,
    directory: &Path,
    segment: &Segment,
    size_bytes: u64,
) -> Result<(), ScanError> {
    let index_writes = compute_indexes(disk, directory, segment, size_bytes).await?;
    write_indexes(disk, directory, &index_writes, true).await?;
    let path = SegmentFileKind::Log.build_path(directory, segment.base_offset);
    tracing::info!("rebuilt the indexes of {}", path.display());
    Ok(())
}
