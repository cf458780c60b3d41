//! The ballast file, which reserves 1 MiB of disk space. If another program fills the disk,
//! deleting the ballast file frees space for startup, and for the checkpoints that allow segments
//! to be deleted.

use std::io;
use std::path::Path;

use uringlog_io::{Disk, DiskSpace, File, OpenMode};

use crate::layout;

const BALLAST_BYTES: u64 = 1 << 20;

/// Creates the ballast file in `data_directory_path`, if it is missing and at least `4 * BALLAST_BYTES` are free.
pub(crate) async fn create_file_if_missing(
    disk: &Disk,
    data_directory_path: &Path,
) -> io::Result<()> {
    let ballast_path = data_directory_path.join(layout::BALLAST_FILE);
    let directory = disk.open(data_directory_path, OpenMode::Read).await?;
    if disk.get_file_size(&ballast_path).await? == Some(BALLAST_BYTES)
        || disk.get_disk_space(&directory).await?.free_bytes < 4 * BALLAST_BYTES
    {
        return Ok(());
    }
    // The bytes are random, so that a compressing file system allocates the full size.
    let mut random_bytes = vec![0; BALLAST_BYTES as usize];
    fastrand::Rng::with_seed(0).fill(&mut random_bytes);
    disk.write(&disk.open(&ballast_path, OpenMode::Overwrite).await?, 0, random_bytes.into()).await
}

/// Returns the free and total space of the file system of `data_directory_path`, which is open as `directory`.
/// Deletes the ballast file if less than `BALLAST_BYTES / 4` is free.
pub(crate) async fn check_disk_space(
    disk: &Disk,
    data_directory_path: &Path,
    directory: &File,
) -> io::Result<DiskSpace> {
    let disk_space = disk.get_disk_space(directory).await?;
    let path = data_directory_path.join(layout::BALLAST_FILE);
    if disk_space.free_bytes < BALLAST_BYTES / 4 && disk.get_file_size(&path).await?.is_some() {
        disk.remove_file(&path).await?;
        // Some file systems free the blocks only once the deletion is durable.
        disk.sync_open_directory(directory).await?;
    }
    Ok(disk_space)
}
