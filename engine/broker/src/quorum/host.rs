//! Translates between the reactors' messages and the interface of `uringlog-quorum`.

use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use futures_util::future::BoxFuture;
use uringlog_cluster::image::MetadataImage;
use uringlog_cluster::replicas::PeerConnectionId;
use uringlog_quorum::{Callback, QuorumHost, QuorumSender};
use uringlog_wire::Stream;

use crate::context::{InternalResponse, QuorumEvent, ReactorMessage, SharedState};
use crate::security::check_lockout;
use crate::volatile_storage;

const FULL_MAILBOX_BACKOFF: Duration = Duration::from_millis(1);

/// A reference to `SharedState` that is set before the quorum thread starts. The reference is weak to avoid a cycle:
/// `SharedState` owns the `QuorumHandle`, which holds this cell.
pub(super) type SharedStateCell = Arc<OnceLock<Weak<SharedState>>>;

pub(super) struct BrokerHost(pub(super) Arc<SharedState>);

async fn send_to_reactor(shared_state: &SharedState, core: usize, mut message: ReactorMessage) {
    while let Err(unsent_message) = shared_state.mailbox_sender.send(core, message) {
        message = unsent_message;
        tokio::time::sleep(FULL_MAILBOX_BACKOFF).await;
    }
}

impl QuorumHost for BrokerHost {
    fn publish_image(&self, image: Arc<MetadataImage>) -> Result<(), String> {
        let SharedState { settings, security, metadata, mailbox_sender, .. } = &*self.0;
        let previous_metadata = metadata.load_full();
        let new_metadata = previous_metadata
            .apply_image(image.clone(), settings)
            .map_err(|error| error.to_string())?;
        volatile_storage::check_metadata_durability(settings, &new_metadata)?;
        if !previous_metadata.has_joined() {
            check_lockout(settings, security, &image.access)?;
        }
        metadata.store(new_metadata.into());
        mailbox_sender.notify_all();
        Ok(())
    }

    fn accept_connection(
        &self,
        core: usize,
        peer: PeerConnectionId,
        stream: Box<Stream>,
    ) -> BoxFuture<'_, ()> {
        Box::pin(send_to_reactor(&self.0, core, ReactorMessage::PeerAccepted(peer, stream)))
    }

    fn stop_reactors(&self) {
        self.0.stop_reactors();
    }

    fn is_stopping(&self) -> bool {
        self.0.is_stopping.load(Ordering::Relaxed)
    }
}

/// Returns a callback that converts a result with `build_message`, and sends the message to the reactor on `core`.
fn build_callback<T>(
    shared_state_cell: &SharedStateCell,
    core: usize,
    build_message: impl FnOnce(T) -> ReactorMessage + Send + 'static,
) -> Callback<T> {
    let shared_state_cell = shared_state_cell.clone();
    Box::new(move |result| {
        let message = build_message(result);
        Box::pin(async move {
            if let Some(shared_state) = shared_state_cell.get().and_then(Weak::upgrade) {
                send_to_reactor(&shared_state, core, message).await;
            }
        })
    })
}

pub(super) fn forward_event(
    sender: &QuorumSender,
    shared_state_cell: &SharedStateCell,
    event: QuorumEvent,
) {
    match event {
        QuorumEvent::Command(request_id, command) => {
            let on_complete =
                build_callback(shared_state_cell, request_id.core.into(), move |result| {
                    ReactorMessage::Response(request_id, InternalResponse::Controller(result))
                });
            sender.submit_command(command, on_complete);
        }
        QuorumEvent::PartitionReports(reports) => sender.report_partitions(reports),
        QuorumEvent::ConnectToPeer { core, key, peer } => {
            let on_complete = build_callback(shared_state_cell, core, move |stream| {
                ReactorMessage::PeerConnectCompleted { key, stream }
            });
            sender.dial_peer(core, peer, on_complete);
        }
        QuorumEvent::ControlledShutdown => sender.start_controlled_shutdown(),
        QuorumEvent::Terminate => sender.terminate(),
    }
}
