//! The zigzag varints of Kafka's records.

pub(super) const VARINT_BYTES_MAX: usize = 10;

/// Consumes a zigzag varint from the start of `input`.
#[inline(always)]
pub(super) fn decode_i64(input: &mut &[u8]) -> Option<i64> {
    let zigzag_value = match **input {
        [low_byte @ ..0x80, ref remaining_bytes @ ..] => {
            *input = remaining_bytes;
            u64::from(low_byte)
        }
        [low_byte, high_byte @ ..0x80, ref remaining_bytes @ ..] => {
            *input = remaining_bytes;
            u64::from(low_byte & 0x7f) | u64::from(high_byte) << 7
        }
        _ => decode_unsigned_varint(input)?,
    };
    Some((zigzag_value >> 1) as i64 ^ -((zigzag_value & 1) as i64))
}

fn decode_unsigned_varint(input: &mut &[u8]) -> Option<u64> {
    let varint_length = input.iter().take(VARINT_BYTES_MAX).position(|byte| byte & 0x80 == 0)? + 1;
    let (bytes, remaining_bytes) = input.split_at(varint_length);
    *input = remaining_bytes;
    Some(bytes.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}

/// Consumes a 32-bit varint. Like Kafka, rejects an encoding longer than five bytes.
#[inline(always)]
pub(super) fn decode_i32(input: &mut &[u8]) -> Option<i32> {
    let initial_length = input.len();
    let value = decode_i64(input)?;
    if initial_length - input.len() > 5 { None } else { value.try_into().ok() }
}

fn encode_zigzag(value: i64) -> u64 {
    (value << 1 ^ value >> 63) as u64
}

#[inline(always)]
pub(super) fn encode(output: &mut Vec<u8>, value: i64) {
    let mut remaining_bits = encode_zigzag(value);
    while remaining_bits >= 0x80 {
        output.push(remaining_bits as u8 | 0x80);
        remaining_bits >>= 7;
    }
    output.push(remaining_bits as u8);
}

#[inline(always)]
pub(super) fn encoded_len(value: i64) -> usize {
    (encode_zigzag(value) | 1).ilog2() as usize / 7 + 1
}
