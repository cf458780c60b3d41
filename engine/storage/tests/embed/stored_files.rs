//! Tests of the files that contain one serialized value, such as checkpoints and metadata
//! snapshots.

use std::os::unix::fs::FileExt;

use uringlog_io::{Io, IoOptions, block_on};
use uringlog_storage::Backend;
use uringlog_storage::raw::{FileError, StoredFile, read_file, store_file};

#[derive(serde::Serialize, serde::Deserialize)]
struct TextFile(String);

impl StoredFile for TextFile {
    const MAGIC: [u8; 4] = *b"TEST";
}

#[test]
fn file_over_256_mib_round_trips_and_corruption_is_detected() {
    const TEXT_BYTES: usize = (256 << 20) + 1;
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("snapshot");
    let mut io = Io::new(IoOptions::new(Backend::Plain)).unwrap();
    let store_text =
        async |disk: &_| store_file(disk, &path, &TextFile("x".repeat(TEXT_BYTES))).await;
    block_on(&mut io, store_text).unwrap().unwrap();
    let mut read_length = || {
        let text_file =
            block_on(&mut io, async |disk| read_file::<TextFile>(disk, &path).await).unwrap();
        text_file.map(|text| text.unwrap().0.len())
    };
    assert_eq!(read_length().unwrap(), TEXT_BYTES);

    let file = std::fs::File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"y", 1000).unwrap();
    assert!(matches!(read_length(), Err(FileError::Corrupt(_))));
}
