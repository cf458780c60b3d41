//! Accepts client connections on one listener, enforces the connection limits, and assigns the connections to
//! hash slots round-robin.

use std::io;
use std::sync::atomic::Ordering;
use std::time::Duration;

use uringlog_io::{LogThrottle, Op, OpOutput, Socket};
use uringlog_wire::Stream;

use crate::context::{
    ClientSession, CompletionSource, ConnectionHandoff, ReactorContext, ReactorMessage,
};
use crate::metadata::HashSlot;

/// The backoff after a failed accept, whose usual cause is file descriptor exhaustion.
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);
const WARNING_INTERVAL: Duration = Duration::from_secs(10);

pub(super) struct Acceptor {
    listener: Socket,
    /// The index of `listener` in `BrokerSecurity::listeners`.
    listener_index: usize,
    next_slot: HashSlot,
    /// The time at which to submit the next accept. `None` while an accept is in flight.
    next_accept_time: Option<Duration>,
    log_throttle: LogThrottle,
}

impl Acceptor {
    pub(super) fn new(listener_index: usize, listener: Socket) -> Self {
        Self {
            listener,
            listener_index,
            next_slot: HashSlot(0),
            next_accept_time: Some(Duration::ZERO),
            log_throttle: LogThrottle::new(WARNING_INTERVAL),
        }
    }

    /// Returns `next_accept_time`, or `None` until the node has joined its cluster. Until then,
    /// clients wait in the listen backlog.
    pub(super) fn next_deadline(&self, context: &ReactorContext) -> Option<Duration> {
        self.next_accept_time.filter(|_| context.metadata.has_joined())
    }

    pub(super) fn submit_accept_if_due(&mut self, context: &mut ReactorContext) {
        if self.next_deadline(context).is_some_and(|deadline| deadline <= context.now.monotonic) {
            self.next_accept_time = None;
            context.io.submit(
                CompletionSource::Accept.encode_token(self.listener_index as u32),
                Op::Accept { listener: self.listener.clone() },
            );
        }
    }

    pub(super) fn handle_accept_completion(
        &mut self,
        context: &mut ReactorContext,
        result: io::Result<OpOutput>,
    ) {
        let now = context.now.monotonic;
        let connections_max = context.shared.settings.connections_max;
        let connection_counts = context.shared.connection_counts.iter();
        let connection_count: usize = connection_counts
            .map(|core_connection_count| core_connection_count.load(Ordering::Relaxed))
            .sum();
        self.next_accept_time = Some(now);
        match result {
            Ok(OpOutput::Socket(socket)) if connection_count < connections_max => {
                self.assign_connection(context, socket)
            }
            Ok(_) => self.log_rejection(
                now,
                format_args!("the broker has reached max.connections={connections_max}"),
            ),
            Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
            Err(error) => {
                self.next_accept_time = Some(now + ACCEPT_RETRY_INTERVAL);
                self.log_rejection(now, format_args!("accept failed: {error}"));
            }
        }
    }

    fn assign_connection(&mut self, context: &mut ReactorContext, socket: Socket) {
        let Ok(client_ip) =
            socket.peer_address().map(|peer_address| peer_address.ip().to_canonical())
        else {
            return;
        };
        let now = context.now.monotonic;
        let mut connection_permit = None;
        if let Some(host_connections_max) = context.shared.settings.host_connections_max {
            connection_permit =
                context.shared.connections_per_ip.try_acquire(client_ip, host_connections_max);
            if connection_permit.is_none() {
                return self.log_rejection(
                    now,
                    format_args!(
                        "{client_ip} has reached max.connections.per.ip={host_connections_max}"
                    ),
                );
            }
        }
        let tls_config = context.shared.security.listeners[self.listener_index].tls_config.clone();
        let tls_session = match tls_config.map(rustls::ServerConnection::new).transpose() {
            Ok(tls_session) => tls_session.map(Into::into),
            Err(error) => {
                return self
                    .log_rejection(now, format_args!("cannot create a TLS session: {error}"));
            }
        };
        let stream = Stream::new(socket, tls_session);
        let client_session =
            ClientSession::new(context, self.listener_index, client_ip, connection_permit);
        let slot = self.next_slot;
        let core = context.router.get_slot_owner(slot);
        context.shared.connection_counts[core].fetch_add(1, Ordering::Relaxed);
        self.next_slot = context.router.slot_mapping.get_next_slot(slot);
        context.router.send_message_to_core(
            core,
            ReactorMessage::AssignConnection(Box::new(ConnectionHandoff {
                stream,
                frame_buffer: Default::default(),
                session: client_session,
                slot,
                fetch_session: None,
                is_newly_accepted: true,
            })),
        );
    }

    fn log_rejection(&mut self, now: Duration, reason: std::fmt::Arguments<'_>) {
        if self.log_throttle.try_acquire(now) {
            tracing::warn!("rejecting new connections: {reason}");
        }
    }
}

impl Drop for Acceptor {
    fn drop(&mut self) {
        self.listener.shutdown();
    }
}
