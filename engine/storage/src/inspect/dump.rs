//! Reads the batches of a segment or a partition for the `dump` command.

use std::io;
use std::path::{Path, PathBuf};

use uringlog_io::{Disk, Io, OpenMode, block_on};

use crate::batch::BatchHeader;
use crate::ids::Offset;
use crate::layout;
use crate::layout::SegmentFileKind;
use crate::log::scan::{BatchScanner, SEQUENTIAL_READ_BYTES, ScanError};
use crate::recovery::scan;

/// A batch and its location on disk.
pub struct StoredBatch<'a> {
    /// The path of the segment file that contains the batch.
    pub path: &'a Path,
    /// The batch's byte position in the segment.
    pub position: u64,
    /// The batch header.
    pub header: BatchHeader,
    /// The complete batch, or `None` if its checksum is invalid.
    pub bytes: Option<&'a [u8]>,
}

/// The reason why a dump ended early.
#[derive(Debug, thiserror::Error)]
pub enum DumpError {
    /// The path is neither a segment file nor a partition directory.
    #[error("{} is neither a segment (a .log file) nor a partition's directory", .0.display())]
    NotALog(PathBuf),
    /// A corrupt header prevents locating the next batch.
    #[error("{}: {reason} at byte {position}", .path.display())]
    Corruption {
        /// The path of the corrupt segment file.
        path: PathBuf,
        /// The byte position of the corrupt batch.
        position: u64,
        /// A description of the corruption.
        reason: &'static str,
    },
    /// A file read failed, or the `visit_batch` callback returned an error.
    #[error(transparent)]
    Io(#[from] io::Error),
}

/// Calls `visit_batch` for each batch at `path` that contains `start_offset` or a later offset. Takes no
/// lock and modifies no file.
pub fn dump_batches(
    io: &mut Io,
    path: &Path,
    start_offset: Offset,
    mut visit_batch: impl FnMut(StoredBatch<'_>) -> io::Result<()>,
) -> Result<(), DumpError> {
    block_on(io, async |disk| {
        let mut segments = list_segments(disk, path).await?;
        segments.drain(
            ..segments
                .partition_point(|(base_offset, _)| *base_offset <= start_offset)
                .saturating_sub(1),
        );
        for (base_offset, path) in segments {
            match dump_segment(disk, &path, base_offset, start_offset, &mut visit_batch).await {
                Err(ScanError::Io(error)) => return Err(error.into()),
                Err(ScanError::Corruption { position, reason }) => {
                    return Err(DumpError::Corruption { path, position, reason });
                }
                Ok(()) => {}
            }
        }
        Ok(())
    })?
}

async fn list_segments(disk: &Disk, path: &Path) -> Result<Vec<(Offset, PathBuf)>, DumpError> {
    let base_offsets = match scan::read_segment_sizes(disk, path).await {
        Err(error) if error.kind() == io::ErrorKind::NotADirectory => {
            let is_segment_file =
                path.extension().is_some_and(|extension| extension == "log" || extension == "cut");
            return if is_segment_file {
                Ok(vec![(Offset(0), path.into())])
            } else {
                Err(DumpError::NotALog(path.into()))
            };
        }
        sizes => sizes?.into_keys(),
    };
    if base_offsets.len() == 0
        && disk.get_file_size(&path.join(layout::CHECKPOINT_FILE)).await?.is_none()
    {
        return Err(DumpError::NotALog(path.into()));
    }
    Ok(base_offsets
        .map(|base_offset| (base_offset, SegmentFileKind::Log.build_path(path, base_offset)))
        .collect())
}

async fn dump_segment(
    disk: &Disk,
    path: &Path,
    base_offset: Offset,
    start_offset: Offset,
    visit_batch: &mut impl FnMut(StoredBatch<'_>) -> io::Result<()>,
) -> Result<(), ScanError> {
    let file = disk.open(path, OpenMode::Read).await?;
    let file_size = disk.get_file_size(path).await?.unwrap_or(0);
    let mut scanner = BatchScanner::new(disk, file, base_offset, file_size, SEQUENTIAL_READ_BYTES);
    while let Some(header) = scanner.read_header().await? {
        if header.end_offset() > start_offset {
            let bytes = match scanner.read_batch(&header).await {
                Err(ScanError::Corruption { .. }) => None,
                bytes => Some(bytes?),
            };
            visit_batch(StoredBatch {
                path,
                position: scanner.position,
                header,
                bytes: bytes.as_deref(),
            })?;
        }
        scanner.skip_batch(&header);
    }
    Ok(())
}
