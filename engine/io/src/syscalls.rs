//! The system call implementation of each operation. The plain back end uses it for all operations,
//! and the io_uring back end for those without an opcode.

use std::fs::{self, TryLockError};
use std::io;
use std::os::fd::AsRawFd;
use std::sync::OnceLock;

use bytes::BytesMut;
use nix::fcntl::OFlag;
use nix::sys::sendfile::sendfile;
use nix::sys::stat::Mode;

use crate::file_read::{ThreadKind, read_file};
use crate::send_queue::build_short_file_error;
use crate::{DiskSpace, File, FileWrite, IoCounters, Op, OpOutput, SendQueue, Socket};

/// The mode of new directories, before the umask is applied.
pub(crate) const DIRECTORY_MODE: u32 = 0o777;
/// The maximum number of bytes that one send attempt transfers before it yields to other
/// operations.
const SEND_ATTEMPT_BYTES_MAX: usize = 2 << 20;

/// The result of `try_execute_op`. An attempt on a descriptor that is not ready fails with
/// `WouldBlock` instead.
pub(crate) enum AttemptStatus {
    Done(OpOutput),
    NeedsWorker,
}

impl AttemptStatus {
    pub(crate) const DONE: Self = Self::Done(OpOutput::Done);
}

/// Executes as much of `op` as `thread_kind` allows, retrying on EINTR. An unfinished `op` keeps its
/// progress, and can be attempted again.
pub(crate) fn try_execute_op(
    op: &mut Op,
    thread_kind: ThreadKind,
    counters: &mut IoCounters,
) -> io::Result<AttemptStatus> {
    loop {
        match try_execute_op_once(op, thread_kind, counters) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            result => return result,
        }
    }
}

fn try_execute_op_once(
    op: &mut Op,
    thread_kind: ThreadKind,
    counters: &mut IoCounters,
) -> io::Result<AttemptStatus> {
    let build_done_output = |()| OpOutput::Done;
    let output = match op {
        Op::Send { socket, send_queue } => {
            return try_send(socket, send_queue, thread_kind, counters);
        }
        Op::Read { file, position, length, buffer } => {
            let initial_length = buffer.len();
            let result = read_file(file, *position, *length, buffer, thread_kind);
            counters.read_bytes += (buffer.len() - initial_length) as u64;
            if !result? {
                return Ok(AttemptStatus::NeedsWorker);
            }
            OpOutput::Bytes(std::mem::take(buffer))
        }
        Op::Write(file_write)
            if thread_kind == ThreadKind::Reactor && file_write.file.is_dsync() =>
        {
            return Ok(AttemptStatus::NeedsWorker);
        }
        Op::Write(file_write) => write_all(file_write, counters).map(build_done_output)?,
        Op::Receive { socket, buffer, max_bytes } => {
            let spare_capacity = buffer.spare_capacity_mut();
            let length = spare_capacity.len().min(*max_bytes);
            let byte_count = socket.as_os().recv(&mut spare_capacity[..length])?;
            // SAFETY: recv has initialised `byte_count` bytes of the spare capacity.
            unsafe { complete_receive(buffer, byte_count) }?
        }
        Op::Accept { listener } => {
            let (socket, _) = listener.as_os().accept4(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK)?;
            OpOutput::Socket(Socket::from_os(socket))
        }
        Op::Wait { notifier } => notifier.clear().map(build_done_output)?,
        Op::Truncate { file, length } => file.as_os().set_len(*length).map(build_done_output)?,
        Op::ListDirectory { path } => {
            let directory_entries = fs::read_dir(path)?.collect::<io::Result<Vec<_>>>()?;
            OpOutput::EntryNames(
                directory_entries
                    .iter()
                    .filter_map(|directory_entry| directory_entry.file_name().into_string().ok())
                    .collect(),
            )
        }
        Op::FileSize { path } => OpOutput::FileSize(fs::metadata(path)?.len()),
        Op::DiskSpace { file } => {
            let filesystem_statistics = nix::sys::statvfs::fstatvfs(file.as_os())?;
            let [free_bytes, total_bytes] =
                [filesystem_statistics.blocks_available(), filesystem_statistics.blocks()].map(
                    |block_count| block_count.saturating_mul(filesystem_statistics.fragment_size()),
                );
            OpOutput::DiskSpace(DiskSpace { free_bytes, total_bytes })
        }
        Op::BootId => OpOutput::BootId(read_boot_id()?),
        Op::Lock { file } => match file.as_os().try_lock() {
            Ok(()) => OpOutput::Done,
            Err(TryLockError::WouldBlock) => return Err(io::ErrorKind::ResourceBusy.into()),
            Err(TryLockError::Error(error)) => return Err(error),
        },
        _ if thread_kind == ThreadKind::Reactor => return Ok(AttemptStatus::NeedsWorker),
        Op::Open { path, mode } => {
            let open_flags = OFlag::from_bits_retain(mode.to_flags());
            let fd =
                nix::fcntl::open(path, open_flags, Mode::from_bits_retain(mode.to_permissions()))?;
            OpOutput::File(File::from_os(fd.into(), *mode))
        }
        Op::Close { file } => {
            *file = None;
            OpOutput::Done
        }
        Op::WriteBack { file, position, length } => {
            let fd = file.as_os().as_raw_fd();
            let position = *position as i64;
            let flags = libc::SYNC_FILE_RANGE_WRITE;
            // SAFETY: sync_file_range takes no pointer.
            let result = unsafe { libc::sync_file_range(fd, position, (*length).into(), flags) };
            nix::errno::Errno::result(result).map(|_| OpOutput::Done)?
        }
        Op::Sync { file, is_directory: true, .. } => {
            file.as_os().sync_all().map(build_done_output)?
        }
        Op::Sync { file, is_directory: false, .. } => {
            file.as_os().sync_data().map(build_done_output)?
        }
        Op::Rename { source_path, destination_path } => {
            fs::rename(source_path, destination_path).map(build_done_output)?
        }
        Op::Remove { path, is_directory: true } => fs::remove_dir(path).map(build_done_output)?,
        Op::Remove { path, is_directory: false } => fs::remove_file(path).map(build_done_output)?,
        Op::CreateDirectory { path } => fs::create_dir(path).map(build_done_output)?,
        Op::Compute(_) => unreachable!("`Io::submit` passes no Op::Compute to a back end"),
    };
    Ok(AttemptStatus::Done(output))
}

/// Reads the boot id once per process, so that later calls need no file descriptor.
fn read_boot_id() -> io::Result<String> {
    static BOOT_ID: OnceLock<String> = OnceLock::new();
    if let Some(boot_id) = BOOT_ID.get() {
        return Ok(boot_id.clone());
    }
    let boot_id_text = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    // A container can mask `boot_id` with an empty file, which would not change across reboots.
    if boot_id_text.trim().is_empty() {
        return Err(io::ErrorKind::Unsupported.into());
    }
    Ok(BOOT_ID.get_or_init(|| boot_id_text.trim().into()).clone())
}

/// Extends `buffer` by the `byte_count` received bytes and returns it. Zero bytes mean EOF.
///
/// # Safety
/// The first `byte_count` bytes of the buffer's spare capacity must be initialised.
pub(crate) unsafe fn complete_receive(
    buffer: &mut BytesMut,
    byte_count: usize,
) -> io::Result<OpOutput> {
    if byte_count == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the peer closed the connection"));
    }
    // SAFETY: the caller guarantees that `byte_count` bytes of spare capacity are initialised.
    unsafe { buffer.set_len(buffer.len() + byte_count) };
    Ok(OpOutput::Bytes(std::mem::take(buffer)))
}

/// Sends from `send_queue` until the queue is empty, `socket` would block, or
/// `SEND_ATTEMPT_BYTES_MAX` bytes are sent. On `ThreadKind::Reactor`, returns `NeedsWorker` at a
/// slice without `is_likely_cached`.
fn try_send(
    socket: &Socket,
    send_queue: &mut SendQueue,
    thread_kind: ThreadKind,
    counters: &mut IoCounters,
) -> io::Result<AttemptStatus> {
    let yield_threshold_bytes = send_queue.len().saturating_sub(SEND_ATTEMPT_BYTES_MAX);
    while send_queue.len() > yield_threshold_bytes {
        send_queue.copy_front_slice(counters)?;
        let sent_bytes = if let Some(slice) = send_queue.peek_file_slice() {
            if !slice.is_likely_cached && thread_kind == ThreadKind::Reactor {
                return Ok(AttemptStatus::NeedsWorker);
            }
            let mut position = slice.position as libc::off_t;
            let length = slice.length.min(SEND_ATTEMPT_BYTES_MAX);
            let sent_bytes =
                sendfile(socket.as_os(), slice.file.as_os(), Some(&mut position), length)?;
            counters.zero_copy_send_bytes += sent_bytes as u64;
            sent_bytes
        } else {
            let io_slices: Vec<_> = send_queue.iter_io_slices().collect();
            let msg_more_flag =
                if io_slices.len() < send_queue.chunk_count() { libc::MSG_MORE } else { 0 };
            let flags = libc::MSG_NOSIGNAL | msg_more_flag;
            let sent_bytes = socket.as_os().send_vectored_with_flags(&io_slices, flags)?;
            counters.memory_send_bytes += sent_bytes as u64;
            sent_bytes
        };
        if sent_bytes == 0 {
            return Err(build_short_file_error());
        }
        send_queue.advance(sent_bytes);
    }
    if send_queue.is_empty() {
        Ok(AttemptStatus::DONE)
    } else {
        Err(io::ErrorKind::WouldBlock.into())
    }
}

pub(crate) fn write_all(file_write: &mut FileWrite, counters: &mut IoCounters) -> io::Result<()> {
    while !file_write.is_complete() {
        let io_slices: Vec<_> = file_write.iter_io_slices().collect();
        let byte_count = nix::sys::uio::pwritev(
            file_write.file.as_os(),
            &io_slices,
            file_write.position as i64,
        )?;
        if byte_count == 0 {
            return Err(io::ErrorKind::WriteZero.into());
        }
        counters.plain_write_bytes += byte_count as u64;
        file_write.advance(byte_count);
    }
    Ok(())
}
