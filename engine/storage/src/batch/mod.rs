//! Kafka's record batch, version 2: the unit that producers send and segments store.

mod builder;
mod check;
mod header;
mod marker;
mod records;
mod rewrite;
mod varint;

pub use builder::BatchBuilder;
pub(crate) use builder::BatchSummary;
pub(crate) use check::KEYLESS_RECORD_MESSAGE;
pub use check::{BatchError, BatchValidation, CheckedBatch};
pub use header::{BatchHeader, BatchProducer, CHECKSUM_COVERAGE_START, HEADER_BYTES, NO_TIMESTAMP};
pub use marker::TransactionMarker;
pub use records::{BatchRecord, MalformedRecord, RecordIter};
pub(crate) use rewrite::{
    build_empty_batch, clear_batch, extend_offset_range, retain_records, set_delete_horizon,
    truncate_batch,
};

pub use crate::codec::{Codec, DecompressError};
