//! A non-blocking client connection to one broker, which connects lazily when data is queued and
//! reconnects after a reset.

use std::io;
use std::net::SocketAddr;

use bytes::{Bytes, BytesMut};
use uringlog_io::{Completion, Io, Op, OpOutput, SendQueue, Socket};
use uringlog_wire::security::{ClientSecurity, SaslLogin};
use uringlog_wire::{FrameBuffer, Stream};

/// A broker's address and security settings. Equality compares only `address`.
#[derive(Clone, Debug)]
pub(crate) struct Endpoint {
    pub(crate) address: SocketAddr,
    /// The host name that the broker's TLS certificate must match.
    pub(crate) host: String,
    pub(crate) security: ClientSecurity,
}

impl PartialEq for Endpoint {
    fn eq(&self, other: &Self) -> bool {
        self.address == other.address
    }
}

/// Identifies the connection that an I/O completion belongs to. `generation` filters out
/// completions from before a reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CompletionToken {
    pub(crate) client_index: usize,
    pub(crate) connection_index: usize,
    generation: u64,
    is_send: bool,
}

const GENERATION_MASK: u64 = (1 << 23) - 1;

impl CompletionToken {
    fn to_u64(self) -> u64 {
        (self.client_index as u64) << 40
            | (self.connection_index as u64) << 24
            | self.generation << 1
            | u64::from(self.is_send)
    }

    pub(crate) fn from_u64(token: u64) -> Self {
        let client_index = (token >> 40) as usize;
        let connection_index = (token >> 24) as u16 as usize;
        Self {
            client_index,
            connection_index,
            generation: token >> 1 & GENERATION_MASK,
            is_send: token & 1 == 1,
        }
    }
}

/// The effect of an I/O completion on a connection.
pub(crate) enum ConnectionEvent {
    /// All data queued before the last `BrokerConnection::flush` has been written to the socket.
    SendCompleted,
    DataReceived,
    NoProgress,
}

struct PendingSend {
    /// Whether the send carries `send_queue` data, and not only TLS or SASL handshake data.
    has_requests: bool,
    /// The next operation to submit, if the send is incomplete and none is in flight.
    next_op: Option<Op>,
}

pub(crate) struct BrokerConnection {
    pub(crate) endpoint: Endpoint,
    token: CompletionToken,
    receive_buffer_bytes: usize,
    stream: Option<Stream>,
    /// The SASL login in progress and its unsent frame. `send_queue` is not sent until the login
    /// completes.
    sasl_login: Option<(SaslLogin, SendQueue)>,
    frame_buffer: FrameBuffer,
    pub(crate) send_queue: SendQueue,
    pending_send: Option<PendingSend>,
    /// The error of a failed send. Reporting is deferred until the responses already received have
    /// been read.
    send_error: Option<io::Error>,
    is_receiving: bool,
}

fn queue_login_frame(login: SaslLogin, frame: Bytes) -> (SaslLogin, SendQueue) {
    let mut send_queue = SendQueue::default();
    send_queue.push(frame);
    (login, send_queue)
}

impl BrokerConnection {
    pub(crate) fn new(
        endpoint: Endpoint,
        client_index: usize,
        connection_index: usize,
        receive_buffer_bytes: usize,
    ) -> Self {
        Self {
            endpoint,
            token: CompletionToken {
                client_index,
                connection_index,
                generation: 0,
                is_send: false,
            },
            receive_buffer_bytes,
            stream: None,
            sasl_login: None,
            frame_buffer: FrameBuffer::default(),
            send_queue: SendQueue::default(),
            pending_send: None,
            send_error: None,
            is_receiving: false,
        }
    }

    /// Starts sending `send_queue` unless a send is in flight, and ensures that a receive is in
    /// flight. The caller must first drain all complete frames with `take_frame`. Returns whether a
    /// send of `send_queue` was started.
    pub(crate) fn flush(&mut self, io: &mut Io) -> io::Result<bool> {
        if self.stream.is_none() && !self.send_queue.is_empty() {
            let Endpoint { address, host, security } = &self.endpoint;
            self.stream = Some(Stream::new(
                Socket::connect(*address)?,
                security.create_tls_session(host)?.map(Into::into),
            ));
            self.sasl_login =
                security.start_login().map(|(login, frame)| queue_login_frame(login, frame));
        }
        let Some(stream) = &mut self.stream else { return Ok(false) };
        let mut is_send_started = false;
        if self.pending_send.is_none() {
            let source_queue =
                self.sasl_login.as_mut().map_or(&mut self.send_queue, |(_, frame)| frame);
            let has_data = !source_queue.is_empty() && !stream.is_handshaking();
            if has_data || stream.has_pending_tls_output() {
                let op = stream.prepare_send(if has_data {
                    std::mem::take(source_queue)
                } else {
                    SendQueue::default()
                })?;
                is_send_started = has_data && self.sasl_login.is_none();
                self.pending_send =
                    Some(PendingSend { has_requests: is_send_started, next_op: Some(op) });
            }
        }
        if let Some(op) =
            self.pending_send.as_mut().and_then(|pending_send| pending_send.next_op.take())
        {
            io.submit(CompletionToken { is_send: true, ..self.token }.to_u64(), op);
        }
        if !std::mem::replace(&mut self.is_receiving, true) {
            io.submit(
                self.token.to_u64(),
                stream.prepare_receive(&mut self.frame_buffer, self.receive_buffer_bytes),
            );
        }
        Ok(is_send_started)
    }

    pub(crate) fn handle_completion(
        &mut self,
        completion: Completion,
    ) -> io::Result<ConnectionEvent> {
        let token = CompletionToken::from_u64(completion.token);
        let Some(stream) =
            self.stream.as_mut().filter(|_| token.generation == self.token.generation)
        else {
            return Ok(ConnectionEvent::NoProgress);
        };
        Ok(match completion.result {
            Ok(OpOutput::Bytes(bytes)) => {
                self.is_receiving = false;
                stream.complete_receive(&mut self.frame_buffer, bytes)?;
                self.handle_login_responses()?;
                ConnectionEvent::DataReceived
            }
            Ok(output) => {
                let has_requests = self.pending_send.take().is_some_and(|send| send.has_requests);
                self.pending_send = stream
                    .continue_send(output)?
                    .map(|op| PendingSend { has_requests, next_op: Some(op) });
                if has_requests && self.pending_send.is_none() {
                    ConnectionEvent::SendCompleted
                } else {
                    ConnectionEvent::NoProgress
                }
            }
            Err(error) if token.is_send => {
                self.send_error = Some(error);
                ConnectionEvent::NoProgress
            }
            Err(error) => return Err(self.send_error.take().unwrap_or(error)),
        })
    }

    fn handle_login_responses(&mut self) -> io::Result<()> {
        while self.sasl_login.is_some()
            && let Some(response) = self.frame_buffer.take_frame()
            && let Some((mut login, _)) = self.sasl_login.take()
        {
            let next_frame = login.handle_response(response.freeze()).map_err(io::Error::other)?;
            self.sasl_login = next_frame.map(|frame| queue_login_frame(login, frame));
        }
        Ok(())
    }

    pub(crate) fn take_frame(&mut self) -> Option<BytesMut> {
        self.frame_buffer.take_frame()
    }

    /// Directs subsequent requests to `endpoint`. Resets the connection if the address changed.
    pub(crate) fn set_endpoint(&mut self, endpoint: &Endpoint) {
        if self.endpoint != *endpoint {
            self.endpoint = endpoint.clone();
            self.reset();
        }
    }

    /// Closes the socket, and discards all queued, in-flight and unread data.
    pub(crate) fn reset(&mut self) {
        self.stream.iter().for_each(|stream| stream.socket().shutdown());
        let generation = (self.token.generation + 1) & GENERATION_MASK;
        *self = Self::new(
            self.endpoint.clone(),
            self.token.client_index,
            self.token.connection_index,
            self.receive_buffer_bytes,
        );
        self.token.generation = generation;
    }
}
