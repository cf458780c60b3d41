//! A list of buffers for one vectored write.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};

/// The length below which a buffer is copied into `tail_buffer`. The copy costs less than a
/// separate iovec, and releases the source buffer.
pub(crate) const COPY_THRESHOLD_BYTES: usize = 2048;
/// The maximum number of iovecs that Linux accepts in one system call (`UIO_MAXIOV`).
pub(crate) const IOVECS_MAX: usize = 1024;

/// A sequence of buffers for a vectored write. Adjacent buffers shorter than `COPY_THRESHOLD_BYTES`
/// (2 KiB) are coalesced, and other buffers are not copied.
#[derive(Debug, Default)]
pub struct ChunkList {
    frozen_chunks: Vec<Bytes>,
    tail_buffer: BytesMut,
    total_bytes: usize,
}

impl ChunkList {
    /// Appends `bytes`, with a copy only if the length is below `COPY_THRESHOLD_BYTES` (2 KiB).
    pub fn push(&mut self, bytes: impl AsRef<[u8]> + Into<Bytes>) {
        if bytes.as_ref().len() < COPY_THRESHOLD_BYTES {
            self.extend_from_slice(bytes.as_ref());
        } else {
            self.total_bytes += bytes.as_ref().len();
            self.freeze_tail();
            self.frozen_chunks.push(bytes.into());
        }
    }

    /// Appends a copy of `bytes`.
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.total_bytes += bytes.len();
        self.tail_buffer.extend_from_slice(bytes);
    }

    /// Returns the total length of the buffers, in bytes.
    pub fn len(&self) -> usize {
        self.total_bytes
    }

    /// Whether the list contains no bytes.
    pub fn is_empty(&self) -> bool {
        self.total_bytes == 0
    }

    /// Returns the buffers in the order in which they were appended.
    pub fn freeze(mut self) -> Arc<[Bytes]> {
        self.freeze_tail();
        self.frozen_chunks.into()
    }

    fn freeze_tail(&mut self) {
        if !self.tail_buffer.is_empty() {
            self.frozen_chunks.push(self.tail_buffer.split().freeze());
        }
    }
}
