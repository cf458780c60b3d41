//! Consumer groups and their committed offsets, under the classic protocol and under KIP-848.
//!
//! A [`GroupCoordinator`] owns the groups of one partition of the offsets topic. Its caller must
//! defer each response until every record produced before it is stored.

mod admin;
mod assignor;
mod classic;
mod consumer;
mod context;
mod coordinator;
mod group;
mod messages;
mod offsets;
mod pending_offsets;
mod record;

pub use self::context::{GroupConfig, GroupOutput};
pub use self::coordinator::GroupCoordinator;
pub use self::messages::{
    ClientInfo, GroupEnvelope, GroupError, GroupRequest, GroupResponse, GroupResult,
    GroupTopicOffsets,
};
pub use self::record::GroupRecord;
