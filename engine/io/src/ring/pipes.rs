//! Pipes for splicing uncached file slices. They are pooled, because Linux limits pipe pages per
//! user.

use std::io;
use std::os::fd::OwnedFd;

use nix::fcntl::{FcntlArg, OFlag, SpliceFFlags};

use crate::Socket;

pub(super) const PIPE_BYTES: usize = 1 << 20;
const IDLE_PIPES_MAX: usize = 4;

pub(super) struct Pipe {
    read_end: OwnedFd,
    pub(super) write_end: OwnedFd,
    pub(super) buffered_bytes: usize,
}

impl Pipe {
    /// Splices `buffered_bytes` from the pipe to `socket`. Fails with `WouldBlock` if the socket's
    /// send buffer becomes full.
    pub(super) fn splice_to_socket(&mut self, socket: &Socket) -> io::Result<()> {
        while self.buffered_bytes > 0 {
            let length = self.buffered_bytes;
            let splice_flags = SpliceFFlags::SPLICE_F_NONBLOCK;
            self.buffered_bytes -= nix::fcntl::splice(
                &self.read_end,
                None,
                socket.as_os(),
                None,
                length,
                splice_flags,
            )?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct PipePool {
    idle_pipes: Vec<Pipe>,
}

impl PipePool {
    pub(super) fn acquire_pipe(&mut self) -> io::Result<Pipe> {
        if let Some(pipe) = self.idle_pipes.pop() {
            return Ok(pipe);
        }
        let (read_end, write_end) = nix::unistd::pipe2(OFlag::O_CLOEXEC)?;
        // If `pipe-user-pages-soft` is exceeded, the pipe keeps its default size, which only
        // increases the number of splices per slice.
        let _ = nix::fcntl::fcntl(&write_end, FcntlArg::F_SETPIPE_SZ(PIPE_BYTES as i32));
        Ok(Pipe { read_end, write_end, buffered_bytes: 0 })
    }

    /// Adds the empty `pipe` to `idle_pipes`, or closes `pipe` if `IDLE_PIPES_MAX` pipes are idle.
    pub(super) fn release_pipe(&mut self, pipe: Pipe) {
        if self.idle_pipes.len() < IDLE_PIPES_MAX {
            self.idle_pipes.push(pipe);
        }
    }
}
