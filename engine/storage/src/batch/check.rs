//! Validates a produced batch as Kafka does, and applies Kafka's corrections to its header. Every
//! record is decoded, after decompression if necessary.

use bytes::{Bytes, BytesMut};

use super::builder::{BatchSummary, compress_batch};
use super::header::{
    APPEND_TIME_BIT, CODEC_BITS, DELETE_HORIZON_BIT, LOG_OVERHEAD_BYTES, MAGIC, MAGIC_POSITION,
    TRANSACTIONAL_BIT,
};
use super::{
    BatchBuilder, BatchHeader, BatchProducer, Codec, DecompressError, HEADER_BYTES, NO_TIMESTAMP,
    RecordIter,
};
use crate::codec::COMPRESSION_COST_FACTOR;
use crate::config::LogConfig;
use crate::ids::{LeaderEpoch, Offset, ProducerId};

/// The capacity above which validation frees `scratch_buffer` instead of reusing it.
const SCRATCH_CAPACITY_MAX: usize = 4 << 20;

/// The maximum number of invalid record indexes reported for one batch.
const INVALID_RECORDS_MAX: usize = 1000;

pub(crate) const KEYLESS_RECORD_MESSAGE: &str =
    "a record without a key cannot be appended to a compacted topic";

/// The reason why a batch was rejected.
#[derive(Debug, thiserror::Error)]
pub enum BatchError {
    /// The batch's framing or checksum is corrupt.
    #[error("the batch is corrupt: {0}")]
    Corrupt(String),
    /// The batch violates a rule of the record format.
    #[error("the batch is invalid: {0}")]
    Invalid(String),
    /// The records could not be decompressed.
    #[error(transparent)]
    Decompress(#[from] DecompressError),
    /// The batch exceeds the topic's `max.message.bytes`.
    #[error("the batch has {size} bytes, and max.message.bytes is {limit}")]
    TooLarge {
        /// The batch size in bytes.
        size: usize,
        /// The value of `max.message.bytes`.
        limit: usize,
    },
    /// The batch exceeds the topic's `segment.bytes`.
    #[error("the batch is larger than segment.bytes")]
    LargerThanSegment,
    /// A record's timestamp differs from the broker's clock by more than
    /// `message.timestamp.before.max.ms` or `message.timestamp.after.max.ms`.
    #[error(
        "timestamp {0} is further from the broker's clock than message.timestamp.before.max.ms or \
         message.timestamp.after.max.ms allows"
    )]
    Timestamp(i64),
    /// The producer set the timestamp type to `LogAppendTime`.
    #[error("a producer may not set the timestamp type to LogAppendTime")]
    TimestampType,
    /// Record validation failed. The fields are the error and the indexes of the invalid records in
    /// the batch.
    #[error("{0}")]
    Records(Box<BatchError>, Vec<i32>),
}

/// A batch that has been validated for appending.
#[derive(Debug)]
pub struct CheckedBatch(pub(super) BytesMut);

/// The properties of a batch's records that its header must match.
struct RecordScan {
    max_timestamp_ms: i64,
    has_sequential_offsets: bool,
}

/// The result of validating a batch: the change, if any, that the batch needs before it is appended.
#[derive(Debug)]
pub struct BatchValidation(Option<Correction>);

#[derive(Debug)]
enum Correction {
    Header(Box<BatchHeader>),
    /// The batch, recompressed or renumbered.
    Batch(Vec<u8>),
}

impl BatchValidation {
    /// Returns whether the time to validate `bytes` can be far longer than a checksum of them takes,
    /// because the batch must be decompressed or compressed.
    #[inline]
    pub fn needs_codec(bytes: &[u8], config: &LogConfig) -> bool {
        config.compression.is_some_and(|codec| codec != Codec::None)
            || BatchHeader::parse(bytes).is_some_and(|header| header.codec() != Some(Codec::None))
    }

    /// Checks that `bytes` is exactly one batch that a topic with `config` accepts. Each
    /// decompressed byte is subtracted from `budget_bytes`, and each compressed byte
    /// `COMPRESSION_COST_FACTOR` times. A decoder's setup is also charged.
    /// Returns `None` if `budget_bytes` is insufficient.
    /// `scratch_buffer` is reusable between calls, and contains the decompressed records on return.
    #[inline]
    pub fn try_validate(
        bytes: &[u8],
        config: &LogConfig,
        now_ms: i64,
        budget_bytes: &mut usize,
        scratch_buffer: &mut Vec<u8>,
    ) -> Result<Option<Self>, BatchError> {
        scratch_buffer.clear();
        let mut header = check_frame(bytes, config)?;
        let codec = check_header(&header, config)?;
        // Only the broker may set the `LogAppendTime` and delete horizon attribute bits.
        let has_broker_only_attributes =
            header.attributes & (APPEND_TIME_BIT | DELETE_HORIZON_BIT) != 0;
        header.attributes &= !(APPEND_TIME_BIT | DELETE_HORIZON_BIT);
        if scratch_buffer.capacity() > SCRATCH_CAPACITY_MAX {
            *scratch_buffer = Vec::new();
        }
        let mut body = &bytes[HEADER_BYTES..];
        if codec != Codec::None {
            let max_bytes = config.max_decompressed_bytes.min(*budget_bytes);
            let result = codec.decompress(body, max_bytes, scratch_buffer).map(drop);
            let cost_bytes = scratch_buffer.len() + codec.get_setup_cost_bytes(body);
            *budget_bytes = budget_bytes.saturating_sub(cost_bytes);
            match result {
                Err(DecompressError::TooLarge(_)) if max_bytes < config.max_decompressed_bytes => {
                    return Ok(None);
                }
                result => result?,
            }
            body = scratch_buffer;
        }
        let record_scan = check_records(&header, body, config, now_ms)?;
        let target_codec = config.compression.unwrap_or(codec);
        let mut correction = None;
        if target_codec != codec || !record_scan.has_sequential_offsets {
            let Some(remaining_bytes) =
                budget_bytes.checked_sub(body.len() * COMPRESSION_COST_FACTOR)
            else {
                return Ok(None);
            };
            *budget_bytes = remaining_bytes;
            let rebuilt_batch = rebuild_batch(&header, body, target_codec);
            check_size(rebuilt_batch.len(), config)?;
            correction = Some(Correction::Batch(rebuilt_batch));
        } else if header.max_timestamp_ms != record_scan.max_timestamp_ms
            || has_broker_only_attributes
        {
            header.max_timestamp_ms = record_scan.max_timestamp_ms;
            correction = Some(Correction::Header(Box::new(header)));
        }
        Ok(Some(Self(correction)))
    }
}

impl CheckedBatch {
    /// [Validates](BatchValidation::try_validate) `bytes` without a budget. The batch is copied only
    /// if it must be recompressed or renumbered.
    pub fn new(
        bytes: BytesMut,
        config: &LogConfig,
        now_ms: i64,
        scratch_buffer: &mut Vec<u8>,
    ) -> Result<Self, BatchError> {
        let mut budget_bytes = usize::MAX;
        let validation = BatchValidation::try_validate(
            &bytes,
            config,
            now_ms,
            &mut budget_bytes,
            scratch_buffer,
        )?;
        Ok(Self::from_validation(bytes, validation.expect("no batch exceeds an unlimited budget")))
    }

    /// Applies `validation` to `bytes`, which must be the bytes that were validated.
    #[inline]
    pub fn from_validation(mut bytes: BytesMut, validation: BatchValidation) -> Self {
        match validation.0 {
            None => {}
            Some(Correction::Header(mut header)) => header.write_with_checksum(&mut bytes),
            Some(Correction::Batch(rebuilt_batch)) => bytes = Bytes::from(rebuilt_batch).into(),
        }
        Self(bytes)
    }

    /// Builds a batch from individually validated records, compressed with `config.compression`.
    /// `bytes` starts with `HEADER_BYTES` reserved bytes, which are filled from `summary`.
    pub(crate) fn from_records(bytes: BytesMut, summary: BatchSummary, config: &LogConfig) -> Self {
        let codec = config.compression.unwrap_or_default();
        let mut bytes =
            compress_batch(&bytes, codec).map_or(bytes, |bytes| Bytes::from(bytes).into());
        summary.build_header(codec, None).write_with_checksum(&mut bytes);
        Self(bytes)
    }

    /// Encodes the batch in `builder` without validating its records or size, which the caller must
    /// have checked against `config`.
    pub fn from_builder(builder: BatchBuilder, config: &LogConfig) -> Self {
        Self::from_records(Bytes::from(builder.bytes).into(), builder.summary, config)
    }

    /// Like [`from_builder`](Self::from_builder), but builds an uncompressed, transactional batch
    /// with no sequence number.
    pub fn from_transactional_builder(
        builder: BatchBuilder,
        producer_id: ProducerId,
        producer_epoch: i16,
    ) -> Self {
        let producer = BatchProducer::without_sequence(producer_id, producer_epoch);
        let bytes = builder.finish_in_transaction(Codec::None, producer);
        Self(Bytes::from(bytes).into())
    }

    /// Returns the encoded batch.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// Parses the batch's header.
    #[inline(always)]
    pub fn header(&self) -> BatchHeader {
        BatchHeader::parse(&self.0).expect("a checked batch has a header")
    }

    /// Writes `base_offset`, `leader_epoch` and any `append_time_ms` into the batch. `header` must
    /// be the batch's parsed header, and is updated too.
    pub(crate) fn assign_offsets(
        mut self,
        header: &mut BatchHeader,
        base_offset: Offset,
        leader_epoch: LeaderEpoch,
        append_time_ms: Option<i64>,
    ) -> BytesMut {
        header.base_offset = base_offset;
        header.leader_epoch = leader_epoch;
        if let Some(time_ms) = append_time_ms {
            header.attributes |= APPEND_TIME_BIT;
            header.max_timestamp_ms = time_ms;
            header.write_with_checksum(&mut self.0);
        } else {
            header.write(&mut self.0);
        }
        self.0
    }
}

#[cold]
fn build_invalid_error(reason: impl ToString) -> BatchError {
    BatchError::Invalid(reason.to_string())
}

fn check_frame(bytes: &[u8], config: &LogConfig) -> Result<BatchHeader, BatchError> {
    match bytes.get(MAGIC_POSITION) {
        Some(&MAGIC) | None => {}
        Some(magic @ (0 | 1)) => {
            return Err(BatchError::Invalid(format!(
                "magic {magic} is not supported; use magic 2"
            )));
        }
        Some(magic) => return Err(BatchError::Corrupt(format!("unknown magic {magic}"))),
    }
    let size = bytes.len();
    let Some(header) = BatchHeader::parse(bytes) else {
        let reason = format!("{size} bytes is shorter than the {HEADER_BYTES}-byte header");
        return Err(BatchError::Invalid(reason));
    };
    let BatchHeader { batch_length, base_offset, checksum, .. } = header;
    if batch_length < (HEADER_BYTES - LOG_OVERHEAD_BYTES) as i32 {
        return Err(BatchError::Corrupt(format!(
            "length field {batch_length} is too small for a header"
        )));
    }
    if header.size() != size {
        return Err(BatchError::Invalid(format!(
            "a partition's records must be exactly one batch, but batch size {} differs from \
             records size {size}",
            header.size()
        )));
    }
    if base_offset != Offset(0) {
        return Err(BatchError::Invalid(format!("base offset {base_offset} is not 0")));
    }
    check_size(size, config)?;
    if !header.has_valid_checksum(bytes) {
        return Err(BatchError::Corrupt(format!(
            "checksum {checksum:#010x} does not match its bytes"
        )));
    }
    Ok(header)
}

fn check_size(batch_size: usize, config: &LogConfig) -> Result<(), BatchError> {
    if batch_size > config.max_batch_bytes {
        return Err(BatchError::TooLarge { size: batch_size, limit: config.max_batch_bytes });
    }
    if batch_size as u64 > config.segment_bytes {
        return Err(BatchError::LargerThanSegment);
    }
    Ok(())
}

fn check_header(header: &BatchHeader, config: &LogConfig) -> Result<Codec, BatchError> {
    let BatchHeader { record_count, last_offset_delta, .. } = *header;
    if record_count <= 0 || record_count - 1 != last_offset_delta {
        return Err(BatchError::Invalid(format!(
            "record count {record_count} must be positive and equal last_offset_delta \
             {last_offset_delta} + 1"
        )));
    }
    if header.is_control() {
        return Err(build_invalid_error("a producer may not write a control batch"));
    }
    if let Some(BatchProducer { id, base_sequence, .. }) = header.producer()
        && base_sequence < 0
    {
        let reason = format!("producer {id} sent negative base sequence {base_sequence}");
        return Err(BatchError::Invalid(reason));
    }
    if header.is_transactional() && header.producer().is_none() {
        return Err(build_invalid_error("a transactional batch must have a producer id"));
    }
    // Like Kafka, reject a producer's `LogAppendTime` bit if the topic uses `LogAppendTime` or the
    // timestamp is missing. Otherwise validation clears the bit.
    if header
        .append_time_ms()
        .is_some_and(|time_ms| config.uses_log_append_time || time_ms == NO_TIMESTAMP)
    {
        return Err(BatchError::TimestampType);
    }
    header.codec().ok_or_else(|| {
        BatchError::Invalid(format!("unknown compression codec {}", header.attributes & CODEC_BITS))
    })
}

fn check_records(
    header: &BatchHeader,
    body: &[u8],
    config: &LogConfig,
    now_ms: i64,
) -> Result<RecordScan, BatchError> {
    let allowed_timestamps_ms = config.get_allowed_timestamps_ms(now_ms);
    let mut record_scan =
        RecordScan { max_timestamp_ms: NO_TIMESTAMP, has_sequential_offsets: true };
    let is_compressed = header.codec() != Some(Codec::None);
    let record_size_max =
        if is_compressed { config.max_decompressed_record_bytes } else { usize::MAX };
    let mut record_count = 0;
    let mut error = None;
    let mut invalid_indexes = Vec::new();
    for record in RecordIter::new(body) {
        let record = record.map_err(|_| build_malformed_error(record_count))?;
        if record.encoded_size > record_size_max {
            return Err(build_record_size_error(record.encoded_size, record_size_max));
        }
        let timestamp_ms = header.base_timestamp_ms.wrapping_add(record.timestamp_delta_ms);
        if config.compaction_enabled && record.key.is_none() {
            error.get_or_insert_with(|| build_invalid_error(KEYLESS_RECORD_MESSAGE));
            record_invalid_index(&mut invalid_indexes, record_count);
        } else if !allowed_timestamps_ms.contains(&timestamp_ms) && timestamp_ms != NO_TIMESTAMP {
            error = Some(BatchError::Timestamp(timestamp_ms));
            record_invalid_index(&mut invalid_indexes, record_count);
        }
        record_scan.max_timestamp_ms = record_scan.max_timestamp_ms.max(timestamp_ms);
        record_scan.has_sequential_offsets &= record.offset_delta == record_count;
        record_count += 1;
    }
    if record_count != header.record_count {
        return Err(build_record_count_error(header.record_count, record_count));
    }
    error.map_or(Ok(record_scan), |error| Err(BatchError::Records(error.into(), invalid_indexes)))
}

// `check_records` formats its errors out of line, so that its loop variables stay in registers.
#[cold]
fn build_malformed_error(record_index: i32) -> BatchError {
    BatchError::Invalid(format!("record {record_index} is malformed"))
}

#[cold]
fn build_record_size_error(record_size: usize, record_size_max: usize) -> BatchError {
    BatchError::Invalid(format!(
        "a record of {record_size} bytes exceeds max.decompressed.message.bytes={record_size_max}"
    ))
}

#[cold]
fn build_record_count_error(declared_record_count: i32, actual_record_count: i32) -> BatchError {
    BatchError::Invalid(format!(
        "the header's record count is {declared_record_count}, but the batch contains {actual_record_count}"
    ))
}

#[cold]
fn record_invalid_index(invalid_indexes: &mut Vec<i32>, record_index: i32) {
    if invalid_indexes.len() < INVALID_RECORDS_MAX {
        invalid_indexes.push(record_index);
    }
}

fn rebuild_batch(header: &BatchHeader, body: &[u8], codec: Codec) -> Vec<u8> {
    let mut builder = BatchBuilder::with_capacity(HEADER_BYTES + body.len());
    for record in RecordIter::new(body).flatten() {
        builder
            .push_record_copy(header.get_record_timestamp_ms(record.timestamp_delta_ms), &record);
    }
    builder.finish_with_attributes(codec, header.producer(), header.attributes & TRANSACTIONAL_BIT)
}
