//! The reference model of one partition: the list of batches that the partition must contain.

use bytes::Bytes;
use uringlog_storage::batch::{
    BatchBuilder, BatchHeader, CHECKSUM_COVERAGE_START, HEADER_BYTES, RecordIter,
};
use uringlog_storage::{Offset, Watermarks};

/// Returns an `InvalidData` error with the formatted `$message` unless `$condition` is true.
macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(std::io::Error::new(std::io::ErrorKind::InvalidData, format!($($message)*)));
        }
    };
}
pub(crate) use require;

pub(crate) struct ModelBatch {
    pub(crate) base_offset: Offset,
    pub(crate) timestamps_ms: Vec<i64>,
    /// The encoded batch, as sent by the producer.
    pub(crate) bytes: Bytes,
    /// Whether the entry is an empty batch that recovery wrote to skip the offsets of a torn tail.
    pub(crate) is_gap: bool,
}

impl ModelBatch {
    pub(crate) fn end_offset(&self) -> Offset {
        self.base_offset.plus(self.timestamps_ms.len() as i32)
    }
}

#[derive(Default)]
pub(crate) struct LogModel {
    /// Every batch that was not rejected, in offset order.
    pub(crate) batches: Vec<ModelBatch>,
    /// The end offset of the appends acknowledged as written.
    pub(crate) written_offset: Offset,
    /// The end offset of the appends acknowledged as durable.
    pub(crate) durable_offset: Offset,
    /// The lower bound of the log start offset: the highest acknowledged trim.
    pub(crate) min_log_start: Offset,
    /// The upper bound of the log start offset: the highest offset that a requested trim or
    /// `retention_bytes` allows.
    pub(crate) max_log_start: Offset,
    pub(crate) retention_bytes: Option<usize>,
    /// The offset of a requested truncation that may or may not have been applied.
    pub(crate) pending_truncation: Option<Offset>,
    /// The offset of the last truncation. A resent batch with a lower base offset may not be
    /// detected as a duplicate.
    pub(crate) deduplication_start_offset: Offset,
}

impl LogModel {
    pub(crate) fn end_offset(&self) -> Offset {
        self.batches.last().map_or(Offset(0), ModelBatch::end_offset)
    }

    /// Returns the sequence number of the producer's next record.
    pub(crate) fn get_next_sequence(&self) -> i32 {
        let batches = self.batches.iter().filter(|model_batch| !model_batch.is_gap);
        batches.map(|model_batch| model_batch.timestamps_ms.len() as i32).sum()
    }

    pub(crate) fn push(&mut self, bytes: Bytes, timestamps_ms: Vec<i64>) {
        self.batches.push(ModelBatch {
            base_offset: self.end_offset(),
            timestamps_ms,
            bytes,
            is_gap: false,
        });
        let mut retained_bytes = 0;
        let oldest_retained_batch = self.batches.iter().rev().find(|model_batch| {
            retained_bytes += model_batch.bytes.len();
            self.retention_bytes.is_some_and(|retention_bytes| retained_bytes >= retention_bytes)
        });
        self.max_log_start = self
            .max_log_start
            .max(oldest_retained_batch.map_or(Offset(0), |model_batch| model_batch.base_offset));
    }

    pub(crate) fn truncate(&mut self, end_offset: Offset) {
        self.batches.retain(|model_batch| model_batch.base_offset < end_offset);
        let is_last_batch_split = self.end_offset() > end_offset;
        if let Some(last_batch) = self.batches.last_mut().filter(|_| is_last_batch_split) {
            last_batch.timestamps_ms.truncate((end_offset.0 - last_batch.base_offset.0) as usize);
        }
        if let Some(last_batch) =
            self.batches.last_mut().filter(|last_batch| is_last_batch_split && !last_batch.is_gap)
        {
            let header = BatchHeader::parse(&last_batch.bytes).unwrap();
            let mut decompression_buffer = Vec::new();
            let codec = header.codec().unwrap();
            let mut builder = BatchBuilder::default();
            let record_bytes = codec
                .decompress(&last_batch.bytes[HEADER_BYTES..], 1 << 20, &mut decompression_buffer)
                .unwrap();
            for (record, timestamp_ms) in
                RecordIter::new(record_bytes).zip(&last_batch.timestamps_ms)
            {
                builder.push(*timestamp_ms, None, record.unwrap().value, &[]);
            }
            last_batch.bytes = builder.finish(codec, header.producer()).into();
        }
        self.written_offset = end_offset;
        self.durable_offset = end_offset;
        self.deduplication_start_offset = end_offset;
    }

    /// Returns the batches starting at the one that contains `offset`.
    pub(crate) fn get_batches_from_offset(&self, offset: Offset) -> &[ModelBatch] {
        &self.batches
            [self.batches.partition_point(|model_batch| model_batch.end_offset() <= offset)..]
    }

    /// Checks that `actual_batches` match the model, starting at the batch that contains `offset`.
    pub(crate) fn check_batches(
        &self,
        offset: Offset,
        actual_batches: &[Bytes],
    ) -> std::io::Result<()> {
        require!(
            actual_batches.len() <= self.get_batches_from_offset(offset).len(),
            "a read from offset {offset} returned more batches than were sent"
        );
        for (entry, bytes) in self.get_batches_from_offset(offset).iter().zip(actual_batches) {
            let header = BatchHeader::parse(bytes).unwrap();
            let base_offset = header.base_offset;
            require!(
                base_offset == entry.base_offset,
                "a batch has base offset {base_offset}, expected {}",
                entry.base_offset
            );
            let is_unchanged = match entry.is_gap {
                true => header.record_count == 0 && header.end_offset() == entry.end_offset(),
                false => bytes[CHECKSUM_COVERAGE_START..] == entry.bytes[CHECKSUM_COVERAGE_START..],
            };
            require!(is_unchanged, "the batch at offset {base_offset} differs from the one sent");
        }
        Ok(())
    }

    /// Whether `batch` is an empty batch that the last recovery wrote over a torn tail.
    fn is_new_gap(&self, batch: &[u8]) -> bool {
        let header = BatchHeader::parse(batch).unwrap();
        header.record_count == 0
            && !self
                .get_batches_from_offset(header.base_offset)
                .first()
                .is_some_and(|model_batch| model_batch.is_gap)
    }

    /// Replaces the model's batches of a torn tail with the new empty batches in `actual_batches`.
    /// Returns the base offset of the first new empty batch, if any.
    fn add_gaps(&mut self, actual_batches: &[Bytes]) -> Option<Offset> {
        let mut first_gap_offset = None;
        for bytes in actual_batches {
            let header = BatchHeader::parse(bytes).unwrap();
            let base_offset = header.base_offset;
            if self.is_new_gap(bytes) {
                self.batches.retain(|model_batch| model_batch.base_offset < base_offset);
                let offset_count = (header.end_offset().0 - base_offset.0) as usize;
                self.push(bytes.clone(), vec![i64::MIN; offset_count]);
                self.batches.last_mut().unwrap().is_gap = true;
                first_gap_offset.get_or_insert(base_offset);
            }
        }
        first_gap_offset
    }

    /// Checks that the recovered `actual_batches` match the model and end at or above
    /// `acknowledged_offset`, and updates the model to the recovered state.
    pub(crate) fn check_recovery(
        &mut self,
        mut acknowledged_offset: Offset,
        actual_batches: &[Bytes],
        watermarks: Watermarks,
    ) -> std::io::Result<()> {
        let Watermarks { log_start: log_start_offset, high_watermark: end_offset, .. } = watermarks;
        // A skipped torn tail can end at `pending_truncation` even though the truncation was not
        // applied.
        let has_new_gap = actual_batches.iter().any(|batch| self.is_new_gap(batch));
        if self.pending_truncation.take() == Some(end_offset) && !has_new_gap {
            self.truncate(end_offset);
            acknowledged_offset = end_offset;
        }
        require!(
            end_offset <= self.end_offset(),
            "the log ends at {end_offset}, but the sent batches end at {}",
            self.end_offset()
        );
        let retained_end_offset = self.add_gaps(actual_batches).unwrap_or(end_offset);
        require!(
            retained_end_offset >= acknowledged_offset,
            "the log ends at {retained_end_offset}, but {acknowledged_offset} was acknowledged"
        );
        let allowed_log_starts = self.min_log_start..=self.max_log_start;
        require!(
            allowed_log_starts.contains(&log_start_offset),
            "log start offset {log_start_offset} is not in {allowed_log_starts:?}"
        );
        self.batches.retain(|model_batch| model_batch.base_offset < end_offset);
        require!(
            self.end_offset() == end_offset
                && actual_batches.len() == self.get_batches_from_offset(log_start_offset).len(),
            "batches are missing from offsets {log_start_offset}..{end_offset}"
        );
        self.written_offset = end_offset;
        self.durable_offset = end_offset;
        self.min_log_start = log_start_offset;
        self.check_batches(log_start_offset, actual_batches)
    }
}
