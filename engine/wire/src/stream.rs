//! A socket with optional TLS, which builds I/O driver operations for its owner to submit.
//!
//! Without TLS, a `Stream` adds no overhead, and file slices are sent without copying. With TLS, a send is a series of
//! operations on at most `CHUNK_BYTES` each, so that its memory is bounded and a page cache miss does not block the
//! event loop.

use std::io::{self, BufRead, Write};

use bytes::BytesMut;
use uringlog_io::{Op, OpOutput, SendQueue, Socket};

use crate::FrameBuffer;
use crate::security::describe_tls_error;

const CHUNK_BYTES: usize = 256 << 10;

/// One end of a connection. At most one send and one receive may be in flight.
#[derive(Debug)]
pub struct Stream {
    socket: Socket,
    tls: Option<Box<TlsState>>,
}

#[derive(Debug)]
struct TlsState {
    session: rustls::Connection,
    /// The buffer for ciphertext. An in-flight receive owns it.
    receive_buffer: BytesMut,
    /// The plaintext of the current send that has not been encrypted yet.
    send_queue: SendQueue,
    has_peer_closed: bool,
}

impl Stream {
    /// Creates a stream, which is plaintext if `session` is `None`.
    pub fn new(socket: Socket, session: Option<rustls::Connection>) -> Self {
        let tls = session.map(|mut session| {
            session.set_buffer_limit(None);
            Box::new(TlsState {
                session,
                receive_buffer: BytesMut::new(),
                send_queue: SendQueue::default(),
                has_peer_closed: false,
            })
        });
        Self { socket, tls }
    }

    /// Returns the underlying socket.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Returns whether the TLS handshake is in progress. No application data may be sent during it.
    pub fn is_handshaking(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.session.is_handshaking())
    }

    /// Returns the peer's verified end-entity certificate, in DER.
    pub fn get_peer_certificate(&self) -> Option<&[u8]> {
        Some(self.tls.as_ref()?.session.peer_certificates()?.first()?)
    }

    /// Returns whether the TLS session has handshake or alert records to send.
    #[inline]
    pub fn has_pending_tls_output(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.session.wants_write())
    }

    /// Returns whether the peer has sent a TLS `close_notify` alert.
    #[inline]
    pub fn has_peer_closed(&self) -> bool {
        self.tls.as_ref().is_some_and(|tls| tls.has_peer_closed)
    }

    /// Queues a TLS `close_notify` alert for the next send.
    pub fn send_close_notify(&mut self) {
        self.tls.iter_mut().for_each(|tls| tls.session.send_close_notify());
    }

    /// Builds a receive operation of up to `read_bytes_max` bytes. `frame_buffer` must not contain a complete frame.
    #[inline]
    pub fn prepare_receive(&mut self, frame_buffer: &mut FrameBuffer, read_bytes_max: usize) -> Op {
        let Some(tls) = &mut self.tls else {
            return frame_buffer.prepare_receive(&self.socket, read_bytes_max);
        };
        let mut buffer = std::mem::take(&mut tls.receive_buffer);
        buffer.reserve(read_bytes_max);
        Op::Receive { socket: self.socket.clone(), buffer, max_bytes: read_bytes_max }
    }

    /// Adds the `bytes` of a completed receive to `frame_buffer`. A TLS error may leave an alert to send.
    #[inline]
    pub fn complete_receive(
        &mut self,
        frame_buffer: &mut FrameBuffer,
        mut bytes: BytesMut,
    ) -> io::Result<()> {
        let Some(tls) = &mut self.tls else {
            frame_buffer.restore_buffer(bytes);
            return Ok(());
        };
        let result = tls.decrypt_ciphertext(&bytes, frame_buffer);
        bytes.clear();
        tls.receive_buffer = bytes;
        result
    }

    /// Estimates the bytes of memory used to send `send_queue`, including up to `CHUNK_BYTES` of ciphertext with TLS.
    #[inline]
    pub fn estimate_memory_bytes(&self, send_queue: &SendQueue) -> usize {
        send_queue.estimate_memory_bytes()
            + self.tls.as_ref().map_or(0, |_| send_queue.len().min(CHUNK_BYTES))
    }

    /// Builds the first operation of a send. `send_queue` may be empty if there is
    /// [pending TLS output](Self::has_pending_tls_output).
    #[inline]
    pub fn prepare_send(&mut self, send_queue: SendQueue) -> io::Result<Op> {
        let Some(tls) = &mut self.tls else {
            return Ok(Op::Send { socket: self.socket.clone(), send_queue });
        };
        tls.send_queue = send_queue;
        tls.encrypt_next_chunk(&self.socket)
    }

    /// Handles the `output` of a send operation, and returns the next operation, or `None` if the send is complete.
    #[inline]
    pub fn continue_send(&mut self, output: OpOutput) -> io::Result<Option<Op>> {
        let Some(tls) = self.tls.as_mut().filter(|tls| !tls.send_queue.is_empty()) else {
            return Ok(None);
        };
        if let OpOutput::Bytes(file_bytes) = output {
            tls.send_queue.replace_front_bytes(file_bytes.freeze())?;
        }
        tls.encrypt_next_chunk(&self.socket).map(Some)
    }
}

impl TlsState {
    fn decrypt_ciphertext(
        &mut self,
        mut ciphertext: &[u8],
        frame_buffer: &mut FrameBuffer,
    ) -> io::Result<()> {
        // `read_tls` returns 0 after the peer's `close_notify`.
        while !ciphertext.is_empty() && self.session.read_tls(&mut ciphertext)? > 0 {
            let io_state = self.session.process_new_packets().map_err(|error| {
                io::Error::new(io::ErrorKind::InvalidData, describe_tls_error(&error))
            })?;
            self.has_peer_closed = io_state.peer_has_closed();
            let mut remaining_bytes = io_state.plaintext_bytes_to_read();
            let mut reader = self.session.reader();
            while remaining_bytes > 0 {
                let chunk = reader.fill_buf()?;
                let chunk_length = chunk.len();
                frame_buffer.append_bytes(chunk, ciphertext.len());
                reader.consume(chunk_length);
                remaining_bytes -= chunk_length;
            }
        }
        Ok(())
    }

    fn encrypt_next_chunk(&mut self, socket: &Socket) -> io::Result<Op> {
        let mut bytes = Vec::with_capacity(self.send_queue.len().min(CHUNK_BYTES) * 129 / 128 + 64);
        self.send_queue.drain_into(&mut bytes, CHUNK_BYTES)?;
        if bytes.is_empty()
            && let Some(read_op) = self.send_queue.build_front_read(CHUNK_BYTES)
        {
            return Ok(read_op);
        }
        self.session.writer().write_all(&bytes)?;
        bytes.clear();
        while self.session.wants_write() {
            self.session.write_tls(&mut bytes)?;
        }
        let mut send_queue = SendQueue::default();
        send_queue.push(bytes.into());
        Ok(Op::Send { socket: socket.clone(), send_queue })
    }
}
