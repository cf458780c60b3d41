//! The ordered memory buffers and file slices of one socket send.
//!
//! sendfile blocks on a page cache miss, so the event loop thread sends only slices marked
//! `is_likely_cached`. The back end offloads the others to a worker.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::unix::fs::FileExt;

use bytes::{Buf, Bytes, BytesMut};

use crate::chunks::{COPY_THRESHOLD_BYTES, IOVECS_MAX};
use crate::file_read::{ThreadKind, read_file};
use crate::{File, IoCounters};

/// The maximum length of a file slice that is copied into memory and sent with the adjacent
/// buffers. Up to this length, the copy uses less CPU time than a separate sendfile call.
const READ_SLICE_BYTES_MAX: usize = 32 << 10;
/// The maximum number of file slice bytes that one send reads into memory.
const READ_TOTAL_BYTES_MAX: usize = 256 << 10;

/// A byte range of an open file. The bytes must never change, because the socket still references
/// the file's pages after the send has completed.
#[derive(Clone, Debug)]
pub struct FileSlice {
    /// The file that contains the range.
    pub file: File,
    /// The byte position at which the range starts.
    pub position: u64,
    /// The length of the range, in bytes.
    pub length: usize,
    /// Whether the range is assumed to be in the page cache, so that the event loop thread may send
    /// it without blocking.
    pub is_likely_cached: bool,
}

impl FileSlice {
    /// Reads the first `length` bytes of the range, into a buffer that is not zeroed first.
    fn read_prefix(&self, length: usize) -> io::Result<Bytes> {
        let mut buffer = BytesMut::with_capacity(length);
        read_file(&self.file, self.position, length, &mut buffer, ThreadKind::Worker)?;
        if buffer.len() == length { Ok(buffer.freeze()) } else { Err(build_short_file_error()) }
    }

    fn should_read_inline(&self) -> bool {
        self.is_likely_cached && self.length <= READ_SLICE_BYTES_MAX
    }
}

#[derive(Debug)]
enum SendChunk {
    Memory(Bytes),
    File(FileSlice),
}

/// The buffers and file slices of one [`Op::Send`](crate::Op::Send).
#[derive(Debug, Default)]
pub struct SendQueue {
    chunks: VecDeque<SendChunk>,
    tail_buffer: BytesMut,
    unsent_bytes: usize,
    is_zero_copy_disabled: bool,
}

impl SendQueue {
    /// Appends `bytes`, copying them only if they are shorter than 2 KiB.
    pub fn push(&mut self, bytes: Bytes) {
        if bytes.len() < COPY_THRESHOLD_BYTES {
            self.extend_from_slice(&bytes);
        } else {
            self.unsent_bytes += bytes.len();
            self.freeze_tail();
            self.chunks.push_back(SendChunk::Memory(bytes));
        }
    }

    /// Appends a copy of `bytes`.
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        self.unsent_bytes += bytes.len();
        self.tail_buffer.extend_from_slice(bytes);
    }

    /// Appends the file range `slice`, unless it is empty.
    pub fn push_file(&mut self, slice: FileSlice) {
        if slice.length > 0 {
            self.unsent_bytes += slice.length;
            self.freeze_tail();
            self.chunks.push_back(SendChunk::File(slice));
        }
    }

    /// Returns the number of unsent bytes.
    pub fn len(&self) -> usize {
        self.unsent_bytes
    }

    /// Estimates the queue's memory use in bytes: its buffers, plus the file slices that
    /// `prepare_send` will read into memory.
    pub fn estimate_memory_bytes(&self) -> usize {
        let mut buffered_bytes = self.tail_buffer.len();
        let mut read_bytes = 0;
        for chunk in &self.chunks {
            match chunk {
                SendChunk::Memory(bytes) => buffered_bytes += bytes.len(),
                SendChunk::File(slice) if slice.should_read_inline() => read_bytes += slice.length,
                SendChunk::File(_) => {}
            }
        }
        buffered_bytes + read_bytes.min(READ_TOTAL_BYTES_MAX)
    }

    /// Moves bytes from the front of the queue to `output`, until `output` is `max_bytes` bytes long or
    /// the next slice is not `is_likely_cached`.
    pub fn drain_into(&mut self, output: &mut Vec<u8>, max_bytes: usize) -> io::Result<()> {
        self.freeze_tail();
        while let start_position = output.len()
            && start_position < max_bytes
        {
            match self.chunks.front() {
                Some(SendChunk::Memory(bytes)) => {
                    output.extend_from_slice(&bytes[..bytes.len().min(max_bytes - start_position)])
                }
                Some(SendChunk::File(slice)) if slice.is_likely_cached => {
                    output.resize(max_bytes.min(start_position + slice.length), 0);
                    slice
                        .file
                        .as_os()
                        .read_exact_at(&mut output[start_position..], slice.position)?;
                }
                _ => break,
            }
            self.advance(output.len() - start_position);
        }
        Ok(())
    }

    /// Replaces the first `bytes.len()` bytes of the front file slice with their in-memory copy
    /// `bytes`.
    pub fn replace_front_bytes(&mut self, bytes: Bytes) -> io::Result<()> {
        if bytes.is_empty() {
            return Err(build_short_file_error());
        }
        self.advance(bytes.len());
        self.unsent_bytes += bytes.len();
        self.chunks.push_front(SendChunk::Memory(bytes));
        Ok(())
    }

    /// Whether the queue has no unsent bytes.
    pub fn is_empty(&self) -> bool {
        self.unsent_bytes == 0
    }

    fn freeze_tail(&mut self) {
        if !self.tail_buffer.is_empty() {
            self.chunks.push_back(SendChunk::Memory(self.tail_buffer.split().freeze()));
        }
    }

    /// Freezes the queue for submission, and reads `is_likely_cached` slices of up to
    /// `READ_SLICE_BYTES_MAX` into memory.
    pub(crate) fn prepare_send(&mut self, zero_copy: bool, counters: &mut IoCounters) {
        self.freeze_tail();
        self.is_zero_copy_disabled = !zero_copy;
        let mut total_read_bytes = 0;
        for chunk in &mut self.chunks {
            let SendChunk::File(slice) = chunk else { continue };
            // If the read fails, the slice stays queued and its send reports the error.
            if slice.should_read_inline()
                && total_read_bytes < READ_TOTAL_BYTES_MAX
                && let Ok(bytes) = slice.read_prefix(slice.length)
            {
                total_read_bytes += bytes.len();
                *chunk = SendChunk::Memory(bytes);
            }
        }
        counters.read_bytes += total_read_bytes as u64;
    }

    pub(crate) fn chunk_count(&self) -> usize {
        self.chunks.len()
    }

    pub(crate) fn has_only_memory_chunks(&self) -> bool {
        self.chunks.iter().all(|chunk| matches!(chunk, SendChunk::Memory(_)))
    }

    /// Iterates over the memory chunks before the first file slice.
    pub(crate) fn iter_io_slices(&self) -> impl Iterator<Item = IoSlice<'_>> {
        self.chunks.iter().take(IOVECS_MAX).map_while(|chunk| match chunk {
            SendChunk::Memory(bytes) => Some(IoSlice::new(bytes)),
            SendChunk::File(_) => None,
        })
    }

    pub(crate) fn peek_file_slice(&self) -> Option<&FileSlice> {
        match self.chunks.front() {
            Some(SendChunk::File(slice)) => Some(slice),
            _ => None,
        }
    }

    pub(crate) fn advance(&mut self, mut byte_count: usize) {
        self.unsent_bytes -= byte_count;
        while byte_count > 0 {
            match self.chunks.front_mut() {
                Some(SendChunk::Memory(buffer)) if byte_count < buffer.len() => {
                    return buffer.advance(byte_count);
                }
                Some(SendChunk::File(slice)) if byte_count < slice.length => {
                    slice.position += byte_count as u64;
                    slice.length -= byte_count;
                    return;
                }
                Some(SendChunk::Memory(buffer)) => byte_count -= buffer.len(),
                Some(SendChunk::File(slice)) => byte_count -= slice.length,
                None => unreachable!("advanced {byte_count} bytes past the end of the send queue"),
            }
            self.chunks.pop_front();
        }
    }

    /// If `is_zero_copy_disabled` is set and the front chunk is a file slice, reads up to
    /// `READ_TOTAL_BYTES_MAX` bytes of that slice into memory.
    pub(crate) fn copy_front_slice(&mut self, counters: &mut IoCounters) -> io::Result<()> {
        if !self.is_zero_copy_disabled {
            return Ok(());
        }
        let Some(slice) = self.peek_file_slice() else { return Ok(()) };
        let bytes = slice.read_prefix(slice.length.min(READ_TOTAL_BYTES_MAX))?;
        counters.read_bytes += bytes.len() as u64;
        self.replace_front_bytes(bytes)
    }
}

pub(crate) fn build_short_file_error() -> io::Error {
    io::Error::new(
        io::ErrorKind::InvalidData,
        "the file slice to send extends past the end of its file",
    )
}
