//! The Fetch codec, for versions 4 to 18.

mod abort_filter;
mod request;
mod response;

pub use self::abort_filter::AbortFilter;
pub use self::request::{FetchRequestView, PartitionEntry, TopicEntry};
pub use self::response::{FetchPartitionResponse, FetchResponseWriter};

/// The first Fetch version that identifies topics by id.
pub const TOPIC_IDS_MIN_VERSION: i16 = 13;
const LOG_START_MIN_VERSION: i16 = 5;
/// The first version with KIP-227 fetch sessions.
pub const SESSIONS_MIN_VERSION: i16 = 7;
const LEADER_EPOCH_MIN_VERSION: i16 = 9;
const READ_REPLICA_MIN_VERSION: i16 = 11;
const FLEXIBLE_MIN_VERSION: i16 = 12;
const REPLICA_ID_MAX_VERSION: i16 = 14;
