//! Encodes a Produce response before the append results are known.
//!
//! Each partition has a fixed-size slot in the response, which `fill_slot` writes when the partition's append
//! completes.

use bytes::BufMut;

use super::{ERROR_MESSAGES_MIN_VERSION, FLEXIBLE_MIN_VERSION, LOG_START_MIN_VERSION};
use crate::fields::{FieldWriter, set_frame_length};
use crate::{Header, ResponseError, TopicRef};

/// The result of a successful append.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AppendInfo {
    /// The offset of the batch's first record.
    pub base_offset: i64,
    /// The log append time, or -1 if the topic uses `CreateTime`.
    pub append_time_ms: i64,
    /// The partition's log start offset.
    pub log_start_offset: i64,
}

/// Appends one Produce response frame to a buffer, with topics and partitions in the order written.
pub struct ProduceResponseWriter<'a> {
    writer: FieldWriter<'a>,
    frame_start: usize,
    version: i16,
}

impl<'a> ProduceResponseWriter<'a> {
    /// Starts the response to the request with `header`.
    #[inline]
    pub fn new(bytes: &'a mut Vec<u8>, header: &Header, topic_count: usize) -> Self {
        let frame_start = bytes.len();
        let version = header.version;
        let mut writer = FieldWriter { bytes, is_flexible: version >= FLEXIBLE_MIN_VERSION };
        writer.write_response_header(header.correlation_id);
        writer.write_length(Some(topic_count));
        Self { writer, frame_start, version }
    }

    /// Writes the start of `topic`. The caller must then write `partition_count` partitions and call
    /// [`Self::end_topic`].
    #[inline]
    pub fn begin_topic(&mut self, topic: TopicRef<'_>, partition_count: usize) {
        self.writer.write_topic(topic);
        self.writer.write_length(Some(partition_count));
    }

    /// Writes the entry of partition `index`, and returns the frame position of the slot that `fill_slot` writes later.
    #[inline]
    pub fn reserve_partition_slot(&mut self, index: i32) -> usize {
        self.write_partition(index, None, &[])
    }

    /// Writes a rejected partition. `record_indexes` identifies any invalid records in its batch.
    pub fn write_partition_error(
        &mut self,
        index: i32,
        error: ResponseError,
        message: Option<&str>,
        record_indexes: &[i32],
    ) {
        let slot = self.frame_start + self.write_partition(index, message, record_indexes);
        fill_slot(&mut self.writer.bytes[slot..], self.version, Err(error));
    }

    #[inline]
    fn write_partition(
        &mut self,
        index: i32,
        message: Option<&str>,
        record_indexes: &[i32],
    ) -> usize {
        self.writer.bytes.put_i32(index);
        let slot = self.writer.bytes.len() - self.frame_start;
        self.writer.bytes.put_bytes(0, if self.version >= LOG_START_MIN_VERSION { 26 } else { 18 });
        if self.version >= ERROR_MESSAGES_MIN_VERSION {
            self.writer.write_length(Some(record_indexes.len()));
            for record_index in record_indexes {
                self.writer.bytes.put_i32(*record_index);
                self.writer.write_string(None);
                self.writer.write_tagged_fields();
            }
            self.writer.write_string(message.map(str::as_bytes));
        }
        self.writer.write_tagged_fields();
        slot
    }

    /// Completes the current topic.
    #[inline]
    pub fn end_topic(&mut self) {
        self.writer.write_tagged_fields();
    }

    /// Writes `throttle_time_ms` and the length prefix, and returns the size of the response frame in bytes.
    #[inline]
    pub fn finish_response(mut self, throttle_time_ms: i32) -> usize {
        self.writer.bytes.put_i32(throttle_time_ms);
        self.writer.write_tagged_fields();
        let frame = &mut self.writer.bytes[self.frame_start..];
        set_frame_length(frame, 0);
        frame.len()
    }
}

/// Writes `result` into the partition slot that starts at `slot[0]`.
#[inline]
pub fn fill_slot(mut slot: &mut [u8], version: i16, result: Result<AppendInfo, ResponseError>) {
    let append_info =
        result.unwrap_or(AppendInfo { base_offset: -1, append_time_ms: -1, log_start_offset: -1 });
    slot.put_i16(result.err().map_or(0, |error| error.code()));
    slot.put_i64(append_info.base_offset);
    slot.put_i64(append_info.append_time_ms);
    if version >= LOG_START_MIN_VERSION {
        slot.put_i64(append_info.log_start_offset);
    }
}
