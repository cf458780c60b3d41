//! Helpers shared by the embedding tests.

pub(crate) use std::time::Duration;

pub(crate) use uringlog_storage::*;

/// The timeout for blocking calls that are expected to succeed.
pub(crate) const TIMEOUT: Duration = Duration::from_secs(60);

/// Returns a temporary directory and options for each I/O back end available on this host.
pub(crate) fn setup_backends() -> impl Iterator<Item = (tempfile::TempDir, Options)> {
    let (detected_backend, _) = Backend::detect();
    let mut backends = vec![detected_backend, Backend::Plain];
    backends.dedup();
    backends.into_iter().map(|backend| {
        let mut options = Options::default();
        options.backend = Some(backend);
        (tempfile::tempdir().unwrap(), options)
    })
}

pub(crate) fn build_segment_options(segment_bytes: usize) -> TopicOptions {
    TopicOptions::default()
        .set("internal.segment.bytes", segment_bytes)
        .set("index.interval.bytes", 100)
}

pub(crate) type OffsetAndValue = (i64, Vec<u8>);

pub(crate) fn to_offset_value(entry: Entry<'_>) -> OffsetAndValue {
    (entry.offset.0, entry.value.unwrap_or_default().into())
}

pub(crate) fn read_all_records(log: &Log) -> Vec<OffsetAndValue> {
    let mut reader = log.reader(Start::Earliest);
    std::iter::from_fn(|| reader.try_next().unwrap().map(to_offset_value)).collect()
}

pub(crate) fn append_value(log: &Log, value: impl AsRef<[u8]>) -> Offset {
    log.append(&value, Ack::Written).unwrap().wait().unwrap()
}

/// Flips the lowest bit of the byte at `position` in the first segment of the log named "log".
pub(crate) fn flip_bit(directory: &std::path::Path, position: usize) {
    let path = directory.join("log-0/00000000000000000000.log");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[position] ^= 1;
    std::fs::write(path, bytes).unwrap();
}
