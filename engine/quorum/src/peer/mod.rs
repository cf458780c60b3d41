//! Authenticated, optionally encrypted connections between nodes.

mod connector;
mod framing;
mod resolver;
mod transport;

use std::time::Duration;

use uringlog_cluster::image::NodeId;
use uringlog_io::LogThrottle;

pub(crate) use self::connector::{AcceptedPeer, ConnectionPurpose, PeerConnector};
pub(crate) use self::framing::{MESSAGE_BYTES_MAX, receive_message, send_message};
pub use self::transport::PeerSecurity;
pub(crate) use self::transport::PeerStream;

/// The log throttle for consecutive dial or DNS failures. Its 3 s initial delay suppresses the transient failures that
/// a node restart or a lost packet causes.
const RETRY_LOG_THROTTLE: LogThrottle =
    LogThrottle::new(Duration::from_secs(30)).with_initial_delay(Duration::from_secs(3));

/// Formats `node_ids` as a comma-separated list.
pub(crate) fn format_node_ids<'a>(node_ids: impl IntoIterator<Item = &'a NodeId>) -> String {
    Vec::from_iter(node_ids.into_iter().map(NodeId::to_string)).join(", ")
}
