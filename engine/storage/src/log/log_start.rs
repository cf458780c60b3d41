//! A second copy of a partition's log start offset, for recovery without a readable checkpoint.
//!
//! The offset is in the name of the empty file `start-<offset>`, so the directory sync that commits
//! a checkpoint commits the copy too. If several such files exist, the highest offset is the
//! latest.

use std::io;
use std::path::Path;

use uringlog_io::{Disk, OpenMode};

use crate::ids::{OFFSET_MAX, Offset};
use crate::layout;

fn format_file_name(log_start_offset: Offset) -> String {
    format!("{}{:020}", layout::LOG_START_PREFIX, log_start_offset.0)
}

fn parse_file_name(file_name: &str) -> Option<Offset> {
    let log_start_offset = Offset(file_name.strip_prefix(layout::LOG_START_PREFIX)?.parse().ok()?);
    (log_start_offset.0 <= OFFSET_MAX && format_file_name(log_start_offset) == file_name)
        .then_some(log_start_offset)
}

/// Returns the highest recorded log start offset in `directory`, or 0 if there is none.
pub(crate) async fn read_log_start_offset(disk: &Disk, directory: &Path) -> io::Result<Offset> {
    let file_names = disk.list_directory(directory).await?;
    Ok(file_names
        .iter()
        .filter_map(|file_name| parse_file_name(file_name))
        .fold(Offset(0), Offset::max))
}

/// Creates the file `start-<new_start_offset>`, runs `store_checkpoint`, which must sync
/// `directory`, and then deletes `start-<old_start_offset>`.
pub(crate) async fn store_checkpoint_with_log_start(
    disk: &Disk,
    directory: &Path,
    old_start_offset: Offset,
    new_start_offset: Offset,
    store_checkpoint: impl Future<Output = io::Result<()>>,
) -> io::Result<()> {
    if new_start_offset <= old_start_offset {
        return store_checkpoint.await;
    }
    disk.open(&directory.join(format_file_name(new_start_offset)), OpenMode::Create).await?;
    store_checkpoint.await?;
    // If the unlink fails, `new_start_offset` takes precedence, and the next recovery deletes the
    // file of `old_start_offset`.
    let _ = disk.remove_file(&directory.join(format_file_name(old_start_offset))).await;
    Ok(())
}

/// Makes `log_start_offset` the only recorded offset in `directory`. The caller syncs the directory.
pub(crate) async fn reset_log_start_offset(
    disk: &Disk,
    directory: &Path,
    log_start_offset: Offset,
) -> io::Result<()> {
    let file_names = disk.list_directory(directory).await?;
    if log_start_offset > Offset(0) && !file_names.contains(&format_file_name(log_start_offset)) {
        disk.open(&directory.join(format_file_name(log_start_offset)), OpenMode::Create).await?;
        // The file of `log_start_offset` must be durable before a file with a lower offset is
        // removed.
        disk.sync_directory(directory).await?;
    }
    for file_name in file_names {
        if parse_file_name(&file_name).is_some_and(|offset| offset != log_start_offset) {
            disk.remove_file(&directory.join(file_name)).await?;
        }
    }
    Ok(())
}
