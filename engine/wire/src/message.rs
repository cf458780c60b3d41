//! Request headers, and the framing of the messages that the `kafka-protocol` crate encodes.

use std::ops::Range;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use bytes::{Buf, BufMut, Bytes};
use kafka_protocol::messages::{ApiKey, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::buf::{ByteBuf, NotEnoughBytesError};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request, StrBytes};
use uuid::Uuid;

use crate::fields::{
    ARRAY_LENGTH_MAX, FieldReader, ProtocolError, build_array_limit_error, set_frame_length,
};

/// The maximum number of fields in a request: 16 for each of `ARRAY_LENGTH_MAX` single-partition topics.
const FIELDS_MAX: usize = 16 * ARRAY_LENGTH_MAX;

/// Formats a cluster id as Kafka does: URL-safe base64 without padding.
pub fn format_cluster_id(cluster_id: Uuid) -> String {
    BASE64_URL_SAFE_NO_PAD.encode(cluster_id)
}

/// Copies `text` into the string type of `kafka-protocol` messages.
pub fn to_str_bytes(text: &str) -> StrBytes {
    StrBytes::from_string(text.into())
}

/// The fixed-size fields of a request header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The API key.
    pub api: ApiKey,
    /// The API version.
    pub version: i16,
    /// The id that the response must echo.
    pub correlation_id: i32,
}

impl Header {
    /// The encoded size of the API key, API version and correlation id, with which every request header version starts.
    pub const BYTES: usize = 8;

    /// Parses the first [`Self::BYTES`] bytes of `frame`.
    #[inline(always)]
    pub fn parse(frame: &[u8]) -> Result<Self, ProtocolError> {
        let mut reader = FieldReader::new(frame, false);
        let api_key = reader.read_i16()?;
        let version = reader.read_i16()?;
        let correlation_id = reader.read_i32()?;
        let build_unknown_key_error =
            |()| ProtocolError::new(format_args!("API key {api_key} is unknown"));
        Ok(Self {
            api: api_key.try_into().map_err(build_unknown_key_error)?,
            version,
            correlation_id,
        })
    }

    /// Returns the `client.id` in a request frame, or an empty slice if it is null or malformed.
    pub fn parse_client_id(frame: &[u8]) -> &[u8] {
        let mut reader = FieldReader::new(frame, false);
        let client_id_range = reader.read_range(Self::BYTES).and_then(|_| reader.read_string());
        client_id_range.ok().flatten().map_or(&[], |client_id_range| &frame[client_id_range])
    }

    /// Returns a reader positioned at the request body in `frame`.
    #[inline]
    pub(crate) fn get_body_reader<'a>(
        &self,
        frame: &'a [u8],
    ) -> Result<FieldReader<'a>, ProtocolError> {
        let mut reader = FieldReader::new(frame, false);
        reader.read_range(Self::BYTES)?;
        let _client_id = reader.read_string()?;
        reader.is_flexible = self.api.request_header_version(self.version) >= 2;
        reader.skip_tagged_fields()?;
        Ok(reader)
    }
}

/// A buffer that bounds the decoder's allocations.
///
/// `kafka-protocol` reserves each array's declared length, capped at `remaining()`, so `remaining()`
/// never reports more than `ARRAY_LENGTH_MAX`.
struct BoundedBuffer {
    bytes: Bytes,
    remaining_field_count: usize,
}

impl Buf for BoundedBuffer {
    fn remaining(&self) -> usize {
        if self.remaining_field_count == 0 { 0 } else { self.bytes.len().min(ARRAY_LENGTH_MAX) }
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes[..self.remaining()]
    }

    fn advance(&mut self, byte_count: usize) {
        self.bytes.advance(byte_count);
        self.remaining_field_count = self.remaining_field_count.saturating_sub(1);
    }
}

impl ByteBuf for BoundedBuffer {
    fn peek_bytes(&mut self, range: Range<usize>) -> Bytes {
        self.bytes.slice(range)
    }

    fn get_bytes(&mut self, byte_count: usize) -> Bytes {
        self.remaining_field_count = self.remaining_field_count.saturating_sub(1);
        self.bytes.split_to(byte_count)
    }

    /// Slices `byte_count` bytes without allocating, so `byte_count` may exceed `ARRAY_LENGTH_MAX`.
    fn try_get_bytes(&mut self, byte_count: usize) -> Result<Bytes, NotEnoughBytesError> {
        (self.remaining_field_count > 0 && byte_count <= self.bytes.len())
            .then(|| self.get_bytes(byte_count))
            .ok_or(NotEnoughBytesError)
    }
}

/// Decodes the body of a request. Its strings are slices of `frame`.
pub fn decode_request<R: Decodable>(header: &Header, frame: Bytes) -> Result<R, ProtocolError> {
    let bytes = frame.slice(header.get_body_reader(&frame)?.position..);
    let mut body = BoundedBuffer { bytes, remaining_field_count: FIELDS_MAX };
    R::decode(&mut body, header.version).map_err(|error| {
        let is_over_limit = body.remaining() < body.bytes.len();
        if is_over_limit {
            build_array_limit_error()
        } else {
            ProtocolError::new(format_args!("{error:#}"))
        }
    })
}

fn encode_frame(
    header: &impl Encodable,
    header_version: i16,
    body: &impl Encodable,
    body_version: i16,
) -> Result<Bytes, ProtocolError> {
    let mut frame = Vec::new();
    frame.put_i32(0);
    header.encode(&mut frame, header_version).map_err(ProtocolError::new)?;
    body.encode(&mut frame, body_version).map_err(ProtocolError::new)?;
    set_frame_length(&mut frame, 0);
    Ok(frame.into())
}

/// Encodes `response` as a length-prefixed frame, with the API version and correlation id of the request's `header`.
pub fn encode_response<R: Encodable + HeaderVersion>(
    header: &Header,
    response: &R,
) -> Result<Bytes, ProtocolError> {
    let response_header = ResponseHeader::default().with_correlation_id(header.correlation_id);
    encode_frame(&response_header, R::header_version(header.version), response, header.version)
}

/// Encodes `request` at API version `version` as a length-prefixed frame.
pub fn encode_request<R: Request>(
    request: &R,
    version: i16,
    correlation_id: i32,
    client_id: &str,
) -> Result<Bytes, ProtocolError> {
    let header = RequestHeader::default()
        .with_request_api_key(R::KEY)
        .with_request_api_version(version)
        .with_correlation_id(correlation_id)
        .with_client_id(Some(to_str_bytes(client_id)));
    encode_frame(&header, R::header_version(version), request, version)
}

/// Decodes a response frame that has no length prefix, and returns its correlation id and its body.
pub fn decode_response<R: Decodable + HeaderVersion>(
    mut frame: Bytes,
    version: i16,
) -> Result<(i32, R), ProtocolError> {
    let header = ResponseHeader::decode(&mut frame, R::header_version(version));
    let correlation_id = header.map_err(ProtocolError::new)?.correlation_id;
    Ok((correlation_id, R::decode(&mut frame, version).map_err(ProtocolError::new)?))
}
