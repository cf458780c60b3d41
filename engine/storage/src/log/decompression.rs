//! Decompresses stored batches for a job, without blocking the event loop for long.

use bytes::Bytes;
use uringlog_io::Disk;

use crate::batch::{BatchHeader, HEADER_BYTES};
use crate::codec::{COMPRESSION_COST_FACTOR, Codec, DecompressError};

/// The cost, in decompressed bytes, that a job spends on the event loop thread between two
/// batches that it processes on the helper thread.
const INLINE_BYTES_MAX: usize = 512 << 10;

pub(crate) struct BatchDecompressor {
    /// The cost of processing one decompressed byte.
    cost_factor: usize,
    inline_bytes: usize,
    scratch_buffer: Vec<u8>,
}

impl BatchDecompressor {
    pub(crate) fn new(recompresses_records: bool) -> Self {
        let cost_factor = if recompresses_records { COMPRESSION_COST_FACTOR } else { 1 };
        Self { cost_factor, inline_bytes: 0, scratch_buffer: Vec::new() }
    }

    /// Returns the result of `process_body` for the decompressed records of `batch`, or `None` if
    /// they cannot be decompressed. There is no size limit, because `batch` was validated on append.
    pub(crate) async fn process_batch<T: Send + 'static>(
        &mut self,
        disk: &Disk,
        header: &BatchHeader,
        batch: Bytes,
        process_body: impl FnOnce(&[u8]) -> Option<T> + Send + 'static,
    ) -> Option<T> {
        let codec = header.codec()?;
        let body = batch.slice(HEADER_BYTES..);
        if codec == Codec::None {
            return process_body(&body);
        }
        self.inline_bytes += codec.get_setup_cost_bytes(&body);
        let max_bytes = INLINE_BYTES_MAX.saturating_sub(self.inline_bytes) / self.cost_factor;
        match codec.decompress(&body, max_bytes, &mut self.scratch_buffer) {
            Ok(decompressed_body) => {
                self.inline_bytes += decompressed_body.len() * self.cost_factor;
                process_body(decompressed_body)
            }
            Err(DecompressError::TooLarge(_)) => {
                self.inline_bytes = 0;
                disk.compute(move || {
                    process_body(codec.decompress(&body, usize::MAX, &mut Vec::new()).ok()?)
                })
                .await
            }
            Err(DecompressError::Malformed(_)) => None,
        }
    }
}
