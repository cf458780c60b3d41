//! The interface through which the quorum thread calls the broker that it runs in.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use uringlog_cluster::image::MetadataImage;
use uringlog_cluster::replicas::PeerConnectionId;
use uringlog_wire::Stream;

/// A callback that receives the result of a quorum request. It runs on the quorum thread's Tokio runtime, and must not
/// block.
pub type Callback<T> = Box<dyn FnOnce(T) -> BoxFuture<'static, ()> + Send>;

/// The broker operations that the quorum thread calls. Every method runs on the quorum thread, and must not block.
pub trait QuorumHost: Send + Sync {
    /// Publishes `image` as the broker's metadata. The first call means that the node has joined the cluster, and may
    /// serve clients. Image versions can be skipped. An error stops the node.
    fn publish_image(&self, image: Arc<MetadataImage>) -> Result<(), String>;

    /// Passes an authenticated replication connection from `peer` to the reactor `core`.
    fn accept_connection(
        &self,
        core: usize,
        peer: PeerConnectionId,
        stream: Box<Stream>,
    ) -> BoxFuture<'_, ()>;

    /// Starts the shutdown of the reactors.
    fn stop_reactors(&self);

    /// Whether the shutdown of the reactors has started.
    fn is_stopping(&self) -> bool;
}
