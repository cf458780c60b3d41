//! Encodes Fetch responses, versions 4 to 18, as buffers and file slices, without copying records.

use bytes::{BufMut, Bytes};
use uringlog_io::{FileSlice, SendQueue};

use super::{
    FLEXIBLE_MIN_VERSION, LOG_START_MIN_VERSION, READ_REPLICA_MIN_VERSION, SESSIONS_MIN_VERSION,
};
use crate::fields::{FieldWriter, TopicRef, set_frame_length};
use crate::{Header, ResponseError};

/// The encoded size of a partition without records or aborted transactions, in any version.
const PARTITION_BYTES: usize = 42;

/// One partition of a Fetch response.
#[derive(Debug)]
pub struct FetchPartitionResponse {
    /// The partition index.
    pub index: i32,
    /// The partition's error code, if any.
    pub error: Option<ResponseError>,
    /// The high watermark, or -1 if it is unknown.
    pub high_watermark: i64,
    /// The last stable offset, or -1 if it is unknown.
    pub last_stable_offset: i64,
    /// The log start offset, or -1 if it is unknown.
    pub log_start_offset: i64,
    /// The producer id and first offset of each aborted transaction, for `read_committed` only.
    pub aborted_transactions: Option<Vec<(i64, i64)>>,
    /// The segment range that holds the record batches.
    pub records: Option<FileSlice>,
}

/// Builds one Fetch response, with topics and partitions in the order written.
pub struct FetchResponseWriter {
    version: i16,
    bytes: Vec<u8>,
    /// Each file slice, with the position in `bytes` at which it is inserted.
    file_slices: Vec<(usize, FileSlice)>,
}

impl FetchResponseWriter {
    /// Starts a response of `topic_count` topics to the request with `header`. A `session_id`
    /// of 0 means that the client has no fetch session.
    pub fn new(
        header: &Header,
        error: Option<ResponseError>,
        throttle_time_ms: i32,
        session_id: i32,
        topic_count: usize,
    ) -> Self {
        let bytes = Vec::with_capacity(256);
        let mut response = Self { version: header.version, bytes, file_slices: Vec::new() };
        let mut writer = response.get_field_writer();
        writer.write_response_header(header.correlation_id);
        writer.bytes.put_i32(throttle_time_ms);
        if header.version >= SESSIONS_MIN_VERSION {
            writer.bytes.put_i16(error.map_or(0, |error| error.code()));
            writer.bytes.put_i32(session_id);
        }
        writer.write_length(Some(topic_count));
        response
    }

    #[inline]
    fn get_field_writer(&mut self) -> FieldWriter<'_> {
        FieldWriter { bytes: &mut self.bytes, is_flexible: self.version >= FLEXIBLE_MIN_VERSION }
    }

    /// Encodes `topic` and its `partitions` into the response.
    pub fn write_topic(
        &mut self,
        topic: TopicRef<'_>,
        partitions: impl ExactSizeIterator<Item = FetchPartitionResponse>,
    ) {
        self.bytes.reserve(partitions.len() * PARTITION_BYTES);
        self.get_field_writer().write_topic(topic);
        self.get_field_writer().write_length(Some(partitions.len()));
        partitions.for_each(|partition| self.write_partition(partition));
        self.get_field_writer().write_tagged_fields();
    }

    #[inline(always)]
    fn write_partition(&mut self, partition: FetchPartitionResponse) {
        let version = self.version;
        let mut writer = self.get_field_writer();
        let mut fixed_fields = [0; 30];
        let mut remaining_fields = &mut fixed_fields[..];
        remaining_fields.put_i32(partition.index);
        remaining_fields.put_i16(partition.error.map_or(0, |error| error.code()));
        remaining_fields.put_i64(partition.high_watermark);
        remaining_fields.put_i64(partition.last_stable_offset);
        remaining_fields.put_i64(partition.log_start_offset);
        writer.bytes.extend_from_slice(&fixed_fields);
        if version < LOG_START_MIN_VERSION {
            writer.bytes.truncate(writer.bytes.len() - size_of::<i64>());
        }
        writer.write_length(partition.aborted_transactions.as_ref().map(Vec::len));
        for (producer_id, first_offset) in partition.aborted_transactions.into_iter().flatten() {
            writer.bytes.put_i64(producer_id);
            writer.bytes.put_i64(first_offset);
            writer.write_tagged_fields();
        }
        if version >= READ_REPLICA_MIN_VERSION {
            let preferred_read_replica = -1;
            writer.bytes.put_i32(preferred_read_replica);
        }
        writer.write_length(Some(partition.records.as_ref().map_or(0, |slice| slice.length)));
        if let Some(slice) = partition.records {
            self.file_slices.push((self.bytes.len(), slice));
        }
        self.get_field_writer().write_tagged_fields();
    }

    /// Completes the response, and appends its frame to `send_queue`.
    pub fn finish_response(mut self, send_queue: &mut SendQueue) {
        self.get_field_writer().write_tagged_fields();
        set_frame_length(
            &mut self.bytes,
            self.file_slices.iter().map(|(_, slice)| slice.length).sum(),
        );
        let bytes = Bytes::from(self.bytes);
        let mut written_bytes = 0;
        for (position, slice) in self.file_slices {
            send_queue.push(bytes.slice(written_bytes..position));
            send_queue.push_file(slice);
            written_bytes = position;
        }
        send_queue.push(bytes.slice(written_bytes..));
    }
}
