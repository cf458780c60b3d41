//! Reads a file into the spare capacity of a buffer, which is not filled with zeroes first.

use std::io;
use std::os::fd::AsRawFd;

use bytes::BytesMut;

use crate::File;

/// The kind of thread on which an operation is attempted.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ThreadKind {
    /// An event loop thread, which must not block on disk I/O.
    Reactor,
    /// A thread that may block on disk I/O.
    Worker,
}

/// Reads until `buffer` is `length` bytes long or `file` ends. Returns false if the read must
/// continue on a worker thread.
pub(crate) fn read_file(
    file: &File,
    position: u64,
    length: usize,
    buffer: &mut BytesMut,
    thread_kind: ThreadKind,
) -> io::Result<bool> {
    // An O_DIRECT read waits for the device even with RWF_NOWAIT.
    if thread_kind == ThreadKind::Reactor && file.is_direct() {
        return Ok(false);
    }
    let flags = if thread_kind == ThreadKind::Reactor { libc::RWF_NOWAIT } else { 0 };
    while buffer.len() < length {
        let filled_bytes = buffer.len();
        buffer.reserve(length - filled_bytes);
        let spare_capacity = &mut buffer.spare_capacity_mut()[..length - filled_bytes];
        let iovec = libc::iovec {
            iov_base: spare_capacity.as_mut_ptr().cast(),
            iov_len: spare_capacity.len(),
        };
        let read_position = (position + filled_bytes as u64) as libc::off_t;
        let fd = file.as_os().as_raw_fd();
        // SAFETY: `iovec` describes spare capacity that `buffer` owns.
        let byte_count = unsafe { libc::preadv2(fd, &iovec, 1, read_position, flags) };
        match usize::try_from(byte_count) {
            Ok(byte_count) if byte_count > 0 => {
                // SAFETY: preadv2 has initialised `byte_count` bytes of the spare capacity.
                unsafe { buffer.set_len(filled_bytes + byte_count) };
                if file.is_final_read(byte_count) {
                    break;
                }
            }
            // The page is not cached, or the file system lacks RWF_NOWAIT. Linux 5.9 and 5.10 may
            // also return 0 before the end of the file (see readv(2)).
            _ if thread_kind == ThreadKind::Reactor => return Ok(false),
            Ok(_) => break,
            Err(_) => return Err(io::Error::last_os_error()),
        }
    }
    Ok(true)
}
