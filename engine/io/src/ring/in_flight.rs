//! The state machine of one io_uring operation, which may take several submission queue entries.
//!
//! Entries point only to heap memory that the `InFlightOp` owns, so the `InFlightOp` itself may
//! move.

use std::ffi::CString;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, FromRawFd, IntoRawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr::null_mut;

use io_uring::opcode;
use io_uring::squeue::{Entry, Flags};
use io_uring::types::{Fd, FsyncFlags};

use super::pipes::{PIPE_BYTES, Pipe, PipePool};
use crate::file_read::ThreadKind;
use crate::op::Readiness;
use crate::send_queue::build_short_file_error;
use crate::syscalls::{self, AttemptStatus, DIRECTORY_MODE};
use crate::{File, IoCounters, Op, OpOutput, Socket};

const CWD_FD: Fd = Fd(libc::AT_FDCWD);

pub(super) enum OpStep {
    Submit(Entry),
    Done(OpOutput),
}

/// The purpose of the operation's current submission queue entry.
#[derive(Clone, Copy, PartialEq, Eq)]
enum OpStage {
    /// The entry executes the io_uring opcode that corresponds to the `Op`.
    Native,
    /// A poll for descriptor readiness.
    Polling,
    /// A splice from an uncached file slice into the pipe.
    Splicing,
}

pub(super) struct InFlightOp {
    pub(super) token: u64,
    op: Op,
    stage: OpStage,
    arguments: SqeArguments,
    pipe: Option<Pipe>,
}

/// Heap memory that the kernel reads or writes while it executes a submission queue entry.
#[derive(Default)]
struct SqeArguments {
    iovecs: Vec<libc::iovec>,
    msghdr: Vec<libc::msghdr>,
    path_strings: Vec<CString>,
    eventfd_buffer: Vec<u8>,
}

impl SqeArguments {
    fn push_path(&mut self, path: &Path) -> io::Result<*const libc::c_char> {
        self.path_strings.push(CString::new(path.as_os_str().as_bytes())?);
        Ok(self.path_strings[self.path_strings.len() - 1].as_ptr())
    }

    fn set_iovecs<'a>(&mut self, slices: impl Iterator<Item = IoSlice<'a>>) {
        self.iovecs.clear();
        self.iovecs.extend(slices.map(|slice| libc::iovec {
            iov_base: slice.as_ptr().cast_mut().cast(),
            iov_len: slice.len(),
        }));
    }

    fn build_msghdr(&mut self) -> *const libc::msghdr {
        // SAFETY: all zeroes is a valid, empty msghdr.
        let mut msghdr: libc::msghdr = unsafe { std::mem::zeroed() };
        msghdr.msg_iov = self.iovecs.as_mut_ptr();
        msghdr.msg_iovlen = self.iovecs.len() as _;
        self.msghdr = vec![msghdr];
        self.msghdr.as_ptr()
    }
}

fn to_fd(descriptor: &impl AsRawFd) -> Fd {
    Fd(descriptor.as_raw_fd())
}

fn clamp_length(length: usize) -> u32 {
    length.min(i32::MAX as usize) as u32
}

impl InFlightOp {
    pub(super) fn new(token: u64, op: Op) -> Self {
        Self { token, op, stage: OpStage::Native, arguments: SqeArguments::default(), pipe: None }
    }

    pub(super) fn is_pollable(&self) -> bool {
        self.op.get_poll_interest().is_some()
    }

    /// Returns the operation's next submission queue entry, or its output if it has finished.
    pub(super) fn build_next_step(
        &mut self,
        pipe_pool: &mut PipePool,
        counters: &mut IoCounters,
    ) -> io::Result<OpStep> {
        let step = self.try_build_next_step(pipe_pool, counters);
        self.arm_poll_if_blocked(step)
    }

    /// Applies `result`, the CQE result of the current entry, and returns the next step.
    pub(super) fn handle_completion(
        &mut self,
        result: i32,
        pipe_pool: &mut PipePool,
        counters: &mut IoCounters,
    ) -> io::Result<OpStep> {
        match usize::try_from(result) {
            Ok(return_value) => match self.apply_result(return_value, counters)? {
                Some(output) => Ok(OpStep::Done(output)),
                None => self.build_next_step(pipe_pool, counters),
            },
            Err(_) => self.arm_poll_if_blocked(Err(io::Error::from_raw_os_error(-result))),
        }
    }

    /// Drops the operation without a `Completion`. If the CQE `result` is a new file descriptor,
    /// closes that descriptor.
    pub(super) fn discard_result(mut self, result: i32) {
        if let Ok(return_value) = usize::try_from(result) {
            drop(self.apply_result(return_value, &mut IoCounters::default()));
        }
    }

    fn arm_poll_if_blocked(&mut self, step: io::Result<OpStep>) -> io::Result<OpStep> {
        match (step, self.op.get_poll_interest()) {
            (Err(error), Some((descriptor, readiness)))
                if error.kind() == io::ErrorKind::WouldBlock =>
            {
                let poll_events = match readiness {
                    Readiness::Readable => libc::POLLIN,
                    Readiness::Writable => libc::POLLOUT,
                };
                self.stage = OpStage::Polling;
                Ok(OpStep::Submit(
                    opcode::PollAdd::new(to_fd(&descriptor), poll_events as u32).build(),
                ))
            }
            (step, _) => step,
        }
    }

    fn try_build_next_step(
        &mut self,
        pipe_pool: &mut PipePool,
        counters: &mut IoCounters,
    ) -> io::Result<OpStep> {
        if let (Some(pipe), Op::Send { socket, .. }) = (&mut self.pipe, &self.op) {
            pipe.splice_to_socket(socket)?;
        }
        if let Some(pipe) = self.pipe.take() {
            pipe_pool.release_pipe(pipe);
        }
        if let Some(entry) = self.build_opcode_entry()? {
            self.stage = OpStage::Native;
            return Ok(OpStep::Submit(entry));
        }
        let slice = match (
            syscalls::try_execute_op(&mut self.op, ThreadKind::Reactor, counters)?,
            &self.op,
        ) {
            (AttemptStatus::Done(output), _) => return Ok(OpStep::Done(output)),
            (AttemptStatus::NeedsWorker, Op::Send { send_queue, .. }) => {
                send_queue.peek_file_slice()
            }
            (AttemptStatus::NeedsWorker, _) => None,
        };
        // `slice` is `None` only for an `Op::Close` of a file that has other handles.
        let Some(slice) = slice else { return Ok(OpStep::Done(OpOutput::Done)) };
        let pipe = self.pipe.insert(pipe_pool.acquire_pipe()?);
        let source_fd = to_fd(slice.file.as_os());
        let destination_fd = to_fd(&pipe.write_end);
        let length = clamp_length(slice.length.min(PIPE_BYTES));
        self.stage = OpStage::Splicing;
        Ok(OpStep::Submit(
            opcode::Splice::new(source_fd, slice.position as i64, destination_fd, -1, length)
                .build(),
        ))
    }

    /// Builds the submission queue entry for the unfinished part of `op`. Returns `None` if no
    /// io_uring opcode applies.
    fn build_opcode_entry(&mut self) -> io::Result<Option<Entry>> {
        let arguments = &mut self.arguments;
        Ok(Some(match &mut self.op {
            Op::Write(write) if !write.is_complete() => {
                arguments.set_iovecs(write.iter_io_slices());
                let iovecs = arguments.iovecs.as_ptr();
                let iovec_count = arguments.iovecs.len();
                let submission_entry =
                    opcode::Writev::new(to_fd(write.file.as_os()), iovecs, iovec_count as u32);
                submission_entry.offset(write.position).build()
            }
            Op::Read { file, position, length, buffer } if buffer.len() < *length => {
                let read_position = *position + buffer.len() as u64;
                let remaining_bytes = *length - buffer.len();
                buffer.reserve(remaining_bytes);
                let spare_capacity = buffer.spare_capacity_mut().as_mut_ptr().cast();
                opcode::Read::new(
                    to_fd(file.as_os()),
                    spare_capacity,
                    clamp_length(remaining_bytes),
                )
                .offset(read_position)
                .build()
            }
            Op::Receive { socket, buffer, max_bytes } => {
                let spare_capacity = buffer.spare_capacity_mut();
                let length = clamp_length(spare_capacity.len().min(*max_bytes));
                opcode::Recv::new(to_fd(socket.as_os()), spare_capacity.as_mut_ptr().cast(), length)
                    .build()
            }
            Op::Send { socket, send_queue }
                if !send_queue.is_empty() && send_queue.has_only_memory_chunks() =>
            {
                arguments.set_iovecs(send_queue.iter_io_slices());
                let entry = opcode::SendMsg::new(to_fd(socket.as_os()), arguments.build_msghdr());
                entry.flags(libc::MSG_NOSIGNAL as u32).build()
            }
            Op::Accept { listener } => {
                let entry = opcode::Accept::new(to_fd(listener.as_os()), null_mut(), null_mut());
                entry.flags(libc::SOCK_CLOEXEC | libc::SOCK_NONBLOCK).build()
            }
            Op::Wait { notifier } => {
                arguments.eventfd_buffer.resize(8, 0);
                opcode::Read::new(
                    to_fd(&notifier.as_eventfd()),
                    arguments.eventfd_buffer.as_mut_ptr(),
                    8,
                )
                .build()
            }
            Op::WriteBack { file, position, length } => {
                opcode::SyncFileRange::new(to_fd(file.as_os()), *length)
                    .offset(*position)
                    .flags(libc::SYNC_FILE_RANGE_WRITE)
                    .build()
            }
            Op::Sync { file, is_directory, .. } => {
                let fsync_flags =
                    if *is_directory { FsyncFlags::empty() } else { FsyncFlags::DATASYNC };
                opcode::Fsync::new(to_fd(file.as_os())).flags(fsync_flags).build()
            }
            Op::Open { path, mode } => {
                let entry = opcode::OpenAt::new(CWD_FD, arguments.push_path(path)?);
                entry.flags(mode.to_flags()).mode(mode.to_permissions()).build()
            }
            Op::Close { file } => match file.take().and_then(File::into_os) {
                Some(file) => {
                    opcode::Close::new(Fd(file.into_raw_fd())).build().flags(Flags::ASYNC)
                }
                None => return Ok(None),
            },
            Op::Rename { source_path: source, destination_path: destination } => {
                let source = arguments.push_path(source)?;
                let destination = arguments.push_path(destination)?;
                opcode::RenameAt::new(CWD_FD, source, CWD_FD, destination).build()
            }
            Op::Remove { path, is_directory } => {
                let flags = if *is_directory { libc::AT_REMOVEDIR } else { 0 };
                opcode::UnlinkAt::new(CWD_FD, arguments.push_path(path)?).flags(flags).build()
            }
            Op::CreateDirectory { path } => {
                opcode::MkDirAt::new(CWD_FD, arguments.push_path(path)?)
                    .mode(DIRECTORY_MODE)
                    .build()
            }
            _ => return Ok(None),
        }))
    }

    /// Applies the `return_value` of a successful entry. Returns the output if the operation has
    /// finished.
    fn apply_result(
        &mut self,
        return_value: usize,
        counters: &mut IoCounters,
    ) -> io::Result<Option<OpOutput>> {
        if self.stage == OpStage::Polling {
            return Ok(None);
        }
        Ok(match &mut self.op {
            Op::Write(_) if return_value == 0 => return Err(io::ErrorKind::WriteZero.into()),
            Op::Write(write) => {
                counters.ring_write_bytes += return_value as u64;
                write.advance(return_value);
                write.is_complete().then_some(OpOutput::Done)
            }
            Op::Read { file, length, buffer, .. } => {
                counters.read_bytes += return_value as u64;
                // SAFETY: the read has initialised `return_value` bytes of the spare capacity.
                unsafe { buffer.set_len(buffer.len() + return_value) };
                (file.is_final_read(return_value) || buffer.len() == *length)
                    .then(|| OpOutput::Bytes(std::mem::take(buffer)))
            }
            Op::Receive { buffer, .. } => {
                // SAFETY: recv has initialised `return_value` bytes of the spare capacity.
                Some(unsafe { syscalls::complete_receive(buffer, return_value) }?)
            }
            Op::Send { .. } if return_value == 0 => return Err(build_short_file_error()),
            Op::Send { send_queue, .. } => {
                send_queue.advance(return_value);
                match &mut self.pipe {
                    Some(pipe) if self.stage == OpStage::Splicing => {
                        pipe.buffered_bytes = return_value;
                        counters.zero_copy_send_bytes += return_value as u64;
                    }
                    _ => counters.memory_send_bytes += return_value as u64,
                }
                None
            }
            Op::Accept { .. } => {
                // SAFETY: accept has returned a new descriptor, which nothing else owns.
                let socket = unsafe { socket2::Socket::from_raw_fd(return_value as i32) };
                Some(OpOutput::Socket(Socket::from_os(socket)))
            }
            Op::Open { mode, .. } => {
                // SAFETY: openat has returned a new descriptor, which nothing else owns.
                let file = unsafe { std::fs::File::from_raw_fd(return_value as i32) };
                Some(OpOutput::File(File::from_os(file, *mode)))
            }
            _ => Some(OpOutput::Done),
        })
    }
}
