//! The file in which a standalone broker stores its users, ACLs and quotas.

use std::io;
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use uringlog_io::{Disk, OpenMode};

use crate::envelope::{self, FileError, StoredFile};
use crate::layout;

/// The contents of the access file. The broker defines `T`.
#[derive(Serialize, Deserialize)]
pub struct AccessFile<T>(pub T);

impl<T: Serialize + DeserializeOwned> StoredFile for AccessFile<T> {
    const MAGIC: [u8; 4] = *b"ULAC";
}

/// Verifies the magic and checksum of the access file in `data_directory`. The payload is not
/// decoded, because the broker defines its type.
pub(crate) async fn verify_access_file(
    disk: &Disk,
    data_directory: &Path,
) -> Result<(), FileError> {
    envelope::verify_envelope(
        disk,
        &data_directory.join(layout::ACCESS_FILE),
        AccessFile::<()>::MAGIC,
    )
    .await
}

impl<T: Serialize + DeserializeOwned + Default> AccessFile<T> {
    /// Reads the access file in `data_directory`. Returns `T::default()` if the file does not
    /// exist.
    pub async fn read(disk: &Disk, data_directory: &Path) -> Result<T, FileError> {
        Ok(envelope::read(disk, &data_directory.join(layout::ACCESS_FILE))
            .await?
            .map_or_else(T::default, |Self(contents)| contents))
    }

    /// Durably replaces the access file in `data_directory`, with mode 0600.
    pub async fn store(&self, disk: &Disk, data_directory: &Path) -> io::Result<()> {
        envelope::replace_file_with_mode(
            disk,
            &data_directory.join(layout::ACCESS_FILE),
            envelope::encode(self),
            OpenMode::OverwritePrivate,
        )
        .await
    }
}
