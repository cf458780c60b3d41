//! Kafka's field types, in the classic and the flexible encoding, for the custom Produce and Fetch codecs.

use std::ops::Range;

use bytes::BufMut;
use uuid::Uuid;

/// The maximum length of an array in a request, and the maximum number of partitions in a request.
pub const ARRAY_LENGTH_MAX: usize = 100_000;
/// The size of a frame's length prefix, in bytes.
pub const LENGTH_BYTES: usize = 4;

/// A frame that violates the Kafka protocol.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ProtocolError(pub Box<str>);

impl ProtocolError {
    #[cold]
    pub(crate) fn new(message: impl ToString) -> Self {
        Self(message.to_string().into())
    }
}

/// A topic name or topic id from a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TopicRef<'a> {
    /// The topic name, which has not been validated.
    Name(&'a [u8]),
    /// The topic id.
    Id(Uuid),
}

impl<'a> TopicRef<'a> {
    /// Interprets the request field `identifier` as a topic id if `uses_topic_id` is true, and
    /// otherwise as a name.
    #[inline]
    pub fn from_identifier(identifier: &'a [u8], uses_topic_id: bool) -> Self {
        match identifier.try_into() {
            Ok(id) if uses_topic_id => Self::Id(Uuid::from_bytes(id)),
            _ => Self::Name(identifier),
        }
    }
}

pub(crate) struct FieldReader<'a> {
    bytes: &'a [u8],
    pub(crate) position: usize,
    pub(crate) is_flexible: bool,
}

impl<'a> FieldReader<'a> {
    pub(crate) fn new(bytes: &'a [u8], is_flexible: bool) -> Self {
        Self { bytes, position: 0, is_flexible }
    }

    /// Skips `length` bytes, and returns their range in the frame.
    #[inline]
    pub(crate) fn read_range(&mut self, length: usize) -> Result<Range<usize>, ProtocolError> {
        if length > self.bytes.len() - self.position {
            return Err(ProtocolError::new("the frame ends inside a field"));
        }
        self.position += length;
        Ok(self.position - length..self.position)
    }

    #[inline]
    pub(crate) fn read_fixed_bytes<const N: usize>(&mut self) -> Result<[u8; N], ProtocolError> {
        let range = self.read_range(N)?;
        Ok(self.bytes[range].try_into().expect("the range has N bytes"))
    }

    #[inline]
    pub(crate) fn read_i16(&mut self) -> Result<i16, ProtocolError> {
        self.read_fixed_bytes().map(i16::from_be_bytes)
    }

    #[inline]
    pub(crate) fn read_i32(&mut self) -> Result<i32, ProtocolError> {
        self.read_fixed_bytes().map(i32::from_be_bytes)
    }

    #[inline]
    pub(crate) fn read_i64(&mut self) -> Result<i64, ProtocolError> {
        self.read_fixed_bytes().map(i64::from_be_bytes)
    }

    #[inline(always)]
    fn read_varint(&mut self) -> Result<usize, ProtocolError> {
        match self.read_fixed_bytes()? {
            [byte @ ..0x80] => Ok(byte.into()),
            [first_byte] => self.read_varint_continuation(usize::from(first_byte & 0x7f)),
        }
    }

    fn read_varint_continuation(&mut self, mut value: usize) -> Result<usize, ProtocolError> {
        for shift in [7, 14, 21, 28] {
            let [byte] = self.read_fixed_bytes()?;
            value |= usize::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value);
            }
        }
        Err(ProtocolError::new("a varint is longer than five bytes"))
    }

    /// Reads the length of an array or a byte string. Returns `None` for null.
    #[inline(always)]
    fn read_length(&mut self) -> Result<Option<usize>, ProtocolError> {
        Ok(if self.is_flexible {
            self.read_varint()?.checked_sub(1)
        } else {
            self.read_i32()?.try_into().ok()
        })
    }

    #[inline(always)]
    pub(crate) fn read_array_length(&mut self) -> Result<usize, ProtocolError> {
        match self.read_length()? {
            Some(length) if length <= ARRAY_LENGTH_MAX => Ok(length),
            Some(_) => Err(build_array_limit_error()),
            None => Err(ProtocolError::new("a non-nullable array is null")),
        }
    }

    /// Reads the length of an array whose entries follow `first_index` entries of earlier arrays,
    /// and returns their indexes. `ARRAY_LENGTH_MAX` limits the total.
    #[inline(always)]
    pub(crate) fn read_nested_array_range(
        &mut self,
        first_index: usize,
    ) -> Result<Range<usize>, ProtocolError> {
        let end_index = first_index + self.read_array_length()?;
        if end_index > ARRAY_LENGTH_MAX {
            Err(build_array_limit_error())
        } else {
            Ok(first_index..end_index)
        }
    }

    /// Returns the range of a topic's id if `uses_topic_id` is true, and otherwise of its name.
    #[inline(always)]
    pub(crate) fn read_topic_identifier(
        &mut self,
        uses_topic_id: bool,
    ) -> Result<Range<usize>, ProtocolError> {
        match uses_topic_id {
            true => self.read_range(size_of::<Uuid>()),
            false => {
                self.read_string()?.ok_or_else(|| ProtocolError::new("a topic's name is null"))
            }
        }
    }

    #[inline]
    pub(crate) fn read_bytes(&mut self) -> Result<Option<Range<usize>>, ProtocolError> {
        self.read_length()?.map(|length| self.read_range(length)).transpose()
    }

    #[inline(always)]
    pub(crate) fn read_string(&mut self) -> Result<Option<Range<usize>>, ProtocolError> {
        match if self.is_flexible {
            self.read_varint()?.checked_sub(1)
        } else {
            self.read_i16()?.try_into().ok()
        } {
            Some(length) if length > i16::MAX as usize => {
                Err(ProtocolError::new("a string is longer than 32767 bytes"))
            }
            length => length.map(|length| self.read_range(length)).transpose(),
        }
    }

    /// Skips the tagged fields at the end of a flexible structure.
    #[inline(always)]
    pub(crate) fn skip_tagged_fields(&mut self) -> Result<(), ProtocolError> {
        if self.is_flexible {
            for _ in 0..self.read_varint()? {
                self.read_varint()?;
                let length = self.read_varint()?;
                self.read_range(length)?;
            }
        }
        Ok(())
    }
}

#[cold]
pub(crate) fn build_array_limit_error() -> ProtocolError {
    ProtocolError::new(format_args!(
        "the message exceeds the limit of {ARRAY_LENGTH_MAX} array entries"
    ))
}

pub(crate) struct FieldWriter<'a> {
    pub(crate) bytes: &'a mut Vec<u8>,
    pub(crate) is_flexible: bool,
}

impl FieldWriter<'_> {
    #[inline]
    fn write_varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.bytes.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.bytes.push(value as u8);
    }

    /// Writes the `length` of an array or a byte string. A `length` of `None` encodes null.
    #[inline]
    pub(crate) fn write_length(&mut self, length: Option<usize>) {
        match self.is_flexible {
            true => self.write_varint(length.map_or(0, |length| length + 1)),
            false => self.bytes.put_i32(length.map_or(-1, |length| length as i32)),
        }
    }

    #[inline]
    pub(crate) fn write_string(&mut self, string: Option<&[u8]>) {
        match self.is_flexible {
            true => self.write_length(string.map(<[u8]>::len)),
            false => self.bytes.put_i16(string.map_or(-1, |string| string.len() as i16)),
        }
        self.bytes.extend_from_slice(string.unwrap_or_default());
    }

    #[inline]
    pub(crate) fn write_topic(&mut self, topic: TopicRef<'_>) {
        match topic {
            TopicRef::Name(name) => self.write_string(Some(name)),
            TopicRef::Id(id) => self.bytes.extend_from_slice(id.as_bytes()),
        }
    }

    /// Writes an empty set of tagged fields, which ends a flexible structure.
    #[inline]
    pub(crate) fn write_tagged_fields(&mut self) {
        if self.is_flexible {
            self.bytes.push(0);
        }
    }

    /// Writes a placeholder length prefix and a response header. [`set_frame_length`] sets the length later.
    #[inline]
    pub(crate) fn write_response_header(&mut self, correlation_id: i32) {
        self.bytes.put_i32(0);
        self.bytes.put_i32(correlation_id);
        self.write_tagged_fields();
    }
}

/// Sets the length prefix of `frame`. `extra_bytes` counts the payload that is sent from other buffers.
#[inline]
pub(crate) fn set_frame_length(frame: &mut [u8], extra_bytes: usize) {
    let length = (frame.len() + extra_bytes - LENGTH_BYTES) as i32;
    frame[..LENGTH_BYTES].copy_from_slice(&length.to_be_bytes());
}
