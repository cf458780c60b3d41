//! Encodes and decodes the fields of record keys and values in the internal topics.

use bytes::{Buf, BufMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Maximum length of a group id, member id or transactional id: the limit of a Kafka protocol
/// string.
pub(crate) const NAME_BYTES_MAX: usize = i16::MAX as usize;
const POSTCARD_VALUE_VERSION: i16 = 0;

/// The error for a record of an internal topic that is corrupt or has an unknown format.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("a record of an internal topic is corrupt or was written by a newer release")]
pub struct RecordDecodeError;

pub(crate) fn put_string(output: &mut Vec<u8>, text: &str) {
    output.put_u16(text.len() as u16);
    output.put_slice(text.as_bytes());
}

pub(crate) fn take_string(input: &mut &[u8]) -> Option<String> {
    let string_length = input.try_get_u16().ok()?;
    String::from_utf8(input.split_off(..usize::from(string_length))?.into()).ok()
}

/// Appends `value` to `output`. Postcard encodes unsigned integers as the varints of Kafka's
/// flexible versions.
pub(crate) fn append_postcard(mut output: Vec<u8>, value: &impl Serialize) -> Vec<u8> {
    postcard::to_extend(value, &mut output).expect("postcard serialization into a Vec cannot fail");
    output
}

pub(crate) fn encode_value(value: &impl Serialize) -> Vec<u8> {
    append_postcard(POSTCARD_VALUE_VERSION.to_be_bytes().into(), value)
}

/// Decodes a versioned postcard `value`. Returns `Some(None)` for a tombstone, and `None` if
/// `value` is malformed.
pub(crate) fn decode_value<V: DeserializeOwned>(value: Option<&[u8]>) -> Option<Option<V>> {
    let Some(value) = value else { return Some(None) };
    postcard::from_bytes(value.strip_prefix(&POSTCARD_VALUE_VERSION.to_be_bytes())?).ok().map(Some)
}
