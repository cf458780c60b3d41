//! The timeouts of the controller's Raft group, under Kafka's `controller.quorum.*` names.

use std::time::Duration;

/// The Raft election and fetch timeouts. As in Kafka, neither value constrains the other.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QuorumTimeouts {
    /// The minimum time that a candidate waits for votes before it starts another election.
    pub(crate) election: Duration,
    /// The minimum time without contact from the leader before a follower starts an election.
    pub(crate) fetch: Duration,
}

impl Default for QuorumTimeouts {
    fn default() -> Self {
        Self { election: Duration::from_millis(400), fetch: Duration::from_secs(1) }
    }
}
