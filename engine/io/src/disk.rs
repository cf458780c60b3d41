//! The I/O driver's file operations, as `async` functions for a [job](crate::JobSet) to await.

use std::cell::Cell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, mpsc};
use std::task::Poll;

use bytes::{Bytes, BytesMut};

use crate::aligned::{DIRECT_ALIGNMENT, allocate_aligned_buffer};
use crate::path_error::{add_path, get_errno};
use crate::{ComputeTask, DiskSpace, File, FileWrite, Op, OpOutput, OpenMode};

/// Passes an `Op` from a job to its `JobSet` in `request`, and the result in `response`. Only one
/// job is polled at a time, so all jobs share both cells.
#[derive(Default)]
struct OpChannel {
    request: Cell<Option<Op>>,
    response: Cell<Option<io::Result<OpOutput>>>,
}

/// A job's handle to the file system. The error of an operation on a path includes the path.
#[derive(Clone)]
pub struct Disk(Rc<OpChannel>);

/// Unwraps `$output`, which must be the `OpOutput` variant `$variant`.
macro_rules! unwrap_output {
    ($output:expr, $variant:path) => {
        match $output {
            $variant(value) => Ok(value),
            other => unreachable!("expected {}, got {other:?}", stringify!($variant)),
        }
    };
}

impl Disk {
    pub(crate) fn new() -> Self {
        Self(Rc::default())
    }

    pub(crate) fn take_request(&self) -> Option<Op> {
        self.0.request.take()
    }

    pub(crate) fn set_response(&self, response: io::Result<OpOutput>) {
        self.0.response.set(Some(response));
    }

    async fn execute_op(&self, op: Op) -> io::Result<OpOutput> {
        self.0.request.set(Some(op));
        std::future::poll_fn(|_| self.0.response.take().map_or(Poll::Pending, Poll::Ready)).await
    }

    async fn execute_path_op(&self, path: &Path, op: Op) -> io::Result<OpOutput> {
        self.execute_op(op).await.map_err(|error| add_path(path, error))
    }

    /// Returns the result of `function`, which runs as an [`Op::Compute`]. A panic in `function`
    /// resumes in the job.
    pub async fn compute<T: Send + 'static>(
        &self,
        function: impl FnOnce() -> T + Send + 'static,
    ) -> T {
        let (result_sender, result_receiver) = mpsc::channel();
        let run_task =
            move || _ = result_sender.send(panic::catch_unwind(AssertUnwindSafe(function)));
        // If the wait fails, `recv` blocks until the task has run.
        let _ = self.execute_op(Op::Compute(ComputeTask(Box::new(run_task)))).await;
        let result = result_receiver.recv().expect("the driver runs every task");
        result.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    /// Opens the file at `path` with the flags of `mode`.
    pub async fn open(&self, path: &Path, mode: OpenMode) -> io::Result<File> {
        unwrap_output!(
            self.execute_path_op(path, Op::Open { path: path.into(), mode }).await?,
            OpOutput::File
        )
    }

    /// Drops `file`. If no other handle exists, the descriptor is closed off the event loop thread.
    pub async fn close(&self, file: File) -> io::Result<()> {
        self.execute_op(Op::Close { file: Some(file) }).await.map(drop)
    }

    /// Reads `length` bytes of `file` at `position`, or fewer at the end of the file.
    pub async fn read(&self, file: &File, position: u64, length: usize) -> io::Result<Bytes> {
        if !file.is_direct() {
            return self.read_into(file, position, length, BytesMut::new()).await;
        }
        let prefix_length = (position % DIRECT_ALIGNMENT as u64) as usize;
        let aligned_position = position - prefix_length as u64;
        let aligned_length = (prefix_length + length).next_multiple_of(DIRECT_ALIGNMENT);
        let buffer = allocate_aligned_buffer(aligned_length);
        let aligned_bytes = self.read_into(file, aligned_position, aligned_length, buffer).await?;
        Ok(aligned_bytes.slice(
            prefix_length.min(aligned_bytes.len())..aligned_bytes.len().min(prefix_length + length),
        ))
    }

    async fn read_into(
        &self,
        file: &File,
        position: u64,
        length: usize,
        buffer: BytesMut,
    ) -> io::Result<Bytes> {
        let op = Op::Read { file: file.clone(), position, length, buffer };
        unwrap_output!(self.execute_op(op).await?, OpOutput::Bytes).map(BytesMut::freeze)
    }

    /// Writes all of `bytes` to `file` at `position`.
    pub async fn write(&self, file: &File, position: u64, bytes: Bytes) -> io::Result<()> {
        self.write_chunks(file, position, Arc::new([bytes])).await
    }

    /// Writes `chunks` contiguously to `file`, starting at `position`.
    pub async fn write_chunks(
        &self,
        file: &File,
        position: u64,
        chunks: Arc<[Bytes]>,
    ) -> io::Result<()> {
        self.execute_op(Op::Write(FileWrite::new(file.clone(), position, chunks))).await.map(drop)
    }

    /// Starts writeback of `length` bytes of `file` at `position`, so that a later sync flushes
    /// fewer dirty pages.
    pub async fn start_writeback(&self, file: &File, position: u64, length: u32) -> io::Result<()> {
        self.execute_op(Op::WriteBack { file: file.clone(), position, length }).await.map(drop)
    }

    /// Makes the data and length of `file` durable (`fdatasync`), but not its directory entry.
    pub async fn sync(&self, file: &File) -> io::Result<()> {
        self.sync_file(file, false).await
    }

    /// Like [`sync`](Self::sync). `is_awaited` is true if an append is waiting for the sync, which
    /// a [blocking](crate::Io::set_blocking) driver then runs inline.
    pub async fn sync_file(&self, file: &File, is_awaited: bool) -> io::Result<()> {
        self.execute_op(Op::Sync { file: file.clone(), is_directory: false, is_awaited })
            .await
            .map(drop)
    }

    /// Makes the entries of the directory at `path` durable.
    pub async fn sync_directory(&self, path: &Path) -> io::Result<()> {
        let file = self.open(path, OpenMode::Read).await?;
        self.execute_path_op(path, Op::Sync { file, is_directory: true, is_awaited: false })
            .await
            .map(drop)
    }

    /// Makes the entries of the open `directory` durable.
    pub async fn sync_open_directory(&self, directory: &File) -> io::Result<()> {
        self.execute_op(Op::Sync { file: directory.clone(), is_directory: true, is_awaited: false })
            .await
            .map(drop)
    }

    /// Renames the file `source_path` to `destination_path`, replacing `destination_path` if it exists.
    pub async fn rename(&self, source_path: &Path, destination_path: &Path) -> io::Result<()> {
        self.execute_path_op(
            source_path,
            Op::Rename {
                source_path: source_path.into(),
                destination_path: destination_path.into(),
            },
        )
        .await
        .map(drop)
    }

    /// Unlinks the file at `path`. Succeeds if the file does not exist.
    pub async fn remove_file(&self, path: &Path) -> io::Result<()> {
        self.remove_path(path, false).await
    }

    /// Removes the empty directory at `path`. Succeeds if the directory does not exist.
    pub async fn remove_directory(&self, path: &Path) -> io::Result<()> {
        self.remove_path(path, true).await
    }

    async fn remove_path(&self, path: &Path, is_directory: bool) -> io::Result<()> {
        match self.execute_path_op(path, Op::Remove { path: path.into(), is_directory }).await {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    /// Creates the directory at `path`. Its parent must exist, and the directory must not.
    pub async fn create_directory(&self, path: &Path) -> io::Result<()> {
        self.execute_path_op(path, Op::CreateDirectory { path: path.into() }).await.map(drop)
    }

    /// Sets the size of `file` to `length` bytes.
    pub async fn truncate(&self, file: &File, length: u64) -> io::Result<()> {
        self.execute_op(Op::Truncate { file: file.clone(), length }).await.map(drop)
    }

    /// Returns the sorted entry names of the directory at `path`.
    pub async fn list_directory(&self, path: &Path) -> io::Result<Vec<String>> {
        let output = self.execute_path_op(path, Op::ListDirectory { path: path.into() }).await?;
        unwrap_output!(output, OpOutput::EntryNames).map(|mut entry_names| {
            entry_names.sort_unstable();
            entry_names
        })
    }

    /// Returns the size in bytes of the file at `path`, or `None` if it does not exist.
    pub async fn get_file_size(&self, path: &Path) -> io::Result<Option<u64>> {
        match self.execute_path_op(path, Op::FileSize { path: path.into() }).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            output => unwrap_output!(output?, OpOutput::FileSize).map(Some),
        }
    }

    /// Returns the free and total space of the file system that contains `file`.
    pub async fn get_disk_space(&self, file: &File) -> io::Result<DiskSpace> {
        unwrap_output!(
            self.execute_op(Op::DiskSpace { file: file.clone() }).await?,
            OpOutput::DiskSpace
        )
    }

    /// Returns the kernel's boot id. An unchanged boot id means that the page cache has not been
    /// lost.
    pub async fn get_boot_id(&self) -> io::Result<String> {
        unwrap_output!(self.execute_op(Op::BootId).await?, OpOutput::BootId)
    }

    /// Takes an exclusive lock on `file` until it is closed. Fails with `ResourceBusy` if the file
    /// is already locked.
    pub async fn lock(&self, file: &File) -> io::Result<()> {
        self.execute_op(Op::Lock { file: file.clone() }).await.map(drop)
    }
}

/// Whether `error` reports an unreadable or unwritable block (`EIO`), or a file system checksum
/// failure (`EBADMSG`, `EUCLEAN`).
pub fn is_media_error(error: &io::Error) -> bool {
    matches!(get_errno(error), Some(libc::EIO | libc::EBADMSG | libc::EUCLEAN))
}

/// Whether `error` reports a full disk, an exceeded disk quota or file descriptor exhaustion.
pub fn is_resource_exhausted(error: &io::Error) -> bool {
    matches!(get_errno(error), Some(libc::ENOSPC | libc::EDQUOT))
        || crate::descriptors::is_fd_exhausted(error)
}
