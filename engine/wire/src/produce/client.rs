//! The client side of Produce, with one topic per request.

use bytes::{BufMut, Bytes};
use kafka_protocol::messages::ApiKey;
use kafka_protocol::protocol::VersionRange;
use uringlog_io::SendQueue;

use super::{
    ERROR_MESSAGES_MIN_VERSION, FLEXIBLE_MIN_VERSION, LOG_START_MIN_VERSION, TOPIC_IDS_MIN_VERSION,
};
use crate::fields::{FieldReader, FieldWriter, set_frame_length};
use crate::{ProtocolError, TopicRef};

/// The Produce versions that the client supports: 3 to 12, which identify topics by name.
pub const CLIENT_VERSIONS: VersionRange = VersionRange { min: 3, max: TOPIC_IDS_MIN_VERSION - 1 };

/// Encodes Produce requests that differ only in their correlation ids and record batches.
pub struct ProduceRequestWriter {
    is_flexible: bool,
    /// The encoded fields that precede the partition count in every request.
    request_prefix: Vec<u8>,
    scratch_buffer: Vec<u8>,
    /// The position in `scratch_buffer` at which each batch is inserted.
    batch_positions: Vec<usize>,
}

impl ProduceRequestWriter {
    /// Creates a writer for `topic`, and encodes the fields that all requests share into `request_prefix`.
    pub fn new(
        version: i16,
        client_id: &str,
        transactional_id: Option<&str>,
        acks: i16,
        timeout_ms: i32,
        topic: &str,
    ) -> Self {
        let mut prefix = vec![0; 4];
        let is_flexible = version >= FLEXIBLE_MIN_VERSION;
        let mut writer = FieldWriter { bytes: &mut prefix, is_flexible: false };
        writer.bytes.put_i16(ApiKey::Produce as i16);
        writer.bytes.put_i16(version);
        writer.bytes.put_i32(0);
        writer.write_string(Some(client_id.as_bytes()));
        writer.is_flexible = is_flexible;
        writer.write_tagged_fields();
        writer.write_string(transactional_id.map(str::as_bytes));
        writer.bytes.put_i16(acks);
        writer.bytes.put_i32(timeout_ms);
        writer.write_length(Some(1));
        writer.write_topic(TopicRef::Name(topic.as_bytes()));
        Self {
            is_flexible,
            request_prefix: prefix,
            scratch_buffer: Vec::new(),
            batch_positions: Vec::new(),
        }
    }

    /// Appends a request to `send_queue`. `batches` yields each partition index and its batch.
    pub fn write_request<'a>(
        &mut self,
        send_queue: &mut SendQueue,
        correlation_id: i32,
        batches: impl ExactSizeIterator<Item = (i32, &'a Bytes)> + Clone,
    ) {
        self.scratch_buffer.clone_from(&self.request_prefix);
        self.scratch_buffer[8..12].copy_from_slice(&correlation_id.to_be_bytes());
        self.batch_positions.clear();
        let mut writer =
            FieldWriter { bytes: &mut self.scratch_buffer, is_flexible: self.is_flexible };
        writer.write_length(Some(batches.len()));
        let mut batch_bytes = 0;
        for (index, batch) in batches.clone() {
            writer.bytes.put_i32(index);
            writer.write_length(Some(batch.len()));
            self.batch_positions.push(writer.bytes.len());
            batch_bytes += batch.len();
            writer.write_tagged_fields();
        }
        writer.write_tagged_fields();
        writer.write_tagged_fields();
        set_frame_length(&mut self.scratch_buffer, batch_bytes);
        let mut written_bytes = 0;
        for ((_, batch), &position) in batches.zip(&self.batch_positions) {
            send_queue.extend_from_slice(&self.scratch_buffer[written_bytes..position]);
            send_queue.push(batch.clone());
            written_bytes = position;
        }
        send_queue.extend_from_slice(&self.scratch_buffer[written_bytes..]);
    }
}

/// Decodes a Produce response `frame`, and returns its correlation id.
///
/// Replaces the contents of `partition_errors` with each partition's index and error code.
pub fn read_response(
    frame: &[u8],
    version: i16,
    partition_errors: &mut Vec<(i32, i16)>,
) -> Result<i32, ProtocolError> {
    partition_errors.clear();
    let mut reader = FieldReader::new(frame, version >= FLEXIBLE_MIN_VERSION);
    let correlation_id = reader.read_i32()?;
    reader.skip_tagged_fields()?;
    for _ in 0..reader.read_array_length()? {
        reader.read_string()?;
        for _ in 0..reader.read_array_length()? {
            partition_errors.push((reader.read_i32()?, reader.read_i16()?));
            reader.read_range(if version >= LOG_START_MIN_VERSION { 24 } else { 16 })?;
            if version >= ERROR_MESSAGES_MIN_VERSION {
                for _ in 0..reader.read_array_length()? {
                    reader.read_i32()?;
                    reader.read_string()?;
                    reader.skip_tagged_fields()?;
                }
                reader.read_string()?;
            }
            reader.skip_tagged_fields()?;
        }
        reader.skip_tagged_fields()?;
    }
    Ok(correlation_id)
}
