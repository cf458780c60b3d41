//! The framing of every metadata file: magic, format version, payload, checksum. A file is replaced
//! atomically, by a write, a sync, a rename and a directory sync.

use std::io;
use std::path::{Path, PathBuf};

use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;
use uringlog_io::{Disk, File, OpenMode};

use crate::layout;

/// The format version that this release writes.
const FORMAT_VERSION: u16 = 3;
/// The maximum size of a file that is loaded before its checksum is verified. A larger file is
/// first verified in chunks of `VERIFY_CHUNK_BYTES`, so that a corrupt file size cannot exhaust
/// memory. No file is rejected for its size.
const UNVERIFIED_BYTES_MAX: u64 = 16 << 20;
const VERIFY_CHUNK_BYTES: u64 = 1 << 20;
const CHECKSUM_BYTES: u64 = 4;

/// A value that is stored as the payload of one metadata file.
pub trait StoredFile: Serialize + DeserializeOwned {
    /// The first four bytes of the file, which identify its type.
    const MAGIC: [u8; 4];

    /// Returns the encoded default values of the trailing fields that a payload of the earlier
    /// format `version` lacks.
    fn encode_missing_fields(_version: u16) -> Vec<u8> {
        Vec::new()
    }
}

/// The error of reading a metadata file.
#[derive(Debug, thiserror::Error)]
pub enum FileError {
    /// A file operation failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file at the given path has an invalid magic, checksum or payload.
    #[error("{} is corrupt: its magic, length or checksum is wrong (see uringlog verify)", .0.display())]
    Corrupt(PathBuf),
    /// The file's format version is newer than this release can read.
    #[error(
        "{} has format version {version}, and this release reads up to version {FORMAT_VERSION}; \
         use a newer uringlog",
        .path.display()
    )]
    NewerFormat {
        /// The path of the metadata file.
        path: PathBuf,
        /// The file's format version.
        version: u16,
    },
}

pub(crate) fn encode<S: StoredFile>(value: &S) -> Bytes {
    let mut bytes = [&S::MAGIC[..], &FORMAT_VERSION.to_be_bytes()].concat();
    postcard::to_extend(value, &mut bytes).expect("serializing to a Vec cannot fail");
    bytes.extend(crate::checksum::compute_crc32c(&bytes).to_be_bytes());
    bytes.into()
}

fn decode<S: StoredFile>(path: &Path, bytes: &[u8]) -> Result<S, FileError> {
    let build_corrupt_error = || FileError::Corrupt(path.into());
    let (checksummed_bytes, checksum) = bytes.split_last_chunk().ok_or_else(build_corrupt_error)?;
    if crate::checksum::compute_crc32c(checksummed_bytes) != u32::from_be_bytes(*checksum) {
        return Err(build_corrupt_error());
    }
    let versioned_payload =
        checksummed_bytes.strip_prefix(&S::MAGIC).ok_or_else(build_corrupt_error)?;
    let (version, payload) =
        versioned_payload.split_first_chunk().ok_or_else(build_corrupt_error)?;
    match u16::from_be_bytes(*version) {
        FORMAT_VERSION => postcard::from_bytes_exact(payload).map_err(|_| build_corrupt_error()),
        version @ 1..FORMAT_VERSION => {
            postcard::from_bytes_exact(&[payload, &S::encode_missing_fields(version)].concat())
                .map_err(|_| build_corrupt_error())
        }
        0 => Err(build_corrupt_error()),
        version => Err(FileError::NewerFormat { path: path.into(), version }),
    }
}

/// Returns whether `file`, of `file_size` bytes, starts with `magic` and ends with its checksum.
/// Reads `VERIFY_CHUNK_BYTES` at a time.
async fn verify_file(disk: &Disk, file: &File, file_size: u64, magic: [u8; 4]) -> io::Result<bool> {
    if disk.read(file, 0, magic.len()).await? != magic[..] {
        return Ok(false);
    }
    let checksummed_size = file_size - CHECKSUM_BYTES;
    let mut checksum = 0;
    for position in (0..checksummed_size).step_by(VERIFY_CHUNK_BYTES as usize) {
        let chunk_length = VERIFY_CHUNK_BYTES.min(checksummed_size - position) as usize;
        checksum = crate::checksum::extend_crc32c(
            checksum,
            &disk.read(file, position, chunk_length).await?,
        );
    }
    Ok(disk.read(file, checksummed_size, CHECKSUM_BYTES as usize).await?
        == checksum.to_be_bytes()[..])
}

/// Checks that the file at `path`, if it exists, starts with `magic` and has a valid checksum. Does
/// not decode the payload.
pub(crate) async fn verify_envelope(
    disk: &Disk,
    path: &Path,
    magic: [u8; 4],
) -> Result<(), FileError> {
    let Some(file_size) = disk.get_file_size(path).await? else { return Ok(()) };
    let file = disk.open(path, OpenMode::Read).await?;
    if file_size < magic.len() as u64 + CHECKSUM_BYTES
        || !verify_file(disk, &file, file_size, magic).await?
    {
        return Err(FileError::Corrupt(path.into()));
    }
    Ok(())
}

/// Reads the value stored at `path`. Returns `None` if the file does not exist.
pub async fn read<S: StoredFile>(disk: &Disk, path: &Path) -> Result<Option<S>, FileError> {
    let Some(file_size) = disk.get_file_size(path).await? else { return Ok(None) };
    let file = disk.open(path, OpenMode::Read).await?;
    if file_size > UNVERIFIED_BYTES_MAX && !verify_file(disk, &file, file_size, S::MAGIC).await? {
        return Err(FileError::Corrupt(path.into()));
    }
    decode(path, &disk.read(&file, 0, file_size as usize).await?).map(Some)
}

/// Durably and atomically stores `value` at `path`. After a crash, `path` has either the previous
/// contents or `value`.
pub async fn store(disk: &Disk, path: &Path, value: &impl StoredFile) -> io::Result<()> {
    replace_file(disk, path, encode(value)).await
}

/// Durably and atomically stores `encoded_bytes` at `path`. After a crash, `path` has either the
/// previous contents or `encoded_bytes`.
pub(crate) async fn replace_file(disk: &Disk, path: &Path, encoded_bytes: Bytes) -> io::Result<()> {
    replace_file_with_mode(disk, path, encoded_bytes, OpenMode::Overwrite).await
}

pub(crate) async fn replace_file_with_mode(
    disk: &Disk,
    path: &Path,
    encoded_bytes: Bytes,
    mode: OpenMode,
) -> io::Result<()> {
    let temporary_path = path.with_extension("tmp");
    // Remove any existing `temporary_path`, because a file whose sync has failed must not be synced
    // again.
    disk.remove_file(&temporary_path).await?;
    let file = disk.open(&temporary_path, mode).await?;
    disk.write(&file, 0, encoded_bytes).await?;
    disk.sync(&file).await?;
    disk.rename(&temporary_path, path).await?;
    disk.sync_directory(layout::get_parent(path)).await
}
