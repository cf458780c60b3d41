//! Records whether the bytes above a partition's recovery point can have been torn by a power loss.
//!
//! The empty file `boot-<kernel boot id>` records that all bytes above the recovery point were
//! written under that boot id, and that no sync failed. While the kernel has the same boot id,
//! reads return exactly what was written, synced or not. The file is never synced, because a power
//! loss invalidates it.
//!
//! The empty file `corrupt` is created when corruption is detected. It has the same meaning as the
//! boot marker, but remains valid after a reboot.

use std::io;
use std::path::Path;

use uringlog_io::{Disk, OpenMode};

use crate::layout;

/// Returns the file name of the boot marker, or `None` if the kernel does not expose its boot id.
async fn get_marker_name(disk: &Disk) -> Option<String> {
    Some(format!("{}{}", layout::BOOT_PREFIX, disk.get_boot_id().await.ok()?))
}

/// Returns whether `directory` has the boot marker of the current kernel boot id, or a `corrupt`
/// marker. Either marker means that no write to the partition can have been lost or reordered.
pub(crate) async fn are_writes_intact(disk: &Disk, directory: &Path) -> io::Result<bool> {
    for file_name in
        get_marker_name(disk).await.iter().map(String::as_str).chain([layout::CORRUPTION_MARKER])
    {
        if disk.get_file_size(&directory.join(file_name)).await?.is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Creates the boot marker in `directory`, whose log must have no bytes above its recovery point,
/// and deletes the markers of earlier boots in `file_names`. An error is only logged, because
/// recovery then assumes a power loss.
pub(crate) async fn create_marker(disk: &Disk, directory: &Path, file_names: &[String]) {
    let Some(marker_name) = get_marker_name(disk).await else { return };
    let create_job = async {
        if !file_names.contains(&marker_name) {
            disk.open(&directory.join(&marker_name), OpenMode::Create).await?;
        }
        for file_name in file_names {
            if file_name.starts_with(layout::BOOT_PREFIX) && *file_name != marker_name {
                disk.remove_file(&directory.join(file_name)).await?;
            }
        }
        io::Result::Ok(())
    };
    if let Err(error) = create_job.await {
        tracing::warn!("cannot update the boot marker in {}: {error}", directory.display());
    }
}

/// Deletes the boot marker and the `corrupt` marker in `directory`, after a failed sync or before
/// recovery attempts a sync. The kernel marks the pages of a failed sync clean, and may evict them.
pub(crate) async fn remove_markers(disk: &Disk, directory: &Path) -> io::Result<()> {
    if let Some(marker_name) = get_marker_name(disk).await {
        disk.remove_file(&directory.join(marker_name)).await?;
    }
    disk.remove_file(&directory.join(layout::CORRUPTION_MARKER)).await
}

/// Durably creates the `corrupt` marker in `directory`, so that recovery treats invalid bytes above
/// the recovery point as corruption.
pub(crate) async fn mark_corrupt(disk: &Disk, directory: &Path) -> io::Result<()> {
    disk.open(&directory.join(layout::CORRUPTION_MARKER), OpenMode::Create).await?;
    disk.sync_directory(directory).await
}
