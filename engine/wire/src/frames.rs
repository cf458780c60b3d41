//! Splits a socket's byte stream into frames without copying them.
//!
//! Frames below `LARGE_FRAME_BYTES` (64 KiB) share one receive buffer. A larger frame gets a dedicated buffer that
//! grows with the received bytes, so that a length prefix alone cannot allocate more than `PREALLOCATION_BYTES_MAX`.

use bytes::{Buf, BytesMut};
use uringlog_io::{Op, Socket};

use crate::fields::LENGTH_BYTES;

const LARGE_FRAME_BYTES: usize = 64 << 10;
/// The extra capacity of a dedicated frame buffer, so that one read also returns the next frame's length prefix.
const LOOKAHEAD_BYTES: usize = 64;
/// The buffer capacity for the first read after a frame of at least `LARGE_FRAME_BYTES`. It is only 4 KiB, since the
/// bytes will likely be copied to the next frame's dedicated buffer.
const PROBE_BYTES: usize = 4096;
/// The maximum number of bytes allocated for a frame based only on its length prefix.
const PREALLOCATION_BYTES_MAX: usize = 2 << 20;

/// The received bytes of one connection that have not been returned as frames yet.
#[derive(Debug, Default)]
pub struct FrameBuffer {
    bytes: BytesMut,
    is_after_large_frame: bool,
}

impl FrameBuffer {
    /// Returns the next frame's length prefix, and the part of its payload that has been received.
    #[inline]
    pub fn peek_frame(&self) -> Option<(usize, &[u8])> {
        let (payload_length, payload) = self.bytes.split_first_chunk()?;
        let payload_length = u32::from_be_bytes(*payload_length) as usize;
        Some((payload_length, &payload[..payload_length.min(payload.len())]))
    }

    /// Removes and returns the next frame's payload, if it is complete.
    #[inline]
    pub fn take_frame(&mut self) -> Option<BytesMut> {
        let (payload_length, _) = self
            .peek_frame()
            .filter(|(payload_length, payload)| payload.len() == *payload_length)?;
        self.bytes.advance(LENGTH_BYTES);
        let frame = self.bytes.split_to(payload_length);
        self.is_after_large_frame = payload_length >= LARGE_FRAME_BYTES;
        if self.is_after_large_frame && self.bytes.len() <= LOOKAHEAD_BYTES {
            // Drops the reference from `self.bytes` to the dedicated buffer, so that the buffer is freed with `frame`.
            self.bytes = BytesMut::from(&self.bytes[..]);
        }
        Some(frame)
    }

    /// Returns the received and total byte counts of the next frame, if its length is at least `LARGE_FRAME_BYTES` (64
    /// KiB).
    #[inline]
    pub fn get_large_frame_progress(&self) -> Option<(usize, usize)> {
        let (payload_length, payload) =
            self.peek_frame().filter(|(payload_length, _)| *payload_length >= LARGE_FRAME_BYTES)?;
        Some((payload.len(), payload_length))
    }

    /// Builds a receive operation of up to `read_bytes_max` bytes. `self` must not contain a complete frame.
    ///
    /// The operation owns the buffer until it is passed to [`restore_buffer`](Self::restore_buffer).
    pub fn prepare_receive(&mut self, socket: &Socket, read_bytes_max: usize) -> Op {
        let buffered_bytes = self.bytes.len();
        let capacity = self.bytes.capacity();
        let new_capacity = match self
            .peek_frame()
            .map(|(payload_length, _)| LENGTH_BYTES + payload_length)
        {
            Some(frame_bytes) if frame_bytes >= LARGE_FRAME_BYTES + LENGTH_BYTES => {
                let target_capacity =
                    frame_bytes.min(PREALLOCATION_BYTES_MAX.max(2 * buffered_bytes));
                (capacity < target_capacity.min(buffered_bytes + read_bytes_max))
                    .then_some(target_capacity + LOOKAHEAD_BYTES)
            }
            None if self.is_after_large_frame => (capacity < PROBE_BYTES).then_some(PROBE_BYTES),
            frame_bytes => {
                let min_capacity = frame_bytes.unwrap_or(buffered_bytes + read_bytes_max / 8);
                let max_capacity = read_bytes_max.max(frame_bytes.unwrap_or(0));
                // Reusing the start of the buffer, once no frame refers to it, avoids cache misses.
                let has_capacity = self.bytes.try_reclaim(max_capacity - buffered_bytes)
                    || self.bytes.capacity() >= min_capacity;
                (!has_capacity).then_some(max_capacity)
            }
        };
        if let Some(capacity) = new_capacity {
            let mut new_buffer = BytesMut::with_capacity(capacity);
            new_buffer.extend_from_slice(&self.bytes);
            self.bytes = new_buffer;
        }
        Op::Receive {
            socket: socket.clone(),
            buffer: std::mem::take(&mut self.bytes),
            max_bytes: read_bytes_max,
        }
    }

    /// Copies decrypted `bytes` into the buffer, and reserves space for `additional_bytes` more.
    pub(crate) fn append_bytes(&mut self, bytes: &[u8], additional_bytes: usize) {
        if self.bytes.capacity() - self.bytes.len() < bytes.len() {
            let missing_bytes = self
                .peek_frame()
                .map_or(0, |(payload_length, payload)| payload_length - payload.len());
            self.bytes.reserve(
                (bytes.len() + additional_bytes).max(missing_bytes.min(PREALLOCATION_BYTES_MAX)),
            );
        }
        self.bytes.extend_from_slice(bytes);
    }

    /// Restores `bytes`, the buffer that a completed receive operation returned, as the frame buffer.
    pub fn restore_buffer(&mut self, bytes: BytesMut) {
        self.bytes = bytes;
    }
}
