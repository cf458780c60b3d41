//! The operations of the I/O driver, and their results.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::Arc;

use bytes::{Bytes, BytesMut};

use crate::chunks::IOVECS_MAX;
use crate::{ComputeTask, File, FileSlice, Notifier, OpenMode, SendQueue, Socket};

/// One I/O operation. Its output is [`OpOutput::Done`] unless the variant specifies another.
#[derive(Debug)]
#[allow(missing_docs, reason = "the fields are those of the system calls")]
pub enum Op {
    /// Opens `path`. Returns [`OpOutput::File`].
    Open { path: PathBuf, mode: OpenMode },
    /// Drops `file` off the event loop thread, because the last close of an unlinked file frees its
    /// blocks.
    Close { file: Option<File> },
    /// Reads until `buffer` is `length` bytes long or the file ends. Returns [`OpOutput::Bytes`].
    Read { file: File, position: u64, length: usize, buffer: BytesMut },
    /// Writes all chunks of the `FileWrite`, resuming after a short write.
    Write(FileWrite),
    /// Starts writeback of `length` bytes at `position`, without guaranteeing durability. A later
    /// sync reports any writeback error.
    WriteBack { file: File, position: u64, length: u32 },
    /// Makes the completed writes durable: `fdatasync`, or `fsync` for a directory. `is_awaited` is
    /// true if an append is waiting for the sync.
    Sync { file: File, is_directory: bool, is_awaited: bool },
    /// Renames `source_path` to `destination_path`, replacing `destination_path` if it exists.
    Rename { source_path: PathBuf, destination_path: PathBuf },
    /// Unlinks the file or empty directory at `path`.
    Remove { path: PathBuf, is_directory: bool },
    /// Creates the directory `path`, whose parent must exist.
    CreateDirectory { path: PathBuf },
    /// Sets the size of `file` to `length` bytes. Runs on the caller's thread.
    Truncate { file: File, length: u64 },
    /// Lists the directory `path`. Returns [`OpOutput::EntryNames`]. Runs on the caller's thread.
    ListDirectory { path: PathBuf },
    /// Reads the size of the file at `path`. Returns [`OpOutput::FileSize`]. Runs on the caller's
    /// thread.
    FileSize { path: PathBuf },
    /// Returns [`OpOutput::DiskSpace`] for the file system that contains `file`. Runs on the
    /// caller's thread.
    DiskSpace { file: File },
    /// Reads the kernel's boot id. Returns [`OpOutput::BootId`]. Runs on the caller's thread.
    BootId,
    /// Takes an exclusive lock until `file` is closed, or fails with `ResourceBusy`.
    Lock { file: File },
    /// Accepts a connection on `listener`. Returns [`OpOutput::Socket`].
    Accept { listener: Socket },
    /// Appends up to `max_bytes` bytes to `buffer`, within its capacity. Returns [`OpOutput::Bytes`],
    /// or fails with `UnexpectedEof` at the end of the stream.
    Receive { socket: Socket, buffer: BytesMut, max_bytes: usize },
    /// Sends all bytes of `send_queue` on `socket`. A socket may have one `Send` and one `Receive`
    /// in flight.
    Send { socket: Socket, send_queue: SendQueue },
    /// Waits until `notifier` is notified.
    Wait { notifier: Notifier },
    /// Runs the task on a helper thread, or in `submit` if the driver may not spawn one.
    Compute(ComputeTask),
}

/// The readiness event that a blocked operation waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Readiness {
    Readable,
    Writable,
}

impl Op {
    /// Whether the operation makes data durable: a sync, or a write to an `O_DSYNC` file.
    pub(crate) fn is_sync(&self) -> bool {
        match self {
            Self::Write(write) => write.file.is_dsync(),
            _ => matches!(self, Self::Sync { .. }),
        }
    }

    /// Returns the descriptor and event to poll for, or `None` for a disk operation.
    pub(crate) fn get_poll_interest(&self) -> Option<(BorrowedFd<'_>, Readiness)> {
        match self {
            Self::Accept { listener: socket } | Self::Receive { socket, .. } => {
                Some((socket.as_os().as_fd(), Readiness::Readable))
            }
            Self::Send { socket, .. } => Some((socket.as_os().as_fd(), Readiness::Writable)),
            Self::Wait { notifier } => Some((notifier.as_eventfd(), Readiness::Readable)),
            _ => None,
        }
    }
}

impl SendQueue {
    /// Builds an `Op::Read` of up to `max_bytes` bytes of the front file slice, or returns `None`
    /// if the front chunk is not a file slice. Pass the bytes read to
    /// [`replace_front_bytes`](Self::replace_front_bytes).
    pub fn build_front_read(&self, max_bytes: usize) -> Option<Op> {
        let FileSlice { file, position, length, .. } = self.peek_file_slice()?.clone();
        let length = length.min(max_bytes);
        Some(Op::Read { file, position, length, buffer: BytesMut::with_capacity(length) })
    }
}

/// A vectored write and its progress.
#[derive(Debug)]
pub struct FileWrite {
    pub(crate) file: File,
    pub(crate) position: u64,
    chunks: Arc<[Bytes]>,
    chunk_index: usize,
    chunk_position: usize,
}

impl FileWrite {
    /// Creates a write of `chunks`, contiguously from `position`.
    pub fn new(file: File, position: u64, chunks: Arc<[Bytes]>) -> Self {
        let mut file_write = Self { file, position, chunks, chunk_index: 0, chunk_position: 0 };
        file_write.advance(0);
        file_write
    }

    /// Whether the write goes only to the page cache, and has at most `max_bytes` in total.
    pub(crate) fn is_within_inline_limit(&self, max_bytes: usize) -> bool {
        !self.file.is_dsync() && self.chunks.iter().map(Bytes::len).sum::<usize>() <= max_bytes
    }

    pub(crate) fn is_complete(&self) -> bool {
        self.chunk_index == self.chunks.len()
    }

    pub(crate) fn iter_io_slices(&self) -> impl Iterator<Item = IoSlice<'_>> {
        let mut skipped_bytes = self.chunk_position;
        self.chunks[self.chunk_index..]
            .iter()
            .take(IOVECS_MAX)
            .map(move |chunk| IoSlice::new(&chunk[std::mem::take(&mut skipped_bytes)..]))
    }

    pub(crate) fn advance(&mut self, byte_count: usize) {
        self.position += byte_count as u64;
        self.chunk_position += byte_count;
        while let Some(chunk) = self.chunks.get(self.chunk_index)
            && self.chunk_position >= chunk.len()
        {
            self.chunk_position -= chunk.len();
            self.chunk_index += 1;
        }
    }
}

/// The value of a successful operation.
#[derive(Debug)]
pub enum OpOutput {
    /// The operation has no output value.
    Done,
    /// An opened file.
    File(File),
    /// An accepted connection.
    Socket(Socket),
    /// The operation's buffer, with the read or received bytes appended.
    Bytes(BytesMut),
    /// The entry names of a directory, unordered. Names that are not UTF-8 are omitted.
    EntryNames(Vec<String>),
    /// The size of a file, in bytes.
    FileSize(u64),
    /// The free and total space of a file system.
    DiskSpace(DiskSpace),
    /// The kernel's boot id.
    BootId(String),
}

/// The free and total space of a file system.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskSpace {
    /// The bytes available to an unprivileged user.
    pub free_bytes: u64,
    /// The capacity of the file system, in bytes.
    pub total_bytes: u64,
}

/// A finished operation.
#[derive(Debug)]
pub struct Completion {
    /// The token under which the operation was submitted.
    pub token: u64,
    /// The operation's output or error.
    pub result: io::Result<OpOutput>,
}
