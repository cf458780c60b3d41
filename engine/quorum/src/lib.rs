//! The controller quorum thread, which runs on every broker in cluster mode. It handles metadata only, and no record
//! batches.
//!
//! The thread runs this node's member of the Raft group that replicates the cluster's metadata. It
//! publishes each new `MetadataImage` to its [`QuorumHost`], forwards admin commands and partition
//! reports to the controller, and dials and accepts the connections that reactors use for
//! replication. While this node is the Raft leader, the thread is also the controller.
//!
//! [`Quorum::open`] loads the data directory, and [`Quorum::into_task`] returns the body of the thread, which
//! takes requests from a [`QuorumSender`].

mod config;
mod error;
mod host;
mod membership_file;
mod node;
mod peer;
mod raft;
mod raft_types;
mod rpc;
mod sender;
mod startup;
mod storage;
mod vote_guard;

pub use config::QuorumConfig;
pub use error::QuorumError;
pub use host::{Callback, QuorumHost};
pub use peer::PeerSecurity;
pub use sender::QuorumSender;
pub use startup::{Quorum, QuorumExit};
