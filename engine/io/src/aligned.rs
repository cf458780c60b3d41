//! Buffers for `O_DIRECT` reads and writes.

use bytes::{Buf, BytesMut};

/// The alignment of the position, length and buffer address of an `O_DIRECT` operation.
pub const DIRECT_ALIGNMENT: usize = 4096;

/// Allocates an empty buffer whose address is a multiple of [`DIRECT_ALIGNMENT`]. The address stays
/// aligned while the buffer's length is at most `capacity`.
pub fn allocate_aligned_buffer(capacity: usize) -> BytesMut {
    let mut buffer = BytesMut::with_capacity(capacity + DIRECT_ALIGNMENT);
    let padding_bytes = buffer.as_ptr().addr().wrapping_neg() % DIRECT_ALIGNMENT;
    buffer.resize(padding_bytes, 0);
    buffer.advance(padding_bytes);
    buffer
}
