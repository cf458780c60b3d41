//! Reference-counted handles to files, sockets and eventfds. An operation holds a clone of its
//! handle, so a descriptor is never closed or reused while the operation is in flight.

use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Arc;

use nix::sys::eventfd::{EfdFlags, EventFd};
use socket2::{Domain, Type};

use crate::aligned::DIRECT_ALIGNMENT;
use crate::descriptors::OpenFileGuard;

/// The access mode and creation flags with which a file is opened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OpenMode {
    /// Opens an existing file or directory read-only.
    Read,
    /// Opens an existing file read-only with `O_DIRECT`, so that reads bypass the page cache. The
    /// open or a read fails with `InvalidInput` if the file system does not support `O_DIRECT`.
    ReadDirect,
    /// Opens an existing file read-write.
    ReadWrite,
    /// Opens a file read-write, creating it if it does not exist.
    Create,
    /// Like `Create`, with `O_DSYNC`: a write completes only once its bytes are durable.
    CreateDsync,
    /// Like `CreateDsync`, with `O_DIRECT`. Each write must be [aligned](DIRECT_ALIGNMENT). The open
    /// fails with `InvalidInput` if the file system does not support `O_DIRECT`.
    CreateDirectDsync,
    /// Opens a file read-write, creating it if it does not exist and truncating it otherwise.
    Overwrite,
    /// Like `Overwrite`, but creates the file with mode 0600.
    OverwritePrivate,
}

impl OpenMode {
    pub(crate) fn to_permissions(self) -> u32 {
        if self == Self::OverwritePrivate { 0o600 } else { 0o666 }
    }

    pub(crate) fn to_flags(self) -> i32 {
        libc::O_CLOEXEC
            | match self {
                Self::Read => libc::O_RDONLY,
                Self::ReadDirect => libc::O_RDONLY | libc::O_DIRECT,
                Self::ReadWrite => libc::O_RDWR,
                Self::Create => libc::O_RDWR | libc::O_CREAT,
                Self::CreateDsync => libc::O_RDWR | libc::O_CREAT | libc::O_DSYNC,
                Self::CreateDirectDsync => Self::CreateDsync.to_flags() | libc::O_DIRECT,
                Self::Overwrite | Self::OverwritePrivate => {
                    libc::O_RDWR | libc::O_CREAT | libc::O_TRUNC
                }
            }
    }
}

/// A reference-counted handle to an open file or directory, which stays readable after an unlink.
#[derive(Clone, Debug)]
pub struct File(Arc<FileInner>);

#[derive(Debug)]
enum FileInner {
    Os {
        file: std::fs::File,
        mode: OpenMode,
        _guard: OpenFileGuard,
    },
    /// An inode of a simulated disk.
    Simulated {
        inode: usize,
        mode: OpenMode,
    },
}

impl File {
    pub(crate) fn from_os(file: std::fs::File, mode: OpenMode) -> Self {
        Self(Arc::new(FileInner::Os { file, mode, _guard: OpenFileGuard::new() }))
    }

    pub(crate) fn from_inode(inode: usize, mode: OpenMode) -> Self {
        Self(Arc::new(FileInner::Simulated { inode, mode }))
    }

    fn has_flag(&self, open_flag: i32) -> bool {
        let (FileInner::Os { mode, .. } | FileInner::Simulated { mode, .. }) = &*self.0;
        mode.to_flags() & open_flag != 0
    }

    /// Whether the file was opened with `O_DIRECT`.
    pub(crate) fn is_direct(&self) -> bool {
        self.has_flag(libc::O_DIRECT)
    }

    /// Whether the file was opened with `O_DSYNC`, so that each write waits for the device.
    pub(crate) fn is_dsync(&self) -> bool {
        self.has_flag(libc::O_DSYNC)
    }

    /// Whether a read that returned `byte_count` bytes has reached the end of the file. An
    /// `O_DIRECT` read returns a partial block only at the end, and cannot continue from an
    /// unaligned position.
    pub(crate) fn is_final_read(&self, byte_count: usize) -> bool {
        byte_count == 0 || (self.is_direct() && !byte_count.is_multiple_of(DIRECT_ALIGNMENT))
    }

    pub(crate) fn as_os(&self) -> &std::fs::File {
        let FileInner::Os { file, .. } = &*self.0 else {
            panic!("a simulated file was passed to a kernel back end")
        };
        file
    }

    pub(crate) fn inode(&self) -> usize {
        let FileInner::Simulated { inode, .. } = *self.0 else {
            panic!("an OS file was passed to a simulated disk")
        };
        inode
    }

    /// Returns the `std::fs::File`, or `None` if the file is simulated or has another handle.
    pub(crate) fn into_os(self) -> Option<std::fs::File> {
        match Arc::into_inner(self.0)? {
            FileInner::Os { file, .. } => Some(file),
            FileInner::Simulated { .. } => None,
        }
    }

    /// Whether another handle to this open file exists.
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}

/// A non-blocking TCP socket.
#[derive(Clone, Debug)]
pub struct Socket(Arc<socket2::Socket>);

impl Socket {
    /// Creates a listening socket bound to `address`. Accepted sockets inherit `TCP_NODELAY` and
    /// `SO_KEEPALIVE`.
    pub fn listen(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open(address)?;
        if address.is_ipv6() {
            // Make `[::]` accept IPv4 connections regardless of `net.ipv6.bindv6only`.
            socket.0.set_only_v6(false)?;
        }
        socket.0.set_reuse_address(true)?;
        socket.0.set_keepalive(true)?;
        socket.0.bind(&address.into())?;
        socket.0.listen(libc::SOMAXCONN)?;
        Ok(socket)
    }

    /// Starts a non-blocking connect to `address`. Operations on the socket wait until the connect
    /// completes, and fail with the connect error if there is one.
    pub fn connect(address: SocketAddr) -> io::Result<Self> {
        let socket = Self::open(address)?;
        match socket.0.connect(&address.into()) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    }

    fn open(address: SocketAddr) -> io::Result<Self> {
        let socket_type = Type::STREAM.nonblocking();
        let socket = socket2::Socket::new(Domain::for_address(address), socket_type, None)?;
        socket.set_tcp_nodelay(true)?;
        Ok(Self::from_os(socket))
    }

    pub(crate) fn from_os(socket: socket2::Socket) -> Self {
        Self(Arc::new(socket))
    }

    pub(crate) fn as_os(&self) -> &socket2::Socket {
        &self.0
    }

    /// Wraps `stream`, which must be in non-blocking mode.
    pub fn from_stream(stream: std::net::TcpStream) -> Self {
        Self::from_os(stream.into())
    }

    /// Duplicates the listening socket as a `TcpListener`, for an external event loop.
    pub fn to_listener(&self) -> io::Result<std::net::TcpListener> {
        Ok(self.0.try_clone()?.into())
    }

    /// Returns the socket's local address.
    pub fn local_address(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported.into())
    }

    /// Returns the peer's address.
    pub fn peer_address(&self) -> io::Result<SocketAddr> {
        self.0.peer_addr()?.as_socket().ok_or(io::ErrorKind::Unsupported.into())
    }

    /// Shuts down the write half, which sends FIN after the queued data.
    pub fn shutdown_write(&self) {
        // `shutdown` fails only if the socket is already disconnected.
        let _ = self.0.shutdown(Shutdown::Write);
    }

    /// Whether the peer has acknowledged all sent bytes. Returns true if the `TIOCOUTQ` ioctl
    /// fails.
    pub fn is_send_queue_empty(&self) -> bool {
        let mut queued_bytes: libc::c_int = 0;
        // SAFETY: TIOCOUTQ writes one int.
        let ioctl_result =
            unsafe { libc::ioctl(self.0.as_raw_fd(), libc::TIOCOUTQ, &mut queued_bytes) };
        // An unacknowledged FIN counts as one byte.
        ioctl_result != 0 || queued_bytes <= 1
    }

    /// Shuts down both halves, which completes every pending operation on the socket.
    pub fn shutdown(&self) {
        // `shutdown` fails only if the socket is already disconnected.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// An eventfd that wakes an event loop from another thread. See [`Op::Wait`](crate::Op::Wait).
#[derive(Clone, Debug)]
pub struct Notifier(Arc<EventFd>);

impl Notifier {
    /// Creates a notifier with no pending notification.
    pub fn new() -> io::Result<Self> {
        let flags = EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK;
        Ok(Self(Arc::new(EventFd::from_flags(flags)?)))
    }

    /// Completes the pending [`Op::Wait`](crate::Op::Wait), or the next one if none is pending.
    pub fn notify(&self) {
        // The write fails only if the eventfd counter is saturated, and so already readable.
        let _ = self.0.write(1);
    }

    pub(crate) fn clear(&self) -> io::Result<()> {
        Ok(self.0.read().map(drop)?)
    }

    pub(crate) fn as_eventfd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
